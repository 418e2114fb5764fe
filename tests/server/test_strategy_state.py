"""The head of a private run, and the arrays that earlier releases kept for a strategy."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import yaml

from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.decisions import class_scores
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.probe import Probe
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.vector import Layout, load_vector, to_vector
from cxrfed.server.jobs.continuation import initial_model
from cxrfed.server.jobs.migrations import upgrade_checkpoint
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.train_job import TrainJob
from cxrfed.server.strategies.dp import DPGradientDescent, DPState
from tests.support import TINY

POOLED_HIERARCHY = ("hierarchy=hierarchical", "recipe.within_site=false")


def private(*words):
    return parse_settings(Simulation, [*TINY, "privacy=dp", *words])


def same_backbone(model, source):
    wanted = source.stages[0].backbone.state_dict().values()
    return all(all(map(torch.equal, stage.backbone.state_dict().values(), wanted)) for stage in model.stages)


@pytest.mark.parametrize("words", [(), ("hierarchy=hierarchical",), POOLED_HIERARCHY])
def test_a_private_model_gives_the_probabilities_of_the_layer_that_was_trained(words):
    settings, random = private(*words), np.random.default_rng(0)
    model = Classifier(settings.spec)
    width = model.stages[0].width
    probe, direction = random.normal(size=(3, width)), np.full(width, width**-0.5)
    state = DPState(to_vector(model), direction, np.array([7.0]), probe, probe, probe)
    load_vector(model, DPGradientDescent(settings).final_weights(SimpleNamespace(model=model), state))
    features = 7 * torch.nn.functional.normalize(torch.tensor(random.normal(size=(5, width))).float())
    with torch.no_grad():
        logits = Probe(probe, direction)(features)
        found = class_scores(model.spec, [stage.head(features) for stage in model.stages]).exp()
    healthy = logits[:, :1].sigmoid()
    within_sites = torch.cat([healthy, (1 - healthy) * logits[:, 1:].softmax(1)], 1)
    assert torch.allclose(found, within_sites if settings.recipe.within_site else logits.softmax(1), atol=1e-5)


def test_a_private_run_starts_from_the_backbone_of_a_model_with_the_x_head(tiny_run):
    stored, record = load_model(tiny_run / "model")
    model = initial_model(parse_settings(Simulation, [f"init={tiny_run / 'model'}", "privacy=dp"]))[0]
    assert (record.head, model.spec.head) == ("x", "linear") and same_backbone(model, stored)


def test_a_finished_private_run_with_the_x_head_offers_that_model(tiny_run, tmp_path):
    run = shutil.copytree(tiny_run, tmp_path / "run")
    values = yaml.safe_load((run / "config.yaml").read_text())
    values["privacy"] |= {"mode": "dp", "epsilon": 8}
    (run / "config.yaml").write_text(yaml.safe_dump(values))
    folder = RunFolder(run, parse_settings(Simulation, [f"out={run}"]), extendable=True)
    assert folder.settings.privacy.on
    assert TrainJob.of(folder, secure=False).plan(folder).model == load_model(run / "model")[1].spec


@pytest.mark.parametrize("words", [(), ("hierarchy=hierarchical",), POOLED_HIERARCHY])
def test_a_private_checkpoint_of_0_4_keeps_its_backbone(words):
    settings = private(*words)
    before = Classifier(replace(settings.spec, head="x", hierarchy=settings.hierarchy))
    arrays, site = {"current": to_vector(before), "best": to_vector(before)}, {"films": [[9] * 6], "weights": None}
    upgrade_checkpoint(3, {"descriptions": {"east": site}}, arrays, settings)
    model = Classifier(settings.spec)
    load_vector(model, arrays.pop("current"))
    assert same_backbone(model, before) and not arrays
    assert len(site["weights"] or ()) == (5 if words == POOLED_HIERARCHY else 0)


@pytest.mark.parametrize("whole", [True, False], ids=["fedadam", "flower"])
def test_a_server_optimisers_checkpoint_of_0_4_keeps_its_moments(whole):
    settings = parse_settings(Simulation, [*TINY, "strategy=fedadam"])
    layout = Layout(Classifier(settings.spec))
    places = np.arange(layout.size)
    moment = places if whole else places[layout.is_parameter]
    arrays = {"current": places, "first_moment": moment, "second_moment": moment}
    upgrade_checkpoint(3, {}, arrays, settings)
    assert all(np.array_equal(arrays[name], places[layout.is_parameter]) for name in ("first_moment", "second_moment"))
