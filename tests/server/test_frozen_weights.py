"""Only what is trained travels. The rest reaches a hospital once, and its features are worked out once."""

import os
import shutil
import sqlite3

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn

import cxrfed
from cxrfed.client.answers.working_model import working_model
from cxrfed.common import plugins
from cxrfed.common.models import frozen
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Stage
from cxrfed.common.protocol.held_weights import weights_of
from cxrfed.common.protocol.messages import FrozenWeights, StartSum
from tests.encoders import write_encoder
from tests.scripted import Hospitals
from tests.support import TINY, allow_unmasked, command, metrics, simulate, weights

NAMES = ("east", "north")


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    """The words that choose it, in place of the tiny model."""
    pytest.importorskip("transformers")
    write_encoder(folder := tmp_path_factory.mktemp("encoder"))
    return f"model=hf:{folder}", f"model.weights={folder}"


@pytest.fixture
def seen(monkeypatch):
    """How many films each pass through a backbone took, of those that are not blank."""
    counts, features = [], Stage.features
    monkeypatch.setattr(Stage, "features", lambda self, x: counts.append(len(x) * bool(x.any())) or features(self, x))
    return counts


def hospitals(root, teachers, *more):
    return Hospitals(root, [teachers / name for name in NAMES], *more)


def times_sent(grid, name="east"):
    return sum(isinstance(each, FrozenWeights) for each in grid.received[name])


def tensors(run):
    return safetensors.numpy.load_file(run / "model/model.safetensors")


def test_an_encoder_and_its_features_outlast_restarts_and_serve_later_runs(encoder, teachers, tmp_path, seen):
    teachers = shutil.copytree(teachers, tmp_path / "sites")
    for name in NAMES:
        allow_unmasked(teachers / name, min_patients=1, max_run_epsilon=100)  # so that noise decides nothing
    grid = hospitals(tmp_path, teachers)
    first = grid.train(*encoder, "rounds=3").rename(tmp_path / "first")
    assert times_sent(grid) == 1 and not (first / "frozen").exists()
    assert max(each.vector.size for each in map(weights_of, grid.received["east"]) if each) == 3 * 65 + 6
    tested = sum(sum(site["films"]["test"].values()) for site in metrics(first)["data"].values())
    assert sum(seen) == 2 * 75 + tested, "each film once, and the test films again with their lungs blanked"
    for name in NAMES:
        (kept,) = grid.state(name).folder.glob("runs/*/model")
        assert (kept / "model.safetensors").read_bytes() == (first / "model/model.safetensors").read_bytes()

    seen.clear()
    again = hospitals(tmp_path, teachers)
    second = again.train(*encoder, "rounds=3").rename(tmp_path / "second")
    assert np.array_equal(weights(second), weights(first))
    private = again.train(*encoder, "privacy=dp", "privacy.epsilon=100", "recipe.train=head", "rounds=1")
    assert (times_sent(again), sum(seen)) == (0, 0)
    assert tensors(private.rename(tmp_path / "private"))["stage0.head.fc3.weight"].any()

    again.train(*encoder, "recipe.train=lora", "rounds=1")
    assert times_sent(again) == 0
    before, after = tensors(first), tensors(tmp_path / "run")
    changed = {name for name, each in after.items() if "lora_B" in name and each.any()}
    assert {name.split(".")[4] for name in changed} == {"3"}, "the stem and three of four blocks are frozen"
    rest = {name.replace(".base_layer", ""): each for name, each in after.items() if ".backbone." in name}
    assert all(np.array_equal(rest[name], each) for name, each in before.items() if ".backbone." in name)


def test_a_run_resumes_without_its_encoders_folder_and_damaged_weights_are_sent_again(encoder, teachers, tmp_path):
    def is_killed(name, request):
        if isinstance(request, StartSum) and getattr(request.work, "round", 0) == 2:
            raise KeyboardInterrupt

    own = shutil.copytree(encoder[1].partition("=")[2], tmp_path / "encoder")
    words = [f"model=hf:{own}", f"model.weights={own}", "recipe.train=lora", "rounds=2"]
    with pytest.raises(KeyboardInterrupt):
        hospitals(tmp_path, teachers, is_killed).train(*words)
    whole = simulate(tmp_path / "whole", *TINY, *words, f"sites=[{','.join(NAMES)}]", data=teachers)
    (stored,) = (tmp_path / "run/frozen").iterdir()
    assert (
        safetensors.numpy.load_file(tmp_path / "run/checkpoint.safetensors")["current"].nbytes < stored.stat().st_size
    )
    (own / "model.safetensors").unlink()
    (copy,) = (tmp_path / "east.state/weights").iterdir()
    copy.write_bytes(copy.read_bytes()[:-4] + b"\1\2\3\4")
    grid = hospitals(tmp_path, teachers)
    working_model.cache_clear()  # as after a restart
    assert np.array_equal(weights(grid.train(*words)), weights(whole))
    assert times_sent(grid) == 1 and copy.read_bytes()[-4:] != b"\1\2\3\4"


def test_an_opt_out_reaches_the_features(encoder, teachers, tmp_path):
    def kept():
        (cache,) = (tmp_path / "state/cache").glob("*.films")
        with sqlite3.connect(cache) as database:
            return {row for (row,) in database.execute("SELECT features FROM features")}, cache.read_bytes()

    site = shutil.copytree(teachers / "east", tmp_path / "sites/east")
    simulate(tmp_path / "first", *encoder, "rounds=1", data=site.parent, state=tmp_path / "state")
    before = kept()[0]
    (site / "gone.txt").write_text("p00000\n")
    (site / "site.yaml").write_text("opt_out: gone.txt")
    simulate(tmp_path / "second", *encoder, "rounds=1", data=site.parent, state=tmp_path / "state")
    after, content = kept()
    assert before > after and not any(row in content for row in before - after)


@pytest.mark.parametrize("train", ["head", "lora"])
def test_a_model_with_an_encoder_serves_a_hospital_by_itself(encoder, teachers, tmp_path, train):
    words = ["findings=[pneumonia,covid-19]"] if train == "lora" else ["hierarchy=hierarchical"]
    run = simulate(tmp_path / "run", *encoder, f"recipe.train={train}", "rounds=2", *words, data=teachers)
    film = min((teachers / "east/images").iterdir())
    command("flwr-client", "predict", run / "model", film, "--heatmaps", tmp_path / "maps")
    assert (tmp_path / f"maps/{film.name}.png").exists()
    assert "hf:encoder" in (run / "model/MODEL_CARD.md").read_text()
    pytest.importorskip("onnxruntime")
    command(
        "flwr-client", "export", run / "model", "--onnx", tmp_path / "model.onnx"
    )  # which checks it against predict


def test_lora_goes_on_from_a_trained_head(encoder, teachers, tmp_path):
    first = simulate(tmp_path / "head", *encoder, "rounds=1", data=teachers)
    second = simulate(tmp_path / "lora", "recipe.train=lora", "rounds=1", init=first / "model", data=teachers)
    record = load_model(second / "model")[1]
    assert (record.lora, record.head, record.earlier[0].run) == (8, "linear", load_model(first / "model")[1].run)


class Own(nn.Sequential):
    def __init__(self):
        layers = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 3), nn.ReLU(True), nn.Conv2d(4, 8, 3)]
        super().__init__(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self[2].requires_grad_(False)


@pytest.mark.parametrize(("words", "trained"), [((), "014"), (("recipe.frozen_stages=1",), "14")])
def test_a_backbone_of_ones_own_stays_frozen_where_it_says_and_has_heatmaps(
    teachers, tmp_path, monkeypatch, words, trained
):
    monkeypatch.setattr(plugins, "_given", {})
    backbone = Own()
    run = cxrfed.simulate("model.side=32", *words, rounds=1, backbone=backbone, data=teachers, out=tmp_path / "run")
    after = load_model(run.folder / "model")[0].stages[0].backbone.state_dict()
    assert {name[0] for name, each in backbone.state_dict().items() if not torch.equal(each, after[name])} == {*trained}
    assert f"frozen_stages: {len(words)}" in (run.folder / "config.yaml").read_text()
    film = min((teachers / "east/images").iterdir())
    command("flwr-client", "predict", run.folder / "model", film, "--heatmaps", tmp_path / "maps")
    assert (tmp_path / f"maps/{film.name}.png").exists()


def test_features_follow_a_backbones_code_and_not_only_its_weights(teachers, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "_given", {})
    backbone, models = Own(), []
    for number, activation in enumerate((nn.ReLU(), nn.Tanh())):
        backbone[3] = activation
        words = ["model.side=32", "recipe.train=head", "rounds=1", f"data={teachers}"]
        run = cxrfed.simulate(*words, backbone=backbone, out=tmp_path / str(number))
        models.append(weights(run.folder).tobytes())
    assert models[0] != models[1]


def test_the_store_drops_what_has_gone_unused_the_longest(tmp_path, monkeypatch):
    monkeypatch.setattr(frozen, "MAX_BYTES", 9000)
    store, vectors = frozen.FrozenStore(tmp_path), [np.full(1000, each, np.float32) for each in range(3)]
    for number, vector in enumerate(vectors[:2]):
        store.put(vector)
        os.utime(tmp_path / f"{frozen.digest_of(vector)}.safetensors", (number, number))
    store.get(frozen.digest_of(vectors[0]))
    store.put(vectors[2])
    assert [store.get(frozen.digest_of(each)) is not None for each in vectors] == [True, False, True]
