"""Operators that work on each element or each item of a batch alone, and those that combine elements."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from ...ir import checks, dtypes, functions, ragged, tensors
from ...ir.combiner import Combiner
from ...ir.dtypes import INT64, NeedsFixedLength, Number
from ...ir.graph import Value
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..reductions import exponentials
from ..registry import ragged_rule
from . import Plain
from .shapes import Setting, known, without_axes


def with_lengths(found: Any, lengths: dict[int, Value]) -> Any:
    """Axes may count from the end."""
    if isinstance(found, Sequence):
        return [with_lengths(result, lengths) for result in found]
    return found and ragged.of(found, {axis % found.rank: length for axis, length in lengths.items()})


def padded_of(inputs: Sequence[Tensor | None]) -> list[Value | None]:
    return [as_ragged(x).padded if x else None for x in inputs]


def refuse_lengths(x: Tensor | None, axes: Sequence[int]) -> None:
    if isinstance(x, Ragged) and x.lengths.keys() & {axis % x.rank for axis in axes}:
        raise NeedsFixedLength("works along an axis whose length depends on the data")


@ragged_rule("arithmetic", "unary", "BiasAdd")
def each_element(plain: Plain, *inputs: Tensor | None) -> Any:
    padded, lengths = ragged.broadcast_together([as_ragged(x) for x in inputs if x])
    return with_lengths(plain(*(x and padded.pop(0) for x in inputs)), lengths)


@ragged_rule("CastLike", "Dropout", "Trilu")
def like_the_first(plain: Plain, x: Tensor, *others: Tensor | None) -> Any:
    return with_lengths(plain(*padded_of([x, *others])), dict(as_ragged(x).lengths))


@ragged_rule("QuantizeLinear", "DequantizeLinear")
def by_scales(plain: Plain, x: Tensor, *others: Tensor | None, axis: int = 1) -> Any:
    """Scales or zero points whose lengths vary must be as long as what they are for."""
    for other in (other for other in others if isinstance(other, Ragged)):
        if other.rank > 1:  # it has one for each block along the axis
            refuse_lengths(other, [axis])
        for own, length in other.lengths.items():
            checks.fail_if(length.differs(as_ragged(x).size_along(own if other.rank > 1 else axis % x.rank)))
    return like_the_first(plain, x, *others)


@ragged_rule("windows", "FusedConv", "ConvInteger", "QLinearConv", "SpaceToDepth", "LRN")
def each_item(plain: Plain, x: Tensor, *others: Tensor | None) -> Any:
    refuse_lengths(x, range(1, x.rank))
    for other in filter(None, others):
        refuse_lengths(other, range(other.rank))
    return with_lengths(plain(*padded_of([x, *others])), dict(as_ragged(x).lengths))


@ragged_rule("BatchNormalization")
def each_channel(plain: Plain, x: Ragged, *others: Tensor, training_mode: int = 0, is_test: int = 1) -> Any:
    refuse_lengths(x, range(x.rank) if training_mode or not is_test else [min(1, x.rank - 1)])
    for other in others:
        refuse_lengths(other, range(other.rank))
    return like_the_first(plain, x, *others)


@ragged_rule("InstanceNormalization", "GroupNormalization")
def each_group(plain: Plain, x: Ragged, scale: Value, bias: Value, *, epsilon: float, num_groups: int = 0) -> Any:
    refuse_lengths(x, [1])
    if x.lengths.keys() <= {0}:
        return like_the_first(plain, x, scale, bias)
    wide = x.padded.convert(dtypes.FLOAT) if x.dtype == dtypes.HALF else x.padded
    grouped = tensors.reshape(wide, (x.shape[0], num_groups or x.shape[1], -1, *x.shape[2:]))
    lengths, axes = {axis + 1: own for axis, own in x.lengths.items() if axis}, range(2, grouped.rank)
    centred = grouped - mean_of(Ragged(grouped, lengths), axes)
    factor = 1 / functions.square_root(mean_of(Ragged(centred * centred, lengths), axes) + epsilon)
    scale, bias = (
        tensors.along(tensors.repeat(own, [x.shape[1] // own.size], each=True).convert(wide.dtype), 1, x.rank)
        for own in (scale, bias)
    )
    return ragged.of((tensors.reshape(centred * factor, x.shape) * scale + bias).convert(x.dtype), x.lengths)


@ragged_rule("DynamicQuantizeLinear")
def quantised_by_range(plain: Plain, x: Ragged) -> list[Tensor]:
    """The range always includes 0, so zeros do not change it."""
    levels, *settings = plain(x.filled(0))
    return [ragged.of(levels, x.lengths), *settings]


@ragged_rule("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
def each_row(plain: Plain, x: Tensor, *others: Tensor | None, axis: int = -1) -> Any:
    refuse_lengths(x, range(axis % x.rank, x.rank))
    return each_element(plain, x, *others)


@ragged_rule("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def each_summed_row(plain: Plain, x: Tensor, skip: Tensor, *others: Tensor | None) -> Any:
    for part in (x, skip):
        refuse_lengths(part, [-1])
    padded, lengths = ragged.broadcast_together([as_ragged(x), as_ragged(skip)])
    return with_lengths(plain(*padded, *others), lengths)


@ragged_rule("LpNormalization")
def unit_vectors(plain: Plain, x: Ragged, *, axis: int) -> Tensor:
    return ragged.of(plain(x.filled(0, [axis % x.rank])), x.lengths)


def _define_running(name: str, neutral: int) -> None:
    @ragged_rule(name)
    def rule(plain: Plain, x: Tensor, axis: Value, *, reverse: int) -> Tensor:
        """Going backward, it meets the padding first."""
        whole, axes = as_ragged(x), [along % x.rank for along in known(axis)]
        return ragged.of(plain(whole.filled(neutral, axes if reverse else []), axis), whole.lengths)


_define_running("CumSum", 0)
_define_running("CumProd", 1)


@ragged_rule("LogSoftmax", "Hardmax")
def normalised(plain: Plain, x: Ragged, *, axis: int, opset: int) -> Tensor:
    axes = [axis % x.rank] if opset >= 13 else range(axis % x.rank, x.rank)
    return ragged.of(plain(x.filled(-math.inf, axes)), x.lengths)


@ragged_rule("Softmax")
def softmax(plain: Plain, x: Ragged, *, axis: int, opset: int) -> Tensor:
    if axis % x.rank not in x.lengths or (opset < 13 and axis % x.rank < x.rank - 1):
        return normalised(plain, x, axis=axis, opset=opset)
    wide = x.padded.convert(dtypes.FLOAT) if x.dtype == dtypes.HALF else x.padded
    return ragged.of(shares(Ragged(wide, x.lengths), axis % x.rank).padded.convert(x.dtype), x.lengths)


def shares(x: Ragged, axis: int) -> Ragged:
    """Returns a softmax. Each of its two reductions says where its own terms end, so that a kernel can stop there."""
    powers = exponentials(x.filled(-math.inf, [axis]), axis)
    return Ragged(powers * (1 / tensors.total(Ragged(powers, x.lengths).filled(0, [axis]), [axis])), x.lengths)


def combined(x: Ragged, combiner: Combiner, axes: Iterable[int]) -> Value:
    """The axes stay. With ranges, each that has a length is reduced alone, so that a kernel can stop at that length."""
    padded, axes = x.padded, list(axes)
    if not ragged.has_ranges():
        return tensors.reduce(x.filled(combiner.start(x.dtype), axes), combiner, axes)
    for axis in sorted(x.lengths.keys() & set(axes)):
        padded = tensors.reduce(Ragged(padded, x.lengths).filled(combiner.start(x.dtype), [axis]), combiner, [axis])
    return tensors.reduce(padded, combiner, axes)


def mean_of(x: Ragged, axes: Sequence[int]) -> Value:
    wide = x.padded.convert(dtypes.FLOAT) if x.dtype == dtypes.HALF else x.padded
    count = math.prod((x.size_along(axis) for axis in axes), start=Value.literal(1, INT64))
    total = combined(Ragged(wide, x.lengths), Combiner.SUM, axes)
    return (total / functions.at_least(count, 1).convert(wide.dtype)).convert(x.dtype)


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
        if name == "ReduceMean" and whole.lengths.keys() & set(named):
            return _reduced(whole, mean_of(whole, named), named, keepdims=keepdims)
        terms = whole.filled(neutral(x.dtype), named)
        return _reduced(whole, plain(terms, axes=named, keepdims=1), named, keepdims=keepdims)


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


@ragged_rule("Det", "Inverse")
def each_matrix(plain: Plain, x: Ragged) -> Tensor:
    refuse_lengths(x, (-2, -1))
    return ragged.of(plain(x.padded), x.lengths)


@ragged_rule("GridSample")
def grid_sample(plain: Plain, image: Tensor, grid: Tensor) -> Tensor:
    refuse_lengths(image, range(1, image.rank))
    refuse_lengths(grid, [-1])
    pixels, points = ragged.matched([as_ragged(image), as_ragged(grid)], (0, 0))
    lengths = {axis + (axis > 0): length for axis, length in points.lengths.items()}
    return ragged.of(plain(pixels.padded, points.padded), lengths)


@ragged_rule("RoiAlign")
def align_regions(plain: Plain, image: Tensor, boxes: Tensor, batches: Tensor) -> Tensor:
    refuse_lengths(image, range(4))
    corners, numbers = ragged.matched([as_ragged(boxes), as_ragged(batches)], (0, 0))
    return ragged.of(plain(image, corners.filled(0), numbers.filled(0)), {0: corners.size_along(0)})
