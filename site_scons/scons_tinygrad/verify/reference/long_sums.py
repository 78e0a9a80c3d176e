"""Finds the sums and means of many terms, and has onnxruntime add those in float64.

In float32 its running sum drifts, further than an artifact's, which adds in stretches.
"""

import math
from collections import Counter

from onnx import GraphProto, NodeProto, TensorProto

from . import editing

_MARK = "scons-tinygrad/long sum"
_SUMS = ("GlobalAveragePool", "ReduceMean", "ReduceSum")
_MOST_IN_A_SHORT_SUM = 4096
_OPSET_WHERE_MEAN_TAKES_INPUTS = 18


def mark(graph: GraphProto, varying: set[str]) -> None:
    """Marks the long sums, while the graph still has its shapes. One whose length they do not show counts as long."""
    declared = {value.name: value.type.tensor_type for value in (*graph.input, *graph.output, *graph.value_info)}

    def sides(name: str) -> Counter[int | str]:
        return Counter(dim.dim_value or dim.dim_param for dim in declared[name].shape.dim)

    for node in graph.node:
        terms, result = [*node.input, ""][0], node.output[0]
        if node.op_type not in _SUMS or result not in varying or not declared.keys() >= {terms, result}:
            continue
        summed = list((sides(terms) - sides(result)).elements())
        is_known = declared[terms].HasField("shape") and all(isinstance(side, int) for side in summed)
        is_short = is_known and math.prod(map(int, summed)) <= _MOST_IN_A_SHORT_SUM
        if declared[terms].elem_type in (TensorProto.FLOAT, *editing.HALVES) and not is_short:
            node.doc_string = _MARK


def is_marked(node: NodeProto) -> bool:
    return node.doc_string == _MARK


def add_in_doubles(graph: GraphProto, opset: int) -> None:
    """Rewrites the marked sums. The graph's halves must have been widened to float32."""
    if any(map(is_marked, graph.node)):
        _InDoubles(opset).apply(graph)


class _InDoubles(editing.Rewrite):
    def __init__(self, opset: int) -> None:
        super().__init__()
        self._opset = opset

    def rewrite(self, node: NodeProto) -> None:
        if not is_marked(node):
            self.keep(node)
            return
        wide = self.emit("Cast", node.input[0], to=TensorProto.DOUBLE)
        result, node.output[0] = node.output[0], self.fresh_name()
        if node.op_type != "GlobalAveragePool":
            node.input[0] = wide
            self.keep(node)
            self.emit("Cast", node.output[0], to=TensorProto.FLOAT, into=result)
            return
        self.keep(node)  # onnxruntime has it only for float32, so it gives no more than the shape
        rows = self.emit("Reshape", wide, self.constant([0, 0, -1], TensorProto.INT64))
        if self._opset < _OPSET_WHERE_MEAN_TAKES_INPUTS:
            means = self.emit("ReduceMean", rows, axes=[2])
        else:
            means = self.emit("ReduceMean", rows, self.constant([2], TensorProto.INT64))
        narrow = self.emit("Cast", means, to=TensorProto.FLOAT)
        self.emit("Reshape", narrow, self.emit("Shape", node.output[0]), into=result)
