"""`datasets:` in site.yaml."""

import csv
import dataclasses

import pytest

from cxrfed.client.answers.app import _diagnose
from cxrfed.client.config.site_file import read_site_file
from cxrfed.common.errors import InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.protocol.messages import Code
from tests.client.exports import check, dicoms, pictures, read, splits, state_of, write
from tests.client.fitted import phantom_site
from tests.support import APT, command, metrics, simulate
from tests.visits import counted

SHEET = """file,label,patient_id,age,view,Study Date,Ward
0.dcm,normal,a,,,,ICU 1
1.dcm,normal,b,70,AP,,Day clinic
2.png,normal,c,17.9,PA erect,13/01/2023,icu-2
3.png,normal,d,18,ap supine,01/02/2025,
4.png,normal,e,,,,ICU
"""


@pytest.mark.parametrize(
    ("keys", "files", "outside"),
    [
        ("age: 18..", "0.dcm 3.png", {"another age": 2, "no age": 1}),
        ("age: ..17", "1.dcm 2.png", {"another age": 2, "no age": 1}),
        ("view: pa", "0.dcm 1.dcm 2.png", {"another view": 1, "no view": 1}),
        ("sex: F, age: 18..64", "0.dcm", {"another age": 2, "no sex": 1, "no age": 1}),
        ("date: 2023-01-01..2024-12-31", "0.dcm 2.png", {"another date": 2, "no date": 1}),
        ("date: 2025", "3.png", {"another date": 3, "no date": 1}),
        ("only: {Ward: ICU*}", "0.dcm 2.png 4.png", {"another Ward": 2}),
    ],
)
def test_a_data_set_goes_by_the_header_or_else_the_sheet(folder, keys, files, outside):
    adult = {"PatientAge": "064Y", "PatientSex": "F", "ViewPosition": "PA", "StudyDate": "20241231"}
    dicoms(folder, adult, {"PatientAge": "011M", "ViewPosition": "PA", "StudyDate": "20221231"})
    pictures(folder, "2.png", "3.png", "4.png", first=2)
    site = read(folder, SHEET, f"datasets: {{some: {{{keys}}}}}")
    assert sorted(splits(site.within("some"))) == files.split()
    assert splits(site.within("some")).items() <= splits(site).items()
    assert check(folder)["datasets"]["some"]["outside"] == outside
    said = command("flwr-client", "check", folder, "--dataset", "some", "--state", state_of(folder).folder).stdout
    assert said.startswith(f"{len(files.split())} usable films of {len(files.split())} patients in the data set some")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ("age: adult", "whole years"),
        ("age: 65..18", "ends before"),
        ("date: 01/02/2023..", "2023-01-01"),
        ("view: lateral", "PA or AP"),
        ("ward: ICU", "unknown setting"),
    ],
)
def test_a_filter_that_is_not_understood_is_refused(folder, keys, cause):
    with pytest.raises(InputError, match=rf"site\.yaml: datasets\.some.*{cause}"):
        read_site_file(write(folder, settings=f"datasets: {{some: {{{keys}}}}}"))


@pytest.mark.parametrize(
    ("column", "cause"), [("Floor", "has no column 'Floor'"), ("patient_id", "is told its filter")]
)
def test_a_filter_needs_its_column_and_may_hold_no_id(folder, column, cause):
    pictures(folder, "2.png")
    assert cause in check(folder, SHEET, f"datasets: {{some: {{only: {{{column}: c}}}}}}")["problems"][0]["why"]


def with_columns(site, header, cells):
    first, *rows = (site / "labels.csv").read_text().splitlines()
    return write(site, "\n".join([f"{first},{header}", *(f"{row},{cells(n)}" for n, row in enumerate(rows))]))


def test_a_data_set_that_comes_later_is_counted_and_shows_no_few_patients(tmp_path):
    site = with_columns(
        phantom_site(tmp_path / "site", (60, 0, 0)), "split,age,Ward", lambda n: f"test,{17 + n},{n % 3}"
    )
    before = counted(site, tmp_path / "state")
    write(site, settings="datasets: {adults: {age: 19..}, first: {only: {Ward: 0}}}")
    adults, first = (counted(site, tmp_path / "state", f"dataset={name}").patients[0] for name in ("adults", "first"))
    assert before.patients[0] == 60 and 45 <= adults <= 55 and 12 <= first <= 20
    assert counted(site, tmp_path / "state") == dataclasses.replace(before, datasets=("adults", "first"))
    with pytest.raises(InputError, match="It has adults, first") as refusal:
        counted(site, tmp_path / "state", "dataset=children")
    assert _diagnose(refusal.value)[0] is Code.NO_DATASET


def test_blocks_follow_the_sheets_own_words_whatever_the_task(tmp_path):
    """The COVID-19 task reads both kinds as pneumonia."""
    words = ["normal"] * 10 + ["viral pneumonia"] * 10 + ["bacterial pneumonia"] * 3
    site = phantom_site(tmp_path / "site", (23, 0, 0))
    write(
        site, "file,label,patient_id,split\n" + "".join(f"{n}.png,{word},p{n},test\n" for n, word in enumerate(words))
    )
    coarse = counted(site, tmp_path / "state", "classes=[normal,pneumonia]")
    fine = counted(site, tmp_path / "state", "classes=[normal,viral pneumonia,bacterial pneumonia]")
    assert (coarse.patients[:2], fine.patients[:3], 2 in fine.withheld) == ((10, 10), (10, 10, 0), True)


@pytest.mark.slow
def test_a_model_states_its_data_set_and_warns_of_films_outside_it(tmp_path, open_page):
    site = phantom_site(tmp_path / "data/north", (30, 30, 0))
    with_columns(
        site,
        "split,age,view",
        lambda n: f"{('train', 'val', 'test')[n % 3]},{9 if n < 3 else 50},{'AP' if n == 4 else 'PA'}",
    )
    write(site, settings="datasets: {adults-pa: {age: 18.., view: PA}}")
    run = simulate(tmp_path / "run", *APT, "rounds=1", "dataset=adults-pa", data=site.parent, state=tmp_path / "state")
    assert metrics(run)["test"]["all"]["n"] == 19
    stated = "adults-pa: age 18..; view PA"
    assert stated in open_page(run / "report.html") and stated in (run / "model/MODEL_CARD.md").read_text()
    assert load_model(run / "model")[1].provenance.populations["north"].ages == (40, 65)
    command("flwr-client", "predict", run / "model", site, "--csv", tmp_path / "out.csv")
    warned = {row["file"].rpartition("/")[2]: row["warning"] for row in csv.DictReader((tmp_path / "out.csv").open())}
    assert {name for name, warning in warned.items() if warning} == {"0.png", "1.png", "2.png", "4.png"}
    assert "patients aged 9" in warned["0.png"] and "AP films" in warned["4.png"]
