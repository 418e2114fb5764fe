"""What a hospital does with each request."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from cxrfed.client.answers.admission import check_plan, check_request
from cxrfed.client.answers.dp_handler import DPHandler
from cxrfed.client.answers.dp_small_groups import require_patient_ids
from cxrfed.client.answers.handler import Handler
from cxrfed.client.answers.plain_handler import PlainHandler
from cxrfed.client.answers.secagg import SecureSum
from cxrfed.client.answers.site_context import SiteContext
from cxrfed.client.answers.working_model import working_model
from cxrfed.client.config.policy import Policy
from cxrfed.client.device import release_freed_memory
from cxrfed.client.images.film_set import SiteFilms
from cxrfed.client.oversight.exposure import Exposure, who_can_subtract
from cxrfed.client.patients.groups import count_patients
from cxrfed.client.refusal import Refuse
from cxrfed.client.scoring.scores import score, scored_films
from cxrfed.client.state import clear_working_files
from cxrfed.common.metrics.summary import Metrics
from cxrfed.common.models.folder import save_model
from cxrfed.common.models.frozen import digest_of
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.protocol.held_weights import Recent, expand, weights_of, with_weights
from cxrfed.common.protocol.messages import (
    BinScores,
    Calibrate,
    Code,
    CountPatients,
    Describe,
    Done,
    DPGradientRequest,
    Evaluate,
    FeatureMeanRequest,
    Finish,
    FrozenWeights,
    Keys,
    KeyShare,
    Mask,
    PatientCounts,
    PixelSumsRequest,
    Plan,
    RankScores,
    Reply,
    Request,
    Scoring,
    StartSum,
    Summed,
    Train,
    Unmask,
    Weights,
)
from cxrfed.common.protocol.sums import sum_format, summand
from cxrfed.common.protocol.vector import Layout, load_vector
from cxrfed.common.records.metadata import OperatingPoint
from cxrfed.common.storage import private_folder, write_record

log = logging.getLogger(__name__)

_UNFIT = "the weights do not fit the model that this machine builds"


def _is_same_training(one: Summed, other: Summed) -> bool:
    if not (isinstance(one, Train) and isinstance(other, Train)):
        return False
    return replace(one, weights=other.weights) == other and one.weights.fingerprint() == other.weights.fingerprint()


@dataclass
class _Run:
    plan: Plan
    policy: Policy
    films: SiteFilms
    folder: Path
    handler: Handler
    secure_sum: SecureSum | None = None
    contributors: tuple[int, ...] = ()  # by part, as last logged


class Responder:
    def __init__(self, name: str, context: SiteContext, device: torch.device, *, holds_weights: bool = True) -> None:
        """With `holds_weights`, the last few weights stay in memory, so that they need not be sent again."""
        self.name, self._context, self._device = name, context, device
        self._recent: Recent[Weights] | None = Recent() if holds_weights else None
        self._run: _Run | None = None

    def read_again(self) -> None:
        """Read the folder again at the next request."""
        self._run = None

    def _join(self, plan: Plan, policy: Policy) -> _Run:
        context, study = self._context, plan.study
        films = context.films(plan, self.name)
        folder = private_folder(context.run_folder(plan.run))
        exposure = Exposure.of(plan, policy, simulated=context.is_simulated)
        if exposure.refusal and not films.test_only:
            raise Refuse(exposure.refusal, str(exposure))
        if not context.is_simulated:
            require_patient_ids(films)
        ledger = context.ledger(plan.run, policy)
        handler: Handler
        if plan.privacy.on:
            handler = DPHandler(self.name, plan, films, policy, ledger, folder)
        else:
            ledger.record_unbounded(plan.run, self.name)
            handler = PlainHandler(self.name, plan, films, policy, folder)
        if study.job == "train":
            context.note_training(plan.run)
        if not context.is_simulated and not films.test_only:
            log.info(str(exposure))
        return _Run(plan, policy, films, folder, handler)

    def _admit(self, plan: Plan) -> Policy:
        """The policy is read for every request, so that a change holds from the next one."""
        policy = self._context.policy()
        check_plan(plan, policy)
        self._context.admit(plan, policy)
        return policy

    def _count(self, plan: Plan) -> PatientCounts:
        floor = self._admit(plan).floor
        self._run = None
        films = self._context.films(plan, self.name)
        require_patient_ids(films)
        return count_patients(films, plan.model.task, floor, self._context.datasets())

    def _current_run(self, plan: Plan) -> _Run:
        policy = self._admit(plan)
        if self._run is None or (self._run.plan, self._run.policy) != (plan, policy) or self._context.films_changed():
            self._run = None
            self._run = self._join(plan, policy)
        return self._run

    def answer(self, request: Request) -> Reply:
        check_request(request)
        if isinstance(request, CountPatients):
            return self._count(request.plan)
        run = self._current_run(request.plan)
        request = self._expanded(request)
        match request:
            case Describe():
                return run.handler.describe(request)
            case FrozenWeights():
                return self._keep_frozen(request)
            case Evaluate() | Calibrate():
                return self._work(run, request)
            case Finish():
                return self._finish(run, request)
            case StartSum() if request.work.plan == run.plan:
                return self._start_sum(run, request)
            case KeyShare() | Mask() | Unmask():
                return self._continue_sum(run, request)
            case (
                Train() | PixelSumsRequest() | BinScores() | RankScores() | FeatureMeanRequest() | DPGradientRequest()
            ) if not run.plan.secure:
                return self._work(run, request)
        raise Refuse(Code.BAD_REQUEST, "the request breaks the run's own plan")

    def _network(self, plan: Plan) -> tuple[Classifier, Layout]:
        return working_model(plan.model, plan.recipe.dropout, plan.trainable, self._device)

    def _keep_frozen(self, request: FrozenWeights) -> Done:
        stage = self._network(request.plan)[0].stages[0]
        for vector in request.vectors:
            if (vector.shape, vector.dtype) != ((stage.frozen_size,), np.float32):
                raise Refuse(Code.BAD_REQUEST, _UNFIT)
            if digest_of(vector) not in request.plan.frozen:
                raise Refuse(Code.BAD_REQUEST, "the frozen weights are not those that the plan names")
            self._context.frozen_weights().put(vector)
        return Done()

    def _load_frozen(self, plan: Plan, model: Classifier) -> None:
        if len(plan.frozen) != sum(bool(stage.frozen) for stage in model.stages):
            raise Refuse(Code.BAD_REQUEST, _UNFIT)
        for stage, digest in zip(model.stages, plan.frozen):
            if stage.frozen_digest != digest:
                if (vector := self._context.frozen_weights().get(digest)) is None:
                    if not self._context.is_simulated:
                        log.info("Asking the coordinator for the model's frozen weights, which it sends only once.")
                    raise Refuse(Code.NEEDS_FROZEN)
                stage.load_frozen(vector, digest)

    def _expanded(self, request: Request) -> Request:
        weights = weights_of(request)
        if weights is None or (self._recent is None and not weights.held):
            return request
        if whole := expand(weights, self._recent or Recent(), self._network(request.plan)[1]):
            return with_weights(request, whole)
        raise Refuse(Code.UNKNOWN_WEIGHTS)

    def _load(self, plan: Plan, weights: Weights, decision: OperatingPoint) -> Classifier:
        model, layout = self._network(plan)
        if not layout.fits(weights):
            raise Refuse(Code.BAD_REQUEST, _UNFIT)
        if not decision.fits(plan.model.task):
            raise Refuse(Code.BAD_REQUEST, "the thresholds do not fit the classes")
        self._load_frozen(plan, model)
        load_vector(model, layout.unpack(weights))
        return model

    def _work(self, run: _Run, request: Summed | Evaluate | Calibrate) -> Reply:
        model, layout = self._network(run.plan)
        if weights := weights_of(request):
            self._load(run.plan, weights, request.decision if isinstance(request, Scoring) else OperatingPoint())
        if (
            isinstance(request, Train | DPGradientRequest)
            and run.plan.secure
            and request.contributors != run.contributors
        ):
            run.contributors, described = request.contributors, run.handler.describe(Describe(run.plan))
            for line in who_can_subtract(run.plan, described, request.contributors):
                log.info(line)
        return run.handler.answer(request, model, layout)

    def _start_sum(self, run: _Run, request: StartSum) -> Keys:
        work, (model, layout) = request.work, self._network(run.plan)
        earlier, run.secure_sum = run.secure_sum, None
        # A sum that starts again, as when another site dropped out, needs no second training.
        if earlier and _is_same_training(earlier.work, work):
            part = earlier.summand
        else:
            part = summand(work, self._work(run, work), layout)
        form = sum_format(work, model, layout)
        run.secure_sum = SecureSum(request, part, form, run.folder, Exposure.of(run.plan, run.policy).contributors)
        return run.secure_sum.keys()

    def _continue_sum(self, run: _Run, request: KeyShare | Mask | Unmask) -> Reply:
        secure_sum, run.secure_sum = run.secure_sum, None
        if secure_sum is None or secure_sum.attempt != request.attempt:
            raise Refuse(Code.LOST_KEYS)
        if isinstance(request, Unmask):
            return secure_sum.unmask(request)
        reply = secure_sum.share(request) if isinstance(request, KeyShare) else secure_sum.mask(request)
        run.secure_sum = secure_sum
        return reply

    def _finish(self, run: _Run, request: Finish) -> Done:
        model, test = self._load(run.plan, request.weights, request.facts.decision), run.films.splits["test"]
        model = run.handler.localised(model)
        save_model(model, run.folder / "model", request.facts)
        # Under differential privacy, the answer must not show whether some film makes the model overflow.
        predictor = Predictor(model, request.facts.decision)
        scores = score(predictor, test, must_be_finite=False)
        write_record(
            run.folder / "metrics.json",
            {"test": Metrics(scored_films(predictor, test, scores).tally(), predictor.calls).summary()},
        )
        clear_working_files(run.folder)
        if self._recent:
            self._recent.items.clear()
        release_freed_memory()
        log.info(f"The run has ended. Its model, and the results on this site's {len(test)} test films: {run.folder}")
        return Done()
