"""Reading a run's rounds.jsonl."""

import json
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from cxrfed.common.errors import InputError


class _Line(BaseModel, strict=True):
    """What the charts and the console read of a line."""

    round: Annotated[int, Field(ge=1, le=10**9)]
    sites: list[str] = []
    train_loss: float | None = None
    val_auroc: float | None = None
    val_balanced_accuracy: float | None = None


def read_rounds(run: Path) -> list[dict[str, Any]]:
    file = run / "rounds.jsonl"
    try:
        lines = [json.loads(line) for line in file.read_bytes().splitlines()] if file.exists() else []
        return sorted(lines, key=lambda line: _Line.model_validate(line).round)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{file}: is damaged. Restore it from a backup.") from error
