"""Tune, train several candidates, keep the best on validation, move the threshold, and test once."""

import dataclasses
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cxrfed.common.config.settings import Tuning
from cxrfed.common.errors import InputError
from cxrfed.common.storage import read_record, write_record
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.simulation.experiments.sweep import Sweeper, SweepRun
from cxrfed.simulation.experiments.tuning.search import (
    SearchOutcome,
    Space,
    Trial,
    propose,
    read_trials,
    require_optuna,
    search_space,
)

log = logging.getLogger(__name__)


@dataclass
class _Study:
    trials: list[Trial] = field(default_factory=list)


@dataclass(frozen=True)
class Tuned:
    space: Space
    trials: list[Trial]
    reading: SearchOutcome
    candidates: list[float]
    run: RunFolder


class Pipeline:
    def __init__(self, settings: Tuning, fixed: set[str], out: Path, sweep: Sweeper, name: str = "") -> None:
        """`fixed` names the recipe settings that are not to be searched."""
        if settings.privacy.on:
            raise InputError("privacy=dp: every trial would spend ε of its own. Tune without it, on public films.")
        require_optuna()
        self._settings, self._out, self._sweep, self._name = settings, out, sweep, name
        self._space = search_space(settings.recipe, fixed)
        self._trainers = [site for site in sweep.env.sites if not site.evaluate_only]

    def _folder(self, name: str, recipe: dict[str, Any], **changes: Any) -> RunFolder:
        changed = dataclasses.replace(self._settings.recipe, validate=True, keep_by="auprc", **recipe)
        return RunFolder(self._out / name, dataclasses.replace(self._settings, recipe=changed, **changes))

    def _folds(self, number: int, values: dict[str, float]) -> list[SweepRun]:
        settings = self._settings
        return [
            SweepRun(
                f"{self._name}trial {number + 1}, fold {fold + 1}",
                self._folder(
                    f"trials/{number + 1:03}-{fold + 1}",
                    values | {"folds": settings.folds, "fold": fold},
                    rounds=settings.trial_rounds or settings.rounds,
                ),
                self._trainers,
                tested=False,
                is_trial=True,
            )
            for fold in range(settings.folds)
        ]

    def _candidates(self, values: dict[str, float]) -> list[SweepRun]:
        count, first = self._settings.candidates, self._settings.seed * self._settings.candidates % 2**62
        return [
            SweepRun(
                f"{self._name}candidate {number + 1}",
                self._folder(f"candidate-{number + 1}", values, seed=first + number),
                self._sweep.env.sites,
                tested=False,
            )
            for number in range(count)
        ]

    def _no_score(self) -> InputError:
        task = self._settings.task
        return InputError(
            f"{self._settings.data}: no site has a validation fold with films both with and without "
            f"{task.classes[task.focus[0]]}. Add patients, or lower folds."
        )

    def _search(self) -> list[Trial]:
        settings, file = self._settings, self._out / "trials.json"
        self._out.mkdir(parents=True, exist_ok=True)
        trials = read_record(file, _Study, "Choose another `out`.").trials if file.exists() else []
        while len(trials) < settings.trials or not trials[-1].by_fold:
            if not trials or trials[-1].by_fold:
                count = min(-(-self._sweep.at_once // settings.folds), settings.trials - len(trials))
                trials += propose(self._space, trials, count, settings.seed, settings.trials)
                write_record(file, _Study(trials))
            jobs = {n: self._folds(n, trial.values) for n, trial in enumerate(trials) if not trial.by_fold}
            self._sweep.run([job for folds in jobs.values() for job in folds])
            for number, folds in jobs.items():
                trials[number].by_fold = [job.score for job in folds]
                if all(score is None for score in trials[number].by_fold):
                    raise self._no_score()
                log.info(f"{self._name}trial {number + 1} of {settings.trials}: AU-PRC {trials[number].score:.3f}")
            write_record(file, _Study(trials))
        return trials

    def run(self) -> Tuned:
        trials = self._search()
        reading = read_trials(self._space, trials)
        candidates = self._candidates(reading.chosen)
        self._sweep.run(candidates)
        scores = [score for job in candidates if (score := job.score) is not None]
        if len(scores) < len(candidates):
            raise self._no_score()
        best = dataclasses.replace(candidates[scores.index(max(scores))], tested=True)
        if not best.done:
            self._sweep.env.train(best.folder, best.sites)
        for job in candidates:
            job.folder.drop_checkpoint()
        return Tuned(self._space, trials, reading, scores, best.folder)
