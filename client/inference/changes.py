"""`monitor`'s alarms about a scanner's scores, pictures and errors: against its own past, and against the others."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np
from scipy.special import expit
from scipy.stats import binom

from cxrfed.client.inference.scanners import UNNAMED
from cxrfed.client.inference.shift import (
    FALSE_ALARMS_A_RUN,
    FEWEST,
    FEWEST_LABELLED,
    Series,
    Shift,
    chance_of,
    find_shifts,
    first_films,
    thinned,
)
from cxrfed.client.inference.targets import Target
from cxrfed.client.inference.trial import Trial, spelt_day
from cxrfed.client.patients.kept_scores import Alarm

SCORES, PICTURES, ERRORS = "scores shifted", "pictures shifted", "errors rose"
DIFFERS, FALLS_SHORT = "scanner differs", "falls short"
_RATES = ("sensitivity", "specificity")
_NEW_FOR = 300  # patients, for whom a new scanner's scores are compared with the others'
# In enough patients any gap is significant, and no two wards' patients are quite alike.
_GAP_TO_OTHERS, _GAP_TO_PROMISE = 0.1, 0.05
_REMEDY = "Find the cause, test the model, and calibrate again if need be."


def _middle_half(odds: np.ndarray) -> str:
    return "{:.2f} to {:.2f}".format(*expit(np.quantile(odds, [0.25, 0.75])))


def _of(scanner: str) -> str:
    return "" if scanner == UNNAMED else f" of {scanner}"


class Changes:
    def __init__(self, trial: Trial, accepted: Sequence[Alarm]) -> None:
        self._trial, self._films, self._accepted = trial, trial.films, accepted
        self._scanners = self._films.by_scanner()
        self._unseen = ~self._films.column("trained", bool)  # the others get surer scores than new patients will
        self._odds = {each.name: trial.scored.odds_of(each.classes) for each in trial.targets}
        self._limit = FALSE_ALARMS_A_RUN / 4 / max(len(trial.targets), 1)

    def _first(self, which: np.ndarray) -> np.ndarray:
        return first_films(self._films.patients, which)

    def _errors(self) -> Iterator[tuple[Target, str, np.ndarray, np.ndarray]]:
        """For each rate: the films whose labels count for it, and those that would then be called wrongly."""
        for target in self._trial.targets:
            flagged = target.flagged(self._trial.scored)
            for rate, among, wrong in zip(_RATES, target.sides(self._trial.scored.labels), (~flagged, flagged)):
                yield target, rate, among, wrong

    @cached_property
    def _shifts(self) -> dict[tuple[str, str, str], Shift | None]:
        """By cause, scanner and subject. A scanner starts afresh when one of its shifts is accepted."""
        measures = [(SCORES, name, odds, self._unseen) for name, odds in self._odds.items()]
        measures.append((PICTURES, "", self._films.column("looks"), np.ones_like(self._unseen)))
        measures += [(ERRORS, f"{rate} for {each.name}", wrong, among) for each, rate, among, wrong in self._errors()]
        series = {}
        for scanner, own in self._scanners.items():
            accepted = (each for each in self._accepted if each.scanner == scanner)
            start = max((each.batch for each in accepted if each.cause in (SCORES, PICTURES, ERRORS)), default=0)
            for cause, subject, values, among in measures:
                places = self._first(own & among)
                series[cause, scanner, subject] = Series(values, places[self._films.batches[places] > start])
        return find_shifts(series, self._films.calendar)

    @property
    def tested(self) -> set[str]:
        return {scanner for cause, scanner, _ in self._shifts if cause != ERRORS}

    def alarms(self) -> Iterator[Alarm]:
        for (cause, scanner, subject), shift in self._shifts.items():
            if shift:
                since, what = self._films.first_day(shift.places), _describe(cause, scanner, subject, shift)
                yield Alarm(cause, scanner, subject, since, f"Since {spelt_day(since)}, {what}. {_REMEDY}")
        # These describe a lasting state, so once accepted they are not raised again.
        known = {each.key for each in self._accepted}
        for scanner, own in self._scanners.items():
            lasting = (*self._against_others(scanner, own), *self._falls_short(scanner, own))
            yield from (each for each in lasting if each.key not in known)

    def _against_others(self, scanner: str, own: np.ndarray) -> Iterator[Alarm]:
        """The scanners that were there from the start may well serve other patients."""
        if self._films.batches[own].min() == self._films.batches.min():
            return
        mine, others = self._first(own & self._unseen)[:_NEW_FOR], thinned(self._first(~own & self._unseen))
        is_growing = len(mine) < _NEW_FOR or self._films.batches[mine[-1]] == self._trial.batch
        for target in self._trial.targets if is_growing and len(mine) >= 5 and len(others) >= FEWEST else ():
            odds, flagged = self._odds[target.name], target.flagged(self._trial.scored)
            if chance_of(odds[others], odds[mine]) < self._limit:
                since = self._films.first_day(mine)
                text = (
                    f"Since {spelt_day(since)}, {scanner} gives other scores than the other scanners: "
                    f"{flagged[mine].mean():.0%} of its {len(mine)} patients are flagged as {target.name}, against "
                    f"{flagged[others].mean():.0%}. The middle half of its probabilities is "
                    f"{_middle_half(odds[mine])}, against {_middle_half(odds[others])}. Label some of its films."
                )
                yield Alarm(DIFFERS, scanner, target.name, since, text)

    def _falls_short(self, scanner: str, own: np.ndarray) -> Iterator[Alarm]:
        """By the labels: of what the cut-off promised, or of the other scanners."""
        for target, rate, among, wrong in self._errors():
            if not len(places := self._first(own & among)):
                continue
            mine, others = wrong[places], wrong[self._first(~own & among)]
            marks = {
                each.id: f"the cut-off was set for {each.rate:g}"
                for each in self._trial.model.record.cutoffs
                if (each.finding, each.kind) == (target.name, rate)
                and binom.sf(mine.sum() - 1, len(mine), 1 - each.rate + _GAP_TO_PROMISE) < self._limit
            }
            is_lower = len(others) >= FEWEST_LABELLED and mine.mean() > others.mean() + _GAP_TO_OTHERS
            if is_lower and chance_of(others, mine) < self._limit:
                marks[self._trial.model.record.run] = f"it is {1 - others.mean():.2f} on the other scanners"
            if marks:
                since = self._films.first_day(places)
                text = (
                    f"Since {spelt_day(since)}, the {rate} for {target.name} on the labelled films{_of(scanner)} is "
                    f"{1 - mine.mean():.2f} ({len(mine):,} patients), but {', and '.join(marks.values())}. {_REMEDY}"
                )
                yield Alarm(FALLS_SHORT, scanner, f"{rate} for {target.name}, {next(iter(marks))}", since, text)


def _describe(cause: str, scanner: str, subject: str, shift: Shift) -> str:
    if cause == PICTURES:
        return f"the pictures{_of(scanner)} have shifted: the latest differ most in their {shift.look}"
    if cause == SCORES:
        return (
            f"the scores{_of(scanner)} have shifted: the middle half of the probabilities of {subject} was "
            f"{_middle_half(shift.earlier)}, and is now {_middle_half(shift.recent)}"
        )
    return (
        f"the {subject} on the labelled films{_of(scanner)} is {1 - shift.recent.mean():.2f} "
        f"({len(shift.recent):,} patients), and it was {1 - shift.earlier.mean():.2f}"
    )
