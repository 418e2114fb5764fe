"""No reply, and no difference between two, describes fewer than `min_patients` patients."""

import dataclasses
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks import membership
from cxrfed.client.answers.shared_results import SharedResults
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.patients.groups import GroupedFilms, count_patients, grouped_splits
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import (
    BinScores,
    Calibrate,
    Describe,
    Evaluate,
    PixelSumsRequest,
    RankScores,
    Train,
)
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.scored import FINDINGS, finding_labels, guessed
from tests.support import PLAN, plain_recipe
from tests.visits import Given, Visit

RECIPES = [
    plain_recipe(),
    plain_recipe(validate=False),
    *(plain_recipe(folds=folds, fold=fold) for folds in (2, 3, 5, 10) for fold in range(folds)),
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
        splits[split] = FilmSet(
            np.zeros(len(labels)), count + np.arange(len(labels)), labels[:, None], patients, strata=labels
        )
        count += len(labels)
    merged = {name: dataclasses.replace(each, labels=each.labels // 2) for name, each in splits.items()}
    runs = [*((splits, recipe) for recipe in RECIPES), (merged, RECIPES[0]), (merged, RECIPES[1])]
    assert_whole_blocks(runs, range(3), min_patients)


def assert_whole_blocks(runs, labels, min_patients):
    """Any sum or difference of replies covers whole classes of films that are in just the same replies."""
    owners = [(split, patient) for split, each in runs[0][0].items() for patient in each.patients]
    replies, count = [], len(owners)
    for films, recipe in runs:
        found = grouped_splits(SiteFilms(films), recipe, min_patients)
        trained, held = (set(map(owners.__getitem__, found[split].films.ids)) for split in ("train", "val"))
        assert not trained & held
        assert sum(len(grouped.films) for grouped in found.values()) == count
        for counted, label in itertools.product([grouped.counted for grouped in found.values()], labels):
            replies.append(np.isin(np.arange(count), counted.ids[(counted.labels == label).any(axis=1)]))
    patterns = np.transpose(replies).reshape(count, len(replies))
    for pattern in np.unique(patterns[patterns.any(axis=1)], axis=0):
        assert len({owners[film] for film in np.flatnonzero((patterns == pattern).all(axis=1))}) >= min_patients


def films_of(labels, patients=None, first=0):
    places = np.arange(len(labels))
    return FilmSet(places, first + places, labels, places if patients is None else patients)


def random_findings(random, count):
    """Some are rare, and some unknown: for scattered films, or for the same early ones."""
    marks = random.random((count, 3)) < random.choice([0, 0.02, 0.1, 0.5], 3)
    unknown = random.random((count, 3)) < random.choice([0, 0.02, 0.3, 1], 3, p=[0.4, 0.3, 0.2, 0.1])
    return finding_labels(np.where(unknown | (np.arange(count)[:, None] < random.choice([0, 12], 3)), -1, marks))


@given(st.integers(0, 10_000), st.integers(0, 90), st.integers(2, 8))
def test_no_count_of_findings_and_no_difference_between_totals_is_of_too_few_patients(seed, count, min_patients):
    films = films_of(random_findings(np.random.default_rng(seed), count))
    grouped = grouped_splits(SiteFilms({"test": films}), plain_recipe(), min_patients)["test"]
    counts = FINDINGS.count(grouped.counted.labels)
    assert count_patients(SiteFilms({"test": films}), FINDINGS, min_patients).patients == tuple(counts)
    totals = [*counts.reshape(3, 2).sum(axis=1), grouped.total.patient_count, count]
    for number in (*counts, *(abs(one - other) for one, other in itertools.combinations(totals[:-1], 2))):
        assert number == 0 or number >= min_patients
    assert all((count - total) % min_patients == 0 for total in totals if total)


@pytest.mark.parametrize("unrecorded", [0, 20])
def test_counts_are_the_same_however_many_patients_a_rare_finding_has(unrecorded):
    def counts(rare):
        marks = np.zeros((60, 3), int)
        marks[::2, 0], marks[:unrecorded, 1:], marks[-rare:, 2] = 1, -1, 1
        return count_patients(SiteFilms({"test": films_of(finding_labels(marks))}), FINDINGS, 5)

    assert counts(1) == counts(2) == counts(3) == counts(4)
    assert counts(1).patients == (30, 30, 60 - unrecorded, 0, 55 - unrecorded, 0)
    assert counts(1).withheld == (5,)
    assert counts(5).patients[4:] == (55 - unrecorded, 5)


@settings(max_examples=15)
@given(st.integers(0, 10_000), st.integers(2, 5), st.sampled_from([0, 10]))
def test_no_set_of_folds_singles_out_too_few_patients_of_a_finding(seed, min_patients, returning):
    random = np.random.default_rng(seed)
    patients = np.append(np.arange(80), random.integers(80, size=returning))
    splits = {
        split: films_of(random_findings(random, len(patients)), patients, number * len(patients))
        for number, split in enumerate(("train", "val"))
    }
    for finding in range(3):
        assert_whole_blocks([(splits, recipe) for recipe in RECIPES[:7]], [2 * finding, 2 * finding + 1], min_patients)


@pytest.mark.parametrize("words", [["recipe.validate=false"], ["recipe.folds=2"], ["classes=[non-covid,covid-19]"]])
def test_replies_are_the_same_whatever_a_small_group_holds(tmp_path, words):
    def replies(name, normal):
        site = write_site(tmp_path / name / "site", PhantomSite((0, 25, 10)))
        extra = write_site(tmp_path / name / f"extra{normal}", PhantomSite((normal, 0, 0)))
        rows = (extra / "labels.csv").read_text().splitlines()[1:]
        with (site / "labels.csv").open("a") as sheet:
            sheet.writelines(f"../{extra.name}/{row}\n" for row in rows)
        visit = Visit(site, *words)
        requests = [Describe(visit.plan), PixelSumsRequest(visit.plan)]
        requests += [
            kind(visit.plan, visit.weights, split)
            for kind in (Evaluate, BinScores)
            for split in ("train", "val", "test")
        ]
        return [wire.to_bytes(visit.answer(each)) for each in requests], visit.answer(
            Train(visit.plan, visit.weights, 1, 1e-3)
        ).part_weights

    # Two patients to train on and one in each other split, against four and one or two.
    assert replies("fewer", 4) == replies("more", 7)


def test_no_reply_about_scores_tells_whose_films_were_used(monkeypatch):
    """The benchmark's attack, on made-up scores of as many films as a large site of the sample federation has."""
    random = np.random.default_rng(0)
    candidates = guessed(np.repeat([0, 1], 200), random, skill=2)
    members = membership.half(candidates, random)
    monkeypatch.setattr(SharedResults, "_scored", lambda *_: candidates[members])
    nothing = films_of(np.zeros((0, 1), int))
    answer = SharedResults(dict.fromkeys(("val", "test"), GroupedFilms(nothing, nothing.labels)), 5).answer
    pooled = answer(BinScores(PLAN, None, "test"), None).counts
    requests = [
        Evaluate(PLAN, None, "test"),
        BinScores(PLAN, None, "test"),
        RankScores(PLAN, None, "test", pooled=pooled),
    ]
    requests += [
        Evaluate(PLAN, None, "val"),
        Calibrate(PLAN, None, "val"),
        Calibrate(PLAN, None, "val", slopes=(1.0, 1.0)),
    ]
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
    films = Given(sites / "west", tmp_path, None).films(plan, "west").splits["train"]
    found = membership.aurocs(membership.attack_pixel_sums(plan, films, tmp_path))
    assert found.pop(membership.EXACT_SUMS)[1] > 0.99
    assert [auroc <= 0.6 for _, auroc in found.values()] == [True]
