import dataclasses

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message, MetricRecord, RecordDict
from flwr.serverapp import strategy as flower
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.common.config.settings import ModelSpec, Preprocessing, Simulation
from cxrfed.common.errors import InputError
from cxrfed.common.models.network import Classifier
from cxrfed.common.parsing.loading import parse_settings
from cxrfed.common.protocol.messages import Description, Done, Train, Update, Weights
from cxrfed.common.protocol.sums import summand
from cxrfed.common.protocol.vector import Layout, load_vector, to_vector
from cxrfed.server.federation.checks import ReplyChecks
from cxrfed.server.federation.replies import Cause
from cxrfed.server.jobs.model_selection import learning_rate
from cxrfed.server.strategies.balancing import label_weights
from cxrfed.server.strategies.base import Round
from cxrfed.server.strategies.table import make_strategy
from tests.scripted import Scripted, by_stage, plan_for
from tests.support import plain_recipe

SPEC = ModelSpec("test_efficientnet", hierarchy="hierarchical", preprocessing=Preprocessing(32), head="linear")
MODEL = Classifier(SPEC)
LAYOUT, START = Layout(MODEL), to_vector(MODEL)
TRAIN = Train(plan_for(MODEL), Weights(LAYOUT.digest, START), 1, 0.1)
PARAMETERS = LAYOUT.is_parameter


def update(vector, films=(10, 5)):
    return Update(Weights(LAYOUT.digest, vector), by_stage(*films), 1.0)


def rounds_of(words, changes, model=MODEL, start=START, count=1):
    """`changes` holds each site's change of the weights and its weight in each part."""
    layout, strategy = Layout(model), make_strategy(parse_settings(Simulation, words), secure=False)

    def answer(name, request):
        before = layout.unpack(request.weights)
        packed = layout.pack(before + changes[name][0], halve=request.weights.fp16 is not None, since=before)
        return Update(packed, changes[name][1], 1.0)

    federation = Scripted(model, {name: films for name, (_, films) in changes.items()}, answer).federation()
    state = strategy.state_type(start)
    for number in range(1, count + 1):
        state, record = strategy.run_round(federation, state, Round(number, 0.1))
    return state.current, record


def random_state(seed):
    random = torch.Generator().manual_seed(seed)
    return {
        name: torch.rand(tensor.shape, generator=random) if tensor.is_floating_point() else torch.tensor(seed * 7)
        for name, tensor in MODEL.state_dict().items()
    }


@given(st.lists(st.tuples(st.integers(1, 50_000), st.sampled_from([0, 3, 40_000])), min_size=1, max_size=3))
def test_fedavg_is_the_mean_weighted_by_each_stages_films(counts):
    states, changes = [random_state(seed) for seed in range(len(counts))], {}
    for name, state, films in zip("abc", states, counts):
        MODEL.load_state_dict(state)
        changes[name] = to_vector(MODEL) - START, by_stage(*films)
    load_vector(MODEL, START)
    before = {name: tensor.clone() for name, tensor in MODEL.state_dict().items()}
    load_vector(MODEL, rounds_of([], changes)[0])
    for name, tensor in MODEL.state_dict().items():
        films = [each[int(name[len("stage")])] for each in counts]
        expected = (
            np.average([state[name].numpy() for state in states], 0, films) if any(films) else before[name].numpy()
        )
        assert np.abs(tensor.numpy() - expected).max() <= (1e-6 if tensor.is_floating_point() else 0.5)


def test_each_answers_row_is_averaged_over_its_contributors():
    model = Classifier(ModelSpec("test_efficientnet", preprocessing=Preprocessing(32), factorised=True))
    start, parameters = to_vector(model), Layout(model).is_parameter
    changes = {
        "first": (parameters * np.float32(1), (30, 30, 0, 0, 30)),
        "both": (parameters * np.float32(2), (10, 10, 20, 20, 30)),
    }
    vector, record = rounds_of([], changes, model, start)
    load_vector(model, vector - start)
    head = model.stages[0].head
    assert head.fc3.bias.tolist() == pytest.approx([1.25, 2, 2])
    assert head.fc3.weight.mean(dim=1).tolist() == pytest.approx([1.25, 2, 2])
    assert head.fc2.weight.mean().item() == pytest.approx(1.5)
    assert list(record.contributors.values()) == [["both", "first"]] * 2 + [["both"]] * 2


@pytest.mark.parametrize("bits", [16, 32])
def test_the_median_ignores_a_liar(bits):
    changes = {"a": (0, by_stage(10, 5)), "b": (1, by_stage(10, 5)), "liar": (1e6, by_stage(10**6, 10**6))}
    before = LAYOUT.unpack(LAYOUT.pack(START, halve=bits == 16))
    assert np.array_equal(rounds_of(["strategy=median", f"wire_bits={bits}"], changes)[0], before + 1)


@pytest.mark.parametrize(
    ("words", "rate"),
    [(["strategy=fedadam"], 1e-3), (["recipe.fedadam=0.5"], 0.5), (["strategy=median", "recipe.fedadam=0.5"], 0.5)],
)
def test_fedadam_takes_the_papers_steps_and_leaves_statistics_averaged(words, rate):
    change = np.where(np.arange(LAYOUT.size) % 2, 2**-4, 2**-12).astype("f4") * ~LAYOUT.is_integer
    moved = rounds_of(words, {"a": (change, by_stage(10, 5))}, count=2)[0] - START
    assert np.allclose(moved[~PARAMETERS], 2 * change[~PARAMETERS], atol=1e-6)
    steps = sum((1 - 0.9**n) * change / (np.sqrt(1 - 0.99**n) * change + 1e-4) for n in (1, 2))
    assert np.allclose(moved[PARAMETERS], rate * steps[PARAMETERS], rtol=2e-3)


def flowers_own(name, options, changes, count):
    """The parameters after Flower's class has been driven directly, on whole weights in float64."""
    strategy, current = getattr(flower, name)(**options), START[PARAMETERS].astype(float)
    for number in range(1, count + 1):
        record = ArrayRecord({"w": Array(current)})
        strategy.current_arrays = {"w": current} if name in ("FedAdam", "FedYogi", "FedAdagrad") else record
        contents = [
            {
                "arrays": ArrayRecord({"w": Array(current + change[PARAMETERS])}),
                "metrics": MetricRecord({"num-examples": films[0], "train_loss": 1.0}),
            }
            for change, films in changes.values()
        ]
        replies = [Message(RecordDict(each), reply_to=Message(RecordDict(), 5, "train")) for each in contents]
        current = strategy.aggregate_train(number, replies)[0]["w"].numpy()
    return current


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("FedAvg", {}),
        ("FedAvgM", {"server_momentum": 0.5}),
        ("FedYogi", {}),
        ("FedAdam", {"eta": 0.01}),
        ("FedAdagrad", {"eta": 0.01}),
        ("FedMedian", {}),
        ("FedTrimmedAvg", {"beta": 0.25}),
        ("Krum", {}),
        ("MultiKrum", {"num_nodes_to_select": 3}),
    ],
)
def test_flowers_classes_aggregate_as_they_do_in_flower(name, options):
    random = np.random.default_rng(0)
    changes = {
        site: ((random.normal(size=LAYOUT.size) * spread * ~LAYOUT.is_integer).astype("f4"), by_stage(films, films))
        for site, spread, films in zip("abcd", (0.001, 0.002, 0.004, 0.05), (10, 20, 30, 40))
    }
    words = ["strategy=flower", f"strategy.name={name}", *(f"strategy.options.{k}={v}" for k, v in options.items())]
    vector = rounds_of(words, changes, count=2)[0]
    # Our mean is rounded to 2^-21 a site, and an adaptive step magnifies that by up to eta / tau.
    assert np.abs(vector[PARAMETERS] - flowers_own(name, options, changes, 2)).max() < 4e-5
    if name in ("FedAvgM", "FedYogi", "FedAdam", "FedAdagrad"):
        assert np.allclose(vector[~PARAMETERS], rounds_of([], changes, count=2)[0][~PARAMETERS])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["strategy=flower", "strategy.name=Krum"], "strategy=Krum needs each site's own update"),
        (["strategy=median"], "strategy=median needs each site's own update"),
        (["strategy=flower", "strategy.name=FedProx"], "recipe.fedprox"),
        (["strategy=flower", "strategy.name=Krun"], "choose one of"),
        (["strategy=flower", "strategy.name=FedYogi", "strategy.options.etta=1"], "etta"),
        (["strategy=best"], "unknown"),
    ],
)
def test_a_strategy_that_cannot_run_is_refused_by_name(words, cause):
    with pytest.raises(InputError, match=cause):
        make_strategy(parse_settings(Simulation, words), secure=True)


def test_a_server_optimiser_works_on_a_secure_sum():
    settings = parse_settings(Simulation, ["strategy=flower", "strategy.name=FedYogi"])
    assert not make_strategy(settings, secure=True).needs_single_updates


@pytest.mark.parametrize(
    ("reply", "flaw"),
    [
        (update(START), None),
        (update(START[:-1]), Cause.WRONG_LAYOUT),
        (update(START.astype(float)), Cause.WRONG_LAYOUT),
        (Update(Weights("0" * 64, START), by_stage(10, 5), 1.0), Cause.WRONG_LAYOUT),
        (update(START * np.float32("nan")), Cause.NOT_FINITE),
        (update(-START), Cause.IMPOSSIBLE),
        (update(START, (5000, 5)), Cause.WRONG_COUNTS),
        (Done(), Cause.WRONG_KIND),
    ],
)
def test_replies_are_checked(reply, flaw):
    declared = Description(((5, 3, 2, 0, 0, 0), (0,) * 6, (0,) * 6), (10, 0, 0), 0, True, by_stage(10, 5))
    assert ReplyChecks(TRAIN.plan, MODEL, LAYOUT).flaw(TRAIN, reply, declared) is flaw


def test_a_stage_that_a_site_did_not_train_adds_nothing():
    added = summand(TRAIN, update(START + 1, (10, 0)), LAYOUT)
    assert [bool(added.vector[part].any()) for part in LAYOUT.stages] == [True, False]


def test_classes_weigh_the_same_in_all():
    films = np.array([300, 100, 50, 0, 0, 40])
    assert label_weights(films, SPEC.task)[:3] * [330, 110, 50] == pytest.approx([490 / 3] * 3)


def test_the_plateau_rule():
    losses, recipe = [1.0, 0.9, 0.95, 0.91, 0.92, 0.8], plain_recipe(plateau_patience=2)
    validated = [{"val_films": 9, "val_loss": loss, "train_loss": 0.1} for loss in losses]
    unvalidated = [{"val_films": 0, "val_loss": None, "train_loss": loss} for loss in losses]
    for lines in (validated, unvalidated):
        assert [learning_rate(recipe, lines[:n]) for n in range(3, 7)] == pytest.approx([1e-4, 1e-5, 1e-5, 1e-5])
        assert learning_rate(dataclasses.replace(recipe, plateau_patience=None), lines) == 1e-4


def test_the_plateau_rule_never_compares_a_training_loss_with_a_validation_loss():
    """The validating site misses a round, whose training loss is far below any validation loss."""
    lines = [{"val_films": 9 * bool(loss), "val_loss": loss, "train_loss": 0.1} for loss in (1.0, None, 0.9, 0.8, 0.7)]
    assert learning_rate(plain_recipe(plateau_patience=2), lines) == 1e-4
