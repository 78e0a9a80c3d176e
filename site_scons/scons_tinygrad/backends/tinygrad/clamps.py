"""Recognises a Relu and a Clip among the selections."""

from ...compiler.ir import scalars
from ...compiler.ir.graph import Value


def selects_an_extreme(value: Value, *, larger: bool) -> bool:
    """Whether it is `functions.at_least`, or else `at_most`, of a float and one known number."""
    if value.dtype.kind != "f" or not (value.made_by(scalars.SELECT) and value.operands[0].made_by(scalars.LESS)):
        return False
    condition, bound, x = value.operands
    compared, limit = condition.operands if larger else condition.operands[::-1]
    if compared is not x or any(number.data is None or number.size > 1 for number in (bound, limit)):
        return False
    return bool(bound.array().item() == limit.array().item())


def ends_a_clamp(value: Value) -> bool:
    """Not an upper bound alone: a device's maximum may drop a NaN, which after a lower bound it has done already."""
    return selects_an_extreme(value, larger=False) and selects_an_extreme(value.operands[2], larger=True)
