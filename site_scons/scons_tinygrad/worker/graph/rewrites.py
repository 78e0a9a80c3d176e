"""Operators that we state in simpler ones, because tinygrad lacks them or gives them another meaning.

A rewrite returns the names of the node's results, or None to keep the node.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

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
    if node.input(2) and graph.constants.get(node.inputs[2], True):
        raise Error(f"{node} is in training mode, which is random. Export the model for inference.")
    return [node.inputs[0], graph.constant(np.broadcast_to(True, graph.shape(node.inputs[0])))]


def _flattening_softmax(importer: Importer, node: Node) -> list[str] | None:
    """Before opset 13 these work on all the axes from `axis` on, not on that one."""
    if node.version >= 13:
        return None
    shape, axis = importer.graph.shape(node.inputs[0]), node.attributes.get("axis", 1)
    rows = importer.reshape(node.inputs[0], math.prod(shape[:axis]), math.prod(shape[axis:]))
    return [importer.reshape(importer.emit(node.op, rows, axis=1), *shape)]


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


REWRITES: dict[str, Callable[[Importer, Node], list[str] | None]] = {
    "Constant": _constant,
    "Identity": lambda _, node: node.inputs,
    "Shape": _shape,
    "Size": _size,
    "Dropout": _dropout,
    **dict.fromkeys(("Resize", "Upsample"), _old_resize),
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), _flattening_softmax),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div", "Pow"), _old_broadcast),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), recurrent.unroll),
}
