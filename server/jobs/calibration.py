"""The kept model's operating point: which answers it tells apart, their calibration, and its thresholds."""

import dataclasses
from collections.abc import Collection
from functools import cached_property
from typing import Any

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.metrics import calibration
from cxrfed.common.metrics.noisy import NoisyMetrics
from cxrfed.common.metrics.summary import Figures
from cxrfed.common.protocol.messages import Calibrate, Evaluate, Request, Split, Weights
from cxrfed.common.records.metadata import Judgement, OperatingPoint, Verdict
from cxrfed.common.task.calls import Calls
from cxrfed.server.federation.contributors import holders, of_pairs
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import explain
from cxrfed.server.jobs.checkpoint import RunHistory
from cxrfed.server.jobs.groups import Group
from cxrfed.server.jobs.model_selection import prefers_later_rounds
from cxrfed.server.jobs.thresholds import find_thresholds
from cxrfed.server.jobs.validation import raw_decision

# Films on the rarer side, as many as a hospital needs before it reports on a group at all.
_FEWEST_TO_JUDGE = 5


def pair_contributors(federation: Federation, history: RunHistory) -> tuple[list[list[str]], list[list[str]]]:
    """[pair]: the sites that hold both its answers, and those whose own films showed both to the kept model."""
    task, lines = federation.plan.model.task, history.rounds[: history.kept_round]
    trained = {answer: [name for line in lines for name in line["contributors"][answer]] for answer in task.answers}
    held_by = holders(federation, with_those_who_left=True)
    return held_by, of_pairs(task, held_by, trained)


class Calibrator:
    def __init__(self, settings: Settings, kept: Weights, federation: Federation, history: RunHistory) -> None:
        self._settings, self._kept, self._federation, self._history = settings, kept, federation, history
        self._plan, self._task = federation.plan, settings.task
        self._rates = calibration.base_rates(federation.roster.training_films(), self._task)
        self._learns_by_part = self._plan.recipe.within_site or len(self._task.topics) > 1
        self._absent: dict[str, str] = {}
        self.notes: list[str] = []  # on what had to be left undone

    def _ask(self, request: Request, sites: Collection[str]) -> dict[str, Any]:
        replies = self._federation.query(request, sites)
        self._absent |= {name: explain(why) for name, why in replies.failures.items()}
        return dict(sorted(replies.ok.items()))

    def _results(self, split: Split) -> Figures:
        request = Evaluate(self._plan, self._kept, split, decision=raw_decision(self._federation))
        return Group(Calls(self._task), list(self._ask(request, self._federation.roster.trainers).values())).metrics

    @cached_property
    def _validation(self) -> Figures:
        return self._results("val")

    @cached_property
    def _training(self) -> Figures:
        return self._results("train")

    @cached_property
    def _verdicts(self) -> list[Verdict]:
        """[pair], by the validation films alone."""
        history, metrics = self._history, self._validation
        evidence = metrics.evidence if isinstance(metrics, NoisyMetrics) else metrics.within_sites
        # The last round of a cosine schedule is not picked for its score.
        is_last = prefers_later_rounds(self._settings.recipe) and history.kept_round == len(history.rounds)
        looks = 1 if is_last else sum(bool(each["val_films"]) for each in history.rounds)
        return calibration.verdicts_on([None if why else evidence(i) for i, why in enumerate(self._unlearnt)], looks)

    def _privately_judged(self, pair: int) -> Judgement:
        """Noisy figures can say whether two answers are told apart, but not how sure the model should be."""
        auroc, verdict = self._validation.within_sites(pair), self._verdicts[pair]
        if auroc or verdict is Verdict.SUPPORTED:
            return Judgement(verdict, auroc)
        # Its figure is mostly too noisy to be given, and a row of noise would name diseases at random.
        is_one_of_several = len(self._task.pairs) > 1 and (pair or self._task.findings)
        return Judgement(Verdict.UNSUPPORTED if is_one_of_several else Verdict.UNCHECKED)

    def _judged(self, pair: int) -> tuple[Judgement, Split | None]:
        """Also the films that its question's scale can be fitted to."""
        auroc, verdict = self._validation.within_sites(pair), self._verdicts[pair]
        if auroc and not verdict.unsupported:
            return Judgement(verdict, auroc), "val"
        earlier = self._history.inherited[pair] if self._history.inherited else None
        if auroc and earlier and calibration.still_stands(earlier, auroc):
            # A scale that was fitted to these few films would flatten the model until it gave every film one answer.
            return Judgement(Verdict.UNCONFIRMED, auroc), "train"
        held = self._federation.roster.films_by_site("val").values()
        rarer = sum((self._task.contrast_labels[pair] @ films).min() for films in held)
        if auroc and (rarer >= _FEWEST_TO_JUDGE or auroc.value <= 0.5):
            return Judgement(verdict, auroc), "val"
        if not self._plan.recipe.within_site:
            return Judgement(Verdict.UNCHECKED), None
        # With too few validation patients, training films can still set the scale, or show that nothing was learnt.
        trained = self._training.within_sites(pair)
        was_shown = earlier and earlier.verdict in (Verdict.SUPPORTED, Verdict.UNCONFIRMED)
        # A network learns a rare finding's few training films by heart, whatever they show.
        is_one_of_several = len(self._task.topics) > 1 and self._plan.recipe.validate
        is_doubtful = is_one_of_several or (trained and trained.value < calibration.CONVINCING)
        if (is_doubtful and not was_shown) or (not trained and earlier and earlier.verdict is Verdict.UNSUPPORTED):
            return Judgement(Verdict.UNSUPPORTED, auroc), "train"
        return Judgement(Verdict.UNCHECKED), "train"

    @cached_property
    def _unlearnt(self) -> list[Verdict | None]:
        """[pair]: why the model was not trained on it, if it was not."""
        plan, inherited, found = self._plan, self._history.inherited, list[Verdict | None]()
        for pair, (held_by, trained_by) in enumerate(zip(*pair_contributors(self._federation, self._history))):
            was_learnt = inherited and inherited[pair].verdict not in (Verdict.NOT_LEARNT, Verdict.WITHHELD)
            # A private run writes its own last layer over that of the model that it starts from.
            if self._learns_by_part and not trained_by and not (was_learnt and not plan.privacy.on):
                found.append(Verdict.WITHHELD if held_by and plan.min_contributors > 1 else Verdict.NOT_LEARNT)
            else:
                found.append(None)
        return found

    def _judgement(self, pair: int) -> tuple[Judgement, Split | None]:
        plan = self._plan
        if why := self._unlearnt[pair]:
            return Judgement(why), None
        if not self._settings.calibrate or (plan.privacy.on and not plan.recipe.validate):
            return Judgement(Verdict.UNCHECKED), None
        return (self._privately_judged(pair), None) if plan.privacy.on else self._judged(pair)

    def _fit(self, split: Split) -> dict[int, tuple[float, np.ndarray]]:
        """The slope and offsets of each question that some site can fit."""
        task, request = self._task, Calibrate(self._plan, self._kept, split)
        sides = {name: films @ task.certain for name, films in self._federation.roster.films_by_site(split).items()}
        fits = {name: np.bincount(task.question_of, films > 0) > 1 for name, films in sides.items()}
        able = [name for name in fits if fits[name].any()]
        if not (losses := self._ask(request, able) if able else {}):
            return {}
        slopes = tuple(map(calibration.best_slope, np.sum([reply.values for reply in losses.values()], axis=0)))
        own = self._ask(dataclasses.replace(request, slopes=slopes), list(losses))
        return {
            index: (
                slope,
                calibration.common_offsets(*zip(*((own[name].values[span], sides[name][span]) for name in own))),
            )
            for index, (slope, span) in enumerate(zip(slopes, task.spans))
            if any(fits[name][index] for name in own)
        }

    def _scaled(self) -> OperatingPoint:
        task, within_site = self._task, self._plan.recipe.within_site
        if not (self._settings.calibrate or self._learns_by_part):
            return OperatingPoint()
        judgements, splits = zip(*map(self._judgement, range(len(task.pairs))))
        fits = {split: self._fit(split) for split in ("val", "train") if split in splits}
        scalings = []
        for index in range(len(task.questions)):
            own = {split for pair, split in zip(task.pairs, splits) if pair.question == index}
            split = next((split for split in fits if split in own and index in fits[split]), None)
            # The outputs of a recipe that does not train within sites hold base rates already.
            slope, offsets = fits[split][index] if split else (1.0, 0.0 if within_site else None)
            scalings.append(
                calibration.scaling(task, index, self._rates, judgements, slope, offsets, fitted=split == "val")
            )
        has_base_rates = within_site or all(each.fitted for each in scalings)
        return OperatingPoint(
            scalings=tuple(scalings), base_rates=tuple(self._rates.tolist()) if has_base_rates else ()
        )

    def settle(self) -> OperatingPoint:
        decision = self._scaled()
        thresholds, notes = find_thresholds(
            self._settings, self._kept, decision, self._rates, self._federation, self._ask
        )
        self.notes += notes
        self.notes += [
            f"The model was checked and calibrated without {name}: {why}." for name, why in sorted(self._absent.items())
        ]
        return dataclasses.replace(decision, thresholds=thresholds)
