"""The kept model's operating point: which distinctions it makes, their calibration, and its threshold."""

import dataclasses
from functools import cached_property

import numpy as np

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.common.labels import focus_class, focus_index, label_members
from cxrfed.common.metrics import calibration
from cxrfed.common.metrics.intervals import Estimate
from cxrfed.common.metrics.noisy import NoisyMetrics
from cxrfed.common.metrics.thresholds import threshold_at, threshold_for_f1, wants_threshold
from cxrfed.common.models.distinctions import LEAF, distinctions, healthy_index
from cxrfed.common.models.lessons import lesson_names
from cxrfed.common.models.metadata import OperatingPoint, Scaling, Verdict
from cxrfed.common.protocol.messages import BinScores, Calibrate, Evaluate, Split, Weights
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.roster import Roster
from cxrfed.server.federation.teaching import holders_of_both_sides
from cxrfed.server.jobs.checkpoint import History
from cxrfed.server.jobs.pooling import summed_histograms
from cxrfed.server.jobs.validation import raw_decision
from cxrfed.server.report.groups import Group

# Films on the rarer side, as many as a hospital needs before it reports on a group at all.
_FEWEST_TO_JUDGE = 5


def check_threshold(settings: Settings, roster: Roster) -> None:
    focus = focus_class(settings.classes)
    if isinstance(settings.threshold, float) and not roster.films("val")[settings.classes.index(focus)]:
        raise InputError(
            f"threshold={settings.threshold}: no site has enough validation patients of {focus} to report on. "
            "Add some, or start anew with threshold=none."
        )


def teachers(federation: Federation, history: History) -> list[list[str]]:
    """[distinction]: the sites whose own films showed the kept model both its sides."""
    lines = history.rounds[: history.best_round]
    if not federation.plan.recipe.within_site or not any(line.get("taught") for line in lines):
        trained = {name for line in lines for name in line["sites"]}
        return [[name for name in holders if name in trained] for holders in holders_of_both_sides(federation)]
    return [
        sorted({name for line in lines for name in line.get("taught", {}).get(lesson, ())})
        for lesson in lesson_names(federation.plan.model)
    ]


class _Calibrator:
    def __init__(self, federation: Federation, kept: Weights, history: History) -> None:
        self._federation = federation
        self._plan = federation.plan
        self._kept = kept
        self._looks = sum(bool(line.get("val_films")) for line in history.rounds)
        self._distinctions = distinctions(self._plan.model)
        self.rates = calibration.base_rates(federation.roster.training_films(), self._plan.model.classes)

    def _results(self, split: Split) -> Group:
        request = Evaluate(self._plan, self._kept, split, decision=raw_decision(self._federation))
        replies = self._federation.query(request, self._federation.roster.trainers)
        return Group(self._plan.model, [reply for _, reply in sorted(replies.ok.items())])

    @cached_property
    def _validation(self) -> Group:
        return self._results("val")

    @cached_property
    def _training(self) -> Group:
        return self._results("train")

    def as_trained(self, index: int, verdict: Verdict, auroc: Estimate | None = None) -> Scaling:
        """The outputs of a recipe that does not train within sites hold base rates already."""
        distinction = self._distinctions[index]
        offsets = 0.0 if self._plan.recipe.within_site else -np.log(distinction.sides @ self.rates)
        return calibration.scaling(distinction, self.rates, verdict, auroc, offsets=offsets)

    def privately_checked(self, index: int) -> Scaling:
        """Noisy figures can say whether a distinction is made, but not how sure the model should be."""
        group = self._validation
        auroc = group.distinction_aurocs[index]
        verdict = calibration.verdict_on(auroc)
        if index == LEAF and isinstance(group.metrics, NoisyMetrics):
            # Its figure is mostly too noisy to be given, and a leaf of noise would name diseases at random.
            shown = any(group.metrics.beats_chance(each, among_sick=True) for each in range(len(group.classes)))
            verdict = Verdict.SUPPORTED if shown else Verdict.UNSUPPORTED
        return self.as_trained(index, verdict, auroc)

    def calibrated(self, index: int) -> Scaling:
        auroc = self._validation.distinction_aurocs[index]
        verdict = calibration.verdict_on(auroc, self._looks)
        rarer = sum(np.sort(sides)[-2] for sides in self._films_by_side(index, "val").values())
        if auroc and not verdict.shrunk:
            return self._fitted(index, "val", verdict, auroc)
        if auroc and (rarer >= _FEWEST_TO_JUDGE or auroc.value <= 0.5):
            return dataclasses.replace(self.as_trained(index, verdict, auroc), fitted=True)
        if not self._plan.recipe.within_site:
            return self.as_trained(index, Verdict.UNCHECKED)
        # With too few validation patients, training films can still set the scale, or show that nothing was learnt.
        trained = self._training.distinction_aurocs[index]
        if trained and trained.value < calibration.CONVINCING:
            return self.as_trained(index, Verdict.UNSUPPORTED, auroc)
        return dataclasses.replace(self._fitted(index, "train", Verdict.UNCHECKED, None), fitted=False)

    def _films_by_side(self, index: int, split: Split) -> dict[str, np.ndarray]:
        members = label_members(self._plan.model.classes)
        held = self._federation.roster.films_by_site(split)
        return {
            name: calibration.films_by_side(self._distinctions[index], members, each) for name, each in held.items()
        }

    def _fitted(self, index: int, split: Split, verdict: Verdict, auroc: Estimate | None) -> Scaling:
        federation, distinction = self._federation, self._distinctions[index]
        films = self._films_by_side(index, split)
        holders = [name for name, sides in films.items() if np.count_nonzero(sides) > 1]
        request = Calibrate(self._plan, self._kept, split, distinction=index)
        losses = federation.query(request, holders).ok if holders else {}
        if not losses:
            return self.as_trained(index, verdict, auroc)
        slope = calibration.best_slope(np.sum([reply.values for reply in losses.values()], axis=0))
        own = sorted(federation.query(dataclasses.replace(request, slope=slope), list(losses)).ok.items())
        if not own:
            return self.as_trained(index, verdict, auroc)
        offsets = calibration.common_offsets([reply.values for _, reply in own], [films[name] for name, _ in own])
        return dataclasses.replace(
            calibration.scaling(distinction, self.rates, verdict, auroc, slope, offsets), fitted=True
        )


def _scaled(settings: Settings, kept: Weights, federation: Federation, history: History) -> OperatingPoint:
    plan = federation.plan
    if not (settings.calibrate or plan.recipe.within_site):
        return OperatingPoint()
    calibrator, scalings = _Calibrator(federation, kept, history), []
    for index, taught_by in enumerate(teachers(federation, history)):
        if plan.recipe.within_site and not taught_by:
            scalings.append(calibrator.as_trained(index, Verdict.NOT_LEARNT))
        elif not settings.calibrate or (plan.privacy.on and not plan.recipe.validate):
            scalings.append(calibrator.as_trained(index, Verdict.UNCHECKED))
        elif plan.privacy.on:
            scalings.append(calibrator.privately_checked(index))
        else:
            scalings.append(calibrator.calibrated(index))
    has_base_rates = plan.recipe.within_site or all(each.fitted for each in scalings)
    return OperatingPoint(
        scalings=tuple(scalings), base_rates=tuple(calibrator.rates.tolist()) if has_base_rates else ()
    )


def _blind_to_healthy_films(federation: Federation) -> bool:
    """A threshold overrules the root, so one that is fitted among the sick alone may call every healthy film sick."""
    spec, roster = federation.plan.model, federation.roster
    healthy, focus = healthy_index(spec), focus_index(spec.classes)
    if len(spec.classes) == 2 or not roster.training_films()[healthy]:
        return False
    members = label_members(spec.classes)
    may_be_healthy = members[:, healthy] & ~members[:, focus]
    held = roster.films_by_site("val").values()
    return sum(films[may_be_healthy].sum() for films in held if films[focus]) < _FEWEST_TO_JUDGE


def _threshold(rule: str | float, kept: Weights, decision: OperatingPoint, federation: Federation) -> float | None:
    plan, roster = federation.plan, federation.roster
    if not isinstance(rule, str):
        # The lowest of the sites' own cuts reaches that sensitivity at every one of them.
        replies = federation.query(Evaluate(plan, kept, "val", decision=decision, sensitivity=rule), roster.trainers).ok
        cuts = [reply.cut for reply in replies.values() if reply.cut is not None]
        return threshold_at(min(cuts)) if cuts else None
    if _blind_to_healthy_films(federation):
        return None
    classes, focus = plan.model.classes, focus_index(plan.model.classes)
    request = BinScores(plan, kept, "val", decision=decision, for_threshold=True)
    total = summed_histograms(federation, request, roster.trainers, partly=True)
    prevalence = calibration.base_rates(roster.training_films(), classes)[focus]
    return threshold_for_f1(total, focus, prevalence) if total else None


def settle_decision(settings: Settings, kept: Weights, federation: Federation, history: History) -> OperatingPoint:
    decision = _scaled(settings, kept, federation, history)
    if federation.plan.privacy.on or not wants_threshold(settings.spec, settings.threshold, decision):
        return decision
    if (threshold := _threshold(settings.threshold, kept, decision, federation)) is None:
        return decision
    return dataclasses.replace(decision, thresholds={focus_class(settings.classes): threshold})
