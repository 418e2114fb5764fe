"""Calibrating the kept model and setting its threshold, from the sites' validation histograms."""

from collections.abc import Collection

from common.config import Settings
from common.errors import InputError
from common.labels import focus_class
from common.metrics import Metrics
from common.models.facts import Decision
from common.operating_point import choose_thresholds, fit_calibration, wants_threshold
from common.protocol import Evaluate, Plan, Weights
from common.terminal import say
from server.roster import Roster


def check_threshold(settings: Settings, roster: Roster) -> None:
    focus = focus_class(settings.classes)
    if isinstance(settings.threshold, float) and not roster.films("val")[settings.classes.index(focus)]:
        raise InputError(
            f"threshold={settings.threshold}: no site has validation films of {focus}. "
            "Add some, or start anew with threshold=none."
        )


def settle_decision(settings: Settings, plan: Plan, kept: Weights, roster: Roster) -> Decision:
    wanted = wants_threshold(settings.classes, settings.threshold)
    if plan.privacy.on or not (settings.calibrate or wanted):
        return Decision()

    def validate(decision: Decision, sites: Collection[str]) -> tuple[Metrics, Collection[str]]:
        total, answered = roster.federation.tally(Evaluate(plan, kept, "val", decision=decision), sites)
        return Metrics(total, settings.classes), answered

    metrics, sites = validate(Decision(), roster.trainers)
    calibration = fit_calibration(metrics) if settings.calibrate else ()
    if calibration and wanted:
        # The threshold applies to the calibrated scores, whose histograms only the sites can make.
        metrics, _ = validate(Decision(calibration=calibration), sites)
    thresholds = choose_thresholds(metrics, settings.threshold)
    if wanted and not thresholds:
        say(f"No threshold is set: the validation results lack films with or without {focus_class(settings.classes)}.")
    return Decision(thresholds, calibration)
