"""Labels for findings, and which task a site is checked against."""

import json
import re
import shlex

import pytest

from cxrfed.client.config.site_file import SiteFile
from cxrfed.client.labels.reading import LabelReader
from cxrfed.client.labels.vocabulary import LabelsDoNotFit, Vocabulary
from cxrfed.client.labels.words import Statement
from cxrfed.client.oversight.studies import Decision, StudyRecord
from cxrfed.client.pacs.sheet_requests import find_wanted
from cxrfed.common.config.settings import Partition
from cxrfed.common.errors import InputError
from cxrfed.common.kit import Kit
from cxrfed.common.storage import to_plain, write_record
from cxrfed.common.task.catalogue import choose_task, default_task, task_of_classes, task_of_findings
from cxrfed.common.task.task import Question, Task
from cxrfed.simulation.partition import deal
from tests.client.exports import causes, check, dicoms, hospital_of, pictures, read, skipped, state_of, write
from tests.support import SHARED, command, needs_shared

TASK = task_of_findings(["effusion", "cardiomegaly", "pneumothorax"])


def marks(site):
    """By file, in the task's order: + present, - absent, ? unknown."""
    return {
        film.entry.name.partition(".")[0]: "".join("?" if label < 0 else "-+"[label % 2] for label in film.labels)
        for film in site.films()
    }


def sheet(folder, header, *rows):
    pictures(folder, *(f"{number}.png" for number in range(len(rows))))
    return f"file,{header}\n" + "".join(f"{number}.png,{row}\n" for number, row in enumerate(rows))


def in_order(site, count):
    return [marks(site).get(str(number)) for number in range(count)]


def test_a_list_denies_only_what_the_site_records(folder):
    rows = ["Pleural Effusion|Mass", "Cardiomegaly|effusion", "No Finding", "Hernia", "none", "effusion?", "-1"]
    site = read(folder, sheet(folder, "label", *rows), task=TASK)
    assert (in_order(site, 7), causes(site)) == (["+-?", "++?", "--?", "--?", "--?", "?-?", None], {})
    films = site.film_set(site.films())
    assert (films.labels.shape, len(set(films.strata)), site.film_set([]).labels.shape) == ((6, 3), 1, (0, 3))
    found = check(folder, task=TASK)
    assert found["classes"] == {"effusion": 2, "cardiomegaly": 1, "pneumothorax": 0}
    assert found["findings"]["effusion"] == {"present": 2, "absent": 3, "unknown": 1}
    assert found["not_recorded"] == ["pneumothorax"]
    site = read(folder, settings="findings: [effusion, pneumothorax, mass]", task=TASK)
    assert in_order(site, 3) == ["+?-", "+?-", "-?-"]
    assert "by `findings:` in site.yaml: cardiomegaly" in check(folder, task=TASK)["warnings"][0]


def test_lists_that_are_wrong(folder):
    rows = ["Effusion|No Finding", "Efusion", "", "No Finding|Support Devices", "effusion|no effusion"]
    site = read(folder, sheet(folder, "label", *rows), task=TASK)
    clash = "findings that exclude each other"
    assert causes(site) == {"0.png": clash, "1.png": "unknown label", "2.png": "empty label", "4.png": clash}


def test_a_word_of_another_task_does_not_deny_what_it_may_mean(folder):
    text = sheet(folder, "label", "viral pneumonia", "COVID-19", "tb", "non-covid")
    site = read(folder, text, task=choose_task("nih14"))
    assert {name: each[6] for name, each in marks(site).items()} == {"0": "+", "2": "-"}


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ("", ["+-?", "?+?", None, "--?"]),
        ('labels: {"-1": present}', ["+-?", "++?", "?+?", "--?"]),
        ('labels: {"-1": absent, blank: absent}', ["+-?", "-+?", "--?", "--?"]),
        ('labels: {"-1": effusion|no cardiomegaly}', ["+-?", "++?", "?-?", "--?"]),
        ('labels: {"-1": skip}', ["+-?", None, None, "--?"]),
    ],
)
def test_columns_are_known_by_their_headers(folder, settings, expected):
    header = "diagnosis,No Finding,Pleural_Effusion,effusion_sentence,Cardiomegaly,Pneumothorax,Mass"
    rows = ["x,,1.0,An effusion.,0,,70", "y,,-1,,1,,", "z,,,,\u22121.0,,", "w,1,,,,,"]
    site = read(folder, sheet(folder, header, *rows), settings, task=TASK)
    assert (in_order(site, 4), causes(site)) == (expected, {})


def test_what_was_read_from_reports_outranks_the_reports(folder):
    (folder / "reports.csv").write_text(sheet(folder, "findings", "A small effusion."))
    (folder / "found.csv").write_text(sheet(folder, "effusion,effusion_sentence", "1,A small effusion."))
    assert marks(read(folder, task=TASK)) == {"0": "+??"}


def test_among_ticks_a_blank_is_absent(folder):
    text = sheet(folder, "Erguss,Cardiomegaly?", "x,", ",x", ",")
    assert in_order(read(folder, text, "labels: {Erguss: effusion}", task=TASK), 3) == ["+-?", "-+?", "--?"]
    site = read(folder, text, "labels: {Erguss: effusion, blank: unknown}", task=TASK)
    assert in_order(site, 3) == ["+??", "?+?", None]


def test_a_folder_speaks_of_its_own_finding_alone(folder):
    pictures(folder, "effusion/a.png", "normal/b.png", "cardiomegaly/c.png")
    pictures(folder, "cardiomegaly/a.png")
    site = read(folder, task=TASK)
    assert (sorted(marks(site).values()), causes(site)) == (["++?", "--?", "?+?"], {})
    pictures(folder, "normal/a.png")
    assert set(causes(read(folder, task=TASK)).values()) == {"one picture with two labels"}


def test_lab_results_are_joined_finding_by_finding(folder):
    dicoms(folder, *({"PatientID": each, "StudyDate": "20210310"} for each in "12"))
    rows = ["1,09,effusion", "1,10,no cardiomegaly", "2,09,effusion", "2,10,no effusion", "2,11,cardiomegaly"]
    text = "MRN,date,result\n" + "".join(row.replace(",", ",2021-03-", 1) + "\n" for row in rows)
    assert marks(read(folder, text, task=TASK)) == {"0": "+-?", "1": "?+?"}
    assert marks(read(folder, settings="prefer: nearest", task=TASK))["1"] == "-+?"
    assert marks(read(folder, settings="prefer: present", task=TASK))["1"] == "++?"


def test_readers_vote_and_a_readers_rows_are_joined(folder):
    pictures(folder, "a.png", "b.png")
    rows = "a,1,effusion\na,1,cardiomegaly\na,2,effusion\na,3,No finding\nb,1,cardiomegaly\nb,2,No finding\n"
    site = read(folder, "file,rad_id,label\n" + rows, "several_rows_per_film: true", task=TASK)
    assert marks(site) == {"a": "+-?", "b": "-??"}


def test_a_pull_asks_for_films_without_findings_too(folder):
    write(folder, "accession,effusion,pneumonia\n1,0,0\n2,-1,-1\n3,1,0\n")
    assert len(find_wanted(hospital_of(folder)).studies) == 3


def test_a_site_that_records_none_of_the_findings_is_told_so(folder):
    site = read(folder, sheet(folder, "label", "normal", "mass"), task=TASK)
    assert sum(skipped(site).values()) == 2
    with pytest.raises(InputError, match="records none of the findings effusion"):
        site.require_usable()


def test_a_rare_finding_is_dealt_evenly(folder):
    rows = ["effusion|pneumothorax"] * 3 + ["effusion"] * 6 + ["normal"] * 3
    text = sheet(folder, "label,split", *(f"{row},train" for row in rows))
    films = read(folder, text, task=TASK).films()
    names = deal([[film] for film in films], Partition("even", sites=3), TASK)
    assert len({name for name, film in zip(names, films) if "pneumothorax" in TASK.describe(film.labels)}) == 3


OWN_TASK = Task((Question("q", ("fine", "bad"), positive="bad"),), synonyms={"fine": ("normal",)})


@pytest.mark.parametrize(
    "task",
    [default_task(), task_of_classes(["normal", "a b"]), task_of_classes(["normal", "x"], "x"), OWN_TASK, TASK],
)
def test_a_job_names_each_unknown_word_once_and_the_check_that_shows_it(folder, task):
    site = read(folder, sheet(folder, "label", "normal", "odd", "odd", "strange"), task=task)
    with pytest.raises(LabelsDoNotFit) as stop:
        site.require_usable()
    assert re.findall(r"'(odd|strange)', (\d)", str(stop.value)) == [("odd", "2"), ("strange", "1")]
    words = shlex.split(re.findall(r"`(flwr-client check .*?)`", str(stop.value))[-1])
    found = json.loads(command(*words, "--json", status=2).stdout)
    assert (found["unknown_labels"], tuple(found["classes"])) == ({"odd": 2, "strange": 1}, task.names)


def test_a_tuberculosis_site_is_told_its_task(folder):
    write(folder, sheet(folder, "label", "normal", "TB", "tuberculosis"))
    text = command("flwr-client", "check", folder, status=2).stdout.partition("Unknown label")[2]
    assert "fit `--task tuberculosis`," in text
    assert not re.search("pneumonia|skip|leave_out", text)
    found = json.loads(command("flwr-client", "check", folder, "--task", "tuberculosis", "--json").stdout)
    assert found["classes"] == {"normal": 1, "tuberculosis": 2}


def test_a_plain_check_follows_the_kit_or_the_newest_study(folder):
    write(folder, sheet(folder, "label", "normal", "covid"))
    state = state_of(folder).folder
    (state / "studies").mkdir(parents=True)

    def offer(number, model, site=folder):
        record = StudyRecord(f"a{number}", str(site.resolve()), {"model": model}, [Decision(str(number), "joined")])
        write_record(state / f"studies/a{number}.json", record)

    offer(1, {"classes": ["normal", "covid-19"]})
    assert (
        "`--classes normal,covid-19`, from study a1" in command("flwr-client", "check", folder, "--state", state).stdout
    )
    offer(2, {"task": to_plain(choose_task("tuberculosis"))})
    offer(3, {"task": to_plain(default_task())}, folder.parent)
    text = command("flwr-client", "check", folder, "--state", state, status=2).stdout
    assert "`--task tuberculosis`, from study a2" in text
    write_record(state / "kit", Kit("a", "127.0.0.1", 1, False, "", None, TASK))
    done = command("flwr-client", "check", folder, "--state", state, "--kit", state / "kit", "--json", status=2)
    assert tuple(json.loads(done.stdout)["classes"]) == TASK.findings


@needs_shared
@pytest.mark.slow
def test_real_lists(tmp_path):
    done = command("flwr-client", "check", SHARED / "findings/sites/part-a", "--task", "nih14", "--json")
    found = json.loads(done.stdout)
    rows = (SHARED / "findings/sites/part-a/labels.csv").read_text().splitlines()[1:]
    left_out = {each["file"] for each in found["skipped"]}
    assert (
        found["classes"]["effusion"] == sum("effusion" in row for row in rows if row.split(",")[0] not in left_out) > 50
    )


def said(rows, header="label", task=TASK, private=False):
    """What each row means, and what stops the work. No films are needed for that."""
    names = header.split(",")
    rows = [
        (Statement((row,)) if header == "label" else Statement((), tuple(zip(names, row.split(",")))),) for row in rows
    ]
    reader = LabelReader(Vocabulary(SiteFile(), task), rows, lists_all=private)
    return [reader.read(row).labels for row in rows], list(reader.settings_flaws())


LISTS = ["cardiomegaly"] * 12 + ["No Finding"] * 6 + ["effusion"] * 6
TICKS = ["x,,"] * 12 + [",x,"] * 12 + [",,"] * 6
COLUMNS = "effusion,cardiomegaly,pneumothorax"


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("header", "rows", "stray"),
    [
        *(("label", LISTS, row) for row in ("no effusion", "effusion|no cardiomegaly", "no pneumothorax", "effusion?")),
        *((COLUMNS, TICKS, row) for row in ("0,x,", "no,,", "?,x,", "N/A,x,", "x,,0")),
    ],
)
def test_one_more_cell_changes_no_other_film_unless_the_work_stops(header, rows, stray, private):
    before, _ = said(rows, header=header, private=private)
    labels, flaws = said([*rows, stray], header=header, private=private)
    assert (labels[:-1], flaws) == (before, [])
    labels, flaws = said([*rows, stray, stray], header=header, private=private)
    assert labels[:-2] == before or "Say what" in flaws[0]


def test_a_stray_cell_means_what_it_says():
    labels, _ = said([*TICKS, "N/A,x,"], header=COLUMNS)
    assert labels[-1] == (-1, 3, -1)
    assert said([*TICKS, "x,,0"], header=COLUMNS)[0][-1] == (1, 2, 4)


def test_a_site_that_writes_absence_out_is_not_taken_at_its_silence():
    assert said(LISTS + ["no effusion"] * 12)[0][0] == (-1, 3, -1)
    assert said(TICKS + ["0,x,"] * 24, header=COLUMNS)[0][0] == (1, -1, -1)


def test_a_site_whose_silence_is_unclear_is_asked(folder):
    text = sheet(folder, "label", *["cardiomegaly"] * 6, "effusion", "no effusion", "no effusion")
    with pytest.raises(InputError, match="2 lists say 'no effusion', and 6 leave"):
        read(folder, text, "leave_out_bad_rows: true", task=TASK).require_usable()
    assert marks(read(folder, settings="unlisted: absent", task=TASK))["0"] == "-+?"
    assert marks(read(folder, settings="unlisted: unknown", task=TASK))["0"] == "?+?"


def test_the_negatives_that_were_read_from_reports_serve_a_task_of_classes(folder):
    reports = ["Active tuberculosis.", "No evidence of tuberculosis.", "The lungs are clear.", "Possible tuberculosis."]
    (folder / "reports.csv").write_text(sheet(folder, "findings", *reports))
    task = ("--task", "tuberculosis")
    command(
        "flwr-client", "read-reports", folder / "reports.csv", "--text", "findings", *task, "--csv", folder / "a.csv"
    )
    found = json.loads(command("flwr-client", "check", folder, *task, "--json").stdout)
    assert found["classes"] == {"normal": 2, "tuberculosis": 1}
    assert {each["file"] for each in found["skipped"]} == {"3.png", "reports.csv"}


@pytest.mark.parametrize(
    ("header", "rows", "expected"),
    [
        ("covid", ["1", "0", ""], ["covid-19", "non-covid", None]),
        ("covid", ["x", ""], ["covid-19", "non-covid"]),
        ("pneumonia,covid-19", ["1,0", "0,0", ",0"], ["pneumonia", "normal", "non-covid"]),
        ("normal,pneumonia", ["1,0", "0,0", ",0"], ["normal", None, None]),
    ],
)
def test_a_zero_under_a_class_denies_it(header, rows, expected):
    task = default_task()
    labels, _ = said(rows, header=header, task=task)
    assert [task.labels[each[0]] if each else None for each in labels] == expected
