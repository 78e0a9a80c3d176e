"""Turns an ONNX model into a Graph by calling each node's definition. Constants fold as it goes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from ...errors import Error, first_line
from ...formats.onnx_file import ModelFile
from ...formats.onnx_order import needed_in_order
from .. import ops
from ..ir import dtypes
from ..ir.dtypes import FLOAT, HALF, Unsupported
from ..ir.graph import Graph, Value, coming_from, constant
from . import onnx_schemas, onnx_source
from .onnx_schemas import domain_of

_DEEPEST_CALL = 64
_TAKING_ANY_TYPE = ("Identity", "Shape", "Size", "DequantizeLinear")
_OBSOLETE_ATTRIBUTES = ("consumed_inputs",)
Results = Sequence[Value | None]


@dataclass(frozen=True)
class Imported:
    graph: Graph
    index_limits: dict[str, int]  # for each input that is used as indices, the length that they index


@dataclass(frozen=True)
class _Scope:
    """A graph, one of its branches, or one call of a function."""

    values: ChainMap[str, Value | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the call, which the function's nodes refer to
    caller: str | None = None  # inside one of ONNX's own functions, the model's node that it defines
    depth: int = 0


def load(model: onnx.ModelProto, file: ModelFile, shapes: Mapping[str, tuple[int, ...]]) -> Imported:
    inputs = onnx_source.input_values(model, shapes)
    importer = _Importer(model, file, inputs)
    # What is empty holds nothing that could be unknown.
    known = {
        name: value if value.size else constant(np.zeros(value.shape, value.dtype)) for name, value in inputs.items()
    }
    results = importer.run_graph(model.graph, _Scope(ChainMap({**known}), onnx_schemas.opsets_of(model)))
    if not results:
        raise Error("the model has no outputs. Export it again.")
    outputs = {value.name: result for value, result in zip(model.graph.output, results)}
    return Imported(Graph(inputs, outputs), importer.index_limits)


class _Importer:
    def __init__(self, model: onnx.ModelProto, file: ModelFile, inputs: Mapping[str, Value]) -> None:
        self._file = file
        self._functions = {(item.domain, item.name, item.overload): item for item in model.functions}
        self._same_numbers_as = {value: name for name, value in inputs.items() if value.dtype.kind in "iu"}
        self.index_limits: dict[str, int] = {}

    def run_graph(self, graph: onnx.GraphProto, outer: _Scope) -> list[Value]:
        weights = {tensor.name: constant(onnx_source.array_of(tensor, self._file)) for tensor in graph.initializer}
        scope = replace(outer, values=outer.values.new_child({**weights}))
        return self._run_nodes(graph.node, [value.name for value in graph.output], scope)

    def _run_nodes(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], scope: _Scope) -> list[Value]:
        for node in needed_in_order(nodes, wanted):
            inputs = [self._named(name, scope) for name in node.input]
            with coming_from([scope.caller or node.name or next(filter(None, node.output))]):
                results = self._reporting(node, inputs, scope)
            scope.values.update((name, result) for name, result in zip(node.output, results) if name)
            self._follow_indices(node, inputs, results)
        return [self._named(name, scope) for name in wanted]  # type: ignore[misc]

    @staticmethod
    def _named(name: str, scope: _Scope) -> Value | None:
        if name and name not in scope.values:
            raise Error(f"nothing produces tensor {name!r} before it is needed. Export the model again.")
        return scope.values[name] if name else None

    def _reporting(self, node: onnx.NodeProto, inputs: Results, scope: _Scope) -> Results:
        if scope.caller:
            return self._results(node, inputs, scope)  # the model's own node takes the blame
        try:
            return self._results(node, inputs, scope)
        except (Error, MemoryError):
            raise
        except Unsupported as cause:
            raise Error(
                f"{_label(node)} is unsupported: it {cause}. Export the model with other operators there."
            ) from None
        except Exception as error:
            shapes = ", ".join(str(value.shape) for value in inputs if value)
            raise Error(
                f"{_label(node)} fails on inputs {shapes}: {first_line(error)}. "
                "Check `shapes`, or export the model again."
            ) from error

    def _results(self, node: onnx.NodeProto, inputs: Results, scope: _Scope) -> Results:
        domain, given = domain_of(node), dict(self._attributes(node.attribute, scope))
        opset = scope.opsets.get(domain, 1)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = dict(self._attributes(function.attribute_proto, scope))
            return self._call(function, inputs, len(node.output), replace(scope, attributes=defaults | given))
        if (domain, node.op_type) == ("", "If"):
            return self._branch(node, inputs[0], given, scope)
        attributes = dict(self._attributes(onnx_schemas.default_attributes(domain, node.op_type, opset), scope)) | given
        is_constant = all(value.data is not None for value in inputs if value)
        try:
            if definition := ops.find(domain, node.op_type, opset):
                return _defined(definition, node, inputs, attributes, opset)
            if onnx_schemas.has_body(domain, node.op_type, opset):
                return self._by_body(node, inputs, given, replace(scope, attributes=attributes))
            raise Unsupported(f"needs the operator {node.op_type}")
        except Unsupported:
            if not (is_constant and onnx_schemas.can_be_evaluated(node)):
                raise
        arrays = [None if value is None else value.array() for value in inputs]
        return [constant(array) for array in onnx_schemas.evaluated(node, arrays, given, scope.opsets)]

    def _attributes(self, attributes: Iterable[onnx.AttributeProto], scope: _Scope) -> Iterable[tuple[str, Any]]:
        for attribute in attributes:
            if not attribute.ref_attr_name:
                yield attribute.name, onnx_source.attribute_value(attribute, self._file)
            elif attribute.ref_attr_name in scope.attributes:
                yield attribute.name, scope.attributes[attribute.ref_attr_name]

    def _branch(
        self, node: onnx.NodeProto, condition: Value | None, branches: Mapping[str, Any], scope: _Scope
    ) -> Results:
        if condition is None or condition.data is None:
            raise Error(
                f"{_label(node)} branches on the model's inputs, and a JIT records one path. Export it with Where."
            )
        return self.run_graph(branches["then_branch" if condition.data.item() else "else_branch"], scope)

    def _call(self, function: onnx.FunctionProto, inputs: Results, outputs: int, scope: _Scope) -> Results:
        if scope.depth >= _DEEPEST_CALL:
            raise Error(f"its functions call each other over {_DEEPEST_CALL} deep. Export the model again.")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        opsets = {**scope.opsets, **onnx_schemas.opsets_of(function)}
        inner = replace(scope, values=ChainMap(values), opsets=opsets, depth=scope.depth + 1)
        made = {name for node in function.node for name in node.output}
        return self._run_nodes(function.node, [name * (name in made) for name in function.output[:outputs]], inner)

    def _by_body(self, node: onnx.NodeProto, inputs: Results, given: Mapping[str, Any], scope: _Scope) -> Results:
        """In float32, since a body rounds its own constants to the type of its operands."""
        wide = _widened(inputs)
        types = [None if value is None else (value.shape, value.dtype) for value in wide]
        body = onnx_schemas.body_of(node, given, types, scope.opsets[domain_of(node)])
        caller = scope.caller or node.name or next(filter(None, node.output))
        return _narrowed(self._call(body, wide, len(node.output), replace(scope, caller=caller)), inputs)

    def _follow_indices(self, node: onnx.NodeProto, inputs: Results, results: Results) -> None:
        """The loader refuses an input that is out of range as an index, which is kinder than a NaN."""
        if node.op_type in ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Cast"):
            given, result = inputs[0], results[0]
            if given in self._same_numbers_as and result and np.can_cast(given.dtype, result.dtype, "same_kind"):
                self._same_numbers_as[result] = self._same_numbers_as[given]
        elif node.op_type in ("Gather", "GatherElements") and inputs[0] and inputs[1] in self._same_numbers_as:
            name = self._same_numbers_as[inputs[1]]
            length = inputs[0].shape[next((item.i for item in node.attribute if item.name == "axis"), 0)]
            self.index_limits[name] = min(length, self.index_limits.get(name, length))


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} (output {next(filter(None, node.output))!r})"


def _widened(inputs: Results) -> Results:
    return [value.convert(FLOAT) if value and value.dtype == HALF else value for value in inputs]


def _narrowed(results: Results, inputs: Results) -> Results:
    first_float = next((value for value in inputs if value and value.dtype.kind == "f"), None)
    if first_float is None or first_float.dtype != HALF:
        return results
    return [value.convert(HALF) if value and value.dtype == FLOAT else value for value in results]


def _defined(
    definition: ops.Definition, node: onnx.NodeProto, inputs: Results, attributes: Mapping[str, Any], opset: int
) -> Results:
    if definition.name not in _TAKING_ANY_TYPE:
        for value in filter(None, inputs):
            dtypes.require(value.dtype)
    arguments: list[Any] = list(_widened(inputs) if definition.in_float32 else inputs)
    while arguments and arguments[-1] is None:
        arguments.pop()
    for place, value in enumerate(arguments):
        if value and definition.is_fixed(place):
            if value.data is None:
                raise Error(
                    f"{_label(node)} takes its setting {node.input[place]!r} from the model's inputs, and a JIT would "
                    "freeze it. Export it as a constant."
                )
            arguments[place] = value.array().tolist()
    keywords = {name: value for name, value in attributes.items() if name not in _OBSOLETE_ATTRIBUTES}
    keywords |= {
        name: value
        for name, value in (("opset", opset), ("outputs", len(node.output)))
        if name in definition.parameters
    }
    found = definition.function(*arguments, **keywords)
    results = [found] if isinstance(found, Value) else found
    return _narrowed(results, inputs) if definition.in_float32 else results
