"""Finds a model's products with weights, and groups those that must share a precision."""

import collections
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from ..compiler.frontend import onnx_source
from ..formats.model_file import ModelFile
from ..formats.onnx_order import name_of
from ..verify.reference import editing

PRODUCTS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


class Weights(NamedTuple):
    """Says how to read a constant so that its first axis is the product's filters, or a table's rows."""

    name: str
    is_transposed: bool
    factor: float = 1


@dataclass(frozen=True)
class Product:
    node: NodeProto
    weights: Weights
    shape: tuple[int, ...]  # of its weights, with the filters first
    element_type: int
    is_nested: bool  # in a branch or a loop, where its input cannot be watched

    @property
    def name(self) -> str:
        return name_of(self.node)

    @property
    def result(self) -> str:
        return self.node.output[0]

    @property
    def is_conv(self) -> bool:
        return self.node.op_type == "Conv"

    @property
    def is_gather(self) -> bool:
        return self.node.op_type == "Gather"

    @property
    def groups(self) -> int:
        return attributes_of(self.node).get("group", 1)

    @property
    def is_padded(self) -> bool:
        given = attributes_of(self.node)
        return any(given.get("pads", ())) or given.get("auto_pad", b"").startswith(b"SAME")

    @property
    def operand(self) -> tuple[str, int]:
        """Returns the tensor that it multiplies, and the axis of that tensor's channels."""
        return self.node.input[0], 1 if self.is_conv else -1


def attributes_of(node: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


class Constants:
    """A model's weights, each read from its file when it is wanted."""

    def __init__(self, model: onnx.ModelProto, file: ModelFile) -> None:
        self._file = file
        stored = [(own.name, own) for graph in editing.all_graphs(model.graph) for own in graph.initializer]
        nodes = [node for node in editing.all_nodes(model.graph) if is_standard(node) and node.output]
        stored += [
            (node.output[0], item.t)
            for node in nodes
            for item in node.attribute
            if node.op_type == "Constant" and item.name == "value"
        ]
        self._tensors: dict[str, TensorProto] = _unambiguous(stored)
        self._makers: dict[str, NodeProto] = _unambiguous((node.output[0], node) for node in nodes)

    def behind(self, name: str) -> tuple[TensorProto, Weights] | None:
        """Looks through the copies and the transposes by which exporters share a weight."""
        is_transposed = False
        while name not in self._tensors and (node := self._makers.get(name)):
            if node.op_type == "Transpose" and attributes_of(node).get("perm", [1, 0]) == [1, 0]:
                is_transposed = not is_transposed
            elif node.op_type != "Identity":
                return None
            name = node.input[0]
        tensor = self._tensors.get(name)
        if tensor is None or tensor.data_type not in _FLOATS or (is_transposed and len(tensor.dims) != 2):
            return None
        return tensor, Weights(name, is_transposed)

    def read(self, weights: Weights) -> np.ndarray:
        array = onnx_source.array_of(self._tensors[weights.name], self._file).astype(np.float32, copy=False)
        array = array.T if weights.is_transposed else array
        return array if weights.factor == 1 else array * np.float32(weights.factor)


def _unambiguous(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Two branches may give one name to different things."""
    found, ambiguous = dict[str, Any](), set[str]()
    for name, item in pairs:
        if (first := found.setdefault(name, item)) is not item and first != item:
            ambiguous.add(name)
    return {name: item for name, item in found.items() if name not in ambiguous}


def is_standard(node: NodeProto) -> bool:
    return node.domain in ("", "ai.onnx")


def products_of(model: onnx.ModelProto, constants: Constants, varying: set[str]) -> list[Product]:
    """Returns the convolutions, matrix products and look-ups in tables that apply weights to `varying` tensors."""
    top = {name for node in model.graph.node for name in node.output}
    nodes = _unambiguous((node.output[0], node) for node in editing.all_nodes(model.graph) if node.output)
    wanted = (node for result, node in nodes.items() if result in varying and is_standard(node))
    return [found for node in wanted if (found := _product(node, constants, is_nested=node.output[0] not in top))]


def _product(node: NodeProto, constants: Constants, *, is_nested: bool) -> Product | None:
    if node.op_type not in ("Conv", "Gather", "Gemm", "MatMul"):
        return None
    given, found = attributes_of(node), constants.behind(node.input[node.op_type != "Gather"])
    if not found or given.get("axis") or given.get("transA") or (any(node.input[2:]) and given.get("beta", 1) != 1):
        return None
    tensor, weights = found
    if 0 in tensor.dims or (node.op_type != "Conv" and len(tensor.dims) != 2):
        return None
    has_filters_last = node.op_type in ("Gemm", "MatMul") and not given.get("transB")
    weights = Weights(weights.name, weights.is_transposed != has_filters_last, given.get("alpha", 1))
    shape = tuple(tensor.dims)[:: -1 if weights.is_transposed else 1]
    return Product(node, weights, shape, tensor.data_type, is_nested)


def grouped(products: Sequence[Product]) -> list[list[Product]]:
    """Products that read one tensor share its quantiser, and those that read one weight share its only copy."""

    def keys_of(product: Product) -> list[Hashable]:
        return [product.weights] if product.is_gather else [product.weights, product.operand]

    readers, taken, groups = collections.defaultdict(list), set[int](), []
    for place, product in enumerate(products):
        for key in keys_of(product):
            readers[key].append(place)
    for first in (place for place in range(len(products)) if place not in taken):
        group, waiting = set[int](), [first]
        while waiting:
            if (place := waiting.pop()) not in group:
                group.add(place)
                waiting += (other for key in keys_of(products[place]) for other in readers.pop(key, ()))
        taken |= group
        groups.append([products[place] for place in sorted(group)])
    return groups
