import json
import shutil
from dataclasses import astuple

import numpy as np
import pytest

from cxrfed.client.inference.paired import paired_difference
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import default_task
from tests.support import APT, command, metrics


def test_compare_reports_every_arm_and_resumes(sites, external, tmp_path, open_page):
    words = ["compare", *APT, "rounds=1", "seeds=[0,1]", "calibrate=false"]
    words += [f"data={sites}", f"external={external}", f"out={tmp_path}"]
    command("flwr-sim", *words)
    found = json.loads((tmp_path / "compare.json").read_text())
    assert (len(found["matrix"]), found["cannot_train_alone"]) == (7, ["west"])
    assert list(found["matrix"]["without west"]) == ["all sites", "east", "north", "west", "abroad"]
    by_run = [metrics(tmp_path / f"seed-{seed}/federation")["test"]["all"]["balanced_accuracy"] for seed in (0, 1)]
    assert found["matrix"]["federation"]["all sites"]["balanced_accuracy_by_seed"] == pytest.approx(by_run)
    within = [metrics(tmp_path / f"seed-{seed}/federation")["test"]["all"]["healthy_against_sick"] for seed in (0, 1)]
    assert found["matrix"]["federation"]["all sites"]["healthy_against_sick"] == pytest.approx(np.mean(within))
    together, alone = (found["matrix"][arm]["east"]["healthy_against_sick"] for arm in ("federation", "east alone"))
    assert found["joining"]["east"]["healthy_against_sick"]["difference"] == pytest.approx(together - alone, abs=0.001)
    assert metrics(tmp_path / "seed-0/pooled")["data"]["pooled"]["patients"]["train"] == 93
    assert list(found["joining"]) == ["east", "north"]
    assert "did joining help?" in open_page(tmp_path / "report.html")

    shutil.rmtree(tmp_path / "seed-1/pooled")
    assert command("flwr-sim", *words).stderr.count(": done") == 13
    assert json.loads((tmp_path / "compare.json").read_text()) == found


def test_the_paired_interval_counts_patients_not_films():
    def interval(repeats):
        labels, patients = np.repeat(np.arange(40) % 2, repeats), np.repeat(np.arange(40), repeats)
        worse = np.where(patients < 10, 2, labels)
        one, other = (
            ScoredFilms(Calls(default_task()), labels[:, None], patients, np.eye(3)[calls] - 2, calls[:, None])
            for calls in (labels, worse)
        )
        return paired_difference([one], [other])[2]

    assert astuple(interval(1)) == pytest.approx(astuple(interval(9)))
    assert 0 < interval(1).low < interval(1).value == 0.25 < interval(1).high
