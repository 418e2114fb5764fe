"""What users stored with 0.4.0 opens whole. make.py made the archive with that release."""

import pytest
import yaml

from cxrfed.common.config.settings import Simulation
from cxrfed.common.models.folder import load_model
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.storage import to_plain
from tests.released.archives import answer, assert_holds, decompressed, expected, predicted_again, unpacked
from tests.support import metrics, rounds, simulate

CLASSES = ("normal", "pneumonia", "covid-19")


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    return decompressed("0.4.0", tmp_path_factory)


@pytest.fixture
def stored(archive, tmp_path, monkeypatch):
    return unpacked(archive, tmp_path, monkeypatch)


@pytest.mark.parametrize(("run", "classes"), [("finished", CLASSES), ("tb", ("tuberculosis", "negative"))])
def test_a_model_predicts_as_it_did(stored, run, classes):
    before, now = predicted_again(run, classes)
    assert now == before and load_model(stored / "runs" / run / "model")[1].provenance.start == "random"


def test_studies_and_the_queue_are_listed_as_they_were(stored):
    assert_holds(answer("flwr-client", "studies", "--state", "states/north"), expected("studies"))
    assert_holds(answer("flwr-server", "status", "fed"), expected("status"))


def test_an_unfinished_run_goes_on_with_its_own_settings_and_not_the_new_defaults(stored):
    run = stored / "runs/plain"
    (first,), before = rounds(run), yaml.safe_load((run / "config.yaml").read_text())
    simulate(run, "state=states/simulation")
    assert_holds(rounds(run)[0], first)
    assert_holds(yaml.safe_load((run / "config.yaml").read_text()) | {"format": 4}, before)
    assert (metrics(run)["rounds"], metrics(run)["start"]) == (3, "random")


@pytest.mark.parametrize("words", [[], ["model=b0"], ["model=b0", "recipe=default"]])
def test_a_run_of_b0_keeps_its_imagenet_weights(stored, words):
    config = stored / "runs/plain/config.yaml"
    values = yaml.safe_load(config.read_text())
    values["model"] |= {"backbone": "efficientnet_b0.ra_in1k", "side": 224, "weights": "imagenet"}
    config.write_text(yaml.safe_dump(values))
    settings = to_plain(parse_settings(Simulation, [f"out={config.parent}", *words]))
    assert_holds(settings, {key: values[key] for key in ("model", "recipe", "rounds")})
