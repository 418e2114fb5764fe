"""`model=hf:NAME`: reading an encoder's files, and what a hospital agrees to build."""

import json
from dataclasses import replace

import pytest
import torch

from cxrfed.client.answers.admission import check_plan
from cxrfed.client.config.policy import Policy
from cxrfed.client.refusal import Refuse
from cxrfed.common.config.settings import Simulation, Trainable
from cxrfed.common.errors import InputError
from cxrfed.common.models.backbones import check_backbone
from cxrfed.common.models.network import Classifier
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import Code
from cxrfed.common.protocol.vector import Layout
from cxrfed.server.jobs.pretrained import starting_model
from tests.encoders import KINDS, write_encoder
from tests.support import PLAN

pytest.importorskip("transformers")


def settings_for(folder, *words):
    return parse_settings(Simulation, [f"model=hf:{folder}", *words])


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tmp_path):
    write_encoder(tmp_path / "our encoder")
    return tmp_path / "our encoder"


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_features_are_those_of_the_publishers_network_and_normalisation(tmp_path, kind):
    network, films = write_encoder(tmp_path, kind), torch.rand(2, 1, 32, 32)
    stage = starting_model(settings_for(tmp_path)).stages[0]
    encoder = getattr(network, "vision_model", network.base_model if "Classification" in kind else network)
    last = encoder(((films - 0.4) / 0.3).expand(-1, 3, -1, -1)).last_hidden_state
    expected = last.mean(dim=(2, 3)) if last.ndim == 4 else last[:, -16:].mean(dim=1)
    if last.ndim == 3 and kind != "SiglipModel":
        expected = torch.cat([last[:, 0], expected], dim=1)
    assert torch.allclose(stage.features(films), expected, atol=1e-5)
    larger = starting_model(settings_for(tmp_path, "model.side=64")).stages[0]
    maps = larger.feature_maps(torch.rand(2, 1, 64, 64))
    assert maps.as_grid(maps.last).shape[2:] == ((2, 2) if last.ndim == 4 else (8, 8))


def test_rad_dinos_config_gives_its_size_and_normalisation(folder):
    """A DINOv2 ViT-B/14 at 518 pixels, with one mean and deviation for all three channels."""
    sizes = {"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "image_size": 518}
    edit(folder / "config.json", **sizes, patch_size=14, out_features=["stage12"], out_indices=[12])
    sides = {"size": {"shortest_edge": 518}, "crop_size": {"height": 518, "width": 518}, "do_center_crop": True}
    edit(folder / "preprocessor_config.json", **sides, image_mean=[0.5307] * 3, image_std=[0.2583] * 3)
    settings = settings_for(folder)
    check_backbone(settings.spec)
    with torch.device("meta"):
        model = Classifier(settings.spec).freeze(settings.trainable)
    assert (settings.model.side, model.stages[0].width, model.stages[0].frozen_size) == (518, 1536, 86_580_480)
    assert Layout(model).size * 4 < 20_000


def test_the_folders_path_does_not_travel_and_the_last_model_named_holds(folder):
    settings = settings_for(folder)
    assert settings.spec.backbone == "hf:our_encoder" and str(folder.parent) not in repr(settings.spec)
    assert (settings.recipe.train, settings.recipe.augmentation, settings.model.start) == ("head", "none", "published")
    assert settings_for(folder, "model=b1").model.backbone.startswith("efficientnet_b1")
    named = parse_settings(Simulation, ["model=b1", "model=hf:ours/encoder", f"model.weights={folder}"])
    assert (named.model.backbone, named.model.config) == ("hf:ours/encoder", settings.model.config)


def test_no_key_that_could_fetch_code_is_passed_on_or_accepted(folder):
    fetching = {"auto_map": {"AutoModel": "evil.Model"}, "attn_implementation": "kernels-community/flash-attn"}
    edit(folder / "config.json", **fetching)
    spec = settings_for(folder).spec
    assert not fetching.keys() & json.loads(spec.config).keys()
    check_plan(replace(PLAN, model=spec), Policy())
    huge = [
        {"hidden_size": 8192},
        {"num_hidden_layers": 60_000},
        {"patch_size": 0},
        {"num_channels": 5000},
        {"hidden_act": "absent"},
    ]
    for change in (fetching, {"attn_implementation": "eager"}, {"model_type": "timm_wrapper"}, *huge):
        with pytest.raises(Refuse) as refused:
            check_plan(
                replace(PLAN, model=replace(spec, config=json.dumps(json.loads(spec.config) | change))), Policy()
            )
        assert refused.value.code is Code.NO_MODEL


@pytest.mark.parametrize(
    ("allowed", "passes"), [("hf:*", True), ("hf:ours/v1.5", True), ("hf:ours/v1.6", False), ("b0", False)]
)
def test_a_policy_names_the_encoders_that_it_allows(folder, allowed, passes):
    plan = replace(PLAN, model=replace(settings_for(folder).spec, backbone="hf:ours/v1.5"))
    if passes:
        assert check_plan(plan, Policy(models=(allowed,))) is None
    else:
        with pytest.raises(Refuse, match="add it to `models`"):
            check_plan(plan, Policy(models=(allowed,)))


@pytest.mark.parametrize(
    ("spoil", "words", "cause"),
    [
        (lambda at: (at / "model.safetensors").rename(at / "pytorch_model.bin"), (), "has no model.safetensors"),
        (lambda at: (at / "model.safetensors").write_bytes(b"version https://git-lfs"), (), "is damaged"),
        (lambda at: (at / "preprocessor_config.json").unlink(), (), "has no preprocessor_config.json"),
        (lambda at: (at / "config.json").write_text("<html>"), (), "config.json: is damaged"),
        (lambda at: edit(at / "preprocessor_config.json", image_mean=[float("nan")]), (), "_config.json: is damaged"),
        (lambda at: edit(at / "preprocessor_config.json", image_std=[0]), (), "_config.json: is damaged"),
        (lambda at: edit(at / "config.json", hidden_act="GELU"), (), "does not describe a network"),
        (lambda at: edit(at / "config.json", layer_norm_eps=float("nan")), (), "does not describe a network"),
        (lambda at: edit(at / "config.json", model_type="bert"), (), "is of the type bert"),
        (lambda at: edit(at / "config.json", num_hidden_layers=5), (), "does not fit its config.json"),
        (lambda at: edit(at / "config.json", hidden_size=64), (), "does not fit its config.json"),
        (lambda at: None, ("model=facebook/dinov2-small",), "write model=hf:facebook/dinov2-small"),
        (lambda at: None, ("model.side=36",), "multiple"),
        (lambda at: None, ("model=hf:/no/such/folder",), "is no folder"),
        (lambda at: None, ("recipe.train=lora", "privacy=dp"), "privacy.train says"),
        (lambda at: None, ("model=test_efficientnet", "recipe.train=lora"), "no linear layer"),
    ],
)
def test_what_cannot_be_used_is_refused_by_cause(folder, spoil, words, cause):
    spoil(folder)
    with pytest.raises(InputError, match=cause):
        starting_model(settings_for(folder, *words))


def test_adapters_start_as_the_encoder_and_share_its_frozen_weights(folder):
    plain, adapted = (starting_model(settings_for(folder, f"recipe.train={each}")) for each in ("head", "lora"))
    films = torch.rand(2, 1, 32, 32)
    assert torch.allclose(plain.stages[0].features(films), adapted.stages[0].features(films), atol=1e-6)
    assert plain.freeze(Trainable("head")).frozen_digests() == adapted.freeze(Trainable("lora", 4)).frozen_digests()
    # Stored models have these names. If transformers or peft changes them, those models need a migration.
    assert "stage0.backbone.encoder.layer.3.attention.q_proj.lora_A.default.weight" in adapted.travelling()


def test_an_encoder_is_fetched_by_name():
    settings = settings_for("facebook/dinov2-small")
    stage = starting_model(settings).stages[0]
    assert (settings.model.side, stage.width) == (224, 768)
    assert stage.mean.flatten().tolist() == pytest.approx([0.485, 0.456, 0.406])
