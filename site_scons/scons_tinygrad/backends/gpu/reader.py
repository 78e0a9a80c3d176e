"""Loads a formula's operands into a thread's registers, and applies it to them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

from ...compiler.codegen.c_text import element_type
from ...compiler.ir.expression import Entry, Expression, Operand
from ...compiler.plan.formula import Formula
from .addresses import Run
from .kernel import Kernel
from .scalar_text import computed_type


class Reader:
    """Declares registers for `slots` runs, so that many loads can be under way before the first is needed."""

    def __init__(self, kernel: Kernel, name: str, formula: Formula, run: Run, slots: int = 1) -> None:
        self._kernel, self._name, self._formula, self._run = kernel, name, formula, run
        tables = formula.tables
        self._views = {place: view for place, view in enumerate(formula.views) if view and place not in tables}
        for place, view in self._views.items():
            kernel.add(f"{element_type(view.dtype)} {name}{place}[{slots}][{run.lanes}];")

    def load(self, slot: str = "0", inside: str = "") -> None:
        for place, view in self._views.items():
            self._kernel.load(f"{self._name}{place}[{slot}]", view, self._run, inside)

    def value(self, slot: str = "0", produced: str = "") -> str:
        """An expression in `lane`."""
        return self.part(self._name, self._formula.expression, slot, produced, {})

    def part(self, name: str, expression: Expression, slot: str, produced: str, known: Mapping[Expression, str]) -> str:
        """The same for a part of the formula, some of whose steps are in variables already."""
        views = self._formula.views
        stand_ins = {step: Operand(step.dtype, place) for place, step in enumerate(known, start=len(views))}
        expression = expression.replaced(stand_ins)
        texts = [f"{self._name}{place}[{slot}][lane]" if view else produced for place, view in enumerate(views)]
        texts += known.values()
        arguments = {}
        for step in expression.steps():
            if isinstance(step, Operand):
                arguments[f"{computed_type(step.dtype)} x{step.place}"] = texts[step.place]
            elif isinstance(step, Entry) and (table := views[step.table]):
                arguments[f"const {element_type(table.dtype)} *x{step.table}"] = self._kernel.pointer(table)
        function = self._kernel.functions.define(f"{name}_of", list(arguments), expression, self._entry)
        return f"{function}({', '.join(arguments.values())})"

    def _entry(self, entry: Entry, index: str) -> str:
        table = self._formula.views[entry.table]
        assert table is not None
        return f"x{entry.table}[clamped({index}, {table.size}) * {table.strides[0]}]"


class Sweep:
    """A thread's turns at a formula. If they are few, their operands are all loaded at once, and kept."""

    def __init__(
        self,
        kernel: Kernel,
        name: str,
        formula: Formula,
        run: Run,
        turns: int,
        most_kept: int,
        locate: Callable[[], None],
    ) -> None:
        """`locate` declares the run's indices for the variable `turn`."""
        self._kernel, self._turns, self._locate, self._keeps = kernel, turns, locate, turns <= most_kept
        self.reader = Reader(kernel, name, formula, run, turns if self._keeps else 1)
        self.slot = "turn" if self._keeps else "0"

    def preload(self) -> None:
        if self._keeps:
            with self._kernel.loop("turn", self._turns, self._turns):
                self._locate()
                self.reader.load("turn")

    @contextlib.contextmanager
    def each_turn(self, unrolled: int) -> Iterator[None]:
        with self._kernel.loop("turn", self._turns, self._turns if self._keeps else unrolled):
            self._locate()
            if not self._keeps:
                self.reader.load()
            yield
