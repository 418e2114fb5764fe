"""One hospital with several folders: its opt-outs and splits hold in all of them, and follow a folder that moves."""

import json
import shutil

import pytest

from cxrfed.client.hospital import Hospital
from cxrfed.client.images import decode
from cxrfed.client.inference import site_report
from cxrfed.client.site.site import open_site
from cxrfed.common.errors import InputError
from cxrfed.common.task.catalogue import default_task
from tests.client.exports import check, dicoms, hospital_of, labels, read, splits, state_of, write
from tests.client.fitted import fitted_model, phantom_site
from tests.support import command
from tests.visits import counted


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return fitted_model(tmp_path_factory.mktemp("hospital") / "model")


@pytest.fixture
def studies(tmp_path):
    """Two folders with other films of the patients p0 to p3. The first has a list, with nobody on it."""
    first, second = (phantom_site(tmp_path / name, (4, 0, 0), start) for name, start in (("first", 0), ("second", 10)))
    write(second, (second / "labels.csv").read_text().replace(",p1", ",p"))
    (write(first, settings="opt_out: out.csv") / "out.csv").write_text("MRN\n")
    assert [check(each)["usable"] for each in (first, second)] == [4, 4]
    return first, second


def client(folder, *words, status=0):
    return command("flwr-client", *words, "--state", state_of(folder).folder, status=status)


def test_an_opt_out_holds_in_every_folder_until_it_is_taken_off_its_list(studies, model):
    first, second = studies
    (first / "out.csv").write_text("MRN\np2\n")
    assert "12.png" not in client(second, "predict", model, second).stdout
    assert b"12.png" not in hospital_of(second).store.cache_file.read_bytes()
    assert b"2.png" not in hospital_of(first).store.cache_file.read_bytes()
    assert (check(second)["usable"], check(second)["opt_out"]["patients"]) == (3, 1)
    (first / "out.csv").write_text("MRN\n")
    assert check(second)["usable"] == 4


def test_the_list_of_a_folder_that_is_gone_still_holds_and_one_that_is_damaged_stops_all(studies):
    first, second = studies
    (first / "out.csv").write_text("MRN\np2\n")
    check(second)
    (first / "out.csv").write_text("MRN\n#N/A\n")
    with pytest.raises(InputError, match=r"first/out\.csv"):
        read(second)
    shutil.rmtree(first)
    first.mkdir()  # as a disk that is not mounted
    check(first)
    assert check(second)["usable"] == 3 and "is gone or has no site.yaml" in check(second)["warnings"][-1]
    write(first, settings="")
    assert check(second)["usable"] == 4


def test_a_pseudonym_on_one_list_keeps_the_patient_out_of_a_folder_that_knows_only_their_number(tmp_path, model):
    first, second = tmp_path / "first", tmp_path / "second"
    dicoms(first, {"PatientID": "4101"}, {"PatientID": "4102"})
    dicoms(second, {"PatientID": "4101"}, {"PatientID": "4103"}, first=5)
    read(write(first, "file,label,patient_id\n0.dcm,normal,ALPHA\n1.dcm,normal,BETA\n"))
    read(write(second, "file,label\n5.dcm,normal\n6.dcm,normal\n"))
    (write(first, settings="opt_out: out.csv") / "out.csv").write_text("patient_id\nALPHA\n")
    assert list(labels(read(second))) == ["6.dcm"]
    dicoms(tmp_path / "loose", {"PatientID": "4101"}, first=9)
    assert "opted out" in client(first, "predict", model, tmp_path / "loose/9.dcm", status=2).stderr


def test_each_simulated_site_is_a_hospital_of_its_own(studies):
    first, second = studies
    (first / "out.csv").write_text("MRN\np2\n")
    sites = [open_site(Hospital(state_of(each), each, simulated=True), default_task(), None) for each in studies]
    assert [len(site.films()) for site in sites] == [3, 4]
    assert len({site.hospital.id for site in sites} | {hospital_of(first).id, hospital_of(second).id}) == 3


@pytest.mark.parametrize("how", [shutil.move, lambda *paths: shutil.copytree(*paths, copy_function=shutil.copyfile)])
def test_a_folder_that_moves_keeps_its_splits_and_blocks(tmp_path, how):
    site = phantom_site(tmp_path / "site", (12, 12, 0))
    rows = (site / "labels.csv").read_text().splitlines()
    write(site, "\n".join([f"{rows[0]},split", *(f"{row},test" for row in rows[1:-2])]))
    before = counted(site, state_of(site).folder, train=True)
    how(site, moved := tmp_path / "moved")
    write(
        moved,
        "\n".join([f"{rows[0]},split", *(f"{row},{'test' if n > 21 else 'val'}" for n, row in enumerate(rows[1:]))]),
    )
    assert set(splits(read(moved)).values()) == {"test"}
    assert counted(moved, state_of(site).folder).patients[:2] == before.patients[:2] == (12, 10)


def test_a_moved_folder_takes_its_list_with_it(studies):
    first, second = studies
    (first / "out.csv").write_text("MRN\np2\n")
    check(first)
    moved = shutil.move(first, first.with_name("moved"))
    (moved / "out.csv").write_text("MRN\n")
    assert [check(each)["usable"] for each in (moved, second)] == [4, 4]


@pytest.mark.parametrize("erased_meanwhile", [False, True])
def test_an_opt_out_during_evaluate_leaves_no_film_of_theirs_in_its_report(
    studies, model, monkeypatch, erased_meanwhile
):
    first, _ = studies
    write(first, (first / "labels.csv").read_text().replace("normal", "covid-19"))
    render = site_report.render

    def opting_out(*arguments, **facts):
        (first / "out.csv").write_text("MRN\np2\n")
        if erased_meanwhile:
            check(first)
        return render(*arguments, **facts)

    monkeypatch.setattr(site_report, "render", opting_out)
    found = json.loads(client(first, "evaluate", model, first, "--json").stdout)
    (page,) = (state_of(first).folder / "reports").iterdir()
    assert (found["n"], "1.png" in page.read_text(), "2.png" in page.read_text()) == (3, True, False)


@pytest.mark.parametrize("checked", [False, True])
def test_predict_on_one_film_opens_no_other_patients(tmp_path, model, monkeypatch, checked):
    site = phantom_site(tmp_path / "site", (12, 0, 0))
    (write(site, settings="opt_out: out.csv") / "out.csv").write_text("MRN\np2\n")
    if checked:
        check(site)
    opened, peek = [], decode.peek
    monkeypatch.setattr(decode, "peek", lambda path: opened.append(path.name) or peek(path))
    client(site, "predict", model, site / "5.png")
    assert set(opened) == (set() if checked else {"2.png", "5.png"})
    assert checked or b"5.png" not in hospital_of(site).store.cache_file.read_bytes()
    client(site, "predict", model, site / "2.png", status=2)
