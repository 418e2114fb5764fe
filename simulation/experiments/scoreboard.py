"""Several models, scored on the same films, answers and seeds, and the differences between them."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from cxrfed.client.config.policy import MIN_PATIENTS
from cxrfed.client.images.film_set import FilmSet
from cxrfed.common.errors import InputError
from cxrfed.common.figures import describe_difference, estimate_in, lead_figure, listed
from cxrfed.common.metrics.paired import Difference, balanced_influence, lead_influence, margin_of, patients_of
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import UNDECIDED, Calls
from cxrfed.common.task.task import UNKNOWN
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.report.results import ALL_SITES
from cxrfed.simulation.experiments.seeds import notes_on_answers
from cxrfed.simulation.experiments.summaries import mean_summary
from cxrfed.simulation.experiments.testing import score_run
from cxrfed.simulation.run import SimulationEnv

log = logging.getLogger(__name__)

_MATTERS = 0.05  # a difference that is not passed over, even where its interval holds 0


class Outcome(StrEnum):
    BETTER = "better"
    WORSE = "worse"
    MIXED = "mixed: one figure rose, and the other fell"
    MAYBE_BETTER = "cannot tell: it may be better"
    MAYBE_WORSE = "cannot tell: it may be worse"
    SIMILAR = "no clear difference"
    UNMEASURED = "cannot tell: no two classes to compare"


@dataclass(frozen=True)
class Paired:
    """One model against another at one place."""

    auroc: Difference | None
    balanced_accuracy: Difference | None

    @classmethod
    def mean(cls, places: Sequence[Self]) -> Self:
        """Each site counts the same."""
        columns = ([found for each in places if (found := each.figures[column])] for column in (0, 1))
        return cls(*(Difference.mean(each) if each else None for each in columns))

    @property
    def figures(self) -> tuple[Difference | None, Difference | None]:
        return self.auroc, self.balanced_accuracy

    @property
    def outcome(self) -> Outcome:
        """By both figures, so that it never stands beside one that says otherwise."""
        gaps = [each.over_seeds()[0] for each in self.figures if each]
        rose, fell = any(gap.low > 0 for gap in gaps), any(gap.high < 0 for gap in gaps)
        up, down = (any(round(sign * gap.value, 2) >= _MATTERS for gap in gaps) for sign in (1, -1))
        if (rose or up) and (fell or down):
            return Outcome.MIXED
        if rose or fell:
            return Outcome.BETTER if rose else Outcome.WORSE
        if up or down:
            return Outcome.MAYBE_BETTER if up else Outcome.MAYBE_WORSE
        return Outcome.SIMILAR if gaps else Outcome.UNMEASURED

    @property
    def cells(self) -> list[tuple[str, ...]]:
        """[figure]: the two values, their difference and its interval."""
        return [
            (*(f"{value:.2f}" for value in each.means), *describe_difference(*each.means, each.over_seeds()[0]))
            if each
            else ("–", "–", "–", "")
            for each in self.figures
        ]

    @property
    def in_short(self) -> str:
        named = zip(("AUROC", "balanced accuracy"), self.figures, self.cells)
        return ", ".join(f"{title} {cells[2]}" for title, each, cells in named if each)


class Scoreboard:
    def __init__(self, env: SimulationEnv, models: Mapping[str, Mapping[int, RunFolder]]) -> None:
        """`models` has each one's finished runs, by seed. The first model's results describe the films."""
        log.info("Scoring every model at every site.")
        results = {name: {seed: run.results() for seed, run in runs.items()} for name, runs in models.items()}
        self.seeds = list(next(iter(results.values())))
        self.first_runs = {name: by_seed[self.seeds[0]] for name, by_seed in results.items()}
        self.first = next(iter(self.first_runs.values()))
        self.task, self.left_out = self.first.task, Counter[str]()
        self._env, self._keys = env, dict[str, np.ndarray]()
        # By model, [seed], by site.
        self._scored = {name: [self._score(run) for run in runs.values()] for name, runs in models.items()}
        every = [films.calls for seeds in self._scored.values() for sites in seeds for films in sites.values()]
        self.calls = Calls(self.task, frozenset.intersection(*(calls.indistinct for calls in every)))
        self.notes = [note for name, by_seed in results.items() for note in notes_on_answers(name, by_seed)]
        self.sites = list(self._keys)
        self.external = [site.name for site in env.sites if site.evaluate_only and site.name in self.sites]
        self.inside = [name for name in self.sites if name not in self.external]

    def _test_films(self, run: RunFolder) -> dict[str, FilmSet]:
        """In one order whatever the model, and without the labels that too few patients have."""
        found, chosen = {}, run.settings.sites
        for site in self._env.sites:
            films = site.read_films(self._env.settings, run.settings.spec).splits["test"]
            if not len(films) or (chosen and site.name not in chosen):
                continue
            assert films.keys is not None
            keys, films = np.sort(films.keys), films[np.argsort(films.keys)]
            if not np.array_equal(self._keys.setdefault(site.name, keys), keys):
                raise InputError(f"{run.path}: has other test films at {site.name} than the model it is compared with.")
            held = np.unique(films.labels[films.labels != UNKNOWN])
            few = [label for label in held if films[(films.labels == label).any(axis=1)].patient_count < MIN_PATIENTS]
            is_few = np.isin(films.labels, few)
            self.left_out[site.name] = int(is_few.any(axis=1).sum())
            found[site.name] = replace(films, labels=np.where(is_few, UNKNOWN, films.labels))
        return found

    def _score(self, run: RunFolder) -> dict[str, ScoredFilms]:
        return {name: each.scored for name, each in score_run(self._env, run, self._test_films(run)).items()}

    def _at(self, place: str) -> list[str]:
        return self.inside if place == ALL_SITES else [place]

    @cached_property
    def _summaries(self) -> dict[str, dict[str, list[dict[str, Any]]]]:
        """By model and place, [seed]."""
        found: dict[str, dict[str, list]] = {}
        for model, seeds in self._scored.items():
            found[model] = {place: [] for place in (ALL_SITES, *self.sites)}
            for scored in seeds:
                tallies, calls = {name: films.tally() for name, films in scored.items()}, scored[self.sites[0]].calls
                for place, summaries in found[model].items():
                    metrics = Metrics.of_sites([tallies[name] for name in self._at(place)], calls)
                    summaries.append(metrics.on_answers(self.calls).summary())
        return found

    @cached_property
    def matrix(self) -> dict[str, dict[str, dict[str, Any]]]:
        """By model and place: the mean over the seeds."""
        return {model: {at: mean_summary(each) for at, each in row.items()} for model, row in self._summaries.items()}

    @property
    def method(self) -> list[str]:
        """What the figures rest on, and what they leave out."""
        names = dict.fromkeys(self.calls.names[index] for index in self.calls.possible if index in self.task.named)
        lines = []
        if answers := [f'"{name}"' for name in names if name != UNDECIDED]:
            lines.append(
                f"Every model is scored on the same answers: {listed(answers)}. One that leaves several of them open "
                "gets the credit of a guess among them."
            )
        if few := [f"{count:,} at {site}" for site, count in self.left_out.items() if count]:
            lines.append(
                f"A label with under {MIN_PATIENTS} test patients at a site is left out there. Films with such a "
                f"label: {listed(few)}."
            )
        return lines

    def _difference(self, first: Sequence[str], second: Sequence[str], place: str, key: str) -> Difference | None:
        values, influences, sites = [], [], self._at(place)
        for side in (first, second):
            summaries = [self._summaries[model][place] for model in side]
            if not all(estimate_in(each, key) for seeds in summaries for each in seeds):
                return None
            values.append(np.mean([[each[key] for each in seeds] for seeds in summaries], axis=0))
            runs = [[scored[name] for name in sites] for model in side for scored in self._scored[model]]
            each = [
                balanced_influence(r, self.calls) if key == "balanced_accuracy" else lead_influence(r) for r in runs
            ]
            influences.append(np.mean(each, axis=0))
        return Difference(values[0], values[1], margin_of(influences[0] - influences[1], patients_of(runs[0])))

    def paired(self, first: str, second: Sequence[str], place: str) -> Paired:
        """The `first` model against the mean of the `second`."""
        keys = lead_figure(self.task)[0], "balanced_accuracy"
        return Paired(*(self._difference([first], second, place, key) for key in keys))
