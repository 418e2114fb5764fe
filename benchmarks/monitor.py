"""How often `flwr-client monitor` raises a false alarm of a shift, and how soon it catches a switch between two sites.

    python -m benchmarks.monitor MODEL FIRST_HOSPITAL SECOND_HOSPITAL [--films 600 200] [--weekly 100]

MODEL tells normal from abnormal, as those of benchmarks.left_out do. Each film is scored once. A half-year is drawn
with replacement from the first hospital's films, as from a hospital whose patients are like them, and has a run a week.
"""

import argparse
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.adapting import sampled_site
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.shift import Calendar, Series, find_shifts, first_films, looks_of
from cxrfed.client.inference.targets import find_target
from cxrfed.client.scoring.scores import BATCH, judge, scored_films
from cxrfed.client.site.site import Site
from cxrfed.common.intervals import proportion
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.terminal import print_table

MONDAY, WEEKS = np.datetime64("2026-01-05"), 26


@dataclass(frozen=True)
class CaseMix:
    visits: tuple[float, ...] = (1,) * 7  # new patients by day of the week, in proportion
    abnormal: tuple[float, ...] = (0.25,) * 7
    stay: float = 1  # an abnormal patient's mean number of days, each with a film


QUIET_WEEKENDS = {"visits": (1, 1, 1, 1, 1, 0.4, 0.4), "abnormal": (0.2, 0.2, 0.2, 0.2, 0.2, 0.8, 0.8)}
MIXES = {
    "every day alike": CaseMix(),
    "quiet weekends": CaseMix(**QUIET_WEEKENDS),
    "daily ward films": CaseMix(stay=7),
    "both": CaseMix(**QUIET_WEEKENDS, stay=7),
}


def measures(model: SavedModel, site: Site) -> np.ndarray:
    """[film, column]: whether it is abnormal, its score, and then its looks."""
    chosen, target, rows = site.films(), find_target(model.record.task, None, ""), []
    for start in range(0, len(chosen), BATCH):
        films = site.film_set(chosen[start : start + BATCH])
        odds = scored_films(model, films, judge(model, films.pixels())[0]).odds_of(target.classes)
        looks = looks_of(films.pixels(), [film.entry.size for film in chosen[start : start + BATCH]])
        rows.append(np.column_stack([target.sides(films.labels)[0], odds, looks]))
    return np.concatenate(rows)


def shifts(films: np.ndarray, patients: np.ndarray, days: np.ndarray) -> list[bool]:
    """Whether the scores have shifted, and whether the looks have, by the run after these days."""
    everything = np.ones(len(films), bool)
    places, calendar = first_films(patients, everything), Calendar.of(days // 7, MONDAY + days, everything)
    found = find_shifts({0: Series(films[:, 1], places), 1: Series(films[:, 2:], places)}, calendar)
    return [bool(found.get(measure)) for measure in (0, 1)]


def half_year(films: np.ndarray, mix: CaseMix, weekly: int, random: np.random.Generator) -> list[np.ndarray]:
    """Each film's measures, patient and day. It starts four weeks early, so that the wards are full on day 0."""
    calendar = np.arange(-28, 7 * WEEKS)
    arrivals = calendar.repeat(random.poisson(weekly * np.take(mix.visits, calendar % 7) / sum(mix.visits)))
    is_abnormal = random.random(len(arrivals)) < np.take(mix.abnormal, arrivals % 7)
    pictures = np.where(is_abnormal, *(random.choice(np.flatnonzero(films[:, 0] == x), len(arrivals)) for x in (1, 0)))
    patients = np.arange(len(arrivals)).repeat(np.where(is_abnormal, random.geometric(1 / mix.stay, len(arrivals)), 1))
    days = arrivals[patients] + np.arange(len(patients)) - np.searchsorted(patients, patients)
    order = np.argsort(days, kind="stable")[(days < 0).sum() :]
    return [films[pictures[patients[order]]], patients[order], days[order]]


def false_alarms(films: np.ndarray, mix: CaseMix, weekly: int, trials: int) -> str:
    random, alarmed = np.random.default_rng(0), 0
    for _ in range(trials):
        stream = half_year(films, mix, weekly, random)
        ends = np.searchsorted(stream[2], 7 * np.arange(2, WEEKS + 1))
        alarmed += any(any(shifts(*(each[:end] for each in stream))) for end in ends)
    share = proportion(alarmed / trials, trials)
    return f"{alarmed} of {trials} ({share.low:.1%} to {share.high:.1%})"


def caught(first: np.ndarray, second: np.ndarray, before: int, trials: int) -> list[str]:
    """With 25 films a week: the share of switches caught so far by any measure, and by the score."""
    random = np.random.default_rng(0)
    found = np.zeros((trials, 4, 2), bool)
    for trial in range(trials):
        stream = np.concatenate([random.permutation(first)[:before], random.permutation(second)[:100]])
        for week in range(4):
            patients = np.arange(before + 25 * (week + 1))
            shifted = shifts(stream[patients], patients, 7 * patients // 25)
            found[trial, week:] |= [any(shifted), shifted[0]]
    return [f"{by_any:.0%} / {by_score:.0%}" for by_any, by_score in found.mean(axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("hospitals", type=Path, nargs=2)
    parser.add_argument("--films", type=int, nargs=2, default=[600, 200], help="of each hospital")
    parser.add_argument("--weekly", type=int, nargs="+", default=[100], help="new patients a week")
    parser.add_argument("--trials", type=int, default=50)
    given = parser.parse_args()
    model = open_model(given.model, "auto")
    with tempfile.TemporaryDirectory() as scratch:
        sites = {
            each.name: sampled_site(model, each, n, Path(scratch)) for each, n in zip(given.hospitals, given.films)
        }
        films = {name: measures(model, site) for name, site in sites.items()}
    print(", ".join(f"{name}: {len(each)} films" for name, each in films.items()))
    print_table(
        ["caught by any measure / by the score", "films before", "25", "50", "75", "100"],
        (
            [f"{one} to {other}", size, *caught(films[one], films[other], size, given.trials)]
            for one, other in (list(films), list(films)[::-1])
            for size in (100, 200)
        ),
    )
    first = films[given.hospitals[0].name]
    print_table(
        ["half-years with a false alarm", *(f"{weekly} patients a week" for weekly in given.weekly)],
        (
            [name, *(false_alarms(first, mix, weekly, given.trials) for weekly in given.weekly)]
            for name, mix in MIXES.items()
        ),
    )


if __name__ == "__main__":
    main()
