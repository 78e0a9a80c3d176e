"""Short combinations of basic operations, for tensors and elements alike. Each passes a NaN on."""

import math
from collections.abc import Sequence

import numpy as np

from . import dtypes, scalars
from .dtypes import BOOL, FLOAT, HALF, INT32, INT64, UINT64, Number
from .scalars import A, apply


def is_nan(x: A) -> A:
    return x.differs(x)


def at_least(x: A, bound: A | Number) -> A:
    return (x < bound).select(bound, x)


def at_most(x: A, bound: A | Number) -> A:
    return (x > bound).select(bound, x)


def clamp(x: A, low: A | Number, high: A | Number) -> A:
    return at_most(at_least(x, low), high)


def maximum(first: A, second: A) -> A:
    larger = at_least(first, second)
    return is_nan(second).select(second, larger) if dtypes.is_float(first.dtype) else larger


def minimum(first: A, second: A) -> A:
    smaller = at_most(first, second)
    return is_nan(second).select(second, smaller) if dtypes.is_float(first.dtype) else smaller


def square_root(x: A) -> A:
    return apply(scalars.SQUARE_ROOT, x)


def multiply_add(first: A | Number, second: A | Number, addend: A | Number) -> A:
    return apply(scalars.MULTIPLY_ADD, first, second, addend)


def polynomial(x: A, coefficients: Sequence[float]) -> A:
    """From the constant term up."""
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


def cast(x: A, dtype: np.dtype) -> A:
    """Defined for every value. A float that is too large saturates at 32 or 64 bits, and a NaN becomes 0."""
    if dtype == BOOL:
        return x if x.dtype == BOOL else x.differs(0)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.convert(dtype)
    x = x.convert(FLOAT) if x.dtype == HALF else x
    wide = dtype if dtype == UINT64 else INT32 if np.can_cast(dtype, INT32) else INT64
    lowest, highest = dtypes.extremes(wide)
    is_too_high = x >= float(highest + 1)
    fitting = (is_too_high | is_nan(x)).select(0, at_least(x, float(lowest)))
    return is_too_high.select(highest, fitting.convert(wide)).convert(dtype)


def _harmless(divisor: A) -> A:
    is_risky = divisor.equals(0) | divisor.equals(-1) if divisor.dtype.kind == "i" else divisor.equals(0)
    return is_risky.select(1, divisor)


def integer_quotient(dividend: A, divisor: A) -> A:
    """Toward zero. Dividing by zero, which ONNX leaves undefined, gives 0."""
    quotient = dividend / _harmless(divisor)
    if divisor.dtype.kind == "i":
        quotient = divisor.equals(-1).select(-dividend, quotient)
    return divisor.equals(0).select(0, quotient)


def integer_remainder(dividend: A, divisor: A) -> A:
    """With the sign of the dividend."""
    return dividend % _harmless(divisor)


def is_infinite(x: A) -> A:
    return x.equals(math.inf) | x.equals(-math.inf)
