import pytest
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.labels.identifiers import loose_id, normal_id
from cxrfed.client.patients.history import patient_key
from cxrfed.client.patients.splits import drawn_split
from cxrfed.common.errors import InputError
from cxrfed.common.fields import SPLITS
from tests.client.exports import causes, check, dicoms, hospital_of, labels, pictures, read, splits


def sheet(*ids):
    return "file,label,patient_id\n" + "".join(f"{number}.dcm,normal,{each}\n" for number, each in enumerate(ids))


@given(st.integers(0, 10**14))
def test_a_number_is_one_patient_however_it_was_saved(number):
    spellings = [f"{number:016}", f"{number}.0", f"{number},00", f"{number:,}", f"'{number}", f'="00{number}"']
    spellings += [f" {number} ", f"{number:,}".replace(",", "\xa0"), f"{number:,}".replace(",", "."), f"{number:.14E}"]
    assert {normal_id(text) for text in spellings} == {str(number)}


@given(st.text("019eE+.,' =\"#-aß²٣", max_size=12))
def test_any_text_is_read(text):
    assert not loose_id(text) or normal_id(text)


def test_what_is_no_id():
    placeholders = ["", "-", "???", "#N/A", "#REF!", "#DIV/0!", "#NV", "<NA>", "n.a.", "NULL", "ANON", "Anonymized"]
    assert not any(map(normal_id, [*placeholders, "XXXX", "1.67683E+15", "1,67683E+15", "4.1E+03", "1E+15"]))
    ids = ["ANON91", "12e45678", "#123", "0", "4101.5", "4.100", "P-1", "P1", "1.2.10", "1.2.1", "nana"]
    assert len({normal_id(text) for text in ids} - {""}) == len(ids)


def test_two_spellings_of_an_id_are_one_patient(folder):
    dicoms(folder, *({"PatientID": f"000410{number // 2}"} for number in range(8)))
    ids = ["4100", "", "4101", "0004101", "4102.0", "4102", "4103.0", "#N/A"]
    rows = "".join(f"{n}.dcm,normal,{each},{('train', 'test')[n % 2]}\n" for n, each in enumerate(ids))
    site = read(folder, "file,label,patient_id,split\n" + rows)
    assert list(causes(site).values()) == ["one patient in two splits"] * 8
    assert check(folder, sheet(*ids))["patients"] == 4


@pytest.mark.parametrize("constant", ["ANON", "12345"])
def test_an_anonymisers_constant_is_no_id(folder, constant):
    people = ({"PatientSex": "MF"[n % 2], "PatientBirthDate": f"19{50 + n}0101"} for n in range(12))
    dicoms(folder, *({"PatientID": constant, "StudyInstanceUID": "1.2.3", **person} for person in people))
    found = check(folder, sheet(*[""] * 12))
    assert (found["usable"], found["patients"], found["problems"]) == (12, 12, [])
    assert any("12 films have no patient id" in line for line in found["warnings"])


def test_a_patient_who_holds_most_films_is_pointed_out(folder):
    dicoms(folder, *[{"PatientID": "7"}] * 12)
    assert "One patient, 7, holds 12 of the 12 films" in check(folder, sheet(*[""] * 12))["warnings"][0]


def test_rounded_ids_join_nobody(folder):
    dicoms(folder, {}, {}, {"PatientID": "1676830000000007"})
    site = read(folder, sheet(*["1.67683E+15"] * 3))
    assert sorted(film.patient for film in site.films()) == ["", "", "1676830000000007"]
    assert "3 patient ids have lost digits" in site.inventory.warnings[0]


def test_one_study_is_one_patient(folder):
    dicoms(folder, *({"StudyInstanceUID": f"1.2.{number // 2}"} for number in range(20)))
    found = splits(read(folder, sheet("a", *[""] * 19)))
    assert [found[f"{number}.dcm"] for number in range(0, 20, 2)] == [found[f"{n}.dcm"] for n in range(1, 20, 2)]
    assert check(folder)["patients"] == 10
    site = read(folder, sheet("a", "b", *[""] * 18))
    assert causes(site) == dict.fromkeys(["0.dcm", "1.dcm"], "one study with two patients")


def test_a_sheets_accession_number_joins_pictures_too(folder):
    pictures(folder, "a.png", "b.png", "c.png")
    assert check(folder, "file,label,accession\na.png,normal,1\nb.png,normal,1\nc.png,normal,2")["patients"] == 2


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        (["1", "1", "2", "3"], {}),
        (["a", "", "b", "c"], {}),
        (["1", "1", "03", "3"], {"2.dcm": "another patient's id"}),
        (["2", "2", "3", "1"], dict.fromkeys(["0.dcm", "1.dcm", "2.dcm", "3.dcm"], "another patient's id")),
        (["a", "b", "c", "d"], dict.fromkeys(["0.dcm", "1.dcm"], "one patient with two ids")),
        (["a", "a", "b", "b"], dict.fromkeys(["2.dcm", "3.dcm"], "two patients with one id")),
    ],
)
def test_a_sheet_may_use_pseudonyms_but_not_mix_patients(folder, ids, expected):
    dicoms(folder, *({"PatientID": each} for each in "1123"))
    site = read(folder, sheet(*ids))
    assert causes(site) == expected
    if expected:
        with pytest.raises(InputError, match="trust_sheet_ids"):
            site.require_usable()
        assert len(labels(read(folder, settings="trust_sheet_ids: true"))) == 4
    else:
        assert check(folder)["patients"] == 3


@pytest.mark.parametrize("form", ["{}.0", "{}.000", "{:09}", "'{}", "{:.5E}", '"{:,}"'])
def test_an_id_draws_one_split_however_it_is_written(folder, form):
    dicoms(folder, *[{}] * 20)
    ids = range(410000, 410020)
    before = splits(read(folder, sheet(*ids), "keep_splits: false"))
    assert splits(read(folder, sheet(*map(form.format, ids)))) == before


@pytest.mark.parametrize("form", ["{}.0", "{:07}"])
def test_a_resaved_id_keeps_the_split_that_an_earlier_release_drew(folder, form):
    """Up to 0.4.0 the draw was made from the id as it was spelt."""
    dicoms(folder, *[{}] * 20)
    ids = range(4100, 4120)
    drawn = [drawn_split(f"id {form.format(each)}".encode(), "", may_validate=False) for each in ids]
    stored = {patient_key(str(each)): SPLITS.index(split) for each, split in zip(ids, drawn)}
    hospital_of(folder).store.history.note_drawn(stored)
    before = {f"{number}.dcm": split for number, split in enumerate(drawn)}
    assert splits(read(folder, sheet(*map(form.format, ids)))) == splits(read(folder, sheet(*ids))) == before
    assert splits(read(folder, settings="keep_splits: false")) != before
