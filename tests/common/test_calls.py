"""A model never asserts what it cannot tell."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.common.config.settings import ModelSpec
from cxrfed.common.metrics.calibration import scaling
from cxrfed.common.models.decisions import choose
from cxrfed.common.records.metadata import Judgement, OperatingPoint, Verdict
from cxrfed.common.task.catalogue import default_task, task_of_classes
from tests.scored import FINDINGS

COVID = default_task()
FOUR = task_of_classes(["normal", "pneumonia", "covid-19", "tuberculosis"])
HEADS = st.sampled_from([{}, {"factorised": True}, {"hierarchy": "hierarchical"}])


def predictions(task, chances, indistinct=(), thresholds=None, verdict=Verdict.UNSUPPORTED, **head):
    """`indistinct` has the titles of the pairs that the model does not tell apart."""
    assert set(indistinct) <= {pair.title for pair in task.pairs}
    judgements = [Judgement(verdict if pair.title in indistinct else Verdict.SUPPORTED) for pair in task.pairs]
    rates = np.ones(len(task.classes))
    scalings = tuple(scaling(task, question, rates, judgements) for question in range(len(task.questions)))
    decision = OperatingPoint(thresholds or {}, scalings=scalings)
    chosen = choose(ModelSpec("any", task, **head), decision, torch.tensor(np.log(chances)))
    return list(map(decision.calls(task).spoken, chosen.numpy()))


def plain_films(task):
    """One of each class."""
    count = len(task.classes)
    return 0.01 + np.eye(count) * (1 - 0.01 * count)


@pytest.mark.parametrize("verdict", Verdict)
def test_two_diseases_that_are_not_told_apart_are_named_together(verdict):
    found = predictions(COVID, plain_films(COVID), ["pneumonia against covid-19"], verdict=verdict)
    if verdict in (Verdict.SUPPORTED, Verdict.UNCONFIRMED, Verdict.UNCHECKED):
        assert found == ["normal", "pneumonia", "covid-19"]
    else:
        assert found == ["normal", "pneumonia or covid-19", "pneumonia or covid-19"]


def test_a_model_that_tells_nothing_apart_is_undecided():
    for task in (COVID, FOUR, task_of_classes(["tb", "normal"])):
        assert set(predictions(task, plain_films(task), [pair.title for pair in task.pairs])) == {"undecided"}


def test_a_model_that_cannot_tell_healthy_from_sick_never_says_either():
    found = predictions(COVID, [[0.9, 0.07, 0.03], [0.9, 0.03, 0.07], [0.1, 0.1, 0.8]], [COVID.pairs[0].title])
    assert found == ["normal or pneumonia", "normal or covid-19", "normal or covid-19"]


def test_of_four_classes_each_pair_is_judged_by_itself():
    films = plain_films(FOUR)
    one = predictions(FOUR, films, ["covid-19 against tuberculosis"])
    assert one == ["normal", "pneumonia", "covid-19 or tuberculosis", "covid-19 or tuberculosis"]
    two = predictions(FOUR, films, ["covid-19 against tuberculosis", "pneumonia against tuberculosis"])
    assert two[1:] == ["pneumonia or tuberculosis", "covid-19 or tuberculosis", "pneumonia or covid-19 or tuberculosis"]


@given(st.integers(0, 1000), st.sets(st.sampled_from(FOUR.pairs)), HEADS)
def test_no_call_names_one_side_of_a_pair_that_is_not_told_apart_without_the_other(seed, indistinct, head):
    chances = np.random.default_rng(seed).dirichlet([0.5] * 4, 30)
    for call in set(predictions(FOUR, chances, [pair.title for pair in indistinct], **head)) - {"undecided"}:
        named = np.isin(FOUR.classes, call.split(" or "))
        for pair in indistinct if named.sum() == 1 else ():
            assert not (FOUR.sides[list(pair.answers)] & named).any()


@given(st.integers(0, 1000), st.floats(0.001, 0.999), st.sampled_from([COVID, FOUR]), HEADS)
def test_a_threshold_among_the_sick_never_overrules_healthy(seed, threshold, task, head):
    chances = np.random.default_rng(seed).dirichlet(np.ones(len(task.classes)), 50)
    plain, cut = (np.array(predictions(task, chances, (), each, **head)) for each in ({}, {"covid-19": threshold}))
    assert np.array_equal(cut == "normal", plain == "normal")
    assert np.array_equal(cut == "covid-19", (plain != "normal") & (chances[:, 2] >= threshold))


def test_the_order_of_the_classes_changes_no_call():
    chances = np.random.default_rng(0).dirichlet(np.ones(3), 50)
    other = replace(COVID, classes=COVID.classes[::-1])
    for thresholds in ({}, {"sick": 0.3, "covid-19": 0.2}):
        expected = predictions(COVID, chances, (), thresholds, factorised=True)
        assert predictions(other, chances[:, ::-1], (), thresholds, factorised=True) == expected


def test_each_finding_is_called_by_its_own_threshold_and_only_if_it_can_be_told():
    present = np.array([[0.9, 0.3, 0.9], [0.4, 0.1, 0.1], [0.1, 0.1, 0.9]])
    chances, thresholds = np.stack([1 - present, present], axis=2).reshape(3, 6), {"cardiomegaly": 0.2}
    assert predictions(FINDINGS, chances, (), thresholds) == ["effusion|cardiomegaly|nodule", "none", "nodule"]
    assert predictions(FINDINGS, chances, ["nodule"], thresholds) == ["effusion|cardiomegaly", "none", "none"]
    assert predictions(FINDINGS, chances, FINDINGS.findings) == ["undecided"] * 3
