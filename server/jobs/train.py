"""The loop: rounds of a strategy, each validated and checkpointed."""

import dataclasses
import logging
import time

import numpy as np

import cxrfed
from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import Failure
from cxrfed.server.federation.contributors import contributors
from cxrfed.server.federation.federation import Federation
from cxrfed.server.federation.replies import Failed, Reason, explain
from cxrfed.server.jobs.checkpoint import Checkpoint, Event
from cxrfed.server.jobs.model_selection import has_stalled, keeps_round, learning_rate
from cxrfed.server.jobs.run_folder import RunFolder
from cxrfed.server.jobs.start import gather_contributors, note_withdrawals
from cxrfed.server.jobs.validation import UNMEASURED, validate
from cxrfed.server.strategies.base import Round, Strategy, StrategyState

log = logging.getLogger(__name__)

_MAX_GIVEN_UP = 5  # in a row; one or two come of crashes, and more of a site that spoils every sum


def arrays_of(state: StrategyState) -> dict[str, np.ndarray]:
    return {name: array for name, array in vars(state).items() if array is not None}


def state_of(strategy: Strategy, arrays: dict[str, np.ndarray]) -> StrategyState:
    names = [each.name for each in dataclasses.fields(strategy.state_type)]
    return strategy.state_type(**{name: arrays[name] for name in names if name in arrays})


def run_rounds(strategy: Strategy, federation: Federation, folder: RunFolder, checkpoint: Checkpoint) -> None:
    settings, progress, history, given_up = folder.settings, federation.progress, checkpoint.history, 0
    while len(history.rounds) < settings.rounds and not has_stalled(settings.recipe, history):
        progress.begin_round(len(history.rounds) + 1)
        absent = gather_contributors(federation)
        if not contributors(federation).sites:
            if not history.rounds:
                raise Failure("Too few sites are left to learn from. Invite another, and give the same command.")
            log.info("Too few sites are left to learn from, so the rounds end here.")
            break
        failed = _run_round(strategy, federation, settings, checkpoint, absent)
        folder.save_checkpoint(checkpoint)
        given_up = given_up + 1 if failed else 0
        if not failed:
            progress.finished([each["seconds"] for each in history.rounds])
            progress.announce(history.rounds[-1])
        elif given_up < _MAX_GIVEN_UP:
            log.info(f"Round {progress.round} is given up and run again: {explain(failed.cause)}.")
        else:
            raise Failure(
                f"Round {progress.round} was given up {given_up} times: {explain(failed.cause)}. Correct what the log "
                "names, or revoke the site that is at fault. The same command resumes."
            )
    progress.end_rounds()


def _run_round(
    strategy: Strategy, federation: Federation, settings: Settings, checkpoint: Checkpoint, absent: dict[str, Reason]
) -> Failed | None:
    """Adds one round to the checkpoint, or notes that it was given up."""
    history, arrays, started = checkpoint.history, checkpoint.arrays, time.monotonic()
    number = len(history.rounds) + 1
    retry = sum(event.round == number for event in history.given_up)
    state = state_of(strategy, arrays)
    note_withdrawals(federation, history, absent)
    outcome = strategy.run_round(
        federation,
        state,
        Round(number, learning_rate(settings.recipe, history.rounds), retry, max(history.extended_after, default=0)),
    )
    if isinstance(outcome, Failed):
        history.given_up.append(Event(number, explain(outcome.cause)))
        return outcome

    state, record = outcome
    if _rounds_changes(federation, settings):
        state = dataclasses.replace(state, current=federation.quantized(arrays["current"], state.current, number))
    arrays |= arrays_of(state)
    judged, failures, measured = strategy.final_weights(federation, state), absent | record.failures, UNMEASURED
    if not settings.privacy.on:
        judged = _smoothed(federation, settings, arrays, judged, number)
        measured, unvalidated = validate(
            federation, settings, judged, set(federation.roster.trainers) - record.failures.keys()
        )
        failures |= unvalidated
    if keeps_round(measured["val_by_site"], history, settings.recipe):
        arrays["kept"], history.kept_round = judged, number
    external = federation.roster.external
    history.rounds.append(
        {
            "round": number,
            "seconds": round(time.monotonic() - started, 2),
            "learning_rate": record.learning_rate,
            "train_loss": record.loss,
            **measured,
            "sites": record.sites,
            "contributors": record.contributors,
            "missed": {name: explain(why) for name, why in sorted(failures.items()) if name not in external},
            "version": cxrfed.__version__,
        }
    )
    note_withdrawals(federation, history, failures)
    return None


def _rounds_changes(federation: Federation, settings: Settings) -> bool:
    """A federation of one site stays the same as plain training, bit for bit."""
    return settings.wire_bits == 8 and not settings.privacy.on and len(federation.roster.trainers) > 1


def _smoothed(
    federation: Federation, settings: Settings, arrays: dict[str, np.ndarray], latest: np.ndarray, number: int
) -> np.ndarray:
    """The EMA of the rounds' models, which evens out the sites' pull this way and that. Training ignores it."""
    if not settings.smoothing:
        return latest
    ema = latest
    if (earlier := arrays.get("ema")) is not None:
        ema = latest + np.float32(settings.smoothing) * (earlier - latest)
        np.rint(ema, out=ema, where=federation.layout.is_integer)
        if _rounds_changes(federation, settings):
            ema = federation.quantized(earlier, ema, number)
    arrays["ema"] = ema
    return ema
