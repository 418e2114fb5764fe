"""The training job: rounds of a strategy, each validated and checkpointed, and then the final test."""

import dataclasses
import logging
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

import cxrfed
from cxrfed.common.config.training import Recipe
from cxrfed.common.errors import Failure
from cxrfed.common.models.lineage import Ancestor
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.held_weights import ema
from cxrfed.common.protocol.messages import Code, Describe, Plan, Weights
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Cause, Failed, Reason, explain
from cxrfed.server.federation.teaching import announce_teaching, teaching
from cxrfed.server.jobs.calibration import check_threshold
from cxrfed.server.jobs.checkpoint import Checkpoint, Event, History
from cxrfed.server.jobs.conclusion import conclude
from cxrfed.server.jobs.continuation import initial_model, study_of
from cxrfed.server.jobs.extension import abandon_extension, begin_extension, keep_state
from cxrfed.server.jobs.hand_over import hand_over
from cxrfed.server.jobs.model_selection import learning_rate, stops_early
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.validation import UNMEASURED, validate_round
from cxrfed.server.strategies.base import Round, State, Strategy
from cxrfed.server.strategies.table import make_strategy

log = logging.getLogger(__name__)

_MAX_GIVEN_UP = 5  # in a row; one or two come of crashes, and more of a site that spoils every sum
_REMIND_SECONDS = 60.0
_POLL_SECONDS = 5.0


def _protection(plan: Plan) -> str:
    privacy = f"ε = {plan.privacy.epsilon:g} at δ = {plan.privacy.delta:g}" if plan.privacy.on else "off"
    return f"Secure aggregation: {'on' if plan.secure else 'off'}. Differential privacy: {privacy}."


def _arrays(state: State) -> dict[str, np.ndarray]:
    return {name: array for name, array in vars(state).items() if array is not None}


@dataclass(frozen=True)
class TrainJob:
    model: Classifier
    strategy: Strategy
    secure: bool = False
    synthetic: bool = False
    tested: bool = True  # if not, it stops after the rounds, and can be resumed to be tested
    hands_over: bool = True
    cancelled: bool = False  # it runs no more rounds, and ends with the best so far
    earlier: tuple[Ancestor, ...] | None = None  # the runs behind `model`, if the run is yet to start from it

    @classmethod
    def of(cls, folder: RunFolder, *, secure: bool, **options: Any) -> "TrainJob":
        """`secure` counts only for a run that is new. One that resumes has no need of the pretrained weights."""
        settings = folder.settings
        secure = folder.record().secure if folder.begun else secure
        strategy = make_strategy(settings, secure=secure)
        if folder.resumable or folder.finished:
            return cls(Classifier(settings.spec), strategy, secure, **options)
        model, earlier = initial_model(settings) if settings.init else (starting_model(settings), ())
        return cls(model, strategy, secure, earlier=earlier, **options)

    def plan(self, folder: RunFolder) -> Plan:
        settings, record = folder.settings, folder.record(secure=self.secure)
        if self.earlier is not None and self.earlier != record.earlier:
            record.earlier = self.earlier
            folder.save_record(record)
        return Plan(
            record.id,
            settings.spec,
            settings.recipe.local,
            settings.seed,
            settings.rounds,
            settings.privacy,
            record.secure,
            study_of(settings, "train", record.earlier),
        )

    def run(self, federation: Federation, folder: RunFolder) -> None:
        if not self.cancelled:
            log.info(_protection(federation.plan))
        if folder.extends and self.cancelled:
            log.info("Cancelled before the extension began, so the run is as it was.")
        elif folder.extends:
            begin_extension(folder)
        if not folder.finished:
            checkpoint = folder.load_checkpoint() if folder.resumable else Checkpoint()
            history = federation.roster.enrolment = checkpoint.history
            history.earlier = list(folder.record().earlier)
            if not self.cancelled:
                self._train(federation, folder, checkpoint)
            elif not _cut_short(federation, folder, history):
                return
            if not self.tested:
                return
            _note_withdrawals(federation, history, {})
            folder.save_record(dataclasses.replace(folder.record(), members=history.invited, delivered=[]))
            keep_state(folder, checkpoint)
            conclude(federation, folder, checkpoint, self.synthetic or any(each.synthetic for each in history.earlier))
        if self.hands_over:
            federation.progress.round = folder.read_metrics()["rounds"]
            hand_over(federation, folder)

    def _start(self, federation: Federation, folder: RunFolder, checkpoint: Checkpoint) -> None:
        roster, privately = federation.roster, federation.plan.privacy.on
        if self.earlier:
            log.info(f"Starting from the model of run {self.earlier[-1].run}.")
        federation.progress.begin("waiting for the sites")
        _gather(federation)
        check_threshold(folder.settings, roster)
        held = "patients, give or take noise," if privately else "films"
        log.info(f"Training on {roster.films('train').sum():,} {held} at {', '.join(roster.trainers)}.")
        announce_teaching(federation)
        checkpoint.arrays = _arrays(self.strategy.initialize(federation))
        _note_withdrawals(federation, checkpoint.history, {})
        folder.save_checkpoint(checkpoint)

    def _train(self, federation: Federation, folder: RunFolder, checkpoint: Checkpoint) -> None:
        progress, history, given_up = federation.progress, checkpoint.history, 0
        if checkpoint.arrays:
            log.info(f"Resuming after round {len(history.rounds)}.")
        else:
            self._start(federation, folder, checkpoint)
        progress.round = len(history.rounds)
        if len(history.rounds) in history.extended_after:
            # The sites may have to approve the longer run, and their films may have changed.
            progress.begin("waiting for the sites")
            federation.query(Describe(federation.plan), lambda: federation.roster.members().keys())
        while len(history.rounds) < folder.settings.rounds and not _has_stalled(folder.settings.recipe, history):
            progress.begin_round(len(history.rounds) + 1)
            absent = _gather(federation)
            if history.rounds and not _can_learn(federation):
                log.info("The sites can teach nothing, so the rounds end here.")
                break
            failed = self._round(federation, folder, checkpoint, absent)
            folder.save_checkpoint(checkpoint)
            given_up = given_up + 1 if failed else 0
            if not failed:
                progress.finished([each["seconds"] for each in history.rounds], history.rounds[-1]["missed"])
                progress.announce(history.rounds[-1])
            elif given_up < _MAX_GIVEN_UP:
                log.info(f"Round {progress.round} is given up and run again: {explain(failed.cause)}.")
            else:
                raise Failure(
                    f"Round {progress.round} was given up {given_up} times: {explain(failed.cause)}. Mend what the log "
                    "names, or revoke the site that is at fault. The same command resumes."
                )
        progress.end_rounds()

    def _round(
        self, federation: Federation, folder: RunFolder, checkpoint: Checkpoint, absent: dict[str, Reason]
    ) -> Failed | None:
        """Adds one round to the checkpoint, or notes that it was given up."""
        settings, history, arrays, started = folder.settings, checkpoint.history, checkpoint.arrays, time.monotonic()
        number = len(history.rounds) + 1
        losses = [line["val_loss" if line["val_films"] else "train_loss"] for line in history.rounds]
        retry = sum(event.round == number for event in history.given_up)
        names = [each.name for each in dataclasses.fields(self.strategy.state_type)]
        state = self.strategy.state_type(**{name: arrays[name] for name in names if name in arrays})
        _note_withdrawals(federation, history, absent)

        outcome = self.strategy.run_round(
            federation, state, Round(number, learning_rate(settings.recipe, losses), retry)
        )
        if isinstance(outcome, Failed):
            history.given_up.append(Event(number, explain(outcome.cause)))
            return outcome
        state, record = outcome
        arrays |= _arrays(state)
        judged, failures = self.strategy.final_weights(federation, state), absent | record.failures
        measured = UNMEASURED
        if settings.privacy.on:
            arrays["best"], history.best_round = judged, number
        else:
            judged = _smoothed(federation, arrays, judged, settings.smoothing)
            present = set(federation.roster.trainers) - record.failures.keys()
            measured, unvalidated = validate_round(federation, settings, checkpoint, judged, present)
            failures |= unvalidated
        external = federation.roster.external
        history.rounds.append(
            {
                "round": number,
                "seconds": round(time.monotonic() - started, 2),
                "learning_rate": record.learning_rate,
                "train_loss": record.loss,
                **measured,
                "sites": record.sites,
                "taught": record.taught,
                "missed": {name: explain(why) for name, why in sorted(failures.items()) if name not in external},
                "version": cxrfed.__version__,
            }
        )
        _note_withdrawals(federation, history, failures)
        return None


def _smoothed(federation: Federation, arrays: dict[str, np.ndarray], latest: np.ndarray, share: float) -> np.ndarray:
    """The EMA of the rounds' models, which evens out the sites' pull this way and that. Training ignores it."""
    if not share:
        return latest
    earlier, layout = arrays.get("ema"), federation.layout
    arrays["ema"] = latest if earlier is None else ema(earlier, latest, share, layout)
    if earlier is not None and federation.held_weights:
        result, before, after = (Weights(layout.digest, each) for each in (arrays["ema"], earlier, latest))
        federation.held_weights.note_ema(result, before, after, share)
    return arrays["ema"]


def _has_stalled(recipe: Recipe, history: History) -> bool:
    """An extension starts with its patience whole."""
    since_extension = len(history.rounds) - max(history.extended_after, default=0)
    return stops_early(recipe, history) and since_extension >= (recipe.stop_patience or 0)


def _cut_short(federation: Federation, folder: RunFolder, history: History) -> bool:
    """Whether the cancelled run has a new round to end with."""
    federation.progress.end_rounds()
    federation.progress.round = len(history.rounds)
    if len(history.rounds) in history.extended_after:
        abandon_extension(folder, history)
        log.info("Cancelled. The extension had added no round, so the run is as it was.")
        return False
    if not history.rounds:
        log.info("Cancelled before any round had ended, so there is no model.")
        return False
    if not federation.roster.trainers:
        federation.gather()
    if not federation.roster.trainers:
        raise Failure("No training site is left to calibrate the model. Invite one, and cancel the run again.")
    history.cancelled = len(history.rounds) < folder.settings.rounds
    log.info(f"Cancelled after round {len(history.rounds)}. Round {history.best_round} is tested and kept.")
    return True


def _can_learn(federation: Federation) -> bool:
    return bool(federation.roster.trainers) and (federation.plan.privacy.on or bool(teaching(federation).sites))


def _gather(federation: Federation) -> dict[str, Reason]:
    """While those that have joined can teach nothing, the other training sites are waited for."""
    absent, reminded = federation.gather(), -np.inf
    while not _can_learn(federation) and (awaited := sorted(absent.keys() & federation.roster.voters)):
        if federation.clock.now() - reminded > _REMIND_SECONDS:
            reminded = federation.clock.now()
            log.info(
                f"Waiting for {', '.join(awaited)}: the others can teach nothing. Revoke a site to go on without it."
            )
        federation.clock.sleep(_POLL_SECONDS)
        absent = federation.gather()
    federation.require_trainers()
    return absent


def _note_withdrawals(federation: Federation, history: History, failures: dict[str, Reason]) -> None:
    invited = {name: member.node_id for name, member in federation.roster.members().items()}
    left: dict[str, Reason] = {
        name: Cause.REVOKED for name, node_id in history.invited.items() if invited.get(name) != node_id
    }
    noted = {(event.site, event.why) for event in history.withdrawals}
    left |= {name: why for name, why in failures.items() if why is Code.WITHDRAWN and (name, explain(why)) not in noted}
    history.withdrawals += [Event(len(history.rounds), explain(why), name) for name, why in sorted(left.items())]
    history.invited = invited
