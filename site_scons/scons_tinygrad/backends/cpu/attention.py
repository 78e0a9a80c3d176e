"""Attention in one kernel, whose scores never leave the cache.

A work item takes a block of queries through all the keys, a block at a time. It keeps each query's highest score so
far, and rescales its sums when that rises.
"""

import math
from collections.abc import Sequence
from pathlib import Path

from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Member,
    Name,
    Size,
    all_of,
    minimum,
    offset_terms,
    product_of,
    rounded_up,
    sum_of,
)
from ...compiler.ir import formulas
from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.expression import Operand
from ...compiler.ir.extents import Extent
from ...compiler.ir.graph import Value
from ...compiler.ir.layers import Attention
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, Reader, position_of
from .kernel import Kernel, flat_index, lanes_for
from .layout import CpuLayout

# A narrower head would leave lanes idle, and a block of larger ones would not fit the stack.
DEEPEST_HEAD, HEAD_WIDTHS = 256, range(8, 257)
_BLOCK = 64  # keys
_MOST_TILE_ROWS, _REGISTERS_FOR_A_VECTOR = 6, 8
_STACK_BYTES = 112 << 10
_FEWEST_ITEMS, _ROWS_FOR_A_PACKING = 8, 48
_STACK, _FIRST_KEY, _COUNT = map(Name, ("stack", "first_key", "count"))


def plan(layout: CpuLayout, attention: Attention, result: Value, formula: Formula, *operands: Value) -> View:
    queries, keys, values, others = attention.sorted_out(operands)
    lanes, room = lanes_for(result.shape[-1], layout.machine.lanes), sum(part.shape[-2] for part in keys)
    length = Extent.of(layout.view(others[-1])) if attention.has_length else None
    read = others[:-1] if attention.has_length else others
    views = (layout.in_whole_vectors(x, lanes).broadcast((*result.shape[:-1], room)) for x in read)
    # The heads of one token are usually joined next, which then needs no copy.
    rows = layout.unpacked(queries, -1)
    output = layout.place(result, [*(axis for axis in rows.order if axis < result.rank - 1), result.rank - 1])
    key_parts, value_parts = ([layout.unpacked(part, -1) for part in own] for own in (keys, values))
    writer = _Writer(output, rows, key_parts, value_parts, length, layout.machine, zeroes_nans=attention.zeroes_nans)
    layout.add(writer.write(Formula(attention.scoring, (None, *views)), formula))
    return output


class _Writer:
    def __init__(
        self,
        output: View,
        queries: View,
        keys: Sequence[View],
        values: Sequence[View],
        length: Extent | None,
        machine: Machine,
        *,
        zeroes_nans: bool,
    ) -> None:
        self.output, self.queries, self.keys, self.values = output, queries, keys, values
        self.depth, self.width, self.room = queries.shape[-1], output.shape[-1], sum(own.shape[-2] for own in keys)
        self.kernel = kernel = Kernel(lanes := lanes_for(self.width, machine.lanes))
        self.length, self.vectors = kernel.needed(length, self.room), ceiling(self.width, lanes)
        stack_axes, sides = len(keys[0].shape) - 2, kernel.sides(output)
        self.stack_sides, self.row_sides = sides[:stack_axes], sides[stack_axes:-1]
        self.stacks, self.rows = math.prod(output.shape[:stack_axes]), math.prod(output.shape[stack_axes:-1])
        self.height = ceiling(self.rows, ceiling(self.rows, _MOST_TILE_ROWS))
        self.packed_vectors = _BLOCK * max(ceiling(self.depth, lanes), self.vectors)
        most = machine.registers // _REGISTERS_FOR_A_VECTOR
        value_tile = ceiling(self.vectors, ceiling(self.vectors, most))
        zipped = [place + side for place in range(lanes) for side in (0, lanes)]
        kernel.include(
            Path(__file__).with_name("attention.h"),
            BLOCK=_BLOCK,
            DEPTH=self.depth,
            WIDTH=self.width,
            TO_NEXT_KEYS=_BLOCK * keys[0].strides[-2],
            TILE_ROWS=self.height,
            KEY_TILE=most,
            LAST_KEY_TILE=1 if length else ceiling(self.room, lanes) % most,
            VALUE_TILE=value_tile,
            LAST_VALUE_TILE=self.vectors % value_tile,
            ZEROES_NANS=int(zeroes_nans),
            LOW_HALVES=", ".join(map(str, zipped[:lanes])),
            HIGH_HALVES=", ".join(map(str, zipped[lanes:])),
        )
        kernel.functions.define("exponential", ["vec x0"], formulas.exponential(Operand(FLOAT, 0)))

    def write(self, scoring: Formula, formula: Formula) -> KernelCall:
        kernel, height = self.kernel, self.height
        scorer, epilogue = Reader(kernel, "scored", scoring), Epilogue(kernel, self.output, formula)
        rows = product_of(*(size for _, size in self.row_sides))
        strips, most_strips = rounded_up(rows, height), self._strips_of_a_block()
        blocks, most_blocks = rounded_up(strips, most_strips), ceiling(ceiling(self.rows, height), most_strips)
        work = self.stacks * self.rows * self.room * (self.depth + self.width)
        with kernel.split_among("item", [*self.stack_sides, (most_blocks, blocks)], work) as item:
            kernel.let(_STACK, item // most_blocks)
            block = kernel.let("block", item % most_blocks)
            top = kernel.let("top", block * strips // blocks * height)
            filled = kernel.let("filled", (block + 1) * strips // blocks * height - top)
            numbers, queries, running = (
                kernel.array(kind, name, most_strips * height)
                for kind, name in (("long", "numbers"), ("Line", "queries"), ("Running", "running"))
            )
            scores = kernel.array("vec", "scores", most_strips * height, _BLOCK // kernel.lanes)
            packed = kernel.array("vec", "packed", self.packed_vectors)
            with kernel.loop("row", filled, unroll=1, may_vectorise=False) as row:
                # The last strip is filled up with copies of the last query.
                own = flat_index(minimum(top + row, rows - 1), self.row_sides)
                kernel.assign(numbers[row], _STACK * self.rows + own)
                offset = offset_terms(numbers[row], self.queries.shape[:-1], self.queries.strides[:-1])
                kernel.assign(queries[row], sum_of(kernel.pointer(self.queries), *offset))
                kernel.call("start", running + row)
            with kernel.loop(_FIRST_KEY, self.length, step=_BLOCK, unroll=1):
                kernel.let(_COUNT, minimum(self.length - _FIRST_KEY, _BLOCK))
                keys, values = self._listed("keys", self.keys), self._listed("values", self.values)
                kernel.call("pack_keys", packed, keys, _COUNT, values, filled < _BLOCK)
                with kernel.loop("row", filled, step=height, unroll=1) as row:
                    kernel.call("score", scores + row, queries + row, packed, _COUNT)
                with kernel.loop("row", filled, unroll=1) as row:
                    # What is packed next arrives during this arithmetic.
                    with kernel.when(all_of(row < _BLOCK, filled >= _BLOCK)):
                        kernel.call("fetch", values[row], self.width)
                        kernel.call("fetch", keys[row] + "TO_NEXT_KEYS", self.depth)
                    self._soften(scorer, kernel.let("number", numbers[row]), scores[row], running + row)
                kernel.call("pack_values", packed, values, _COUNT, keys, filled < _BLOCK)
                with kernel.loop("row", filled, step=height, unroll=1) as row:
                    kernel.call("weigh", running + row, scores + row, packed, _COUNT)
            with kernel.loop("row", minimum(filled, rows - top), unroll=1) as row:
                kernel.call("normalise", running + row, self.length)
                with kernel.loop("vector", self.vectors, unroll=1) as vector:
                    position = position_of(numbers[row], Call("start_of", vector, self.width))
                    epilogue.store_after(Member(running[row], "sums")[vector], "vec", position)
        return kernel.finish(label("attention", self.stacks * self.rows, self.room, self.depth), 2 * work)

    def _strips_of_a_block(self) -> int:
        """Threads need enough items. But each block packs all the keys again, which only many rows can hide."""
        vector_bytes = self.kernel.lanes * FLOAT.itemsize
        row_bytes = (self.vectors + 2) * vector_bytes + _BLOCK * FLOAT.itemsize + 16
        fitting = (_STACK_BYTES - self.packed_vectors * vector_bytes) // row_bytes // self.height
        strips = ceiling(self.rows, self.height)
        for_threads = min(ceiling(_FEWEST_ITEMS, self.stacks), self.rows // _ROWS_FOR_A_PACKING)
        return ceiling(strips, max(ceiling(strips, fitting), for_threads))

    def _listed(self, name: str, parts: Sequence[View]) -> Name:
        """Lists the address of each key or value of the block. Past its end, the list repeats the last one."""
        kernel, end, stack = self.kernel, self.room, self.output.shape[: len(self.stack_sides)]
        lines = kernel.array("Line", name, _BLOCK)
        with kernel.loop("line", _BLOCK, unroll=1) as line:
            key, address = kernel.let("key", _FIRST_KEY + minimum(line, _COUNT - 1)), None
            for part in reversed(parts):
                view, start = part.broadcast((*stack, *part.shape[-2:])), end - part.shape[-2]
                offset = offset_terms(_STACK, stack, view.strides[:-2])
                own = sum_of(kernel.pointer(part), *offset, (key - start) * view.strides[-2])
                address, end = own if address is None else Conditional(key < end, own, address), start
            assert address is not None
            kernel.assign(lines[line], address)
        return lines

    def _soften(self, scorer: Reader, number: Expr, scores: Expr, running: Expr) -> None:
        """A whole block has code of its own, which is unrolled and has no lanes to hide."""
        kernel, lanes = self.kernel, self.kernel.lanes
        forms: list[tuple[Expr, Size]] = [(_COUNT.equals(_BLOCK), _BLOCK // lanes)] * (self.room >= _BLOCK)
        if isinstance(self.length, Expr) or self.room % _BLOCK:
            forms.append((_COUNT < _BLOCK, rounded_up(_COUNT, lanes)))
        for condition, vectors in forms:
            with kernel.when(condition):
                highest, is_whole = kernel.let("highest", "-__builtin_inff()", "vec"), isinstance(vectors, int)
                with kernel.loop("vector", vectors, unroll=4 if is_whole else 1) as vector:
                    score = scorer.call(position_of(number, _FIRST_KEY + vector * lanes), scores[vector])
                    score = score if is_whole else Call("hidden_from", _COUNT - vector * lanes, score)
                    kernel.assign(scores[vector], score)
                    kernel.assign(highest, Call("larger", scores[vector], highest))
                kernel.call("soften", running, scores, highest, vectors)
