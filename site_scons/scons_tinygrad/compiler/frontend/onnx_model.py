"""Turns an ONNX model into a Graph by calling each node's definition. Constants fold as it goes."""

from __future__ import annotations

import contextlib
from collections import ChainMap
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from ...errors import Error, NodesRefused, first_line
from ...formats.images import Image
from ...formats.model_file import ModelFile
from ...formats.onnx_cut import capped_nodes
from ...formats.onnx_order import name_of, needed_in_order
from .. import ops
from ..ir import checks, ragged
from ..ir.dtypes import NeedsFixedLength, NotConstant, Unsupported
from ..ir.graph import MAX_ELEMENTS, Value, coming_from, constant
from ..ir.interning import interned
from ..ir.ragged import Ragged
from . import calling, control_flow, onnx_schemas, onnx_source, small_casts
from . import images as cameras
from .calling import Item, Items
from .imported import Imported, how_to_pin, usual_state
from .onnx_schemas import domain_of
from .ranges import Ranges

_DEEPEST_CALL = 64
_GATHERS = ("Gather", "GatherElements", "GatherBlockQuantized")
_SMALLEST_WEIGHTS = 4096  # elements


@dataclass(frozen=True)
class _Scope:
    """A graph, one of its branches, or one call of a function."""

    values: ChainMap[str, Item | None]
    opsets: Mapping[str, int]
    attributes: Mapping[str, Any] = field(default_factory=dict)  # of the call, which the function's nodes refer to
    caller: str | None = None  # inside one of ONNX's own functions, the model's node that it defines
    depth: int = 0
    is_inner: bool = False  # a branch or a loop's body, which may not run


def load(
    model: onnx.ModelProto,
    file: ModelFile,
    shapes: Mapping[str, tuple[int, ...]],
    cut_away: Collection[str] = (),
    capacity: int | None = None,
    images: Mapping[str, Image] | None = None,
    unchecked: Collection[str] | None = None,
    ranges: Ranges | None = None,
) -> Imported:
    """`unchecked` are the inputs that no loader sees before a call. By default they are the usual state."""
    model = small_casts.with_named_casts(model)
    own_inputs = onnx_source.input_values(model, shapes, cut_away)
    fed = cameras.fed(own_inputs, images or {})
    inputs = fed.inputs
    if unchecked is None:
        unchecked = usual_state(inputs, {value.name for value in model.graph.output})
    importer = _Importer(model, file, inputs, capacity, unchecked)
    # What is empty holds nothing that could be unknown.
    known: dict[str, Item | None] = {
        name: value if value.size else constant(np.zeros(value.shape, value.dtype))
        for name, value in own_inputs.items()
    }
    known |= fed.pictures
    if not model.graph.output:
        raise Error("the model has no outputs. Export it again.")
    with checks.collecting() as found, ragged.with_ranges() if ranges else contextlib.nullcontext():
        if ranges:
            known |= importer.with_lengths(ranges.given(own_inputs, model.graph))
        results = importer.run_graph(model.graph, _Scope(ChainMap(known), onnx_schemas.opsets_of(model)))
        outputs = {value.name: result for value, result in zip(model.graph.output, results)}
        if ranges:
            outputs, inputs = ranges.finished(outputs), inputs | ranges.inputs
        imported = Imported.of(inputs, outputs, found, importer.index_limits, ranges.inputs if ranges else {})
    dimensions = ranges.variant.dimensions if ranges else ()
    return replace(imported, images=fed.images, dimensions=dimensions, in_bfloat16=importer.bfloat_nodes.names)


class _Importer:
    def __init__(
        self,
        model: onnx.ModelProto,
        file: ModelFile,
        inputs: Mapping[str, Value],
        capacity: int | None,
        unchecked: Collection[str],
    ) -> None:
        self._file, self._inputs, self._unchecked = file, inputs, unchecked
        self._capacity, self._capped = capacity, capped_nodes(model.graph)
        self._functions = {(item.domain, item.name, item.overload): item for item in model.functions}
        self._same_numbers_as: dict[Any, str] = {x: name for name, x in inputs.items() if x.dtype.kind in "iu"}
        self._folded: dict[tuple[Any, ...], Items] = {}
        self.index_limits: dict[str, int] = {}
        self.bfloat_nodes = small_casts.BfloatNodes()

    def with_lengths(self, inputs: dict[str, ragged.Tensor]) -> dict[str, ragged.Tensor]:
        self._same_numbers_as |= {x: name for name, x in inputs.items() if x.dtype.kind in "iu"}
        return inputs

    def run_graph(self, graph: onnx.GraphProto, outer: _Scope, given: Items = ()) -> list[Item]:
        weights = {own.name: constant(interned(onnx_source.array_of(own, self._file))) for own in graph.initializer}
        own = {**weights, **{value.name: item for value, item in zip(graph.input, given)}}
        scope = replace(outer, values=outer.values.new_child(own))
        if not scope.depth:
            self.bfloat_nodes.enter(graph)
        return self._run_nodes(graph.node, [value.name for value in graph.output], scope)

    def _run_nodes(self, nodes: Sequence[onnx.NodeProto], wanted: Sequence[str], scope: _Scope) -> list[Item]:
        for node in needed_in_order(nodes, wanted):
            inputs = [self._named(name, scope) for name in node.input]
            # A loader checks an input that is an index before the call, so the artifact need not.
            source = None if scope.is_inner else self._input_as_index(node, inputs)
            checking = checks.without_indices if source and source not in self._unchecked else contextlib.nullcontext
            with coming_from([scope.caller or name_of(node)]), checking():
                results = self._once_if_constant(node, inputs, scope)
            scope.values.update((name, result) for name, result in zip(node.output, results) if name)
            if not scope.depth:
                self.bfloat_nodes.follow(node, inputs, results)
            elif not scope.caller:
                self.bfloat_nodes.pass_over(node)
            if not scope.is_inner:
                self._follow_indices(node, inputs, results)
            for name, result in zip(node.output, results) if not (scope.is_inner or scope.depth) else ():
                held = result.padded if isinstance(result, Ragged) else result
                if name and isinstance(held, Value) and held.producer:
                    held.tensors[name] = 0
        return [self._named(name, scope) for name in wanted]  # type: ignore[misc]

    @staticmethod
    def _named(name: str, scope: _Scope) -> Item | None:
        if name and name not in scope.values:
            raise Error(f"nothing produces tensor {name!r} before it is needed. Export the model again.")
        return scope.values[name] if name else None

    def _once_if_constant(self, node: onnx.NodeProto, inputs: Items, scope: _Scope) -> Items:
        """Steps that an exporter has unrolled each convert the same weights, and can all have the first one's copy."""
        constants = [x for x in inputs if isinstance(x, Value) and x.data is not None]
        is_plain = not (scope.depth or node.op_type in control_flow.OPERATORS or node.op_type in onnx_schemas.RANDOM)
        if not (is_plain and len(constants) == len(inputs) and any(x.size >= _SMALLEST_WEIGHTS for x in constants)):
            return self._reporting(node, inputs, scope)
        settings = (attribute.SerializeToString() for attribute in node.attribute)
        key = (node.domain, node.op_type, node.overload, len(node.output), *constants, *settings)
        if key not in self._folded:
            self._folded[key] = self._reporting(node, inputs, scope)
        return self._folded[key]

    def _reporting(self, node: onnx.NodeProto, inputs: Items, scope: _Scope) -> Items:
        if scope.caller:
            return self._results(node, inputs, scope)  # the model's own node takes the blame
        try:
            return self._results(node, inputs, scope)
        except NodesRefused as refusal:
            refusal.nodes.append(name_of(node))
            raise
        except (Error, MemoryError):
            raise
        except NotConstant as cause:
            raise NodesRefused(self._why_not_constant(node, inputs, *cause.args), [name_of(node)]) from None
        except Unsupported as cause:
            lengths = (length for x in inputs if isinstance(x, Ragged) for length in x.lengths.values())
            remedy = (isinstance(cause, NeedsFixedLength) and how_to_pin(lengths, self._inputs)) or cause.remedy
            if isinstance(cause, NeedsFixedLength) and ragged.has_ranges():
                remedy = "If a range in `shapes` gives it that length, give a list of sizes there."
            raise NodesRefused(f"{_label(node)} is unsupported: it {cause}. {remedy}", [name_of(node)]) from None
        except Exception as error:
            shapes = ", ".join(str(value.shape) for value in inputs if isinstance(value, Value | Ragged))
            suspects = "`shapes` and `capacity`" if any(isinstance(x, Ragged) for x in inputs) else "`shapes`"
            raise Error(
                f"{_label(node)} fails on inputs {shapes}: {first_line(error)}. "
                f"Check {suspects}, or export the model again."
            ) from error

    def _why_not_constant(
        self, node: onnx.NodeProto, inputs: Items, setting: ragged.Tensor, cause: str = "", way_out: str = ""
    ) -> str:
        name = next((f" {name!r}" for name, item in zip(node.input, inputs) if item is setting), "")
        cause = cause or f"takes its setting{name} from the model's inputs, and a JIT would freeze it"
        varying = setting.lengths.values() if isinstance(setting, Ragged) else []
        remedy = how_to_pin([ragged.as_ragged(setting).padded, *varying], self._inputs)
        remedy = f"{way_out} {remedy.replace('Pin', 'Or pin', 1)}".strip() if way_out else remedy
        usual = "Export the model with a constant there."
        if ragged.has_ranges():
            usual = (
                "If a range in `shapes` decides that, give a list of sizes there. Otherwise export it with a constant."
            )
        return f"{_label(node)} {cause}. {remedy or usual}"

    def _results(self, node: onnx.NodeProto, inputs: Items, scope: _Scope) -> Items:
        domain, given = domain_of(node), dict(self._attributes(node.attribute, scope))
        opset = scope.opsets.get(domain, 1)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            defaults = dict(self._attributes(function.attribute_proto, scope))
            return self._call(function, inputs, len(node.output), replace(scope, attributes=defaults | given))
        if not domain and node.op_type in control_flow.OPERATORS:
            inner, versions = replace(scope, is_inner=True), {"opset": opset} if node.op_type == "Scan" else {}
            return control_flow.OPERATORS[node.op_type](
                lambda graph, items: self.run_graph(graph, inner, items), *inputs, **given, **versions
            )
        attributes = dict(self._attributes(onnx_schemas.default_attributes(domain, node.op_type, opset), scope)) | given
        try:
            if definition := ops.find(domain, node.op_type, opset):
                capacity = self._capacity if name_of(node) in self._capped or scope.depth else MAX_ELEMENTS
                context = {"opset": opset, "outputs": len(node.output), "capacity": capacity}
                return calling.call(definition, inputs, attributes, context)
            if onnx_schemas.has_body(domain, node.op_type, opset):
                return self._by_body(node, inputs, given, replace(scope, attributes=attributes))
            raise Unsupported(f"needs the operator {node.op_type}")
        except Unsupported:
            is_constant = all(isinstance(value, Value) and value.data is not None for value in inputs if value)
            if not (is_constant and onnx_schemas.can_be_evaluated(node)):
                raise
        arrays = [value.array() if isinstance(value, Value) else None for value in inputs]
        return [constant(array) for array in onnx_schemas.evaluated(node, arrays, given, scope.opsets)]

    def _attributes(self, attributes: Iterable[onnx.AttributeProto], scope: _Scope) -> Iterable[tuple[str, Any]]:
        for attribute in attributes:
            if not attribute.ref_attr_name:
                yield attribute.name, onnx_source.attribute_value(attribute, self._file)
            elif attribute.ref_attr_name in scope.attributes:
                yield attribute.name, scope.attributes[attribute.ref_attr_name]

    def _call(self, function: onnx.FunctionProto, inputs: Items, outputs: int, scope: _Scope) -> Items:
        if scope.depth >= _DEEPEST_CALL:
            raise Error(f"its functions call each other over {_DEEPEST_CALL} deep. Export the model again.")
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs))
        opsets = {**scope.opsets, **onnx_schemas.opsets_of(function)}
        inner = replace(scope, values=ChainMap(values), opsets=opsets, depth=scope.depth + 1)
        made = {name for node in function.node for name in node.output}
        return self._run_nodes(function.node, [name * (name in made) for name in function.output[:outputs]], inner)

    def _by_body(self, node: onnx.NodeProto, inputs: Items, given: Mapping[str, Any], scope: _Scope) -> Items:
        """In float32, since a body rounds its own constants to the type of its operands."""
        wide = calling.widened(inputs)
        types = [(value.shape, value.dtype) if isinstance(value, Value | Ragged) else None for value in wide]
        body = onnx_schemas.body_of(node, given, types, scope.opsets[domain_of(node)])
        caller = scope.caller or name_of(node)
        return calling.narrowed(self._call(body, wide, len(node.output), replace(scope, caller=caller)), inputs)

    def _input_as_index(self, node: onnx.NodeProto, inputs: Items) -> str | None:
        """The name of the model's input whose numbers this node takes as its indices."""
        is_plain = node.op_type in _GATHERS and len(inputs) > 1 and isinstance(inputs[0], Value)
        return self._same_numbers_as.get(inputs[1]) if is_plain else None

    def _follow_indices(self, node: onnx.NodeProto, inputs: Items, results: Items) -> None:
        given, result = inputs[0] if inputs else None, results[0]
        if not (isinstance(given, Value | Ragged) and isinstance(result, Value | Ragged)):
            return
        if node.op_type in ("Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Cast"):
            if given in self._same_numbers_as and np.can_cast(given.dtype, result.dtype, "same_kind"):
                self._same_numbers_as[result] = self._same_numbers_as[given]
        elif name := self._input_as_index(node, inputs):
            length = given.shape[next((item.i for item in node.attribute if item.name in ("axis", "gather_axis")), 0)]
            self.index_limits[name] = min(length, self.index_limits.get(name, length))
        elif node.op_type == "GroupQueryAttention" and (name := self._same_numbers_as.get(inputs[5])):
            # seqlens_k names a row of the cache. With that limit, the samples fill the cache to any length.
            length = results[1].shape[2]  # type: ignore[union-attr]
            self.index_limits[name] = min(length, self.index_limits.get(name, length))


def _label(node: onnx.NodeProto) -> str:
    return f"{node.op_type} (output {next(filter(None, node.output))!r})"
