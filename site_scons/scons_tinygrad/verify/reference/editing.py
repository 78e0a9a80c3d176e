"""What the rewrites of a reference's ONNX graph share."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from ...formats.onnx_cut import SELECTORS
from ...formats.onnx_order import branches

HALVES = (TensorProto.FLOAT16,)
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, *HALVES)
TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype", "softmax_precision", "stash_type")


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for branch in branches(node):
            yield from all_graphs(branch)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Each node comes after those that it reads from, its own branches included."""
    for node in graph.node:
        for branch in branches(node):
            yield from all_nodes(branch)
        yield node


def operands(node: NodeProto) -> list[str]:
    """What a node reads, counting its branches' results."""
    return [*filter(None, node.input), *(value.name for branch in branches(node) for value in branch.output)]


def varying_tensors(graph: GraphProto, inputs: Iterable[str]) -> set[str]:
    """Those that depend on the inputs' values. The rest are the same in every call."""
    varying = {*inputs, *(value.name for branch in list(all_graphs(graph))[1:] for value in branch.input)}
    for node in all_nodes(graph):
        if node.op_type not in ("Shape", "Size") and varying.intersection(operands(node)):
            varying.update(filter(None, node.output))
    return varying


def of_varying_size(graph: GraphProto, varying: set[str]) -> set[str]:
    """Those whose shapes noise may change."""
    found: set[str] = set()
    for node in all_nodes(graph):
        sizes = node.input if node.op_type in ("If", "Range") else node.input[1:] if node.op_type == "Slice" else []
        sizes = node.input[2:] if node.op_type == "Resize" else sizes
        if (
            node.op_type in (*SELECTORS, "Loop", "Unique")
            or varying.intersection(sizes)
            or found.intersection(operands(node))
        ):
            found.update(varying.intersection(node.output))
    return found


def reaching_outputs(graph: GraphProto, blocks: Callable[[str], bool]) -> set[str]:
    """The tensors with a path to an output that has no operator on it which `blocks`."""
    found = {value.name for value in graph.output}
    for node in reversed(list(all_nodes(graph))):
        if not blocks(node.op_type) and found.intersection(node.output):
            found.update(operands(node))
    return found


class Rewrite:
    """Copies a graph and its branches node by node. A subclass says what stands for each node."""

    def __init__(self) -> None:
        self.types: dict[str, int] = {}  # as the model declares them, whatever a rewrite has widened
        self.graph = GraphProto()
        self.depth = -1
        self._nodes: list[NodeProto] = []
        self._numbers = itertools.count()

    def rewrite(self, node: NodeProto) -> None:
        raise NotImplementedError

    def begin(self) -> None:
        """Runs before a graph's first node."""

    def end(self, owner: NodeProto | None) -> None:
        """Runs after its last. The owner is the node that it is a branch of."""

    def apply(self, graph: GraphProto, owner: NodeProto | None = None) -> None:
        outer = self.graph, self._nodes
        self.graph, self._nodes, self.depth = graph, [], self.depth + 1
        for value in (*graph.value_info, *graph.input, *graph.output):
            self.types[value.name] = value.type.tensor_type.elem_type or self.types.get(value.name, 0)
        self.types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
        self.begin()
        for node in graph.node:
            for branch in branches(node):
                self.apply(branch, node)
            self.rewrite(node)
        self.end(owner)
        graph.ClearField("node")
        graph.node.extend(self._nodes)
        (self.graph, self._nodes), self.depth = outer, self.depth - 1

    @contextlib.contextmanager
    def branch(self) -> Iterator[GraphProto]:
        """A new graph, which gets the nodes that are made inside."""
        outer = self.graph, self._nodes
        self.graph, self._nodes = GraphProto(name=self.fresh_name()), []
        yield self.graph
        self.graph.node.extend(self._nodes)
        self.graph, self._nodes = outer

    def fresh_name(self) -> str:
        return f"scons-tinygrad/{type(self).__name__}/{next(self._numbers)}"

    def keep(self, node: NodeProto) -> None:
        self._nodes.append(node)

    def emit(self, op: str, *inputs: str, into: str = "", **attributes: Any) -> str:
        result = into or self.fresh_name()
        self.keep(helper.make_node(op, inputs, [result], **attributes))
        return result

    def constant(self, value: float | list[int], kind: int = TensorProto.FLOAT) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(kind))
        return self.emit("Constant", value=onnx.numpy_helper.from_array(array))

    def declare(self, name: str, kind: int) -> str:
        self.types[name] = kind
        self.graph.value_info.append(helper.make_tensor_value_info(name, kind, None))
        return name
