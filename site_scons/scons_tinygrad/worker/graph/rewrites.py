"""Operators that we state in simpler ones, because tinygrad lacks them or gives them another meaning.

A rewrite returns the names of the node's results, or None to keep the node.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np
import onnx

from ...errors import Error
from . import recurrent
from .ir import Node

if TYPE_CHECKING:
    from .importer import Importer


def _constant(importer: Importer, node: Node) -> list[str]:
    ((kind, value),) = node.attributes.items()
    if kind == "sparse_value":
        raise Error(f"{node} is sparse. Export the model with dense weights.")
    dtype = np.float32 if "float" in kind else np.int64 if "int" in kind else None
    return [importer.graph.constant(np.asarray(value, dtype))]


def _shape(importer: Importer, node: Node) -> list[str]:
    shape = importer.graph.shape(node.inputs[0])
    return [importer.integers(*shape[node.attributes.get("start") : node.attributes.get("end")])]


def _size(importer: Importer, node: Node) -> list[str]:
    return [importer.graph.constant(np.int64(importer.graph.types[node.inputs[0]].size))]


def _dropout(importer: Importer, node: Node) -> list[str]:
    graph = importer.graph
    if node.input(2) and (node.inputs[2] not in graph.constants or graph.constants[node.inputs[2]]):
        raise Error(f"{node} is in training mode, which is random. Export the model for inference.")
    return [node.inputs[0], graph.constant(np.broadcast_to(True, graph.shape(node.inputs[0])))]


def _flattening_softmax(importer: Importer, node: Node) -> list[str] | None:
    """Before opset 13 these work on all the axes from `axis` on, not on that one."""

    def along(name: str, axis: int) -> str:
        return (
            _log_softmax(importer, name, axis) if node.op == "LogSoftmax" else importer.emit(node.op, name, axis=axis)
        )

    if node.version >= 13:
        return [along(node.inputs[0], node.attributes.get("axis", -1))]
    shape, axis = importer.graph.shape(node.inputs[0]), node.attributes.get("axis", 1)
    rows = importer.reshape(node.inputs[0], math.prod(shape[:axis]), math.prod(shape[axis:]))
    return [importer.reshape(along(rows, 1), *shape)]


def _log_softmax(importer: Importer, x: str, axis: int) -> str:
    """The largest term, 1, is kept out of the sum, which would round a confident class's log to zero."""
    emit, axes = importer.emit, importer.integers(axis)
    zero, one, half, small = (
        importer.graph.constant(np.array(value, importer.graph.types[x].dtype)) for value in (0, 1, 0.5, 1e-3)
    )
    shifted = emit("Sub", x, emit("ReduceMax", x, axes))
    is_top = emit("Equal", shifted, zero)
    ties = emit("Max", emit("Sub", emit("ReduceSum", emit("Where", is_top, one, zero), axes), one), zero)
    rest = emit("Add", emit("ReduceSum", emit("Where", is_top, zero, emit("Exp", shifted)), axes), ties)
    series = emit("Mul", rest, emit("Sub", one, emit("Mul", rest, half)))
    return emit("Sub", shifted, emit("Where", emit("Less", rest, small), series, emit("Log", emit("Add", rest, one))))


def _old_broadcast(importer: Importer, node: Node) -> list[str] | None:
    """Before opset 7 the second operand may be aligned at `axis`, not at the end."""
    if "broadcast" not in node.attributes:
        return None
    first, second = (importer.graph.shape(name) for name in node.inputs)
    trailing = (
        len(first) - len(second) - node.attributes.get("axis", len(first) - len(second)) % max(len(first), 1)
        if second
        else 0
    )
    return [importer.emit(node.op, node.inputs[0], importer.reshape(node.inputs[1], *second, *[1] * trailing))]


def _old_resize(importer: Importer, node: Node) -> list[str] | None:
    """Upsample, and Resize before opset 11, take no region and use asymmetric coordinates."""
    if node.op == "Resize" and node.version >= 11:
        return None
    scales = node.input(1) or importer.graph.constant(np.array(node.attributes["scales"], np.float32))
    mode = node.attributes.get("mode", "nearest")
    return [
        importer.emit(
            "Resize",
            node.inputs[0],
            "",
            scales,
            mode=mode,
            coordinate_transformation_mode="asymmetric",
            nearest_mode="floor",
        )
    ]


def _cast_like(importer: Importer, node: Node) -> list[str]:
    dtype = onnx.helper.np_dtype_to_tensor_dtype(importer.graph.types[node.inputs[1]].dtype)
    return [importer.emit("Cast", node.inputs[0], to=dtype)]


def _lp_normalization(importer: Importer, node: Node) -> list[str]:
    """A vector of zeros stays zeros."""
    emit, (x,) = importer.emit, node.inputs
    norm = emit(f"ReduceL{node.attributes.get('p', 2)}", x, importer.integers(node.attributes.get("axis", -1)))
    zero = importer.graph.constant(np.zeros((), importer.graph.types[x].dtype))
    return [emit("Where", emit("Equal", norm, zero), zero, emit("Div", x, norm))]


def _dynamic_quantize(importer: Importer, node: Node) -> list[str]:
    """An input of zeros has a scale of 1, and the zero point is that of a range that includes 0."""
    emit, (x,) = importer.emit, node.inputs
    zero, one, top = (importer.graph.constant(np.float32(value)) for value in (0, 1, 255))
    low, high = (emit(bound, emit(f"Reduce{bound}", x, keepdims=0), zero) for bound in ("Min", "Max"))
    scale = emit("Where", emit("Equal", low, high), one, emit("Div", emit("Sub", high, low), top))
    zero_point = emit("Round", emit("Clip", emit("Neg", emit("Div", low, scale)), zero, top))
    levels = emit("Clip", emit("Add", emit("Round", emit("Div", x, scale)), zero_point), zero, top)
    return [emit("Cast", levels, to=onnx.TensorProto.UINT8), scale, emit("Cast", zero_point, to=onnx.TensorProto.UINT8)]


def _conv_integer(importer: Importer, node: Node) -> None:
    """tinygrad would lay a zero point per filter along the last axis."""
    graph = importer.graph
    if node.input(3) and graph.types[node.inputs[3]].size > 1:
        weights, points = (importer.emit("Cast", node.inputs[index], to=onnx.TensorProto.INT32) for index in (1, 3))
        points = importer.reshape(points, -1, *[1] * (len(graph.shape(weights)) - 1))
        node.inputs[1:] = [
            importer.emit("Sub", weights, points),
            node.inputs[2] or graph.constant(np.zeros((), graph.types[node.inputs[0]].dtype)),
        ]
        node.domain = "ai.onnx"  # outside onnx's type rules now, so tinygrad infers the result


def _checked(importer: Importer, node: Node) -> None:
    """Settings that seeded inputs would not expose, on which tinygrad or onnxruntime depart from the standard."""
    settings = node.attributes
    if node.op == "Mod" and not settings.get("fmod") and importer.graph.types[node.inputs[0]].dtype.kind == "f":
        raise Error(f"{node} takes floats with fmod=0, which is unsupported. Export it with fmod=1.")
    if settings.get("reduction", "none") not in ("none", "add", "mul", "max", "min"):
        raise Error(f"{node} has the unsupported reduction {settings['reduction']!r}. Export it with another.")
    if settings.get("ceil_mode") and settings.get("count_include_pad") and max(settings.get("dilations", (1,))) > 1:
        raise Error(
            f"{node} combines dilations, ceil_mode and count_include_pad, on which runtimes differ. "
            "Export it without one."
        )


REWRITES: dict[str, Callable[[Importer, Node], list[str] | None]] = {
    "Constant": _constant,
    "Identity": lambda _, node: node.inputs,
    "Shape": _shape,
    "Size": _size,
    "Dropout": _dropout,
    "CastLike": _cast_like,
    "LpNormalization": _lp_normalization,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "ConvInteger": _conv_integer,
    **dict.fromkeys(("Mod", "ScatterND", "ScatterElements", "AveragePool"), _checked),
    **dict.fromkeys(("Resize", "Upsample"), _old_resize),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _flattening_softmax),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _old_broadcast),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), recurrent.unroll),
}
