"""`flwr-client read-reports`. The sentences were written for these tests, and their marks are model-labelled."""

import csv
import re
import socket
import stat
import time

import openpyxl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrfed.client.labels.report_phrases import load_findings
from cxrfed.client.labels.report_reading import EMPTY, MAX_REPORT, NOT_ENGLISH, TOO_LONG, read_report
from tests.support import command

SIX = load_findings(["cardiomegaly", "effusion", "atelectasis", "pneumothorax", "edema", "nodule"], None)
ALL = {each.name: each for task in ("nih14", "chexpert", "tuberculosis") for each in load_findings(None, task)}

# A report, and those of the six findings that it calls. `?` follows an uncertain one.
CASES = r"""
No evidence of pneumothorax. =
There is no consolidation, large effusion, or pneumothorax. =
No consolidation, large effusion, pneumothorax. =
Negative for effusion, edema and pneumothorax. =
The lungs are free of nodules and edema. =
Neither effusion nor pneumothorax is seen. =
No pneumothorax or effusion is seen, and the heart is enlarged. = cardiomegaly
No focal opacity is seen to suggest edema or atelectasis. =
No findings suspicious for pneumothorax. =
I do not see a pneumothorax. =
Pneumothorax is not identified. =
Effusion and pneumothorax are absent. =
Pleural effusion: none. Pneumothorax: No. Edema: mild. = edema
Pleural effusion:\nNone.\nPneumothorax:\nSmall, on the left. = pneumothorax
Effusion: no definite effusion. =
Pneumothorax: not seen =
Pneumothorax? No. =
Effusion: none, Pneumothorax: present = pneumothorax
No pneumothorax but a small effusion. = effusion
No pneumothorax, small left effusion. = effusion
No pneumothorax, large effusion. = effusion
No pneumothorax; atelectasis at the bases. = atelectasis
No pneumothorax, heart is enlarged. = cardiomegaly
No pneumothorax, effusion is unchanged. = effusion
No pneumothorax is seen and atelectasis persists. = atelectasis
No acute disease apart from cardiomegaly. = cardiomegaly
Cardiomegaly without edema. = cardiomegaly
Cardiomegaly, pneumothorax not seen. = cardiomegaly
Cardiomegaly with no effusion or edema. = cardiomegaly
No pneumothorax after drainage of the effusion, which is now small. = effusion
No pneumothorax.Small effusion. = effusion
1. No edema 2. Cardiomegaly = cardiomegaly
1) No edema 2) Cardiomegaly = cardiomegaly
The effusion has resolved. =
The previously seen left pneumothorax is no longer visible. =
The effusion seen on the prior study has now completely resolved. =
The effusion and the pneumothorax have resolved. =
Interval resolution of the edema and effusions. =
Resolved edema with persistent cardiomegaly. = cardiomegaly
Resolution of pneumothorax, new right effusion. = effusion
The effusion persists and the pneumothorax has resolved. = effusion
The pneumothorax has resolved, atelectasis remains. = atelectasis
The effusion has not resolved. = effusion
The effusion has almost completely resolved. = effusion
Near-complete resolution of the pneumothorax. = pneumothorax
Resolving edema. = edema
Following removal of the drain there is a small pneumothorax. = pneumothorax
Chest tube removed and pneumothorax is larger. = pneumothorax
Small pneumothorax post chest tube removal. = pneumothorax
No change in the right effusion. = effusion
No significant interval change in cardiomegaly or edema. = cardiomegaly edema
No increase in the size of the pneumothorax. = pneumothorax
The nodule is not significantly changed. = nodule
A nodule, not seen on the prior film. = nodule
A 5 mm nodule is not calcified. = nodule
No new nodule. The lungs are well expanded. = nodule?
Possible small effusion. = effusion?
A small pneumothorax cannot be excluded. = pneumothorax?
A small effusion is not entirely ruled out. = effusion?
Cannot rule out early edema. = edema?
Atelectasis vs. pneumonia. = atelectasis?
Opacity may represent atelectasis or effusion. = atelectasis? effusion?
Left basal scarring or atelectasis. = atelectasis?
Effusion with probable atelectasis. = effusion atelectasis?
Cardiomegaly, edema is possible. = cardiomegaly edema?
No pneumothorax, possible effusion. = effusion?
?small effusion = effusion?
Findings are consistent with pulmonary oedema. = edema
Small effusion, which may be loculated. = effusion
Possible effusion. Impression: small effusion. = effusion
Nodule in the right or left lung. = nodule
Effusion seen in May 2020 is larger, as is the atelectasis. = effusion atelectasis
INDICATION: Effusion. Known cardiomegaly. FINDINGS: Clear lungs. =
History: pneumothorax last year. Comparison: none. The heart is enlarged. = cardiomegaly
CLINICAL HISTORY\nEdema and cough.\nKnown nodule.\n\nFINDINGS\nSmall effusion. = effusion
Clinical details: SOB. ?effusion\nBasal atelectasis.\nConclusion: as above. = atelectasis
Indication: cough. Impression: effusion. Recommendation: CT for nodules. = effusion
Reason for exam: effusion. Lungs: Atelectasis. Impression: See above. = atelectasis
Evaluate for pneumothorax. The lungs are clear. =
History of effusion, now with atelectasis. = atelectasis
If there is concern for a nodule, CT is advised. The lungs are clear. =
The prior film showed an effusion. The lungs are now clear. =
Compared with the prior film, the effusion is larger. = effusion
There is no\npleural effusion or\npneumothorax. =
THERE IS NO EVIDENCE OF FOCAL CONSOLIDATION, PLEURAL FLUID\nCOLLECTION OR PNEUMOTHORAX. =
No pneumothorax\nEffusion on the left = effusion
no pneumothorax\neffusion on the left = effusion
Pericardial effusion. =
Pleural and pericardial effusions. = effusion
Pericardial and pleural effusions. = effusion
Soft-tissue edema of the neck. =
Edema in the soft tissues. =
Collapse of a thoracic vertebral body. =
Left lower lobe collapse. = atelectasis
The heart is not enlarged. =
The heart is mildly to moderately enlarged. = cardiomegaly
Heart: enlarged. = cardiomegaly
Mild enlargement of the cardiac silhouette. = cardiomegaly
The cardiothoracic ratio is increased. = cardiomegaly
Heart size is at the upper limit of normal. =
Heart size is borderline. = cardiomegaly?
The heart is normal and the aorta is enlarged. =
Normal heart size and enlarged pulmonary arteries. =
Stable heart size and increased interstitial markings. =
Opacity at the right heart border has enlarged. =
Heart size is stable, mildly enlarged. = cardiomegaly
Heart size is difficult to assess but appears enlarged. = cardiomegaly
Heart size unchanged and increased atelectasis. = atelectasis
No edema, pneumothorax or effusion is present. =
No edema, effusion, pneumothorax is seen. =
Large cardiac fat pad. =
No pneumothorax, cardiomegaly is present. = cardiomegaly
No pneumothorax, effusion, or edema is present. =
No prior for comparison, cardiomegaly. = cardiomegaly
An effusion would be difficult to exclude on this film. = effusion?
Skin fold mimicking a pneumothorax. =
Suspicious nodule. = nodule
CT is advised to evaluate the nodule. = nodule
Repeat the film to ensure resolution of the effusion. = effusion
65-year-old with known effusion. Clear lungs. =
Hydropneumothorax. = effusion pneumothorax
"""


@pytest.mark.parametrize("case", CASES.strip().splitlines())
def test_what_a_report_calls(case):
    text, _, expected = case.replace(r"\n", "\n").rpartition(" =")
    answers, cause = read_report([text], SIX)
    called = {each.name + "?" * (mark == -1) for each, (mark, _) in zip(SIX, answers) if mark}
    assert (called, cause) == (set(expected.split()), "")


# Words that mean the finding, and words that only look like it.
WORDINGS = {
    "atelectasis": ("atelectatic change", "vertebral collapse"),
    "cardiomegaly": ("enlarged heart", "enlarged hila"),
    "effusion": ("pleural fluid", "joint effusion"),
    "infiltration": ("patchy infiltrates", "clear lungs"),
    "mass": ("hilar mass", "mass effect"),
    "nodule": ("coin lesion", "thyroid nodule"),
    "pneumonia": ("bronchopneumonia", "old granulomatous infection"),
    "pneumothorax": ("small pneumothoraces", "free air under the diaphragm"),
    "consolidation": ("airspace disease", "degenerative disease"),
    "edema": ("interstitial oedema", "chest wall edema"),
    "emphysema": ("apical bullae", "subcutaneous emphysema"),
    "fibrosis": ("honeycombing", "cystic fibrosis"),
    "pleural thickening": ("thickening of the apical pleura", "bronchial wall thickening"),
    "hernia": ("hiatus hernia", "disc herniation"),
    "enlarged cardiomediastinum": ("widened mediastinum", "enlarged mediastinal lymph nodes"),
    "lung opacity": ("ground glass change", "low bone density"),
    "lung lesion": ("cavitary lesion", "breast mass"),
    "pleural other": ("pleural plaques", "pleural effusion"),
    "fracture": ("fractured rib", "fractured sternal wire"),
    "support devices": ("right PICC", "removal of the chest tube"),
    "tuberculosis": ("miliary TB", "old healed tuberculosis"),
}


@pytest.mark.parametrize("name", ALL)
def test_every_finding_has_phrases(name):
    words, lookalike = WORDINGS[name]
    texts = (f"The film shows {words}.", f"No {words}.", f"Possible {words}.", f"Normal hila, and {lookalike}.")
    assert [read_report([text], [ALL[name]])[0][0][0] for text in texts] == [1, 0, -1, 0]


TERSE = """
Normal.|NAD|CXR normal|Clear lungs.|No pneumothorax.|Bibasilar atelectasis.|ETT in situ. RLL consolidation.
Hiatal hernia|Mild pulmonary oedema|Lingular pneumonia|Unremarkable|Negative|Hyperexpanded. COPD.|No PTX
Lungs are clear. Reported by Dr Ngozi Okonkwo-Adeyemi.|Normal chest x-ray|No acute cardiopulmonary process
"""


@pytest.mark.parametrize("text", re.split("[|\n]", TERSE.strip()))
def test_terse_english_is_read(text):
    assert read_report([text], SIX)[1] == ""


FOREIGN = """
Sin hallazgos.|Cardiomegalia.|Derrame pleural derecho.|Kein Pneumothorax.|Unauffällig.|Pas de pneumothorax.
Geen pneumothorax.|o.B.|Versamento pleurico.|Sem alterações.|Normale.|Bez zmian.|Ingen pneumothorax|未见异常
Норма|Pneumothorax rechts|Pneumothorax droit|No hay derrame pleural|Nodule pulmonaire|Cor tidak membesar
No edema pulmonar
The patient is rotated and the film was taken on the ward with a mobile unit. Se observa derrame pleural derecho.
"""


@pytest.mark.parametrize("text", re.split("[|\n]", FOREIGN.strip()))
def test_another_language_is_never_read_as_no_finding(text):
    answers, cause = read_report([text], SIX)
    assert cause == NOT_ENGLISH and {mark for mark, _ in answers} == {-1}


@pytest.mark.parametrize("text", ["", " - ", "<p>&nbsp;</p>", "History: effusion."])
def test_an_empty_report_is_unknown(text):
    answers, cause = read_report([text, ""], SIX)
    assert cause == EMPTY and {mark for mark, _ in answers} == {-1}


@pytest.mark.parametrize(
    "piece", ["no effusion ", "heart ", ", small ", "is ", "history: ", "a\n", "x", "effusion or "]
)
def test_the_longest_report_is_quick_and_a_longer_one_is_not_read(piece):
    text = piece * (MAX_REPORT // len(piece))
    start = time.process_time()
    assert read_report([text], SIX)[1] != TOO_LONG
    assert time.process_time() - start < 3
    assert read_report([text, text], SIX)[1] == TOO_LONG


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(CASES.split()) | st.text(max_size=3), max_size=30).map(" ".join))
def test_any_text_gets_marks_and_every_call_has_its_sentence(text):
    for mark, sentence in read_report([text], SIX)[0]:
        assert mark == 0 or (mark in (1, -1) and sentence)


def write(path, rows, encoding="utf-8", **form):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **form).writerows(rows)
    return path


def run(sheet, *words, text="report", findings="effusion", out=None, status=0):
    out = out or sheet.with_name("out.csv")
    words = (*words, *(("--findings", findings) if findings else ()))
    done = command("flwr-client", "read-reports", sheet, "--text", text, "--csv", out, *words, status=status)
    return done.stderr if status else list(csv.reader(out.read_text("utf-8").splitlines()))


ROWS = [["file", "report", "mrn"], ["a.png", "No edema.\nSmall effusion, left.", "007"], ["b.png", "Normal.", "008"]]
RESULT = [
    ["file", "mrn", "effusion", "effusion_sentence"],
    ["a.png", "007", "1", "Small effusion, left."],
    ["b.png", "008", "0", ""],
]


@pytest.fixture
def sheet(tmp_path):
    return write(tmp_path / "reports.csv", ROWS)


def test_the_result_keeps_rows_drops_text_and_is_private(sheet, monkeypatch):
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("used the network"))
    assert run(sheet) == RESULT
    assert stat.S_IMODE(sheet.with_name("out.csv").stat().st_mode) == 0o600
    assert run(sheet, findings="edema")[1][2:] == ["0", "No edema"]  # an earlier result is replaced


def test_sheets_as_people_save_them(tmp_path):
    titled = [["Radiology export"], [], ["file", "Report ", "mrn"], *ROWS[1:], ["", "", ""]]
    assert run(write(tmp_path / "a.csv", titled, "utf-16", delimiter=";")) == RESULT
    book = openpyxl.Workbook()
    for row in titled:
        book.active.append(row)
    book.save(tmp_path / "b.xlsx")
    assert run(tmp_path / "b.xlsx") == RESULT


def test_quotation_marks_after_another_delimiter(tmp_path):
    (sheet := tmp_path / "a.csv").write_text('id,report\n1,Small effusion; "blunting\n')
    assert run(sheet)[1][:2] == ["1", "1"]


def test_columns_are_read_together_except_the_indication(tmp_path):
    rows = [["id", "indication", "findings", "impression"], ["1", "Effusion", "No edema", "Cardiomegaly"]]
    got = run(write(tmp_path / "a.csv", rows), text=",".join(rows[0][1:]), findings="pleural effusion,cardiomegaly")
    assert got[0][1] == "pleural effusion" and got[1] == ["1", "0", "", "1", "Cardiomegaly"]


def test_cells_stay_text_and_numbers_stay_numbers(tmp_path):
    got = run(write(tmp_path / "a.csv", [["id", "n", "report"], ["=1+1", "-1", "- Small effusion"]]))
    assert got[1] == ["'=1+1", "-1", "1", "'- Small effusion"]


def test_another_language_stops_a_sheet_or_marks_a_row(tmp_path):
    foreign = ["c.png", "Derrame pleural derecho.", "009"]
    assert "other than English, the first in row 2" in run(write(tmp_path / "a.csv", [ROWS[0], foreign]), status=2)
    assert not (tmp_path / "out.csv").exists()
    assert run(write(tmp_path / "a.csv", [*ROWS, foreign]))[3][2:] == ["-1", "(not read: not in English)"]


def test_corrections_are_never_overwritten(sheet):
    run(sheet)
    out = sheet.with_name("out.csv")
    out.write_bytes(corrected := out.read_bytes().replace(b",0,", b",1,"))
    assert "may have been corrected" in run(sheet, status=2) and out.read_bytes() == corrected
    out.unlink()
    assert run(sheet) == RESULT


def test_no_other_file_is_overwritten(sheet):
    other = write(sheet.with_name("labels.csv"), [["file", "label"]])
    (link := sheet.with_name("link.csv")).symlink_to(sheet)
    before = sheet.read_bytes(), other.read_bytes()
    for out in (sheet, link, other, sheet.parent):
        assert "was kept" in run(sheet, out=out, status=2)
    assert (sheet.read_bytes(), other.read_bytes()) == before


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (ROWS, {"text": "report,impression"}, "has no column 'impression'"),
        (ROWS, {"findings": "efusion"}, "'efusion' is unknown"),
        (ROWS, {"findings": ""}, "No finding is named"),
        (ROWS, {"text": "indication"}, "no column that describes the film"),
        (ROWS[:1], {}, "has no report text"),
        ([["Effusion", "report"], ["1", "Normal."]], {}, "already has a column 'Effusion'"),
        ([["id", "report"], ["1", "No edema", "small effusion"]], {}, "row 2 has more cells"),
    ],
)
def test_bad_input_is_refused_by_cause(tmp_path, rows, options, cause):
    assert cause in run(write(tmp_path / "a.csv", rows), status=2, **options)


def test_a_missing_sheet_and_a_wrong_encoding_are_named(sheet):
    assert "Correct the path" in run(sheet.with_name("other.csv"), status=2)
    assert "--encoding: hex is unknown" in run(sheet, "--encoding", "hex", status=2)


def test_a_hospital_adds_phrases_and_findings(tmp_path):
    task = tmp_path / "ours.yaml"
    task.write_text("findings: [effusion, scoliosis]\nphrases:\n  effusion: [blunt* ... angle]\n")
    rows = [
        ["report"],
        ["Blunted left costophrenic angle."],
        ["Pleural fluid. Mild scoliosis."],
        ["Clear lungs. No blunting of the angles."],
    ]
    got = run(write(tmp_path / "a.csv", rows), "--task", task, findings="")
    assert [row[::2] for row in got] == [["effusion", "scoliosis"], ["1", "0"], ["1", "1"], ["0", "0"]]


@pytest.mark.parametrize(
    ("phrases", "cause"),
    [
        ("{efusion: [x]}", "is not a finding"),
        ("{effusion: ['(a+)+']}", "is not a valid phrase"),
        ("{effusion: x}", "phrases: "),
    ],
)
def test_bad_phrases_are_refused(sheet, phrases, cause):
    (task := sheet.with_name("ours.yaml")).write_text(f"findings: [effusion]\nphrases: {phrases}\n")
    assert cause in run(sheet, "--task", task, status=2)
