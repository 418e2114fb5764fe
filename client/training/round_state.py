"""What a site carries from round to round. It is saved by round, so a repeated round starts from the same state."""

import hashlib
import logging
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cxrfed.common.storage import private_folder, write_whole

log = logging.getLogger(__name__)


def _digest(tensors: dict[str, Tensor]) -> str:
    digest = hashlib.sha256()
    for key in sorted(tensors):
        digest.update(f"{key} {tensors[key].dtype}".encode())
        digest.update(tensors[key].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


class RoundState:
    """Tensors by name."""

    def __init__(self, folder: Path, kind: str, stage: int, round_number: int) -> None:
        self._file, self._kind = private_folder(folder) / f"{stage}-{round_number:05}.{kind}", kind
        self._earlier = sorted(file for file in folder.glob(f"{stage}-*.{kind}") if file < self._file)

    def _warn(self) -> None:
        log.warning(
            f"{self._earlier[-1]}: is damaged or cannot be read, so this round starts without it. "
            "If this happens again, check the disk."
        )

    def read(self) -> dict[str, Tensor]:
        """As the latest earlier round left them. Empty in the first round, or if they are of no use."""
        if not self._earlier:
            return {}
        try:
            with safetensors.safe_open(self._earlier[-1], "pt") as stored:
                tensors = {key: stored.get_tensor(key) for key in stored.keys()}  # noqa: SIM118
                expected = (stored.metadata() or {}).get("sha256")  # which releases up to 0.4.0 did not write
            if expected in (None, _digest(tensors)) and all(each.isfinite().all() for each in tensors.values()):
                return tensors
        except (OSError, safetensors.SafetensorError):
            pass
        self._warn()
        return {}

    def write(self, tensors: dict[str, Tensor]) -> None:
        tensors = {
            name: each.detach().cpu().clone(memory_format=torch.contiguous_format) for name, each in tensors.items()
        }
        metadata = {"format": "1", "sha256": _digest(tensors)}
        write_whole(self._file, safetensors.torch.save(tensors, metadata), private=True)
        for file in self._earlier[:-1]:
            file.unlink(missing_ok=True)


class OptimizerState(RoundState):
    """It only smooths the first steps of a round, so the round goes on without one that does not fit."""

    def __init__(self, folder: Path, stage: int, round_number: int) -> None:
        super().__init__(folder, "optimizer", stage, round_number)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        state: dict[int, dict[str, Tensor]] = defaultdict(dict)
        try:
            for key, tensor in self.read().items():
                index, name = key.split(".")
                # The fused optimiser pairs elements by their place in memory.
                like = torch.empty_like(parameters[int(index)] if name != "step" else tensor)
                if like.shape != tensor.shape:
                    raise ValueError("of another model")
                state[int(index)][name] = like.copy_(tensor)
        except (ValueError, LookupError):
            self._warn()
        else:
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def save(self, optimizer: torch.optim.Optimizer) -> None:
        states = optimizer.state_dict()["state"].items()
        self.write({f"{index}.{name}": tensor for index, state in states for name, tensor in state.items()})
