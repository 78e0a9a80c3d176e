"""Plans the nodes that a formula can follow: reductions, products and windows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from ...compiler.ir import primitives
from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import FLOAT, HALF
from ...compiler.ir.encoded import EncodedMatMul
from ...compiler.ir.expression import Operand, Total
from ...compiler.ir.extents import Extent
from ...compiler.ir.graph import Value
from ...compiler.ir.layers import Attention, Standardise
from ...compiler.plan.formula import Formula
from ...compiler.plan.panels import Panels
from ...compiler.plan.views import View
from .attending import plan_attention
from .codes import FragmentPanels
from .convolving import plan_conv, plan_pool
from .fragments import MMA
from .layout import GpuLayout
from .matrices import Matrix
from .norms import standardised_sums
from .opencl.gpu import OpenClGpu
from .operands import columns_of, is_cheap, is_tiled, left_source, rows_of, weights_of
from .product import Columns, Product
from .results import Results
from .rows import rows
from .steps import joined_origins
from .weights import Weights

_MOST_REDUCED_ROWS = 4


def _totalled(
    layout: GpuLayout,
    output: View,
    formula: Formula,
    terms: Formula,
    combiner: Combiner,
    axes: Sequence[int],
    depth: Extent | None = None,
) -> None:
    """Reduces the terms and applies a formula. The output and the formula keep each reduced axis, with size one."""
    shape = terms.operands[0].shape
    total = Formula(Total(terms.expression.dtype, combiner, tuple(axes), terms.expression), terms.views)
    for call in rows(
        output, formula.arranged(lambda view: view.broadcast(shape)).after(total), shape, layout.gpu, depth
    ):
        layout.add(call)


def _reduction(layout: GpuLayout, reduce: primitives.Reduce, result: Value, formula: Formula, x: Value) -> None:
    terms = layout.formula(x)
    output = layout.place(result, terms.order_for(x.shape))
    _totalled(layout, output, formula, terms, reduce.combiner, reduce.axes, layout.depth(result))


def _matmul(
    layout: GpuLayout, matmul: primitives.MatMul, result: Value, formula: Formula, left: Value, right: Value
) -> None:
    output, stacks = layout.place_rows(result), result.shape[:-2]
    if not is_tiled(matmul, left):
        _matmul_of_any_type(layout, output, formula, left, right)
        return
    columns: Matrix | Weights
    if right.data is not None and math.prod(right.shape[:-2]) == 1:
        array = layout.product_weights(right).reshape(right.shape[-2:]).T[None]
        columns, stack_axes = weights_of(layout, right, (), array, matmul.panel_width), 0
    else:
        columns, stack_axes = columns_of(layout, right, stacks), len(stacks)

    def as_rows(source: Formula) -> Matrix:
        whole = source.arranged(lambda view: view.broadcast((*stacks, *left.shape[-2:])))
        return Matrix(whole, (stack_axes, result.rank - 1 - stack_axes, 1))

    norm = None
    if left in layout.folded_norms:
        assert left.producer and isinstance(left.producer.primitive, Standardise) and isinstance(columns, Weights)
        norm, layout.origins = left.producer.primitive, joined_origins([left.producer.origins, layout.origins])
        lines = as_rows(layout.formula(left.operands[0]))
        formula = formula.after(standardised_sums(norm, columns.array[0].T, result.shape))
    else:
        lines = as_rows(left_source(layout, left, range(left.rank), result.shape[-1], as_rows))
    results = Results(output, formula, stack_axes)
    layout.plan(Product("matmul", lines, (Columns(columns),), (results,), left.dtype, layout.depth(result), norm))


def _encoded_matmul(layout: GpuLayout, matmul: EncodedMatMul, result: Value, formula: Formula, left: Value) -> None:
    """The weights are a formula, which each lane applies to the codes that it has loaded."""
    output = layout.place_rows(result)
    if left.dtype == HALF and layout.gpu.is_nvidia and FragmentPanels.suit(matmul.matrix):
        weights = FragmentPanels(matmul.matrix, MMA.groups).as_matrix()
    else:
        weights = Matrix(Panels.only_one(matmul.matrix).formula(left.dtype), (0, 1, 3))
    has_whole_blocks = matmul.matrix.blocks * matmul.matrix.encoding.block == matmul.matrix.depth
    has_few_rows = math.prod(left.shape[:-1]) <= _MOST_REDUCED_ROWS
    if left.dtype == FLOAT and has_few_rows and has_whole_blocks and not isinstance(layout.gpu, OpenClGpu):
        _as_reduction(layout, output, formula, layout.formula(left, if_only=is_cheap), weights.formula)
        return

    def as_rows(source: Formula) -> Matrix:
        return Matrix(source, (0, left.rank - 1, 1))

    lines = as_rows(left_source(layout, left, range(left.rank), result.shape[-1], as_rows))
    kind, results = f"{matmul.matrix.encoding.code.name}_matmul", Results(output, formula, 0)
    layout.plan(Product(kind, lines, (Columns(weights),), (results,), left.dtype))


def _as_reduction(layout: GpuLayout, output: View, formula: Formula, left: Formula, weights: Formula) -> None:
    """Decodes a weight once for each row. In a tile of float32, eight lanes decode it, however few the rows are."""
    (*outer, columns), depth = output.shape, weights.operands[0].shape[1:]
    shape, depth_axes = (*depth, *output.shape), range(len(outer), len(outer) + len(depth))

    def of_left(view: View) -> View:
        return view.regroup((*outer, *depth)).permute([*depth_axes, *range(len(outer))]).with_axis(len(shape) - 1)

    def of_weights(view: View) -> View:
        return view.narrow(0, 0, columns).permute((1, 2, 3, 0)).regroup((*depth, *[1] * len(outer), columns))

    def with_depth_axes(view: View) -> View:
        return view.regroup((1, 1, 1, *view.shape))

    product_of_two = Formula.of(
        Operand(FLOAT, 0) * Operand(FLOAT, 1), [left.arranged(of_left), weights.arranged(of_weights)]
    )
    terms = product_of_two.arranged(lambda view: view.broadcast(shape))
    _totalled(layout, with_depth_axes(output), formula.arranged(with_depth_axes), terms, Combiner.SUM, range(3))


def _matmul_of_any_type(layout: GpuLayout, output: View, formula: Formula, left: Value, right: Value) -> None:
    stacks, shape = output.shape[:-2], (*output.shape, left.shape[-1])
    lines, columns = rows_of(layout, left, stacks).formula, columns_of(layout, right, stacks).formula
    factors = [
        lines.arranged(lambda view: view.with_axis(len(stacks) + 1).broadcast(shape)),
        columns.arranged(lambda view: view.with_axis(len(stacks)).broadcast(shape)),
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


PLANS: dict[Any, Callable[..., None]] = {
    primitives.Reduce: _reduction,
    primitives.MatMul: _matmul,
    EncodedMatMul: _encoded_matmul,
    Attention: plan_attention,
    primitives.Conv: plan_conv,
    primitives.Pool: plan_pool,
}
