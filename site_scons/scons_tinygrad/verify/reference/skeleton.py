"""A model's graph apart from its weights, which every session then reads in place as inputs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper

from ...formats.images import Image
from ...formats.model_file import ModelFile
from ...formats.onnx_cut import Cut, capped_nodes
from ...formats.onnx_order import branches, needed_in_order, reads
from ...formats.onnx_random import add_generator
from . import editing, lacking, operators, small_types, types

_SMALL_ELEMENTS = 1024  # shapes and settings stay in the graph
_FED_TYPES = (*editing.FLOATS, TensorProto.BFLOAT16, TensorProto.INT8, TensorProto.UINT8)
_IR_WITHOUT_WEIGHTS_AS_INPUTS = 4
_SOME_OPSET = 13


@dataclass(frozen=True)
class Skeleton:
    model: onnx.ModelProto  # with the type of every tensor that onnx can infer
    weights: dict[str, np.ndarray]
    inputs: list[str]
    capacities: dict[str, int]  # by the name of a node
    images: dict[str, Image]
    stored_as_halves: frozenset[str] = frozenset()  # tensors that an artifact is known to round for a product
    bfloats: frozenset[str] = frozenset()  # the tensors of bfloat16 that products read. In `model` they are float32

    def part_before(
        self, tensor: str, given: Mapping[str, np.ndarray]
    ) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        """A model of the nodes that lead from the `given` tensors to this one, and its inputs."""
        graph = self.model.graph
        candidates = (node for node in graph.node if not given.keys() >= set(filter(None, node.output)))
        nodes = needed_in_order(list(candidates), [tensor])
        made = {name for node in nodes for name in node.output}
        read = dict.fromkeys(name for node in nodes for name in reads(node) if name not in made)
        declared = {value.name: value for value in (*graph.output, *graph.value_info, *graph.input)}
        inputs, arrays = [], {}
        for name in (name for name in read if name in given):
            kind = declared[name].type.tensor_type.elem_type if name in declared else 0
            arrays[name] = array = given[name].astype(helper.tensor_dtype_to_np_dtype(kind)) if kind else given[name]
            inputs.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
        weights = [item for item in graph.initializer if item.name in read]
        weights += [onnx.numpy_helper.from_array(self.weights[name], name) for name in read if name in self.weights]
        output = declared.get(tensor, onnx.ValueInfoProto(name=tensor))
        part = helper.make_graph(nodes, "part", inputs, [output], weights)
        return helper.make_model(part, opset_imports=self.model.opset_import, ir_version=self.model.ir_version), arrays


def read(file: ModelFile, cut: Cut) -> Skeleton:
    model = file.parsed_by(onnx.load_model_from_string)
    graph, weights = model.graph, {}
    gone = cut.apply(graph) | {tensor.name for tensor in graph.initializer}
    _drop_notes(graph)
    add_generator(model)
    inputs = [value for value in graph.input if value.name not in gone]
    names, small = [value.name for value in inputs], []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) > _SMALL_ELEMENTS and tensor.data_type in _FED_TYPES:
            weights[tensor.name] = _array_of(tensor, file)
            inputs.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        else:
            small.append(tensor)
    opsets = {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in model.opset_import}
    opsets = {node.domain: 1 for node in editing.all_nodes(graph) if node.domain not in ("", "ai.onnx")} | opsets
    light = helper.make_model(
        helper.make_graph(graph.node, "reference", inputs, graph.output, small, None, graph.value_info),
        opset_imports=[helper.make_opsetid(*entry) for entry in ({"": _SOME_OPSET} | opsets).items()],
        ir_version=max(model.ir_version, _IR_WITHOUT_WEIGHTS_AS_INPUTS),
        functions=model.functions,
    )
    if light.functions:
        from onnx import inliner

        light = inliner.inline_local_functions(light)
    _embed_external_data(light.graph, file)
    _sort_nodes(light.graph)
    capacities = dict.fromkeys(capped_nodes(light.graph), cut.capacity) if cut.capacity else {}
    light = onnx.shape_inference.infer_shapes(light)
    types.complete(light)
    declared = small_types.tensors_of_bfloat16(light.graph)
    bfloats = frozenset(declared and declared & operators.operands_of_products(light.graph))
    small_types.widen(light, weights)
    return Skeleton(lacking.spelled_out(light), weights, names, capacities, cut.images, bfloats=bfloats)


def _drop_notes(graph: onnx.GraphProto) -> None:
    """PyTorch's stack traces can be most of a graph's bytes, and every session would copy them."""
    for node in editing.all_nodes(graph):
        node.ClearField("metadata_props")
        node.ClearField("doc_string")


def _sort_nodes(graph: onnx.GraphProto) -> None:
    ordered = needed_in_order(graph.node, [value.name for value in graph.output])
    for branch in (branch for node in ordered for branch in branches(node)):
        _sort_nodes(branch)
    graph.ClearField("node")
    graph.node.extend(ordered)


def _external_bytes(tensor: TensorProto, file: ModelFile) -> bytes:
    return file.external(tensor, helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize)


def _array_of(tensor: TensorProto, file: ModelFile) -> np.ndarray:
    if tensor.data_location != TensorProto.EXTERNAL:
        return onnx.numpy_helper.to_array(tensor)
    flat = np.frombuffer(_external_bytes(tensor, file), helper.tensor_dtype_to_np_dtype(tensor.data_type))
    return flat.reshape(tensor.dims)


def _embed_external_data(top: onnx.GraphProto, file: ModelFile) -> None:
    for graph in editing.all_graphs(top):
        for tensor in (*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)):
            if tensor.data_location == TensorProto.EXTERNAL:
                tensor.raw_data = _external_bytes(tensor, file)
                tensor.ClearField("data_location")
                tensor.ClearField("external_data")
