"""The one register-blocked kernel behind MatMul, Gemm, and dense, pointwise and grouped convolution."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Initialiser,
    Name,
    Size,
    cast,
    minimum,
    offset_terms,
    product_of,
    rounded_up,
    sum_of,
)
from ...compiler.codegen.statements import AUTO, Evaluate, Jump
from ...compiler.ir import dtypes, small_floats
from ...compiler.ir.dtypes import FLOAT, SMALL_FLOATS
from ...compiler.ir.expression import Operand
from ...compiler.ir.extents import Extent
from ...compiler.passes.integer_products import Dot
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View, merged
from .clang import Machine
from .epilogue import Epilogue, position_of
from .kernel import Kernel
from .packing import pack
from .strips import Strips, unbroken_rows
from .tiling import Loops, Tile, choose_tile, count_blocks, in_chunks

_STREAMED_BYTES = 256 << 10
_STREAMED_FOR_ONE_ROW = 1 << 20  # it does little but load, so fetching what is in the cache would halve its speed
_PREFETCH_BYTES = 2048
_BATCH, _PANEL, _COLUMN, _WAITING = map(Name, ("batch", "panel", "column", "waiting"))
_FIRST, _LAST = Name("first"), Name("last")  # of a block's strips


def _in_groups(weights: np.ndarray, run: int, group: int) -> np.ndarray:
    """Packs bytes of shape (batch, depth, columns) so that each element holds `group` neighbours along the depth.

    The depth comes in runs. A run's last group steps back, and has zeros for what the one before it covered.
    """
    runs, whole = weights.reshape(len(weights), -1, run, weights.shape[-1]), run - run % group
    if whole < run:
        spare = np.zeros_like(runs[:, :, : -run % group])
        runs = np.concatenate([runs[:, :, :whole], spare, runs[:, :, whole:]], axis=2)
    groups = runs.reshape(len(weights), -1, group, weights.shape[-1]).swapaxes(2, 3)
    return np.ascontiguousarray(groups).view(f"<i{group}")[..., 0]


class _Floats:
    """Writes the loads and multiply-adds of the inner loop, for float32."""

    group, vector = 1, "vec"

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def weights(self, right: View, address: Expr) -> Expr:
        return self._kernel.load(right, address, 1, FLOAT)

    def add(self, total: Expr, row: Expr, k: Expr, weights: Expr) -> None:
        self._kernel.update(total, "+=", row[k] * weights)

    def count_sums(self, tile: Tile) -> int:
        return tile.rows * tile.vectors

    def add_step(self, sums: Sequence[Expr], rows: Sequence[Expr], k: Expr, right: View, at: Sequence[Expr]) -> None:
        """`at` has the address of each vector of weights."""
        loads = (self.weights(right, address) for address in at)
        weights = [self._kernel.let(f"b{vector}", load, self.vector) for vector, load in enumerate(loads)]
        for total, (row, vector) in zip(sums, itertools.product(rows, weights)):
            self.add(total, row, k, vector)

    def by_rows(self, sums: Sequence[Expr], tile: Tile) -> Sequence[Expr]:
        """Returns the finished sums as each row's vectors, one row after another."""
        return sums


class _SmallFloats(_Floats):
    """Writes them for weights of bfloat16 or of 8-bit floats, which are widened in registers."""

    def __init__(self, kernel: Kernel, dtype: np.dtype) -> None:
        super().__init__(kernel)
        bits = Operand(dtypes.unsigned_like(dtype), 0)
        parameters = [f"{c_text.vector_type(bits.dtype)} x0"]
        self._widening = kernel.functions.define(f"from_{dtype.name}", parameters, small_floats.widened(bits, dtype))

    def weights(self, right: View, address: Expr) -> Expr:
        return Call(self._widening, self._kernel.load_as_stored(right, address, 1))


class _Integers(_Floats):
    """Writes them for integers, of which one dot instruction multiplies a group."""

    vector = "vi32"

    def __init__(self, kernel: Kernel, dot: Dot) -> None:
        super().__init__(kernel)
        self.group, step = dot.group, c_text.element_type(dot.dtype)
        kernel.include(Path(__file__).with_name("dot.h"), GROUP=dot.group, Step=step, IS_SIGNED=int(step[0] == "i"))

    def weights(self, right: View, address: Expr) -> Expr:
        return Call("weights_at", address)

    def add(self, total: Expr, row: Expr, k: Expr, weights: Expr) -> None:
        self._kernel.assign(total, Call("dot", total, Call("steps_at", row + k), weights))


class _PairsOfRows(_Floats):
    """Writes them for Arm's i8mm. Two sums hold a vector's columns for two rows, and an odd row pairs with itself."""

    group, vector = 8, "vi32"

    def __init__(self, kernel: Kernel) -> None:
        super().__init__(kernel)
        kernel.include(Path(__file__).with_name("pairs.h"))

    def count_sums(self, tile: Tile) -> int:
        return 2 * ceiling(tile.rows, 2) * tile.vectors

    def add_step(self, sums: Sequence[Expr], rows: Sequence[Expr], k: Expr, right: View, at: Sequence[Expr]) -> None:
        kernel, seconds = self._kernel, [*rows[1::2], rows[-1]]
        loads = (Call("rows_at", first + k, second + k) for first, second in zip(rows[::2], seconds))
        pairs = [kernel.let(f"rows{number}", load, "Pair") for number, load in enumerate(loads)]
        for place, address in enumerate(address + half for address in at for half in (0, 2)):
            columns = kernel.let(f"b{place}", Call("columns_at", address), "Pair")
            for total, pair in zip(sums[place :: 2 * len(at)], pairs):
                kernel.assign(total, Call("add_square", total, pair, columns))

    def by_rows(self, sums: Sequence[Expr], tile: Tile) -> Sequence[Expr]:
        def vector_of(row: int, vector: int) -> Expr:
            first, lanes = 2 * (row // 2 * tile.vectors + vector), (2, 3, 6, 7) if row % 2 else (0, 1, 4, 5)
            return Call("__builtin_shufflevector", *sums[first : first + 2], *lanes)

        return [vector_of(row, vector) for row in range(tile.rows) for vector in range(tile.vectors)]


def gemm(
    kind: str,
    output: View,
    left: View,
    right: View | np.ndarray,
    batch_axes: int,
    formula: Formula,
    machine: Machine,
    panel_width: int | None = None,
    depth: Extent | None = None,
) -> KernelCall:
    """output[batch..., rows..., column] = the sum over depth... of left[batch..., rows..., depth...] * right.

    `right` is weights of shape (batch, depth, columns), or a view (batch..., depth, columns) with contiguous columns.
    If `left` holds integers, they have the type of the machine's `dot`, and its last axis is contiguous.
    """
    product = _Product(output, left, batch_axes, formula, machine, panel_width, depth)
    product.plan_blocks(right)
    if output.extents:
        product.write_what_is_needed(output, batch_axes)
    else:
        product.write()
    name = label(kind + "_int8" * (left.dtype != FLOAT), product.batches * product.rows, product.columns, product.depth)
    return product.kernel.finish(name, 2 * output.size * product.depth)


class _Product:
    """Writes a product whose work items are each a block of rows by a panel of columns.

    A block is a column of register tiles, its strips. A long reduction axis, the depth, is cut into chunks.
    """

    def __init__(
        self,
        output: View,
        left: View,
        batch_axes: int,
        formula: Formula,
        machine: Machine,
        panel_width: int | None,
        depth: Extent | None,
    ) -> None:
        self.left, self.formula, self.outer_axes = left, formula, (outer := len(output.shape) - 1)
        self.batches, self.rows = math.prod(output.shape[:batch_axes]), math.prod(output.shape[batch_axes:-1])
        self.columns, self.depth = output.shape[-1], math.prod(left.shape[outer:])
        line, self.row_stride = (merged(left.shape[batch_axes:outer], left.strides[batch_axes:outer]) or [(1, 0)])[-1]
        self.loops = merged(left.shape[outer:], left.strides[outer:]) or [(1, 0)]
        unbroken = unbroken_rows(output, batch_axes)
        is_deep_and_wide = self.loops[-1][0] >= _PairsOfRows.group and self.columns >= machine.lanes
        in_pairs = left.dtype == np.int8 and "i8mm" in machine.features and is_deep_and_wide
        self.tile = tile = choose_tile(unbroken, min(line, unbroken), self.columns, machine, panel_width, in_pairs)
        self.strips, self.panels = tile.strips(self.rows), ceiling(self.columns, tile.columns)
        self.kernel = Kernel(tile.lanes)
        self.terms = _Floats(self.kernel)
        if left.dtype != FLOAT:
            self.terms = _PairsOfRows(self.kernel) if in_pairs else _Integers(self.kernel, machine.dot)
        self.epilogue = Epilogue(self.kernel, output, formula)
        self.needed_depth = self.kernel.needed(depth, self.depth) if depth else None
        each = self.depth // self.terms.group * (4 if self.rows == 1 else 1) + formula.work + 4
        self.work = self.batches * self.rows * self.columns * each

    def plan_blocks(self, right: View | np.ndarray) -> None:
        """Packs the right operand if it is weights, and sizes the blocks and the chunks by it."""
        tile, group, steps = self.tile, self.terms.group, self.depth
        if isinstance(right, np.ndarray):
            if right.dtype in SMALL_FLOATS:
                self.terms, right = _SmallFloats(self.kernel, right.dtype), small_floats.as_stored(right)
            grouped = _in_groups(right, self.loops[-1][0], group) if group > 1 else right
            self.right, steps, self.right_step = View.of(pack(grouped, tile)), grouped.shape[1], tile.columns
            self.right_start = [(_BATCH * self.panels + _PANEL) * (steps * tile.columns)]
            fewest = _STREAMED_BYTES if self.rows > 1 else _STREAMED_FOR_ONE_ROW
            self.is_streamed = self.right.storage.nbytes >= fewest
        else:
            self.right, self.right_step, self.is_streamed = right, right.strides[-2], False
            self.right_start = [*offset_terms(_BATCH, right.shape[:-2], right.strides[:-2]), _COLUMN]
        self.step_bytes = tile.columns * self.right.dtype.itemsize
        row_bytes = self.left.dtype.itemsize * min(self.depth, _distinct(self.left) // (self.batches * self.rows) + 1)
        weight_bytes = self.panels * steps * self.step_bytes
        self.blocks = count_blocks(tile, self.strips, row_bytes, weight_bytes, self.batches * self.panels)
        self.block_strips, self.chunks = ceiling(self.strips, self.blocks), list[tuple[int, int]]()
        if self.block_strips > 1 and self.needed_depth is None:
            self.chunks, self.loops = in_chunks(self.loops, self.step_bytes, group, self.block_strips * tile.rows)
        self.chunk_count = math.prod(size for size, _ in self.chunks)
        self.chunk_steps = steps // self.chunk_count

    def write(self) -> None:
        kernel, blocks, panels = self.kernel, self.blocks, self.panels
        with kernel.split_into_tasks("item", self.batches * blocks * panels, self.work) as item:
            kernel.let(_BATCH, item // (blocks * panels))
            block = kernel.let("block", item // panels % blocks)
            kernel.let(_PANEL, item % panels)
            with self._each_strip(block, self.strips, blocks) as (chunk, strip):
                row = self._first_row(strip)
                # The strips of a block share the prefetching of the next weights, so that it overlaps their arithmetic.
                share = ceiling(self.step_bytes, self.strips // blocks)
                self._write_tile(self.tile, row, chunk, strip, share, share)

    def write_what_is_needed(self, output: View, batch_axes: int) -> None:
        kernel, strips = self.kernel, Strips(self.kernel, output, batch_axes, self.tile)
        sides, others = kernel.sides(output), self.batches * self.panels
        blocks = strips.blocks(self.blocks, self.block_strips, others, fetches_weights=self.is_streamed)
        panels = rounded_up(sides[-1][1], self.tile.columns)
        grid = [*sides[:batch_axes], (self.blocks, blocks), (self.panels, panels)]
        with kernel.split_among("item", grid, self.work) as item:
            kernel.let(_BATCH, item // (self.blocks * self.panels))
            block = kernel.let("block", item // self.panels % self.blocks)
            kernel.let(_PANEL, item % self.panels)
            with self._each_strip(block, strips.count, blocks) as (chunk, strip):
                share = kernel.let("share", self.step_bytes // (_LAST - _FIRST))
                for tile, row in strips.tiles(strip):
                    most = self.step_bytes if tile != self.tile else ceiling(self.step_bytes, 2)
                    self._write_tile(tile, kernel.let("row", _BATCH * self.rows + row), chunk, strip, share, most)

    @contextlib.contextmanager
    def _each_strip(self, block: Expr, strips: Size, blocks: Size) -> Iterator[tuple[Expr, Expr]]:
        """Opens the loops over a block's chunks and strips."""
        kernel, tile = self.kernel, self.tile
        kernel.let(_COLUMN, minimum(_PANEL * tile.columns, self.columns - tile.columns))
        kernel.let(_FIRST, block * strips // blocks)
        kernel.let(_LAST, (block + 1) * strips // blocks)
        if self.chunks:
            kernel.array(self.terms.vector, _WAITING.text, self.block_strips, self.terms.count_sums(tile))
        with (
            kernel.loop("chunk", self.chunk_count, unroll=1) as chunk,
            kernel.loop("strip", start=_FIRST, stop=_LAST) as strip,
        ):
            yield chunk, strip

    def _write_tile(self, tile: Tile, row: Expr, chunk: Expr, strip: Expr, share: Size, most: int) -> None:
        """In each step it prefetches a `share` of the next weights, or `most` bytes of that."""
        sums = self._add_up(tile, *self._pointers(tile, row, chunk), chunk, strip - _FIRST, (share, most))
        self._finish_tile(tile, self.terms.by_rows(sums, tile), row)

    def _first_row(self, strip: Expr) -> Expr:
        tile, number, in_a_line = self.tile, cast("unsigned", strip), ceiling(self.tile.line, self.tile.rows)
        row = self.kernel.let("row", _BATCH * self.rows + number // in_a_line * tile.line)
        self.kernel.update(row, "+=", minimum(number % in_a_line * tile.rows, tile.line - tile.rows))
        return row

    def _pointers(self, tile: Tile, first_row: Expr, chunk: Expr) -> tuple[list[Expr], Expr]:
        """Returns pointers to the start of a chunk, in each of the tile's rows of the left operand and in the right."""
        kernel, left, rows = self.kernel, self.left, list[Expr]()
        skipped = offset_terms(chunk, [size for size, _ in self.chunks], [apart for _, apart in self.chunks])
        a = kernel.let("a", sum_of(kernel.pointer(left), *skipped), AUTO)
        b = kernel.let("b", sum_of(kernel.pointer(self.right), *self.right_start), AUTO)
        kernel.update(b, "+=", chunk * (self.chunk_steps * self.right_step))
        outer = left.shape[: self.outer_axes], left.strides[: self.outer_axes]
        for row in range(tile.rows):
            is_even = row and tile.is_even
            start = rows[0] + row * self.row_stride if is_even else sum_of(a, *offset_terms(first_row + row, *outer))
            rows.append(kernel.let(f"a{row}", start, AUTO))
        return rows, b

    def _add_up(
        self, tile: Tile, rows: list[Expr], b: Expr, chunk: Expr, strip_in_block: Expr, prefetched: tuple[Size, int]
    ) -> list[Name]:
        """Adds a chunk's products to the tile's sums, and returns those. Between chunks they wait on the stack."""
        kernel, terms, (advance, most) = self.kernel, self.terms, prefetched
        names = (f"sum{place // tile.vectors}_{place % tile.vectors}" for place in range(terms.count_sums(tile)))
        sums, waiting = [kernel.let(name, 0, terms.vector) for name in names], _WAITING[strip_in_block]
        for place, total in enumerate(sums if self.chunks else ()):
            with kernel.when(chunk):
                kernel.assign(total, waiting[place])
        ahead = cast("const char *", b) + _PREFETCH_BYTES
        if self.block_strips > 1:
            next_chunk = cast("const char *", b) + self.chunk_steps * self.step_bytes
            shared = next_chunk + strip_in_block * product_of(self.chunk_steps, advance)
            ahead = Conditional(_LAST - _FIRST > 1, shared, ahead) if isinstance(advance, Expr) else shared
        ahead = kernel.let("ahead", ahead, "const char *")
        with _along_depth(kernel, self.loops, terms.group, self.needed_depth) as k:
            if self.is_streamed:
                for start in range(0, most, 64):
                    kernel.call("__builtin_prefetch", ahead + start, 0, 2)
                kernel.update(ahead, "+=", advance)
            terms.add_step(sums, rows, k, self.right, [b + start for start in tile.starts])
            # Else clang shares loads among several steps, and spills sums to make room for them.
            kernel.add(Evaluate('__asm__ volatile("" ::: "memory")'))
            kernel.update(b, "+=", self.right_step)
        if self.chunks:
            with kernel.when(chunk < self.chunk_count - 1):
                for place, total in enumerate(sums):
                    kernel.assign(waiting[place], total)
                kernel.add(Jump.CONTINUE)
        return sums

    def _finish_tile(self, tile: Tile, sums: Sequence[Expr], row: Expr) -> None:
        """Applies the formula. A long one loops over the rows, which keeps the code, and so the compile, short."""
        kind = self.terms.vector
        listed = self.kernel.array(kind, "sums", len(sums), value=Initialiser(*sums))
        with self.kernel.loop("i", tile.rows, unroll=tile.rows if self.formula.work <= 4 else 1) as i:
            for vector, start in enumerate(tile.starts):
                position = position_of(row + i, _COLUMN + start)
                self.epilogue.store_after(listed[i * tile.vectors + vector], kind, position)


@contextlib.contextmanager
def _along_depth(kernel: Kernel, loops: Loops, group: int, needed: Size | None) -> Iterator[Expr]:
    """Opens the loops over the reduction axes, and gives the offset in a row of the left operand."""
    *outer, (run, stride) = loops
    assert group == 1 or (stride == 1 and run >= group)
    assert needed is None or (group == 1 and not outer)
    count = ceiling(run, group)
    with contextlib.ExitStack() as stack:
        offsets = [
            stack.enter_context(kernel.loop(f"k{level}", size, unroll=1)) * apart
            for level, (size, apart) in enumerate(outer)
        ]
        with kernel.loop("step", count if needed is None else needed, unroll=count if count <= 3 else 2) as step:
            place = step * (group * stride)
            yield kernel.let("k", sum_of(*offsets, minimum(place, run - group) if run % group else place))


def _distinct(view: View) -> int:
    """Returns how many elements a view spans, which is less than its size if a convolution's windows overlap."""
    return sum((size - 1) * abs(stride) for size, stride in zip(view.shape, view.strides)) + 1
