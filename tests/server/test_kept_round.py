import pytest

from cxrfed.server.jobs.checkpoint import RunHistory
from cxrfed.server.jobs.model_selection import keeps_round
from tests.support import plain_recipe


def kept(areas, weight, start=None, **recipe):
    history = RunHistory(start={"site": {"auroc": (start, weight)}} if start else {})
    for number, area in enumerate(areas, 1):
        by_site = {} if area is None else {"site": {"auroc": (area, weight)}}
        if keeps_round(by_site, history, plain_recipe(keep_by="auroc", **recipe)):
            history.kept_round = number
        history.rounds.append({"val_by_site": by_site})
    return history.kept_round


@pytest.mark.parametrize(
    ("areas", "weight", "number"),
    [
        ([0.81, 0.89, 0.83, 0.86], 25, 4),  # few films: the peak may be luck
        ([0.81, 0.89, 0.83, 0.86], 2500, 2),
        ([0.9, 0.86, 0.82, 0.78], 25, 2),  # small falls add up
        ([0.8, None], 25, 2),  # nothing speaks against the later round
        ([0.9, 0.6, None], 25, 1),
        ([None, None], 25, 2),
    ],
)
def test_under_a_cosine_schedule_an_earlier_round_must_be_clearly_better(areas, weight, number):
    assert kept(areas, weight, schedule="cosine") == number


def test_at_a_constant_rate_the_kept_round_is_kept():
    assert kept([0.81, 0.89, 0.83, 0.86], 25) == 2
    assert kept([0.8, None], 25) == 1


@pytest.mark.parametrize("schedule", ["cosine", "constant"])
def test_the_starting_model_is_a_candidate(schedule):
    assert [kept(areas, 25, 0.9, schedule=schedule) for areas in ([0.6, 0.7], [0.6, 0.95], [0.6, None])] == [0, 2, 0]
