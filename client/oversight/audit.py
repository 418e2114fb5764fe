"""The audit log: a line for every message in or out, only ever appended to.

Each line holds the hash of the one before, and the first holds that of whatever the file held until then. The last
line's hash is kept in a file beside the log, so that lines cut from the end are missed too.
"""

import datetime
import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from flwr.app import Message

from cxrfed.common.errors import InputError
from cxrfed.common.metrics.bins import BINS
from cxrfed.common.protocol import wire
from cxrfed.common.protocol.messages import (
    Description,
    Fit,
    Histograms,
    NoisyScores,
    PatientCounts,
    PixelSums,
    Placements,
    Reply,
    Request,
    Scores,
)
from cxrfed.common.storage import private_folder, write_whole

FORMAT = 1
_MAX_LINE_BYTES = 4096
# The others hold weights, gradients or keys, which no person could read.
_READABLE = (Description, PatientCounts, PixelSums, Scores, Fit, Histograms, Placements, NoisyScores)


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _head_file(log: Path) -> Path:
    return log.with_suffix(".head")


def _read_head(log: Path) -> str | None:
    return _head_file(log).read_text("ascii", "replace").strip()[:64] if _head_file(log).exists() else None


def _parsed(line: bytes) -> dict[str, Any] | None:
    try:
        entry = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(entry, dict):
        return None
    kinds = {"time": str, "site": str, "direction": str, "kind": str, "size": int, "format": int}
    return entry if all(isinstance(entry.get(key), kind) for key, kind in kinds.items()) else None


def _subject(message: Message) -> dict[str, Any]:
    """Which run and round a request belongs to, and what it asks for."""
    try:
        request = wire.decode(message.content, Request)
    except (wire.Unreadable, ValueError):
        return {}
    plan = request.plan
    work = getattr(request, "work", request)
    subject = {"run": plan.run, "work": type(work).__name__}
    if hasattr(work, "round"):
        subject["round"] = work.round
    if hasattr(work, "step"):
        subject["round"] = work.step // plan.privacy.steps + 1
    if hasattr(work, "split"):
        subject["split"] = work.split
    if hasattr(request, "attempt"):
        subject["secure_sum"] = request.attempt
    return subject | {"dp": plan.privacy.on}


def _refusal_code(message: Message) -> dict[str, str]:
    return {"code": wire.decode(message.content, Reply).code} if wire.kind_of(message) == "Refusal" else {}


def numbers_file(log: Path, digest: str) -> Path:
    return log.with_name("audit-numbers") / f"{digest}.json"


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        # A histogram's few counts are spread over thousands of fixed bins. Sums of those show its shape as well.
        coarse = value.reshape(*value.shape[:-1], -1, 256).sum(axis=-1) if value.shape[-1:] == (BINS,) else value
        return coarse.round(3).tolist()
    return {each.name: getattr(value, each.name) for each in fields(value)}


def _keep_numbers(log: Path, message: Message) -> dict[str, str]:
    """Beside the log, under a hash that its line vouches for."""
    if wire.kind_of(message) not in [kind.__name__ for kind in _READABLE]:
        return {}
    content = json.dumps({"format": FORMAT, "numbers": wire.decode(message.content, Reply)}, default=_plain).encode()
    file = numbers_file(log, _hash(content))
    private_folder(file.parent)
    if not file.exists():
        write_whole(file, content, private=True)
    return {"numbers": file.stem}


def read_numbers(log: Path, entry: dict[str, Any]) -> dict[str, Any] | None:
    """None unless the file is there, and is the one that the line names."""
    digest = str(entry.get("numbers", ""))
    if not digest.isalnum() or not (file := numbers_file(log, digest)).is_file():
        return None
    content = file.read_bytes()
    return json.loads(content)["numbers"] if _hash(content) == digest else None


class AuditLog:
    def __init__(self, path: Path, site: str, coordinator: str = "") -> None:
        self._path = path
        self._site = site
        self._coordinator = coordinator
        self._subject: dict[str, Any] = {}  # of the request being answered
        self._secure_sum: dict[str, Any] = {}  # of the request that began the last one

    def _note_request(self, message: Message) -> None:
        subject = _subject(message)
        if wire.kind_of(message) == "StartSum":
            self._secure_sum = subject
        elif "secure_sum" in subject and subject["secure_sum"] == self._secure_sum.get("secure_sum"):
            subject = self._secure_sum
        self._subject = subject

    def _previous(self, file: BinaryIO) -> str:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_LINE_BYTES))
        last = file.read().rstrip(b"\n").rpartition(b"\n")[2]
        link = (_parsed(last) or {}).get("previous")
        head = _read_head(self._path)
        # The client may have died between writing a line and noting its hash.
        if link and head in (None, link):
            return _hash(last)
        file.seek(0)
        return head or hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]

    def record(self, direction: str, message: Message, content: bytes) -> None:
        """On disk before it returns, so nothing is sent or obeyed without its line."""
        if direction == "in":
            self._note_request(message)
        entry = {
            "format": FORMAT,
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "site": self._site,
            "coordinator": self._coordinator,
            "direction": direction,
            "kind": wire.kind_of(message),
            "size": len(content),
            "sha256": _hash(content),
            **self._subject,
            **(_refusal_code(message) | _keep_numbers(self._path, message) if direction == "out" else {}),
        }
        with (
            FileLock(self._path.with_suffix(".lock")),
            open(self._path, "a+b", opener=lambda name, flags: os.open(name, flags, 0o600)) as file,
        ):
            # A full disk may have left half a line.
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in (b"", b"\n"):
                file.write(b"\n")
            line = json.dumps(entry | {"previous": self._previous(file)}).encode()
            file.write(line + b"\n")
            file.flush()
            os.fsync(file.fileno())
            write_whole(_head_file(self._path), _hash(line), private=True)


@dataclass
class ChainCheck:
    """Filled in while `entries` is read."""

    path: Path
    expected: str | None = None  # a hash that was noted down earlier, and must still be in the chain
    lines: int = 0
    unchained: int = 0  # written before 0.3; the first chained line vouches for them all
    head: str | None = None
    breaks: list[str] = field(default_factory=list)
    torn: list[int] = field(default_factory=list)

    def entries(self) -> Iterator[dict[str, Any]]:
        # Read first, since a running client goes on writing.
        noted = _read_head(self.path)
        sought = {noted, self.expected} - {None}
        before = hashlib.sha256()
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                if entry := _parsed(line):
                    self._check(number, entry, line.removesuffix(b"\n"), before.hexdigest())
                    sought.discard(self.head)
                    yield entry
                else:
                    self.torn.append(number)
                if not self.head:
                    before.update(line)
        if noted in sought:
            self.breaks.append("its last line is not the last one written: the end was changed or cut off")
        if self.head and not noted and not _read_head(self.path):
            self.breaks.append(f"{_head_file(self.path).name} is missing, so its end cannot be checked")
        if self.expected in sought:
            self.breaks.append(f"no line has the hash {self.expected}: it was rewritten since that was noted")

    def _check(self, number: int, entry: dict[str, Any], line: bytes, before: str) -> None:
        if entry["format"] > FORMAT:
            raise InputError(f"{self.path}: line {number} has format {entry['format']}. Upgrade cxrfed.")
        self.lines += 1
        if "previous" in entry:
            if entry["previous"] != (self.head or before):
                self.breaks.append(f"line {number} does not follow on: an earlier one was changed or removed")
            self.head = _hash(line)
        elif self.head:
            self.breaks.append(f"line {number} is outside the chain: it was inserted, or written by an older cxrfed")
        else:
            self.unchained += 1
