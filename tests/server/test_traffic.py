"""What a round sends: weights as changes in 8 bits, and a secure sum's shares."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from cxrfed.client.answers.app import make_client_app
from cxrfed.client.answers.responder import Responder
from cxrfed.client.answers.site_context import HospitalContext
from cxrfed.client.hospital import Hospital
from cxrfed.common.config.settings import Settings
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.privacy import shamir
from cxrfed.common.protocol import fixed_point, masks, wire
from cxrfed.common.protocol.held_weights import Recent, apply_change, expand, quantize, weights_of
from cxrfed.common.protocol.messages import Evaluate, Mask, Revealed, StartSum, Train, Weights
from cxrfed.common.protocol.sums import SumFormat, Summand, sum_format
from cxrfed.common.protocol.vector import Layout, to_vector
from cxrfed.server.federation.replies import Cause
from tests.scripted import Hospitals, plan_for
from tests.server.test_secure_sum import LAYOUT, START, Members
from tests.support import TINY, metrics, rounds, simulate, weights

BEFORE = Weights(LAYOUT.digest, START)
NAMES = ("east", "north", "west")


def moved(seed, size):
    """Heavy-tailed changes, with a third of the weights left as they are."""
    random = np.random.default_rng(seed)
    return (START + size * random.standard_t(3, LAYOUT.size) * (random.random(LAYOUT.size) > 1 / 3)).astype("f4")


def holding(*held):
    recent = Recent()
    for each in held:
        expand(each, recent, LAYOUT)
    return recent


def as_change(after, seed=0):
    change = quantize(BEFORE, after, LAYOUT, np.random.default_rng(seed))
    result = apply_change(BEFORE, change, LAYOUT)
    return result, Weights(LAYOUT.digest, np.zeros(0, "f4"), held=result.fingerprint(), change=change)


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from([0, 1e-44, 1e-8, 1e-3, 1, 1e30]))
def test_a_change_is_within_a_step_and_a_site_makes_the_same_bits_of_it(seed, size):
    after = moved(seed, size)
    result, sent = as_change(after, seed)
    exact = (after == START) | ~LAYOUT.is_parameter
    assert np.array_equal(result.vector[exact], after[exact])
    largest = np.abs(np.append(after - START, np.zeros(-LAYOUT.size % 256))).reshape(-1, 256).max(axis=1)
    allowed = 1.001 * largest.repeat(256)[: LAYOUT.size] / 127 + np.spacing(np.abs(after)) + 1e-42
    assert (np.abs(result.vector - after) <= allowed).all()
    received = wire.from_bytes(wire.to_bytes(sent), Weights | Revealed)
    assert expand(received, holding(BEFORE), LAYOUT).vector.tobytes() == result.vector.tobytes()


def test_changes_far_below_a_step_are_kept_on_average():
    change = np.where(np.arange(LAYOUT.size) % 256, 0.001, 1.27) * LAYOUT.is_parameter
    made = as_change((START + change).astype("f4"))[0].vector - START
    assert made[change == 0.001].mean() == pytest.approx(0.001, rel=0.03)


def test_a_change_that_does_not_give_the_named_weights_is_not_used():
    result, sent = as_change(moved(0, 1e-3))
    assert expand(sent, holding(), LAYOUT) is None and expand(sent, holding(result), LAYOUT) is None
    change = sent.change
    for spoilt in ({"step": change.step * 2}, {"steps": change.steps[1:]}, {"statistics": change.statistics[1:]}):
        wrong = dataclasses.replace(sent, change=dataclasses.replace(change, **spoilt))
        assert expand(wrong, holding(BEFORE), LAYOUT) is None


def test_the_two_large_messages_of_a_default_round_leave_room_under_20_mb():
    model = Classifier(Settings().spec)
    layout = Layout(model)
    start = Weights(layout.digest, to_vector(model))
    form = sum_format(Train(plan_for(model, secure=True), start, 1, 0.1), model, layout)
    down = quantize(start, start.vector + 1, layout, np.random.default_rng(0))
    up = fixed_point.pack(fixed_point.to_words(np.zeros(layout.size + 1, np.int64), form))
    assert len(wire.to_bytes(down)) + len(wire.to_bytes(up)) < 19.8e6


def forms(requests):
    """How the weights came, in each request of the rounds."""
    sent = [weights_of(each) for each in requests if isinstance(getattr(each, "work", each), Train | Evaluate)]
    return ["change" if each.change else "named" if each.held else "whole" for each in sent]


@pytest.mark.parametrize("smoothing", [0, 0.5])
def test_sites_that_are_sent_changes_or_restart_train_the_simulations_model(teachers, tmp_path, smoothing):
    def restarts(name, request):
        if name == "west" and isinstance(request, Evaluate) and forms(grid.received[name]) == again:
            site = HospitalContext(Hospital(grid.state(name), teachers / name))
            grid.apps[2] = make_client_app(Responder(name, site, torch.device("cpu")))

    words, again = ["rounds=3", f"smoothing={smoothing}"], ["whole", "change", "named"]
    grid = Hospitals(tmp_path, [teachers / name for name in NAMES], restarts)
    run = grid.train(*words)
    assert forms(grid.received["east"])[:6] == [*again, "change", "change" if smoothing else "named", "change"]
    assert forms(grid.received["west"])[:5] == [*again, "change", "whole"]
    simulation = simulate(tmp_path / "simulation", *TINY, *words, data=teachers)
    assert np.array_equal(weights(run), weights(simulation))
    assert [line["val_loss"] for line in rounds(run)] == [line["val_loss"] for line in rounds(simulation)]
    validated = [each.weights.held for each in grid.received["east"] if isinstance(each, Evaluate)]
    assert (
        validated[metrics(run)["kept_round"] - 1] == Weights("", to_vector(load_model(run / "model")[0])).fingerprint()
    )


def test_a_site_that_missed_a_round_is_sent_whole_weights_and_a_resumed_run_is_the_same(teachers, tmp_path):
    def is_dead(name, request):
        return name == "west" and isinstance(request, StartSum) and getattr(request.work, "round", 0) == 2

    def is_killed(name, request):
        if isinstance(request, StartSum) and getattr(request.work, "round", 0) == 3:
            raise KeyboardInterrupt
        return is_dead(name, request)

    folders = [teachers / name for name in NAMES]
    grid = Hospitals(tmp_path / "unbroken", folders, is_dead)
    run = grid.train("rounds=3")
    assert [len(line["sites"]) for line in rounds(run)] == [3, 2, 3]
    assert forms(grid.received["west"])[:4] == ["whole", "change", "whole", "change"]
    with pytest.raises(KeyboardInterrupt):
        Hospitals(tmp_path, folders, is_killed).train("rounds=3")
    resumed = Hospitals(tmp_path, folders).train("rounds=3")
    assert np.array_equal(weights(resumed), weights(run))
    assert rounds(resumed)[-1]["val_loss"] == rounds(run)[-1]["val_loss"]


@given(st.integers(2, 1000), st.integers(0, 1000), st.sampled_from([-1, 1]), st.booleans())
def test_the_largest_values_that_sites_may_send_add_up_without_wrapping(sites, seed, sign, is_update):
    form = SumFormat(np.zeros(2, np.int8), 1, np.array([is_update, False]), 1)
    shares = np.rint(10 ** np.random.default_rng(seed).uniform(0, 7, (sites, 1)))
    values = sign * (shares * [3.9, 2.0**30] if is_update else np.full((sites, 2), 2.0**26))
    for own, share in zip(values, shares):
        fixed_point.check_range(Summand(own, share), form)
    with pytest.raises(fixed_point.OutOfRange):
        fixed_point.check_range(Summand(values[0] * 1.001, shares[0]), form)
    scale = fixed_point.scales(form, shares.sum(axis=0))
    sent = [fixed_point.pack(fixed_point.to_words(fixed_point.to_integers(own, scale), form)) for own in values]
    words = tuple(np.sum(each, axis=0, dtype=each[0].dtype) for each in zip(*map(fixed_point.unpack, sent)))
    assert fixed_point.from_words(words, form) / scale == pytest.approx(values.sum(axis=0), rel=1e-4)


@given(st.lists(st.binary(min_size=32, max_size=32), min_size=1, max_size=2), st.integers(2, 256), st.randoms())
def test_any_majority_rebuilds_the_secrets_and_one_share_fewer_does_not(secrets, members, random):
    threshold = masks.threshold(members)
    shares = np.array([[list(each) for each in shamir.split(secret, threshold, members)] for secret in secrets], "u1")
    places = random.sample(range(members), threshold)
    assert shamir.combine({place: shares[:, place] for place in places}) == secrets
    with pytest.raises(OverflowError):
        shamir.combine({place: shares[:, place] for place in places[1:]})


@pytest.mark.parametrize(("byte", "cause"), [(1, Cause.FALSE_SHARES), (-1, Cause.FAILED_CHECKS)])
def test_a_site_is_sent_only_its_own_shares_and_false_ones_spoil_no_model(tmp_path, byte, cause):
    class Lying(Members):
        def reply(self, name, request):
            if isinstance(request, Mask):
                assert request.sealed.shape == (4, masks.SEALED_BYTES)
            reply = super().reply(name, request)
            if name == "b" and isinstance(reply, Revealed):
                reply = Revealed(reply.shares.copy())
                reply.shares[0, byte] ^= 1
            return reply

    assert Lying(tmp_path).total().cause is cause
