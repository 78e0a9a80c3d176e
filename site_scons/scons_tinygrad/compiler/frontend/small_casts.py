"""Finds the bfloat16 and the 8-bit floats in a model, where its graph, which has them as float32, cannot tell."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import helper

from ...formats.onnx_order import all_graphs, branches, name_of
from ..ir.dtypes import FLOAT, SMALL_FLOATS

_KINDS = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in SMALL_FLOATS}
_BFLOAT = onnx.TensorProto.BFLOAT16
_NAMING_A_TYPE = ("to", "dtype", "output_dtype")


def types_in(model: onnx.ModelProto) -> set[int]:
    """Returns the types of a model's inputs and constants, and those that its nodes convert to."""
    found = {value.type.tensor_type.elem_type for value in model.graph.input}
    for graph in all_graphs(model):
        found.update(tensor.data_type for tensor in getattr(graph, "initializer", ()))
        for item in (item for node in graph.node for item in node.attribute):
            found.add(_type_in(item))
    return found


def _type_in(attribute: onnx.AttributeProto) -> int:
    return int(attribute.i if attribute.name in _NAMING_A_TYPE else attribute.t.data_type)


class BfloatNodes:
    """Follows the importer, and collects the names of the nodes that read a tensor of bfloat16."""

    def __init__(self) -> None:
        self._tensors, self._readers, self._others = set[str](), set[str](), set[str]()

    @property
    def names(self) -> frozenset[str]:
        return frozenset(self._readers - self._others)

    def enter(self, graph: onnx.GraphProto) -> None:
        self._tensors.update(own.name for own in graph.initializer if own.data_type == _BFLOAT)
        declared = (*graph.input, *graph.value_info)
        self._tensors.update(own.name for own in declared if own.type.tensor_type.elem_type == _BFLOAT)

    def follow(self, node: onnx.NodeProto, inputs: Sequence[Any], results: Sequence[Any]) -> None:
        """A result has the type that an attribute names, or else that of the first float among the inputs."""
        (self._others if self._tensors.isdisjoint(node.input) else self._readers).add(name_of(node))
        floats = [name for name, x in zip(node.input, inputs) if getattr(x, "dtype", None) == FLOAT]
        sources = (list(node.input[1:]) if node.op_type == "CastLike" else floats[:1]) * len(node.output)
        for branch in branches(node):
            sources = [own.name for own in branch.output][-len(node.output) :]
        named = set(filter(None, map(_type_in, node.attribute)))
        for place, (name, result) in enumerate(zip(node.output, results)):
            is_one = _BFLOAT in named if named else not self._tensors.isdisjoint(sources[place : place + 1])
            if name and is_one and getattr(result, "dtype", None) == FLOAT:
                self._tensors.add(name)

    def pass_over(self, node: onnx.NodeProto) -> None:
        """A function's node has other tensors in each call, so it stays in float32."""
        self._others.add(name_of(node))


def with_named_casts(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns the model with a Cast for each CastLike to a small float, so that it rounds."""
    has_any = any(node.op_type == "CastLike" for graph in all_graphs(model) for node in graph.node)
    if not has_any or _KINDS.isdisjoint(types_in(model)):
        return model
    from onnx import inliner

    model = onnx.shape_inference.infer_shapes(inliner.inline_local_functions(model) if model.functions else model)
    graphs, kinds = [graph for graph in all_graphs(model) if isinstance(graph, onnx.GraphProto)], dict[str, int]()
    for graph in graphs:
        kinds |= {own.name: own.type.tensor_type.elem_type for own in (*graph.value_info, *graph.input, *graph.output)}
        kinds |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    for node in (node for graph in graphs for node in graph.node):
        if node.op_type == "CastLike" and kinds.get(node.input[-1]) in _KINDS:
            node.op_type = "Cast"
            node.attribute.append(helper.make_attribute("to", kinds[node.input.pop()]))
    return model
