"""Where a graph holds halves."""

import functools
from dataclasses import replace

import numpy as np

from ..ir import formulas, scalars
from ..ir.combiner import Combiner
from ..ir.dtypes import BFLOAT, BOOL, FLOAT, HALF
from ..ir.encoded import EncodedMatMul
from ..ir.graph import Elementwise, Graph, Value
from ..ir.loops import Loop, loop_of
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


def narrow_products(graph: Graph, dtype: np.dtype = HALF, nodes: frozenset[str] | None = None) -> Graph:
    """Stores in 16 bits whatever a float32 convolution or matrix product reads. Sums, outputs and the rest stay.

    If `nodes` is given, it does so only for the products of those ONNX nodes.
    """

    def is_chosen(value: Value) -> bool:
        assert value.producer is not None
        return _is_wide_product(value) and (nodes is None or nodes.issuperset(value.producer.origins))

    def as_narrow(x: Value) -> Value:
        return x.convert(dtype) if x.dtype == FLOAT else x

    narrowed, kept = set[Value](), _kept_wide(graph) | _read_as_floats(graph)
    for value in reversed(graph.computed()):
        if is_chosen(value) or (value in narrowed and _only_selects(value)):
            narrowed.update(operand for operand in value.operands if operand.dtype == FLOAT and operand not in kept)

    once_narrow = functools.cache(as_narrow)  # so that weights with many uses are converted once

    def stored(value: Value, operands: list[Value]) -> Value:
        assert value.producer is not None
        primitive = value.producer.primitive
        if is_chosen(value):
            result = replace(primitive, widens=True)(*map(once_narrow, operands))  # type: ignore[type-var]
        elif value in narrowed and _only_selects(value):
            result = primitive(*map(once_narrow, operands))
        else:
            result = primitive(*(new.convert(old.dtype) for old, new in zip(value.operands, operands)))
        return as_narrow(result) if value in narrowed else result

    return graph.rewritten(stored)


def narrow_before_loops(graph: Graph) -> Graph:
    """Hands a loop in 16 bits what it only reads so, such as a policy's cache, and saves converting it each time."""

    def with_narrow_inputs(value: Value, operands: list[Value]) -> Value | None:
        if not (loop := loop_of(value)):
            return None
        readers, narrow = loop.body.readers(), dict[Value, Value]()
        for name, x in loop.body.inputs.items():
            types = {reader.dtype if reader.made_by(scalars.CONVERT) else FLOAT for reader in readers[x]}
            is_only_read = name not in loop.carried and x not in loop.body.outputs.values()
            if x.dtype == FLOAT and is_only_read and types in ({HALF}, {BFLOAT}):
                narrow[x] = Value(x.shape, types.pop())
        body = loop.body.rewritten(
            lambda old, new: new[0] if not narrow.keys().isdisjoint(old.operands) else None,
            lambda leaf: narrow.get(leaf, leaf),
        )
        return replace(loop, body=body)(*(_converted(x, own.dtype) for x, own in zip(operands, body.inputs.values())))

    return graph.rewritten(with_narrow_inputs)


def _converted(x: Value, dtype: np.dtype) -> Value:
    was_widened = x.dtype != dtype and x.made_by(scalars.CONVERT) and x.operands[0].dtype == dtype
    return x.operands[0] if was_widened else x.convert(dtype)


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
