"""No reply, and no difference between two, describes fewer than `min_patients` patients."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks import membership
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.inference.shared_results import SharedResults
from cxrfed.client.training.groups import Share, shares
from cxrfed.common.config.training import LocalTrainConfig
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import BinScores, Calibrate, Describe, Evaluate, RankScores, Survey, Train
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.scored import guessed
from tests.support import PLAN
from tests.visits import Given, Visit

RECIPES = [
    LocalTrainConfig(),
    LocalTrainConfig(validate=False),
    *(LocalTrainConfig(folds=folds, fold=fold) for folds in (2, 3, 5, 10) for fold in range(folds)),
]


@given(st.integers(0, 10_000), st.integers(2, 8), st.sampled_from([0, 0.05, 0.5]))
def test_no_set_of_requests_singles_out_too_few_patients(seed, min_patients, relabelled):
    random, splits, count = np.random.default_rng(seed), {}, 0
    for split in ("train", "val", "test"):
        first = np.repeat([0, 1, 2], random.choice([0, 1, 4, 7, 30], 3))
        patients = np.repeat(np.arange(len(first)), random.integers(1, 4, len(first)))
        labels = np.where(
            random.random(len(patients)) < relabelled, random.integers(3, size=len(patients)), first[patients]
        )
        splits[split] = FilmSet(np.zeros(len(labels)), count + np.arange(len(labels)), labels, patients, finest=labels)
        count += len(labels)
    merged = {name: dataclasses.replace(each, labels=each.labels // 2) for name, each in splits.items()}
    owners = [(split, patient) for split, each in splits.items() for patient in each.patients]

    # Any sum or difference of replies covers whole classes of films that are in just the same replies.
    replies = []
    for films, recipe in [*((splits, recipe) for recipe in RECIPES), (merged, RECIPES[0]), (merged, RECIPES[1])]:
        found = shares(SiteFilms(films), recipe, min_patients)
        trained, held = (set(map(owners.__getitem__, found[split].films.ids)) for split in ("train", "val"))
        assert not trained & held
        assert sum(len(share.films) for share in found.values()) == count
        for share, label in itertools.product(found.values(), range(3)):
            replies.append(np.isin(np.arange(count), share.counted.ids[share.counted.labels == label]))
    patterns = np.transpose(replies).reshape(count, len(replies))
    for pattern in np.unique(patterns[patterns.any(axis=1)], axis=0):
        assert len({owners[film] for film in np.flatnonzero((patterns == pattern).all(axis=1))}) >= min_patients


@pytest.mark.parametrize("words", [["recipe.validate=false"], ["recipe.folds=2"], ["classes=[non-covid,covid-19]"]])
def test_replies_are_the_same_whatever_a_small_group_holds(tmp_path, words):
    def replies(name, normal):
        site = write_site(tmp_path / name / "site", PhantomSite((0, 25, 10)))
        extra = write_site(tmp_path / name / f"extra{normal}", PhantomSite((normal, 0, 0)))
        rows = (extra / "labels.csv").read_text().splitlines()[1:]
        with (site / "labels.csv").open("a") as sheet:
            sheet.writelines(f"../{extra.name}/{row}\n" for row in rows)
        visit = Visit(site, *words)
        requests = [Describe(visit.plan), Survey(visit.plan)]
        requests += [
            kind(visit.plan, visit.weights, split)
            for kind in (Evaluate, BinScores)
            for split in ("train", "val", "test")
        ]
        return [wire.to_bytes(visit.answer(each)) for each in requests], visit.answer(
            Train(visit.plan, visit.weights, 1, 1e-3)
        ).films

    # Two patients to train on and one in each other split, against four and one or two.
    assert replies("fewer", 4) == replies("more", 7)


def test_no_reply_about_scores_tells_whose_films_were_used(monkeypatch):
    """The benchmark's attack, on made-up scores of as many films as a large site of the sample federation has."""
    random = np.random.default_rng(0)
    candidates = guessed(np.repeat([0, 1], 200), random, skill=2)
    members = membership.half(candidates, random)
    monkeypatch.setattr(SharedResults, "_scored", lambda *_: candidates[members])
    nothing = FilmSet(*np.zeros((4, 0), int))
    answer = SharedResults(dict.fromkeys(("val", "test"), Share(nothing, np.zeros(0, bool))), 5).answer
    pooled = answer(BinScores(PLAN, None, "test"), None).counts
    requests = [
        Evaluate(PLAN, None, "test"),
        BinScores(PLAN, None, "test"),
        RankScores(PLAN, None, "test", pooled=pooled),
    ]
    requests += [Evaluate(PLAN, None, "val"), Calibrate(PLAN, None, "val"), Calibrate(PLAN, None, "val", slope=1.0)]
    seen = [membership.Seen(request, answer(request, None), candidates) for request in requests]
    found = membership.aurocs(
        membership.attack_scores(membership.Watch(PLAN, {}, {"val": members, "test": members}, seen))
    )
    assert found.pop(membership.FINE_BINS)[1] > 0.9
    replies = {name: auroc for name, (_, auroc) in found.items() if "together" not in name}
    assert len(replies) == 6
    assert max(replies.values()) <= 0.6, replies


def test_pixel_sums_of_two_runs_do_not_show_the_film_added_between_them(sites, tmp_path):
    plan = Visit(sites / "west", state=tmp_path).plan
    films = Given(sites / "west", tmp_path, None).films(plan.model).splits["train"]
    found = membership.aurocs(membership.attack_pixel_sums(plan, films, tmp_path))
    assert found.pop(membership.EXACT_SUMS)[1] > 0.99
    assert [auroc <= 0.6 for _, auroc in found.values()] == [True]
