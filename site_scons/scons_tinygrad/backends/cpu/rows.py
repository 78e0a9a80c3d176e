"""The kernel for a formula with totals, such as a softmax or a norm. A row stays in the cache for all its passes."""

from collections.abc import Callable, Sequence

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Expr,
    sum_of,
)
from ...compiler.ir.expression import Expression, Operand, Total
from ...compiler.ir.extents import Extent, Need
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Reader
from .maps import WORK_PER_ELEMENT
from .reduce import LINE, OfVector, Sweep

LONGEST_FUSED_ROW = 2048
_WORTH_KEEPING = 8  # instructions
_MOST_KEPT_BYTES = 64 << 10  # on the stack


def rows(
    output: View, formula: Formula, order: Sequence[int], machine: Machine, depth: Extent | None = None
) -> KernelCall:
    """Makes a pass over each row for each total, and one for the result. All the views have the same shape."""
    whole, totals = formula.expression, formula.expression.totals
    sweep = Sweep([output, *formula.operands], totals[0].axes, order, machine, Need(output.extents, depth))
    stored = output.extents.get(totals[0].axes[0]) if depth else None
    either = depth.joined(stored) if depth and stored else None
    target, kernel = sweep.arranged(output), sweep.kernel
    pointer, passes = kernel.pointer(target, written=True), _Passes(sweep, formula.arranged(sweep.arranged))
    with sweep.each_row(WORK_PER_ELEMENT + 2 * len(totals) + formula.work):
        for total in totals:
            for step in passes.worth_keeping(total):
                passes.keep(step, either)
            passes.add_up(total)
        result = passes.reader_of(whole)

        def store(vector: Expr | int) -> None:
            address = sum_of(pointer, *sweep.position(vector)(target))
            kernel.store(target, address, target.strides[-1], c_text.to_memory(result(vector), target.dtype))

        passes.for_each_vector(store, stored)
    length = sweep.lines * (1 if sweep.across else sweep.columns)
    return kernel.finish(label("rows", output.size // length, length), output.size * (formula.work + len(totals)))


class _Passes:
    def __init__(self, sweep: Sweep, formula: Formula) -> None:
        self._sweep, self._formula, self._room = sweep, formula, _MOST_KEPT_BYTES
        self._vectors = sweep.whole + bool(sweep.rest)  # of a line
        self._known: dict[Expression, OfVector] = {}  # what earlier passes have computed

    def _with_what_is_known(self, expression: Expression) -> Expression:
        places = enumerate(self._known, start=len(self._formula.views))
        return expression.replaced({step: Operand(step.dtype, place) for place, step in places})

    def reader_of(self, expression: Expression) -> OfVector:
        known = list(self._known.values())
        formula = Formula(self._with_what_is_known(expression), (*self._formula.views, *[None] * len(known)))
        reader = Reader(self._sweep.kernel, f"pass{len(known)}", formula)
        return lambda vector: reader.call(self._sweep.position(vector), *(value(vector) for value in known))

    def add_up(self, total: Total) -> None:
        name = f"total{len(self._known)}"
        variable = self._sweep.combine(name, total.combiner, total.dtype, self.reader_of(total.term))
        self._known[total] = lambda _: variable

    def worth_keeping(self, total: Total) -> list[Expression]:
        """Returns the costly parts of a total's terms that a later pass reads too, such as a softmax's exponentials."""
        own, needed = set(total.term.steps()), {self._formula.expression}
        for step in reversed(self._formula.expression.steps()):
            if step in needed and step not in own and step is not total:
                needed.update(step.parts)
        shared = (step for step in total.term.steps() if step in needed and step not in self._known)
        return [step for step in shared if self._with_what_is_known(step).cost >= _WORTH_KEEPING]

    def keep(self, step: Expression, extent: Extent | None) -> None:
        """Computes a part of the formula for the whole row into an array, if the stack has room for it."""
        kernel, count = self._sweep.kernel, self._sweep.lines * self._vectors
        self._room -= count * kernel.lanes * max(step.dtype.itemsize, 4)
        if self._room < 0:
            return
        value = self.reader_of(step)
        kept = kernel.array(c_text.vector_type(step.dtype), f"kept{len(self._known)}", count)
        self._known[step] = slot = lambda vector: kept[LINE * self._vectors + vector]
        self.for_each_vector(lambda vector: kernel.assign(slot(vector), value(vector)), extent)

    def for_each_vector(self, write: Callable[[Expr | int], None], extent: Extent | None) -> None:
        sweep, (lines, vectors, rest) = self._sweep, self._sweep.reach(extent)
        with sweep.kernel.loop(LINE, lines, unroll=1):
            with sweep.kernel.loop("i", vectors, unroll=1) as i:
                write(i)
            if sweep.rest:
                with sweep.if_any(rest):
                    write(sweep.whole)
