"""Reading many files side by side, for what the cache keeps of each."""

import hashlib
import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from rich.progress import MofNCompleteColumn, Progress

from cxrfed.client.images import dedup, frontal, lungs
from cxrfed.client.images.decode import prepare, read_film
from cxrfed.client.images.film import PAINTED, Header, Skipped
from cxrfed.client.images.library_warnings import quiet_decoders
from cxrfed.client.images.readers import readers
from cxrfed.common.config.settings import Preprocessing
from cxrfed.common.terminal import notices

log = logging.getLogger(__name__)

_BATCH = 256
# A thread takes about this many pixels at once. Small films are mostly work in Python, so threads that read
# them side by side only get in each other's way.
_CHUNK_PIXELS = 4_000_000


@dataclass(slots=True)
class Examined:
    """What is kept of a file once its full-size picture is gone."""

    name: str
    header: Header
    skipped: str = ""
    refused: str = ""
    size: tuple[int, int] = (0, 0)
    digest: bytes = b""
    small: np.ndarray | None = None
    pixels: bytes = b""
    doubt: str = ""
    signature: bytes = b""
    thumbnail: bytes = b""


def picture_digest(grey: Image.Image) -> bytes:
    """By which a film is known again, whatever file holds it."""
    digest = hashlib.sha256(repr(grey.size).encode())
    digest.update(grey.tobytes())
    return digest.digest()[:16]


def _read(root: Path, preprocessing: Preprocessing | None, name: str) -> Examined:
    header, grey = read_film(root / name)
    if isinstance(grey, Skipped):
        return Examined(name, header, skipped=str(grey))
    if not isinstance(grey, Image.Image):
        return Examined(name, header, refused=str(grey))
    small = lungs.shrink(grey)
    pixels = prepare(grey, preprocessing, small).tobytes() if preprocessing else b""
    doubt = PAINTED if grey.info.get(PAINTED) else ""
    return Examined(name, header, size=grey.size, digest=picture_digest(grey), small=small, pixels=pixels, doubt=doubt)


def _judge(batch: list[Examined]) -> None:
    if smalls := [each.small for each in batch if each.small is not None]:
        stacked, films = np.stack(smalls), (each for each in batch if each.small is not None)
        thumbnails = dedup.thumbnails(stacked)
        looks = zip(frontal.doubts(stacked), dedup.signatures(thumbnails), thumbnails)
        for film, (doubt, signature, thumbnail) in zip(films, looks):
            film.doubt, film.signature, film.thumbnail = doubt or film.doubt, signature, thumbnail.tobytes()


def _chunk_size(batch: list[Examined]) -> int:
    """For files like these."""
    largest = max(each.size[0] * each.size[1] for each in batch)
    return max(_CHUNK_PIXELS // largest, 1) if largest else 1


def examine(root: Path, names: Sequence[str], preprocessing: Preprocessing | None) -> Generator[list[Examined]]:
    """In batches. Without `preprocessing`, no pixels are kept."""
    if len(names) > _BATCH and not notices.is_terminal:
        log.info(f"Reading {len(names):,} files")
    read = partial(_read, root, preprocessing)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with (
        Progress(*columns, console=notices, transient=True, disable=not notices.is_terminal) as progress,
        quiet_decoders(),
        readers() as pool,
    ):
        task = progress.add_task("Reading films", total=len(names))

        def begin(start: int, size: int) -> Iterator[list[Examined]]:
            own = names[start : start + _BATCH]
            chunks = [own[first : first + size] for first in range(0, len(own), size)]
            return pool.map(lambda chunk: list(map(read, chunk)), chunks)

        chunks = begin(0, 1)
        for start in range(0, len(names), _BATCH):
            batch: list[Examined] = []
            for chunk in chunks:
                batch += chunk
                progress.advance(task, len(chunk))
            # The readers go on while this batch is judged and stored.
            chunks = begin(start + _BATCH, _chunk_size(batch))
            _judge(batch)
            yield batch
