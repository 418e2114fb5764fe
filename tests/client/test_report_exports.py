"""Reports as hospitals export them. The sentences were written for these tests, and their marks are model-labelled."""

import csv
import html
import json
import quopri
from urllib.parse import quote, quote_plus

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrfed.client.labels import report_evidence as evidence
from cxrfed.client.labels.report_phrases import load_findings
from cxrfed.client.labels.report_reading import DAMAGED, read_report
from cxrfed.client.labels.report_sheet import label_sheet
from cxrfed.common.errors import InputError
from tests.support import command

FINDINGS = load_findings(["effusion", "pneumothorax", "cardiomegaly", "pneumonia", "nodule"], None)


def called(*texts):
    """The findings that are not marked 0, with `?` after an uncertain one."""
    answers, _ = read_report(texts, FINDINGS)
    return " ".join(each.name + "?" * (mark == -1) for each, (mark, _) in zip(FINDINGS, answers) if mark)


def wrong(cases):
    """Of lines `text => what it calls`, in which ⏎ is a line end."""
    pairs = (line.replace("⏎", "\n").rpartition(" =>")[::2] for line in cases.strip().splitlines())
    return {text: got for text, expected in pairs if (got := called(text)) != expected.strip()}


def rtf(lines):
    return r"{\rtf1\ansi\deff0{\fonttbl{\f0\fnil\fcharset0 Arial;}}\pard\f0\fs20 " + "\\par\r\n".join(lines) + "}"


def each_in(form):
    return lambda lines: "".join(form.format(line) for line in lines)


LINE_ENDS = [
    *("\n", "\r", "\r\n", "\r\r\n", "\v", "\x85", "\u2028", "\t", "    ", "¶", "^M", "|", " | ", "^", "~", " ~ ", "~~"),
    *(r"\.br\ ".strip(), r"\.BR\ ", r"\\.br\\", r"\.sp2\ ", r"\.br\\.in+4\ ", r"\E\.br\E\ ", r"\R\ ", "\\X0D\\"),
    *("\\X0D0A\\", "\\X0D\\\\X0A\\", "\\x0a\\", r"\n", r"\r\n", r"\\n", r"\\r\\n", r"\u000a", r"\x0d\x0a", r"\012"),
    *("\\\n", "_x000D_", "_x000D_\n", "_x000d__x000a_", "<br>", "<BR />\n", '<br class="a">', "&lt;br&gt;", "&#10;"),
    *("&#xD;&#xA;", "&amp;#13;", "<CR><LF>", r"\par ", r"\line ", "#(lf)", "CHAR(13)+CHAR(10)", " new line "),
]
MARKUPS = [
    *(end.join for end in LINE_ENDS),
    rtf,
    lambda lines: rtf(lines).replace("\\", "\\E\\").replace("\r\n", ""),
    lambda lines: json.dumps(rtf(lines))[1:-1],
    lambda lines: rtf(rf"{{\b {line}}}".replace("No ", r"No\~") for line in lines),
    each_in("<p>{}</p>"),
    each_in('<div style="a: b"><span><b>{}</b></span></div>\n'),
    each_in("<tr><td><p>{}</p></td></tr>"),
    each_in("<line><![CDATA[{}]]></line>"),
    each_in("<w:p><w:r><w:t>{}</w:t></w:r></w:p>"),
    each_in("OBX|1|TX|71020^XR CHEST||{}||||||F\r"),
    each_in("\\H\\{}\\N\\\\.br\\"),
    each_in("**{}**\n"),
    lambda lines: "<head><style>p {mass: 0}</style></head><!-- nodule -->" + "<li>".join(lines) + "<del>nodule</del>",
    lambda lines: html.escape(each_in("<p>{}</p>")(lines).replace(" ", "&nbsp;")),
    lambda lines: json.dumps({"text": each_in("<p>{}</p>")(lines)}).replace("<", r"\u003c").replace("/", r"\/"),
    json.dumps,
    repr,
    lambda lines: repr("\n".join(lines).encode()),
    lambda lines: quote("\n".join(lines)),
    lambda lines: quote_plus("\r\n".join(lines)),
    lambda lines: quopri.encodestring("\n".join(lines).encode()).decode().replace("\n", "=0D=0A"),
    lambda lines: "\n".join(lines).replace(" ", "\xa0").encode().decode("cp1252"),
]


@pytest.mark.parametrize("case", [str, str.upper, str.lower])
@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ("FINDINGS:/No pneumothorax/Moderate effusion on the left/The heart is enlarged", "effusion cardiomegaly"),
        ("HISTORY/Treated for pneumonia./FINDINGS/The lungs are clear./No effusion is seen./Nodule.", "nodule"),
        ("Pneumothorax: No/Effusion: Yes, on the left/Nodule: none", "effusion"),
        ("There is no evidence of pneumonia or/pneumothorax./No effusion/Cardiomegaly", "cardiomegaly"),
    ],
)
def test_every_markup_reads_as_plain_lines(lines, expected, case):
    texts = [markup(case(lines).split("/")) for markup in MARKUPS]
    assert {text: called(text) for text in texts if called(text) != expected} == {}


def test_marks_that_end_no_line_and_line_ends_that_are_lost():
    assert not wrong(r"""
No nodule over ~5 mm or effusion. =>
No nodule measuring~5 mm or effusion. =>
No pneumothorax~5 mm nodule~Small effusion => effusion nodule
IMPRESSION:~1. No pneumothorax~2. Effusion => effusion
<p>Nodule <5 mm, heart >50% and enlarged</p><p>Effusion <half of the chest</p> => effusion nodule
No pneumothorax period moderate effusion full stop new paragraph heart normal => effusion
No new line or effusion. The lungs are clear. => effusion?
Scarring\atelectasis. Small effusion. => effusion
No pneumothorax Moderate effusion The heart is enlarged => effusion cardiomegaly
No pneumothoraxEffusion on the left => effusion
No Pleural Effusion or Pneumothorax =>
No definite Pneumothorax =>
Small pneumo-⏎thorax. => pneumothorax
THERE IS NO EVIDENCE OF PNEUMOTHORAX ON EITHER SIDE OF THE CHEST⏎MODERATE EFFUSION => effusion
THE SMALL EFFUSION⏎HAS RESOLVED. NO FOCAL⏎PNEUMONIA. =>
Pleura: No⏎effusion or pneumothorax. =>
The lungs are clear. No⏎effusion. =>
<report><indication>Pneumonia</indication><findings>Small effusion</findings></report> => effusion
{"indication": "pneumonia", "findings": {"pleural_effusion": true, "pneumothorax": false}} => effusion
[{"name": "effusion", "present": false}, {"name": "nodule", "present": true}] => nodule
<form><effusion>no</effusion><nodule value="yes"/><pneumothorax value="no"/></form> => nodule
<table><tr><td>Effusion</td><td>No</td></tr><tr><td>Nodule</td><td>Yes</td></tr></table> => nodule
{\rtf1\trowd Effusion\cell No\cell\row Nodule\cell Yes\cell\row} => nodule
""")


def test_damaged_markup_is_not_read():
    assert read_report([r"{\rtf1\u99999999 The lungs are clear.}"], FINDINGS)[1] == DAMAGED


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from([*LINE_ENDS, *"\\{}<>[]()\"':?☐☒", r"\ud800", "[ ]", "effusion", " no", "addendum"])))
def test_any_markup_gets_marks_that_can_be_written(pieces):
    for mark, sentence in read_report(["".join(pieces)], FINDINGS)[0]:
        assert mark == 0 or sentence.encode()


SEPARATORS = [
    ": ",
    ":",
    " : ",
    " - ",
    " = ",
    "=",
    "? ",
    " ..... ",
    "\t",
    " | ",
    ":\n",
    "\n",
    " ",
    " -> ",
    " – ",
    "____",
]
ANSWERS = [
    *(("No", "Yes"), ("N", "Y"), ("0", "1"), ("false", "true"), ("Negative", "Positive"), ("neg", "pos"), ("-", "+")),
    *(("Absent", "Present"), ("None", "Small, left"), ("Nil", "++"), ("-ve", "+ve"), ("[No]", "[Yes]"), ("[ ]", "[x]")),
    *(("(-)", "(+)"), ("Not seen", "Seen"), ("☐", "☒"), ("✗", "✓"), ("No.", "Yes.")),
    *(("[ ] Yes [x] No", "[x] Yes [ ] No"), ("Yes ☐ No ☒", "Yes ☒ No ☐")),
]


@pytest.mark.parametrize("separator", SEPARATORS)
def test_a_template_however_its_answers_are_written(separator):
    form = "Pneumothorax{0}{1}\nPleural effusion{0}{2}\nNodule{0}{1}\nCardiomegaly{0}{2}\nThe lungs are clear."
    texts = [case(form.format(separator, *pair)) for pair in ANSWERS for case in (str, str.upper, str.lower)]
    assert {text: called(text) for text in texts if called(text) != "effusion cardiomegaly"} == {}


def test_other_forms_of_template():
    assert not wrong("""
Effusion: No Pneumothorax: Yes Nodule: No => pneumothorax
Effusion: small left Pneumothorax: No => effusion
effusion - no; pneumothorax - yes; nodule - no => pneumothorax
Effusion no, pneumothorax yes, nodule no => pneumothorax
Is there an effusion? No⏎Is there a pneumothorax? Yes => pneumothorax
Effusion (Y/N): N⏎Nodule (Y/N): Y => nodule
1. Effusion: No⏎2. Nodule: Yes => nodule
- Effusion: No⏎- Nodule: 5 mm => nodule
[ ] Effusion⏎[x] Pneumothorax⏎[ ] No nodule => pneumothorax
☐ Effusion ☒ Nodule ☐ Pneumonia => nodule
Effusion?: No⏎Pneumothorax?: Yes => pneumothorax
Q: Effusion? A: No⏎Q: Nodule? A: Yes => nodule
Effusion, no⏎Pneumothorax, yes => pneumothorax
Cardiomegaly, no⏎effusion. => cardiomegaly
Effusion:⏎⏎No⏎⏎Pneumothorax:⏎⏎Yes => pneumothorax
Effusion: 0 (none)⏎Nodule: No (0)⏎Pneumonia: 2 - moderate => pneumonia
Effusion [NO] Pneumothorax [YES] Nodule [NO] => pneumothorax
There is [no] pleural effusion. [The heart is enlarged.] => cardiomegaly
Pleural Effusion: No Pericardial Effusion: Yes =>
Pneumothorax, right: No⏎Effusion (left): Yes => effusion
Effusion ☐ Nodule ☒ Pneumonia ☐ => nodule
(-) effusion⏎(+) nodule => nodule
No\tEffusion⏎Yes\tNodule => nodule
Effusion:⏎☐ Yes⏎☒ No⏎Nodule:⏎☒ Yes⏎☐ No => nodule
Effusion:⏎Right: no⏎Left: no⏎Pneumothorax:⏎Right: no⏎Left: small => pneumothorax
Effusion: none on the right, small on the left => effusion
Effusion: No, small pneumothorax => pneumothorax
Effusion or pneumothorax: No⏎Nodule on the left => nodule
Effusion/pneumothorax: none =>
Effusion:⏎There is no effusion. =>
Effusion: no evidence of fluid⏎Nodule: No change => nodule
Effusion: previously small, now resolved =>
Small effusion: no pneumothorax => effusion
Small effusion, pneumothorax: none => effusion
Effusion: possible⏎Nodule: ?⏎Pneumothorax: cannot be excluded => effusion? pneumothorax? nodule?
Effusion:⏎Nodule: N/A⏎Pneumothorax: No => effusion? nodule?
Pneumonia: Yes/No⏎Cardiomegaly: not assessed⏎Pneumothorax: No => cardiomegaly? pneumonia?
Heart enlarged: No⏎Effusion present: No =>
Heart size normal: No⏎Effusion: No => cardiomegaly?
Heart size: enlarged⏎Pleura: no⏎Nodule on the left => cardiomegaly nodule
No evidence of:⏎- effusion⏎- pneumothorax⏎The heart is enlarged => cardiomegaly
Negative for: effusion, pneumothorax =>
""")


def test_a_later_version_outranks_what_it_corrects():
    assert not wrong("""
Small right pneumothorax. Cardiomegaly.⏎ADDENDUM: There is no pneumothorax. => cardiomegaly
No effusion.⏎*** Addendum by Dr Lee on 4 May ***⏎There is a small effusion. => effusion
Small effusion. Addendum (10:30): no effusion. =>
Small effusion.⏎CORRECTION: No effusion. =>
Small effusion.⏎AMENDED REPORT⏎FINDINGS: No effusion. =>
Small effusion. On further review there is no effusion. =>
ADDENDUM: No pneumothorax.⏎INDICATION: Pneumonia.⏎FINDINGS: Small pneumothorax. Nodule. => nodule
FINAL ADDENDUM⏎No pneumothorax.⏎FINAL REPORT⏎Small pneumothorax. =>
ADDENDUM: No pneumothorax.⏎⏎Small pneumothorax. => pneumothorax?
Small effusion.⏎ADDENDUM: No effusion.⏎ADDENDUM 2: There is a small effusion after all. => effusion
Small effusion.⏎ADDENDUM: "Small effusion" should read "No effusion". =>
No effusion.⏎ADDENDUM: "No effusion" should read "Small effusion". => effusion
Left pneumothorax.⏎ADDENDUM: "Pneumothorax" should read "pneumonia". => pneumothorax? pneumonia
Small pneumothorax.⏎ADDENDUM: The pneumothorax described above is a skin fold. => pneumothorax?
Small pneumothorax.⏎ADDENDUM: The line at the apex is a skin fold. => pneumothorax?
Small pneumothorax.⏎ADDENDUM: The pneumothorax was discussed with the ward. => pneumothorax
Small pneumothorax.⏎ADDENDUM: The ward was told at 10:30. => pneumothorax
Small pneumothorax.⏎ADDENDUM: The pneumothorax is doubtful. => pneumothorax?
Possible pneumothorax.⏎ADDENDUM: The pneumothorax is confirmed. => pneumothorax
Right effusion.⏎ADDENDUM: There is no left effusion. => effusion
Right effusion. Cardiomegaly.⏎ADDENDUM: The effusion is on the left. => effusion cardiomegaly
WET READ: Small pneumothorax.⏎FINAL REPORT⏎FINDINGS: No pneumothorax. =>
WET READ: Small pneumothorax.⏎FINDINGS: No pneumothorax. =>
Preliminary report: pneumonia.⏎Final report: The lungs are clear. => pneumonia?
Preliminary report: pneumonia.⏎Final report: I agree. => pneumonia
FINDINGS: No effusion.⏎PRELIMINARY REPORT⏎FINDINGS: Small effusion. =>
PRELIMINARY: Effusion.⏎FINAL REPORT No effusion is seen. =>
Effusion.⏎THIS REPORT HAS BEEN AMENDED. No effusion is seen. =>
PRELIM: Small effusion. FINAL: No effusion. =>
FINDINGS: Small effusion.⏎FINAL IMPRESSION: No acute disease.⏎Final report signed by Dr Lee. => effusion
""")


def test_ages_comparisons_and_spelling():
    assert not wrong("""
FINDINGS: The heart is enlarged for a 6 year old. => cardiomegaly
The film of this 54-year-old shows a large effusion. => effusion
A 70 y/o with known pneumonia now has a small effusion. => effusion
61-year-old man with pneumonia.⏎FINDINGS: The lungs are clear. =>
No new effusion. The heart is normal. => effusion?
No new or enlarging nodule. No pneumothorax. => nodule?
No new effusion. There is no effusion. =>
No new consolidation and no effusion. =>
Small effusion. No new effusion. => effusion
Small effusion, otherwise unchanged. No pneumothorax. => effusion cardiomegaly? pneumonia? nodule?
No pneumothorax. No other interval change. => effusion? cardiomegaly? pneumonia? nodule?
No pneumothorax. The remainder of the chest is stable. => effusion? cardiomegaly? pneumonia? nodule?
No pneumothorax. No change since May. => effusion? cardiomegaly? pneumonia? nodule?
The lungs are clear. No change since May. =>
The lungs are clear. The bones are otherwise unchanged. =>
Small left pleural efusion. => effusion?
Large right pneumothroax. => pneumothorax?
Bilateral effussions and mild cardiomegally. => effusion? cardiomegaly?
There is a pneumo thorax and a 5 mm module. => pneumothorax? nodule?
There is no pleural efusion. =>
The left hemithorax is clear. Spinal fusion. =>
The effusion cannot be assessed. => effusion?
""")


UNREAD = {
    evidence.NO_DESCRIPTION: "N/A|No interval change.|Report pending|Please see the report of the chest CT.|Chest PA"
    "|The tube ends 4 cm above the carina.|Evaluate for pneumothorax.|No new findings.|Signed by Dr Lee.|See CT report"
    " for the heart and lungs, which are normal.|Effusion: Yes/No|Chest pain and fever.",
    evidence.CANCELLED: "Cancelled.|The examination was cancelled. The lungs are clear.|Patient refused the film."
    "|Small effusion.\nADDENDUM: This report is for a different patient.|Chest X-ray for pneumonia not performed.",
    evidence.NOT_INTERPRETED: "Outside images for storage only.|This chest film has not been interpreted."
    "|Imported for comparison purposes only. Known effusion.",
    evidence.NON_DIAGNOSTIC: "The image is non-diagnostic.|Nondiagnostic study. No gross pneumothorax."
    "|The lungs cannot be assessed because of motion.",
    evidence.OTHER_PART: "Left knee: small effusion. No fracture.|EXAM: XR ABDOMEN\nThe lung bases are clear."
    "|CT head. No acute abnormality.",
}


@pytest.mark.parametrize("cause", UNREAD)
def test_absent_needs_evidence(cause):
    for text in UNREAD[cause].split("|"):
        answers, found = read_report([text], FINDINGS)
        assert (found, {mark for mark, _ in answers}) == (cause, {-1}), text


def test_what_only_looks_like_a_disclaimer():
    assert not wrong("""
No acute disease. =>
Normal study. =>
The lungs are clear. The lateral view is non-diagnostic. =>
The lungs are clear. A lateral film was not obtained. =>
The lungs are clear. Please see the CT report. =>
HISTORY: Operation cancelled.⏎FINDINGS: The lungs are clear. =>
The lungs are clear. Old injury of the left shoulder. =>
A small nodule, not reported previously. => nodule
Non-diagnostic film, but there is a large effusion. => effusion pneumothorax? cardiomegaly? pneumonia? nodule?
""")


def test_a_sign_that_the_report_explains_is_dropped(tmp_path):
    (task := tmp_path / "a.yaml").write_text(
        "findings: [coin]\nphrases: {coin: {uncertain: [round opacity], explained: [nipple]}}"
    )
    coin = load_findings(None, str(task))
    ends = [", likely the nipple.", ". This represents the nipple.", " may represent the nipple.", " near the nipple."]
    assert [read_report([f"A round opacity{end}"], coin)[0][0][0] for end in ends] == [0, 0, -1, -1]


def marks_of(folder, table, text="text"):
    (folder / "in.csv").write_text(table.replace(" / ", "\n"))
    label_sheet(folder / "in.csv", text.split(","), FINDINGS[:1], folder / "out.csv")
    return " ".join(row["effusion"] for row in csv.DictReader((folder / "out.csv").read_text().splitlines()))


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("accession,line,text / A1,1,Large effusion / A2,1,Clear lungs / A1,2,Normal heart", "1 0 1"),
        ("accession,seq,text / A1,2,effusion. / A1,1,There is no", "0 0"),
        ("accession,text / A1,HISTORY / A1,Effusion / A1,FINDINGS / A1, / A1,Clear lungs", "0 0 0 0 0"),
        ("study_id,time,text / 7,10:01,Large effusion / 7,10:02,Normal heart", "1 1"),
        ("ref,text / X7,Large effusion / X7,Normal heart / X8,Normal heart", "1 1 0"),
        ("accession,text / A1,Normal heart / ,Large effusion / A2,Normal heart / ,Clear lungs", "1 1 0 0"),
        ("mrn,line,text / 7,1,Large effusion / 7,2,Normal heart / 7,1,Normal heart / 7,2,Clear lungs", "1 1 0 0"),
        ("accession,section,text / A1,History,Effusion / A1,Findings,Clear lungs", "0 0"),
        ("accession,status,text / A1,F,No effusion / A1,P,Small effusion", "0 0"),
        ("accession,reader,text / A1,a,Small effusion / A1,b,Addendum: no effusion", "0 0"),
        ("accession,text / A1,Small effusion / A1,No effusion", "-1 -1"),
        # These are different reports.
        ("accession,reader,text / A1,a,Small effusion / A1,b,No effusion", "1 0"),
        ("mrn,text / 7,Small effusion / 7,Clear lungs", "1 0"),
        ("accession,file,text / A1,a.png,Small effusion / A1,b.png,Clear lungs", "1 0"),
        ("accession,text / NULL,Small effusion / NULL,Clear lungs / ,Clear lungs", "1 0 0"),
    ],
)
def test_the_rows_of_one_report_are_read_together(tmp_path, table, expected):
    assert marks_of(tmp_path, table) == expected


def test_columns_that_are_versions_or_fields(tmp_path):
    assert marks_of(tmp_path, "id,addendum,text / 1,No effusion,Effusion / 2,,Effusion", "text,addendum") == "0 1"
    fields = "accession,field,value / A1,Effusion,No / A1,Nodule,Yes / A2,Nodule,No / A2,Effusion,Yes"
    assert marks_of(tmp_path, fields, "field,value") == "0 0 1 1"


def test_a_report_whose_lines_are_not_quoted_is_refused(tmp_path):
    with pytest.raises(InputError, match="row 3 seems to be a line of the report above"):
        marks_of(tmp_path, "accession,text / A1,Normal heart / Large effusion / A2,Clear lungs")


def test_many_unread_reports_stop_the_command(tmp_path):
    texts = ["Clear lungs"] * 20 + ["Exam cancelled"] * 6 + ["See CT"] * 4
    (sheet := tmp_path / "a.csv").write_text("id,text\n" + "".join(f"{n},{text}\n" for n, text in enumerate(texts)))
    words = ("read-reports", sheet, "--text", "text", "--findings", "effusion", "--csv", out := tmp_path / "b.csv")
    error = " ".join(command("flwr-client", *words, status=2).stderr.split())
    assert "10 of 30" in error and "cancelled or withdrawn (6 reports, the first in row 22)" in error
    assert not out.exists()
    command("flwr-client", *words, "--allow-unread")
    assert out.read_text().count(",-1,") == 10
