"""Finds the bfloat16 and the 8-bit floats in a model, where its graph, which has them as float32, cannot tell."""

import onnx
from onnx import helper

from ...formats.onnx_order import all_graphs
from ..ir.dtypes import SMALL_FLOATS

_KINDS = {helper.np_dtype_to_tensor_dtype(dtype) for dtype in SMALL_FLOATS}


def types_in(model: onnx.ModelProto) -> set[int]:
    """Returns the types of a model's inputs and constants, and those that its nodes convert to."""
    found = {value.type.tensor_type.elem_type for value in model.graph.input}
    for graph in all_graphs(model):
        found.update(tensor.data_type for tensor in getattr(graph, "initializer", ()))
        for item in (item for node in graph.node for item in node.attribute):
            found.add(item.i if item.name in ("to", "dtype", "output_dtype") else item.t.data_type)
    return found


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
