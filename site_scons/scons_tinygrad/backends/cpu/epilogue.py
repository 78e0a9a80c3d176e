"""The code that applies a formula, at the end of any kernel or to the terms of a reduction."""

from collections.abc import Callable, Sequence

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.ir.dtypes import INT32
from ...compiler.ir.expression import Entry, Operand
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View, offset_of
from .kernel import Kernel


class Reader:
    """Writes calls of a formula, as the inline function `name`."""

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
        inside = f"{within(table, index, kind)} * {table.strides[0]}"
        is_short = table.dtype.itemsize == 1 and (table.size, table.strides[0], kind) == (256, 1, INT32)
        look_up = f"LOOK_UP{'_BYTE' * is_short}({c_text.element_type(table.dtype)}, x{entry.table}, places)"
        found = f"({{ {c_text.vector_type(kind)} places = {inside}; {look_up}; }})"
        return c_text.from_memory(found, table.dtype, entry.dtype)

    def call(self, offset_in: Callable[[View], str], *produced: str) -> str:
        """The vectors run along the views' last axis. `produced` stand for the views that are None, in order."""
        own = dict(zip((place for place, view in enumerate(self._views) if view is None), produced))
        arguments: list[str] = []
        for place in self._read:
            if (view := self._views[place]) is None:
                arguments.append(own[place])
            elif place in self._tables:
                arguments.append(self._pointers[place])
            else:
                stored = self._load(view, f"{self._pointers[place]} + {offset_in(view)}", offset_in)
                arguments.append(c_text.from_memory(stored, view.dtype, self._types[place]))
        return f"{self._name}({', '.join(arguments)})"

    def _load(self, view: View, address: str, offset_in: Callable[[View], str]) -> str:
        is_scattered = any(pick.indices.strides[-1] for pick in view.picks)
        for pick in view.picks:
            of_lane = f" + lane * {pick.indices.strides[-1]}" * is_scattered
            index = f"(long){self._lists[pick]}[{offset_in(pick.indices)}{of_lane}]"
            address += f" + MIN(MAX({index}, 0), {pick.count - 1}) * {pick.stride}"
        if is_scattered:
            return f"GATHER({c_text.element_type(view.dtype)}, {address}, {view.strides[-1]})"
        return self._kernel.load_as_stored(view, address, view.strides[-1])


def within(table: View, index: str, dtype: np.dtype) -> str:
    """An index outside the table is taken for the nearer end."""
    first, last = c_text.splat(0, dtype), c_text.splat(table.size - 1, dtype)
    return f"__builtin_elementwise_min(__builtin_elementwise_max({index}, {first}), {last})"


def position(row: str, inner: Sequence[str]) -> Callable[[View], str]:
    """`inner` indexes the last axes, from the columns outward; `row` is a flat index over the rest."""

    def offset_in(view: View) -> str:
        outer = offset_of(row, view.shape[: -len(inner)], view.strides[: -len(inner)])
        return " + ".join([outer, *(f"({index}) * {stride}" for index, stride in zip(inner, view.strides[::-1]))])

    return offset_in


class Epilogue:
    """Applies a formula and stores the result. The views' last axis is the columns, and the others are the rows."""

    def __init__(self, kernel: Kernel, output: View, formula: Formula) -> None:
        self._kernel, self._output, self._pointer = kernel, output, kernel.pointer(output, written=True)
        self._reader = Reader(kernel, "finish", formula)

    def code(self, value: str, row: str, *inner: str, vector: str = "vec") -> str:
        output, offset_in = self._output, position(row, inner)
        result = c_text.to_memory(self._reader.call(offset_in, "value"), output.dtype)
        store = self._kernel.store(output, f"{self._pointer} + {offset_in(output)}", output.strides[-1], result)
        return f"{{ {vector} value = {value}; {store} }}" if value else store
