"""Rounds to bytes by an addition, since a GPU converts between floats and integers at an eighth of its usual rate."""

import numpy as np

from ..ir import dtypes, formulas, scalars
from ..ir.dtypes import FLOAT, INT32
from ..ir.graph import Graph, Value
from ..ir.levels import is_byte
from .matching import number_in

# Added to a small float32, this rounds it to a whole number, with ties to even, and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2**23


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
        if levels.made_by(formulas.nearest_quotient):
            exact = levels.operands[0] / levels.operands[1]
        elif levels.made_by(formulas.nearest):
            (exact,) = levels.operands
        else:
            return None
        low, high = lowest - zero, highest - zero
        above = (exact > low).select(exact, low)
        rounded = ((above < high).select(above, high) + _ROUNDER).bitcast(INT32)
        return (rounded + zero.convert(INT32)).convert(value.dtype)

    return graph.rewritten(shortened)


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
