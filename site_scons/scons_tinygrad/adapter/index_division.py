"""Divides an Adreno kernel's indices by multiplying and shifting.

An Adreno has no divider and no wide product, so Mesa takes some 60 cycles to divide by a constant. An index has a
known, small range, with which it takes about 4.
"""

from typing import Any

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat


def reciprocal_for(divisor: int, largest: int) -> tuple[int, int] | None:
    """Returns a factor and a shift that divide each number from 0 to `largest` exactly, within 32 signed bits."""
    for shift in range(31):
        factor = -(-(1 << shift) // divisor)
        if (factor * divisor - (1 << shift)) * largest < 1 << shift:
            return (factor, shift) if factor * largest < 1 << 31 else None
    return None


def _without_division(division: UOp) -> UOp | None:
    index, divisor = division.src
    # The range of a number that was loaded is not trusted: tinygrad's ranges ignore that narrow integers wrap around.
    if index.vmin < 0 or not 1 < divisor.vmin == divisor.vmax or index.op_in_backward_slice_with_self(Ops.LOAD):
        return None
    if (found := reciprocal_for(int(divisor.vmin), int(index.vmax))) is None:
        return None
    quotient = (index * found[0]) >> found[1]
    return quotient if division.op is Ops.CDIV else index + quotient * -int(divisor.vmin)


def multiply_to_divide_in(renderer: Any) -> None:
    """`renderer` is Mesa's."""
    if not hasattr(renderer, "multiplies_to_divide"):
        renderer.multiplies_to_divide = True
        divisions = UPat((Ops.CDIV, Ops.CMOD), dtypes.int, name="division")
        renderer.extra_matcher += PatternMatcher([(divisions, _without_division)])
