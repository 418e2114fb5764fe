"""Everything a hospital sends under differential privacy. Each reply is paid for in the ledger before it leaves."""

from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from cxrfed.client.answers.dp_budget import RunBudget
from cxrfed.client.answers.dp_scores import noisy_counts, noisy_tally
from cxrfed.client.answers.dp_small_groups import representative_films, require_patient_ids, set_aside, usable_films
from cxrfed.client.answers.noise import add_noise, uniform
from cxrfed.client.config.policy import Policy
from cxrfed.client.device import in_batches_that_fit, to_input
from cxrfed.client.images.film_set import SiteFilms
from cxrfed.client.oversight.exposure import Exposure
from cxrfed.client.oversight.ledger import Ledger
from cxrfed.client.refusal import Refuse
from cxrfed.client.scoring.scores import score, scored_films
from cxrfed.client.training.dp_sgd import clipped_sum, per_sample_gradients
from cxrfed.client.training.features import cached_features
from cxrfed.client.training.loss import Loss, WithinSiteLoss
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.models.probe import LENGTH_SHARE, LOG_LENGTH_RANGE, Probe, parameters_of
from cxrfed.common.privacy.accounting import schedule
from cxrfed.common.protocol.messages import (
    Calibrate,
    Code,
    Describe,
    Description,
    DPGradientRequest,
    Evaluate,
    FeatureMeanRequest,
    NoisyScores,
    NoisySum,
    PatientCounts,
    Plan,
    Reply,
    Summed,
)
from cxrfed.common.protocol.noisy_sums import noisy_parts, site_scales, strongest
from cxrfed.common.protocol.vector import Layout
from cxrfed.common.records.parts import Parts, class_answers
from cxrfed.common.task.task import UNKNOWN

# On validation films, 0.25 to 0.5 did about equally well, and 0.75 (hardly any clipping) lost 0.01 of AUROC.
_CLIPPING_BOUND = 0.35
_BACKBONE_BATCH = 8
# In deviations of the counts' noise. A label that a site lacks then shows about once in 700 runs.
_SHOWS = 3.0
# Test patients are counted only to foresee whether the run can report a figure, so doubt goes in its favour.
_SHOWS_IN_TEST = 1.0


class DPHandler:
    def __init__(self, site: str, plan: Plan, films: SiteFilms, policy: Policy, ledger: Ledger, folder: Path) -> None:
        require_patient_ids(films)
        self._plan = plan
        self._films = films
        self._policy = policy
        self._training = films.splits["train"]
        self._task = plan.model.task
        self._parts = Parts(plan.model, plan.recipe.within_site)
        self._aside = set_aside(self._task, policy.floor)
        self._schedule = schedule(plan.privacy, plan.rounds)
        self._budget = RunBudget(site, plan, films.division, ledger, folder)
        self._features: tuple[str, Tensor] | None = None
        # A site under the floor may be asked like any other: its sums are then noise alone.
        self.trains = not films.test_only

    def _counted(self, patients: np.ndarray) -> np.ndarray:
        """By label: those of the patients that are not set aside."""
        return np.maximum(patients - self._aside, 0)

    def _shows_enough(self, patients: np.ndarray) -> bool:
        """Whether the noisy counts show a group that reaches the floor."""
        return self._policy.floor == 1 or bool(patients.any())

    def _counts(self, request: Describe, split: str, shows: float) -> np.ndarray:
        mechanism, films = self._schedule.counts, self._films.splits[split]

        def compute() -> PatientCounts:
            labels = films.labels[representative_films(films.labels, films.patients, self._aside)]
            counts = noisy_counts(self._task, labels, mechanism.noise_multiplier, shows, self._policy.floor)
            return PatientCounts(tuple(counts.tolist()), (), self._policy.floor)

        patients = np.array(self._budget.pay(request, split, mechanism, compute).patients)
        return patients * (patients >= self._policy.floor)  # which may have risen since the reply was stored

    def describe(self, request: Describe) -> Description:
        counts = self._counts(request, "train", _SHOWS) * self.trains
        test = self._counts(request, "test", _SHOWS_IN_TEST)
        return Description(
            films=tuple(tuple(each.tolist()) for each in (counts, counts * 0, test)),
            patients=(self._task.total(counts), 0, self._task.total(test)),
            left_out=0,
            # Within sites the weights say whom to ask, and the others can still help to mask a sum.
            trains=self.trains and (self._plan.recipe.within_site or self._shows_enough(counts)),
            weights=tuple(self._parts.weights(self._counted(counts)).tolist()),
            min_contributors=Exposure.of(self._plan, self._policy).contributors,
            set_aside=self._aside,
            population=self._films.dataset,
        )

    def answer(self, request: Summed | Evaluate | Calibrate, model: Classifier, layout: Layout) -> Reply:
        match request:
            case Evaluate():
                return self.evaluate(request, model)
            case FeatureMeanRequest() | DPGradientRequest() if not self.trains:
                raise Refuse(Code.NOT_TRAINING)
            case FeatureMeanRequest():
                return self.orient(request, model)
            case DPGradientRequest():
                return self.step(request, model)
        raise Refuse(Code.BAD_REQUEST, "the request does not go with the run's privacy setting")

    def localised(self, model: Classifier) -> Classifier:
        return model

    @cached_property
    def _description(self) -> Description:
        return self.describe(Describe(self._plan))

    def _usable(self) -> np.ndarray:
        """Positions of training films, drawn anew for each release."""
        return usable_films(self._training.labels, self._training.patients, self._aside)

    def _frozen_features(self, request: FeatureMeanRequest | DPGradientRequest, model: Classifier) -> Tensor:
        key = request.weights.fingerprint()
        if self._features is None or self._features[0] != key:
            self._features = key, cached_features(model.stages[0], self._training)
        return self._features[1]

    def orient(self, request: FeatureMeanRequest, model: Classifier) -> NoisySum:
        mechanism = self._schedule.direction
        described = np.array(self._description.films[0])
        if not self._shows_enough(described):
            # Noise alone must not pass for one of a secure sum's contributors.
            return NoisySum(np.zeros(model.stages[0].width + 1, np.float32))

        def compute() -> NoisySum:
            usable = self._usable()
            features = self._frozen_features(request, model)[usable]
            length = (features.norm(dim=1, keepdim=True).log() / LOG_LENGTH_RANGE).clamp(-1, 1)
            direction = nn.functional.normalize(features) * (1 - LENGTH_SHARE**2) ** 0.5
            rows = torch.cat([direction, length * LENGTH_SHARE], dim=1)
            exact = clipped_sum(self._training.patients[usable], lambda at: rows[at], rows.shape[1], 1024)
            noisy = add_noise(exact, mechanism.noise_multiplier)
            # The coordinator divides the summed lengths by all the patients described.
            noisy[-1] *= max(1, self._task.total(described)) / max(1, self._task.total(self._counted(described)))
            return NoisySum(noisy)

        return self._budget.pay(request, "train", mechanism, compute)

    def _weights(self, request: DPGradientRequest) -> np.ndarray:
        own = self._description
        return self._parts.sent(np.array(own.weights), request.contributors, own.min_contributors)

    def gradient_sum(self, request: DPGradientRequest, model: Classifier, sample_rate: float) -> np.ndarray:
        """Before noise, in units of the clipping bound."""
        stage, films, device = model.stages[0], self._training, model.device
        probe = Probe(request.probe, request.direction).to(device)
        tuning = request.step >= self._schedule.head_steps
        layers = [probe.linear, *(stage.private_layers(self._plan.privacy.train) if tuning else [])]
        frozen = None if tuning else self._frozen_features(request, model)
        usable, task, known = self._usable(), self._task, films.labels
        if self._plan.recipe.within_site or len(task.topics) > 1:
            counted = self._counted(np.array(self._description.films[0]))
            known = np.where(np.append(counted, 0)[known] > 0, known, UNKNOWN)
            usable = usable[(known[usable] != UNKNOWN).any(axis=1)]
        if self._plan.recipe.within_site:
            trained = self._weights(request)[: len(task.answers)] > 0
            loss: Loss = WithinSiteLoss(task, class_answers(task), counted, trained).to(device)
        else:
            loss = Loss(task.members, task.topic_classes, request.label_weights).to(device)
        people = np.unique(films.patients[usable])
        sampled = usable[np.isin(films.patients[usable], people[uniform(len(people)) < sample_rate])]

        def total(size: int) -> np.ndarray:
            with per_sample_gradients(nn.ModuleList([probe, stage]), layers) as gradients:

                def of_films(positions: np.ndarray) -> Tensor:
                    at = sampled[positions]
                    features = stage.features(to_input(films[at].pixels(), device)) if frozen is None else frozen[at]
                    labels = torch.tensor(known[at]).to(device)
                    return gradients(loss.weighted(loss(probe(features), labels), labels)) / _CLIPPING_BOUND

                width = sum(parameter.numel() for parameter in parameters_of(layers))
                return clipped_sum(films.patients[sampled], of_films, width, size)

        # Every attempt takes the same sample: drawing again until one fits would break the accounting.
        return in_batches_that_fit(total, _BACKBONE_BATCH if tuning else 256)

    def _check(self, request: DPGradientRequest, model: Classifier) -> None:
        spec, width = self._plan.model, model.stages[0].width
        if (
            request.step >= len(self._schedule.steps)
            or (request.probe.shape, request.direction.shape) != ((len(spec.task.classes), width), (width,))
            or len(request.label_weights) not in (0, len(spec.task.labels))
            or len(request.contributors) not in (0, self._parts.count)
            or not spec.suits(self._plan.recipe)
        ):
            raise Refuse(Code.BAD_REQUEST)

    def step(self, request: DPGradientRequest, model: Classifier) -> NoisySum:
        self._check(request, model)
        mechanism = self._schedule.steps[request.step]
        scales: np.ndarray = np.ones(1, np.float32)
        if self._plan.recipe.within_site:
            scales = site_scales(strongest(self._weights(request), self._parts.answers))
            scales = scales[noisy_parts(request, model)].astype(np.float32)
            if not scales.any():
                # Asked only to help mask the others' parts. That reads no film, and costs nothing.
                return NoisySum(scales)

        def compute() -> NoisySum:
            exact = self.gradient_sum(request, model, mechanism.sample_rate)
            return NoisySum(add_noise(exact, mechanism.noise_multiplier) * scales)

        return self._budget.pay(request, "train", mechanism, compute)

    def evaluate(self, request: Evaluate, model: Classifier) -> NoisyScores:
        if request.split == "train":
            raise Refuse(Code.BAD_REQUEST, "under differential privacy the training films are not scored")
        if request.split == "val":
            mechanism = self._schedule.validation
        else:
            mechanism = self._schedule.blanked_scores if request.blank_lungs else self._schedule.scores

        def compute() -> NoisyScores:
            films, predictor = self._films.splits[request.split], Predictor(model, request.decision)
            # Whether some film makes the model overflow is private too.
            scores = score(predictor, films, blank=request.blank_lungs, must_be_finite=False)
            scored, floor = scored_films(predictor, films, scores), self._policy.floor
            tally = noisy_tally(scored, mechanism.noise_multiplier, floor, pairs_only=request.split == "val")
            return NoisyScores(tally)

        return NoisyScores(self._budget.pay(request, request.split, mechanism, compute).tally, self._budget.spent())
