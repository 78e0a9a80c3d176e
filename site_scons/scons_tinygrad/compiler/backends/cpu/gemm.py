"""The one register-blocked kernel behind MatMul, Gemm, and dense, pointwise and grouped convolution."""

import math
from dataclasses import dataclass

import numpy as np

from ...ir.dtypes import FLOAT
from ..shared.calls import KernelCall, ceiling, label
from ..shared.formula import Formula
from ..shared.views import View, merged, offset_of
from .clang import Machine
from .epilogue import Epilogue
from .kernel import Kernel, lanes_for

_MAX_ROWS = 8  # each needs a pointer in a general register
_BLOCK_BYTES = 96 << 10  # of the left operand, which stays in the second-level cache while the weights pass
_STREAMED_BYTES = 256 << 10
_PREFETCH_BYTES = 2048


@dataclass(frozen=True)
class Tile:
    rows: int
    vectors: int
    lanes: int
    columns: int  # fewer than vectors * lanes if the last vector overlaps

    @property
    def starts(self) -> list[int]:
        return [min(vector * self.lanes, self.columns - self.lanes) for vector in range(self.vectors)]


def choose_tile(rows: int, columns: int, machine: Machine) -> Tile:
    lanes = lanes_for(columns, machine.lanes)

    def cycles(tile: Tile) -> tuple[float, int]:
        """Two multiply-adds and two loads a cycle, and four cycles before a sum is ready for the next."""
        each = max(tile.rows * tile.vectors / 2, (tile.rows + tile.vectors) / 2, 4) + 0.12 * (tile.rows + tile.vectors)
        return ceiling(rows, tile.rows) * ceiling(columns, tile.columns) * each, -tile.rows

    tiles = [
        Tile(height, vectors, lanes, min(columns, vectors * lanes))
        for height in range(1, min(rows, _MAX_ROWS) + 1)
        for vectors in range(1, min(ceiling(columns, lanes), 8) + 1)
        if height * vectors + (vectors if height > 1 else 1) + 1 <= machine.registers
        and (height <= 6 or machine.name == "arm64" or vectors == 1)
    ]
    return min(tiles, key=cycles)


def pack(weights: np.ndarray, tile: Tile) -> np.ndarray:
    """(batch, depth, columns) to (batch, panel, depth, tile columns), the order in which the kernel reads them."""
    columns = weights.shape[-1]
    starts = (min(start, columns - tile.columns) for start in range(0, columns, tile.columns))
    return np.stack([weights[..., start : start + tile.columns] for start in starts], axis=-3)


def gemm(
    kind: str, output: View, left: View, right: View | np.ndarray, batch_axes: int, formula: Formula, machine: Machine
) -> KernelCall:
    """output[batch..., rows..., column] = the sum over depth... of left[batch..., rows..., depth...] * right.

    `right` is weights of shape (batch, depth, columns), or a view (batch..., depth, columns) that runs along columns.
    """
    outer_axes = len(output.shape) - 1
    batches, rows = math.prod(output.shape[:batch_axes]), math.prod(output.shape[batch_axes:-1])
    columns, depth = output.shape[-1], math.prod(left.shape[outer_axes:])
    tile = choose_tile(rows, columns, machine)
    row_tiles, panels = ceiling(rows, tile.rows), ceiling(columns, tile.columns)
    blocks = ceiling(
        row_tiles, max(1, _BLOCK_BYTES // (4 * min(depth, _distinct(left) // (batches * rows) + 1) * tile.rows))
    )
    if batches * panels * blocks < 16:
        blocks = min(row_tiles, ceiling(16, batches * panels))

    kernel = Kernel(tile.lanes)
    epilogue = Epilogue(kernel, output, formula)
    left_pointer = kernel.pointer(left)
    if isinstance(right, np.ndarray):
        right = View.of(pack(right, tile))
        right_start, right_step = f"(batch * {panels} + panel) * {depth * tile.columns}", tile.columns
        streamed = right.storage.nbytes >= _STREAMED_BYTES
    else:
        right_start, right_step = (
            f"{offset_of('batch', right.shape[:-2], right.strides[:-2])} + column",
            right.strides[-2],
        )
        streamed = False
    right_pointer = kernel.pointer(right)

    products = batches * rows * columns * depth
    work = products * (4 if rows == 1 else 1) + output.size * (formula.work + 4)
    tasks = kernel.loop_over_tasks("item", batches * blocks * panels, work)
    kernel.add(
        f"long batch = item / {blocks * panels}, block = item / {panels} % {blocks}, panel = item % {panels};",
        f"long column = MIN(panel * {tile.columns}, {columns - tile.columns});",
        f"for (long strip = block * {row_tiles} / {blocks}; strip < (block + 1) * {row_tiles} / {blocks}; strip++) {{",
        f"long row = batch * {rows} + MIN(strip * {tile.rows}, {rows - tile.rows});",
        f"__auto_type b = {right_pointer} + {right_start};",
    )
    for row in range(tile.rows):
        kernel.add(
            f"const float *a{row} = {left_pointer} + "
            f"{offset_of(f'row + {row}', left.shape[:outer_axes], left.strides[:outer_axes])};"
        )
        kernel.add(*(f"vec sum{row}_{vector} = 0;" for vector in range(tile.vectors)))
    # The strips of a block share the fetching of the next panel, so that memory and arithmetic overlap.
    strips, line_bytes = ceiling(row_tiles, blocks), tile.columns * right.dtype.itemsize
    advance = ceiling(line_bytes, strips)
    lead = (
        f"{depth * line_bytes} + (strip - block * {row_tiles} / {blocks}) * {depth * advance}"
        if strips > 1
        else _PREFETCH_BYTES
    )
    kernel.add(f"const char *ahead = (const char *)b + {lead};")
    loops = merged(left.shape[outer_axes:], left.strides[outer_axes:]) or [(1, 0)]
    for level, (size, _) in enumerate(loops):
        innermost = level == len(loops) - 1
        kernel.add(
            f"#pragma unroll {(size if size <= 3 else 2) if innermost else 1}",
            f"for (long k{level} = 0; k{level} < {size}; k{level}++) {{",
        )
    kernel.add(f"long k = {' + '.join(f'k{level} * {stride}' for level, (_, stride) in enumerate(loops))};")
    if streamed:
        kernel.add(
            *(f"__builtin_prefetch(ahead + {line}, 0, 2);" for line in range(0, advance, 64)), f"ahead += {advance};"
        )
    kernel.add(
        *(
            f"vec b{vector} = {kernel.load(right, f'b + {start}', 1, FLOAT)};"
            for vector, start in enumerate(tile.starts)
        )
    )
    for row in range(tile.rows):
        kernel.add(*(f"sum{row}_{vector} += a{row}[k] * b{vector};" for vector in range(tile.vectors)))
    kernel.add(f"b += {right_step};", "}" * len(loops))
    _finish_tile(kernel, epilogue, tile, formula)
    return kernel.finish(label(kind, batches * rows, columns, depth), tasks, 2 * products)


def _distinct(view: View) -> int:
    """The elements that a view spans: a convolution's windows overlap."""
    return sum((size - 1) * abs(stride) for size, stride in zip(view.shape, view.strides)) + 1


def _finish_tile(kernel: Kernel, epilogue: Epilogue, tile: Tile, formula: Formula) -> None:
    """A long formula loops over the rows, which keeps the code, and so the compile, short."""
    sums = ", ".join(f"sum{row}_{vector}" for row in range(tile.rows) for vector in range(tile.vectors))
    kernel.add(
        f"vec sums[] = {{{sums}}};",
        f"#pragma unroll {tile.rows if formula.work <= 4 else 1}",
        f"for (long i = 0; i < {tile.rows}; i++) {{",
    )
    for vector, start in enumerate(tile.starts):
        kernel.add(epilogue.code(f"sums[i * {tile.vectors} + {vector}]", "row + i", f"column + {start}"))
