"""Where a graph holds halves."""

import functools
from dataclasses import replace

from ..ir import formulas, scalars
from ..ir.combiner import Combiner
from ..ir.dtypes import BOOL, FLOAT, HALF
from ..ir.encoded import EncodedMatMul
from ..ir.graph import Elementwise, Graph, Value
from ..ir.loops import Loop
from ..ir.primitives import Broadcast, Concat, Conv, MatMul, Pad, Pool, Reshape, Slice, Transpose


def widen_halves(graph: Graph) -> Graph:
    """Computes in float32 what the model computes in halves. Weights stay stored as they are."""

    def widened(value: Value, operands: list[Value]) -> Value | None:
        primitive = value.producer and value.producer.primitive
        if isinstance(primitive, Loop):
            return replace(primitive, body=widen_halves(primitive.body))(*operands)
        if not isinstance(primitive, Elementwise):
            return None
        dtype = FLOAT if value.dtype == HALF else value.dtype
        return (
            operands[0].convert(dtype)
            if primitive.op is scalars.CONVERT
            else Elementwise(primitive.op, dtype)(*operands)
        )

    return graph.rewritten(widened, lambda leaf: replace(leaf, dtype=FLOAT) if leaf.dtype == HALF else leaf)


def round_natively(graph: Graph) -> Graph:
    """Where halves are kept, converting a float32 to one rounds it, and needs no formula first."""

    def direct(value: Value, operands: list[Value]) -> Value | None:
        is_rounded = (
            value.dtype == HALF and value.made_by(scalars.CONVERT) and operands[0].made_by(formulas.rounded_to_half)
        )
        return operands[0].operands[0].convert(HALF) if is_rounded else None

    return graph.rewritten(direct)


def keep_in_float(graph: Graph, nodes: frozenset[str]) -> Graph:
    """Marks the products of these ONNX nodes, so that no later step rounds their operands to halves."""

    def marked(value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        primitive = value.producer.primitive
        if isinstance(primitive, Conv | MatMul) and not nodes.isdisjoint(value.producer.origins):
            return replace(primitive, keeps_floats=True)(*operands)
        return None

    return graph.rewritten(marked)


def narrow_products(graph: Graph) -> Graph:
    """Stores as halves whatever a float32 convolution or matrix product reads. Sums, outputs and the rest stay."""
    narrowed, kept = set[Value](), _kept_wide(graph) | _read_as_floats(graph)
    for value in reversed(graph.computed()):
        if _is_wide_product(value) or (value in narrowed and _only_selects(value)):
            narrowed.update(operand for operand in value.operands if operand.dtype == FLOAT and operand not in kept)

    as_halves = functools.cache(_as_halves)  # so that weights with many uses are converted once

    def stored(value: Value, operands: list[Value]) -> Value:
        assert value.producer is not None
        primitive = value.producer.primitive
        if _is_wide_product(value):
            result = replace(primitive, widens=True)(*map(as_halves, operands))  # type: ignore[type-var]
        elif value in narrowed and _only_selects(value):
            result = primitive(*map(as_halves, operands))
        else:
            result = primitive(*(new.convert(old.dtype) for old, new in zip(value.operands, operands)))
        return _as_halves(result) if value in narrowed else result

    return graph.rewritten(stored)


def _kept_wide(graph: Graph) -> set[Value]:
    """The outputs, and what leads from one of them or an input to an output or a comparison with no product between.

    Rounded, a state would lose its small steps, and a maximum would not equal the element that it came from.
    """
    exported, values = set(graph.outputs.values()), [value for value in graph.computed() if not _is_wide_product(value)]
    fed = exported | {value for value in graph.inputs.values() if value.dtype.kind == "f"}
    for value in values:
        if not fed.isdisjoint(value.operands):
            fed.add(value)
    feeding = set(exported)
    for value in reversed(values):
        if value in feeding or _compares_tensors(value):
            feeding.update(value.operands)
    return fed & feeding


def _read_as_floats(graph: Graph) -> set[Value]:
    """Returns the operands of the products that are kept in float, and what those are selected from."""
    found = set[Value]()
    for value in reversed(graph.computed()):
        if _keeps_floats(value) or (value in found and _only_selects(value)):
            found.update(value.operands)
    return found


def _keeps_floats(value: Value) -> bool:
    primitive = value.producer and value.producer.primitive
    return isinstance(primitive, Conv | MatMul) and primitive.keeps_floats


def _compares_tensors(value: Value) -> bool:
    return value.dtype == BOOL and all(operand.data is None for operand in value.operands)


def _is_wide_product(value: Value) -> bool:
    return value.made_by((Conv, EncodedMatMul, MatMul)) and value.dtype == FLOAT and not _keeps_floats(value)


def _only_selects(value: Value) -> bool:
    primitive = value.producer and value.producer.primitive
    is_largest = isinstance(primitive, Pool) and primitive.combiner is Combiner.MAXIMUM
    return is_largest or isinstance(primitive, Broadcast | Concat | Pad | Reshape | Slice | Transpose)


def _as_halves(x: Value) -> Value:
    return x.convert(HALF) if x.dtype == FLOAT else x
