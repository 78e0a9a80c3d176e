"""Inverses and determinants, by Gauss-Jordan elimination with partial pivoting."""

import math

import numpy as np

from ..ir import formulas, functions, loops, tensors
from ..ir.combiner import Combiner
from ..ir.dtypes import INT32
from ..ir.graph import Value, constant
from .indexing import gather_elements
from .reductions import place_of_best
from .registry import MICROSOFT, operator


def _as_stack(x: Value) -> Value:
    if x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("its matrices are not square")
    return tensors.reshape(x, (math.prod(x.shape[:-2]), *x.shape[-2:]))


def _eliminated(stack: Value) -> tuple[Value, Value]:
    """Reduces the first square of each matrix to the identity. Returns the matrices and the squares' determinants."""
    count, side, width = stack.shape
    rows = tensors.count_up(stack.shape, 1)

    def step(number: Value, carried: list[Value]) -> tuple[list[Value], list[Value]]:
        matrices, determinants = carried
        place = tensors.flatten(number)
        sizes = formulas.absolute(tensors.take(matrices, {2: place}))
        best = place_of_best((rows < number).select(-1, sizes), 1, Combiner.MAXIMUM).convert(INT32)
        chosen = gather_elements(matrices, tensors.broadcast(best, (count, 1, width)), axis=1)
        swapped = rows.equals(best).select(tensors.take(matrices, {1: place}), matrices)
        pivots = tensors.take(chosen, {2: place})
        scaled = chosen / pivots
        reduced = rows.equals(number).select(scaled, swapped - tensors.take(swapped, {2: place}) * scaled)
        # After a pivot of zero the matrix holds NaN, and its determinant is zero.
        product = determinants * best.equals(number).select(pivots, -pivots)
        return [reduced, determinants.equals(0).select(0, product)], []

    (matrices, determinants), _ = loops.repeat(side, [stack, tensors.full((count, 1, 1), 1, stack.dtype)], step)
    return matrices, determinants


@operator("Inverse", domains=(MICROSOFT,), in_float32=True)
def inverse(x: Value) -> Value:
    """As in onnxruntime, that of a singular matrix holds infinities or NaN."""
    stack = _as_stack(x)
    if not x.size:
        return x
    identity = tensors.broadcast(constant(np.eye(x.shape[-1], dtype=x.dtype)), stack.shape)
    return tensors.reshape(tensors.cut(_eliminated(tensors.concat([stack, identity], 2))[0], 2, x.shape[-1]), x.shape)


@operator("Det", in_float32=True)
def determinant(x: Value) -> Value:
    stack = _as_stack(x)
    if not x.size:
        return tensors.full(x.shape[:-2], 1, x.dtype)
    # A NaN is passed over as a pivot, and could so leave a zero.
    has_nan = tensors.reduce(functions.is_nan(stack), Combiner.MAXIMUM, [1, 2])
    return tensors.reshape(has_nan.select(math.nan, _eliminated(stack)[1]), x.shape[:-2])
