"""A training run's life: its start, resumption, extension or cancellation, and then its test and hand-over."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cxrfed.common.errors import Failure, InputError
from cxrfed.common.models.folder import load_model
from cxrfed.common.models.network import Classifier
from cxrfed.common.models.probe import copy_backbone
from cxrfed.common.protocol.messages import Describe, Plan
from cxrfed.common.protocol.sums import MIN_SECURE_SITES
from cxrfed.common.records.lineage import Ancestor
from cxrfed.common.records.metadata import Judgement
from cxrfed.server.federation.federation import Federation
from cxrfed.server.jobs.checkpoint import Checkpoint, RunHistory
from cxrfed.server.jobs.conclusion import conclude
from cxrfed.server.jobs.continuation import initial_model, study_of
from cxrfed.server.jobs.extension import abandon_extension, begin_extension, keep_state
from cxrfed.server.jobs.final_test import KnownFilms
from cxrfed.server.jobs.frozen_weights import keep_frozen, resumed_model
from cxrfed.server.jobs.hand_over import hand_over
from cxrfed.server.jobs.migrations import leave_out_frozen
from cxrfed.server.jobs.pretrained import starting_model
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import check_start, describe_protection, note_withdrawals
from cxrfed.server.jobs.train import arrays_of, run_rounds, state_of
from cxrfed.server.jobs.validation import validate
from cxrfed.server.strategies.base import Strategy
from cxrfed.server.strategies.table import make_strategy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainJob:
    model: Classifier
    strategy: Strategy
    secure: bool = False
    as_if_secure: bool = False  # a simulation's: it withholds what secure sums would
    known: KnownFilms = field(default_factory=KnownFilms)
    tested: bool = True  # if not, it stops after the rounds, and can be resumed to be tested
    hands_over: bool = True
    cancelled: bool = False  # it runs no more rounds, and ends with the round kept so far
    earlier: tuple[Ancestor, ...] | None = None  # the runs behind `model`, if the run is yet to start from it
    inherited: Sequence[Judgement] = ()  # what those found of it

    @classmethod
    def of(cls, folder: RunFolder, *, secure: bool, **options: Any) -> "TrainJob":
        """`secure` counts only for a run that is new. One that resumes has no need of the pretrained weights."""
        settings = folder.settings
        secure = folder.record().secure if folder.begun else secure
        strategy = make_strategy(settings, secure=secure)
        if folder.finished:
            return cls(load_model(folder.model)[0].freeze(settings.trainable), strategy, secure, **options)
        if folder.resumable:
            return cls(resumed_model(folder), strategy, secure, **options)
        model, earlier, inherited = initial_model(settings) if settings.init else (starting_model(settings), (), [])
        if settings.privacy.on:
            copy_backbone(model.stages[0], model)
        return cls(model.freeze(settings.trainable), strategy, secure, earlier=earlier, inherited=inherited, **options)

    def plan(self, folder: RunFolder) -> Plan:
        settings, record = folder.settings, folder.record(secure=self.secure)
        if self.earlier is not None and self.earlier != record.earlier:
            record.earlier = self.earlier
            folder.save_record(record)
        return Plan(
            run=record.id,
            model=self.model.spec,
            recipe=settings.recipe.local,
            seed=settings.seed,
            rounds=settings.rounds,
            privacy=settings.privacy,
            secure=record.secure,
            study=study_of(settings, "train", record.earlier),
            min_contributors=record.min_contributors if record.secure else MIN_SECURE_SITES if self.as_if_secure else 1,
            frozen=self.model.frozen_digests(),
        )

    def run(self, federation: Federation, folder: RunFolder) -> None:
        if not self.cancelled:
            log.info(describe_protection(federation.plan))
        if not folder.finished or (folder.extends and not self.cancelled):
            keep_frozen(folder, self.model, federation.plan.frozen)
        if folder.extends and self.cancelled:
            log.info("Cancelled before the extension began, so the run is as it was.")
        elif folder.extends:
            begin_extension(folder, self.model)
        if not folder.finished:
            checkpoint = folder.load_checkpoint() if folder.resumable else Checkpoint()
            leave_out_frozen(checkpoint.arrays, self.model)
            history = federation.roster.enrolment = checkpoint.history
            history.earlier = list(folder.record().earlier)
            if not self.cancelled:
                self._train(federation, folder, checkpoint)
            elif not _cut_short(federation, folder, history):
                return
            if not self.tested:
                return
            if "kept" not in (arrays := checkpoint.arrays):  # a private run of 0.2 kept none until its last round
                arrays["kept"] = self.strategy.final_weights(federation, state_of(self.strategy, arrays))
            note_withdrawals(federation, history, {})
            folder.save_record(dataclasses.replace(folder.record(), members=history.invited, delivered=[]))
            keep_state(folder, checkpoint)
            conclude(federation, folder, checkpoint, self.known)
        if self.hands_over:
            federation.progress.round = folder.results().rounds
            hand_over(federation, folder)

    def _start(self, federation: Federation, folder: RunFolder, checkpoint: Checkpoint) -> None:
        settings, history = folder.settings, checkpoint.history
        try:
            check_start(federation, settings)
        except InputError:
            folder.discard()
            raise
        checkpoint.arrays = arrays_of(self.strategy.initialize(federation))
        if self.earlier:
            log.info(f"Starting from the model of run {self.earlier[-1].run}.")
            history.inherited = list(self.inherited)
        if self.earlier and not settings.privacy.on:
            kept = checkpoint.arrays["kept"] = checkpoint.arrays["current"].copy()
            history.start = validate(federation, settings, kept, federation.roster.trainers)[0]["val_by_site"]
        note_withdrawals(federation, history, {})
        folder.save_checkpoint(checkpoint)

    def _train(self, federation: Federation, folder: RunFolder, checkpoint: Checkpoint) -> None:
        progress, history = federation.progress, checkpoint.history
        if checkpoint.arrays:
            log.info(f"Resuming after round {len(history.rounds)}.")
        else:
            self._start(federation, folder, checkpoint)
        progress.round = len(history.rounds)
        if len(history.rounds) in history.extended_after:
            # The sites may have to approve the longer run, and their films may have changed.
            progress.begin("waiting for the sites")
            federation.query(Describe(federation.plan), lambda: federation.roster.members().keys())
        run_rounds(self.strategy, federation, folder, checkpoint)


def _cut_short(federation: Federation, folder: RunFolder, history: RunHistory) -> bool:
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
    kept = f"Round {history.kept_round}" if history.kept_round else "The model that it started from"
    ended = f"Cancelled after round {len(history.rounds)}" if history.cancelled else "All its rounds had ended"
    log.info(f"{ended}. {kept} is tested and kept.")
    return True
