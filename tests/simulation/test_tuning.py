import json
import sys

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.training.augment import augment, move_by
from cxrfed.client.training.loop import cyclic_share
from cxrfed.client.training.selection import folds_by_patient
from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.folder import load_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.simulation.experiments.tuning.command import tune
from cxrfed.simulation.experiments.tuning.search import Trial, propose, read_trials, search_space
from cxrfed.simulation.sites import SimulatedSite
from tests.processes import Forked
from tests.support import TINY, command, metrics, plain_recipe, rounds, simulate, wait_until

SPACE = search_space(plain_recipe(optimizer="sgd"), set())


@given(st.lists(st.integers(0, 40), min_size=1, max_size=120), st.integers(2, 10))
def test_folds_keep_patients_whole_and_labels_even(patients, count):
    patients = np.array(patients)
    folds = folds_by_patient(FilmSet(None, patients, patients[:, None] % 3, patients), count)
    assert all(len(set(folds[patients == each])) == 1 for each in set(patients))
    for label in range(3):
        assert np.ptp([len(set(patients[(patients % 3 == label) & (folds == fold)])) for fold in range(count)]) <= 1


def test_the_search_closes_in_and_names_what_spoils_trials():
    trials, random = [], np.random.default_rng(0)
    while len(trials) < 50:
        trials += propose(SPACE, trials, 1, 0, 50)
        rate = trials[-1].values["learning_rate"]
        trials[-1].by_fold = [
            0.1 if rate > 0.03 else 0.9 - 0.03 * abs(np.log10(rate / 0.003)) + random.normal(0, 0.002)
        ]
    reading = read_trials(SPACE, trials)
    assert set(reading.defective) >= {place for place, trial in enumerate(trials) if trial.score == 0.1} != set()
    assert reading.cause == "learning_rate"
    assert 0.002 < reading.chosen["learning_rate"] < 0.005


def test_correlations_are_pearsons():
    values = {"learning_rate": 0.01, "weight_decay": 0.001, "batch_size": 8}
    reading = read_trials(SPACE, [Trial(values | {"momentum": each}, [1.5 - each]) for each in (0.5, 0.6, 0.7, 0.9)])
    assert reading.correlations == dict.fromkeys(values) | {"momentum": pytest.approx(-1)}


def test_the_cyclic_rate_is_a_triangle():
    assert [cyclic_share(done, 4) for done in (0, 1, 2, 3, 4, 6)] == pytest.approx([0.1, 0.55, 1, 0.55, 0.1, 1])


def test_the_crop_is_224_of_256_and_originals_stay_unmoved():
    preprocessing = parse_settings(Simulation, ["recipe=imbalance"]).spec.preprocessing
    assert (preprocessing.side, preprocessing.window) == (256, 224)
    torch.manual_seed(0)
    films = torch.zeros(200, 1, 256, 256)
    films[..., 127:129, 127:129] = 1
    rows = augment(films, "crop").flatten(1).argmax(dim=1) // 256 - 127.5
    assert 14 < rows.abs().max() < 20
    assert torch.allclose(move_by(films[:1], torch.tensor([[0.5, 0, 1]])), films[:1], atol=1e-4)


def test_the_imbalance_recipe_normalises_by_the_films_and_stops_early(sites, tmp_path):
    words = [*TINY, "recipe=imbalance", "recipe.stop_patience=1", "recipe.learning_rate=1e-9", "rounds=30"]
    run, settings = simulate(tmp_path / "run", *words, data=sites), parse_settings(Simulation, words)
    areas = [line["val_auprc"] for line in rounds(run)]
    assert len(areas) - 1 == metrics(run)["kept_round"] == np.argmax(areas) + 1
    pixels = (
        SimulatedSite("all", tuple(sites.iterdir())).read_films(settings, settings.spec).splits["train"].pixels() / 255
    )
    stage = load_model(run / "model")[0].stages[0]
    assert (stage.mean[0].item(), stage.deviation[2].item()) == pytest.approx((pixels.mean(), pixels.std()), abs=0.005)


def test_a_federation_tunes_resumes_after_a_kill_and_tests_once(sites, tmp_path, open_page):
    words = [*TINY, "trials=3", "folds=2", "candidates=2", "rounds=1", f"data={sites}"]
    with Forked("flwr-sim", "tune", *words, f"out={tmp_path / 'killed'}"):
        wait_until((tmp_path / "killed/seed-0/trials/002-2").exists)
    for name in ("killed", "whole"):
        tune([*words, f"out={tmp_path / name}"])
    out = tmp_path / "killed/seed-0"
    assert (out / "trials.csv").read_text() == (tmp_path / "whole/seed-0/trials.csv").read_text()
    assert rounds(out / "trials/001-1")[0]["sites"] == ["east", "north", "west"]
    assert sum(rounds(out / f"trials/001-{fold}")[0]["val_films"] for fold in (1, 2)) == 124
    (tested,) = out.rglob("metrics.json")
    scores = {each.parent: json.loads(each.read_text())["auprc"] for each in out.glob("candidate-*/validated.json")}
    assert tested.parent == max(sorted(scores), key=scores.get)
    assert "correlation with the score" in open_page(out / "report.html")


def test_a_trial_that_diverges_scores_nothing(sites, tmp_path, monkeypatch):
    def one_trial(space, trials, *_):
        return [
            Trial({"learning_rate": 1e-3, "momentum": 0.9, "weight_decay": 1e-5, "batch_size": 16, "cycle_rounds": 2})
        ]

    def diverging(stage, optimizer, films, loss, request, seed, methods):
        return float("nan") if request.plan.recipe.folds == 2 else 0.5

    monkeypatch.setattr("cxrfed.simulation.experiments.tuning.pipeline.propose", one_trial)
    monkeypatch.setattr("cxrfed.client.answers.plain_handler.train_stage", diverging)
    tune([*TINY, "trials=1", "folds=2", "candidates=1", "rounds=1", f"data={sites}", f"out={tmp_path}"])
    assert json.loads((tmp_path / "seed-0/trials.json").read_text())["trials"][0]["by_fold"] == [0, 0]


def test_tuning_without_optuna_says_what_to_install(sites, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    done = command("flwr-sim", "tune", *TINY, f"data={sites}", f"out={tmp_path}", status=2)
    assert "[tune] extra" in done.stderr


def test_trials_run_side_by_side_on_ray(sites, tmp_path):
    words = [*TINY, "trials=1", "folds=2", "candidates=1", "rounds=1", f"data={sites}"]
    with Forked("flwr-sim", "tune", *words, "backend=ray", f"out={tmp_path / 'ray'}", log=tmp_path / "log") as on_ray:
        assert on_ray.wait(300) == 0, (tmp_path / "log").read_text()
    tune([*words, f"out={tmp_path / 'local'}"])
    assert (tmp_path / "ray/seed-0/trials.csv").read_text() == (tmp_path / "local/seed-0/trials.csv").read_text()
