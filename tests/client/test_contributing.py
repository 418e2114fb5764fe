"""What a site trains, what it leaves exactly as it was, and when it counts as a contributor."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.config.policy import Policy
from cxrfed.client.refusal import Refuse
from cxrfed.client.training.loss import make_loss
from cxrfed.common.config.settings import Settings
from cxrfed.common.config.training import Recipe
from cxrfed.common.protocol import fixed_point
from cxrfed.common.protocol.messages import Code, Describe, KeyShare, Mask, StartSum, Train, Unmask
from cxrfed.common.protocol.sums import sum_format
from cxrfed.common.task.catalogue import task_of_classes
from cxrfed.server.federation.secagg import _unmask
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.scored import FINDINGS, finding_labels
from tests.support import PLAN, plain_recipe
from tests.visits import WITH_FINDINGS, Visit, write_findings


def gradient(task, recipe, labels, trained, logits):
    plan = replace(PLAN, model=Settings(task=task, recipe=recipe).spec, recipe=recipe.local)
    loss = make_loss(Train(plan, None, 1, 0.1), 0, task.count(labels), np.array(trained))
    logits, labels = torch.tensor(logits, dtype=torch.float32, requires_grad=True), torch.tensor(labels)
    loss.weighted(loss(logits, labels), labels).sum().backward()
    return logits.grad.numpy()


@given(st.integers(0, 1000), st.sampled_from([Recipe(), plain_recipe()]), st.sampled_from([0.1, 3]))
def test_an_unknown_or_untrained_finding_has_a_gradient_of_exactly_zero(seed, recipe, spread):
    random = np.random.default_rng(seed)
    marks, trained = np.vstack([[0] * 3, [1] * 3, random.integers(-1, 2, (20, 3))]), random.random(3) < 0.7
    logits = spread * random.normal(size=(len(marks), 6))
    found = gradient(FINDINGS, recipe, finding_labels(marks), trained.repeat(2), logits).reshape(-1, 3, 2)
    assert np.isfinite(found).all()
    assert np.array_equal(found.any(axis=2), (marks >= 0) & trained)


@pytest.mark.parametrize("within_site", [True, False])
def test_the_loss_of_findings_is_binary_cross_entropy(within_site):
    random = np.random.default_rng(0)
    marks, logits = random.integers(-1, 2, (30, 3)), random.normal(size=(30, 6))
    found = gradient(FINDINGS, Recipe(within_site=within_site), finding_labels(marks), [True] * 6, logits)
    own_odds = np.log((marks == 1).sum(axis=0) / (marks == 0).sum(axis=0))
    chances = 1 / (1 + np.exp(logits[:, ::2] - logits[:, 1::2] - own_odds * within_site))
    assert np.allclose(found[:, 1::2], (chances - marks) * (marks >= 0), atol=1e-5)


@given(st.integers(0, 1000))
def test_an_answer_that_a_site_does_not_train_has_a_gradient_of_exactly_zero(seed):
    task, labels = task_of_classes(["normal", "pneumonia", "covid-19", "tb"]), np.resize(range(4), (12, 1))
    logits = np.random.default_rng(seed).normal(size=(12, 4))
    for untrained in (["tb"], ["pneumonia", "covid-19", "tb"], ["normal", "sick"]):
        found = gradient(task, Recipe(), labels, ~np.isin(task.answers, untrained), logits)
        assert np.array_equal(~found.any(axis=0), np.isin(task.classes, untrained))


@pytest.mark.parametrize("recipe", ["default", "fedavg"])
@pytest.mark.parametrize("known", [0, 4])
def test_a_site_that_lacks_a_finding_trains_the_others_and_the_backbone(tmp_path, recipe, known):
    marks = np.random.default_rng(0).permuted(np.resize([[0], [1]], (20, 1)).repeat(3, axis=1), axis=0)
    marks[known:, 2] = -1
    visit = Visit(write_findings(tmp_path / "site", marks), WITH_FINDINGS, f"recipe={recipe}")
    update = visit.train()
    change = update.weights.vector - visit.weights.vector
    expected = [True] * 4 + [False] * 2 + [True]
    assert [weight > 0 for weight in update.part_weights] == expected
    assert [change[(visit.layout.part_of == part) & visit.layout.is_parameter].any() for part in range(7)] == expected


@pytest.mark.parametrize(
    ("training", "floor", "expected"),
    [
        ((5, 5, 5), 5, ["normal", "sick", "pneumonia", "covid-19"]),
        ((4, 5, 5), 5, ["pneumonia", "covid-19"]),
        ((5, 5, 4), 5, ["normal", "sick"]),
        ((9, 4, 0), 5, []),
        ((9, 4, 0), 4, ["normal", "sick"]),
    ],
)
def test_a_site_contributes_only_with_enough_patients_on_each_side(tmp_path, training, floor, expected):
    site = write_site(tmp_path / "site", PhantomSite(training))
    (site / "site.yaml").write_text("splits: {val: train, test: train}")
    visit = Visit(site, policy=Policy(min_patients=floor))
    update = visit.train()
    assert update.part_weights == visit.answer(Describe(visit.plan)).weights
    assert [name for name, weight in zip(visit.plan.model.task.answers, update.part_weights) if weight] == expected
    assert np.array_equal(update.weights.vector, visit.weights.vector) == (not expected)


def test_many_films_of_few_patients_are_no_side(tmp_path):
    marks = np.zeros((30, 3), int)
    marks[:10, 0], marks[10:20, 1] = 1, 1
    patients = [number % 4 if number < 10 else number for number in range(30)]
    visit = Visit(write_findings(tmp_path / "site", marks, patients), WITH_FINDINGS)
    assert np.flatnonzero(visit.answer(Describe(visit.plan)).weights).tolist() == [2, 3, 6]


DEMANDING = [Policy(min_contributors=3), Policy(require_secure_aggregation=True)]


def started_sum(sites, tmp_path, policy):
    """The plan asks for nothing, and the request says that each part has plenty of contributors."""
    visits = [Visit(sites / "north", policy=policy, state=tmp_path), Visit(sites / "east", state=tmp_path)]
    plan = replace(visits[0].plan, secure=True, min_contributors=1)
    work = replace(visits[0].training(), plan=plan, contributors=(9,) * 5)
    own = [visit.answer(StartSum(plan, "0" * 32, work)) for visit in visits]
    keys, weights = np.stack([each.keys for each in own]), np.stack([each.part_weights for each in own])
    demands = tuple(each.min_contributors for each in own)
    return visits, work, KeyShare(plan, "0" * 32, ("north", "east"), keys, weights, demands)


@pytest.mark.parametrize(
    ("policy", "seen"),
    [(Policy(), [0, 4]), (Policy(allow_unhidden_parts=True), [0, 2, 3, 4]), *((each, []) for each in DEMANDING)],
)
def test_a_site_holds_to_its_own_number_of_contributors_whatever_it_is_told(sites, tmp_path, policy, seen):
    visits, work, roster = started_sum(sites, tmp_path, policy)
    sealed = np.stack([visit.answer(roster).shares for visit in visits])
    requests = [Mask(work.plan, roster.attempt, (0, 1), sealed[:, place]) for place in (0, 1)]
    masked = [fixed_point.unpack(visit.answer(request)) for visit, request in zip(visits, requests)]
    revealed = dict(enumerate(visit.answer(Unmask(work.plan, roster.attempt, (0, 1))).shares for visit in visits))
    words, form = tuple(map(np.add, *masked)), sum_format(work, visits[0].model, visits[0].layout)
    _unmask(words, roster.keys, [0, 1], [0, 1], revealed)
    assert np.unique(form.part_of[fixed_point.from_words(words, form) != 0]).tolist() == seen


@pytest.mark.parametrize("policy", DEMANDING)
def test_a_sites_demand_cannot_be_lowered_or_gone_round(sites, tmp_path, policy):
    (north, _), work, roster = started_sum(sites, tmp_path, policy)
    unmasked = replace(work, plan=replace(work.plan, secure=False, min_contributors=3))
    for request, code in (
        (replace(roster, min_contributors=(2, 2)), Code.BAD_REQUEST),
        (work, Code.BAD_REQUEST),
        (unmasked, Code.NEEDS_SECURE_SUM),
    ):
        with pytest.raises(Refuse) as caught:
            north.answer(request)
        assert caught.value.code is code
