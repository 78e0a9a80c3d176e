"""Cuts a model into parts that each start from an artifact's own tensors, and so inherit none of its rounding."""

import copy
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx
from onnx import helper

from ...formats.onnx_cut import SELECTORS
from ...formats.onnx_order import needed_in_order, reads
from . import editing
from .skeleton import Skeleton

# The values of these operators' inputs, from the given place on, decide the size of the result.
_SIZED_BY = {
    **dict.fromkeys(("ConstantOfShape", "If", "Range", "Unique", *SELECTORS), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile", "TopK"), 1),
}
_PREFIX = "scons-tinygrad/given/"


def input_for(tensor: str) -> str:
    """The name of the input that stands for a tensor in the nodes that read it."""
    return _PREFIX + tensor


def tensors_read_by(part: Skeleton) -> list[str]:
    return [name.removeprefix(_PREFIX) for name in part.inputs if name.startswith(_PREFIX)]


def cut_points(skeleton: Skeleton) -> dict[str, int]:
    """The tensors at which the model can be cut, in the order of the graph, each with its ONNX type.

    An artifact pads a tensor whose size depends on the data, so the reference cannot read its copy of one.
    """
    graph = skeleton.model.graph
    varying = editing.varying_tensors(graph, skeleton.inputs)
    declared = {value.name: value.type.tensor_type for value in (*graph.output, *graph.value_info)}
    resized: set[str] = set()
    for node in graph.node:
        sizes = node.input[_SIZED_BY.get(node.op_type, len(node.input)) :]
        if node.op_type == "Loop" or varying.intersection(sizes) or resized.intersection(reads(node)):
            resized.update(name for name in node.output if name not in declared or not _is_static(declared[name]))
    made = (name for node in graph.node for name in node.output if name in varying and name not in resized)
    return {name: declared[name].elem_type for name in made if name in declared and declared[name].elem_type}


def _is_static(declared: onnx.TypeProto.Tensor) -> bool:
    return declared.HasField("shape") and all(dim.HasField("dim_value") for dim in declared.shape.dim)


def reading(skeleton: Skeleton, given: Mapping[str, np.ndarray], kinds: Mapping[str, int]) -> Skeleton:
    """Each given tensor is still computed, but the nodes that read it get a new input in its place."""
    model = copy.deepcopy(skeleton.model)
    for node in editing.all_nodes(model.graph):
        node.input[:] = [input_for(name) if name in given else name for name in node.input]
    own, weights = model.graph.input[: len(skeleton.inputs)], model.graph.input[len(skeleton.inputs) :]
    added = [helper.make_tensor_value_info(input_for(name), kinds[name], array.shape) for name, array in given.items()]
    model.graph.ClearField("input")
    model.graph.input.extend([*own, *added, *weights])
    halves = [name for name, array in given.items() if array.dtype == np.float16]
    return replace(
        skeleton,
        model=model,
        inputs=[*skeleton.inputs, *map(input_for, given)],
        stored_as_halves=frozenset([*halves, *map(input_for, halves)]),
        bfloats=skeleton.bfloats.union(map(input_for, skeleton.bfloats.intersection(given))),
    )


def computing(skeleton: Skeleton, wanted: Collection[str]) -> Skeleton:
    """Returns the part of the model that the wanted tensors need, with those as its outputs."""
    whole = skeleton.model.graph
    nodes = needed_in_order(whole.node, list(wanted))
    used = {*wanted, *(name for node in nodes for name in (*reads(node), *node.output))}
    declared = {value.name: value for value in (*whole.output, *whole.value_info)}
    graph = helper.make_graph(
        nodes,
        "part",
        [value for value in whole.input if value.name in used],
        [declared.get(name, onnx.ValueInfoProto(name=name)) for name in wanted],
        [tensor for tensor in whole.initializer if tensor.name in used],
        value_info=[value for name, value in declared.items() if name in used],
    )
    return replace(
        skeleton,
        model=helper.make_model(graph, opset_imports=skeleton.model.opset_import, ir_version=skeleton.model.ir_version),
        weights={name: array for name, array in skeleton.weights.items() if name in used},
        inputs=[name for name in skeleton.inputs if name in used],
        images={name: image for name, image in skeleton.images.items() if name in used},
    )
