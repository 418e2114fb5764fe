"""The weights that a run never changes. They are named by their hash, and reach a hospital once."""

import hashlib
from collections.abc import Collection
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from cxrfed.common.storage import private_folder, write_whole

MAX_BYTES = 4 * 1024**3  # past this, those that have gone unused the longest are removed


def as_vector(tensors: Collection[Tensor]) -> np.ndarray:
    return torch.cat([tensor.reshape(-1).float() for tensor in tensors]).cpu().numpy()


def fill(tensors: Collection[Tensor], vector: np.ndarray) -> None:
    sizes = [tensor.numel() for tensor in tensors]
    if vector.shape != (sum(sizes),):
        raise ValueError("the vector does not fit these tensors")
    for tensor, values in zip(tensors, torch.tensor(vector).split(sizes)):
        tensor.copy_((values if tensor.is_floating_point() else values.round()).view(tensor.shape))


def digest_of(vector: np.ndarray) -> str:
    return hashlib.sha256(vector.data).hexdigest()


class FrozenStore:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def _file(self, digest: str) -> Path:
        return self._folder / f"{digest}.safetensors"

    def get(self, digest: str) -> np.ndarray | None:
        """None unless it is there and whole."""
        try:
            vector = safetensors.numpy.load_file(self._file(digest))["weights"]
        except (FileNotFoundError, KeyError, safetensors.SafetensorError):
            return None
        self._file(digest).touch()
        return vector if digest_of(vector) == digest else None

    def put(self, vector: np.ndarray) -> None:
        private_folder(self._folder)
        content = safetensors.numpy.save({"weights": vector}, {"format": "1"})
        write_whole(self._file(digest_of(vector)), content, private=True)
        room = MAX_BYTES
        for file in sorted(self._folder.glob("*.safetensors"), key=lambda file: -file.stat().st_mtime_ns):
            if (room := room - file.stat().st_size) < 0:
                file.unlink(missing_ok=True)
