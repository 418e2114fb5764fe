"""The checkpoint: the one record of a run's progress."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from cxrfed.common.config.settings import Settings
from cxrfed.common.errors import InputError
from cxrfed.common.records.lineage import Ancestor
from cxrfed.common.records.metadata import Judgement
from cxrfed.common.storage import to_plain, type_adapter, write_whole
from cxrfed.server.federation.roster import Enrolment
from cxrfed.server.jobs.migrations import upgrade_checkpoint

_FORMAT = 4

SiteFigures = dict[str, tuple[float, float]]  # by `recipe.keep_by`: one site's figure, and its weight among the sites


@dataclass(frozen=True)
class Event:
    """Something that befell a site or, without one, an attempt at a round."""

    round: int
    why: str
    site: str = ""


@dataclass
class RunHistory(Enrolment):
    rounds: list[dict[str, Any]] = field(default_factory=list)  # the lines of rounds.jsonl
    kept_round: int = 0  # 0: the model that it started from
    # Of that model, with `init`: its validation figures by site, and what was known of each pair of answers.
    start: dict[str, SiteFigures] = field(default_factory=dict)
    inherited: list[Judgement] = field(default_factory=list)
    given_up: list[Event] = field(default_factory=list)
    withdrawals: list[Event] = field(default_factory=list)  # `round` is the last that had ended by then
    invited: dict[str, int] = field(default_factory=dict)  # node ids, as last seen
    earlier: list[Ancestor] = field(default_factory=list)  # the runs that made the model it started from
    extended_after: list[int] = field(default_factory=list)  # the rounds after which it had finished before
    cancelled: bool = False


@dataclass
class Checkpoint:
    history: RunHistory = field(default_factory=RunHistory)
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # the strategy's state, and weights: `ema`, `kept`


def read_checkpoint(path: Path, settings: Settings) -> Checkpoint:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            version = int(file.metadata()["format"])
            if version > _FORMAT:
                raise InputError(f"{path}: is from a newer cxrfed. Upgrade to resume this run.")
            history, names = json.loads(file.metadata()["history"]), file.keys()
            arrays = {name: file.get_tensor(name) for name in names}
        upgrade_checkpoint(version, history, arrays, settings)
        return Checkpoint(type_adapter(RunHistory).validate_python(history), arrays)
    except (safetensors.SafetensorError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged. Restore it from a backup, or choose another `out`.") from error


def write_checkpoint(path: Path, checkpoint: Checkpoint) -> None:
    metadata = {"format": str(_FORMAT), "history": json.dumps(to_plain(checkpoint.history))}
    write_whole(path, safetensors.numpy.save(checkpoint.arrays, metadata))
