"""The end of a matrix product: adds up the warps' sums in a fixed order, applies a formula, and stores the results."""

import math
from typing import NamedTuple

from ...compiler.codegen.expr import (
    Expr,
    Name,
    address_of,
    all_of,
    minimum,
)
from ...compiler.codegen.statements import (
    Barrier,
)
from ...compiler.ir.dtypes import FLOAT
from ...compiler.plan.calls import ceiling
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import MOST_LANES, VECTOR_LANE, Run
from .fragments import FragmentLayout
from .kernel import BLOCK, THREAD, THREADS, WARP, WARP_NUMBER, Kernel
from .reader import Sweep
from .tiles import ROW_PADDING, Tile

# `declare_tile` declares these.
BATCH, FIRST_ROW, FIRST_COLUMN = Name("batch"), Name("first_row"), Name("first_column")
BAND, SPLIT, SUMS = Name("band"), Name("split"), Name("sums")
_DOWN, _ALONG = Name("down"), Name("along")  # the row and the column within the block's tile


class Results(NamedTuple):
    output: View  # (stack..., rows..., column)
    formula: Formula  # likewise
    stack_axes: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        shape = self.output.shape
        return math.prod(shape[: self.stack_axes]), math.prod(shape[self.stack_axes : -1]), shape[-1]


def declare_tile(kernel: Kernel, results: Results, tile: Tile) -> int:
    """Declares which results belong to this block and warp, and their SUMS. Returns the number of blocks."""
    batches, rows, columns = results.sizes
    down, across = ceiling(rows, tile.rows), ceiling(columns, tile.columns)
    kernel.let(FIRST_COLUMN, BLOCK % across * tile.columns)
    kernel.let(FIRST_ROW, BLOCK // across % down * tile.rows)
    kernel.let(BATCH, BLOCK // (across * down))
    kernel.let(SPLIT, WARP_NUMBER % tile.splits)
    kernel.let(BAND, WARP_NUMBER // tile.splits)
    if results.output.extents:
        output, stack_axes, last = results.output, results.stack_axes, len(results.output.shape) - 1
        kernel.await_operands()
        kernel.skip_if_padding(output, range(stack_axes), BATCH, 1)
        kernel.skip_if_padding(output, range(stack_axes, last), FIRST_ROW, tile.rows)
        kernel.skip_if_padding(output, range(last, last + 1), FIRST_COLUMN, tile.columns)
    kernel.filled("Sums", SUMS.text, tile.m, tile.n, value=0)
    return batches * down * across


class Finish:
    """Passes the sums through shared memory, so that each thread finishes and stores adjacent columns."""

    def __init__(self, kernel: Kernel, results: Results, tile: Tile, layout: FragmentLayout) -> None:
        self._kernel, self._results, self._tile, self._layout = kernel, results, tile, layout
        (_, rows, columns), self._rows = results.sizes, min(tile.rows, results.sizes[1])
        each = max(self._rows * tile.columns // tile.threads, 1)
        lanes = min(1 << each.bit_length() - 1, MOST_LANES)
        across, row, column = tile.columns // lanes, Name("row"), Name("column")

        def locate(iteration: Expr) -> None:
            item = kernel.let("item", iteration * THREADS + THREAD)
            kernel.let(_DOWN, item // across)
            kernel.let(_ALONG, item % across * lanes)
            kernel.let(row, minimum(FIRST_ROW + _DOWN, rows - 1))
            kernel.let(column, minimum(FIRST_COLUMN + _ALONG, (columns - 1) // lanes * lanes))

        row_axes = len(results.output.shape) - 1 - results.stack_axes
        self._run = Run((BATCH, row, column), (results.stack_axes, row_axes, 1), lanes)
        iterations = ceiling(self._rows * across, tile.threads)
        self._sweep = Sweep(kernel, "finish", results.formula, self._run, iterations, 4, locate)

    def load(self) -> None:
        """Starts to read the formula's operands, so that they are there when the sums are."""
        self._sweep.preload()

    def write(self) -> None:
        kernel, tile, lanes, (_, rows, columns) = self._kernel, self._tile, self._run.lanes, self._results.sizes
        partial = kernel.shared_array("partial", FLOAT, tile.splits, self._rows, tile.columns + ROW_PADDING)
        layout, in_a_row = self._layout, tile.columns * self._layout.groups // WARP
        with kernel.each("i", 16 * tile.m // layout.groups) as i:
            down = kernel.let("down", BAND * (16 * tile.m) + layout.groups * i + layout.group)
            with kernel.when(down < self._rows):
                own = address_of(partial[SPLIT][down][layout.member * in_a_row])
                kernel.call("STORE", "f32", in_a_row, own, layout.sum_at(SUMS, i, VECTOR_LANE, tile.n))
        kernel.add(Barrier())
        is_real = all_of(_DOWN < self._rows, FIRST_ROW + _DOWN < rows, FIRST_COLUMN + _ALONG < columns)
        with self._sweep.each_iteration(1) as slot, kernel.when(is_real):
            terms = kernel.array("f32", "terms", tile.splits, lanes)
            with kernel.each("other", tile.splits) as other:
                if lanes > 1:
                    kernel.call("LOAD", "f32", lanes, terms[other], address_of(partial[other][_DOWN][_ALONG]))
                else:
                    kernel.assign(terms[other][0], partial[other][_DOWN][_ALONG])
                with kernel.when(other), kernel.each_lane(lanes) as lane:
                    kernel.update(terms[0][lane], "+=", terms[other][lane])
            kernel.store(self._results.output, self._run, self._sweep.reader.value(slot, terms[0][VECTOR_LANE]))
