"""A model's weights, apart from the frozen ones, as the one flat vector in which they travel."""

import hashlib
from collections import Counter
from collections.abc import Callable

import numpy as np
from torch import Tensor

from cxrfed.common.models.frozen import as_vector, fill
from cxrfed.common.models.network import Classifier
from cxrfed.common.protocol.messages import Weights
from cxrfed.common.records.parts import output_answers


def to_vector(model: Classifier) -> np.ndarray:
    return as_vector(model.travelling().values())


def load_vector(model: Classifier, vector: np.ndarray) -> None:
    fill(model.travelling().values(), vector)


class Layout:
    """What each position of the vector holds."""

    def __init__(self, model: Classifier) -> None:
        state = model.travelling()
        described = [(name, *each.shape, str(each.dtype), name in state) for name, each in model.state_dict().items()]
        self.digest = hashlib.sha256(repr(described).encode()).hexdigest()
        sizes = Counter[str]()
        for name, tensor in state.items():
            sizes[name.partition(".")[0]] += tensor.numel()
        ends = np.cumsum(list(sizes.values()))
        self.size = int(ends[-1])
        self.stages = [slice(int(start), int(end)) for start, end in zip([0, *ends], ends)]

        def where(test: Callable[[str, Tensor], bool]) -> np.ndarray:
            return np.repeat([test(*item) for item in state.items()], [tensor.numel() for tensor in state.values()])

        parameters = {name for name, _ in model.named_parameters()}
        self.is_parameter = where(lambda name, _: name in parameters)
        self.is_integer = where(lambda _, tensor: not tensor.is_floating_point())
        self.is_variance = where(lambda name, _: name.endswith("running_var"))
        # See `records.parts`.
        answers = len(model.spec.task.answers)
        self.part_of = np.repeat(answers + np.arange(len(ends), dtype=np.int8), np.diff(ends, prepend=0))
        starts = dict(zip(state, np.cumsum([0, *(tensor.numel() for tensor in state.values())])))
        for index, outputs in enumerate(output_answers(model.spec)):
            for name in (f"stage{index}.head.fc3.bias", f"stage{index}.head.fc3.weight"):
                self.part_of[starts[name] : starts[name] + state[name].numel()] = np.repeat(
                    outputs, state[name][0].numel()
                )

    def fits(self, weights: Weights) -> bool:
        halved = 0 if weights.fp16 is None else int(self.is_parameter.sum())
        if weights.fp16 is not None and (weights.fp16.shape, weights.fp16.dtype) != ((halved,), np.float16):
            return False
        return (weights.layout, weights.vector.shape, weights.vector.dtype) == (
            self.digest,
            (self.size - halved,),
            np.float32,
        )

    def pack(self, vector: np.ndarray, *, halve: bool, since: np.ndarray | None = None) -> Weights:
        """Halved parameters are sent as their changes `since` other weights, if those are given."""
        if not halve:
            return Weights(self.digest, vector)
        values = (vector if since is None else vector - since)[self.is_parameter]
        if np.abs(values).max() > np.finfo(np.float16).max:
            return Weights(self.digest, vector)
        return Weights(self.digest, vector[~self.is_parameter], values.astype(np.float16))

    def unpack(self, weights: Weights, since: np.ndarray | None = None) -> np.ndarray:
        if weights.fp16 is None:
            return weights.vector
        vector = np.zeros(self.size, np.float32) if since is None else since.copy()
        vector[self.is_parameter] += weights.fp16
        vector[~self.is_parameter] = weights.vector
        return vector
