"""Plans convolution and pooling: as a matrix product of an image's patches, or as a sliding window."""

import functools
from dataclasses import replace

import numpy as np

from ...compiler.ir.combiner import Combiner
from ...compiler.ir.graph import Value
from ...compiler.ir.levels import is_byte
from ...compiler.ir.primitives import Conv, Pool, Window
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import channels_last
from ...compiler.plan.views import View
from . import unfolding
from .layout import GpuLayout
from .matrices import Margin, Matrix
from .operands import is_cheap, is_tiled, left_source, weights_of
from .product import Columns, Product
from .results import Results
from .weights import Weights
from .window import Slide, slide

_SMALLEST_GROUP = 16  # of weights for each tap, below which a matrix step would mostly multiply zeros


def plan_conv(layout: GpuLayout, conv: Conv, result: Value, formula: Formula, image: Value, weights: Value) -> None:
    if unfolding.is_worthwhile(layout, conv, result, image, weights):
        conv, image, weights = unfolding.unfolded(layout, conv, image, weights)
    output, groups = layout.place(result, channels_last(result.rank)), conv.groups
    (batch, channels, *extent), (_, depth, *size) = result.shape, weights.shape
    filters = channels // groups
    has_small_groups = groups > 1 and (depth == 1 or depth * filters < _SMALLEST_GROUP)
    if not is_tiled(conv, image) or (has_small_groups and not is_byte(image.dtype)):
        _slide(layout, output, formula, image, conv.window, Combiner.SUM, _by_tap(layout, weights, groups))
        return
    patches = functools.partial(_patches, conv, image)
    source = left_source(layout, image, channels_last(image.rank), filters, patches)
    grouped, depth_last = (
        (groups, filters, depth, *size),
        (0, 1, *(axis + 2 for axis in _depth_order(conv, image, source))),
    )
    right: Matrix | Weights
    if weights.data is None:
        columns = layout.view(weights).regroup(grouped).permute(depth_last)
        right = Matrix(Formula.reading(columns, weights.dtype), (1, 1, result.rank - 1))
    else:
        array = layout.product_weights(weights).reshape(grouped).transpose(depth_last)
        right = weights_of(layout, weights, (groups, depth_last), array, conv.panel_width)

    def by_group(view: View) -> View:
        return view.regroup((batch, groups, filters, *extent)).permute([1, 0, *range(3, result.rank + 1), 2])

    results = Results(by_group(output), formula.arranged(by_group), 1)
    layout.plan(Product("conv", patches(source), (Columns(right),), (results,), image.dtype))


def _depth_order(conv: Conv, image: Value, source: Formula) -> list[int]:
    """Returns the reduction axes in the image's memory order. Axis 0 is the channel, and the window's follow."""
    sizes = (image.shape[1] // conv.groups, *conv.window.size)
    order = channels_last(image.rank) if conv.fixes_depth_order(image.shape[1]) else source.order_for(image.shape)
    return sorted((axis - 1 for axis in order if axis), key=lambda axis: sizes[axis] > 1)


def _patches(conv: Conv, image: Value, source: Formula) -> Matrix:
    """Returns the image's windows as a matrix, whose views are (group, batch, *extent, *reduction axes)."""
    window, first_tap = conv.window, image.rank + 1
    depth_axes = [
        [2, *range(first_tap, first_tap + len(window.size))][axis] for axis in _depth_order(conv, image, source)
    ]

    def arranged(view: View) -> View:
        windows = view.windows(window)
        batch, channels, *others = windows.shape
        grouped = windows.regroup((batch, conv.groups, channels // conv.groups, *others))
        return grouped.permute([1, 0, *range(3, first_tap), *depth_axes])

    padded = [axis for axis, margins in enumerate(zip(window.before, window.after), start=2) if any(margins)]
    margins = tuple(Margin(arranged(_places_along(image, axis)), image.shape[axis]) for axis in padded)
    return Matrix(source.arranged(arranged), (1, image.rank - 1, image.rank - 1), margins, fill=conv.fill)


def _places_along(image: Value, axis: int) -> View:
    """Returns a view in which each element's offset is its index along an axis."""
    strides = tuple(int(other == axis) for other in range(image.rank))  # a side of one has margins to step into too
    return replace(View.new(image.shape, image.dtype), strides=strides)


def _by_tap(layout: GpuLayout, weights: Value, groups: int) -> View:
    """Returns a view of shape (*size, group, filter, depth). If the weights are constant, channels are contiguous."""
    shape, order = (groups, weights.shape[0] // groups, *weights.shape[1:]), [*range(3, weights.rank + 1), 0, 1, 2]
    if weights.data is None:
        return layout.view(weights).regroup(shape).permute(order)
    stored = layout.stored(
        (weights, groups), lambda: np.moveaxis(layout.weights(weights).reshape(shape), (0, 1), (-2, -1))
    )
    return stored.permute([*range(1, weights.rank + 1), 0])


def plan_pool(layout: GpuLayout, pool: Pool, result: Value, formula: Formula, image: Value) -> None:
    _slide(layout, layout.place(result, channels_last(result.rank)), formula, image, pool.window, pool.combiner, None)


def _slide(
    layout: GpuLayout,
    output: View,
    formula: Formula,
    image: Value,
    window: Window,
    combiner: Combiner,
    weights: View | None,
) -> None:
    (batch, channels, *sides), order = image.shape, channels_last(image.rank)
    groups, filters, depth = weights.shape[-3:] if weights else (channels, 1, 1)

    def by_filter(view: View) -> View:
        grouped = view.permute(order).regroup((batch, *sides, groups, 1, depth))
        return grouped.broadcast((batch, *sides, groups, filters, depth))

    if not is_cheap(peeked := layout.peek(image)) or peeked.work > 1:  # more than a conversion
        layout.view(image, order)
    pixels, formula = layout.formula(image).arranged(by_filter), formula.arranged(lambda view: view.permute(order))
    layout.add(slide(Slide(output.permute(order), formula, pixels, weights, window, combiner), layout.gpu))
