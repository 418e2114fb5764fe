import pytest
import timm
import torch
from torch.utils.flop_counter import FlopCounterMode

from cxrfed.client.inference.heatmaps import grad_cam
from cxrfed.client.training.loop import make_optimizer
from cxrfed.common.config.settings import Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.simulation.experiments.papers.experiments import read_paper, row_settings
from tests.support import plain_recipe


@pytest.mark.parametrize(("classes", "published"), [(1000, 5_326_716), (0, 4_269_716)])
def test_it_holds_as_many_numbers_as_keras_counts(classes, published):
    """Keras counts BatchNorm's statistics too."""
    with torch.device("meta"):
        state = timm.create_model("nasnetamobile", num_classes=classes).state_dict()
    assert sum(tensor.numel() for tensor in state.values() if tensor.is_floating_point()) == published


def test_its_cells_are_laid_out_as_in_tf_slim():
    network, calls = timm.create_model("nasnetamobile").eval(), []
    for cell in (network.stem0, network.stem1, *network.cells):
        cell.register_forward_hook(lambda _, inputs, output: calls.append((inputs, output)))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        network(torch.zeros(1, 3, 224, 224))
    outputs = [output for _, output in calls]
    assert [tuple(each.shape[1:3]) for each in outputs[1:]] == [
        *[(88, 28), *[(264, 28)] * 4],
        *[(352, 14), *[(528, 14)] * 4],
        *[(704, 7), *[(1056, 7)] * 4],
    ]
    # Unlike in NASNet-A-Large, no cell skips the input of a reduction cell.
    for (inputs, _), earlier, last in zip(calls[2:], outputs, outputs[1:]):
        assert inputs[0] is last and inputs[1] is earlier
    assert counter.get_total_flops() / 2 == pytest.approx(564e6, rel=0.002)


def test_it_can_be_partly_frozen_and_gives_a_heatmap():
    model = starting_model(parse_settings(Simulation, ["model=nasnet", "model.side=64", "recipe=fedavg"]))
    (stage,) = model.stages
    make_optimizer(stage, plain_recipe(frozen_stages=2), 1e-3)
    trained = [any(each.requires_grad for each in cell.parameters()) for cell in stage.backbone.cells]
    assert trained == [False] * 2 + [True] * 12
    heat = grad_cam(
        Predictor(model), torch.randint(256, (64, 64), dtype=torch.uint8).numpy(), model.spec.task.members[2]
    )
    assert heat.shape == (4, 4)


def test_the_papers_row_says_that_it_starts_from_random_weights(caplog):
    paper = read_paper("imbalance")
    settings, departures = row_settings(paper, paper.tables["final"].rows["nasnet"], ["model.side=32"])
    assert (settings.model.backbone, settings.model.weights) == ("nasnetamobile", "random")
    assert "starts from random weights" in departures[-1]
    with caplog.at_level("INFO", "cxrfed"):
        starting_model(settings)
    assert "nasnetamobile starts from random weights" in caplog.text


@pytest.mark.parametrize(
    "words", [["model=nasnet", "model.weights=imagenet"], ["model=nasnetamobile"], ["model=mnasnet_050"]]
)
def test_imagenet_weights_that_do_not_exist_are_refused(words):
    with pytest.raises(InputError, match=r"no ImageNet weights.*model\.weights=random"):
        starting_model(parse_settings(Simulation, [*words, "model.side=32"]))
