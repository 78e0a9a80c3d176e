"""Functions of floats, each as a formula that holds over the whole of float32 and of float64.

A back end may use an instruction of its own in place of one. Those marked as needing their order kept add and subtract
a constant in order to round, and must be replaced where a compiler would cancel the two.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import dtypes
from .dtypes import DOUBLE, HALF, UINT64
from .functions import at_least, at_most, clamp, is_nan, multiply_add, polynomial
from .scalars import A, ScalarOp, apply

LN_2 = math.log(2)
_LN_2_HIGH, _LN_2_LOW = 0.693359375, -2.1219444005469058277e-4  # the first has so few bits that its multiples are exact


class Function(ScalarOp):
    def __call__(self, *operands: A) -> A:
        if operands[0].dtype.kind != "f":
            raise ValueError(f"{self.name} takes floats, not {operands[0].dtype}")
        return apply(self, *operands)


def function(evaluate: Callable[..., Any], cost: int) -> Callable[[Callable[..., Any]], Function]:
    """`evaluate` is the same on numpy arrays, for constants."""
    return lambda formula: Function(formula.__name__, evaluate, formula, cost)


def by_width(x: A, for_float: Any, for_double: Any) -> Any:
    return for_double if x.dtype == DOUBLE else for_float


def as_bits(x: A) -> A:
    return x.bitcast(dtypes.signed_like(x.dtype))


def power_of_two(exponent: A, dtype: np.dtype) -> A:
    """For an integer of the float's width, within the exponents of its normal numbers."""
    return (exponent + (np.finfo(dtype).maxexp - 1) << np.finfo(dtype).nmant).bitcast(dtype)


def mantissa_and_exponent(size: A) -> tuple[A, A]:
    """Integers m and e such that a size, which is not negative, is m * 2**e."""
    places, bits = np.finfo(size.dtype).nmant, as_bits(size)
    field, fraction = bits >> places, bits & (1 << places) - 1
    lowest = np.finfo(size.dtype).minexp - places
    return (field > 0).select(fraction | 1 << places, fraction), at_least(field, 1) + (lowest - 1)


@function(np.abs, cost=1)
def absolute(x: A) -> A:
    return (as_bits(x) & dtypes.extremes(dtypes.signed_like(x.dtype))[1]).bitcast(x.dtype)


@function(np.copysign, cost=2)
def with_sign(size: A, sign: A) -> A:
    """`size` is not negative."""
    sign_bit = dtypes.extremes(dtypes.signed_like(size.dtype))[0]
    return (as_bits(size) | as_bits(sign) & sign_bit).bitcast(size.dtype)


@function(np.rint, cost=4)
def nearest(x: A) -> A:
    """A tie goes to the even integer. Needs its order kept."""
    size, all_whole = absolute(x), 2.0 ** np.finfo(x.dtype).nmant
    return with_sign((size < all_whole).select(size + all_whole - all_whole, size), x)


@function(np.floor, cost=6)
def floor(x: A) -> A:
    whole = nearest(x)
    return (whole > x).select(whole - 1, whole)


@function(lambda dividend, divisor: np.rint(dividend / divisor), cost=6)
def nearest_quotient(dividend: A, divisor: A) -> A:
    """Apart from `nearest`, because multiplying by a reciprocal would move the exact ties."""
    return nearest(dividend / divisor)


@function(lambda x: x.astype(HALF), cost=8)
def rounded_to_half(x: A) -> A:
    """Keeps its type."""
    size, spare = absolute(x), np.finfo(x.dtype).nmant - np.finfo(HALF).nmant
    bits = as_bits(size)
    normal = (bits + (bits >> spare & 1) + ((1 << spare - 1) - 1) & -(1 << spare)).bitcast(x.dtype)
    tiniest = float(np.finfo(HALF).smallest_subnormal)
    rounded = (size < float(np.finfo(HALF).tiny)).select(nearest(size * (1 / tiniest)) * tiniest, normal)
    rounded = (rounded > float(np.finfo(HALF).max)).select(math.inf, rounded)
    return is_nan(x).select(x, with_sign(rounded, x))


@function(np.exp, cost=12)
def exponential(x: A) -> A:
    """2**n * e**r, where r is at most ln(2) / 2. A result that is nearly subnormal is 0. Needs its order kept."""
    limits = np.finfo(x.dtype)
    lowest, highest = (limits.minexp + 1.2) * LN_2, (limits.maxexp + 0.1) * LN_2
    bounded, rounder = clamp(x, lowest, highest), 1.5 * 2.0**limits.nmant
    shifted = multiply_add(bounded, 1 / LN_2, rounder)  # its low bits are n
    n = shifted - rounder
    r = multiply_add(n, -_LN_2_LOW, multiply_add(n, -_LN_2_HIGH, bounded))
    # Twice the series times half the power, since 2**n itself can overflow where the result does not.
    twice = polynomial(r, [2 / math.factorial(order) for order in range(by_width(x, 7, 14))])
    half_the_power = (as_bits(shifted) + (limits.maxexp - 2) << limits.nmant).bitcast(x.dtype)
    return (x < lowest).select(0, twice * half_the_power)


@function(np.expm1, cost=20)
def exponential_minus_one(x: A) -> A:
    series = x * polynomial(x, [1 / math.factorial(order + 1) for order in range(by_width(x, 7, 14))])
    return (absolute(x) < 0.35).select(series, exponential(x) - 1)


def _log_of_ratio(s: A) -> A:
    """ln((1 + s) / (1 - s)), where s is at most 0.18."""
    return s * polynomial(s * s, [2 / (2 * order + 1) for order in range(by_width(s, 5, 11))])


@function(np.log, cost=20)
def logarithm(x: A) -> A:
    """Of 2**n * m, where m is within a factor of the root of 2 from 1."""
    limits = np.finfo(x.dtype)
    is_subnormal = x < float(limits.tiny)
    normal = is_subnormal.select(x * 2.0**limits.nmant, x)
    root_of_half = int(np.array(math.sqrt(0.5), x.dtype).view(dtypes.signed_like(x.dtype)))
    n = as_bits(normal) - root_of_half >> limits.nmant
    m = (as_bits(normal) - (n << limits.nmant)).bitcast(x.dtype)
    doublings = is_subnormal.select(n - limits.nmant, n).convert(x.dtype)
    result = multiply_add(doublings, LN_2, _log_of_ratio((m - 1) / (m + 1)))
    is_ordinary = (x > 0) & (x < math.inf)
    return is_ordinary.select(result, x.equals(0).select(-math.inf, (x < 0).select(math.nan, x)))


@function(np.log1p, cost=28)
def logarithm_of_one_plus(x: A) -> A:
    return (absolute(x) < 0.3).select(_log_of_ratio(x / (x + 2)), logarithm(x + 1))


@function(lambda x: 1 / (1 + np.exp(-x.astype(DOUBLE))), cost=14)
def sigmoid(x: A) -> A:
    return 1 / (exponential(-x) + 1)


@function(np.tanh, cost=24)
def hyperbolic_tangent(x: A) -> A:
    below_one = exponential_minus_one(absolute(x) * -2)
    return with_sign(absolute(below_one / (below_one + 2)), x)


@function(lambda x: np.vectorize(math.erf, otypes=[DOUBLE])(x), cost=14)
def error_function(x: A) -> A:
    size = at_most(absolute(x), 6)
    if x.dtype == DOUBLE:
        # e**(-x*x) times a series whose terms are all positive, so that none cancels another.
        doubled_square, series = size * size * 2, size.like(1)
        for odd in range(221, 1, -2):
            series = multiply_add(series * (1 / odd), doubled_square, 1)
        return with_sign(at_most(size * series * exponential(-(size * size)) * (2 / math.sqrt(math.pi)), 1), x)
    # Abramowitz and Stegun's formula 7.1.28, within 3e-7 before rounding: 1 - (1 + p)**-16.
    p = size * polynomial(size, [0.0705230784, 0.0422820123, 0.0092705272, 0.0001520143, 0.0002765672, 0.0000430638])
    for _ in range(3):
        p = p * (p + 2)  # squares 1 + p without adding the 1, which would lose the low bits
    half = p * multiply_add(p, 0.5, 1)  # since tinygrad would turn p / (p + 1) into 1 - 1 / (p + 1)
    return with_sign(half / (half + 0.5), x)


def _repeated_product(x: A, count: A) -> A:
    """For a count under 64. Unlike an exponential, it is exact wherever the result can be."""
    product, square = x.like(1), x
    for bit in range(6):
        product, square = (count & (1 << bit)).differs(0).select(product * square, product), square * square
    return product


@function(np.power, cost=48)
def power(base: A, exponent: A) -> A:
    size = absolute(base)
    result = (size.equals(1) | exponent.equals(0)).select(1, exponential(exponent * logarithm(size)))
    is_whole = floor(exponent).equals(exponent)
    is_small = is_whole & (absolute(exponent) < 64)
    product = _repeated_product(size, is_small.select(absolute(exponent), 0).convert(dtypes.INT32))
    result = is_small.select((exponent < 0).select(1 / product, product), result)
    is_odd = is_whole & floor(exponent * 0.5).differs(exponent * 0.5)
    has_no_root = (base < 0) & (base > -math.inf) & ~is_whole
    return has_no_root.select(math.nan, is_odd.select(with_sign(absolute(result), base), result))


@function(np.fmod, cost=100)
def float_remainder(dividend: A, divisor: A) -> A:
    """Exact, by long division of the mantissas. It has the sign of the dividend."""
    limits, size, modulus = np.finfo(dividend.dtype), absolute(dividend), absolute(divisor)
    (rest, exponent), (mantissa, unit) = mantissa_and_exponent(size), mantissa_and_exponent(modulus)
    rest, mantissa = rest.convert(UINT64), at_least(mantissa, 1).convert(UINT64)
    gap, at_once = exponent - unit, 63 - limits.nmant
    for done in range(0, limits.maxexp - limits.minexp, at_once):
        rest = (rest << clamp(gap - done, 0, at_once).convert(UINT64)) % mantissa
    # In two steps, since the unit of a subnormal number is no normal one.
    first_step = unit >> 1
    scaled = rest.convert(unit.dtype).convert(size.dtype) * power_of_two(first_step, size.dtype)
    result = (size < modulus).select(size, scaled * power_of_two(unit - first_step, size.dtype))
    return ((size < math.inf) & (modulus > 0)).select(with_sign(result, dividend), math.nan)
