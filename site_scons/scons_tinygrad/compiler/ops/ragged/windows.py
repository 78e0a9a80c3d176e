"""Convolution and pooling of images whose sides vary. The padding is made to look like the image's margin."""

import functools
from collections.abc import Sequence
from typing import Any

from ...ir import checks, dtypes, functions, integers, ragged, scalars, tensors
from ...ir.combiner import Combiner
from ...ir.dtypes import NeedsFixedLength, Number
from ...ir.graph import Value
from ...ir.primitives import Window
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..registry import ragged_rule
from ..windows import Placement
from . import Plain
from .elements import combined, each_item, mean_of, refuse_lengths

Sizes = Sequence[int] | None


def _sides(x: Tensor, *others: Tensor | None) -> list[int]:
    """Returns the image's axes after its channels that have lengths."""
    refuse_lengths(x, [1])
    for other in filter(None, others):
        refuse_lengths(other, range(other.rank))
    return [axis for axis in as_ragged(x).lengths if axis > 1]


def _slid(x: Ragged, size: Sequence[int], where: Placement, fill: Number) -> tuple[Value, dict[int, Value]]:
    """Returns the image with the fill where a window may reach past a length, and the lengths of the result."""
    window, lengths = where.declared(x.padded, size), dict(x.lengths)
    if where.auto_pad.startswith("SAME") and any(window.strides[axis - 2] > 1 for axis in _sides(x)):
        raise NeedsFixedLength("has a stride, and margins from auto_pad that would change with its input's size")
    for axis in _sides(x):
        lengths[axis] = _count_of_windows(x.lengths[axis], window, axis - 2, rounds_up=bool(where.ceil_mode))
    # Winograd's transform mixes the pixels of neighbouring windows, so whatever lay there would change its rounding.
    reached = [axis for axis in _sides(x) if window.after[axis - 2] or where.ceil_mode or tuple(size) == (3, 3)]
    marked = Ragged(x.marked({*_sides(x)} - {*reached}), x.lengths)
    return marked.filled(fill, reached), lengths


def _count_of_windows(length: Value, window: Window, side: int, *, rounds_up: bool) -> Value:
    before, stride = window.before[side], window.strides[side]
    spare = integers.simplified(length + (before + window.after[side] - window.spans[side]))
    checks.fail_if(spare < 0)
    if stride == 1 and not rounds_up and integers.one(spare).low >= -1:
        return spare + 1
    spare = functions.at_least(spare, 0) if integers.one(spare).low < 0 else spare
    steps = (spare + (stride - 1) if rounds_up else spare) / stride
    # A window may not start in the margin after the image.
    return (steps * stride < length + before).select(steps + 1, steps) if rounds_up else steps + 1


@ragged_rule("Conv", "FusedConv")
def conv(
    plain: Plain,
    x: Tensor,
    weights: Tensor,
    *others: Tensor | None,
    auto_pad: str = "",
    pads: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
) -> Tensor:
    if not _sides(x, weights, *others) or any(others[1:]):
        return each_item(plain, x, weights, *others)
    image, lengths = _slid(as_ragged(x), weights.shape[2:], Placement(auto_pad, pads, strides, dilations), 0)
    return ragged.of(plain(image, weights, *others), lengths)


def _pool(
    name: str,
    plain: Plain,
    x: Ragged,
    *,
    outputs: int,
    kernel_shape: Sequence[int],
    auto_pad: str = "",
    pads: Sizes = None,
    strides: Sizes = None,
    dilations: Sizes = None,
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Any:
    if not _sides(x):
        return each_item(plain, x)
    if outputs > 1 or (count_include_pad and ceil_mode):
        raise NeedsFixedLength("has sizes that depend on the data, and returns indices or counts its last margin")
    where = Placement(auto_pad, pads, strides, dilations, ceil_mode)
    image, lengths = _slid(x, kernel_shape, where, dtypes.extremes(x.dtype)[0] if name == "MaxPool" else 0)
    pooled = plain(image)[0] if name == "MaxPool" else plain(image)
    if name == "AveragePool" and not count_include_pad and image.made_by(scalars.SELECT):
        ones = Ragged(tensors.full((1, 1, *x.shape[2:]), 1, x.dtype), x.lengths)
        pooled = pooled / plain(ones.filled(0, _sides(x)))  # the share of each window that is not padding
    return ragged.of(pooled, lengths)


for _name in ("AveragePool", "LpPool", "MaxPool"):
    ragged_rule(_name)(functools.partial(_pool, _name))


@ragged_rule("ConvTranspose")
def transposed_conv(
    plain: Plain, x: Tensor, *others: Tensor | None, strides: Sizes = None, output_shape: Sizes = None
) -> Tensor:
    """Each further pixel of the input adds a stride to the result, whatever its margins are."""
    if not (sides := _sides(x, *others)) or output_shape:
        return each_item(plain, x, *others)
    whole = as_ragged(x)
    found, lengths = plain(whole.filled(0, sides), *others), dict(whole.lengths)
    for axis in sides:
        stride = strides[axis - 2] if strides else 1
        length = integers.simplified(lengths[axis] * stride + (found.shape[axis] - x.shape[axis] * stride))
        checks.fail_if((lengths[axis] < 1) | (length < 1))
        lengths[axis] = functions.at_least(length, 0) if integers.one(length).low < 0 else length
    return ragged.of(found, lengths)


@ragged_rule("GlobalAveragePool")
def global_average(plain: Plain, x: Ragged) -> Tensor:
    kept = {axis: length for axis, length in x.lengths.items() if axis < 2}
    return ragged.of(mean_of(x, range(2, x.rank)) if len(kept) < len(x.lengths) else plain(x.padded), kept)


@ragged_rule("GlobalMaxPool")
def global_maximum(_: Plain, x: Ragged) -> Tensor:
    kept = {axis: length for axis, length in x.lengths.items() if axis < 2}
    return ragged.of(combined(x, Combiner.MAXIMUM, range(2, x.rank)), kept)


@ragged_rule("DepthToSpace")
def depth_to_space(plain: Plain, x: Ragged, *, blocksize: int) -> Tensor:
    return ragged.of(plain(x.padded), {**x.lengths, **{axis: x.lengths[axis] * blocksize for axis in _sides(x)}})
