"""The steps of an ONNX file that stop a runtime which would give a wrong answer.

ONNX cannot ask for a precision, and has no assertion. So the file tries a sum that 16 bits get wrong, and on a fault
it reaches outside an array. The runtime's error then names that step, and the step's name is our message.
"""

from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

CANNOT_LOAD = "This model needs float32. In OpenVINO, set INFERENCE_PRECISION_HINT to f32."
CANNOT_RUN = "This model needs float32. Switch off the runtime's 16-bit arithmetic."
OLD_OPENCV = "In OpenCV, this model needs version 4.10 or later."
NOT_A_FILM = "A film is nearly white, nearly black or not from 0 to 1. Give 8-bit grey levels, divided by 255."

_OVERSHOOT = 0.25  # beyond 0 and 1, which a program's own resizing may cause
# What becomes of 16 bits when they are clipped to 8, and of 12 or 14 bits when they are scaled as 16.
_WHITE_MEAN, _BLACK_PEAK = 0.95, 0.25


class _Guard:
    """Steps in the order that they run. A check gives 1 where it holds and 0 where it does not."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def step(self, kind: str, *inputs: Any, name: str = "", **attributes: Any) -> str:
        name = name or f"guard/{kind}_{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def _constant(self, values: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.array(values, np.float32), f"guard/{len(self.constants)}"))
        return self.constants[-1].name

    def less(self, smaller: Any, larger: Any) -> str:
        return self.step("Where", self.step("Less", smaller, larger), 1, 0)

    def is_precise_at_load(self) -> str:
        """OpenVINO cannot fold Elu, so it works this out while it loads, and in the precision that it will use."""
        # OpenCV takes a constant into Elu only from another step.
        start = self.step("Elu", self.step("MatMul", [[257]], [[1]]))
        spread = self.step("Abs", self.step("MatMul", start, np.ones((1, 16))))
        return self._is_exact(self.step("MatMul", spread, np.full((16, 1), 64)))

    def is_precise(self, ones: str) -> str:
        """Runtimes fold constants in float32 whatever they run in, so `ones`, [film, 1, 1, 1], come from the films."""
        spread = self.step("Abs", self.step("Conv", ones, np.full((16, 1, 1, 1), 257), kernel_shape=[1, 1]))
        total = self.step("Conv", spread, np.full((1, 16, 1, 1), 64), kernel_shape=[1, 1])
        return self._is_exact(self.step("Flatten", total))

    def _is_exact(self, total: str) -> str:
        """Whether it is 257 * 1024. bfloat16 rounds 257 to 256, and float16 cannot hold the product."""
        one = self.step("Abs", self.step("Sub", self.step("Div", total, 1024), 256))
        return self.less(self.step("Abs", self.step("Sub", one, 1)), 0.5)

    def is_film(self, films: str, brightest: str) -> str:
        darkest, mean = (self.step(kind, films, axes=[2, 3]) for kind in ("ReduceMin", "ReduceMean"))
        in_range = self.step("Mul", self.less(-_OVERSHOOT, darkest), self.less(brightest, 1 + _OVERSHOOT))
        # Zeros pass, since servers warm a model up with them.
        not_black = self.step("Max", self.less(_BLACK_PEAK, brightest), self.less(brightest, 1e-6))
        visible = self.step("Mul", self.less(mean, _WHITE_MEAN), not_black)
        return self.step("Flatten", self.step("Mul", in_range, visible))

    def insist_at_load(self, holds: str, message: str) -> str:
        return self.step("ScatterND", holds, self._index(holds), holds, name=message)

    def insist(self, holds: str, message: str) -> str:
        """[1, 1]: whether a check holds for every film, in a runtime that reads past an array without an error.

        OpenVINO is one, and that is as well: on one thread it hides errors, and gives the last call's outputs again.
        """
        always = self.step("ReduceMin", holds, axes=[0])
        read = self.step("Gather", np.ones((2, 1)), self._index(always), name=message)
        return self.step("Mul", always, self.step("Flatten", read))

    def _index(self, holds: str) -> str:
        return self.step("Cast", self.step("Mul", self.step("Sub", 1, holds), 2), to=TensorProto.INT64)


def add_guard(graph: GraphProto, films: str, passed: str) -> None:
    """Replace the graph's input `passed`, of shape [1, 1], with the checks' result."""
    guard = _Guard()
    loads = guard.insist_at_load(guard.is_precise_at_load(), CANNOT_LOAD)
    brightest = guard.step("ReduceMax", films, axes=[2, 3])
    seen = guard.insist(guard.is_film(films, brightest), NOT_A_FILM)
    ones = guard.step("Add", guard.step("Mul", guard.less(brightest, 0), 0), 1)
    runs = guard.insist(guard.is_precise(ones), CANNOT_RUN)
    all_three = guard.step("Mul", guard.step("Mul", loads, seen), runs)
    # This changes nothing, but OpenCV lacks Mod until 4.10. Before that it gets the cut-offs and the crop wrong.
    guard.step("Mul", guard.step("Mod", all_three, 2, fmod=1, name=OLD_OPENCV), 1, name=passed)
    graph.input.remove(next(each for each in graph.input if each.name == passed))
    graph.initializer.extend(guard.constants)
    for node in reversed(guard.nodes):
        graph.node.insert(0, node)
