"""A Hugging Face encoder beside the default, as real processes over TLS: time, memory, traffic and AUROC.

python -m benchmarks.encoders OUT LEFT_OUT HOSPITAL... [ARM ...] [SETTING=VALUE ...]

The hospitals train healthy against abnormal, and all films of LEFT_OUT are then scored. An arm is `default`, `head`,
`head-again` or `lora`. `head-again` uses the state folders that `head` left. Times are CPU seconds of all processes.
"""

import json
import os
import resource
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from benchmarks.left_out import films_of
from benchmarks.processes import METER, deploy, line, output
from benchmarks.sheets import read_sheet, write_site

ENCODER = "model=hf:facebook/dinov2-small"
ARMS = {"default": [], "head": [ENCODER], "head-again": [ENCODER], "lora": [ENCODER, "recipe.train=lora"]}


def cpu_seconds() -> float:
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def megabytes(audit_log: Path, run: str) -> dict[str, float]:
    """In and out at one site. A round includes its validation."""
    by_round, latest = Counter[int](), 0
    for entry in map(json.loads, audit_log.read_text().splitlines()):
        if entry.get("run") == run:
            is_closing = entry.get("split") == "test" or entry["work"] in ("Calibrate", "BinScores")
            latest = -1 if is_closing else entry.get("round", latest)
            by_round[latest] += entry["size"] / 1e6
    later = [size for number, size in by_round.items() if number > 1]
    return {"first round": by_round[1], "largest later round": max(later), "whole run": by_round.total()}


def left_out(model: Path, hospital: Path, sheet: Path) -> dict[str, float]:
    before, rows = cpu_seconds(), films_of(hospital)
    output("flwr-client", "predict", model, hospital / "images", "--csv", sheet)
    results = {Path(row["file"]).name: row for row in read_sheet(sheet)}
    found = [(row["label"] == "abnormal", results[Path(row["file"]).name]) for row in rows]
    truth = [is_sick for is_sick, _ in found]
    return {
        "AUROC": roc_auc_score(truth, [float(row["abnormal"]) for _, row in found]),
        "balanced accuracy": balanced_accuracy_score(truth, [row["prediction"] == "abnormal" for _, row in found]),
        "seconds a film": (cpu_seconds() - before) / len(rows),
    }


def measure(out: Path, arm: str, other: Path, sites: list[Path], settings: list[str]) -> dict[str, Any]:
    root, states = out / arm, out / f"{arm.removesuffix('-again')}-states"
    if not (timing := root / "seconds").exists():
        root.mkdir()
        before, client = cpu_seconds(), [sys.executable, "-c", METER, *line("flwr-client")]
        deploy(root, sites, "classes=[normal,abnormal]", *ARMS[arm], *settings, client=client, states=states)
        timing.write_text(str(cpu_seconds() - before))
    seconds, run = float(timing.read_text()), json.loads((root / "run/run.json").read_text())["id"]
    by_site = json.loads((root / "run/metrics.json").read_text())["test"]["sites"]
    found = {
        "seconds": seconds,
        "films": sum(len(films_of(site)) for site in sites),
        "peak MB of a client": max(int(each) for each in (root / "log").read_text().split("\n") if each.isdigit())
        / 1024,
        "MB": megabytes(states / sites[0].name / "audit.jsonl", run),
        "AUROC on test films": {name: each["healthy_against_sick"] for name, each in by_site.items()},
    }
    print(arm, found, flush=True)
    return (
        found if arm == "head-again" else found | {other.name: left_out(root / "run/model", other, root / "scores.csv")}
    )


def main(out: Path, other: Path, *words: str) -> None:
    os.environ["CXRFED_STATE"] = str(out / "state")
    settings, arms = [word for word in words if "=" in word], [word for word in words if word in ARMS]
    sites = []
    for hospital in (Path(word) for word in words if word not in (*settings, *arms)):
        sites.append(site := out / "sites" / hospital.name)
        if not site.exists():
            write_site(hospital, films_of(hospital), site)
    for arm in arms or ARMS:
        if not (file := out / f"{arm}.json").exists():
            file.write_text(json.dumps(measure(out, arm, other, sites, settings), indent=2))
        print(arm, file.read_text())


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve(), *sys.argv[3:])
