"""Loads a formula's operands into a thread's registers, and applies it to them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from ...compiler.codegen.c_text import element_type
from ...compiler.codegen.expr import (
    Call,
    Expr,
    Name,
)
from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.expression import Entry, Expression, Operand
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import Storage, View
from .addresses import VECTOR_LANE, Run
from .kernel import Kernel
from .scalar_text import computed_type

Produced = dict[Storage | None, Expr]  # what the kernel has computed, for a formula's None and for `in_registers`


class _Registers(Storage):
    pass


def in_registers() -> View:
    """Returns a view by which a formula names one more number that its own kernel computes."""
    return View(_Registers(1, FLOAT), (), ())


class Reader:
    """Declares registers for `slots` runs, so that many loads can be under way before the first is needed."""

    def __init__(self, kernel: Kernel, name: str, formula: Formula, run: Run, slots: int = 1) -> None:
        self._kernel, self._name, self._formula, self._run = kernel, name, formula, run
        tables = formula.tables
        self._registers = {
            place: (view, kernel.array(kernel.register_type(view.dtype), f"{name}{place}", slots, run.lanes))
            for place, view in enumerate(formula.views)
            if view and place not in tables and not isinstance(view.storage, _Registers)
        }

    def load(self, slot: Expr | int = 0, inside: Expr | None = None) -> None:
        for view, registers in self._registers.values():
            self._kernel.load(registers[slot], view, self._run, inside)

    def value(self, slot: Expr | int = 0, produced: Produced | None = None) -> Expr:
        """Returns the formula's value at VECTOR_LANE."""
        return self.part(self._name, self._formula.expression, slot, {}, produced)

    @contextlib.contextmanager
    def when_true(self, slot: Expr | int = 0) -> Iterator[None]:
        """Opens a branch on the formula's value at the first lane."""
        holds = self._kernel.let(f"{self._name}holds", None, "flag")
        with self._kernel.each_lane(1):
            self._kernel.assign(holds, self.value(slot))
        with self._kernel.when(holds):
            yield

    def part(
        self,
        name: str,
        expression: Expression,
        slot: Expr | int,
        known: Mapping[Expression, Expr],
        produced: Produced | None = None,
    ) -> Expr:
        """Returns the value of a part of the formula, whose `known` steps are in variables already."""
        views = self._formula.views
        stand_ins = {step: Operand(step.dtype, place) for place, step in enumerate(known, start=len(views))}
        expression = expression.replaced(stand_ins)
        values = {place: registers[slot][VECTOR_LANE] for place, (_, registers) in self._registers.items()}
        values |= enumerate(known.values(), start=len(views))
        for place, view in enumerate(views):
            if produced and (key := view.storage if view else None) in produced:
                values[place] = produced[key]
        arguments = {}
        for step in expression.steps():
            if isinstance(step, Operand):
                arguments[f"{computed_type(step.dtype)} x{step.place}"] = values[step.place]
            elif isinstance(step, Entry) and (table := views[step.table]):
                arguments[f"GLOBAL const {element_type(table.dtype)} *x{step.table}"] = self._kernel.pointer(table)
        function = self._kernel.functions.define(f"{name}_of", list(arguments), expression, self._entry)
        return Call(function, *arguments.values())

    def _entry(self, entry: Entry, index: str) -> str:
        table = self._formula.views[entry.table]
        assert table is not None
        address = Name(f"x{entry.table}") + Call("clamped", index, table.size) * table.strides[0]
        return str(self._kernel.read(address, table.dtype))


class Sweep:
    """Has a thread apply a formula in a loop. If the iterations are few, their operands are loaded once, and kept."""

    def __init__(
        self,
        kernel: Kernel,
        name: str,
        formula: Formula,
        run: Run,
        iterations: int,
        most_kept: int,
        locate: Callable[[Expr], None],
    ) -> None:
        """`locate` declares the run's indices, given the iteration."""
        self._kernel, self._iterations, self._locate, self._keeps = kernel, iterations, locate, iterations <= most_kept
        self.reader = Reader(kernel, name, formula, run, iterations if self._keeps else 1)

    def preload(self) -> None:
        if self._keeps:
            with self._kernel.each("iteration", self._iterations) as iteration:
                self._locate(iteration)
                self.reader.load(iteration)

    @contextlib.contextmanager
    def each_iteration(self, unroll: int) -> Iterator[Expr | int]:
        """Opens the loop, and gives the reader's slot that holds the iteration's operands."""
        count = self._iterations
        with self._kernel.unrolled("iteration", count, count if self._keeps else unroll) as iteration:
            self._locate(iteration)
            if not self._keeps:
                self.reader.load()
            yield iteration if self._keeps else 0
