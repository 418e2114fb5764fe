"""Optimiser state saved by round, for recipes that keep it. A repeated round starts from the same state."""

from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch

from cxrfed.common.storage import private_folder, write_whole


class OptimizerState:
    def __init__(self, folder: Path, stage: int, round_number: int) -> None:
        self._file = private_folder(folder) / f"{stage}-{round_number:05}.optimizer"
        self._earlier = sorted(file for file in folder.glob(f"{stage}-*.optimizer") if file < self._file)

    def restore(self, optimizer: torch.optim.Optimizer) -> None:
        if self._earlier:
            state: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
            parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
            for key, tensor in safetensors.torch.load(self._earlier[-1].read_bytes()).items():
                index, name = key.split(".")
                # The fused optimiser pairs elements by their place in memory.
                like = torch.empty_like(parameters[int(index)] if name != "step" else tensor)
                state[int(index)][name] = like.copy_(tensor)
            optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def save(self, optimizer: torch.optim.Optimizer) -> None:
        tensors = {
            f"{index}.{name}": tensor.cpu().contiguous()
            for index, state in optimizer.state_dict()["state"].items()
            for name, tensor in state.items()
        }
        write_whole(self._file, safetensors.torch.save(tensors, {"format": "1"}), private=True)
        for file in self._earlier[:-1]:
            file.unlink(missing_ok=True)
