"""Plans the nodes that a formula can follow: reductions, products and windows."""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ...ir import primitives
from ...ir.combiner import Combiner
from ...ir.dtypes import FLOAT, HALF
from ...ir.expression import Operand, Total
from ...ir.graph import Value
from ...ir.primitives import Window
from ..shared.formula import Formula
from ..shared.layout import channels_last
from ..shared.views import View
from .layout import CHEAP, GpuLayout
from .matrices import Margin, Matrix
from .product import Weights, product
from .results import Results
from .rows import rows
from .window import Slide, slide

_SMALLEST_GROUP = 16  # of weights for each tap, below which a matrix step would mostly multiply zeros
# On each multiprocessor. With more elements than this to read slowly, a launch that puts them in order pays.
_WORTH_A_LAUNCH = 16_000
_USUAL_COLUMNS = 32


def is_cheap(formula: Formula) -> bool:
    """Enough for a kernel to compute it again for each of its blocks."""
    return formula.work <= CHEAP and not formula.tables and not any(view.picks for view in formula.operands)


def _totalled(
    layout: GpuLayout, output: View, formula: Formula, terms: Formula, combiner: Combiner, axes: Sequence[int]
) -> None:
    """The output and the formula have the axes that are combined, with one element each."""
    shape = terms.operands[0].shape
    total = Formula(Total(terms.expression.dtype, combiner, tuple(axes), terms.expression), terms.views)
    for call in rows(output, formula.arranged(lambda view: view.broadcast(shape)).after(total), shape, layout.gpu):
        layout.add(call)


def _reduction(layout: GpuLayout, reduce: primitives.Reduce, result: Value, formula: Formula, x: Value) -> None:
    terms = layout.formula(x)
    _totalled(layout, layout.place(result, terms.order_for(x.shape)), formula, terms, reduce.combiner, reduce.axes)


def rows_of(layout: GpuLayout, x: Value, stacks: Sequence[int]) -> Matrix:
    formula = layout.formula(x, if_only=is_cheap)
    return Matrix(formula.arranged(lambda view: view.broadcast((*stacks, *x.shape[-2:]))), (len(stacks), 1, 1))


def columns_of(layout: GpuLayout, x: Value, stacks: Sequence[int]) -> Matrix:
    matrix, last = rows_of(layout, x, stacks), len(stacks) + 1
    return Matrix(matrix.formula.arranged(lambda view: view.permute([*range(last - 1), last, last - 1])), matrix.axes)


def _left_operand(
    layout: GpuLayout, x: Value, order: Sequence[int], columns: int, arrange: Callable[[Formula], Matrix]
) -> Matrix:
    """As it lies, or through a copy with its axes in `order`."""

    def is_quick(formula: Formula) -> bool:
        matrix = arrange(formula)
        reads = math.prod(matrix.sizes) * max(columns // _USUAL_COLUMNS, 1)
        is_direct = matrix.runs_along_depth and (formula.only_reads or not matrix.margins)
        return (
            is_direct or reads <= _WORTH_A_LAUNCH * layout.gpu.multiprocessors or not arrange(ordered).runs_along_depth
        )

    copy = View.new(x.shape, x.dtype, order)
    ordered = Formula.reading(copy, x.dtype)
    if not is_cheap(layout.peek(x)):
        layout.view(x, order)
    if is_quick(layout.peek(x)):
        return arrange(layout.formula(x))
    layout.move(x, copy)
    return arrange(ordered)


def _weights(layout: GpuLayout, value: Value, key: Hashable, array: np.ndarray) -> Weights:
    return Weights(array, lambda arrangement, arrange: layout.stored((value, key, arrangement), arrange))


def _matmul(
    layout: GpuLayout, _: primitives.MatMul, result: Value, formula: Formula, left: Value, right: Value
) -> None:
    output, stacks = layout.place_rows(result), result.shape[:-2]
    if left.dtype not in (HALF, FLOAT):
        _matmul_of_any_type(layout, output, formula, left, right)
        return
    columns: Matrix | Weights
    if right.data is not None and math.prod(right.shape[:-2]) == 1:
        columns, stack_axes = _weights(layout, right, (), layout.weights(right).reshape(right.shape[-2:]).T[None]), 0
    else:
        columns, stack_axes = columns_of(layout, right, stacks), len(stacks)

    def as_rows(source: Formula) -> Matrix:
        whole = source.arranged(lambda view: view.broadcast((*stacks, *left.shape[-2:])))
        return Matrix(whole, (stack_axes, result.rank - 1 - stack_axes, 1))

    lines = _left_operand(layout, left, range(left.rank), result.shape[-1], as_rows)
    results = Results(output, formula, stack_axes)
    layout.add(product("matmul", results, lines, columns, layout.gpu, in_halves=left.dtype == HALF))


def _matmul_of_any_type(layout: GpuLayout, output: View, formula: Formula, left: Value, right: Value) -> None:
    stacks, shape = output.shape[:-2], (*output.shape, left.shape[-1])
    factors = [
        matrix.formula.arranged(functools.partial(_spread, axis=axis, shape=shape))
        for matrix, axis in (
            (rows_of(layout, left, stacks), len(stacks) + 1),
            (columns_of(layout, right, stacks), len(stacks)),
        )
    ]
    terms = Formula.of(Operand(left.dtype, 0) * Operand(left.dtype, 1), factors)
    depth = len(output.shape)
    _totalled(
        layout,
        output.with_axis(depth),
        formula.arranged(lambda view: view.with_axis(depth)),
        terms,
        Combiner.SUM,
        [depth],
    )


def _spread(view: View, axis: int, shape: Sequence[int]) -> View:
    return view.with_axis(axis).broadcast(shape)


def _conv(
    layout: GpuLayout, conv: primitives.Conv, result: Value, formula: Formula, image: Value, weights: Value
) -> None:
    output, groups, window = layout.place(result, channels_last(result.rank)), conv.groups, conv.window
    (batch, channels, *extent), (_, depth, *size) = result.shape, weights.shape
    filters = channels // groups
    if image.dtype not in (HALF, FLOAT) or (groups > 1 and (depth == 1 or depth * filters < _SMALLEST_GROUP)):
        _slide(layout, output, formula, image, window, Combiner.SUM, _by_tap(layout, weights, groups))
        return
    order: list[int] = []  # of the depth's axes, as `patches` last chose it: the channel is 0, and the taps follow

    def patches(source: Formula) -> Matrix:
        """(group, batch, *extent, depth's axes), the last in the order of the image's memory."""
        order[:] = [axis - 1 for axis in source.order_for(image.shape) if axis]
        order.sort(key=lambda axis: (depth, *size)[axis] > 1)

        def arranged(view: View) -> View:
            windows = view.windows(window).regroup((batch, groups, depth, *extent, *size))
            depth_axes = [2, *range(3 + len(size), len(windows.shape))]
            return windows.permute([1, 0, *range(3, 3 + len(size)), *(depth_axes[axis] for axis in order)])

        margins = (
            Margin(arranged(_places_along(image, axis)), image.shape[axis])
            for axis in range(2, image.rank)
            if window.before[axis - 2] or window.after[axis - 2]
        )
        return Matrix(source.arranged(arranged), (1, result.rank - 1, result.rank - 1), tuple(margins))

    def by_group(view: View) -> View:
        return view.regroup((batch, groups, filters, *extent)).permute([1, 0, *range(3, result.rank + 1), 2])

    left, depth_last = _left_operand(layout, image, channels_last(image.rank), filters, patches), [0, 1]
    depth_last += [axis + 2 for axis in order]
    right: Matrix | Weights
    if weights.data is None:
        source = layout.view(weights).regroup((groups, filters, depth, *size)).permute(depth_last)
        right = Matrix(Formula.reading(source, weights.dtype), (1, 1, result.rank - 1))
    else:
        array = layout.weights(weights).reshape(groups, filters, depth, *size).transpose(depth_last)
        right = _weights(layout, weights, (groups, *order), array)
    results = Results(by_group(output), formula.arranged(by_group), 1)
    layout.add(product("conv", results, left, right, layout.gpu, in_halves=image.dtype == HALF))


def _places_along(image: Value, axis: int) -> View:
    """A view in which each element's offset is its place along an axis."""
    return View.new((image.shape[axis], *[1] * (image.rank - 1 - axis)), image.dtype).broadcast(image.shape)


def _by_tap(layout: GpuLayout, weights: Value, groups: int) -> View:
    """(*size, group, filter, depth), with neighbouring channels side by side if the weights are known now."""
    shape, order = (groups, weights.shape[0] // groups, *weights.shape[1:]), [*range(3, weights.rank + 1), 0, 1, 2]
    if weights.data is None:
        return layout.view(weights).regroup(shape).permute(order)
    stored = layout.stored(
        (weights, groups), lambda: np.moveaxis(layout.weights(weights).reshape(shape), (0, 1), (-2, -1))
    )
    return stored.permute([*range(1, weights.rank + 1), 0])


def _pool(layout: GpuLayout, pool: primitives.Pool, result: Value, formula: Formula, image: Value) -> None:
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

    if not is_cheap(peeked := layout.peek(image)) or peeked.work > 1:
        layout.view(image, order)
    pixels, formula = layout.formula(image).arranged(by_filter), formula.arranged(lambda view: view.permute(order))
    layout.add(slide(Slide(output.permute(order), formula, pixels, weights, window, combiner), layout.gpu))


PLANS: dict[Any, Callable[..., None]] = {
    primitives.Reduce: _reduction,
    primitives.MatMul: _matmul,
    primitives.Conv: _conv,
    primitives.Pool: _pool,
}
