"""Makes the operands of a matrix product from a graph's values."""

import math
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from ...compiler.ir.dtypes import FLOATS_OF_16_OR_32_BITS
from ...compiler.ir.graph import Value
from ...compiler.ir.levels import is_byte
from ...compiler.ir.primitives import Conv, MatMul
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .fragments import ON_TENSOR_CORES
from .layout import CHEAP, GpuLayout
from .matrices import Matrix
from .weights import Weights

# On each multiprocessor. With more elements than this to read slowly, a launch that puts them in order pays.
_WORTH_A_LAUNCH = 16_000
_WORTH_STAGING = 100_000  # likewise, for a copy that a pipeline can fetch ahead
_USUAL_COLUMNS = 32  # of a block, all of which read the left operand


def is_cheap(formula: Formula) -> bool:
    """Returns whether a kernel can afford to compute the formula again in each of its blocks."""
    return formula.work <= CHEAP and not formula.tables and not any(view.picks for view in formula.operands)


def is_tiled(product: Conv | MatMul, left: Value) -> bool:
    """Returns whether a product's types suit the tiled kernels. Integers do if `integer_products` has prepared them."""
    return product.widens or left.dtype in FLOATS_OF_16_OR_32_BITS


def rows_of(layout: GpuLayout, x: Value, stacks: Sequence[int]) -> Matrix:
    formula = layout.formula(x, if_only=is_cheap)
    return Matrix(formula.arranged(lambda view: view.broadcast((*stacks, *x.shape[-2:]))), (len(stacks), 1, 1))


def columns_of(layout: GpuLayout, x: Value, stacks: Sequence[int]) -> Matrix:
    matrix, last = rows_of(layout, x, stacks), len(stacks) + 1
    return Matrix(matrix.formula.arranged(lambda view: view.permute([*range(last - 1), last, last - 1])), matrix.axes)


def left_source(
    layout: GpuLayout, x: Value, order: Sequence[int], columns: int, arrange: Callable[[Formula], Matrix]
) -> Formula:
    """Returns what `arrange` should make the left operand from: the value in place, or a copy with axes in `order`."""
    # A quantiser looks cheap, but it may divide, and its bytes take little to store.
    if not is_cheap(peeked := layout.peek(x)) or (is_byte(x.dtype) and not peeked.only_reads):
        layout.view(x, order)
    copy = View.new(x.shape, x.dtype, order)
    matrix, ordered = arrange(layout.peek(x)), Formula.reading(copy, x.dtype)
    is_quick = matrix.runs_along_depth and (matrix.formula.only_reads or not matrix.margins)
    reads = math.prod(matrix.sizes) * max(columns // _USUAL_COLUMNS, 1)
    if x.dtype in ON_TENSOR_CORES and layout.gpu.is_nvidia and reads > _WORTH_STAGING * layout.gpu.multiprocessors:
        is_quick = matrix.is_plain or (is_quick and not arrange(ordered).is_plain)
    if is_quick or reads <= _WORTH_A_LAUNCH * layout.gpu.multiprocessors or not arrange(ordered).runs_along_depth:
        return layout.formula(x)
    layout.move(x, copy.needing(layout.extents(x)))
    return ordered


def weights_of(layout: GpuLayout, value: Value, key: Hashable, array: np.ndarray, panel_width: int | None) -> Weights:
    """Returns weights that are stored once for each encoding. The key says how the array was made from the value."""
    return Weights(
        array, value.dtype, lambda encoding, encode: layout.stored((value, key, encoding), encode), panel_width
    )
