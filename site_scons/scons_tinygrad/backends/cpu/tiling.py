"""How a matrix product is cut: into tiles that fit the registers, and blocks and chunks that fit the cache."""

import functools
import math
from typing import NamedTuple

from ...compiler.plan.calls import ceiling
from .clang import Machine
from .kernel import lanes_for

Loops = list[tuple[int, int]]  # each one's size and stride, from the outermost on

_MOST_POINTERS, _MOST_ROWS = 8, 14
_BLOCK_BYTES = 96 << 10  # of the left operand, which stays in the second-level cache while the weights pass
_CACHED_WEIGHT_BYTES = 384 << 10
_ROWS_FOR_A_FETCH, _MOST_WAITING_ROWS = 64, 128  # the work that hides the fetching of weights; and what a stack holds
_CHUNK_BYTES = 96 << 10  # of one panel's weights
_FEWEST_ITEMS = 16


class Tile(NamedTuple):
    rows: int
    vectors: int
    lanes: int
    columns: int  # fewer than vectors * lanes if the last vector overlaps
    line: int  # a tile stays within a run of this many rows, and the last tile of a run overlaps the one before
    is_even: bool  # those rows are evenly spaced, so one pointer serves them all

    @property
    def starts(self) -> list[int]:
        return [min(vector * self.lanes, self.columns - self.lanes) for vector in range(self.vectors)]

    def strips(self, rows: int) -> int:
        return rows // self.line * ceiling(self.line, self.rows)


def cycles(tile: Tile, rows: int, columns: int) -> float:
    """Assumes two multiply-adds and two loads a cycle, and four cycles of latency for a sum."""
    loads = tile.rows + tile.vectors
    each = max(tile.rows * tile.vectors / 2, loads / 2, 4) + 0.12 * loads + 0.05 * tile.rows * (not tile.is_even)
    return tile.strips(rows) * ceiling(columns, tile.columns) * each


def panel_widths(columns: int, machine: Machine) -> range:
    """Returns the numbers of vectors that a tile can have."""
    return range(1, min(ceiling(columns, lanes_for(columns, machine.lanes)), 8) + 1)


@functools.cache
def choose_tile(
    rows: int, line: int, columns: int, machine: Machine, panel_width: int | None = None, in_pairs: bool = False
) -> Tile:
    """Returns the register tile that should take the fewest cycles. Each `line` consecutive rows are evenly spaced.

    If the kernel takes its rows `in_pairs`, it holds those in registers, and an odd row costs as much as a pair.
    """
    lanes, registers, widths = lanes_for(columns, machine.lanes), machine.registers, panel_widths(columns, machine)

    def fits(tile: Tile) -> bool:
        has_pointers = tile.is_even or tile.rows <= (
            _MOST_POINTERS if machine.name == "arm64" or tile.vectors == 1 else 6
        )
        if in_pairs:
            return has_pointers and ceiling(tile.rows, 2) * (2 * tile.vectors + 1) + 2 < registers
        return has_pointers and tile.rows * tile.vectors + (tile.vectors if tile.rows > 1 else 1) < registers

    def cost(tile: Tile) -> float:
        return cycles(tile, rows, columns) * (1 + tile.rows % 2 / tile.rows if in_pairs else 1)

    tiles = (
        Tile(height, vectors, lanes, min(columns, vectors * lanes), length, length == line)
        for length in dict.fromkeys((line, rows))
        for height in range(1, min(length, _MOST_ROWS) + 1)
        for vectors in ([min(panel_width, widths[-1])] if panel_width else widths)
    )
    return min(filter(fits, tiles), key=lambda tile: (cost(tile), -tile.rows))


def count_blocks(tile: Tile, strips: int, row_bytes: int, weight_bytes: int, others: int) -> int:
    """Returns how many blocks the rows are cut into. Each block gives `others` work items."""
    rows = _BLOCK_BYTES // row_bytes
    if is_streamed := weight_bytes > _CACHED_WEIGHT_BYTES:
        rows = min(max(rows, _ROWS_FOR_A_FETCH), _MOST_WAITING_ROWS)
    blocks = ceiling(strips, ceiling(max(rows, 1), tile.rows))
    # Threads need enough items, but each block fetches all the weights again.
    return min(strips, max(blocks, ceiling(_FEWEST_ITEMS // (2 if is_streamed else 1), others)))


def in_chunks(loops: Loops, step_bytes: int, group: int, rows: int) -> tuple[Loops, Loops]:
    """Splits the reduction loops into those over chunks and those within one. `rows` keep their sums in between."""
    most = _CHUNK_BYTES * group // step_bytes
    if rows > 2 * _MOST_WAITING_ROWS or math.prod(size for size, _ in loops) <= 2 * most:
        return [], loops
    within = 1
    for level, (size, stride) in reversed(list(enumerate(loops))):
        if within * size > most:
            unit = group if level == len(loops) - 1 else 1
            part = max((own for own in range(unit, most // within + 1, unit) if size % own == 0), default=0)
            if 4 * part * within < most:
                return [], loops
            return [*loops[:level], (size // part, part * stride)], [(part, stride), *loops[level + 1 :]]
        within *= size
    return [], loops
