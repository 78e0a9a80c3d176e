"""Plans the nodes that a formula can follow. float32 gets tiled kernels, and anything else the general reduction."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...compiler.ir import dtypes, functions, primitives
from ...compiler.ir.dtypes import FLOAT, INT32, Number
from ...compiler.ir.encoded import EncodedMatMul
from ...compiler.ir.expression import Operand
from ...compiler.ir.graph import Value
from ...compiler.ir.layers import Attention
from ...compiler.ir.levels import is_byte
from ...compiler.ir.primitives import Combiner, Window
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import channels_last
from ...compiler.plan.views import View
from . import attention, winograd
from .encoded_gemm import encoded_gemm
from .gemm import gemm
from .layout import CpuLayout
from .reduce import reduce
from .window import slide

_MOST_DOTTED_ROWS = 8  # for which each result is summed along a vector, and then across its lanes
_LONGEST_UNROLLED_WINDOW = 4096  # a tiled kernel keeps one running sum for a window, and writes out each column of it


def _reduction(layout: CpuLayout, primitive: primitives.Reduce, result: Value, formula: Formula, x: Value) -> View:
    source = layout.view(x)
    output, terms = layout.place(result, source.order), Formula.reading(source, x.dtype)
    axes, depth = primitive.axes, layout.depth(result)
    layout.add(reduce(primitive.combiner, output, terms, axes, source.order, formula, layout.machine, depth))
    return output


def _sum_of_products(
    layout: CpuLayout, output: View, left: View, right: View, dtype: np.dtype, inner: int, formula: Formula
) -> None:
    """Sums products over the axes that the operands have beyond the output's. Vectors run along `inner`."""
    shape = np.broadcast_shapes(left.shape, right.shape)
    terms = Formula(Operand(dtype, 0) * Operand(dtype, 1), (left.broadcast(shape), right.broadcast(shape)))
    _combine_last_axes(layout, Combiner.SUM, output, terms, inner if shape[inner] > 1 else len(shape) - 1, formula)


def _combine_last_axes(
    layout: CpuLayout, combiner: Combiner, output: View, terms: Formula, inner: int, formula: Formula
) -> None:
    kept, rank = len(output.shape), len(terms.operands[0].shape)

    def with_last_axes(view: View) -> View:
        return view.regroup((*view.shape, *[1] * (rank - kept)))

    order = sorted(range(rank), key=lambda axis: axis == inner)
    layout.add(
        reduce(
            combiner,
            with_last_axes(output),
            terms,
            range(kept, rank),
            order,
            formula.arranged(with_last_axes),
            layout.machine,
        )
    )


def _matmul(
    layout: CpuLayout, product: primitives.MatMul, result: Value, formula: Formula, left: Value, right: Value
) -> View:
    stacks, depth = result.shape[:-2], layout.depth(result)
    is_cache = left.dtype == FLOAT and not depth and _lies_along_depth_in_an_input(layout, right)
    if is_cache and left.shape[-2] > _MOST_DOTTED_ROWS:
        return _transposed_matmul(layout, result, formula, left, right)
    output = layout.place(result, range(result.rank))
    if is_cache or (left.dtype != FLOAT and not product.widens):
        rows, columns = layout.unpacked(left, -1) if is_cache else layout.view(left), _swapped(layout.view(right))
        rows, columns = rows.with_axis(left.rank - 1), columns.with_axis(right.rank - 2)
        _sum_of_products(layout, output, rows, columns, left.dtype, result.rank - (not is_cache), formula)
        return output
    rows = layout.unpacked(left, -1 if product.widens else None).broadcast((*stacks, *left.shape[-2:]))
    matrices: View | np.ndarray
    if right.data is not None and math.prod(right.shape[:-2]) == 1:
        matrices, batch_axes = layout.product_weights(right).reshape(1, *right.shape[-2:]), 0
    else:
        matrices, batch_axes = layout.unpacked(right, -1).broadcast((*stacks, *right.shape[-2:])), len(stacks)
    layout.add(gemm("matmul", output, rows, matrices, batch_axes, formula, layout.machine, product.panel_width, depth))
    return output


def _lies_along_depth_in_an_input(layout: CpuLayout, right: Value) -> bool:
    """Returns whether it is like the cached keys of a decoder, which no step should copy to transpose them."""
    if not layout.graph.needs or right.data is not None:
        return False
    view = layout.view(right)
    return view.storage.is_input and view.dtype == FLOAT and view.runs_along(-2) and not view.runs_along(-1)


def _swapped(view: View) -> View:
    rank = len(view.shape)
    return view.permute([*range(rank - 2), rank - 1, rank - 2])


def _transposed_matmul(layout: CpuLayout, result: Value, formula: Formula, left: Value, right: Value) -> View:
    """Computes the transpose of the result, for which the left operand is the one that must be transposed."""
    stacks, rank = result.shape[:-2], result.rank
    output = layout.place(result, [*range(rank - 2), rank - 1, rank - 2])
    rows, columns = (
        _swapped(view.broadcast((*stacks, *view.shape[-2:])))
        for view in (layout.view(right), layout.unpacked(left, -2))
    )
    finish = formula.arranged(_swapped)
    layout.add(gemm("matmul", _swapped(output), rows, columns, len(stacks), finish, layout.machine, panel_width=1))
    return output


def _encoded_matmul(layout: CpuLayout, product: EncodedMatMul, result: Value, formula: Formula, left: Value) -> View:
    output = layout.place(result, range(result.rank))
    layout.add(encoded_gemm(output, layout.unpacked(left, -1), product.matrix, formula, layout.machine))
    return output


def _windows(layout: CpuLayout, image: Value, window: Window, fill: Number) -> View:
    """Returns a view of shape (batch, channel, *extent, *size), over a padded copy if there are margins."""
    has_margins = any(window.before + window.after)
    pixels = layout.with_margins(image, window, fill) if has_margins else layout.unpacked(image)
    none = (0,) * len(window.size)
    return pixels.windows(replace(window, before=none, after=none))


def _can_slide(image: Value, window: Window) -> bool:
    return image.dtype == FLOAT and image.rank <= 4 and math.prod(window.size) <= _LONGEST_UNROLLED_WINDOW


def _conv(
    layout: CpuLayout, conv: primitives.Conv, result: Value, formula: Formula, image: Value, weights: Value
) -> View:
    output, groups = layout.place(result, channels_last(result.rank)), conv.groups
    (batch, channels, *extent), (_, depth, *size) = result.shape, weights.shape
    if depth == 1 and groups > 1 and weights.data is not None and _can_slide(image, conv.window):
        pixels = _each_channel_repeated(layout, image, channels // groups)
        _slide(
            layout, "depthwise", output, pixels, conv.window, np.moveaxis(layout.weights(weights)[:, 0], 0, -1), formula
        )
        return output
    if conv.allows_winograd:
        target, source = (view.permute(channels_last(4)) for view in (output, layout.unpacked(image, 1)))
        finish = formula.arranged(lambda view: view.permute(channels_last(4)))
        taps = layout.weights(weights).transpose(2, 3, 1, 0)
        layout.add(*winograd.convolve(target, source, taps, conv, finish, layout.machine))
        return output
    # (group, batch, *extent, depth, *size)
    if conv.widens:
        windows = layout.unpacked(image, 1 if depth >= layout.machine.dot.group else -1).windows(conv.window)
    else:
        windows = _windows(layout, image, conv.window, 0)
    patches = windows.regroup((batch, groups, depth, *extent, *size))
    patches = patches.permute([1, 0, *range(3, 3 + len(extent)), 2, *range(3 + len(extent), len(patches.shape))])

    def by_group(view: View) -> View:
        return view.regroup((batch, groups, channels // groups, *extent)).permute([1, 0, *range(3, result.rank + 1), 2])

    if image.dtype != FLOAT and not conv.widens:
        filters = _filters_last(layout, weights, groups).regroup(
            (groups, *[1] * (result.rank - 1), channels // groups, depth, *size)
        )
        _sum_of_products(
            layout,
            by_group(output),
            patches.with_axis(result.rank),
            filters,
            image.dtype,
            result.rank,
            formula.arranged(by_group),
        )
        return output
    # The depth axes are the channels of a group and the window's taps, walked in the order of the image's memory.
    order = sorted(range(1 + len(size)), key=lambda axis: -(abs(patches.strides[result.rank + axis]) or math.inf))
    if conv.fixes_depth_order(image.shape[1]):
        order = [*range(1, 1 + len(size)), 0]
    patches = patches.permute([*range(result.rank), *(result.rank + axis for axis in order)])
    depth_first = (0, *(axis + 2 for axis in order), 1)
    matrices: View | np.ndarray
    if weights.data is not None:
        matrices = (
            layout.product_weights(weights)
            .reshape(groups, -1, depth, *size)
            .transpose(depth_first)
            .reshape(groups, -1, channels // groups)
        )
    else:
        source = layout.view(weights).regroup((groups, channels // groups, depth, *size)).permute(depth_first)
        matrices = layout.copy(source, View.new(source.shape, FLOAT)).regroup(
            (groups, depth * math.prod(size), channels // groups)
        )
    layout.add(
        gemm(
            "conv", by_group(output), patches, matrices, 1, formula.arranged(by_group), layout.machine, conv.panel_width
        )
    )
    return output


def _centred_conv(
    layout: CpuLayout, conv: primitives.CentredConv, result: Value, formula: Formula, *operands: Value
) -> View:
    (image, weights, zero), output = operands, layout.place(result, channels_last(result.rank))
    taps = np.moveaxis(layout.weights(weights)[:, 0], 0, -1)
    _slide(layout, "depthwise", output, layout.unpacked(image, 1), conv.window, taps, formula, layout.view(zero))
    return output


def _filters_last(layout: CpuLayout, weights: Value, groups: int) -> View:
    """Returns a view of shape (group, filter, depth, *size). If the weights are constant, filters are contiguous."""
    shape = (groups, weights.shape[0] // groups, *weights.shape[1:])
    if weights.data is None:
        return layout.view(weights).regroup(shape)
    stored = View.of(np.moveaxis(weights.array().reshape(shape), 1, -1))
    return stored.permute([0, len(shape) - 1, *range(1, len(shape) - 1)])


def _each_channel_repeated(layout: CpuLayout, image: Value, times: int) -> View:
    if times == 1:
        return layout.unpacked(image, 1)
    batch, channels, *sides = image.shape
    repeated = layout.view(image).with_axis(2).broadcast((batch, channels, times, *sides))
    spread = View.new((batch, channels * times, *sides), FLOAT, channels_last(image.rank))
    layout.copy(
        repeated,
        spread.needing({axis: own for axis, own in layout.extents(image).items() if axis != 1}).regroup(repeated.shape),
    )
    return spread


def _pool(layout: CpuLayout, pool: primitives.Pool, result: Value, formula: Formula, image: Value) -> View:
    if _suits_vectors_along_rows(layout, pool, result, image):
        return _pool_by_axes(layout, pool, result, formula, image)
    output = layout.place(result, channels_last(result.rank))
    if (
        pool.combiner is Combiner.MAXIMUM
        and is_byte(image.dtype)
        and _can_slide(Value(image.shape, FLOAT), pool.window)
    ):
        largest = (
            functions.at_least(Operand(FLOAT, 0), dtypes.extremes(image.dtype)[0]).convert(INT32).convert(image.dtype)
        )
        _slide(
            layout,
            "max",
            output,
            layout.unpacked(image, 1),
            pool.window,
            None,
            formula.after(Formula(largest, (None,))),
        )
    elif _can_slide(image, pool.window):
        _slide(layout, pool.combiner.value, output, layout.unpacked(image, 1), pool.window, None, formula)
    else:
        terms = Formula.reading(_windows(layout, image, pool.window, pool.combiner.start(image.dtype)), image.dtype)
        _combine_last_axes(layout, pool.combiner, output, terms, 1, formula)
    return output


def _suits_vectors_along_rows(layout: CpuLayout, pool: primitives.Pool, result: Value, image: Value) -> bool:
    """A heat map has too few channels to fill a vector."""
    is_plain = image.rank == 4 and image.dtype == FLOAT and pool.window.strides[-1] == 1 and not layout.extents(image)
    return is_plain and 4 * image.shape[1] <= layout.machine.lanes <= result.shape[-1]


def _pool_by_axes(layout: CpuLayout, pool: primitives.Pool, result: Value, formula: Formula, image: Value) -> View:
    """Combines down each column of a window, and then along its row."""
    window, output = pool.window, layout.place(result, range(4))
    pixels = layout.with_margins(image, window, pool.combiner.start(FLOAT), order=range(4))
    columns = View.new((*result.shape[:3], pixels.shape[3]), FLOAT)
    down = Window((window.size[0], 1), window.strides, window.dilations, (0, 0), (0, 0))
    along = Window((1, window.size[1]), (1, 1), window.dilations, (0, 0), (0, 0))
    passes = (pixels, down, columns, Formula.reading(None, FLOAT)), (columns, along, output, formula)
    for source, own, target, finish in passes:
        _combine_last_axes(layout, pool.combiner, target, Formula.reading(source.windows(own), FLOAT), 3, finish)
    return output


def _slide(
    layout: CpuLayout,
    kind: str,
    output: View,
    pixels: View,
    window: Window,
    weights: np.ndarray | None,
    formula: Formula,
    zero: View | None = None,
) -> None:
    def as_picture(view: View) -> View:
        return (view if len(view.shape) == 4 else view.with_axis(2)).permute(channels_last(4))

    layout.add(
        slide(
            kind,
            as_picture(output),
            as_picture(pixels),
            window.in_two_dimensions(),
            weights,
            formula.arranged(as_picture),
            layout.machine,
            zero,
        )
    )


PLANS: dict[Any, Callable[..., View]] = {
    Attention: attention.plan,
    primitives.Reduce: _reduction,
    primitives.MatMul: _matmul,
    EncodedMatMul: _encoded_matmul,
    primitives.Conv: _conv,
    primitives.CentredConv: _centred_conv,
    primitives.Pool: _pool,
}
