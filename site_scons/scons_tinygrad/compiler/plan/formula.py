"""A formula is an elementwise expression together with the views that it reads."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..ir.expression import Entry, Expression, Operand
from .views import View


@dataclass(frozen=True)
class Formula:
    expression: Expression
    views: tuple[View | None, ...]  # by place. None is what the kernel itself has produced

    @staticmethod
    def reading(view: View | None, dtype: np.dtype) -> "Formula":
        return Formula(Operand(dtype, 0), (view,))

    @staticmethod
    def of(expression: Expression, operands: Sequence["Formula"]) -> "Formula":
        """Inlines each operand's formula into an expression. The formula of a table must only read a view."""
        places: dict[tuple[View | None, bool], int] = {}

        def place_of(view: View | None, *, is_table: bool) -> int:
            return places.setdefault((view, is_table), len(places))

        def renumbered(formula: Formula) -> Expression:
            def visit(step: Expression, parts: list[Expression]) -> Expression:
                if isinstance(step, Operand):
                    return Operand(step.dtype, place_of(formula.views[step.place], is_table=False))
                if isinstance(step, Entry):
                    return Entry(step.dtype, place_of(formula.views[step.table], is_table=True), *parts)
                return step.with_parts(parts)

            return formula.expression.fold(visit)

        def inlined(step: Expression, parts: list[Expression]) -> Expression:
            if isinstance(step, Entry):
                return Entry(step.dtype, place_of(operands[step.table].views[0], is_table=True), *parts)
            return renumbered(operands[step.place]) if isinstance(step, Operand) else step.with_parts(parts)

        return Formula(expression.fold(inlined), tuple(view for view, _ in places))

    def after(self, produced: "Formula") -> "Formula":
        """Returns this formula with another inlined in place of what the kernel produces."""
        return self.replacing({None: produced})

    def replacing(self, others: Mapping[View | None, "Formula"]) -> "Formula":
        """Returns this formula with others inlined in place of some of its views."""
        types = {step.place: step.dtype for step in self.expression.steps() if isinstance(step, Operand)}
        own = (
            others.get(view) or Formula.reading(view, types.get(place, self.expression.dtype))
            for place, view in enumerate(self.views)
        )
        return Formula.of(self.expression, list(own))

    def pruned(self) -> "Formula":
        """Returns this formula without the views that it does not read."""
        return Formula.of(Operand(self.expression.dtype, 0), [self])

    @property
    def tables(self) -> set[int]:
        return {step.table for step in self.expression.steps() if isinstance(step, Entry)}

    @property
    def operands(self) -> list[View]:
        """Returns the views that are read element by element, which leaves out tables."""
        tables = self.tables
        return [view for place, view in enumerate(self.views) if view and place not in tables]

    @property
    def only_reads(self) -> bool:
        return isinstance(self.expression, Operand)

    @property
    def work(self) -> int:
        """Estimates the instructions for each element or vector."""
        return self.expression.cost

    def order_for(self, shape: Sequence[int]) -> Sequence[int]:
        """Returns the best order of axes for the result, which is that of an operand that is not broadcast."""
        full = [view for view in self.operands if all(step or size == 1 for size, step in zip(shape, view.steps))]
        return max(full, key=lambda view: view.storage.data is None).order if full else range(len(shape))

    def arranged(self, arrange: Callable[[View], View]) -> "Formula":
        tables = self.tables
        views = (arrange(view) if view and place not in tables else view for place, view in enumerate(self.views))
        return replace(self, views=tuple(views))
