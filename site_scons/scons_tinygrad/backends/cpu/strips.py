"""Cuts the rows of a product into strips, each one register tile high, when only a call can tell how many there are."""

import math
from collections.abc import Iterator

from ...compiler.codegen.expr import Expr, Size, all_of, cast, maximum, minimum, product_of, rounded_up
from ...compiler.plan.calls import ceiling
from ...compiler.plan.views import View
from .kernel import Kernel, flat_index
from .tiling import Tile

_FEWEST_ITEMS, _ROWS_FOR_A_FETCH = 8, 32


def unbroken_rows(output: View, first_axis: int) -> int:
    """Returns how many rows follow one another with padding only at their end. The last axis is the columns."""
    rows = range(first_axis, len(output.shape) - 1)
    return math.prod(output.shape[max((axis for axis in rows if axis in output.extents), default=first_axis) : -1])


class Strips:
    """The rows come in lines of `tile.line`. A line's last strip gets a lower tile, if that covers what is left."""

    def __init__(self, kernel: Kernel, output: View, first_axis: int, tile: Tile) -> None:
        self._kernel, self._tile, sides = kernel, tile, kernel.sides(output)[first_axis:-1]
        split = max((axis for axis, (_, size) in enumerate(sides) if isinstance(size, Expr)), default=0)
        rooms, sizes = [room for room, _ in sides[split:]], [size for _, size in sides[split:]]
        self._lines, self._length = sides[:split], product_of(*sizes)
        if (lines := math.prod(rooms) // tile.line) > 1:
            self._lines.append(
                (lines, product_of(sizes[0], lines // rooms[0]) if isinstance(sizes[0], Expr) else lines)
            )
            self._length = tile.line
        self._in_a_line = rounded_up(self._length, tile.rows)
        self.count: Size = product_of(*(size for _, size in self._lines), self._in_a_line)

    def blocks(self, most: int, most_strips: int, others: int, *, fetches_weights: bool) -> Expr:
        """Declares how many blocks the strips form, up to `most`. Each block gives `others` work items.

        Threads need enough items. But each block fetches all the weights again, which only many rows can hide.
        """
        is_costly = fetches_weights and others >= _FEWEST_ITEMS // 2
        shortest = ceiling(_ROWS_FOR_A_FETCH, self._tile.rows) if is_costly else 1
        wanted = minimum(self.count // shortest, min(ceiling(_FEWEST_ITEMS, others), most))
        return self._kernel.let("blocks", maximum(rounded_up(self.count, most_strips), wanted))

    def tiles(self, strip: Expr) -> Iterator[tuple[Tile, Expr]]:
        """Opens a branch for each height of tile, and yields that tile with the strip's first row."""
        kernel, tile, length = self._kernel, self._tile, self._length
        number, in_a_line = cast("unsigned", strip), cast("unsigned", self._in_a_line)
        has_lines = any(room > 1 for room, _ in self._lines)
        line = kernel.let("line", flat_index(number // in_a_line, self._lines) * tile.line if has_lines else 0)
        top = kernel.let("top", (number % in_a_line if has_lines else strip) * tile.rows)
        if isinstance(length, int):
            yield tile, line + minimum(top, length - tile.rows)
            return
        left, lower = kernel.let("left", minimum(length - top, tile.rows)), 0
        for height in sorted({ceiling(tile.rows * thirds, 3) for thirds in (1, 2, 3)}):
            with kernel.when(all_of(left > lower, left <= height)):
                yield tile._replace(rows=height), line + maximum(minimum(top, length - height), 0)
            lower = height
