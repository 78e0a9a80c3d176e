"""Matrix products."""

import math
from typing import Any

from ...ir import primitives, ragged, scalars, tensors
from ...ir.dtypes import NeedsFixedLength
from ...ir.graph import Value
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..products import einsum_labels
from ..registry import ragged_rule
from . import Plain
from .elements import refuse_lengths, with_lengths
from .shapes import moved


def _product(left: Ragged, right: Ragged, depths: tuple[int, int]) -> tuple[Ragged, Ragged]:
    left, right = ragged.matched([left, right], depths)
    return Ragged(left.filled(0, depths[:1]), left.lengths), Ragged(right.filled(0, depths[1:]), right.lengths)


def multiplied(first: Tensor, second: Tensor, plain: Plain = tensors.matmul) -> Tensor:
    left, right = _product(as_ragged(first), as_ragged(second), (first.rank - 1, max(second.rank - 2, 0)))
    padded, stacks = ragged.broadcast_together([left, right], skipped=2)
    lengths = {axis + (left.rank == 1) + (right.rank == 1): length for axis, length in stacks.items()}
    if left.rank - 2 in left.lengths:
        lengths[-1 - (right.rank > 1)] = left.lengths[left.rank - 2]
    if right.rank > 1 and right.rank - 1 in right.lengths:
        lengths[-1] = right.lengths[right.rank - 1]
    return with_lengths(plain(*padded), lengths)


def by_groups(first: Tensor, second: Tensor) -> Tensor:
    """Multiplies each of (batch, head, row, depth) by the matrix of its group of heads, without repeating that."""
    left, right = as_ragged(first), as_ragged(second)
    (batch, heads, rows, depth), groups = left.shape, right.shape[1]
    if heads == groups:
        return multiplied(left, right)
    if 2 not in left.lengths:  # a group's heads become rows, which then read its matrix together
        found = as_ragged(
            multiplied(Ragged(tensors.reshape(left.padded, (batch, groups, -1, depth)), left.lengths), right)
        )
        return ragged.of(tensors.reshape(found.padded, (found.shape[0], heads, rows, -1)), found.lengths)

    def split(x: Ragged) -> Ragged:
        padded = tensors.reshape(x.padded, (x.shape[0], groups, -1, *x.shape[2:]))
        return Ragged(padded, {axis + (axis > 1): length for axis, length in x.lengths.items()})

    found = as_ragged(multiplied(split(left), split(right)))
    joined = tensors.reshape(found.padded, (found.shape[0], heads, *found.shape[3:]))
    return ragged.of(joined, {axis - (axis > 1): length for axis, length in found.lengths.items()})


@ragged_rule("MatMul")
def matmul(plain: Plain, first: Tensor, second: Tensor) -> Tensor:
    """An exported attention scales its cached keys and repeats them for each head. Either would copy the cache."""
    left, right = as_ragged(first), as_ragged(second)
    if not (ragged.has_ranges() and left.rank == right.rank == 4):
        return multiplied(left, right, plain)
    if scaled := _scaled_down(right.padded):
        left, right = Ragged(left.padded * scaled[1], left.lengths), Ragged(scaled[0], right.lengths)
    once = _without_repeated_heads(right.padded)
    if once and left.shape[1] == right.shape[1] and 1 not in {*left.lengths, *right.lengths}:
        return by_groups(left, Ragged(once, right.lengths))
    return multiplied(left, right, plain)


def _scaled_down(x: Value) -> tuple[Value, Value] | None:
    """Returns what was multiplied and the factor, if that is one number which cannot make the other side overflow."""
    if x.made_by(scalars.MULTIPLY) and x.dtype.kind == "f":
        tensor, factor = sorted(x.operands, key=lambda operand: operand.data is not None)
        if factor.data is not None and factor.size == 1 and tensor.shape == x.shape and 0 < abs(factor.array()) <= 1:
            return tensor, tensors.reshape(factor, ())
    return None


def _without_repeated_heads(x: Value) -> Value | None:
    primitive = x.producer and x.producer.primitive
    if isinstance(primitive, primitives.Transpose) and primitive.axes == (0, 1, 3, 2):
        once = _without_repeated_heads(x.operands[0])
        return once and primitive(once)
    if not (isinstance(primitive, primitives.Reshape) and (spread := x.operands[0]).made_by(primitives.Broadcast)):
        return None
    if spread.rank != 5 or x.shape != (spread.shape[0], math.prod(spread.shape[1:3]), *spread.shape[3:]):
        return None
    shape, source = (*spread.shape[:2], *spread.shape[3:]), spread.operands[0]
    return tensors.reshape(source, shape) if source.shape == (*shape[:2], 1, *shape[2:]) else None


@ragged_rule("MatMulNBits", "MatMulInteger", "MatMulIntegerToFloat", "QLinearMatMul", "GemmFastGelu", "BiasSplitGelu")
def by_rows(plain: Plain, x: Tensor, *others: Tensor | None) -> Any:
    """Each row meets the same weights."""
    refuse_lengths(x, [-1])
    if any(isinstance(other, Ragged) for other in others):
        raise NeedsFixedLength("has weights whose length depends on the data")
    whole = as_ragged(x)
    return with_lengths(plain(whole.padded, *others), {axis - x.rank: own for axis, own in whole.lengths.items()})


@ragged_rule("DynamicQuantizeMatMul")
def quantised_by_range(plain: Plain, x: Tensor, *others: Tensor | None) -> Any:
    """The range always includes 0, so zeros do not change it."""
    return by_rows(plain, Ragged(as_ragged(x).filled(0), as_ragged(x).lengths), *others)


@ragged_rule("FusedMatMul", "TransposeMatMul")
def fused_matmul(
    _: Plain,
    first: Tensor,
    second: Tensor,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Tensor:
    def arranged(x: Tensor, is_transposed: int, has_batch_inside: int) -> Tensor:
        x = moved(x, 0, -2) if has_batch_inside else x
        return moved(x, -1, -2) if is_transposed and x.rank > 1 else x

    found = as_ragged(multiplied(arranged(first, transA, transBatchA), arranged(second, transB, transBatchB)))
    return ragged.of(found.padded if alpha == 1 else found.padded * alpha, found.lengths)


@ragged_rule("Gemm", "FusedGemm")
def gemm(
    plain: Plain, first: Tensor, second: Tensor, addend: Tensor | None = None, *, transA: int = 0, transB: int = 0
) -> Tensor:
    refuse_lengths(addend, (0, 1))
    left, right = _product(as_ragged(first), as_ragged(second), (1 - transA, transB))
    lengths = {0: left.size_along(transA), 1: right.size_along(1 - transB)}
    return ragged.of(plain(left.padded, right.padded, addend), lengths)


@ragged_rule("Einsum")
def einsum(plain: Plain, *operands: Tensor, equation: str) -> Tensor:
    parts = [as_ragged(x) for x in operands]
    given, wanted = einsum_labels(equation, [x.rank for x in operands])
    lengths: dict[str, Value] = {}
    for label in dict.fromkeys(own[axis] for x, own in zip(parts, given) for axis in x.lengths):
        # An axis that has one element whatever the data is spreads over the others.
        uses = [(at, axis) for at, own in enumerate(given) for axis, other in enumerate(own) if other == label]
        uses = [(at, axis) for at, axis in uses if axis in parts[at].lengths or parts[at].shape[axis] != 1]
        if len(dict(uses)) < len(uses):
            raise NeedsFixedLength("takes a diagonal whose length depends on the data")
        for (at, axis), x in zip(uses, ragged.matched([parts[at] for at, _ in uses], [axis for _, axis in uses])):
            parts[at], lengths[label] = x, x.size_along(axis)
    terms = (x.filled(0, [axis for axis in x.lengths if own[axis] not in wanted]) for x, own in zip(parts, given))
    return ragged.of(plain(*terms), {axis: lengths[label] for axis, label in enumerate(wanted) if label in lengths})
