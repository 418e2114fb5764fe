"""What a hospital computes for the coordinator without differential privacy. Small groups stay home."""

import logging
from pathlib import Path

import numpy as np

from cxrfed.client.config.site_file import Policy
from cxrfed.client.images.film_set import FilmSet, SiteFilms
from cxrfed.client.inference.scoring import BATCH
from cxrfed.client.inference.shared_results import SharedResults
from cxrfed.client.privacy.policy import Refuse
from cxrfed.client.training.groups import MIN_PATIENTS, shares
from cxrfed.client.training.loop import adopt_statistics, make_optimizer, round_seed, train_stage
from cxrfed.client.training.loss import make_loss
from cxrfed.client.training.optimizer_state import OptimizerState
from cxrfed.client.training.selection import training_set
from cxrfed.common.labels import SPLITS, label_names
from cxrfed.common.metrics.tally import rounded
from cxrfed.common.models.lessons import lesson_labels, lesson_weights
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.vector import Layout, to_vector
from cxrfed.common.protocol.messages import (
    Code,
    Describe,
    Description,
    PixelSums,
    Plan,
    Reply,
    Scoring,
    Train,
    Update,
)
from cxrfed.common.protocol.sums import drawn, with_stand_ins

log = logging.getLogger(__name__)

# In films of full brightness. One film's brightness varies by about 0.1, so it hides in the rounding of two sums.
_BRIGHTNESS_STEP = 0.5


class PlainHandler:
    def __init__(self, site: str, plan: Plan, films: SiteFilms, policy: Policy, folder: Path) -> None:
        self._site, self._plan, self._policy, self._folder = site, plan, policy, folder
        self._min_patients = policy.min_patients or MIN_PATIENTS
        self._left_out = films.left_out
        self._shares = shares(films, plan.recipe, self._min_patients)
        self._results = SharedResults(self._shares, self._min_patients)
        self._training = self._shares["train"].films
        self.trains = self._training.patient_count >= self._min_patients

    def _counts(self, films: FilmSet) -> np.ndarray:
        return np.bincount(films.labels, minlength=len(label_names(self._plan.model.classes)))

    def _lesson_weights(self, resample_ratios: tuple[float, ...] = ()) -> np.ndarray:
        """[lesson]: this site's weight in the average; 0 where too few patients take part."""
        spec, films, share = self._plan.model, self._training, self._shares["train"]
        counts = drawn(with_stand_ins(self._counts(share.counted), share.withheld), resample_ratios)
        enough = [films[labels[films.labels]].patient_count >= self._min_patients for labels in lesson_labels(spec)]
        return lesson_weights(spec, self._plan.recipe.within_site, counts) * enough

    def describe(self, request: Describe) -> Description:
        splits = [self._shares[split].counted for split in SPLITS]
        teaching = self._lesson_weights()
        if self.trains and not teaching.any():
            log.info(
                f"{self._site}'s training films are of one class, so the model is only tested here. "
                "Adding controls, films of another class from the same scanners, would let this site teach."
            )
        return Description(
            tuple(tuple(self._counts(each).tolist()) for each in splits),
            tuple(each.patient_count for each in splits),
            self._left_out,
            self.trains,
            tuple(teaching.tolist()),
            self._policy.allow_unhidden_parts,
            tuple(self._shares[split].withheld for split in SPLITS),
        )

    def localised(self, model: Classifier) -> Classifier:
        """With this site's own BatchNorm statistics, if the recipe asks for that."""
        for stage in model.stages if self._plan.recipe.site_statistics and self.trains else []:
            adopt_statistics(stage, self._training, self._plan.recipe.batch_size)
        return model

    def survey(self) -> PixelSums:
        films, total = self._shares["train"].counted, np.zeros(2)
        if not len(films):
            return PixelSums(np.zeros(3))
        for batch in films.batches(BATCH):
            pixels = batch.pixels() / 255
            total += [pixels.mean(axis=(1, 2)).sum(), np.square(pixels).mean(axis=(1, 2)).sum()]
        mean, square = total / len(films)
        step = _BRIGHTNESS_STEP / len(films)
        mean, deviation = np.rint(np.array([mean, max(square - mean**2, 0) ** 0.5]) / step) * step
        return PixelSums(len(films) * np.array([1, mean, mean**2 + deviation**2]))

    def evaluate(self, request: Scoring, model: Classifier) -> Reply:
        return self._results.answer(request, model if self._results.holds(request) else self.localised(model))

    def _check(self, request: Train, layout: Layout) -> None:
        spec, labels = request.plan.model, len(label_names(request.plan.model.classes))
        factorised = request.plan.recipe.within_site and spec.hierarchy == "flat" and len(spec.classes) > 2
        if (
            not {len(request.label_weights), len(request.resample_ratios)} <= {0, labels}
            or max(request.untaught, default=0) >= layout.lessons
            or spec.factorised != factorised
        ):
            raise Refuse(Code.BAD_REQUEST)

    def train(self, request: Train, model: Classifier, layout: Layout) -> Update:
        self._check(request, layout)
        plan, recipe = request.plan, request.plan.recipe
        films = training_set(self._training, request.resample_ratios, round_seed(plan.seed, self._site, 0, 0))
        if len(films) * recipe.epochs > len(self._training) * (self._policy.max_epochs or np.inf):
            raise Refuse(Code.POLICY_EPOCHS, "recipe.training_set repeats films more often than policy.max_epochs")
        weights, loss = self._lesson_weights(request.resample_ratios), 0.0
        weights[list(request.untaught)] = 0
        for index, stage in enumerate(model.stages):
            # A factorised model learns both lessons in its one stage.
            taught = (weights > 0) & (plan.model.factorised | (np.arange(layout.lessons) == index))
            if not taught.any():
                continue
            chosen = films[np.array(lesson_labels(plan.model))[taught].any(axis=0)[films.labels]]
            optimizer = make_optimizer(stage, recipe, request.learning_rate)
            saved = OptimizerState(self._folder, index, request.round) if recipe.keep_optimizer else None
            if saved:
                saved.restore(optimizer)
            seed = round_seed(plan.seed, self._site, request.round, index + len(model.stages) * request.retry)
            criterion = make_loss(request, index, self._counts(chosen), taught.tolist())
            stage_loss = train_stage(stage, optimizer, chosen, criterion, request, seed)
            loss += stage_loss * len(chosen) / len(films)
            if saved:
                saved.save(optimizer)
        vector = to_vector(model)
        if not (np.isfinite(vector).all() and np.isfinite(loss)):
            raise FloatingPointError("training diverged")
        packed = layout.pack(vector, halve=request.weights.fp16 is not None, since=layout.unpack(request.weights))
        return Update(packed, tuple(weights.tolist()), rounded(loss))
