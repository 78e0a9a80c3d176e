"""The kernel that combines terms along axes. With a product for its term, it multiplies matrices of any type."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Expr,
    ExprLike,
    Initialiser,
    Name,
    Size,
    minimum,
    offset_terms,
    rounded_up,
)
from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.expression import Operand
from ...compiler.ir.extents import Extent, Need
from ...compiler.ir.primitives import Combiner
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, Position, Reader, position_of
from .kernel import Kernel, lanes_for
from .maps import WORK_PER_ELEMENT, inner_axes

_CHUNK = 128  # additions in float32, after which the sum so far moves to a float64
ROW, LINE, COLUMN = Name("row"), Name("line"), Name("column")
OfVector = Callable[[Expr | int], Expr]  # gives a value, from the number of a vector in the current line


def define_combine(kernel: Kernel, combiner: Combiner, first: Operand, name: str = "combine") -> str:
    vector = c_text.vector_type(first.dtype)
    return kernel.functions.define(
        name, [f"{vector} x0", f"{vector} x1"], combiner.of_two(first, Operand(first.dtype, 1))
    )


class Sweep:
    """Builds the loops over rows of terms. Vectors run along `order[-1]`: across several rows, or along one.

    The views that it arranges are (rows..., lines..., columns). The lines are reduced, and so may the columns be.
    """

    def __init__(
        self, views: Sequence[View], axes: Sequence[int], order: Sequence[int], machine: Machine, need: Need
    ) -> None:
        self.kept, self.reduced = ([axis for axis in order if (axis in axes) == wanted] for wanted in (False, True))
        self.across = order[-1] in self.kept
        self._outer = len(self.kept) - self.across
        self._order = [*self.kept[: self._outer], *self.reduced, *self.kept[self._outer :]]
        ordered, self._need = [view.needing({}).permute(self._order) for view in views], need
        joined = 1 if self.across else min(inner_axes(ordered), len(self.reduced))
        self.shape = (*ordered[0].shape[:-joined], math.prod(ordered[0].shape[-joined:]))
        self.lines, self.columns = math.prod(self.shape[self._outer : -1]), self.shape[-1]
        self.kernel = Kernel(lanes_for(self.columns, machine.lanes))
        # A line has `whole` vectors, and then `rest` columns for one more, which steps back to overlap the last.
        self.whole, self.rest = (1, 0) if self.across else divmod(self.columns, self.kernel.lanes)

    def arranged(self, view: View) -> View:
        return view.permute(self._order).regroup(self.shape)

    @contextlib.contextmanager
    def each_row(self, work_per_term: int) -> Iterator[None]:
        """Opens the loop over a task's rows, inside which ROW and COLUMN are declared."""
        kernel, vectors = self.kernel, ceiling(self.columns, self.kernel.lanes) if self.across else 1
        extents, rooms = self._need.extents, (*self.shape[: self._outer], self.columns)
        sides = [(room, kernel.needed(extents.get(axis), room)) for axis, room in zip(self.kept, rooms)]
        if self.across:
            sides[-1] = vectors, rounded_up(sides[-1][1], kernel.lanes)
        with kernel.split_among("item", sides, math.prod(self.shape) * work_per_term) as item:
            kernel.let(ROW, item // vectors)
            kernel.let(COLUMN, minimum(item % vectors * kernel.lanes, (self.columns - kernel.lanes) * self.across))
            yield

    def reach(self, extent: Extent | None) -> tuple[Size, Size, Size]:
        """Returns the lines and whole vectors that cover an extent of the reduced axis, and if a rest is needed."""
        if extent is None:
            return self.lines, self.whole, self.rest
        if self.across:
            return self.kernel.needed(extent, self.lines), self.whole, self.rest
        columns, lanes = self.kernel.needed(extent, self.columns), self.kernel.lanes
        return self.lines, minimum(rounded_up(columns, lanes), self.whole), self.rest and columns > self.whole * lanes

    def if_any(self, rest: Size) -> contextlib.AbstractContextManager[None]:
        return self.kernel.when(rest) if isinstance(rest, Expr) else contextlib.nullcontext()

    def position(self, vector: Expr | int) -> Position:
        """Locates a vector of the current line, given its number."""
        lanes, outer = self.kernel.lanes, self._outer
        start = COLUMN if self.across else self.columns - lanes if vector == self.whole else vector * lanes
        return lambda view: [
            *offset_terms(ROW, view.shape[:outer], view.strides[:outer]),
            *offset_terms(LINE, view.shape[outer:-1], view.strides[outer:-1]),
            start * view.strides[-1],
        ]

    def combine(self, name: str, combiner: Combiner, dtype: np.dtype, term: OfVector) -> Expr:
        """Declares a variable with a row's total. If the vectors run along the row, every lane ends up with it."""
        kernel, (lines, vectors, rest), whole = self.kernel, self.reach(self._need.depth), self.whole
        combine = define_combine(kernel, combiner, Operand(dtype, 0), f"combine_{name}")
        kind, start = c_text.vector_type(dtype), c_text.splat(combiner.start(dtype), dtype)
        in_chunks, each = (
            combiner is Combiner.SUM and dtype == FLOAT and self.lines * whole > _CHUNK,
            max(_CHUNK // whole, 1),
        )
        total = kernel.let(name, start, kind)

        def add(vector: ExprLike) -> None:
            kernel.assign(total, Call(combine, total, vector))

        def add_rest() -> None:
            fresh = (-1 if lane >= kernel.lanes - self.rest else 0 for lane in range(kernel.lanes))
            is_fresh = kernel.let("is_fresh", Initialiser(*fresh), "const mask")
            overlapping = kernel.let("overlapping", term(whole), kind)
            add(c_text.select(dtype, is_fresh.text, overlapping.text, start))

        def end_chunk() -> None:
            if in_chunks:
                kernel.update(earlier, "+=", Call("CONVERT", "vf64", total))
                kernel.assign(total, 0)

        with kernel.block():
            earlier = kernel.let("earlier", 0, "vf64")
            with kernel.loop("first", lines, step=each) as first:
                with kernel.loop(LINE, start=first, stop=minimum(first + each, lines)):
                    if self.across:
                        add(term(0))
                    else:
                        with kernel.loop("chunk", vectors, step=_CHUNK) as chunk:
                            with kernel.loop("i", start=chunk, stop=minimum(chunk + _CHUNK, vectors), unroll=4) as i:
                                add(term(i))
                            if whole > _CHUNK:
                                end_chunk()
                    if self.rest:
                        with self.if_any(rest):
                            add_rest()
                end_chunk()
            if in_chunks:
                kernel.assign(total, Call("CONVERT", "vf32", earlier))
        for bit in range(0 if self.across else kernel.lanes.bit_length() - 1):
            add(Call("__builtin_shufflevector", total, total, *(lane ^ 1 << bit for lane in range(kernel.lanes))))
        return total


def reduce(
    combiner: Combiner,
    output: View,
    terms: Formula,
    axes: Sequence[int],
    order: Sequence[int],
    formula: Formula,
    machine: Machine,
    depth: Extent | None = None,
) -> KernelCall:
    """Reduces the terms and applies a formula. The output and the formula keep each reduced axis, with size one."""
    sweep, dtype = Sweep(terms.operands, axes, order, machine, Need(output.extents, depth)), terms.expression.dtype
    rows = [terms.operands[0].shape[axis] for axis in sweep.kept] + [1] * (not sweep.across)

    def arrange(view: View) -> View:
        flat = view.permute([*sweep.reduced, *sweep.kept]).regroup(rows)
        return flat if sweep.across else View(flat.storage, flat.shape, (*flat.strides[:-1], 0), flat.offset)

    kernel, size = sweep.kernel, math.prod(sweep.shape)
    epilogue = Epilogue(kernel, arrange(output), formula.arranged(arrange))
    reader = Reader(kernel, "term", terms.arranged(sweep.arranged))
    with sweep.each_row(WORK_PER_ELEMENT):
        total = sweep.combine("total", combiner, dtype, lambda vector: reader.call(sweep.position(vector)))
        epilogue.store_after(total, c_text.vector_type(dtype), position_of(ROW, COLUMN))
    return kernel.finish(label(combiner.value, output.size, size // output.size), size)
