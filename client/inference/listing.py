"""Predictions as a table on the terminal, or in a CSV."""

import codecs
import csv
import logging
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from cxrfed.client.inference.predict import Prediction
from cxrfed.common.errors import InputError
from cxrfed.common.spreadsheet import as_text
from cxrfed.common.storage import is_stream, whole_file
from cxrfed.common.task.calls import Calls
from cxrfed.common.terminal import one_line

log = logging.getLogger(__name__)


def printed(rows: Iterable[Prediction], calls: Calls) -> Iterator[Prediction]:
    """Print each row as it passes. The file comes last, so columns line up without knowing every name."""
    classes = calls.task.names
    # Room for the longest call, or for two findings.
    longest = sorted((len(calls.names[index]) + 1 for index in calls.task.named), reverse=True)[
        : min(2, len(calls.task.topics))
    ]
    widths = [max(len("prediction"), sum(longest)), *(max(len(name), 5) for name in classes)]
    print(*map(str.ljust, ("prediction", *classes), widths), "file")
    for row in rows:
        shares = [f"{row.probabilities[name]:.3f}" if row.probabilities else "–" for name in classes]
        remark = f"  [{row.error or row.warning}]" if row.error or row.warning else ""
        print(*map(str.ljust, (row.prediction or "–", *shares), widths), one_line(row.file + remark))
        yield row


def _holds_something(path: Path) -> bool:
    return path.is_file() and not is_stream(path) and path.stat().st_size > 0


def check_csv_target(path: Path, films: Sequence[str]) -> None:
    """An earlier file is replaced only if it holds predictions, and only by a command without a mistyped path."""
    if not _holds_something(path):
        return
    with path.open("rb") as existing:
        if not existing.readline(100).startswith(b"file,prediction,"):
            raise InputError(f"{path}: exists and holds no predictions, so it was kept. Choose another name.")
    if missing := [name for name in films if not os.path.exists(name)]:
        raise InputError(*(f"{name}: does not exist, so {path} was kept. Correct the path." for name in missing))


def _write(
    rows: Iterable[Prediction],
    classes: tuple[str, ...],
    mapped: Sequence[str],
    model: Mapping[str, str],
    file: BinaryIO,
) -> Iterator[Prediction]:
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"))
    places = [f"{name}_{axis}" for name in mapped for axis in "xy"]
    writer.writerow(["file", "prediction", *classes, "warning", "error", "accession", "instance_uid", *places, *model])
    for row in rows:
        shares = [row.probabilities[name] if row.probabilities else "" for name in classes]
        texts = (row.warning, row.error, row.accession, row.instance_uid)
        peaks = [share for name in mapped for share in (row.peaks or {}).get(name, ("", ""))]
        writer.writerow(
            [as_text(row.file), row.prediction, *shares, *map(as_text, texts), *peaks, *map(as_text, model.values())]
        )
        yield row


class _NothingClassified(Exception):
    pass


def written(
    rows: Iterable[Prediction],
    classes: tuple[str, ...],
    path: Path,
    mapped: Sequence[str] = (),
    model: Mapping[str, str] | None = None,
) -> Iterator[Prediction]:
    """Write each row as it passes, with the peaks of the `mapped` classes' heatmaps, and then the `model`'s columns.

    An earlier file stays until the new one is whole and holds a prediction.
    """
    target = path.resolve() if path.is_symlink() and not is_stream(path) else path
    try:
        with whole_file(target, private=True) as file:  # it holds ids and accession numbers
            classified = False
            for row in _write(rows, classes, mapped, model or {}, file):
                classified |= bool(row.prediction)
                yield row
            if not classified and _holds_something(path):
                raise _NothingClassified
    except _NothingClassified:
        log.info(one_line(f"No film was classified, so {path} was kept as it was."))
