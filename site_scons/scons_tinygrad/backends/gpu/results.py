"""The end of a matrix product: adds up the warps' sums in a fixed order, applies formulas, and stores the results."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import Call, Expr, Name, address_of, all_of, minimum
from ...compiler.codegen.statements import Barrier, Evaluate
from ...compiler.ir.dtypes import FLOAT
from ...compiler.plan.calls import ceiling
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import MOST_LANES, VECTOR_LANE, WIDEST_ACCESS, Run
from .fragments import MMA
from .kernel import BLOCK, THREAD, THREADS, Kernel
from .reader import Produced, Reader

# `declare_tile` declares these. RANK is the block's number within its cluster.
BATCH, FIRST_ROW, FIRST_COLUMN, RANK = Name("batch"), Name("first_row"), Name("first_column"), Name("rank")
DOWN, ALONG = Name("down"), Name("along")  # the row and the column within the block's tile
NOTES = 4  # floats after each row of sums in shared memory, in which a kernel can say more about that row
_ROW, _COLUMN = Name("row"), Name("column")
_AT_ONCE = 4  # iterations whose operands a thread loads together


class Results(NamedTuple):
    output: View  # (stack..., rows..., columns...)
    formula: Formula  # likewise
    stack_axes: int
    column_axes: int = 1
    condition: Formula | None = None  # says which rows are stored

    @property
    def axes(self) -> tuple[int, int, int]:
        return self.stack_axes, len(self.output.shape) - self.stack_axes - self.column_axes, self.column_axes

    @property
    def sizes(self) -> tuple[int, int, int]:
        shape, rows_end = self.output.shape, -self.column_axes
        stack, rows, columns = shape[: self.stack_axes], shape[self.stack_axes : rows_end], shape[rows_end:]
        return math.prod(stack), math.prod(rows), math.prod(columns)


def tile_count(results: Results, rows: int, columns: int) -> int:
    return results.sizes[0] * ceiling(results.sizes[1], rows) * ceiling(results.sizes[2], columns)


def declare_tile(
    kernel: Kernel, results: Results, rows: int, columns: int, first_block: int = 0, *, runs_down: bool = False
) -> None:
    """Declares which results belong to this block. Neighbouring blocks lie across the results, unless `runs_down`."""
    down, across = ceiling(results.sizes[1], rows), ceiling(results.sizes[2], columns)
    kernel.let(RANK, BLOCK % kernel.cluster)
    tile = kernel.let("tile", (BLOCK - first_block) // kernel.cluster, "unsigned")
    kernel.let(FIRST_COLUMN, (tile // down if runs_down else tile) % across * columns)
    kernel.let(FIRST_ROW, (tile if runs_down else tile // across) % down * rows)
    kernel.let(BATCH, tile // (across * down))
    if (output := results.output).extents:
        rows_end = len(output.shape) - results.column_axes
        kernel.await_operands()
        kernel.skip_if_padding(output, range(results.stack_axes), BATCH, 1)
        kernel.skip_if_padding(output, range(results.stack_axes, rows_end), FIRST_ROW, rows)
        kernel.skip_if_padding(output, range(rows_end, len(output.shape)), FIRST_COLUMN, columns)


class PartialSums:
    """Holds a tile's sums in shared memory, in as many parts as there are warps and blocks that share its depth."""

    def __init__(
        self, kernel: Kernel, parts: int, rows: int, columns: int, padding: int = NOTES, dtype: np.dtype = FLOAT
    ) -> None:
        """A block has `parts` of its own. The padding spreads the rows over the memory's banks."""
        self.kernel, self._own_parts, self.rows, self.columns = kernel, parts, rows, columns
        self.parts = parts * kernel.cluster
        self.array = kernel.shared_array("partial", dtype, parts, rows, columns + padding)

    def put(self, part: Expr | int, sums: Expr, m: int, n: int, first_row: Expr, first_column: Expr | int) -> None:
        """Stores a warp's sums, which lie in its lanes as staging.h says."""
        kernel = self.kernel
        with kernel.each("i", 2 * m) as i:
            down = kernel.let(DOWN, first_row + 8 * i + MMA.group)
            with kernel.when(down < self.rows), kernel.each("j", n) as j:
                own = address_of(self.array[part][down][first_column + 8 * j + 2 * MMA.member])
                kernel.call("STORE", "Sum", 2, own, sums[i // 2][j][i % 2 * 2 + VECTOR_LANE])

    def read(self, array: Expr, part: Expr, column: Expr | int, lanes: int) -> None:
        """Fills an array from one part of the row DOWN."""
        address = address_of(self.array[part % self._own_parts][DOWN][column])
        address = Call("IN_BLOCK", part // self._own_parts, address) if self.kernel.cluster > 1 else address
        if lanes > 1:
            self.kernel.call("LOAD", "Sum", lanes, array, address)
        else:
            self.kernel.assign(array[0], address[0])

    def total(self, name: str, column: Expr | int, lanes: int, weights: Expr | None = None) -> Expr:
        """Returns an array with the sums of all the parts, each times its weight."""
        kernel = self.kernel
        total, terms = kernel.array("Sum", name, lanes), kernel.array("Sum", f"{name}_terms", self.parts, lanes)
        with kernel.each("part", self.parts) as part:
            self.read(terms[part], part, column, lanes)
        with kernel.each_lane(lanes) as lane:
            kernel.assign(total[lane], terms[0][lane] if weights is None else terms[0][lane] * weights[0])
            with kernel.each("part", self.parts - 1) as part:
                term = terms[part + 1][lane]
                kernel.update(total[lane], "+=", term if weights is None else term * weights[part + 1])
        return total


class Finish:
    """Has each thread of a cluster finish and store some adjacent columns of a tile, for results of the same sizes."""

    def __init__(self, kernel: Kernel, results: Sequence[Results], rows: int, columns: int) -> None:
        self._kernel, self._results, self._sizes = kernel, results, results[0].sizes
        self.rows, threads = min(rows, self._sizes[1]), kernel.threads * kernel.cluster
        each = max(self.rows * columns // threads, 1)
        # Between blocks, sums should travel in loads that use all of the lines that they touch.
        self.lanes = min(
            1 << each.bit_length() - 1, MOST_LANES if kernel.cluster == 1 else WIDEST_ACCESS // FLOAT.itemsize
        )
        self._across = columns // self.lanes
        self._iterations = ceiling(self.rows * self._across, threads)
        self._slots = ceiling(self._iterations, ceiling(self._iterations, _AT_ONCE))
        self._runs = [Run((BATCH, _ROW, _COLUMN), own.axes, self.lanes) for own in results]
        self._formulas, self._conditions = list[Reader](), list[Reader | None]()
        for own, run in zip(results, self._runs):
            self._formulas.append(Reader(kernel, kernel.new_name("finish"), own.formula, run, self._slots))
            condition, first_lane = own.condition, run._replace(lanes=1)
            self._conditions.append(
                Reader(kernel, kernel.new_name("stores"), condition, first_lane, self._slots) if condition else None
            )

    def _locate(self, iteration: Expr) -> None:
        kernel, (_, rows, columns) = self._kernel, self._sizes
        item = kernel.let("item", (iteration * kernel.cluster + RANK) * THREADS + THREAD, "unsigned")
        kernel.let(DOWN, item // self._across)
        kernel.let(ALONG, item % self._across * self.lanes)
        kernel.let(_ROW, minimum(FIRST_ROW + DOWN, rows - 1))
        kernel.let(_COLUMN, minimum(FIRST_COLUMN + ALONG, (columns - 1) // self.lanes * self.lanes))

    def _load(self, first: Expr | int) -> None:
        with self._kernel.each("slot", self._slots) as slot:
            self._locate(first + slot)
            for reader in filter(None, (*self._formulas, *self._conditions)):
                reader.load(slot)

    def load(self) -> None:
        """Starts to read the formulas' operands if they are few, so that they are there when the sums are."""
        if self._slots == self._iterations:
            self._load(0)

    def write(self, produced: Callable[[], Produced]) -> None:
        """Comes after the warps have put down their sums. `produced` reads those of a thread's columns."""
        kernel, (_, rows, columns) = self._kernel, self._sizes
        kernel.add(Evaluate(Call("CLUSTER_BARRIER")) if kernel.cluster > 1 else Barrier())
        is_real = all_of(DOWN < self.rows, FIRST_ROW + DOWN < rows, FIRST_COLUMN + ALONG < columns)
        with kernel.loop("first", self._iterations, step=self._slots, unroll=1) as first:
            if self._slots < self._iterations:
                self._load(first)
            with kernel.each("slot", self._slots) as slot:
                self._locate(first + slot)
                with kernel.when(is_real):
                    self._store(slot, produced())
        if kernel.cluster > 1:  # a block's shared memory ends with it
            kernel.call("CLUSTER_BARRIER")

    def _store(self, slot: Expr, produced: Produced) -> None:
        for own, run, formula, condition in zip(self._results, self._runs, self._formulas, self._conditions):
            with condition.when_true(slot) if condition else contextlib.nullcontext():
                self._kernel.store(own.output, run, formula.value(slot, produced))
