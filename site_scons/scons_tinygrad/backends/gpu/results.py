"""The end of a matrix product: adds up the warps' sums in a fixed order, applies a formula, and stores the results."""

import math
from dataclasses import dataclass

from ...compiler.ir.dtypes import FLOAT
from ...compiler.plan.calls import ceiling
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import MOST_LANES, Run
from .gpu import WARP
from .kernel import Kernel
from .reader import Sweep
from .seating import Seating
from .tiles import ROW_PADDING, Tile


@dataclass(frozen=True)
class Results:
    output: View  # (stack..., rows..., column)
    formula: Formula  # likewise
    stack_axes: int

    @property
    def sizes(self) -> tuple[int, int, int]:
        shape = self.output.shape
        return math.prod(shape[: self.stack_axes]), math.prod(shape[self.stack_axes : -1]), shape[-1]


def declare_tile(kernel: Kernel, results: Results, tile: Tile) -> int:
    """Says which results are this block's, and returns the number of blocks."""
    batches, rows, columns = results.sizes
    down, across = ceiling(rows, tile.rows), ceiling(columns, tile.columns)
    kernel.add(
        f"int first_column = BLOCK % {across} * {tile.columns}, first_row = BLOCK / {across} % {down} * {tile.rows};",
        f"int batch = BLOCK / {across * down}, share = WARP % {tile.shares}, band = WARP / {tile.shares};",
        f"Sums sums[{tile.m}][{tile.n}];",
        f"EACH(i, {tile.m}) EACH(j, {tile.n}) sums[i][j] = 0;",
    )
    return batches * down * across


class Finish:
    def __init__(self, kernel: Kernel, results: Results, tile: Tile, seating: Seating) -> None:
        self._kernel, self._results, self._tile, self._seating = kernel, results, tile, seating
        (_, rows, columns), self._rows = results.sizes, min(tile.rows, results.sizes[1])
        each = max(self._rows * tile.columns // tile.threads, 1)
        lanes = min(1 << each.bit_length() - 1, MOST_LANES)
        across = tile.columns // lanes

        def locate() -> None:
            kernel.add(
                f"int item = turn * THREADS + THREAD, down = item / {across}, along = item % {across} * {lanes};",
                f"int row = MIN(first_row + down, {rows - 1});",
                f"int column = MIN(first_column + along, {(columns - 1) // lanes * lanes});",
            )

        row_axes = len(results.output.shape) - 1 - results.stack_axes
        self._run = Run(("batch", "row", "column"), (results.stack_axes, row_axes, 1), lanes)
        turns = ceiling(self._rows * across, tile.threads)
        self._sweep = Sweep(kernel, "finish", results.formula, self._run, turns, 4, locate)

    def load(self) -> None:
        """Starts to read the formula's operands, so that they are there when the sums are."""
        self._sweep.preload()

    def write(self) -> None:
        kernel, tile, lanes, (_, rows, columns) = self._kernel, self._tile, self._run.lanes, self._results.sizes
        kernel.share("partial", FLOAT, (tile.shares, self._rows, tile.columns + ROW_PADDING))
        seating = self._seating
        in_a_row = tile.columns * seating.seats // WARP
        with kernel.block(f"EACH(i, {16 * tile.m // seating.seats})"):
            own, own_sum = f"{seating.part} * {in_a_row}", seating.own_sum.format(n=tile.n)
            kernel.add(
                f"int down = band * {16 * tile.m} + {seating.seats} * i + {seating.seat};",
                f"if (down < {self._rows}) STORE(f32, {in_a_row}, &partial[share][down][{own}], {own_sum});",
            )
        kernel.add("BARRIER();")
        is_real = f"down < {self._rows} && first_row + down < {rows} && first_column + along < {columns}"
        with self._sweep.each_turn(1), kernel.block(f"if ({is_real})"):
            kernel.add(f"f32 terms[{tile.shares}][{lanes}];")
            with kernel.block(f"EACH(other, {tile.shares})"):
                kernel.add(
                    f"LOAD(f32, {lanes}, terms[other], &partial[other][down][along]);"
                    if lanes > 1
                    else "terms[other][0] = partial[other][down][along];",
                    f"if (other) EACH(lane, {lanes}) terms[0][lane] += terms[other][lane];",
                )
            kernel.store(self._results.output, self._run, self._sweep.reader.value(self._sweep.slot, "terms[0][lane]"))
