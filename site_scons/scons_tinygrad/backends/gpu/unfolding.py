"""Prepares a convolution of few channels, such as a network's first, for the tensor cores.

They read 16 bytes at a time, and a pixel of three channels is shorter than that. So one launch copies each row of each
window into a pixel of its own, padded with zeros, and the convolution is left with a window that is one pixel wide.
"""

import math
from dataclasses import replace

import numpy as np

from ...compiler.ir.dtypes import BOOL, INT32
from ...compiler.ir.expression import Operand
from ...compiler.ir.graph import Value
from ...compiler.ir.primitives import Conv, Window
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import channels_last
from ...compiler.plan.views import Pick, View
from .fragments import ON_TENSOR_CORES, layout_for
from .layout import GpuLayout

_WORTH_A_LAUNCH = 50_000  # elements that the convolution would read one at a time, on each multiprocessor
_USUAL_COLUMNS = 64  # that a block computes from one reading of the image
_FEWEST_ROWS = 64  # of the image. With fewer, the table of offsets that all its rows share would be much of the work
_MOST_GROWTH = 2  # The copy may have so many times the elements of the image and the result together.
_MOST_REPEATED_WORK = 16  # which is about a quantiser's. The copy computes a pixel again for each window over it


def is_worthwhile(layout: GpuLayout, conv: Conv, result: Value, image: Value, weights: Value) -> bool:
    has_own_weights = weights.data is not None and weights.data.dtype == weights.dtype and conv.panel_width is None
    if not (layout.gpu.is_nvidia and image.dtype in ON_TENSOR_CORES and has_own_weights and conv.groups == 1):
        return False
    (_, channels, *size), in_a_load = weights.shape, layout_for(image.dtype).elements
    has_few_channels = channels % in_a_load > 0 and channels < 2 * in_a_load
    rows, depth = math.prod(image.shape[:-1]) // channels, _new_channels(conv, image)
    is_mostly_padding = 2 * channels * size[-1] < depth
    is_too_large = rows * result.shape[-1] * depth > _MOST_GROWTH * (image.size + result.size)
    reads = result.size * channels * math.prod(size) / min(result.shape[1], _USUAL_COLUMNS)
    return (
        has_few_channels
        and rows >= _FEWEST_ROWS
        and reads > _WORTH_A_LAUNCH * layout.gpu.multiprocessors
        and not (is_mostly_padding or is_too_large or layout.extents(image) or layout.extents(result))
    )


def _new_channels(conv: Conv, image: Value) -> int:
    in_a_row = image.shape[1] * conv.window.size[-1]
    return in_a_row + -in_a_row % layout_for(image.dtype).elements


def _may_be_repeated(formula: Formula) -> bool:
    return formula.work <= _MOST_REPEATED_WORK and not any(view.picks for view in formula.operands)


def unfolded(layout: GpuLayout, conv: Conv, image: Value, weights: Value) -> tuple[Conv, Value, Value]:
    """Plans the copy. Returns the convolution that is left, with its image and its weights."""
    window, (batch, channels, *sides) = conv.window, image.shape
    width, depth = window.extent(image.shape)[-1], _new_channels(conv, image)
    shape = (batch, depth, *sides[:-1], width)
    # For each new pixel and each of its channels, these say which of the image's it holds.
    tap, channel = np.divmod(np.arange(depth), channels)
    column = np.arange(width)[:, None] * window.strides[-1] + tap * window.dilations[-1] - window.before[-1]
    is_inside = (tap < window.size[-1]) & (column >= 0) & (column < sides[-1])

    def spread(table: np.ndarray) -> View:
        return View.of(table).permute((1, 0)).regroup((1, depth, *[1] * len(sides[:-1]), width)).broadcast(shape)

    def gathered(view: View) -> View:
        offsets = channel * view.strides[1] + column.clip(0, sides[-1] - 1) * view.strides[-1]
        first, start = view.narrow(1, 0, depth, 0).narrow(image.rank - 1, 0, width, 0), int(offsets.min())
        pick = Pick(spread((offsets - start).astype(INT32)), int(offsets.max()) - start + 1, 1)
        return replace(first, offset=first.offset + start, picks=(pick,)) if offsets.any() else first

    pixels = layout.formula(image, if_only=_may_be_repeated).arranged(gathered)
    choice = Operand(BOOL, 0).select(Operand(image.dtype, 1), conv.fill)
    copy = Value(shape, image.dtype)
    layout.views[copy] = View.new(shape, image.dtype, channels_last(image.rank))
    layout.write(layout.views[copy], Formula.of(choice, [Formula.reading(spread(is_inside), BOOL), pixels]))
    filters = _by_new_channel(weights.array(), depth)
    return replace(conv, window=_one_pixel_wide(window)), copy, Value(filters.shape, weights.dtype, filters)


def _one_pixel_wide(window: Window) -> Window:
    settings = (window.size, window.strides, window.dilations, window.before, window.after)
    return Window(*((*own[:-1], last) for own, last in zip(settings, (1, 1, 1, 0, 0))))


def _by_new_channel(weights: np.ndarray, depth: int) -> np.ndarray:
    rows = np.moveaxis(weights, -1, 1).reshape(len(weights), -1, *weights.shape[2:-1], 1)
    return np.pad(rows, [(0, 0), (0, depth - rows.shape[1]), *[(0, 0)] * (weights.ndim - 2)])
