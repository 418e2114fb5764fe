"""How well `read-reports` agrees with the indexers of the Indiana University reports in Open-i.

python -m benchmarks.reports SHEET (tuning | held-out) [--mistakes]

SHEET has the columns uid, Problems, findings and impression. The uid divides its reports into two parts.
"""

import csv
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from cxrfed.client.labels.report_phrases import load_findings
from cxrfed.client.labels.report_reading import EMPTY
from cxrfed.client.labels.report_sheet import label_sheet

TERMS = {
    "cardiomegaly": "Cardiomegaly",
    "effusion": "Pleural Effusion",
    "atelectasis": "Pulmonary Atelectasis",
    "pneumothorax": "Pneumothorax",
    "edema": "Pulmonary Edema",
    "nodule": "Nodule",
}
PARTS = {"tuning": range(6), "held-out": range(6, 8)}  # uid modulo 8


def labelled(sheet: Path, part: str) -> list[dict[str, str]]:
    with sheet.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(row["uid"]) % 8 in PARTS[part]]
    with tempfile.TemporaryDirectory() as folder:
        reports, out = Path(folder, "reports.csv"), Path(folder, "findings.csv")
        with reports.open("w", encoding="utf-8", newline="") as file:
            writer = csv.DictWriter(file, ["uid", "Problems", "findings", "impression"], extrasaction="ignore")
            writer.writeheader()
            writer.writerows(row for row in rows if row["Problems"] != "No Indexing")
        start = time.process_time()
        summary = label_sheet(reports, ["findings", "impression"], load_findings(list(TERMS), None), out)
        unread = {cause: len(numbers) for cause, numbers in summary.unread.items()}
        print(f"{summary.reports} reports in {time.process_time() - start:.1f} s of one core; not read: {unread}")
        with out.open(encoding="utf-8", newline="") as file:
            return list(csv.DictReader(file))


def f1(right: int, mistakes: int) -> float:
    return 2 * right / max(2 * right + mistakes, 1)


def main() -> None:
    rows = labelled(Path(sys.argv[1]), sys.argv[2])
    # A row without text is marked unknown, which is no claim to be right or wrong about.
    empty = [row for row in rows if row["edema_sentence"] == f"(not read: {EMPTY})"]
    rows = [row for row in rows if row not in empty]
    counts: dict[str, Counter[tuple[bool, str]]] = {name: Counter() for name in TERMS}
    for name, term in TERMS.items():
        for row in rows:
            indexed = term in row["Problems"].split(";")
            counts[name][indexed, row[name]] += 1
            if indexed == (row[name] == "0") and "--mistakes" in sys.argv:
                print(row["uid"], name, row[name], row[f"{name}_sentence"])
    print(f"{len(empty)} empty reports are left out.")
    print("| finding | indexed | missed | wrongly 1 | wrongly -1 | F1 | F1 without -1 |\n" + "|---" * 7 + "|")
    for name, count in (*counts.items(), ("all six", sum(counts.values(), Counter()))):
        sure, missed, wrong, doubted = count[True, "1"], count[True, "0"], count[False, "1"], count[False, "-1"]
        # The indexers list probable findings too, so uncertain counts as present.
        found = sure + count[True, "-1"]
        scores = f"{f1(found, missed + wrong + doubted):.3f} | {f1(sure, missed + wrong):.3f}"
        print(f"| {name} | {found + missed} | {missed} | {wrong} | {doubted} | {scores} |")


if __name__ == "__main__":
    main()
