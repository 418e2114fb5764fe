"""Patients keep their splits, and those that a model has seen are not counted unasked."""

import hashlib
import json
import shutil
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest
from PIL import Image

from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.hospital import Hospital
from cxrfed.client.site.held_out_patients import films_to_adapt, films_to_score
from cxrfed.client.site.site import open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.config.settings import ModelSpec, Preprocessing
from cxrfed.common.errors import InputError
from cxrfed.common.protocol.messages import Study
from cxrfed.common.task.catalogue import default_task
from tests.client.exports import check, hospital_of, pictures, read, splits, state_of, write
from tests.support import PLAN, command

COUNT = 40
TASK = default_task()
PADDED = [f"{4100 + number:07}" for number in range(COUNT)]
RESAVED = [str(4100 + number) for number in range(COUNT)]
NAMED = ["test" if number % 4 == 0 else "train" for number in range(COUNT)]


def sheet(ids, named=("",) * COUNT):
    rows = (f"{n}.png,{TASK.classes[n % 3]},{patient},{split}\n" for n, (patient, split) in enumerate(zip(ids, named)))
    return "file,label,patient_id,split\n" + "".join(rows)


@pytest.fixture
def export(folder):
    pictures(folder, *(f"{number}.png" for number in range(COUNT)))
    return folder


def card(site, run="run"):
    """What a model's record says of a run at this site."""
    provenance = SimpleNamespace(
        training_films={"north": Counter(TASK.classes[film.labels[0]] for film in site.films("train"))},
        results=[SimpleNamespace(name="north", films=len(site.films("test")))],
    )
    return SimpleNamespace(run=run, synthetic=False, adaptation=None, provenance=provenance, earlier=())


def train(site):
    site.history.note_run("run", site.by_split().division)
    return card(site), names(site.films("test"))


def names(films):
    return {film.entry.name for film in films}


def scored(site, record, split="auto"):
    return names(films_to_score(site, record, split)[1])


def with_other_state(folder):
    return open_site(Hospital(StateFolder(folder.parent / "other state"), folder), TASK, None)


CHANGES = {
    "ids re-saved": (sheet(PADDED), sheet(RESAVED)),
    "ids replaced": (sheet(PADDED), sheet([f"s{n}" for n in range(COUNT)])),
    "ids removed": (sheet(PADDED), sheet([""] * COUNT)),
    "column removed": (sheet(PADDED, NAMED), sheet(PADDED)),
}


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_changed_sheet_moves_nobody(export, before, after):
    site = read(export, before)
    record, held_back = train(site)
    assert scored(with_other_state(export), record) == held_back
    changed = read(export, after)
    assert splits(changed) == splits(site)
    assert scored(changed, record) == names(films_to_adapt(changed, record, include_trained=False)) == held_back
    assert len(scored(changed, record, "all")) == COUNT
    assert not held_back & names(films_to_adapt(changed, record, include_trained=True))

    unknown = with_other_state(shutil.copytree(export, export.parent / "copy"))
    if after == sheet(RESAVED):  # the same patients draw the same splits, as the card bears out
        assert scored(unknown, record) == names(films_to_adapt(unknown, record, include_trained=False)) == held_back
    else:
        with pytest.raises(InputError, match=r"--state.*--split all"):
            scored(unknown, record)
        with pytest.raises(InputError, match="--include-trained"):
            films_to_adapt(unknown, record, include_trained=False)
    assert scored(read(unknown.folder), record) == held_back


@pytest.mark.slow
def test_evaluate_counts_no_trained_patient_of_a_real_run(tiny_run, sites, tmp_path):
    site = shutil.copytree(sites / "north", tmp_path / "north")
    rows = (site / "labels.csv").read_text().splitlines()
    (site / "labels.csv").write_text("\n".join(row.rpartition(",")[0] for row in rows))
    words = ["flwr-client", "evaluate", tiny_run / "model", site, "--json"]
    assert json.loads(command(*words).stdout)["n"] == sum(row.endswith(",test") for row in rows)
    assert "give the --state" in command(*words, "--state", tmp_path / "other", status=2).stderr


def test_the_labels_move_a_used_patient_only_when_told_to(export):
    record, held_back = train(read(export, sheet(PADDED, NAMED)))
    assert "30 patients keep the split" in check(export, sheet(PADDED, ["test"] * COUNT))["warnings"][-1]
    assert names(read(export).films("test")) == held_back
    moved = read(export, settings="keep_splits: false")
    assert (len(moved.films("test")), scored(moved, record), scored(moved, record, "test")) == (COUNT, *[held_back] * 2)


def test_a_copy_under_a_new_id_does_not_bring_a_trained_picture_into_the_test_split(export):
    record, held_back = train(read(export, sheet(PADDED, NAMED)))
    Image.open(export / "1.png").save(export / "copy.jpg", quality=90)
    site = read(export, sheet(PADDED) + "copy.jpg,pneumonia,1,test\n")
    assert scored(site, record) == held_back


def test_a_check_alone_fixes_no_named_split(export):
    read(export, sheet(PADDED))
    assert list(splits(read(export, sheet(PADDED, NAMED))).values()).count("test") == COUNT // 4


@pytest.mark.parametrize("simulated", [False, True])
def test_ids_hold_across_a_hospitals_exports_but_not_across_simulated_sites(export, simulated):
    record, _ = train(open_site(hospital_of(write(export, sheet(PADDED, NAMED)), simulated=simulated), TASK, None))
    later = export.parent / "later"
    pictures(later, "0.png", "1.png", first=COUNT)
    site = read(later, sheet(["new", RESAVED[1]], ["test"] * 2))
    assert scored(site, record) == ({"0.png", "1.png"} if simulated else {"0.png"})


def test_a_site_that_only_tested_is_scored_whole(export):
    site = read(export, sheet(PADDED))
    site.history.note_run("run", site.by_split(test_only=True).division)
    record = card(site)
    assert len(scored(site, record)) == len(films_to_adapt(site, record, include_trained=False)) == COUNT

    site.history.note_adaptation("run-adapted-1", site.films()[:30])
    adapted = SimpleNamespace(**vars(record) | {"run": "run-adapted-1", "adaptation": True})
    assert scored(read(export, sheet(RESAVED)), adapted) == names(site.films()[30:])
    with pytest.raises(InputError, match="cannot tell"):
        scored(with_other_state(export), adapted)


SPEC = ModelSpec("efficientnet_b0", preprocessing=Preprocessing(32))


def films(context, **study):
    return context.films(replace(PLAN, model=SPEC, study=Study(**study)), "north")


def sizes(films):
    return [len(each) for each in films.splits.values()]


def test_a_later_job_tests_nobody_whom_the_model_has_seen(export):
    (export / "labels.csv").write_text(sheet(PADDED, NAMED))
    context = HospitalContext(hospital_of(export))
    assert sizes(films(context, earlier_runs=("run",), job="evaluate")) == [0, 0, COUNT]
    films(context)
    context.note_training("run")
    assert sizes(films(context, earlier_runs=("run",), job="evaluate")) == [30, 0, 10]
    assert sizes(films(HospitalContext(hospital_of(export), evaluate_only=True), earlier_runs=("run",))) == [
        0,
        0,
        10,
    ]
    read(export, sheet(PADDED, ["test", "val"] * 20), "keep_splits: false")
    assert sizes(films(context, earlier_runs=("run-adapted-1",))) == [0, 0, 10]


def test_a_running_client_sees_a_new_opt_out_at_its_next_request(export):
    (export / "optout.csv").write_text("")
    read(export, sheet(PADDED, NAMED), "opt_out: optout.csv")
    context = HospitalContext(hospital_of(export))
    assert (sizes(films(context)), context.films_changed()) == ([30, 0, 10], False)
    (export / "optout.csv").write_text("4100\n4101\n")
    assert context.films_changed()
    assert sum(sizes(films(context, job="count"))) == COUNT - 2
    assert (sizes(films(context)), context.films_changed()) == ([29, 0, 9], False)
    (export / "optout.csv").unlink()
    with pytest.raises(InputError, match="until the opt-out list can be read"):
        context.films_changed()


def split_in_0_2_1(patient):
    draw = int.from_bytes(hashlib.sha256(b"id " + patient.casefold().encode()).digest()[:8]) / 2**64
    return "val" if draw < 0.15 else "test" if draw >= 0.85 else "train"


def run_with_0_2_1(folder, run, name, content=""):
    run_folder = hospital_of(folder).run_folder(run)
    run_folder.mkdir()
    (run_folder / name).write_text(content)


@pytest.mark.parametrize("ids", [PADDED, [f"{patient}.0" for patient in RESAVED], ["ANON"] * COUNT])
def test_patients_of_an_older_run_keep_their_splits(export, ids):
    expected = {f"{number}.png": split_in_0_2_1(patient) for number, patient in enumerate(ids)}
    run_with_0_2_1(export, "run", "trained")
    assert splits(read(export, sheet(ids))) == expected
    assert splits(read(export, sheet(RESAVED))) == expected


def test_an_older_run_is_trusted_only_as_far_as_its_card_bears_it_out(export):
    (export / "labels.csv").write_text(sheet(PADDED, list(map(split_in_0_2_1, PADDED))))
    record = card(with_other_state(export))
    (export / "labels.csv").write_text(sheet(PADDED))
    run_with_0_2_1(export, "run", "trained")
    fitted = [hashlib.sha256(b"id " + patient.encode()).hexdigest()[:16] for patient in PADDED[:20]]
    run_with_0_2_1(export, "run-adapted-1", "adapted.json", json.dumps({"format": 1, "patients": fitted}))
    held_back = {f"{number}.png" for number, patient in enumerate(PADDED) if split_in_0_2_1(patient) == "test"}
    assert scored(read(export), record) == held_back
    adapted = SimpleNamespace(**vars(record) | {"run": "run-adapted-1", "adaptation": True})
    assert scored(read(export), adapted) == held_back - {f"{number}.png" for number in range(20)}

    state_of(export).file("patients.sqlite").unlink()
    with pytest.raises(InputError, match="cannot tell"):
        scored(read(export, sheet(RESAVED)), record)


def test_a_damaged_history_is_named(export):
    read(export, sheet(PADDED))
    assert PADDED[0][3:].encode() not in state_of(export).file("patients.sqlite").read_bytes()
    state_of(export).file("patients.sqlite").write_text("no database" * 100)
    with pytest.raises(InputError, match=r"patients\.sqlite: is damaged"):
        read(export)
