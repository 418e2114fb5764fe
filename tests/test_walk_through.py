"""The commands in docs/walk-through.md, as real processes on the films that the page draws."""

import contextlib
import csv
import json
import re
import shlex
from pathlib import Path

import pytest

from tests.deployed import free_port
from tests.processes import Forked
from tests.support import APT, ROOT, metrics, rounds, weights

PAGE = (ROOT / "docs/walk-through.md").read_text("utf-8")
SMALL = (*APT, "rounds=4")


def blocks(language):
    return "".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S))


def follow_the_page():
    """In the current folder. Returns what each kind of command printed last."""
    exec(blocks("python"), {})
    printed, background = {}, []
    with contextlib.ExitStack() as stack:
        for number, line in enumerate(blocks("sh").replace("--port 9092", f"--port {free_port()}").splitlines()):
            words, log = shlex.split(line.removesuffix("&")), Path(f"{number}.log").absolute()
            small = SMALL if words[:2] == ["flwr-server", "run"] else ()
            process = stack.enter_context(Forked(*words, *small, log=log))
            if line.endswith("&"):
                background.append((process, log))
            else:
                assert process.wait(300) == 0, f"{line}\n{log.read_text()}"
                printed[words[1]] = log.read_text()
        assert len(background) == 2
        for process, log in background:
            assert process.wait(60) == 0, log.read_text()
    return printed


def rows(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_the_walk_through_ends_with_a_calibrated_model_that_works_at_a_third_hospital(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    printed = follow_the_page()

    run = tmp_path / "runs/first"
    assert len(rounds(run)) == 4
    assert metrics(run)["test"]["within"]["healthy_against_sick"]["value"] > 0.9
    assert "each can work out the other's update" in printed["run"]
    assert "First model" in (run / "report.html").read_text()
    for site in ("north", "south"):
        assert len(list(tmp_path.glob(f"{site}-state/runs/*/model/model.safetensors"))) == 1

    # The cut-off comes from east's 48 healthy patients outside its test split, and changes no weight.
    (cutoff,) = json.loads((tmp_path / "east-model/model.json").read_text())["cutoffs"]
    assert (cutoff["kind"], cutoff["rate"], cutoff["patients"]) == ("specificity", 0.8, 48)
    (tmp_path / "east-model").rename(tmp_path / "model")
    assert (weights(tmp_path) == weights(run)).all()

    (report,) = tmp_path.glob("east-state/reports/[0-9]*.html")
    assert report.name in printed["evaluate"]
    assert re.search(r"^east +36 ", printed["evaluate"], re.M), printed["evaluate"]

    healthy = {Path(row["file"]).name: row["label"] == "normal" for row in rows("new-films/labels.csv")}
    called = {Path(row["file"]).name: row["prediction"] == "normal" for row in rows("predictions.csv")}
    assert called.keys() == healthy.keys()
    assert sum(called[name] == healthy[name] for name in healthy) >= 25  # of 30; "always sick" gets 20

    assert "specificity 0.8" in printed["use"]
    assert "Scored 180 new films" in printed["monitor"]
    assert f"disagree on {len(rows('corrections.csv'))} of 180 films" in printed["review"]
