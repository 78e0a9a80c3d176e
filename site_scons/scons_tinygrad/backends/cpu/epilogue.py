"""The code that applies a formula, at the end of any kernel or to the terms of a reduction."""

from collections.abc import Callable, Sequence

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Expr,
    Name,
    cast,
    minimum,
    offset_terms,
    sum_of,
)
from ...compiler.ir.dtypes import INT32
from ...compiler.ir.expression import Entry, Operand
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .kernel import Kernel

# Gives the terms that add up to the offset of one element, in any view that has the kernel's shape.
Position = Callable[[View], Sequence[Expr | int]]


class Reader:
    """Defines a formula as the inline function `name`, and calls it on the operands at a position."""

    def __init__(self, kernel: Kernel, name: str, formula: Formula) -> None:
        self._kernel, self._views, self._tables = kernel, formula.views, formula.tables
        self._types = {step.place: step.dtype for step in formula.expression.steps() if isinstance(step, Operand)}
        self._read = sorted(self._types.keys() | self._tables)
        views = {place: view for place in self._read if (view := formula.views[place])}
        self._pointers = {place: kernel.pointer(view) for place, view in views.items()}
        self._lists = {pick: kernel.pointer(pick.indices) for view in views.values() for pick in view.picks}
        parameters = [
            f"const {c_text.element_type(views[place].dtype)} *x{place}"
            if place in self._tables
            else f"{c_text.vector_type(self._types[place])} x{place}"
            for place in self._read
        ]
        self._name = kernel.functions.define(name, parameters, formula.expression, self._entry)

    def _entry(self, entry: Entry, index: str) -> str:
        table, kind = self._views[entry.table], entry.index.dtype
        assert table is not None
        inside = within(table, Name(index), kind) * table.strides[0]
        is_short = table.dtype.itemsize == 1 and (table.size, table.strides[0], kind) == (256, 1, INT32)
        look_up = f"LOOK_UP{'_BYTE' * is_short}({c_text.element_type(table.dtype)}, x{entry.table}, places)"
        found = Name(f"({{ {c_text.vector_type(kind)} places = {inside}; {look_up}; }})")
        return str(c_text.from_memory(found, table.dtype, entry.dtype))

    def call(self, position: Position, *produced: Expr) -> Expr:
        """Returns the formula's value for a vector along the last axis. `produced` replace the views that are None."""
        own = dict(zip((place for place, view in enumerate(self._views) if view is None), produced))
        arguments: list[Expr] = []
        for place in self._read:
            if (view := self._views[place]) is None:
                arguments.append(own[place])
            elif place in self._tables:
                arguments.append(self._pointers[place])
            else:
                stored = self._load(view, sum_of(self._pointers[place], *position(view)), position)
                arguments.append(c_text.from_memory(stored, view.dtype, self._types[place]))
        return Call(self._name, *arguments)

    def _load(self, view: View, address: Expr, position: Position) -> Expr:
        is_scattered = any(pick.indices.strides[-1] for pick in view.picks)
        for pick in view.picks:
            of_lane = Name("lane") * pick.indices.strides[-1] if is_scattered else 0  # GATHER declares `lane`
            address += clamped(self._lists[pick][sum_of(*position(pick.indices), of_lane)], pick.count) * pick.stride
        if is_scattered:
            return Call("GATHER", c_text.element_type(view.dtype), address, view.strides[-1])
        return self._kernel.load_as_stored(view, address, view.strides[-1])


def clamped(index: Expr, count: int) -> Expr:
    return minimum(Call("MAX", cast("long", index), 0), count - 1)


def within(table: View, indices: Expr, dtype: np.dtype) -> Expr:
    """Clamps a vector of indices to the ends of a table."""
    first, last = c_text.splat(0, dtype), c_text.splat(table.size - 1, dtype)
    return Call("__builtin_elementwise_min", Call("__builtin_elementwise_max", indices, first), last)


def position_of(row: Expr, *inner: Expr) -> Position:
    """Locates an element. `inner` indexes the last axes, from the columns outward, and `row` all the rest as one."""

    def position(view: View) -> list[Expr]:
        outer = offset_terms(row, view.shape[: -len(inner)], view.strides[: -len(inner)])
        return [*outer, *(index * stride for index, stride in zip(inner, view.strides[::-1]))]

    return position


class Epilogue:
    """Applies a formula and stores the result. The views' last axis is the columns, and the others are the rows."""

    def __init__(self, kernel: Kernel, output: View, formula: Formula) -> None:
        self._kernel, self._output, self._pointer = kernel, output, kernel.pointer(output, written=True)
        self._reader = Reader(kernel, "finish", formula)

    def store(self, position: Position, *produced: Expr) -> None:
        output, address = self._output, sum_of(self._pointer, *position(self._output))
        result = c_text.to_memory(self._reader.call(position, *produced), output.dtype)
        self._kernel.store(output, address, output.strides[-1], result)

    def store_after(self, value: Expr, kind: str, position: Position) -> None:
        """Applies the formula to a vector that the kernel has computed, whose C type is `kind`."""
        with self._kernel.block():
            self.store(position, self._kernel.let("value", value, kind))
