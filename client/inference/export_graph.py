"""A model as an ONNX graph that old and small runtimes can run."""

import io
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx
import onnxruntime
import torch
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from cxrfed.client.inference.export_guard import add_guard
from cxrfed.client.inference.lung_crop import LungCrop
from cxrfed.common.errors import Failure
from cxrfed.common.models.predictor import Predictor
from cxrfed.common.task.calls import Calls

OPSET = 14  # the oldest in which PyTorch writes attention


def answers(calls: Calls) -> list[str]:
    """What `prediction` numbers: the classes that have probabilities, and then any other call."""
    return list(dict.fromkeys([*calls.task.names, *calls.names]))


def _logsumexp(values: Tensor, dim: int) -> Tensor:
    return values.amax(dim) + (values - values.amax(dim, keepdim=True)).exp().sum(dim).log()


def _log_softmax(values: Tensor, dim: int) -> Tensor:
    # OpenCV knows the usual spelling, and puts its own form back.
    top = values.amax(dim, keepdim=True)
    return values - (top + (values - top).exp().sum(dim, keepdim=True).log())


def _softplus(values: Tensor) -> Tensor:
    return values.relu() + (1 + (-values.abs()).exp()).log()


class _SpelledOut(TorchFunctionMode):
    """Some runtimes' own forms of these overflow, and give NaN for a film that the model is very sure of."""

    _FORMS: ClassVar[dict[Any, Any]] = {
        Tensor.log_softmax: _log_softmax,
        Tensor.logsumexp: _logsumexp,
        nn.functional.softplus: _softplus,
    }

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._FORMS.get(function, function)(*args, **(kwargs or {}))


class _Whole(nn.Module):
    def __init__(self, model: Predictor) -> None:
        super().__init__()
        self.model, self.network, self._answers = model, model.network, answers(model.calls)
        self.places = nn.Buffer(torch.tensor([float(self._answers.index(name)) for name in model.calls.names]))
        task, preprocessing = model.spec.task, model.spec.preprocessing
        self.named = nn.Buffer(torch.eye(len(task.classes))[:, list(task.named)])
        self.crop = LungCrop(preprocessing) if preprocessing.lungs else nn.Identity()

    def forward(self, films: Tensor, passed: Tensor) -> tuple[Tensor, Tensor]:
        cropped = self.crop(films)
        logits = [stage(cropped) for stage in self.network.stages]
        with _SpelledOut():
            scores = self.model.from_logits(logits)
            chosen = self.model.choose(scores)
        # A runtime that runs on after the guard has failed gets NaN, and an index past the last answer.
        probabilities = scores.exp() @ self.named * passed / passed
        prediction = (self.places[chosen] + (1 - passed) * len(self._answers)).long()
        return probabilities, prediction if len(self.model.spec.task.topics) > 1 else prediction.reshape(-1)


def _traced(model: Predictor) -> bytes:
    """By PyTorch's older exporter, which is several times quicker and writes the operators that old runtimes know."""
    preprocessing, file = model.spec.preprocessing, io.BytesIO()
    free_axes = {0: "batch", 2: "height", 3: "width"} if preprocessing.lungs else {0: "batch"}
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                _Whole(model).eval(),
                (torch.zeros(2, 1, preprocessing.side, preprocessing.side), torch.ones(1, 1)),
                file,  # type: ignore[arg-type]
                input_names=["films", "passed"],
                output_names=["probabilities", "prediction"],
                dynamic_axes={"films": free_axes, "probabilities": {0: "batch"}, "prediction": {0: "batch"}},
                opset_version=OPSET,
                dynamo=False,
            )
    except RuntimeError as error:
        raise Failure(
            f"{model.spec.backbone}: PyTorch cannot write this backbone as ONNX. Train another one."
        ) from error
    return file.getvalue()


def _folded(traced: bytes) -> ModelProto:
    """With all that does not depend on a film worked out, since OpenCV can work out little of it."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.log_severity_level = 3
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "folded.onnx"))
        onnxruntime.InferenceSession(traced, options, ["CPUExecutionProvider"])
        proto = onnx.load(options.optimized_model_filepath)
    # It declares its own operator sets too, but uses none of them at this level.
    del proto.opset_import[:]
    proto.opset_import.append(helper.make_opsetid("", OPSET))
    return onnx.shape_inference.infer_shapes(proto)


def _unshare_constants(graph: GraphProto) -> None:
    """OpenCV takes a constant for an extra input if another kind of step has used it before."""
    constants, uses = {each.name: each for each in graph.initializer}, Counter[str]()
    for node in graph.node:
        for place, name in enumerate(node.input):
            uses[name] += 1
            if name in constants and uses[name] > 1:
                graph.initializer.append(constants[name])
                graph.initializer[-1].name = node.input[place] = f"{name}/use_{uses[name]}"


def _cast_booleans(graph: GraphProto) -> None:
    """OpenCV cannot read a constant of booleans."""
    for constant in graph.initializer:
        if constant.data_type == TensorProto.BOOL:
            name = constant.name
            constant.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(constant).astype(np.float32), f"{name}/01"))
            graph.node.insert(0, helper.make_node("Cast", [constant.name], [name], to=TensorProto.BOOL))


def _state_shapes(graph: GraphProto) -> None:
    """OpenCV misplaces the batch in Unsqueeze, and adds an axis in Gather. A Reshape puts either right."""
    shapes = {each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in graph.value_info}
    for place, node in reversed(list(enumerate(graph.node))):
        name = node.output[0]
        batch, *rest = shapes.get(name) or [1]
        if node.op_type == "ArgMax" and not batch and not rest:
            # It can lose a result that has one axis. The Reshape after the next Gather drops the second again.
            next(each for each in node.attribute if each.name == "keepdims").i = 1
        if node.op_type in ("Unsqueeze", "Gather") and not batch and all(rest):
            graph.initializer.append(numpy_helper.from_array(np.array([-1, *rest], np.int64), f"{name}/shape"))
            node.output[0] = f"{name}/unshaped"
            graph.node.insert(place + 1, helper.make_node("Reshape", [node.output[0], f"{name}/shape"], [name], name))
    del graph.value_info[:]


def _unname_sides(graph: GraphProto) -> None:
    """OpenCV leaves pooling out of its shapes if a free height or width has a name."""
    for axis in graph.input[0].type.tensor_type.shape.dim[2:]:
        if axis.dim_param:
            axis.Clear()


def as_onnx(model: Predictor) -> ModelProto:
    proto = _folded(_traced(model))
    for mend in (_unshare_constants, _cast_booleans, _state_shapes, _unname_sides):
        mend(proto.graph)
    add_guard(proto.graph, "films", "passed")
    return proto
