"""Makes the widened model, in which every tensor of bfloat16 or of an 8-bit float is a float32 with the same values.

onnxruntime computes little in these types. It still does the rounding: a node that makes one keeps its type, and is
followed by a Cast back to float32.
"""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import GraphProto, NodeProto, TensorProto, helper

from ...formats.onnx_order import needed_in_order, reads
from . import editing

_BIAS = 5  # among the inputs of a MatMulNBits
_BFLOAT = TensorProto.BFLOAT16
_OF_8_BITS = (TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ)
SMALL_FLOATS = (_BFLOAT, *_OF_8_BITS)
_OF_4_BITS = (TensorProto.INT4, TensorProto.UINT4)
# The places of the inputs that must have the type of the levels.
_LEVELS = {"DequantizeLinear": (0, 2), "QuantizeLinear": (2,), "GatherBlockQuantized": (0,)}


def widen(model: onnx.ModelProto, weights: dict[str, np.ndarray]) -> None:
    """Rewrites a model whose types have been inferred, and the weights that it is fed."""
    if any(node.op_type == "MatMulNBits" for node in editing.all_nodes(model.graph)):
        _PlainProducts().apply(model.graph)
    graphs = list(editing.all_graphs(model.graph))
    kinds = {declared.elem_type for graph in graphs for declared in _declarations(graph)}
    kinds |= {tensor.data_type for graph in graphs for tensor in graph.initializer}
    if not kinds.isdisjoint(SMALL_FLOATS):
        _Widen().apply(model.graph)
        for declared in (own for graph in editing.all_graphs(model.graph) for own in _declarations(graph)):
            declared.elem_type = TensorProto.FLOAT if declared.elem_type in SMALL_FLOATS else declared.elem_type
        for name, array in weights.items():
            if helper.np_dtype_to_tensor_dtype(array.dtype) == _BFLOAT:
                weights[name] = array.astype(np.float32)
    has_blocks = any(item.name == "block_size" and item.i for node in model.graph.node for item in node.attribute)
    if has_blocks or not kinds.isdisjoint((*_OF_8_BITS, *_OF_4_BITS)):
        _put_off_constants(model.graph, weights)


def tensors_of_bfloat16(top: GraphProto) -> set[str]:
    found = set[str]()
    for graph in editing.all_graphs(top):
        declared = (*graph.input, *graph.output, *graph.value_info)
        found.update(own.name for own in declared if own.type.tensor_type.elem_type == _BFLOAT)
        found.update(own.name for own in graph.initializer if own.data_type == _BFLOAT)
    return found


def _declarations(graph: GraphProto) -> Iterator[onnx.TypeProto.Tensor]:
    for value in (*graph.input, *graph.output, *graph.value_info):
        declared = value.type
        while (kind := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
            declared = getattr(declared, kind).elem_type
        if kind == "tensor_type":
            yield declared.tensor_type


def _put_off_constants(graph: GraphProto, weights: dict[str, np.ndarray]) -> None:
    """Moves each node on constants to just before its first reader, so that few weights are widened at a time."""
    known, of_constants, others = {"", *weights, *(own.name for own in graph.initializer)}, [], []
    for node in graph.node:
        if known.issuperset(reads(node)):
            known.update(node.output)
            of_constants.append(node)
        else:
            others.append(node)
    ordered = needed_in_order([*others, *of_constants], [value.name for value in graph.output])
    graph.ClearField("node")
    graph.node.extend(ordered)


def _as_floats(tensor: TensorProto) -> None:
    tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor).astype(np.float32), tensor.name))


class _PlainProducts(editing.Rewrite):
    """Keeps a MatMulNBits from rounding its activations, and adds its bias apart, as it refuses a noisy one."""

    def rewrite(self, node: NodeProto) -> None:
        self.keep(node)
        if node.op_type != "MatMulNBits":
            return
        for attribute in (own for own in node.attribute if own.name == "accuracy_level"):
            attribute.i = 0
        if any(node.input[_BIAS:]):
            result, node.output[0] = node.output[0], self.declare(self.fresh_name(), self.types.get(node.output[0], 0))
            self.emit("Add", node.output[0], node.input.pop(), into=result)


class _Widen(editing.Rewrite):
    def __init__(self) -> None:
        super().__init__()
        self._stored: dict[str, str] = {}  # the new names of the weights of 8 bits

    def begin(self) -> None:
        for tensor in self.graph.initializer:
            if tensor.data_type == _BFLOAT:
                _as_floats(tensor)
            elif tensor.data_type in _OF_8_BITS:
                name, tensor.name = tensor.name, self.fresh_name()
                self._stored[name] = tensor.name
                self.emit("Cast", tensor.name, to=TensorProto.FLOAT, into=name)

    def rewrite(self, node: NodeProto) -> None:
        kind = self.types.get(node.output[0]) if node.output else None
        for place in _LEVELS.get(node.op_type, ()):
            if place < len(node.input) and (levels := self.types.get(node.input[place])) in _OF_8_BITS:
                name = node.input[place]
                node.input[place] = self._stored.get(name) or self.emit("Cast", name, to=levels, saturate=0)
        if node.op_type == "CastLike" and self.types.get(node.input[1]) in SMALL_FLOATS:
            kind, node.op_type = self.types[node.input.pop()], "Cast"
            node.attribute.append(helper.make_attribute("to", kind))
        if node.op_type == "Cast":
            kind = next(item.i for item in node.attribute if item.name == "to")
        if kind in SMALL_FLOATS and node.op_type in ("Cast", "QuantizeLinear"):
            result, node.output[0] = node.output[0], self.fresh_name()
            self.keep(node)
            self.emit("Cast", node.output[0], to=TensorProto.FLOAT, into=result)
            return
        for attribute in node.attribute:
            if attribute.t.data_type in SMALL_FLOATS:
                _as_floats(attribute.t)
            elif attribute.name in (*editing.TYPE_ATTRIBUTES, "precision") and attribute.i == _BFLOAT:
                attribute.i = TensorProto.FLOAT
        self.keep(node)
