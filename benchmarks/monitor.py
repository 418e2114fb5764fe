"""How often `flwr-client monitor` raises a false alarm, and how soon it catches a switch between two sites' films.

    python -m benchmarks.monitor MODEL FIRST_SITE SECOND_SITE [--splits train,val] [--windows 50,100]

Each film is scored once. A switch is drawn from the films as they are. A year is drawn with replacement from one film
of each patient, as from a hospital whose patients are like them.
"""

import argparse
from pathlib import Path

import numpy as np

from cxrfed.client.hospital import Hospital
from cxrfed.client.inference.loading import open_model
from cxrfed.client.inference.monitor import watched
from cxrfed.client.inference.shift import LOOKS, Series, find_shifts, looks_of
from cxrfed.client.scoring.scores import BATCH, judge, scored_films
from cxrfed.client.site.site import open_site
from cxrfed.client.state import StateFolder
from cxrfed.common.intervals import proportion
from cxrfed.common.metrics.thresholds import one_each
from cxrfed.common.terminal import print_table


def measures(model_folder: Path, folder: Path, splits: list[str], state: StateFolder) -> np.ndarray:
    """[film, column]: its patient, the scores that `monitor` watches, and then the looks."""
    model = open_model(model_folder, "auto")
    site = open_site(Hospital(state, folder, simulated=True), model.record.task, model.record.preprocessing)
    chosen = [film for film in site.films() if film.split in splits]
    films, rows = site.film_set(chosen), []
    for start in range(0, len(films), BATCH):
        batch = films[start : start + BATCH]
        scored = scored_films(model, batch, judge(model, batch.pixels())[0])
        looks = looks_of(batch.pixels(), [film.entry.size for film in chosen[start : start + BATCH]])
        rows.append(
            np.column_stack([batch.patients, *(scored.odds_of(each.classes) for each in watched(model.calls)), looks])
        )
    return np.concatenate(rows)


def alarms(stream: np.ndarray, latest: int, windows: list[int]) -> list[int]:
    """What has shifted: 0 for the looks, and from 1 the scores."""
    columns = [stream[:, -len(LOOKS) :], *stream[:, 1 : -len(LOOKS)].T]
    series = {index: Series(values, stream[:, 0], latest) for index, values in enumerate(columns)}
    return [index for index, shift in find_shifts(series, windows).items() if shift]


def false_alarms(films: np.ndarray, weekly: int, years: int, windows: list[int]) -> str:
    random, alarmed = np.random.default_rng(0), 0
    for _ in range(years):
        stream = random.choice(films[one_each(films[:, 0], np.ones(len(films), bool))], 52 * weekly)
        stream[:, 0] = np.arange(len(stream))
        alarmed += any(alarms(stream[: week * weekly], weekly, windows) for week in range(1, 53))
    share = proportion(alarmed / years, years)
    return f"{alarmed} of {years} ({share.low:.1%} to {share.high:.1%})"


def caught(first: np.ndarray, second: np.ndarray, before: int, trials: int, windows: list[int]) -> list[str]:
    """With a run after every 25 films: the share of switches caught so far by any measure, and by a score."""
    random = np.random.default_rng(0)
    found = np.zeros((trials, 4, 2), bool)
    for trial in range(trials):
        stream = np.concatenate([random.permutation(first)[:before], random.permutation(second)[:100]])
        stream[-100:, 0] += len(first)  # other patients
        for step in range(4):
            shifted = alarms(stream[: len(stream) - 75 + 25 * step], 25, windows)
            found[trial, step:] |= [bool(shifted), any(shifted)]
    return [f"{by_any:.0%} / {by_score:.0%}" for by_any, by_score in found.mean(axis=0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("sites", type=Path, nargs=2)
    parser.add_argument("--splits", default="train,val")
    parser.add_argument("--windows", nargs="+", default=["50,100"])
    parser.add_argument("--years", type=int, default=200)
    parser.add_argument("--weekly", type=int, nargs="+", default=[25, 200], help="films a week")
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--state", type=Path)
    given = parser.parse_args()
    films = {
        each.name: measures(given.model, each, given.splits.split(","), StateFolder(given.state))
        for each in given.sites
    }
    print(", ".join(f"{name}: {len(each)} films" for name, each in films.items()))
    for windows in ([int(size) for size in text.split(",")] for text in given.windows):
        print(f"Windows of {windows}")
        print_table(
            ["caught by any measure / by a score", "films before", "25", "50", "75", "100"],
            (
                [
                    f"{one} to {other}",
                    min(size, len(films[one])),
                    *caught(films[one], films[other], size, given.trials, windows),
                ]
                for one, other in (list(films), list(films)[::-1])
                for size in (100, 300)
            ),
        )
        if given.years:
            print_table(
                ["years with a false alarm", *(f"{weekly} films a week" for weekly in given.weekly)],
                (
                    [name, *(false_alarms(each, weekly, given.years, windows) for weekly in given.weekly)]
                    for name, each in films.items()
                ),
            )


if __name__ == "__main__":
    main()
