"""Gives each quantised matrix to the products and gathers that read it, which then unpack it themselves."""

import functools
from dataclasses import replace

from ..ir import scalars, tensors
from ..ir.dtypes import FLOAT, FLOATS_OF_8_BITS, HALF
from ..ir.encoded import Blocks, Decoded, Dequantized, EncodedMatMul, EncodedMatrix, EncodedTake
from ..ir.graph import Graph, Value, constant
from ..ir.loops import in_loops_too, loop_of
from ..ir.primitives import Conv, MatMul, Reshape, Take, Transpose


def keep_encoded(graph: Graph) -> Graph:
    """What anything else reads is widened now, and folds as any constant does."""
    encoded = functools.cache(Blocks.encoded)

    def matrix_of(value: Value, depth_axis: int) -> EncodedMatrix | None:
        found = _blocks_behind(value)
        return found and encoded(found[0], depth_axis ^ found[1])

    def decoded_in_each_call(value: Value) -> Value:
        if matrix := matrix_of(value, 1):
            return Decoded(matrix).value().convert(value.dtype)
        matrix = matrix_of(value, 0)
        return tensors.transpose(Decoded(matrix).value(), (1, 0)).convert(value.dtype) if matrix else value

    def reading_codes(value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        primitive = value.producer.primitive
        if loop := loop_of(value):
            given = dict(zip(loop.body.inputs, operands))
            moved = {name: x for name, x in given.items() if name not in loop.body.outputs and _is_dequantized(x)}
            body = kept(_with_values(loop.body, moved))
            return replace(loop, body=body)(*(given[name] for name in body.inputs))
        if isinstance(primitive, MatMul):
            if matrix := matrix_of(operands[1], 0):
                return EncodedMatMul(matrix)(decoded_in_each_call(operands[0]))
            is_constant = all(x.data is not None or _is_dequantized(x) for x in operands)
            return None if is_constant else primitive(*map(decoded_in_each_call, operands))
        if isinstance(primitive, Take) and len(primitive.axes) == 1:
            matrix, (axis,) = matrix_of(operands[0], 1 - primitive.axes[0]), primitive.axes
            return tensors.move_axis(EncodedTake(matrix)(operands[1]).convert(value.dtype), 0, axis) if matrix else None
        return _scaled_afterwards(primitive, *operands) if isinstance(primitive, Conv) else None

    def kept(own: Graph) -> Graph:
        return own.rewritten(reading_codes).rewritten(_widened_if_left) if _has_any(own) else own

    return kept(graph)


def widen_encoded(graph: Graph) -> Graph:
    """Makes plain constants of encoded matrices, for a back end that cannot unpack them."""
    widened = functools.cache(lambda matrix: constant(matrix.widened()))
    as_columns = functools.cache(lambda matrix, dtype: tensors.transpose(widened(matrix), (1, 0)).convert(dtype))

    def plain(value: Value, operands: list[Value]) -> Value | None:
        primitive = value.producer and value.producer.primitive
        if isinstance(primitive, EncodedMatMul):
            return MatMul(primitive.widens)(operands[0], as_columns(primitive.matrix, operands[0].dtype))
        if isinstance(primitive, EncodedTake):
            return Take((0,))(widened(primitive.matrix), operands[0])
        return widened(primitive.matrix) if isinstance(primitive, Decoded) else None

    def in_one(own: Graph) -> Graph:
        has_any = any(value.made_by((Decoded, EncodedMatMul, EncodedTake)) for value in own.computed())
        return own.rewritten(plain) if has_any else own

    return in_loops_too(in_one, graph)


def _has_any(graph: Graph) -> bool:
    return any(x.made_by(Dequantized) or ((loop := loop_of(x)) and _has_any(loop.body)) for x in graph.computed())


def _widened_if_left(value: Value, _: list[Value]) -> Value | None:
    primitive = value.producer and value.producer.primitive
    return constant(primitive.blocks.widened()) if isinstance(primitive, Dequantized) else None


def _only_converts(value: Value) -> bool:
    return value.made_by(scalars.CONVERT) and {value.dtype, value.operands[0].dtype} <= {HALF, FLOAT}


def _is_dequantized(value: Value) -> bool:
    while value.made_by((Reshape, Transpose)) or _only_converts(value):
        value = value.operands[0]
    return value.made_by(Dequantized)


def _blocks_behind(value: Value) -> tuple[Blocks, bool] | None:
    """Returns the quantised matrix that a value is, and whether it is transposed."""
    is_transposed = False
    while value.producer and (value.made_by(Transpose) or _only_converts(value)):
        is_transposed ^= value.producer.primitive == Transpose((1, 0))
        value = value.operands[0]
    primitive = value.producer and value.producer.primitive
    return (primitive.blocks, is_transposed) if isinstance(primitive, Dequantized) else None


def _with_values(body: Graph, moved: dict[str, Value]) -> Graph:
    """A loop is handed whatever does not change in it. These inputs are computed inside it instead."""
    values = {body.inputs[name]: value for name, value in moved.items()}
    new = body.rewritten(lambda *_: None, lambda leaf: values.get(leaf, leaf))
    return Graph({name: value for name, value in new.inputs.items() if name not in moved}, new.outputs)


def _scaled_afterwards(conv: Conv, image: Value, weights: Value) -> Value | None:
    """A convolution reads floats of 8 bits as they are, if each filter has one scale. Halves could overflow so."""
    found = _blocks_behind(weights.operands[0]) if weights.made_by(Reshape) and weights.dtype == FLOAT else None
    if not found or found[1]:
        return None
    levels, scales = found[0].levels, found[0].scales
    is_by_filter = scales.size == 1 or scales.shape == (len(levels), 1) == (weights.shape[0], 1)
    if not (levels.dtype in FLOATS_OF_8_BITS and is_by_filter):
        return None
    sums = conv(image, constant(levels.reshape(weights.shape)))
    return sums * tensors.along(constant(scales, FLOAT), 1, sums.rank)
