"""Makes a NaN the largest and the least of all in the reference, as it is in an artifact.

onnxruntime's pools and reductions pass over a NaN, or keep it, by where it lies. Its pools also pad with the lowest
finite number, which wins in a window that is all -inf. The nodes that mend this come after the noise has been planned,
so they add none and widen no limit.
"""

import math

from onnx import GraphProto, NodeProto, TensorProto, helper

from . import editing

_MARK = "scons-tinygrad/keeps NaN in type "
# Each operator, with the one that finds whether any of the same elements is flagged.
_ANY = {"MaxPool": "MaxPool", "GlobalMaxPool": "GlobalMaxPool", "ReduceMax": "ReduceMax", "ReduceMin": "ReduceMax"}


def mark(graph: GraphProto, varying: set[str]) -> None:
    """Runs before any noise is added, while the graph declares the model's own types. Only `varying` is widened."""
    for inner in editing.all_graphs(graph):  # two branches may use one name for tensors of different types
        kinds = {value.name: value.type.tensor_type.elem_type for value in (*inner.output, *inner.value_info)}
        for node in (node for node in inner.node if node.op_type in _ANY and not node.domain):
            if (kind := kinds.get(node.output[0], 0)) in editing.FLOATS:
                is_widened = kind in editing.HALVES and node.output[0] in varying
                node.doc_string = f"{_MARK}{TensorProto.FLOAT if is_widened else kind}"


def keep_in_extremes(graph: GraphProto) -> None:
    if any(node.doc_string.startswith(_MARK) for node in editing.all_nodes(graph)):
        _KeepNan().apply(graph)


class _KeepNan(editing.Rewrite):
    """It uses only operators that every opset from 7 on has, which IsNaN and Where are not."""

    def rewrite(self, node: NodeProto) -> None:
        if not node.doc_string.startswith(_MARK):
            self.keep(node)
            return
        results, node.output[:] = list(node.output), [self.fresh_name() for name in node.output if name]
        self.keep(node)
        x = self.emit("Cast", node.input[0], to=TensorProto.FLOAT)
        is_number = self.emit("Or", self.emit("Greater", x, self.constant(-1)), self.emit("Less", x, self.constant(1)))
        flags = self.emit("Cast", self.emit("Not", is_number), to=TensorProto.FLOAT)
        kind = int(node.doc_string.removeprefix(_MARK))
        if is_pool := node.op_type.endswith("Pool"):
            # A flag is then 1 for NaN, 0 for -inf, and a half for any other number.
            is_above = self.emit("Greater", node.input[0], self.constant(-math.inf, kind))
            halves = self.emit("Mul", self.emit("Cast", is_above, to=TensorProto.FLOAT), self.constant(0.5))
            flags = self.emit("Add", flags, halves)
        found = [self.fresh_name() for _ in node.output]
        search = helper.make_node(_ANY[node.op_type], [flags, *node.input[1:]], found)
        search.attribute.extend(node.attribute)
        self.keep(search)
        has_nan = self.emit("Greater", search.output[0], self.constant(0.5))
        is_clean = self.emit("Cast", self.emit("Not", has_nan), to=kind)
        factor, is_mended = self.emit("Div", is_clean, is_clean), has_nan  # the factor is 1 or NaN
        if is_pool:
            has_any = self.emit("Greater", search.output[0], self.constant(0))
            factor = self.emit("Div", factor, self.emit("Cast", has_any, to=kind))  # or else infinite
            is_mended = self.emit("Or", has_nan, self.emit("Not", has_any))
        self.emit("Mul", node.output[0], factor, into=results[0])
        if any(results[1:]):
            moves = self.emit("Sub", search.output[1], node.output[1])
            moves = self.emit("Mul", moves, self.emit("Cast", is_mended, to=TensorProto.INT64))
            self.emit("Add", node.output[1], moves, into=results[1])
