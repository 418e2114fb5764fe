"""Results by sex, age band and view, and the table for TRIPOD+AI."""

import csv
import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from cxrfed.client.answers.shared_subgroups import shareable_subgroups
from cxrfed.client.images.film_set import FilmSet
from cxrfed.client.patients.groups import GroupedFilms, groups_of
from cxrfed.common.metrics.subgroups import OTHER, subgroups_of
from cxrfed.simulation.phantoms import PhantomSite, write_site
from tests.scored import finding_labels
from tests.support import TINY, metrics, simulate


def films_of(subgroups, labels=None, patients=None):
    places = np.arange(len(subgroups))
    labels = np.zeros(len(places), int) if labels is None else labels
    return FilmSet(
        places,
        places,
        labels.reshape(len(places), -1),
        places if patients is None else patients,
        subgroups=np.array(subgroups),
    )


def test_the_subgroups_of_a_film():
    assert subgroups_of("female", 17.9, "APSUPINE") == (0, 0, 1)
    assert subgroups_of("male", 65, "PA") == (1, 3, 0)
    assert subgroups_of("Jane Doe", None, "") == (OTHER,) * 3


@given(st.integers(0, 10_000), st.integers(1, 120), st.integers(1, 8))
def test_no_subgroup_and_no_remainder_is_under_the_floor(seed, size, floor):
    random = np.random.default_rng(seed)
    codes = [random.choice(np.arange(-1, count), size, p=random.dirichlet([0.7] * (count + 1))) for count in (2, 4, 2)]
    films = films_of(np.stack(codes, axis=1), random.integers(0, 2, size), random.integers(0, size, size))
    shared, labels = shareable_subgroups(films, floor)[..., 0].T, films.labels[:, 0]
    assert ((shared == OTHER) | (shared == films.subgroups)).all()
    for label in (0, 1):
        for column in shared[labels == label].T:
            for code in np.unique(column) if (column != OTHER).any() else ():
                assert films[labels == label][column == code].patient_count >= floor


@given(st.integers(0, 10_000), st.integers(1, 6))
def test_no_subgroup_differs_between_two_findings_by_too_few_patients(seed, floor):
    random = np.random.default_rng(seed)
    marks = (random.random((120, 3)) < random.choice([0.08, 0.5], 3)).astype(int)
    marks[np.arange(120)[:, None] < random.choice([0, 20, 21, 25, 40], 3)] = -1
    sexes = random.integers(2, size=120)
    films = films_of([(sex, OTHER, OTHER) for sex in sexes], finding_labels(marks))
    counted = GroupedFilms(films, groups_of(films, floor)).counted
    shared, known = shareable_subgroups(counted, floor)[0], counted.labels >= 0
    given = np.flatnonzero((shared != OTHER).any(axis=0))
    for sex in (0, 1):
        inside = shared == sex
        assert np.array_equal(inside[:, given], known[:, given] & (counted.subgroups[:, :1] == sex))
        differences = [(inside[:, one] != inside[:, other]).sum() for one, other in itertools.combinations(given, 2)]
        assert all(size == 0 or size >= floor for size in (*np.bincount(counted.labels[inside]), *differences))


def test_a_finding_with_a_small_subgroup_does_not_keep_the_others_from_being_shared():
    marks = np.stack([np.arange(40) < 20, np.arange(40) < 7, np.arange(40) >= 10], axis=1).astype(int)
    shared = shareable_subgroups(films_of([(sex % 2, OTHER, OTHER) for sex in range(40)], finding_labels(marks)), 5)
    assert (shared[0] != OTHER).sum(axis=0).tolist() == [40, 0, 40]


def test_a_large_subgroup_is_withheld_if_the_rest_is_small():
    def shared(women, men, unknown=0):
        sexes = [0] * women + [1] * men + [OTHER] * unknown
        return set(shareable_subgroups(films_of([(sex, OTHER, OTHER) for sex in sexes]), 5)[0, :, 0]) - {OTHER}

    assert (shared(20, 5), shared(20, 0), shared(20, 2), shared(20, 6, 1), shared(20, 2, 3)) == (
        {0, 1},
        {0},
        set(),
        {0},
        {0},
    )


def test_two_attributes_that_differ_by_one_patient_are_not_both_shared():
    films = films_of([(0, OTHER, 0)] * 10 + [(1, OTHER, 0)] + [(1, OTHER, 1)] * 10)
    shared = shareable_subgroups(films, 5)
    assert (shared[0] != OTHER).all() and (shared[2] == OTHER).all()


def test_a_report_gives_subgroups_over_all_sites_and_the_checklist(tmp_path, open_page):
    # Every fifth patient of a class is tested: 10 at each site, of whom `south` has only 2 men.
    for name, men in (("north", 5), ("south", 2)):
        site = write_site(tmp_path / "data" / name, PhantomSite((50, 50, 0)))
        header, *rows = csv.reader((site / "labels.csv").read_text().splitlines())
        rows = [[*row, "M" if index % 50 // 5 < men else "F", 70, "PA"] for index, row in enumerate(rows)]
        (site / "labels.csv").write_text(
            "\n".join(",".join(map(str, row)) for row in [[*header, "sex", "age", "view"], *rows])
        )
        (site / "site.yaml").write_text("policy: {min_patients: 5}")
    run = simulate(tmp_path / "run", *TINY, "rounds=1", "calibrate=false", "study=<b>Mine</b>", data=tmp_path / "data")
    test = metrics(run)["test"]
    assert {name: (row["n"], row["sites"]) for name, row in test["by"]["sex"].items()} == {
        "female": (10, 1),
        "male": (10, 1),
    }
    assert np.array_equal(
        np.add(*(row["confusion"] for row in test["by"]["sex"].values())), test["sites"]["north"]["confusion"]
    )
    assert test["by"]["age"]["65 and over"]["healthy_against_sick"] == test["all"]["healthy_against_sick"]
    page = run / "report.html"
    page.write_text(page.read_text("utf-8").replace("<details>", "<details open>"), "utf-8")
    text = open_page(page)
    assert "sex 20 of 40 films" in " ".join(text.split()) and "<b>Mine</b>" in text
    assert "training 60 normal, 60 pneumonia; validation 20 normal, 20 pneumonia; test 20 normal, 20 pneumonia" in text
    table = text.rpartition("For a paper")[2].partition("How to read")[0]
    numbers = {int(line.split()[0].rstrip("abcdefg–")) for line in table.splitlines() if line[:1].isdigit()}
    assert numbers == set(range(1, 28)) - {24}
