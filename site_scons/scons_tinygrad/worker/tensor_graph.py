"""Runs a Graph's nodes on tinygrad's own operators."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from ..adapter import operators, tensors
from ..errors import Error, first_line
from .graph.ir import Graph, Node, Type

_SHORT_INDEX_LIST = 16
# The square of a half overflows from 256 on, long before these operators' results do.
_SUM_SQUARES = ("InstanceNormalization", "GroupNormalization", "MeanVarianceNormalization", "ReduceL2", "LRN")


class TensorGraph:
    def __init__(self, graph: Graph, device: str, *, widen: bool, stores_half: bool = True) -> None:
        """`widen` computes half-precision tensors in float32."""
        self.stores_half = stores_half
        self.graph, self.device, self.widen = graph, device, widen
        self.weights: dict[str, Any] = {}

    def dtype_of(self, name: str) -> Any:
        dtype = self.graph.types[name].dtype
        return tensors.dtype_for(np.float32 if self.widen and dtype == np.float16 else dtype)

    def upload(self, nodes: Iterable[Node]) -> None:
        """Put the weights on the device before the trace, so that copying them is no part of it."""
        for node in nodes:
            for index, name in enumerate(node.inputs):
                if name in self.graph.constants and not self._is_read_while_tracing(node, index):
                    self.constant(name)

    def constant(self, name: str) -> Any:
        if name not in self.weights:
            self.weights[name] = self._tensor_of(self.graph.constants[name])
        return self.weights[name].cast(self.dtype_of(name))

    def _tensor_of(self, array: np.ndarray) -> Any:
        if array.dtype == np.float16 and not self.stores_half:
            array = array.astype(np.float32)
        if array.size == 1:
            return tensors.Tensor(array.item(), device=self.device, dtype=tensors.dtype_for(array.dtype)).reshape(
                array.shape
            )
        if array.size == 0:
            return tensors.Tensor.zeros(array.shape, device=self.device, dtype=tensors.dtype_for(array.dtype))
        return tensors.from_numpy(array, self.device)

    def _is_read_while_tracing(self, node: Node, index: int) -> bool:
        if node.op == "Gather" and index == 1 and node.inputs[1] in self.graph.constants:
            indices = self.graph.types[node.inputs[1]]
            return len(indices.shape) <= 1 and indices.size <= _SHORT_INDEX_LIST and operators.gathers_by_list()
        return index in operators.constant_inputs(node.op)

    def results(self, node: Node, values: dict[str, Any]) -> dict[str, Any]:
        inputs: list[Any] = []
        for index, name in enumerate(node.inputs):
            if not name:
                inputs.append(None)
            elif not self._is_read_while_tracing(node, index):
                inputs.append(self.constant(name) if name in self.graph.constants else values[name])
            elif name in self.graph.constants:
                inputs.append(self.graph.constants[name].tolist())
            else:
                raise Error(
                    f"{node} takes its setting {name!r} from the model's inputs, and a JIT would freeze it. "
                    "Export it as a constant."
                )
        attributes = {
            key: self._tensor_of(value) if isinstance(value, np.ndarray) else value
            for key, value in node.attributes.items()
        }
        if node.op == "Split":
            attributes.setdefault("num_outputs", len(node.outputs))
        if node.op in _SUM_SQUARES and node.output in self.graph.types:
            inputs = [
                value.float() if getattr(value, "dtype", None) == tensors.dtypes.half else value for value in inputs
            ]
        try:
            results = operators.apply(node.op, node.domain, node.version, inputs, attributes)
            return {
                name: results[index].cast(self.dtype_of(name)) if name in self.graph.types else results[index]
                for index, name in enumerate(node.outputs)
                if name
            }
        except Exception as error:
            raise Error(
                f"tinygrad cannot run {node}: {first_line(error)}. Export the model with other operators there."
            ) from error

    def run(self, nodes: Iterable[Node], values: dict[str, Any]) -> None:
        for node in nodes:
            for name, result in self.results(node, values).items():
                if tuple(result.shape) != self.graph.shape(name):
                    raise Error(
                        f"tinygrad gives {node} the shape {result.shape}, and ONNX {self.graph.shape(name)}. "
                        "Export the model with other operators there."
                    )
                values[name] = result


def output_types(graph: Graph, node: Node) -> dict[str, Type]:
    """For the operators whose shapes onnx cannot infer. Nothing is computed."""
    runner = TensorGraph(graph, "NPY", widen=False)
    values = {name: tensors.empty(graph.shape(name), graph.types[name].dtype, "NPY") for name in node.inputs if name}
    return {
        name: Type(tuple(result.shape), np.dtype(tensors.dtype_name(result)))
        for name, result in runner.results(node, values).items()
    }
