"""A coordinator who subtracts any replies, while patients come and go, singles nobody out."""

import dataclasses
import itertools
import json
import shutil

import numpy as np
from flwr.app import Message, Metadata
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.answers.shared_subgroups import shareable_subgroups
from cxrfed.client.images.film_set import FilmSet, SiteFilms, pool
from cxrfed.client.oversight.audit import AuditLog
from cxrfed.client.patients.blocks import Memory, in_blocks
from cxrfed.client.patients.groups import grouped_splits
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import CountPatients, Describe, Evaluate, Study
from cxrfed.common.task.catalogue import default_task, task_of_classes
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.scored import FINDINGS, finding_labels
from tests.support import command, plain_recipe, save_film
from tests.visits import Visit

FLOOR = 5


def counted(memory, task, films, floor=FLOOR, dataset=None):
    own, used = {"test": films}, {"test": films if dataset is None else films[dataset]}
    chosen = None if dataset is None else films.keys[dataset]
    found = in_blocks(memory, task, own, SiteFilms(used), floor, chosen)
    return grouped_splits(found, plain_recipe(), floor)["test"]


def everyone(labels, patients=None, subgroups=None):
    places = np.arange(len(labels))
    return FilmSet(places, places, labels, places if patients is None else patients, subgroups=subgroups, keys=places)


@given(st.integers(0, 10_000), st.booleans())
def test_no_difference_between_replies_over_time_is_of_too_few_patients(seed, with_findings):
    random, task = np.random.default_rng(seed), FINDINGS if with_findings else default_task()
    patients = np.append(np.arange(120), random.integers(120, size=30))
    labels = finding_labels(random.random((120, 3)) < 0.4) if with_findings else random.integers(3, size=(120, 1))
    films = everyone(labels[patients], patients, random.integers(2, size=(120, 3)).astype(np.int8)[patients])
    here, memory, replies = random.random(len(films)) < 0.7, Memory(), {}
    for _ in range(12):
        grouped = counted(memory, task, films[here]).counted
        codes = shareable_subgroups(grouped, FLOOR)
        for label in range(len(task.classes)):
            topic = task.label_topic[label]
            own = grouped.labels[:, topic] == label
            for chosen in (own, *(own & (each[:, topic] == code) for each in codes for code in (0, 1))):
                replies.setdefault(label, set()).add(frozenset(grouped.ids[chosen].tolist()))
        here ^= np.isin(patients, random.integers(120, size=random.integers(1, 4)))
    for covered in replies.values():
        for one, other in itertools.combinations([frozenset(), *covered], 2):
            assert len(set(patients[list(one ^ other)])) >= FLOOR or one == other


@given(st.integers(0, 10_000), st.booleans())
def test_no_difference_between_overlapping_data_sets_or_two_coordinators_tasks_is_of_too_few_patients(seed, are_known):
    """The hospital defines its data sets as the studies come, or all at once. Some differ by a patient or two."""
    random, memory, fine = np.random.default_rng(seed), Memory(), default_task()
    kinds, ages = (
        random.choice(3, 200, p=[0.5, 0.5 - (rare := random.choice([0.01, 0.2])), rare]),
        random.permutation(200),
    )
    datasets = [None, ages >= 2, ages >= 80, ages >= 81, (ward := random.random(200) < 0.4), ward | (ages == 7), ~ward]
    strata = kinds + are_known * 3 * (np.transpose(datasets[1:]) @ 2 ** np.arange(6))
    asked = [(fine, kinds), (task_of_classes(["normal", "abnormal"]), np.minimum(kinds, 1))]
    here, replies = random.random(200) < 0.9, set()
    for _ in range(14):
        (task, labels), dataset = asked[random.integers(2)], datasets[random.integers(len(datasets))]
        films = dataclasses.replace(everyone(labels[:, None]), strata=strata)[here]
        found = counted(memory, task, films, dataset=None if dataset is None else dataset[here]).counted
        replies |= {frozenset(found.ids[found.labels[:, 0] == label].tolist()) for label in range(3)}
        here[random.integers(200, size=random.integers(3))] ^= True
    for one, other in itertools.combinations(replies | {frozenset()}, 2):
        assert len(one ^ other) >= FLOOR


def test_an_opt_out_does_not_show_which_label_fell_and_resting_patients_return():
    task, films, memory = default_task(), everyone(np.repeat([0, 1, 2], 60)[:, None]), Memory()

    def counts(*gone):
        return task.count(counted(memory, task, films[~np.isin(films.ids, gone)]).counted.labels)[:3].tolist()

    assert counts() == [60, 60, 60]
    assert counts(130) == counts(70) == [55, 55, 55]
    assert counts(130, 135, 140, 145) == [40, 40, 40]
    assert counts(130, 135, 140, 145, 150) == counts(130, 135, 140, 145, 150) == [55, 55, 55]


@given(st.integers(1, 6), st.integers(1, 8), st.integers(0, 5))
def test_counts_never_show_which_label_lost_a_patient_however_few_blocks_it_has(rare, common, others):
    task, films = default_task(), everyone(np.repeat([0, 2], [FLOOR * (common + 5), FLOOR * rare])[:, None])

    def counts(leaver):
        """Patients of other blocks leave too, and the site is asked twice after each."""
        memory, gone, found = Memory(), [leaver, *range(1, 1 + others)], []
        for number in np.repeat(range(len(gone) + 1), 2):
            grouped = counted(memory, task, films[~np.isin(films.ids, gone[:number])])
            found.append((task.count(grouped.counted.labels).tolist(), grouped.withheld))
        return found

    assert counts(0) == counts(len(films) - 1)


def test_new_patients_wait_for_a_block_and_a_higher_floor_joins_blocks():
    task, films, memory = default_task(), everyone(np.repeat([0, 2], [23, 6])[:, None]), Memory()
    found = [counted(memory, task, films[:count]) for count in (23, 24, 27, 28)]
    assert [(len(each.counted), each.withheld) for each in found] == [(23, ()), (23, ()), (23, ()), (28, ())]
    assert len(counted(memory, task, films, 8).counted) == 23


def test_a_test_on_all_films_counts_those_whose_own_split_is_too_small():
    task, memory, films = default_task(), Memory(), everyone(np.zeros((20, 1), int))

    def covered(own, *, test_only):
        own = {split: films[np.array(ids)] for split, ids in own.items()}
        whole = pool(list(own.values()))
        used = SiteFilms({"test": whole}, test_only=True) if test_only else SiteFilms(own)
        found = in_blocks(memory, task, own, used, FLOOR)
        return [key for each in found.splits.values() for key in each.keys[each.blocks[:, 0] >= 0].tolist()]

    own = {"train": [0, 1, 2, 3, 4, 5, 6], "val": [7, 8], "test": [9, 10, 11, 12]}
    assert covered(own, test_only=False) == list(range(7))
    assert covered(own, test_only=True) == list(range(13))
    # With one more, the test split could fill a block that nearly equals the one across the splits.
    own["test"].append(13)
    assert (covered(own, test_only=False), covered(own, test_only=True)) == (list(range(7)), list(range(13)))


def test_a_real_site_shows_nothing_of_one_patient_between_counts_and_runs(tmp_path):
    site = write_site(tmp_path / "site", PhantomSite((50, 50, 17)))
    (site / "site.yaml").write_text("opt_out: out.txt\n")
    (site / "out.txt").write_text("nobody\n")

    def replies():
        visit = Visit(site, state=tmp_path)
        counting = dataclasses.replace(visit.plan, study=Study(job="count"))
        counts = visit.answer(CountPatients(counting))
        films = np.array(visit.answer(Describe(visit.plan)).films)
        # Seven COVID-19 patients are in splits too small to be scored, and so are in no count either.
        assert counts.patients == tuple(films.sum(axis=0))
        return films, wire.to_bytes(visit.answer(Evaluate(visit.plan, visit.weights, "test")))

    before, scores = replies()
    assert before[:, :3].tolist() == [[30, 30, 10], [10, 10, 0], [10, 10, 0]]
    with (site / "labels.csv").open("a") as sheet:
        sheet.write(f"{save_film(site / 'new.png', 1).name},normal,new,test\n")
    after, same_scores = replies()
    assert (after == before).all() and same_scores == scores
    (site / "out.txt").write_text("p20000\n")
    assert (before - replies()[0])[:, :3].tolist() == [[5, 5, 5], [0, 0, 0], [0, 0, 0]]


def test_audit_shows_the_numbers_that_left(sites, tmp_path):
    visit = Visit(sites / "east", state=tmp_path)
    request = Message(wire.encode(Describe(visit.plan)), metadata=Metadata(1, "", 1, 1, "", "", 0.0, 1.0, "query"))
    log = AuditLog(tmp_path / "audit.jsonl", "east")
    log.record("in", request, b"")
    log.record("out", Message(wire.encode(visit.answer(Describe(visit.plan))), metadata=request.metadata), b"")
    assert "films: [[15, 15, 0" in command("flwr-client", "audit", "--numbers", "--state", tmp_path).stdout
    shutil.rmtree(tmp_path / "audit-numbers")
    found = json.loads(command("flwr-client", "audit", "--numbers", "--json", "--state", tmp_path).stdout)
    assert found["studies"][0]["replies"][0]["numbers"] is None
