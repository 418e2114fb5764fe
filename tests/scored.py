"""Scores as a model might give them, with no network behind them."""

import numpy as np
from scipy.special import log_expit, log_softmax

from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.metrics.tally import ScoredFilms
from cxrfed.common.task.calls import Calls
from cxrfed.common.task.catalogue import default_task, task_of_findings
from cxrfed.common.task.task import UNKNOWN

CALLS = Calls(default_task())
FINDINGS = task_of_findings(["effusion", "cardiomegaly", "nodule"])


def scored(labels, scores, patients=None, calls=CALLS):
    """`labels` is [film], or [film, topic]. Each topic's likeliest class is called."""
    patients = np.arange(len(labels)) if patients is None else patients
    chosen = np.where(calls.task.topic_classes, scores[:, None], -np.inf).argmax(axis=2)
    return ScoredFilms(calls, labels.reshape(chosen.shape), patients, scores, calls.standing_for[chosen])


def guessed(labels, random, skill=1.0, sureness=1.0, shift=0.0):
    """`shift` is what the site's scanner adds to each class's logit."""
    logits = random.normal(size=(len(labels), 3)) + skill * np.eye(3)[labels] + shift
    return scored(labels, log_softmax(sureness * logits, axis=1))


def finding_labels(marks):
    """From [film, finding], with 1 for present, 0 for absent and -1 for unknown."""
    marks = np.array(marks)
    return np.where(marks < 0, UNKNOWN, 2 * np.arange(marks.shape[1]) + marks)


def guessed_findings(marks, random):
    odds = random.normal(size=marks.shape) + 1.5 * (marks == 1) - 1
    scores = log_expit(odds[..., None] * [-1, 1]).reshape(len(marks), -1)
    return scored(finding_labels(marks), scores, calls=Calls(FINDINGS))


def pooled(sites, min_patients=5):
    """The two sums that a coordinator gets."""
    counts = sum(ScoreHistograms.merged(site, min_patients, site.calls.pooled).counts for site in sites)
    histograms = ScoreHistograms(counts)
    return histograms, sum(histograms.placements(site, min_patients) for site in sites)


def together(sites):
    return Metrics.of_sites([site.tally() for site in sites], sites[0].calls, *pooled(sites))
