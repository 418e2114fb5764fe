"""What a hospital computes for the coordinator without differential privacy. Small groups stay home."""

import copy
import logging
from functools import cached_property
from pathlib import Path

import numpy as np
import torch

from cxrfed.client.answers.shared_results import SharedResults
from cxrfed.client.answers.shared_subgroups import population_of
from cxrfed.client.config.policy import Policy
from cxrfed.client.images.film_set import SiteFilms
from cxrfed.client.oversight.exposure import Exposure
from cxrfed.client.patients.groups import grouped_splits, patients_by_label
from cxrfed.client.refusal import Refuse
from cxrfed.client.scoring.scores import BATCH
from cxrfed.client.training.loop import adopt_statistics, make_optimizer, round_seed, train_stage
from cxrfed.client.training.loss import make_loss
from cxrfed.client.training.methods import methods_of
from cxrfed.client.training.round_state import OptimizerState, RoundState
from cxrfed.client.training.selection import training_set
from cxrfed.common.fields import SPLITS
from cxrfed.common.metrics.tally import rounded
from cxrfed.common.models.network import Classifier, Stage
from cxrfed.common.protocol.messages import (
    Calibrate,
    Code,
    Describe,
    Description,
    Evaluate,
    PixelSums,
    PixelSumsRequest,
    Plan,
    Reply,
    Scoring,
    Summed,
    Train,
    Update,
)
from cxrfed.common.protocol.sums import drawn, weighing_films
from cxrfed.common.protocol.vector import Layout, to_vector
from cxrfed.common.records.parts import Parts, stage_answers, targets
from cxrfed.common.task.task import having

log = logging.getLogger(__name__)

# In films of full brightness. One film's brightness varies by about 0.1, so it hides in the rounding of two sums.
_BRIGHTNESS_STEP = 0.5


def _on(stage: Stage, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {name: tensor.to(stage.mean.device) for name, tensor in state.items()}


class PlainHandler:
    def __init__(self, site: str, plan: Plan, films: SiteFilms, policy: Policy, folder: Path) -> None:
        self._site, self._plan, self._policy, self._folder = site, plan, policy, folder
        self._min_patients = policy.floor
        self._films = films
        self._splits = grouped_splits(films, plan.recipe, self._min_patients)
        self._results = SharedResults(self._splits, self._min_patients)
        self._training = self._splits["train"].films
        self._parts = Parts(plan.model, plan.recipe.within_site)
        self._min_contributors = Exposure.of(plan, policy).contributors
        self.trains = self._training.patient_count >= self._min_patients

    def _weights(self, resample_ratios: tuple[float, ...] = ()) -> np.ndarray:
        """[part]: this site's weight in each average; 0 where too few patients take part."""
        spec, films, grouped = self._plan.model, self._training, self._splits["train"]
        counts = weighing_films(self._plan.recipe, spec.task.count(grouped.counted.labels), grouped.withheld)
        taking_part = (films[having(films.labels, labels)] for labels in self._parts.labels)
        enough = np.array([each.patient_count >= self._min_patients for each in taking_part])
        return self._parts.weights(drawn(counts, resample_ratios)) * enough

    @cached_property
    def _description(self) -> Description:
        task = self._plan.model.task
        splits, weights = [self._splits[split].counted for split in SPLITS], self._weights()
        if self.trains and not weights.any():
            log.info(
                f"{self._site} does not have {self._min_patients} training patients on each side of any question, so "
                "the model is only tested here. To contribute, add controls: films of another class from the same "
                "scanners."
            )
        return Description(
            tuple(tuple(task.count(each.labels).tolist()) for each in splits),
            tuple(task.total(patients_by_label(each, task)) for each in splits),
            self._rounded_up(self._films.left_out),
            self.trains,
            tuple(weights.tolist()),
            self._min_contributors,
            tuple(self._splits[split].withheld for split in SPLITS),
            knows_patients=self._films.knows_patients,
            not_frontal=self._rounded_up(self._films.not_frontal),
            population=population_of(self._splits["train"].total, self._films.dataset, self._min_patients),
        )

    def _rounded_up(self, count: int) -> int:
        return -(-count // self._min_patients) * self._min_patients

    def describe(self, request: Describe) -> Description:
        return self._description

    def answer(self, request: Summed | Evaluate | Calibrate, model: Classifier, layout: Layout) -> Reply:
        match request:
            case Scoring():
                return self._results.answer(request, model if self._results.holds(request) else self.localised(model))
            case Train() | PixelSumsRequest() if not self.trains:
                raise Refuse(Code.NOT_TRAINING)
            case Train():
                return self.train(request, model, layout)
            case PixelSumsRequest():
                return self.survey()
        raise Refuse(Code.BAD_REQUEST, "the request does not go with the run's privacy setting")

    def localised(self, model: Classifier) -> Classifier:
        """With this site's own BatchNorm statistics, and as the recipe's method personalises it."""
        recipe = self._plan.recipe
        if recipe.method:
            model = copy.deepcopy(model)  # it may change frozen weights too, which no request would put back
        for index, stage in enumerate(model.stages if self.trains else []):
            if recipe.site_statistics:
                adopt_statistics(stage, self._training, recipe.batch_size)
            if recipe.method and (state := RoundState(self._folder, "method", index, self._plan.rounds + 1).read()):
                stage.frozen_digest = ""
                with torch.no_grad():
                    methods_of(recipe, stage, _on(stage, state))[-1].personalise()
        return model

    def survey(self) -> PixelSums:
        films, total = self._splits["train"].total, np.zeros(2)
        if not len(films):
            return PixelSums(np.zeros(3))
        for batch in films.batches(BATCH):
            pixels = batch.pixels() / 255
            total += [pixels.mean(axis=(1, 2)).sum(), np.square(pixels).mean(axis=(1, 2)).sum()]
        mean, square = total / len(films)
        step = _BRIGHTNESS_STEP / len(films)
        mean, deviation = np.rint(np.array([mean, max(square - mean**2, 0) ** 0.5]) / step) * step
        return PixelSums(len(films) * np.array([1, mean, mean**2 + deviation**2]))

    def _check(self, request: Train) -> None:
        spec = request.plan.model
        if (
            not {len(request.label_weights), len(request.resample_ratios)} <= {0, len(spec.task.labels)}
            or (request.resample_ratios and len(spec.task.topics) > 1)
            or len(request.contributors) not in (0, self._parts.count)
            or not spec.suits(request.plan.recipe)
        ):
            raise Refuse(Code.BAD_REQUEST)

    def train(self, request: Train, model: Classifier, layout: Layout) -> Update:
        self._check(request)
        plan, recipe = request.plan, request.plan.recipe
        films = training_set(self._training, request.resample_ratios, round_seed(plan.seed, self._site, 0, 0))
        if len(films) * recipe.epochs > len(self._training) * (self._policy.max_epochs or np.inf):
            raise Refuse(Code.POLICY_EPOCHS, "recipe.training_set repeats films more often than policy.max_epochs")
        weights = self._parts.sent(self._weights(request.resample_ratios), request.contributors, self._min_contributors)
        loss = 0.0
        for index, (stage, answers) in enumerate(zip(model.stages, stage_answers(plan.model))):
            trained = answers & (weights[: len(answers)] > 0)
            if not trained.any():
                continue
            chosen = films[having(films.labels, targets(plan.model) @ trained)]
            optimizer = make_optimizer(stage, recipe, request.learning_rate)
            saved = OptimizerState(self._folder, index, request.round) if recipe.keep_optimizer else None
            if saved:
                saved.restore(optimizer)
            seed = round_seed(plan.seed, self._site, request.round, index + len(model.stages) * request.retry)
            criterion = make_loss(request, index, plan.model.task.count(chosen.labels), trained)
            kept = RoundState(self._folder, "method", index, request.round)
            methods = methods_of(recipe, stage, _on(stage, kept.read()))
            stage_loss = train_stage(stage, optimizer, chosen, criterion, request, seed, methods)
            loss += stage_loss * len(chosen) / len(films)
            if saved:
                saved.save(optimizer)
            if recipe.method:
                kept.write(methods[-1].state)
        vector = to_vector(model)
        if not (np.isfinite(vector).all() and np.isfinite(loss)):
            raise FloatingPointError("training diverged")
        packed = layout.pack(vector, halve=request.weights.fp16 is not None, since=layout.unpack(request.weights))
        return Update(packed, tuple(weights.tolist()), rounded(loss))
