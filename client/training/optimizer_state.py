"""Optimiser state saved by round, for recipes that keep it. A repeated round starts from the same state."""

import hashlib
import logging
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch

from cxrfed.common.storage import private_folder, write_whole

log = logging.getLogger(__name__)


def _digest(tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(f"{key} {tensors[key].dtype}".encode())
        digest.update(tensors[key].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read(file: Path, parameters: list[torch.Tensor]) -> dict[int, dict[str, torch.Tensor]]:
    with safetensors.safe_open(file, "pt") as stored:
        tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
        expected = (stored.metadata() or {}).get("sha256")  # which releases up to 0.4.0 did not write
    if expected not in (None, _digest(tensors)):
        raise ValueError("changed since it was written")
    state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        index, name = key.split(".")
        # The fused optimiser pairs elements by their place in memory.
        like = torch.empty_like(parameters[int(index)] if name != "step" else tensor)
        if like.shape != tensor.shape or not tensor.isfinite().all():
            raise ValueError("of another model, or of a round that diverged")
        state[int(index)][name] = like.copy_(tensor)
    return state


class OptimizerState:
    def __init__(self, folder: Path, stage: int, round_number: int) -> None:
        self._file = private_folder(folder) / f"{stage}-{round_number:05}.optimizer"
        self._earlier = sorted(file for file in folder.glob(f"{stage}-*.optimizer") if file < self._file)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        """The state only smooths the first steps of a round, so the round goes on without one that is of no use."""
        if not self._earlier:
            return
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        try:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": _read(self._earlier[-1], parameters)})
        except (OSError, ValueError, LookupError, safetensors.SafetensorError):
            optimizer.state.clear()
            log.warning(
                f"{self._earlier[-1]}: is damaged or cannot be read, so this round starts with a fresh optimiser. "
                "If this happens again, check the disk."
            )

    def save(self, optimizer: torch.optim.Optimizer) -> None:
        tensors = {
            f"{index}.{name}": tensor.cpu().contiguous()
            for index, state in optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }
        metadata = {"format": "1", "sha256": _digest(tensors)}
        write_whole(self._file, safetensors.torch.save(tensors, metadata), private=True)
        for file in self._earlier[:-1]:
            file.unlink(missing_ok=True)
