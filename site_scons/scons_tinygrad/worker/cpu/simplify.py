"""Restates operators in the few that have kernels, and folds scales such as batch norms into weights."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..graph.ir import Graph, Node, Type


class _Rewriter:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []

    def emit(
        self, op: str, *inputs: str | np.ndarray | float, shape: Sequence[int] | None = None, **attributes: Any
    ) -> str:
        graph = self.graph
        names = [
            value
            if isinstance(value, str)
            else graph.constant(value if isinstance(value, np.ndarray) else np.float32(value))
            for value in inputs
        ]
        name = graph.fresh_name()
        graph.types[name] = Type(
            np.broadcast_shapes(*map(graph.shape, names)) if shape is None else tuple(shape), np.dtype(np.float32)
        )
        self.nodes.append(Node(op, names, [name], attributes))
        return name

    def reshape(self, name: str, shape: Sequence[int]) -> str:
        if name in self.graph.constants:
            return self.graph.constant(self.graph.constants[name].reshape(shape))
        return self.emit("Reshape", name, shape=shape)

    def per_channel(self, name: str, rank: int) -> str:
        return self.reshape(name, (self.graph.types[name].size, *[1] * (rank - 2)))

    def transposed(self, name: str) -> str:
        if name in self.graph.constants:
            return self.graph.constant(self.graph.constants[name].T)
        return self.emit("Transpose", name, shape=self.graph.shape(name)[::-1])

    def reduce(self, kind: str, name: str, axes: Sequence[int]) -> str:
        shape = self.graph.shape(name)
        axes = sorted({axis % len(shape) for axis in axes})
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        total = self.emit("Reduce", name, shape=kept, kind="max" if kind == "max" else "sum", axes=axes)
        return self.emit("Mul", total, math.prod(kept) / math.prod(shape)) if kind == "mean" else total

    def normalized(self, name: str, axes: Sequence[int], epsilon: float) -> str:
        centred = self.emit("Sub", name, self.reduce("mean", name, axes))
        variance = self.reduce("mean", self.emit("Mul", centred, centred), axes)
        return self.emit(
            "Mul", centred, self.emit("Reciprocal", self.emit("Sqrt", self.emit("Add", variance, epsilon)))
        )


def _conv(rewriter: _Rewriter, node: Node) -> str | None:
    if not node.input(2):
        return None
    shape = rewriter.graph.shape(node.output)
    product = rewriter.emit("Conv", *node.inputs[:2], shape=shape, **node.attributes)
    return rewriter.emit("Add", product, rewriter.per_channel(node.inputs[2], len(shape)))


def _gemm(rewriter: _Rewriter, node: Node) -> str | None:
    settings = node.attributes
    if len(rewriter.graph.shape(node.output)) != 2:
        return None
    left, right = (
        rewriter.transposed(name) if settings.get(flag) else name
        for name, flag in zip(node.inputs, ("transA", "transB"))
    )
    result = rewriter.emit("MatMul", left, right, shape=rewriter.graph.shape(node.output))
    if settings.get("alpha", 1) != 1:
        result = rewriter.emit("Mul", result, settings["alpha"])
    if node.input(2) and settings.get("beta", 1):
        bias = (
            node.inputs[2] if settings.get("beta", 1) == 1 else rewriter.emit("Mul", node.inputs[2], settings["beta"])
        )
        result = rewriter.emit("Add", result, bias)
    return result


def _batch_norm(rewriter: _Rewriter, node: Node) -> str | None:
    graph = rewriter.graph
    if node.attributes.get("training_mode") or not all(
        name in graph.constants and len(graph.shape(name)) == 1 for name in node.inputs[1:]
    ):
        return None
    shape = (-1, *[1] * (len(graph.shape(node.output)) - 2))
    scale, bias, mean, variance = (graph.constants[name].astype(np.float64).reshape(shape) for name in node.inputs[1:])
    factor = scale / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return rewriter.emit(
        "Add",
        rewriter.emit("Mul", node.inputs[0], factor.astype(np.float32)),
        (bias - mean * factor).astype(np.float32),
    )


def _layer_norm(rewriter: _Rewriter, node: Node) -> str:
    rank = len(rewriter.graph.shape(node.output))
    axes = range(node.attributes.get("axis", -1) % rank, rank)
    scaled = rewriter.emit(
        "Mul", rewriter.normalized(node.inputs[0], axes, node.attributes.get("epsilon", 1e-5)), node.inputs[1]
    )
    return rewriter.emit("Add", scaled, node.inputs[2]) if node.input(2) else scaled


def _instance_norm(rewriter: _Rewriter, node: Node) -> str:
    rank = len(rewriter.graph.shape(node.output))
    normalized = rewriter.normalized(node.inputs[0], range(2, rank), node.attributes.get("epsilon", 1e-5))
    scale, bias = (rewriter.per_channel(name, rank) for name in node.inputs[1:])
    return rewriter.emit("Add", rewriter.emit("Mul", normalized, scale), bias)


def _softmax(rewriter: _Rewriter, node: Node) -> str:
    axes = [node.attributes.get("axis", -1)]
    powers = rewriter.emit("Exp", rewriter.emit("Sub", node.inputs[0], rewriter.reduce("max", node.inputs[0], axes)))
    return rewriter.emit("Mul", powers, rewriter.emit("Reciprocal", rewriter.reduce("sum", powers, axes)))


def _reduction(rewriter: _Rewriter, node: Node) -> str | None:
    graph, source = rewriter.graph, node.inputs[0]
    rank = len(graph.shape(source))
    if (
        not rank
        or node.attributes.get("noop_with_empty_axes")
        or (node.input(1) and node.inputs[1] not in graph.constants)
    ):
        return None
    axes = range(2, rank) if "Global" in node.op else graph.argument(node, 1, "axes") or range(rank)
    if node.op == "ReduceL2":
        result = rewriter.emit("Sqrt", rewriter.reduce("sum", rewriter.emit("Mul", source, source), axes))
    else:
        result = rewriter.reduce(
            "max" if "Max" in node.op else "sum" if node.op == "ReduceSum" else "mean", source, axes
        )
    return (
        result
        if graph.shape(result) == graph.shape(node.output)
        else rewriter.reshape(result, graph.shape(node.output))
    )


def _power(rewriter: _Rewriter, node: Node) -> str | None:
    graph, (base, exponent) = rewriter.graph, node.inputs
    if (
        exponent not in graph.constants
        or graph.types[exponent].size != 1
        or graph.shape(base) != graph.shape(node.output)
    ):
        return None
    if graph.constants[exponent].item() not in (2, 3):
        return None
    square = rewriter.emit("Mul", base, base)
    return square if graph.constants[exponent].item() == 2 else rewriter.emit("Mul", square, base)


def _clip(rewriter: _Rewriter, node: Node) -> str:
    bounds = [
        node.input(1) or node.attributes.get("min", -math.inf),
        node.input(2) or node.attributes.get("max", math.inf),
    ]
    return rewriter.emit("Clip", node.inputs[0], *bounds, shape=rewriter.graph.shape(node.output))


def _chain(rewriter: _Rewriter, node: Node) -> str:
    result = node.inputs[0]
    for name in node.inputs[1:]:
        result = rewriter.emit("Add" if node.op == "Sum" else node.op, result, name)
    return result if node.inputs[1:] else rewriter.emit("Cast", result)


def _gelu(rewriter: _Rewriter, node: Node) -> str | None:
    return rewriter.emit("TanhGelu", node.inputs[0]) if node.attributes.get("approximate") == "tanh" else None


# A rewrite's last node gives the result. It returns None to keep the node.
_REWRITES: dict[str, Callable[[_Rewriter, Node], str | None]] = {
    "Conv": _conv,
    "Gemm": _gemm,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": _instance_norm,
    "Softmax": _softmax,
    "Pow": _power,
    "Clip": _clip,
    "Gelu": _gelu,
    **dict.fromkeys(("Sum", "Max", "Min"), _chain),
    **dict.fromkeys(
        ("ReduceSum", "ReduceMean", "ReduceMax", "ReduceL2", "GlobalAveragePool", "GlobalMaxPool"), _reduction
    ),
}


def is_float(graph: Graph, name: str) -> bool:
    return graph.types[name].dtype in (np.float32, np.float16)


def simplify(graph: Graph) -> None:
    rewriter = _Rewriter(graph)
    for node in graph.nodes:
        plain = (
            not node.domain
            and not any(node.outputs[1:])
            and node.output
            and all(graph.types[name].size for name in node.inputs if name)
        )
        if plain and node.op in _REWRITES and is_float(graph, node.output) and _REWRITES[node.op](rewriter, node):
            rewriter.nodes[-1].outputs = [node.output]
        else:
            rewriter.nodes.append(node)
    graph.nodes = rewriter.nodes
    _fold_scales(graph)
    graph.drop_unused()


def _fold_scales(graph: Graph) -> None:
    """(x * W + b) * s + c becomes x * (W s) + (b s + c). Half-precision weights stay as they are: W s would round."""
    consumers, exported = graph.consumers(), set(graph.outputs.values())

    def only_use(name: str, op: str, channel_axis: int) -> tuple[Node, np.ndarray] | None:
        """The one node that reads a tensor, if it is `op` with a constant per channel."""
        if len(consumers[name]) != 1 or name in exported or (node := consumers[name][0]).op != op:
            return None
        constant = graph.constants.get(node.inputs[node.inputs[0] == name])
        if constant is None or graph.shape(node.output) != graph.shape(name) or not np.isfinite(constant).all():
            return None
        return (
            (node, constant)
            if constant.size in (1, constant.shape[channel_axis] if constant.ndim >= -channel_axis else 1)
            else None
        )

    for node in graph.nodes:
        weights = graph.constants.get(node.input(1))
        if node.op != "Conv" or weights is None or weights.dtype != np.float32:
            continue
        axis = 1 - weights.ndim
        biased = only_use(node.output, "Add", axis)
        if scaled := only_use(biased[0].output if biased else node.output, "Mul", axis):
            scale_node, scale = scaled
            node.inputs[1] = graph.constant(weights * scale.reshape(-1, *[1] * (weights.ndim - 1)))
            if biased:
                scale_node.op, scale_node.inputs = "Add", [node.output, graph.constant(biased[1] * scale)]
            else:
                scale_node.op, scale_node.inputs = "Cast", [node.output]
