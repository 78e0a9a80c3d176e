"""Operations on one element. A back end implements the basic ones here; `formulas` builds the rest from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from . import dtypes
from .dtypes import BOOL, Number


@dataclass(frozen=True, eq=False)
class ScalarOp:
    name: str
    evaluate: Callable[..., Any]  # on numpy arrays
    formula: Callable[..., Any] | None = None  # the same in simpler operations, for float32 and float64
    cost: int = 1  # roughly, in machine instructions
    gives_bool: bool = False

    def __repr__(self) -> str:
        return self.name

    def on_arrays(self, arrays: Sequence[np.ndarray], dtype: np.dtype) -> np.ndarray:
        with np.errstate(all="ignore"):
            result = np.asarray(self.evaluate(*arrays))
            return result.view(dtype) if self is BITCAST else result.astype(dtype, copy=False)


def _divide(dividend: np.ndarray, divisor: np.ndarray) -> np.ndarray:
    if dividend.dtype.kind == "f":
        return dividend / divisor
    return (dividend - np.fmod(dividend, divisor)) // divisor


ADD = ScalarOp("add", np.add)
SUBTRACT = ScalarOp("subtract", np.subtract)
MULTIPLY = ScalarOp("multiply", np.multiply)
MULTIPLY_ADD = ScalarOp("multiply_add", lambda a, b, c: a * b + c)  # rounded once or twice, as suits the machine
# On integers these two round toward zero, and must not be given a divisor of 0 or -1, on which a CPU can trap.
DIVIDE = ScalarOp("divide", _divide, cost=2)
REMAINDER = ScalarOp("remainder", np.fmod, cost=12)
NEGATE = ScalarOp("negate", np.negative)
SQUARE_ROOT = ScalarOp("square_root", np.sqrt, cost=12)
LESS = ScalarOp("less", np.less, gives_bool=True)
LESS_OR_EQUAL = ScalarOp("less_or_equal", np.less_equal, gives_bool=True)
NOT_EQUAL = ScalarOp("not_equal", np.not_equal, gives_bool=True)
AND = ScalarOp("and", np.bitwise_and)
OR = ScalarOp("or", np.bitwise_or)
XOR = ScalarOp("xor", np.bitwise_xor)
NOT = ScalarOp("not", np.invert)
# By less than the type's width.
SHIFT_LEFT = ScalarOp("shift_left", np.left_shift)
SHIFT_RIGHT = ScalarOp("shift_right", np.right_shift)
SELECT = ScalarOp("select", np.where, cost=0)
# Between numbers of two types. A float must fit the integer that it becomes; `functions.cast` sees to that.
CONVERT = ScalarOp("convert", lambda x: x)
BITCAST = ScalarOp("bitcast", lambda x: x, cost=0)


class Arithmetic:
    """Python's operators, for whole tensors and for single elements alike. A number takes its partner's type."""

    dtype: np.dtype
    __array_ufunc__ = None  # so that numpy leaves its scalars' arithmetic with us to us

    @classmethod
    def combine(cls, op: ScalarOp, operands: Sequence[Self], dtype: np.dtype) -> Self:
        raise NotImplementedError

    @classmethod
    def literal(cls, number: Number, dtype: np.dtype) -> Self:
        raise NotImplementedError

    def like(self, number: Number) -> Self:
        return self.literal(number, self.dtype)

    def convert(self, dtype: np.dtype) -> Self:
        return self if dtype == self.dtype else self.combine(CONVERT, [self], dtypes.require(dtype))

    def bitcast(self, dtype: np.dtype) -> Self:
        return self.combine(BITCAST, [self], dtype)

    def select(self, if_true: Self | Number, if_false: Self | Number) -> Self:
        if self.dtype != BOOL:
            raise ValueError(f"its condition is {self.dtype}")
        branches = _alike([if_true, if_false])
        return self.combine(SELECT, [self, *branches], branches[0].dtype)

    def differs(self, other: Self | Number) -> Self:
        return apply(NOT_EQUAL, self, other)

    def equals(self, other: Self | Number) -> Self:
        return ~self.differs(other)

    def __add__(self, other: Self | Number) -> Self:
        return apply(ADD, self, other)

    def __radd__(self, other: Number) -> Self:
        return apply(ADD, other, self)

    def __sub__(self, other: Self | Number) -> Self:
        return apply(SUBTRACT, self, other)

    def __rsub__(self, other: Number) -> Self:
        return apply(SUBTRACT, other, self)

    def __mul__(self, other: Self | Number) -> Self:
        return apply(MULTIPLY, self, other)

    def __rmul__(self, other: Number) -> Self:
        return apply(MULTIPLY, other, self)

    def __truediv__(self, other: Self | Number) -> Self:
        return apply(DIVIDE, self, other)

    def __rtruediv__(self, other: Number) -> Self:
        return apply(DIVIDE, other, self)

    def __mod__(self, other: Self | Number) -> Self:
        return apply(REMAINDER, self, other)

    def __neg__(self) -> Self:
        return apply(NEGATE, self)

    def __lt__(self, other: Self | Number) -> Self:
        return apply(LESS, self, other)

    def __gt__(self, other: Self | Number) -> Self:
        return apply(LESS, other, self)

    def __le__(self, other: Self | Number) -> Self:
        return apply(LESS_OR_EQUAL, self, other)

    def __ge__(self, other: Self | Number) -> Self:
        return apply(LESS_OR_EQUAL, other, self)

    def __and__(self, other: Self | Number) -> Self:
        return apply(AND, self, other)

    def __or__(self, other: Self | Number) -> Self:
        return apply(OR, self, other)

    def __xor__(self, other: Self | Number) -> Self:
        return apply(XOR, self, other)

    def __invert__(self) -> Self:
        return apply(NOT, self)

    def __lshift__(self, other: Self | Number) -> Self:
        return apply(SHIFT_LEFT, self, other)

    def __rshift__(self, other: Self | Number) -> Self:
        return apply(SHIFT_RIGHT, self, other)


A = TypeVar("A", bound=Arithmetic)


def _alike(operands: Sequence[A | Number]) -> list[A]:
    model = next(operand for operand in operands if isinstance(operand, Arithmetic))
    alike = [operand if isinstance(operand, Arithmetic) else model.like(operand) for operand in operands]
    if any(operand.dtype != model.dtype for operand in alike):
        raise ValueError(f"its operands have the types {', '.join(str(operand.dtype) for operand in alike)}")
    return alike


def apply(op: ScalarOp, *operands: A | Number) -> A:
    alike = _alike(operands)
    return alike[0].combine(op, alike, BOOL if op.gives_bool else alike[0].dtype)
