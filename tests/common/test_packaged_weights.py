"""`model.weights=cxr`."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.metrics import roc_auc_score

from cxrfed.client.images.decode import prepare, read_film
from cxrfed.common.config.settings import Deployment, Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.models import packaged
from cxrfed.common.models.decisions import log_odds
from cxrfed.common.models.folder import load_model, save_model
from cxrfed.common.models.probe import Probe, probe_like
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.records.metadata import ModelMetadata
from cxrfed.server.jobs.pretrained import starting_model
from tests.support import SHARED, command, film, needs_shared, simulate

FILMS = torch.tensor(np.stack([film(seed, seed % 3) for seed in range(4)]))[:, None, ::2, ::2] / 255


def started(*words):
    return starting_model(parse_settings(Simulation, ["model.side=64", *words]))


def odds(model, name, films=FILMS):
    task = model.spec.task
    return log_odds(task, model(films), task.sides[[task.answers.index(name)]])[:, 0].detach().numpy()


@pytest.mark.parametrize(
    ("words", "weights"),
    [
        ([], "cxr"),
        (["model=b0"], "cxr"),
        (["privacy=dp"], "cxr"),
        (["model=b1"], "imagenet"),
        (["recipe=paper"], "imagenet"),
        (["recipe=fedavg"], "imagenet"),
        (["recipe=imbalance"], "imagenet"),
        (["model.weights=imagenet"], "imagenet"),
    ],
)
def test_they_are_the_default_for_b0_under_the_default_recipe(words, weights):
    assert parse_settings(Deployment, words).model.weights == weights


def test_naming_b0_changes_nothing_and_other_networks_are_refused():
    assert parse_settings(Deployment, []) == parse_settings(Deployment, ["model=b0"])
    assert parse_settings(Deployment, []).model.side == 224
    assert parse_settings(Deployment, ["rounds=16"]).rounds == 16
    with pytest.raises(InputError, match="for model=b0 alone"):
        parse_settings(Deployment, ["model=b1", "model.weights=cxr"])
    assert packaged.FILE.stat().st_size <= 10_000_000


def test_a_known_question_starts_from_its_own_output_whatever_the_task_or_head():
    known = started("findings=[effusion,fracture,abnormal]")
    abnormal, effusion = odds(known, "abnormal"), odds(known, "effusion")
    assert min(np.ptp(abnormal), np.ptp(effusion), np.abs(abnormal - effusion).max()) > 0.01
    assert odds(known, "fracture") == pytest.approx(0, abs=1e-5)
    assert odds(started("findings=[Pleural Effusion]"), "Pleural Effusion") == pytest.approx(effusion, abs=1e-4)
    assert odds(started("task=tuberculosis"), "tuberculosis") == pytest.approx(abnormal, abs=1e-4)
    assert odds(started("classes=[abnormal,normal]"), "abnormal") == pytest.approx(abnormal, abs=1e-4)
    assert odds(started("classes=[normal,effusion]"), "effusion") == pytest.approx((abnormal + effusion) / 2, abs=1e-4)
    for model in (started(), started("hierarchy=hierarchical")):
        assert odds(model, "sick") == pytest.approx(abnormal, abs=1e-4)
        assert odds(model, "pneumonia") == pytest.approx(odds(model, "covid-19"), abs=1e-4)
    linear = started("model.head=linear").stages[0]
    assert torch.equal(linear.features(FILMS), known.stages[0].features(FILMS))


@pytest.mark.parametrize("words", [[], ["hierarchy=hierarchical"], ["findings=[effusion,fracture]"]])
def test_a_private_runs_probe_starts_as_the_head_at_the_mean_film(words):
    model = started(*words)
    mean = model.stages[0].features(FILMS).mean(dim=0).detach()
    direction = (mean / mean.norm()).numpy()
    logits = Probe(probe_like(model, direction, mean.norm().item()), direction)(mean[None])
    assert logits[0, 0].item() == pytest.approx(model.stages[0].head(mean[None])[0, 0].item(), abs=1e-3)
    assert not logits[0, 1:].any()


@pytest.mark.slow
def test_the_card_and_report_name_them_also_after_a_continued_run(sites, tmp_path, open_page):
    first = simulate(tmp_path / "first", "model.side=32", "rounds=1", data=sites / "east")
    second = simulate(tmp_path / "second", "rounds=1", init=first / "model", data=sites / "north")
    for run in (first, second):
        assert load_model(run / "model")[1].provenance.start == "cxr"
        for text in ((run / "model/MODEL_CARD.md").read_text(), open_page(run / "report.html")):
            assert "ChestX-ray14" in text and "no independent test" in text


@needs_shared
def test_untrained_they_find_and_place_the_disease_at_a_hospital_that_they_never_saw(tmp_path):
    site, model = SHARED / "cxr/sites/guangzhou", started("classes=[normal,abnormal]", "model.side=224")
    rows = [row for row in csv.DictReader((site / "labels.csv").read_text().splitlines()) if row["split"] == "val"][::4]
    pixels = np.stack([prepare(read_film(site / row["file"])[1], model.spec.preprocessing) for row in rows])
    found = odds(model, "abnormal", torch.tensor(pixels)[:, None] / 255)
    assert roc_auc_score([row["label"] != "normal" for row in rows], found) > 0.8

    save_model(model, tmp_path / "model", ModelMetadata())
    files = [site / rows[place]["file"] for place in (found.argmin(), found.argmax())]
    command("flwr-client", "predict", "model", *files, "--heatmaps", "maps", "--csv", "out.csv", cwd=tmp_path)
    healthy, sick = (np.asarray(Image.open(tmp_path / f"maps/{file.name}.png"), int) for file in files)
    assert np.ptp(healthy, axis=2).max() < 30 < 100 < np.ptp(sick, axis=2).max()
    row = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))[1]
    x, y = (int(float(row[f"abnormal_{axis}"]) * size) for axis, size in zip("xy", sick.shape[1::-1]))
    assert np.ptp(sick[y, x]) > 100 and "normal_x" not in row
