import dataclasses
import json

import hydra
import pytest

from cxrfed.common.config.settings import Deployment, Simulation
from cxrfed.common.config.training import Recipe
from cxrfed.common.errors import InputError
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import Describe, Request
from cxrfed.common.spreadsheet import as_text
from tests.support import PLAN, plain_recipe


def test_groups_and_values_combine_in_any_order():
    settings = parse_settings(Simulation, ["model.side=128", "model=b3", "recipe.epochs=2", "recipe=paper"])
    assert (settings.model.backbone, settings.model.side) == ("efficientnet_b3.ra2_in1k", 128)
    assert (settings.recipe.batch_size, settings.recipe.epochs) == (10, 2)


def test_the_recipes_own_defaults_are_the_default_recipe():
    assert parse_settings(Simulation, []).recipe == parse_settings(Simulation, ["recipe=default"]).recipe
    assert parse_settings(Simulation, ["model.weights=imagenet"]).recipe == Recipe()
    assert parse_settings(Simulation, ["recipe=fedavg"]).recipe == plain_recipe()


@pytest.mark.parametrize("word", ["smoothing=0.5", "recipe.epochs=2", "recipe.learning_rate=0.01"])
def test_a_private_run_refuses_a_setting_that_it_would_ignore(word):
    parse_settings(Deployment, [word])
    with pytest.raises(InputError, match=f"^{word.partition('=')[0]}: has no effect with privacy=dp"):
        parse_settings(Deployment, ["privacy=dp", word])


def test_paths_are_taken_as_typed():
    assert parse_settings(Simulation, ["data=/films/Röntgen (2), ${x}=1"]).data == "/films/Röntgen (2), ${x}=1"


def test_every_mistake_is_listed():
    with pytest.raises(InputError) as caught:
        parse_settings(Simulation, ["round=3", "recipe=best", "seed=-1", "hierarchy=tree", "oops", "rounds=1,2"])
    assert len(caught.value.lines) == 6
    assert "Did you mean rounds?" in caught.value.lines[0]


def test_the_median_refuses_what_rests_on_the_sites_counts():
    assert parse_settings(Deployment, ["strategy=median"]).strategy.kind == "median"
    with pytest.raises(InputError, match="distrusts"):
        parse_settings(Deployment, ["strategy=median", "recipe.class_weights=true"])


def test_a_timm_name_takes_its_own_side_and_random_weights_freeze_nothing():
    assert parse_settings(Simulation, ["model=efficientnet_b2"]).model.side == 256
    assert parse_settings(Simulation, ["model=efficientnet_b2", "model.side=64"]).model.side == 64
    recipe = parse_settings(Simulation, ["model.weights=random"]).recipe
    assert (recipe.frozen_stages, recipe.freeze_statistics) == (0, False)
    assert parse_settings(Simulation, ["model.weights=random", "recipe.frozen_stages=2"]).recipe.frozen_stages == 2


def test_a_users_own_hydra_folder_also_inside_their_own_hydra_program(tmp_path):
    folder = tmp_path / "my configs, é"
    (folder / "recipe").mkdir(parents=True)
    (folder / "recipe/mine.yaml").write_text("# @package _global_\ndefaults: [default, _self_]\nrecipe: {epochs: 3}")
    (folder / "recipe/bare.yaml").write_text("batch_size: 7")
    (folder / "config.yaml").write_text("defaults: [{recipe: mine}, _self_]\nrounds: 5\nmodel: {side: 96}")
    with hydra.initialize_config_dir(str(tmp_path), version_base="1.3"):
        settings = parse_settings(Simulation, [f"config_dir={folder}", "model.side=64"])
        assert hydra.compose(overrides=["+theirs=1"]).theirs == 1
    assert (settings.recipe.epochs, settings.recipe.within_site, settings.rounds, settings.model.side) == (
        3,
        True,
        5,
        64,
    )
    bare = parse_settings(Simulation, [f"config_dir={folder}", "recipe=bare"]).recipe
    assert (bare.name, bare.batch_size) == ("bare", 7)
    (folder / "recipe/paper.yaml").touch()
    with pytest.raises(InputError, match=r"paper\.yaml: has the name of one of cxrfed's own"):
        parse_settings(Simulation, [f"config_dir={folder}"])


def test_a_hospital_is_sent_only_the_settings_it_acts_on():
    recipe = parse_settings(Deployment, ["recipe.fedadam=0.01"]).recipe
    sent = wire.encode(Describe(dataclasses.replace(PLAN, recipe=recipe.local)))["header"]["fields"]
    assert "batch_size" in sent
    assert [word for word in ("fedadam", "keep_by", "strategy", "smoothing", "class_size") if word in sent] == []


def test_a_request_survives_the_wire():
    assert wire.decode(wire.encode(Describe(PLAN)), Request) == Describe(PLAN)


@pytest.mark.parametrize(
    "change",
    [
        {"run": "../../elsewhere"},
        {"_target_": "os.system"},
        {"model": {"backbone": "hf-hub:someone/model"}},
        {"model": {"backbone": "${oc.env:HOME}"}},
        {"model": {"backbone": "efficientnet_b0", "weights": "/etc/passwd"}},
        {"recipe": {"momentum": float("nan")}},
    ],
)
def test_a_request_can_hold_no_code_path_or_address(change):
    content = wire.encode(Describe(PLAN))
    content["header"]["fields"] = json.dumps({"plan": json.loads(content["header"]["fields"])["plan"] | change})
    with pytest.raises(wire.Unreadable):
        wire.decode(content, Request)


def test_formulas_stay_text():
    assert [as_text(cell) for cell in ("=1+1", "a;@b", "a-b.png")] == ["'=1+1", "a;'@b", "a-b.png"]
