"""What a kernel computes for one element, as a tree whose branches may be shared."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from .combiner import Combiner
from .dtypes import Number
from .scalars import Arithmetic, ScalarOp

T = TypeVar("T")


class Expression(Arithmetic):
    @property
    def parts(self) -> tuple[Expression, ...]:
        return ()

    def with_parts(self, parts: Sequence[Expression]) -> Expression:
        return self

    @classmethod
    def combine(cls, op: ScalarOp, operands: Sequence[Expression], dtype: np.dtype) -> Expression:
        return Call(dtype, op, tuple(operands))

    @classmethod
    def literal(cls, number: Number, dtype: np.dtype) -> Expression:
        return Literal(dtype, number)

    def steps(self) -> tuple[Expression, ...]:
        """Returns each part once, after its own parts."""
        return self._steps

    @functools.cached_property
    def _steps(self) -> tuple[Expression, ...]:
        done: dict[Expression, None] = {}
        waiting: list[Expression] = [self]
        while waiting:
            missing = [part for part in waiting[-1].parts if part not in done]
            if missing:
                waiting += reversed(missing)
            else:
                done[waiting.pop()] = None
        return tuple(done)

    def fold(self, visit: Callable[[Expression, list[T]], T]) -> T:
        """Visits each step with the results for its parts."""
        results: dict[Expression, T] = {}
        for step in self.steps():
            results[step] = visit(step, [results[part] for part in step.parts])
        return results[self]

    def replaced(self, new: Mapping[Expression, Expression]) -> Expression:
        return self.fold(lambda step, parts: new[step] if step in new else step.with_parts(parts))

    @property
    def totals(self) -> list[Total]:
        """Each after those that it needs."""
        return [step for step in self.steps() if isinstance(step, Total)]

    @functools.cached_property
    def cost(self) -> int:
        return sum(step.op.cost if isinstance(step, Call) else isinstance(step, Entry) for step in self.steps())

    def on_arrays(self, operands: Sequence[np.ndarray]) -> np.ndarray:
        def visit(step: Expression, parts: list[np.ndarray]) -> np.ndarray:
            if isinstance(step, Call):
                return step.op.on_arrays(parts, step.dtype)
            if isinstance(step, Total):
                return step.combiner.of_array(parts[0], step.axes)
            if isinstance(step, Entry):
                return operands[step.table].take(parts[0], mode="clip")
            return np.asarray(step.number, step.dtype) if isinstance(step, Literal) else operands[step.place]  # type: ignore[attr-defined]

        return self.fold(visit)


@dataclass(eq=False)
class Operand(Expression):
    """This element of one of the kernel's operands."""

    dtype: np.dtype
    place: int


@dataclass(eq=False)
class Literal(Expression):
    dtype: np.dtype
    number: Number


@dataclass(eq=False)
class Call(Expression):
    dtype: np.dtype
    op: ScalarOp
    arguments: tuple[Expression, ...]

    @property
    def parts(self) -> tuple[Expression, ...]:
        return self.arguments

    def with_parts(self, parts: Sequence[Expression]) -> Expression:
        return Call(self.dtype, self.op, tuple(parts))


@dataclass(eq=False)
class Entry(Expression):
    """Any element of an operand with one axis. An index outside it is taken for the nearer end."""

    dtype: np.dtype
    table: int
    index: Expression

    @property
    def parts(self) -> tuple[Expression, ...]:
        return (self.index,)

    def with_parts(self, parts: Sequence[Expression]) -> Expression:
        return Entry(self.dtype, self.table, *parts)


@dataclass(eq=False)
class Total(Expression):
    """The terms of this element's whole row, combined. All the totals of an expression have the same axes."""

    dtype: np.dtype
    combiner: Combiner
    axes: tuple[int, ...]
    term: Expression

    @property
    def parts(self) -> tuple[Expression, ...]:
        return (self.term,)

    def with_parts(self, parts: Sequence[Expression]) -> Expression:
        return Total(self.dtype, self.combiner, self.axes, *parts)


@functools.cache
def formula_of(op: ScalarOp, operand_types: tuple[np.dtype, ...]) -> Expression:
    assert op.formula is not None
    return op.formula(*(Operand(dtype, place) for place, dtype in enumerate(operand_types)))
