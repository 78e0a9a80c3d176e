"""The product of float32 rows and an encoded matrix, which it unpacks as it goes.

With few rows, each vector of weights is decoded in registers and used at once. With more, a chunk of a panel is
decoded onto the stack, where all the rows of a block read it.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Expr,
    Initialiser,
    Name,
    Size,
    cast,
    maximum,
    minimum,
    offset_terms,
    rounded_up,
    sum_of,
)
from ...compiler.codegen.statements import AUTO, Evaluate, Jump
from ...compiler.ir import small_floats
from ...compiler.ir.dtypes import FLOAT, INT32
from ...compiler.ir.encoded import EncodedMatrix
from ...compiler.ir.expression import Literal, Operand
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.panels import Panels
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, position_of
from .kernel import Kernel, lanes_for
from .strips import Strips, unbroken_rows
from .tiling import Tile

_MOST_TILE_ROWS = 6
_REGISTERS_FOR_A_VECTOR = 8  # a sum for each of a tile's rows, the weights, and one to spare
_MOST_ROWS_UNSCALED = 2
_CHUNK_BYTES = 32 << 10  # of decoded weights, which stay in the first-level cache
_PREFETCH_BYTES = 4096
_MOST_BLOCK_ROWS = 128  # whose sums wait on the stack
_FEWEST_ITEMS = 8
_COST_OF_DECODING = 5
_PANEL, _COLUMN = Name("panel"), Name("column")


def panels_of(matrix: EncodedMatrix, machine: Machine) -> Panels:
    """The width does not depend on the number of rows, so all the uses of a matrix share one copy of it."""
    lanes, most = lanes_for(matrix.lines, machine.lanes), machine.registers // _REGISTERS_FOR_A_VECTOR
    widths = (min(vectors * lanes, matrix.lines) for vectors in range(most, most // 2 - 1, -1))
    stored_lines = {width: ceiling(matrix.lines, width) * width for width in widths}
    # The widest one whose last panel repeats few lines.
    width = next(own for own, lines in stored_lines.items() if lines <= 1.02 * min(stored_lines.values()))
    return Panels(matrix, width, machine.reads_half)


def encoded_gemm(output: View, left: View, matrix: EncodedMatrix, formula: Formula, machine: Machine) -> KernelCall:
    """output[rows..., line] = the sum over the depth of left[rows..., depth] * matrix. `left` runs along the depth."""
    product = _Product(output, left, panels_of(matrix, machine), formula, lanes_for(matrix.lines, machine.lanes))
    if product.strips == 1 and matrix.depth % matrix.encoding.per_byte == 0:
        product.write_in_registers()
    else:
        product.write_in_chunks()
    name = label(f"matmul_{matrix.encoding.code.name}", product.rows, matrix.lines, matrix.depth)
    return product.kernel.finish(name, 2 * output.size * matrix.depth)


class _Block(NamedTuple):
    first_byte: Expr
    end_byte: Expr
    scales: list[Name]  # for each of the tile's vectors
    zeros: list[Name]  # likewise, or none


class _Product:
    def __init__(self, output: View, left: View, panels: Panels, formula: Formula, lanes: int) -> None:
        self.left, self.panels, self.formula = left, panels, formula
        self.encoding, self.depth = panels.matrix.encoding, panels.matrix.depth
        self.rows = math.prod(output.shape[:-1])
        line = unbroken_rows(output, 0)
        height, vectors = ceiling(line, ceiling(line, _MOST_TILE_ROWS)), ceiling(panels.width, lanes)
        self.tile = Tile(height, vectors, lanes, panels.width, line, is_even=False)
        self.strips, self.kernel = self.tile.strips(self.rows), Kernel(lanes)
        self.epilogue = Epilogue(self.kernel, output, formula)
        self.needed = Strips(self.kernel, output, 0, self.tile)
        self.codes, *self.settings = map(View.of, panels.arrays())
        chunks = ceiling(self.depth * vectors * lanes * FLOAT.itemsize, _CHUNK_BYTES)
        self.chunk = 2 * ceiling(self.depth, 2 * chunks)  # no byte straddles two
        self.work = output.size * (self.depth + formula.work) + panels.matrix.lines * self.depth * _COST_OF_DECODING

    def write_in_registers(self) -> None:
        with self.kernel.split_into_tasks(_PANEL.text, self.panels.count, self.work):
            self.kernel.let(_COLUMN, minimum(_PANEL * self.panels.width, self.panels.last_start))
            self._strip_in_registers(self.tile, 0)

    def _strip_in_registers(self, tile: Tile, first_row: Size) -> None:
        """If the registers have room, each block is summed unscaled, which spares a multiplication for each weight."""
        kernel, per_byte = self.kernel, self.encoding.per_byte
        rows, sums = self._row_pointers(tile, first_row), self._sums(tile)
        scales_sums = tile.rows <= _MOST_ROWS_UNSCALED
        with self._each_block(0, self.depth) as block:
            # One row alone has too few sums to hide their latency, so each place in a byte gets its own.
            count = per_byte if tile.rows == 1 else 1
            parts = [self._sums(tile, f"part{own}_") for own in range(count)] if scales_sums else [sums]
            with self._each_byte(block, _PREFETCH_BYTES) as byte:
                for place, vector, levels in self._levels_in(byte, block):
                    weights = levels if scales_sums else levels * block.scales[vector]
                    weights = kernel.let(f"b{vector}_{place}", weights, "vec")
                    for row, totals in zip(rows, parts[place % len(parts)]):
                        kernel.update(totals[vector], "+=", row[byte * per_byte + place] * weights)
            for totals, *unscaled in zip(sums, *parts) if scales_sums else ():
                for total, scale, *terms in zip(totals, block.scales, *unscaled):
                    kernel.update(total, "+=", sum_of(*terms) * scale)
        self._finish(tile, sums, first_row)

    def write_in_chunks(self) -> None:
        kernel, tile, count, chunks = self.kernel, self.tile, self.panels.count, ceiling(self.depth, self.chunk)
        blocks = min(max(ceiling(self.rows, _MOST_BLOCK_ROWS), ceiling(_FEWEST_ITEMS, count)), self.strips)
        most_strips, strips = ceiling(self.strips, blocks), self.needed.count
        needed = (
            self.needed.blocks(blocks, most_strips, count, fetches_weights=True) if isinstance(strips, Expr) else blocks
        )
        with kernel.split_among("item", [(blocks, needed), (count, count)], self.work) as item:
            kernel.let(_PANEL, item % count)
            kernel.let(_COLUMN, minimum(_PANEL * self.panels.width, self.panels.last_start))
            block = kernel.let("block", item // count)
            first = kernel.let("first", block * strips // needed)
            last = kernel.let("last", (block + 1) * strips // needed)
            waiting = kernel.array("vec", "waiting", most_strips, tile.rows * tile.vectors)
            decoded = kernel.array("vec", "decoded", self.chunk, tile.vectors)
            with kernel.loop("chunk", chunks, unroll=1) as chunk:
                start = kernel.let("start", chunk * self.chunk)
                steps = kernel.let("steps", minimum(self.depth - start, self.chunk))
                self._decode(decoded, start, steps)
                with kernel.loop("strip", start=first, stop=last) as strip:
                    for own, first_row in self.needed.tiles(strip):
                        row, sums = kernel.let("row", first_row), self._sums(own)
                        kept = [(x, waiting[strip - first][place]) for place, x in enumerate(itertools.chain(*sums))]
                        with kernel.when(chunk):
                            for total, so_far in kept:
                                kernel.assign(total, so_far)
                        self._add_up(sums, self._row_pointers(own, row), decoded, start, steps)
                        with kernel.when(chunk < chunks - 1):
                            for total, so_far in kept:
                                kernel.assign(so_far, total)
                            kernel.add(Jump.CONTINUE)
                        self._finish(own, sums, row)

    def _decode(self, decoded: Expr, start: Expr, steps: Expr) -> None:
        per_byte = self.encoding.per_byte
        next_chunk = self.chunk // per_byte * self.panels.width
        with self._each_block(start, start + steps) as block, self._each_byte(block, next_chunk) as byte:
            for place, vector, levels in self._levels_in(byte, block):
                self.kernel.assign(decoded[byte * per_byte + place - start][vector], levels * block.scales[vector])

    def _add_up(self, sums: list[list[Name]], rows: list[Name], decoded: Expr, start: Expr, steps: Expr) -> None:
        kernel = self.kernel
        with kernel.loop("k", steps, unroll=2) as k:
            weights = [kernel.let(f"b{vector}", decoded[k][vector], "vec") for vector in range(self.tile.vectors)]
            for row, totals in zip(rows, sums):
                for total, own in zip(totals, weights):
                    kernel.update(total, "+=", row[start + k] * own)
            # Else clang shares loads among several steps, and spills sums to make room for them.
            kernel.add(Evaluate('__asm__ volatile("" ::: "memory")'))

    def _sums(self, tile: Tile, name: str = "sum") -> list[list[Name]]:
        rows, vectors = range(tile.rows), range(tile.vectors)
        return [[self.kernel.let(f"{name}{row}_{vector}", 0, "vec") for vector in vectors] for row in rows]

    def _row_pointers(self, tile: Tile, first: Size) -> list[Name]:
        kernel, outer = self.kernel, (self.left.shape[:-1], self.left.strides[:-1])
        return [
            kernel.let(f"a{row}", sum_of(kernel.pointer(self.left), *offset_terms(first + row, *outer)), AUTO)
            for row in range(tile.rows)
        ]

    def _address(self, view: View, place: Expr, start: int) -> Expr:
        return self.kernel.pointer(view) + (_PANEL * view.shape[1] + place) * self.panels.width + start

    @contextlib.contextmanager
    def _each_block(self, start: Size, stop: Size) -> Iterator[_Block]:
        """Opens a loop over the blocks that overlap a stretch of the depth, and loads the settings of each."""
        kernel, size, per_byte = self.kernel, self.encoding.block, self.encoding.per_byte
        with kernel.loop("block", rounded_up(stop, size), start=start // size, unroll=1) as block:
            found: dict[str, list[Name]] = {"scale": [], "zero": []}
            for name, view, dtype in zip(found, self.settings, self.panels.setting_types):
                widened = small_floats.widened(Operand(view.dtype, 0), dtype)
                function = kernel.functions.define(f"as_{name}", [f"{c_text.vector_type(view.dtype)} x0"], widened)
                self._prefetch(view, block, _PREFETCH_BYTES // 2)
                for vector, first in enumerate(self.tile.starts):
                    stored = kernel.load_as_stored(view, self._address(view, block, first), 1)
                    found[name].append(kernel.let(f"{name}{vector}", Call(function, stored), "vec"))
            first_byte = kernel.let("first_byte", maximum(block * size, start) // per_byte)
            end_byte = kernel.let("end_byte", rounded_up(minimum((block + 1) * size, stop), per_byte))
            yield _Block(first_byte, end_byte, found["scale"], found["zero"])

    @contextlib.contextmanager
    def _each_byte(self, block: _Block, bytes_ahead: int) -> Iterator[Expr]:
        with self.kernel.loop("byte", block.end_byte, start=block.first_byte, unroll=1) as byte:
            self._prefetch(self.codes, byte, bytes_ahead)
            yield byte

    def _prefetch(self, view: View, place: Expr, bytes_ahead: int) -> None:
        for start in range(0, self.panels.width * view.dtype.itemsize, 64):
            address = cast("const char *", self._address(view, place, 0)) + (bytes_ahead + start)
            self.kernel.call("__builtin_prefetch", address, 0, 2)

    def _levels_in(self, byte: Expr, block: _Block) -> Iterator[tuple[int, int, Expr]]:
        """Decodes one byte of each line. Yields each unscaled vector, after its place in the byte and its number."""
        kernel, encoding = self.kernel, replace(self.encoding, zero=0) if block.zeros else self.encoding
        if encoding.per_byte == 2:
            kernel.include(Path(__file__).with_name("nibbles.h"), ZERO=encoding.zero)
        else:
            kernel.functions.define("level_of", ["vi32 x0"], encoding.decoded(Operand(INT32, 0), 0, Literal(FLOAT, 1)))
        for vector, start in enumerate(self.tile.starts):
            loaded = kernel.load(self.codes, self._address(self.codes, byte, start), 1, INT32)
            codes = kernel.let(f"codes{vector}", loaded, "vi32")
            for place in range(encoding.per_byte):
                levels = Call("level_at", place, codes) if encoding.per_byte == 2 else Call("level_of", codes)
                yield place, vector, levels - block.zeros[vector] if block.zeros else levels

    def _finish(self, tile: Tile, sums: list[list[Name]], row: Size) -> None:
        listed = self.kernel.array("vec", "sums", tile.rows * tile.vectors, value=Initialiser(*itertools.chain(*sums)))
        with self.kernel.loop("i", tile.rows, unroll=tile.rows if self.formula.work <= 4 else 1) as i:
            for vector, start in enumerate(tile.starts):
                position = position_of(i + row, _COLUMN + start)
                self.epilogue.store_after(listed[i * tile.vectors + vector], "vec", position)
