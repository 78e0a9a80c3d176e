"""Rounds to bytes by an addition, since a GPU converts between floats and integers at an eighth of its usual rate."""

import numpy as np

from ..ir import dtypes, formulas, scalars
from ..ir.dtypes import FLOAT, INT32
from ..ir.graph import Graph, Value
from ..ir.levels import is_byte
from ..ir.scalars import A
from .matching import number_in

# Added to a small float32, this rounds it to a whole number, with ties to even, and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2**23
_ORDINARY_SCALES = 2.0**-60, 2.0**60  # between which a division's steps can neither overflow nor lose digits


@formulas.function(lambda x, low, high: np.fmin(np.fmax(x, low), high), cost=2)
def bounded(x: A, low: A, high: A) -> A:
    """A NaN becomes the lower limit, as in a GPU's own minimum and maximum."""
    above = (x > low).select(x, low)
    return (above < high).select(above, high)


@formulas.function(lambda dividend, divisor, _: dividend / divisor, cost=3)
def quotient_by_reciprocal(dividend: A, divisor: A, _reciprocal: A) -> A:
    """The operands are finite, and the reciprocal is known, so a GPU needs only one multiplication and a correction."""
    return dividend / divisor


def shorten_quantisers(graph: Graph) -> Graph:
    """The bytes are the same, and a NaN still becomes the lowest level."""

    def shortened(value: Value, operands: list[Value]) -> Value | None:
        if not (is_byte(value.dtype) and value.made_by(scalars.CONVERT)):
            return None
        lowest, highest = dtypes.extremes(value.dtype)
        shifted = _saturated(operands[0], lowest, highest)
        if not (shifted and shifted.made_by(scalars.ADD) and shifted.dtype == FLOAT):
            return None
        levels, zero = shifted.operands
        if zero.data is None or not np.array_equal(zero.array(), np.rint(zero.array().clip(lowest, highest))):
            return None
        low, high = lowest - zero, highest - zero
        if levels.made_by(formulas.nearest_quotient):
            exact = _bounded_quotient(levels.operands[0], levels.operands[1], low, high)
        elif levels.made_by(formulas.nearest):
            exact = bounded(levels.operands[0], low, high)
        else:
            return None
        return ((exact + _ROUNDER).bitcast(INT32) + zero.convert(INT32)).convert(value.dtype)

    return graph.rewritten(shortened)


def _bounded_quotient(x: Value, scale: Value, low: Value, high: Value) -> Value:
    """At a limit the result may be a last place off, which the rounding to a whole number then removes."""
    if scale.data is None or not np.array_equal(scale.array(), scale.array().clip(*_ORDINARY_SCALES)):
        return bounded(x / scale, low, high)
    return quotient_by_reciprocal(bounded(x, low * scale, high * scale), scale, 1 / scale)


def _saturated(integers: Value, lowest: float, highest: float) -> Value | None:
    """Returns the floats that were clamped to these limits and converted, in the way of QuantizeLinear."""
    if not (integers.dtype == INT32 and integers.made_by(scalars.CONVERT)):
        return None
    if not (clamped := integers.operands[0]).made_by(scalars.SELECT):
        return None
    is_over, ceiling, above = clamped.operands
    if number_in(ceiling) != highest or not _says_greater(is_over, above, highest) or not above.made_by(scalars.SELECT):
        return None
    is_above, shifted, floor = above.operands
    return shifted if number_in(floor) == lowest and _says_greater(is_above, shifted, lowest) else None


def _says_greater(test: Value, x: Value, number: float) -> bool:
    return test.made_by(scalars.LESS) and number_in(test.operands[0]) == number and test.operands[1] is x
