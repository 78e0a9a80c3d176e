"""Operators that work on each element or each item of a batch alone, and those that combine elements."""

import math
from collections.abc import Sequence
from typing import Any

from ...ir import checks, dtypes, functions, ragged, tensors
from ...ir.dtypes import INT64, NeedsFixedLength, Number
from ...ir.graph import Value
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..products import einsum_labels
from ..registry import ragged_rule
from . import Plain
from .shapes import Setting, known, without_axes


def _with_lengths(found: Any, lengths: dict[int, Value]) -> Any:
    """Axes may count from the end."""
    if isinstance(found, Sequence):
        return [_with_lengths(result, lengths) for result in found]
    return found and ragged.of(found, {axis % found.rank: length for axis, length in lengths.items()})


def _padded(inputs: Sequence[Tensor | None]) -> list[Value | None]:
    return [as_ragged(x).padded if x else None for x in inputs]


def _refuse_lengths(x: Tensor | None, axes: Sequence[int]) -> None:
    if isinstance(x, Ragged) and x.lengths.keys() & {axis % x.rank for axis in axes}:
        raise NeedsFixedLength("works along an axis whose length depends on the data")


@ragged_rule("arithmetic", "unary")
def each_element(plain: Plain, *inputs: Tensor | None) -> Tensor:
    padded, lengths = ragged.broadcast_together([as_ragged(x) for x in inputs if x])
    return _with_lengths(plain(*(x and padded.pop(0) for x in inputs)), lengths)


@ragged_rule("CastLike", "Dropout", "QuantizeLinear", "DequantizeLinear", "Trilu")
def like_the_first(plain: Plain, x: Tensor, *others: Tensor | None) -> Any:
    return _with_lengths(plain(*_padded([x, *others])), dict(as_ragged(x).lengths))


@ragged_rule(
    "windows",
    "BatchNormalization",
    "InstanceNormalization",
    "GroupNormalization",
    "FusedConv",
    "DepthToSpace",
    "SpaceToDepth",
)
def each_item(plain: Plain, x: Tensor, *others: Tensor | None, training_mode: int = 0, is_test: int = 1) -> Any:
    _refuse_lengths(x, range(0 if training_mode or not is_test else 1, x.rank))
    for other in filter(None, others):
        _refuse_lengths(other, range(other.rank))
    return _with_lengths(plain(*_padded([x, *others])), dict(as_ragged(x).lengths))


@ragged_rule("LayerNormalization", "RMSNormalization")
def each_row(plain: Plain, x: Tensor, *others: Tensor | None, axis: int = -1) -> Any:
    _refuse_lengths(x, range(axis % x.rank, x.rank))
    return _with_lengths(plain(*_padded([x, *others])), dict(as_ragged(x).lengths))


@ragged_rule("LpNormalization")
def unit_vectors(plain: Plain, x: Ragged) -> Tensor:
    return ragged.of(plain(x.filled(0)), x.lengths)


def _define_running(name: str, neutral: int) -> None:
    @ragged_rule(name)
    def rule(plain: Plain, x: Tensor, axis: Value, *, reverse: int) -> Tensor:
        """Going backward, it meets the padding first."""
        whole, axes = as_ragged(x), [along % x.rank for along in known(axis)]
        return ragged.of(plain(whole.filled(neutral, axes if reverse else []), axis), whole.lengths)


_define_running("CumSum", 0)
_define_running("CumProd", 1)


@ragged_rule("Softmax", "LogSoftmax", "Hardmax")
def softmax(plain: Plain, x: Ragged) -> Tensor:
    return ragged.of(plain(x.filled(-math.inf)), x.lengths)


def _reduced(x: Ragged, result: Value, axes: Sequence[int], *, keepdims: int) -> Tensor:
    lengths = {axis: length for axis, length in x.lengths.items() if axis not in axes}
    return without_axes(result, lengths, [] if keepdims else axes)


def _define_reduction(name: str, neutral: Any) -> None:
    @ragged_rule(name)
    def rule(
        plain: Plain, x: Tensor, axes: Setting | None = None, *, keepdims: int, noop_with_empty_axes: int = 0
    ) -> Tensor:
        whole = as_ragged(x)
        named = [axis % x.rank for axis in known(axes)] or ([] if noop_with_empty_axes else list(range(x.rank)))
        terms = whole.filled(neutral(x.dtype), named)
        if name != "ReduceMean":
            return _reduced(whole, plain(terms, axes=named, keepdims=1), named, keepdims=keepdims)
        wide = terms.convert(dtypes.FLOAT) if x.dtype == dtypes.HALF else terms
        count = math.prod((whole.size_along(axis) for axis in named), start=Value.literal(1, INT64))
        mean = tensors.total(wide, named) / functions.at_least(count, 1).convert(wide.dtype)
        return _reduced(whole, mean.convert(x.dtype), named, keepdims=keepdims)


def _lowest(dtype: Any) -> Number:
    return dtypes.extremes(dtype)[0]


def _highest(dtype: Any) -> Number:
    return dtypes.extremes(dtype)[1]


for _name in ("Sum", "Mean", "SumSquare", "L1", "L2", "LogSum"):
    _define_reduction(f"Reduce{_name}", lambda _: 0)
_define_reduction("ReduceProd", lambda _: 1)
_define_reduction("ReduceMax", _lowest)
_define_reduction("ReduceLogSumExp", _lowest)
_define_reduction("ReduceMin", _highest)


def _define_choice(name: str, worst: Any) -> None:
    @ragged_rule(name)
    def rule(plain: Plain, x: Ragged, *, axis: int, keepdims: int) -> Tensor:
        axis, size = axis % x.rank, x.size_along(axis % x.rank)
        lacks_a_choice = size < 1
        for other in x.lengths.keys() - {axis}:  # an empty result needs none
            lacks_a_choice = (x.lengths[other] > 0).select(lacks_a_choice, False)
        checks.fail_if(lacks_a_choice)
        found = plain(x.filled(worst(x.dtype), [axis]), keepdims=1)
        return _reduced(x, functions.at_most(found, size - 1), [axis], keepdims=keepdims)


_define_choice("ArgMax", _lowest)
_define_choice("ArgMin", _highest)


def _product(left: Ragged, right: Ragged, depths: tuple[int, int]) -> tuple[Ragged, Ragged]:
    left, right = ragged.matched([left, right], depths)
    return Ragged(left.filled(0, depths[:1]), left.lengths), Ragged(right.filled(0, depths[1:]), right.lengths)


@ragged_rule("MatMul")
def matmul(plain: Plain, first: Tensor, second: Tensor) -> Tensor:
    left, right = _product(as_ragged(first), as_ragged(second), (first.rank - 1, max(second.rank - 2, 0)))
    padded, stacks = ragged.broadcast_together([left, right], skipped=2)
    lengths = {axis + (left.rank == 1) + (right.rank == 1): length for axis, length in stacks.items()}
    if left.rank - 2 in left.lengths:
        lengths[-1 - (right.rank > 1)] = left.lengths[left.rank - 2]
    if right.rank > 1 and right.rank - 1 in right.lengths:
        lengths[-1] = right.lengths[right.rank - 1]
    return _with_lengths(plain(*padded), lengths)


@ragged_rule("Gemm", "FusedGemm")
def gemm(
    plain: Plain, first: Tensor, second: Tensor, addend: Tensor | None = None, *, transA: int = 0, transB: int = 0
) -> Tensor:
    _refuse_lengths(addend, (0, 1))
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


@ragged_rule("Det", "Inverse")
def each_matrix(plain: Plain, x: Ragged) -> Tensor:
    _refuse_lengths(x, (-2, -1))
    return ragged.of(plain(x.padded), x.lengths)


@ragged_rule("GridSample")
def grid_sample(plain: Plain, image: Tensor, grid: Tensor) -> Tensor:
    _refuse_lengths(image, range(1, image.rank))
    _refuse_lengths(grid, [-1])
    pixels, points = ragged.matched([as_ragged(image), as_ragged(grid)], (0, 0))
    lengths = {axis + (axis > 0): length for axis, length in points.lengths.items()}
    return ragged.of(plain(pixels.padded, points.padded), lengths)


@ragged_rule("RoiAlign")
def align_regions(plain: Plain, image: Tensor, boxes: Tensor, batches: Tensor) -> Tensor:
    _refuse_lengths(image, range(4))
    corners, numbers = ragged.matched([as_ragged(boxes), as_ragged(batches)], (0, 0))
    return ragged.of(plain(image, corners.filled(0), numbers.filled(0)), {0: corners.size_along(0)})
