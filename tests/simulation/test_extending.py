"""What docs/python.md and docs/architecture.md tell researchers they can do."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import cxrfed
from cxrfed.common import plugins
from cxrfed.server.strategies.table import STRATEGIES
from tests.scripted import Hospitals
from tests.support import ROOT, TINY, rounds, simulate, weights


class Timid(cxrfed.UpdateStrategy):
    """Moves each weight as little as any site did."""

    def combine(self, previous, updates):
        changes = np.array([update.values - previous for update in updates])
        return previous + np.take_along_axis(changes, np.abs(changes).argmin(axis=0)[None], axis=0)[0]


class Pooling(nn.Sequential):
    def __init__(self):
        super().__init__(nn.AdaptiveAvgPool2d(4), nn.Flatten(), nn.Linear(48, 8))


def test_a_new_strategy_is_one_class_and_one_table_entry(sites, tmp_path, monkeypatch):
    monkeypatch.setitem(STRATEGIES, "timid", Timid)
    words = [*TINY, "rounds=1", f"data={sites}"]
    by_table = weights(simulate(tmp_path / "table", *words, "strategy=timid"))
    assert np.array_equal(by_table, weights(cxrfed.simulate(*words, strategy=Timid, out=tmp_path / "given").folder))
    assert not np.array_equal(by_table, weights(simulate(tmp_path / "fedavg", *words)))


def test_a_loss_and_a_backbone_of_ones_own(sites, tmp_path, monkeypatch):
    def constant(logits, allowed):
        return logits.clamp(-1, 1).sum(dim=1) * 0 + 7

    monkeypatch.setattr(plugins, "_given", {})
    backbone = Pooling()
    run = cxrfed.simulate("model.side=32", rounds=1, loss=constant, backbone=backbone, data=sites, out=tmp_path / "run")
    assert rounds(run.folder)[0]["train_loss"] == pytest.approx(7)
    plugins._given.clear()
    with pytest.raises(cxrfed.InputError, match="own_Pooling"):
        cxrfed.load_model(run.folder / "model")
    model = cxrfed.load_model(run.folder / "model", backbone=Pooling)
    assert torch.allclose(model._saved.network.stages[0].backbone[2].weight, backbone[2].weight, atol=1e-4)
    assert model.predict(sites / "west")[0].prediction == "undecided", "a constant loss teaches nothing"


def test_an_installed_package_offers_them_by_entry_point(sites, tmp_path, monkeypatch):
    package = tmp_path / "site-packages/ours-1.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: ours\nVersion: 1.0\n")
    (package / "entry_points.txt").write_text(
        f"[cxrfed.backbones]\npooling = {__name__}:Pooling\n[cxrfed.strategies]\nslow = {__name__}:Timid\n"
        "[cxrfed.losses]\nplain = cxrfed.client.training.loss:label_loss\n"
    )
    words = ["model.side=32", "rounds=1", "model=pooling", "strategy=slow", f"data={sites}"]
    monkeypatch.syspath_prepend(package.parent)
    assert rounds(simulate(tmp_path / "run", *words, "recipe.loss=plain"))[0]["sites"] == ["east", "north"]
    with pytest.raises(cxrfed.Failure, match="east failed"):
        simulate(tmp_path / "other", *words, "recipe.loss=absent")


def test_flowers_strategies_run_and_resume(teachers, tmp_path):
    strategy = {"kind": "flower", "name": "FedYogi", "options": {"eta": 0.003}}
    words = [*TINY, "rounds=2", "secure_aggregation=true", f"data={teachers}"]
    whole = cxrfed.simulate(*words, strategy=strategy, out=tmp_path / "whole").folder
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            "cxrfed.server.federation.progress.Progress.announce", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt)
        )
        cxrfed.simulate(*words, strategy=strategy, out=tmp_path / "stopped")
    assert len(rounds(tmp_path / "stopped")) == 1
    resumed = cxrfed.simulate(out=tmp_path / "stopped").folder
    assert [line["train_loss"] for line in rounds(resumed)] == [line["train_loss"] for line in rounds(whole)]
    assert np.array_equal(weights(resumed), weights(whole))


@pytest.mark.slow
def test_importing_changes_nothing_process_wide_beside_a_users_own_modules(tmp_path):
    (tmp_path / "configs").mkdir()
    for file in ("common.py", "client.py", "configs/__init__.py"):
        (tmp_path / file).write_text("raise SystemExit('the wrong module')")
    code = """
import logging, os, warnings
import flwr.serverapp, hydra, matplotlib.figure, PIL.Image, pydicom.pixels, scipy.optimize, scipy.stats, timm, torch

def state():
    ours = [each for each in warnings.filters if each[3] and any(name in str(each[3]) for name in ("PIL", "pydicom"))]
    names = "", "pydicom", "flwr"
    loggers = [(each.level, each.disabled, each.handlers[:]) for each in map(logging.getLogger, names)]
    return dict(os.environ), PIL.Image.MAX_IMAGE_PIXELS, ours, loggers, torch.get_num_threads()

before = state()
import cxrfed
cxrfed.simulate, cxrfed.load_model
assert state() == before
"""
    telemetry_unset = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=telemetry_unset, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def manuals_ditto():
    """The manual's example, run as it stands."""
    (code,) = (each for each in (ROOT / "docs/python.md").read_text().split("```") if "class Ditto" in each)
    assert len(code.splitlines()) < 60
    exec(code.removeprefix("python"), names := {})
    return names["Ditto"], names["run"]


@pytest.mark.slow
def test_the_manuals_personalised_method_gives_each_site_a_model_of_its_own(teachers, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_given", {})
    monkeypatch.chdir(tmp_path)
    assert "the method own_Ditto" in manuals_ditto()[1].report.read_text()

    def trained(root, *more, is_dead=lambda name, request: False):
        grid = Hospitals(tmp_path / root, [teachers / "east", teachers / "west"], is_dead)
        folders = [grid.train("rounds=2", *more)]
        folders += [next(grid.state(name).folder.glob("runs/*")) for name in ("east", "west")]
        return [weights(each) for each in folders]

    def is_killed(name, request):
        if name == "west" and getattr(getattr(request, "work", None), "round", 0) == 2:
            raise KeyboardInterrupt

    method = "recipe.method=own_Ditto", "recipe.options.pull=0.1"
    shared, east, west = trained("ditto", *method)
    assert not np.array_equal(east, west) and not np.array_equal(east, shared)
    with pytest.raises(KeyboardInterrupt):
        trained("stopped", *method, is_dead=is_killed)
    assert np.array_equal(trained("stopped", *method), [shared, east, west]), "a repeated round starts from its state"


def test_a_method_sees_the_features_the_global_model_and_its_own_state(sites, tmp_path, monkeypatch):
    class Watching(cxrfed.Method):
        def begin(self, global_model):
            self.global_model, self.drift = global_model, []
            self.state["rounds"] = self.state.get("rounds", torch.tensor(0)) + 1

        def penalty(self, step):
            self.drift.append((step.features - self.global_model.features(step.films)).abs().max().item())
            return -step.loss(step.logits) * self.options["undo"]

        def end(self):
            ended.append((self.state["rounds"].item(), self.drift[0], max(self.drift)))

    monkeypatch.setattr(plugins, "_given", {})
    for undo in (0, 1):
        words, ended = ["model.side=32", "rounds=2", "sites=[north]", f"recipe.options.undo={undo}"], []
        cxrfed.simulate(*words, method=Watching, backbone=Pooling(), data=sites, out=tmp_path / str(undo))
        assert [(number, first, most > 0) for number, first, most in ended] == [(1, 0, not undo), (2, 0, not undo)]
