"""What a site tells the coordinator of a model's results, without differential privacy."""

from dataclasses import replace

import numpy as np
import torch

from cxrfed.client.answers.shared_subgroups import subgroup_scores
from cxrfed.client.patients.groups import GroupedFilms
from cxrfed.client.refusal import Refuse
from cxrfed.client.scoring.scores import score, scored_films
from cxrfed.common.metrics.bins import BINS
from cxrfed.common.metrics.calibration import SiteContrast
from cxrfed.common.metrics.histograms import ScoreHistograms
from cxrfed.common.metrics.tally import ScoredFilms, Tally
from cxrfed.common.metrics.thresholds import cuts_for_sensitivity, thresholded_classes
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.protocol.messages import (
    BinScores,
    Calibrate,
    Code,
    Evaluate,
    Fit,
    Histograms,
    Placements,
    RankScores,
    Scores,
    Scoring,
)


class SharedResults:
    def __init__(self, splits: dict[str, GroupedFilms], min_patients: int) -> None:
        self._splits = splits
        self._min_patients = min_patients
        # Several requests in a row ask about the same model, which is run over the films once.
        self._weights = ""
        self._raw_scores: dict[tuple[str, bool], np.ndarray] = {}

    def holds(self, request: Scoring) -> bool:
        """Whether the request can be answered without running the network."""
        return request.weights.fingerprint() == self._weights and self._key(request) in self._raw_scores

    @staticmethod
    def _key(request: Scoring) -> tuple[str, bool]:
        return request.split, request.blank_lungs

    def _scored(self, request: Scoring, model: Classifier) -> ScoredFilms:
        films = self._splits[request.split].counted
        if (fingerprint := request.weights.fingerprint()) != self._weights:
            self._weights, self._raw_scores = fingerprint, {}
        if self._key(request) not in self._raw_scores:
            self._raw_scores[self._key(request)] = score(Predictor(model), films, blank=request.blank_lungs)
        predictor = Predictor(model, request.decision)
        scores = predictor.calibrated(torch.from_numpy(self._raw_scores[self._key(request)])).numpy()
        return scored_films(predictor, films, scores)

    def answer(self, request: Scoring, model: Classifier) -> Scores | Fit | Histograms | Placements:
        films, grouped = self._scored(request, model), self._splits[request.split]
        reply = reply_about(films, request, self._min_patients)
        if not isinstance(reply, Scores):
            return reply
        subgroups = subgroup_scores(grouped.counted, films, self._min_patients) if _is_final(request) else ()
        return replace(reply, withheld=grouped.withheld, subgroups=subgroups)


def _is_final(request: Scoring) -> bool:
    return request.split == "test" and not request.blank_lungs


def reply_about(films: ScoredFilms, request: Scoring, min_patients: int) -> Scores | Fit | Histograms | Placements:
    match request:
        case Evaluate():
            cuts = cuts_for_sensitivity(films, min_patients, request.sensitivity) if request.sensitivity else ()
            return Scores(shared_tally(films, request, min_patients), (), tuple(cuts))
        case Calibrate():
            return _fit(films, request)
        case BinScores(for_threshold=True):
            merged = ScoreHistograms.merged(films, min_patients, thresholded_classes(films.calls, "f1"))
            return Histograms(merged.balanced().counts)
        case BinScores():
            # Blanked films get no curves, and their pooled AUROC needs no more than each label's rough shape.
            merged = ScoreHistograms.merged(films, min_patients, films.calls.pooled, one_bin=request.blank_lungs)
            return Histograms(merged.counts)
        case RankScores() if request.pooled.shape == (len(films.task.classes), 2, BINS):
            return Placements(ScoreHistograms(request.pooled).placements(films, min_patients))
    raise Refuse(Code.BAD_REQUEST)


def shared_tally(films: ScoredFilms, request: Scoring, min_patients: int) -> Tally:
    tally, task = films.tally(), films.task
    if request.split == "test":
        return tally.final() if _is_final(request) else tally.only(task.class_contrast)
    # Only what choosing a round needs, since it is sent many times about the same films.
    tally = tally.only(range(len(task.pairs)), task.focus, loss=True)
    return tally.coarse(task) if min_patients > 1 else tally


def _fit(films: ScoredFilms, request: Calibrate) -> Fit:
    questions = range(len(films.task.questions))
    if len(request.slopes) not in (0, len(questions)):
        raise Refuse(Code.BAD_REQUEST)
    contrasts = [SiteContrast(films.task, index, films.labels, films.log_probabilities) for index in questions]
    if not request.slopes:
        return Fit(np.array([each.losses() for each in contrasts]))
    return Fit(np.concatenate([each.offsets(slope) for each, slope in zip(contrasts, request.slopes)]))
