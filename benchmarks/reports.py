"""How well `read-reports` agrees with the indexers of the Indiana University reports in Open-i.

python -m benchmarks.reports SHEET (tuning | held-out) [--mistakes]

SHEET has the columns uid, Problems, findings and impression. The uid divides its reports into two halves.
"""

import csv
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from cxrfed.client.labels.report_phrases import load_findings
from cxrfed.client.labels.report_sheet import EMPTY, label_sheet

TERMS = {
    "cardiomegaly": "Cardiomegaly",
    "effusion": "Pleural Effusion",
    "atelectasis": "Pulmonary Atelectasis",
    "pneumothorax": "Pneumothorax",
    "edema": "Pulmonary Edema",
    "nodule": "Nodule",
}
HALVES = {"tuning": (0, 1), "held-out": (2, 3)}  # uid modulo 4


def labelled(sheet: Path, half: str) -> list[dict[str, str]]:
    with sheet.open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if int(row["uid"]) % 4 in HALVES[half]]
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


def main() -> None:
    rows = labelled(Path(sys.argv[1]), sys.argv[2])
    # A row without text is marked unknown, which is no claim to be right or wrong about.
    empty = [row for row in rows if EMPTY in row["edema_sentence"]]
    rows = [row for row in rows if row not in empty]
    counts: dict[str, Counter[tuple[bool, bool]]] = {name: Counter() for name in TERMS}
    for name, term in TERMS.items():
        for row in rows:
            # The indexers list probable findings too, so uncertain counts as present.
            indexed, called = term in row["Problems"].split(";"), row[name] != "0"
            counts[name][indexed, called] += 1
            if indexed != called and "--mistakes" in sys.argv:
                print(row["uid"], name, row[name], row[f"{name}_sentence"])
    print("| finding | indexed | missed | wrongly called | F1 |\n|---|---|---|---|---|")
    for name, count in (*counts.items(), ("all six", sum(counts.values(), Counter()))):
        found, missed, wrong = count[True, True], count[True, False], count[False, True]
        print(f"| {name} | {found + missed} | {missed} | {wrong} | {2 * found / (2 * found + missed + wrong):.3f} |")
    wrong += len(empty) * len(TERMS)
    strict = 2 * found / (2 * found + missed + wrong)
    print(f"All six, if the {len(empty)} empty reports count as wrongly called: {strict:.3f}")


if __name__ == "__main__":
    main()
