import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from cxrfed.common.config.settings import ModelSpec, Preprocessing, Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.parsing.loading import CONFIGS, named_backbone, parse_settings
from cxrfed.common.protocol.vector import load_vector, to_vector
from cxrfed.common.records.parts import targets
from cxrfed.server.jobs.pretrained import starting_model
from tests.support import command

HIERARCHY = ModelSpec("test_efficientnet", hierarchy="hierarchical", preprocessing=Preprocessing(32))


@pytest.mark.parametrize(("name", "expected"), [("b0", 4_733_311), ("b3", 11_553_579)])
def test_parameter_counts(name, expected):
    model = Classifier(parse_settings(Simulation, [f"model={name}"]).spec)
    assert sum(parameter.numel() for parameter in model.parameters()) == expected


def test_a_short_name_starts_from_imagenet_exactly_if_timm_has_the_weights():
    for file in (CONFIGS / "model").glob("*.yaml"):
        check_backbone(ModelSpec(named_backbone(file.stem)))
        has_weights = timm.get_pretrained_cfg(named_backbone(file.stem)).has_weights
        assert bool(has_weights) == (file.stem != "nasnet")
        weights = parse_settings(Simulation, [f"model={file.stem}"]).model.weights
        assert weights == ("cxr" if file.stem == "b0" else "imagenet" if has_weights else "random")


@pytest.mark.parametrize("name", ["mobilenet", "mobilenetv2", "resnet18", "mobilenetv3_small_050", "test_vit"])
def test_other_backbones_give_probabilities(name):
    spec = parse_settings(Simulation, [f"model={name}", "model.side=64", "hierarchy=hierarchical"]).spec
    assert torch.allclose(Classifier(spec)(torch.rand(2, 1, 64, 64)).exp().sum(dim=1), torch.ones(2))


def test_a_film_that_the_first_stage_calls_abnormal_is_never_normal():
    assert Predictor(Classifier(HIERARCHY)).decide(np.log([[0.4, 0.25, 0.35], [0.6, 0.1, 0.3]])).tolist() == [[2], [0]]


def test_what_each_label_teaches_each_stage():
    first, second = (targets(HIERARCHY)[[0, 1, 2, 5], span].astype(int).tolist() for span in HIERARCHY.task.spans)
    assert first == [[1, 0], [0, 1], [0, 1], [0, 0]]
    assert second == [[0, 0], [1, 0], [0, 1], [1, 0]]


def test_a_vector_carries_the_whole_model():
    one, other, films = Classifier(HIERARCHY).train(), Classifier(HIERARCHY), torch.rand(4, 1, 32, 32)
    one(films)
    load_vector(other, to_vector(one))
    assert torch.equal(one.eval()(films), other(films))
    assert other.stages[0].head.norm0.num_batches_tracked == 1


def test_weights_come_from_a_named_file_and_must_fit(tmp_path):
    source, file = timm.create_model("test_efficientnet"), tmp_path / "weights (1).safetensors"
    safetensors.torch.save_file(source.state_dict(), file)
    model = starting_model(parse_settings(Simulation, ["model=test_efficientnet", f"model.weights={file}"]))
    assert torch.equal(model.stages[0].backbone.conv_stem.weight, source.conv_stem.weight)
    # As in the Hugging Face cache, where the name is a link to a file with no suffix.
    file.symlink_to(file.rename(tmp_path / "0123abcd"))
    model = starting_model(parse_settings(Simulation, ["model=test_efficientnet", f"model.weights={file}"]))
    assert torch.equal(model.stages[0].backbone.conv_stem.weight, source.conv_stem.weight)
    with pytest.raises(InputError, match="do not fit"):
        starting_model(parse_settings(Simulation, ["model=resnet18", f"model.weights={file}"]))


def test_a_run_stops_when_the_weights_cannot_be_had(sites, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "empty"))
    words = ["flwr-sim", "run", f"data={sites}", f"out={tmp_path / 'run'}", "model.side=32", "rounds=1"]
    done = command(*words, "model.weights=imagenet", status=1)
    assert "model.weights=FILE" in done.stderr
    assert not (tmp_path / "run").exists()
    command(*words)  # the default needs none


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("model.safetensors", lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (
            "model.json",
            lambda content: json.dumps(json.loads(content) | {"thresholds": {"flu": 0.5}}).encode(),
            "do not go with",
        ),
        ("model.json", lambda content: content[:40], "damaged"),
        ("model.json", lambda content: json.dumps(json.loads(content) | {"format": 99}).encode(), "Upgrade"),
        ("model.json", lambda content: content.replace(b"test_efficientnet", b"hf-hub:some/model"), "backbone"),
    ],
)
def test_a_damaged_model_folder_is_refused_by_name(tiny_run, tmp_path, file, change, cause):
    folder = shutil.copytree(tiny_run / "model", tmp_path / "model")
    (folder / file).write_bytes(change((folder / file).read_bytes()))
    with pytest.raises(InputError, match=f"{file}.*{cause}"):
        load_model(folder)
