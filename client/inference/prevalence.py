"""`predict --prevalence`: probabilities for a hospital's own class shares, by Bayes' rule."""

import dataclasses
import logging
import math
from collections.abc import Mapping

import numpy as np
from scipy.special import expit, logit

from cxrfed.common.errors import InputError
from cxrfed.common.metrics.calibration import base_rates
from cxrfed.common.models.predictor import SavedModel
from cxrfed.common.records.metadata import ModelRecord
from cxrfed.common.task.task import Task

log = logging.getLogger(__name__)

Prevalence = float | Mapping[str, float]  # one number is the share of the class that the task singles out

_EXAMPLE = "Write NAME=0.8,NAME=0.15, or one number such as 0.05 or 5%."
_ROUNDING = 0.02  # by which shares such as 0.33, 0.33 and 0.33 may miss 1


def parse_prevalence(text: str) -> Prevalence:
    return parse_shares(text, "--prevalence")


def parse_one_prevalence(text: str) -> float:
    share = parse_prevalence(text)
    if not isinstance(share, float) or not 1e-6 <= share <= 0.999:
        raise InputError(f"--prevalence: {text!r} is not one share from 0.000001 to 0.999. Write it like 0.05 or 5%.")
    return share


def parse_shares(text: str, option: str) -> float | dict[str, float]:
    def number(word: str) -> float:
        try:
            return float(word.strip().removesuffix("%")) / (100 if word.strip().endswith("%") else 1)
        except ValueError:
            raise InputError(f"{option}: {word.strip()!r} is not a number. {_EXAMPLE}") from None

    if "=" not in text:
        return number(text)
    pairs = [part.partition("=") for part in text.split(",") if part.strip()]
    if stray := [name for name, equals, _ in pairs if not equals]:
        raise InputError(f"{option}: {stray[0].strip()!r} is not CLASS=SHARE. {_EXAMPLE}")
    shares = {name.strip(): number(value) for name, _, value in pairs}
    if len(shares) < len(pairs):
        raise InputError(f"{option}: names a class twice. Give each once.")
    return shares


def _assumed_shares(record: ModelRecord) -> np.ndarray:
    """A model of format 1 does not store them, but was calibrated on films split off from its training films."""
    if record.base_rates:
        return np.array(record.base_rates)
    if not (record.calibration and record.provenance) or record.adaptation:
        raise InputError(
            "--prevalence: this model does not say which class shares its probabilities assume. "
            "Leave it out, or train with calibrate=true."
        )
    sites = record.provenance.training_films.values()
    films = [sum(site.get(label, 0) for site in sites) for label in record.task.labels]
    return base_rates(np.array(films), record.task)


def _completed(prevalence: Prevalence, assumed: np.ndarray, task: Task) -> np.ndarray:
    """Classes that are not named divide the rest as they did in training."""
    classes = task.classes
    if len(task.topics) > 1 and not isinstance(prevalence, Mapping):
        raise InputError(f"--prevalence: this model has several findings. Name each, as in {task.names[0]}=0.05.")
    given = prevalence if isinstance(prevalence, Mapping) else {classes[task.focus[0]]: prevalence}
    shares = np.zeros(len(classes))
    for name, share in given.items():
        index = task.find_label(name)
        if index is None or index >= len(classes):
            raise InputError(f"--prevalence: {name!r} is not a class of this model. Use {', '.join(task.names)}.")
        if shares[index]:
            raise InputError(f"--prevalence: names {classes[index]} twice. Give each class once.")
        if not 0 < share < 1:
            raise InputError(
                f"--prevalence: the share of {name} is {share:g}, and must lie between 0 and 1. {_EXAMPLE}"
            )
        shares[index] = share
    for topic in task.topic_classes:
        unnamed, total = topic & (shares == 0), shares[topic].sum()
        if unnamed.any() and total >= 1:
            raise InputError(f"--prevalence: the shares leave nothing for {classes[np.argmax(unnamed)]}. Lower them.")
        if not unnamed.any() and not math.isclose(total, 1, abs_tol=_ROUNDING):
            raise InputError(f"--prevalence: the shares add up to {total:g}. Make them add up to 1.")
        shares[unnamed] = (1 - total) * assumed[unnamed] / assumed[unnamed].sum()
        shares[topic] /= shares[topic].sum()
    return shares


def at_prevalence(model: SavedModel, prevalence: Prevalence) -> SavedModel:
    record, task = model.record, model.record.task
    assumed = _assumed_shares(record)
    shares = _completed(prevalence, assumed, task)
    log.info(f"Assuming {', '.join(f'{100 * shares[index]:.3g}% {task.classes[index]}' for index in task.named)}.")
    # Such a threshold moves with the odds, so that a rarer disease is not missed more often.
    moved = dict(zip(task.answers, logit(task.sides @ shares) - logit(task.sides @ assumed)))
    thresholds = {
        name: float(expit(min(logit(value) + moved[name], 15))) if record.serves_a_rate(name) else value
        for name, value in record.thresholds.items()
    }
    shift = tuple(np.log(shares / assumed).tolist())
    return SavedModel(model.network, decision=dataclasses.replace(record, thresholds=thresholds), prior_shift=shift)
