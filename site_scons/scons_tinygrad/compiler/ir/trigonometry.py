"""Formulas for angles."""

import functools
import itertools
import math

import numpy as np

from . import dtypes
from .formulas import absolute, as_bits, by_width, function, mantissa_and_exponent, with_sign
from .functions import at_least, polynomial
from .scalars import A

_PLACES = 1280  # binary digits of 1 / (2 pi): enough for the largest float64
_TAN_OF_PI_8 = math.sqrt(2) - 1


@functools.cache
def _turns_in_a_radian() -> int:
    """Times 2**_PLACES, by Machin's formula for pi."""
    one = 1 << _PLACES + 64

    def arctangent_of_inverse(n: int) -> int:
        return sum((-1) ** (odd // 2) * (one // n**odd // odd) for odd in range(1, _PLACES, 2))

    pi = 16 * arctangent_of_inverse(5) - 4 * arctangent_of_inverse(239)
    return (one << _PLACES) // (2 * pi)


def _high_product(first: A, second: A) -> A:
    """The upper word of two unsigned words' product, with no wider type."""
    half = dtypes.bits(first.dtype) // 2
    mask = (1 << half) - 1
    first_high, first_low, second_high, second_low = first >> half, first & mask, second >> half, second & mask
    middle = first_high * second_low + (first_low * second_low >> half)
    carried = first_low * second_high + (middle & mask)
    return first_high * second_high + (middle >> half) + (carried >> half)


def _quarter_turns(size: A) -> tuple[A, A]:
    """An angle as a count of quarter turns, and the radians that are left: at most an eighth of a turn either way.

    The angle is m * 2**e. The digits of 1 / (2 pi) down to place e add whole turns, so m is multiplied by just the
    two words after those. Being integer arithmetic, this is as right for 1e30 as for 1.
    """
    word, width = dtypes.unsigned_like(size.dtype), dtypes.bits(size.dtype)
    mantissa, exponent = mantissa_and_exponent(size)
    first_place = at_least(exponent + width, 0).convert(word)  # the table starts with a word of zeros
    first_word, skipped = first_place >> width.bit_length() - 1, first_place & width - 1
    count = np.finfo(size.dtype).maxexp // width + 1
    table = [_turns_in_a_radian() >> _PLACES - width * index & (1 << width) - 1 for index in range(count + 2)]
    words = [first_word.like(table[ahead]) for ahead in range(3)]
    for index in range(1, count):
        is_here = first_word.equals(index)
        words = [is_here.select(table[index + ahead], found) for ahead, found in enumerate(words)]
    upper, lower = (left << skipped | right >> 1 >> (width - 1) - skipped for left, right in itertools.pairwise(words))
    mantissa = mantissa.convert(word)
    turn, finer = mantissa * upper + _high_product(mantissa, lower), mantissa * lower
    quarters = turn + (1 << width - 3) >> width - 2
    left = (turn - (quarters << width - 2)).bitcast(exponent.dtype).convert(size.dtype)
    left = left + (finer >> 1).bitcast(exponent.dtype).convert(size.dtype) * 2.0 ** (1 - width)
    is_small = size < math.pi / 4
    return is_small.select(0, quarters), is_small.select(size, left * (2 * math.pi / 2.0**width))


def _sine_of(x: A, extra_quarters: int) -> A:
    """Of the size of x."""
    quarters, angle = _quarter_turns(absolute(x))
    quarters, square, orders = quarters + extra_quarters, angle * angle, range(by_width(x, 5, 9))
    odd = angle * polynomial(square, [(-1) ** order / math.factorial(2 * order + 1) for order in orders])
    even = polynomial(square, [(-1) ** order / math.factorial(2 * order) for order in orders])
    result = (quarters & 1).differs(0).select(even, odd)
    return (absolute(x) < math.inf).select((quarters & 2).differs(0).select(-result, result), math.nan)


@function(lambda x: np.sin(x.astype(np.float64)), cost=64)
def sine(x: A) -> A:
    result = _sine_of(x, 0)
    return (as_bits(x) < 0).select(-result, result)


@function(lambda x: np.cos(x.astype(np.float64)), cost=64)
def cosine(x: A) -> A:
    return _sine_of(x, 1)


@function(np.arctan, cost=24)
def arctangent(x: A) -> A:
    """Measured from the nearest of 0, 45 and 90 degrees, which leaves a short series."""
    size = absolute(x)
    is_flat, is_steep = size < _TAN_OF_PI_8, size > 1 / _TAN_OF_PI_8
    slope = is_flat.select(size, is_steep.select(-1, size - 1)) / is_flat.select(1, is_steep.select(size, size + 1))
    series = slope * polynomial(slope * slope, [(-1) ** order / (2 * order + 1) for order in range(by_width(x, 9, 21))])
    start = is_flat.select(0, is_steep.select(math.pi / 2, size.like(math.pi / 4)))
    return with_sign(absolute(start + series), x)
