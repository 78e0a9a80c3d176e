"""Finds the integers that are computed from a NaN. A Cast makes it 0, which as an index would look plausible."""

import functools
import operator

from . import bounds, functions, scalars, tensors
from .dtypes import BOOL
from .graph import Elementwise, Value
from .primitives import Broadcast, Concat, Reshape, Slice, Take, Transpose

_DEEPEST = 64  # nodes back from the index
_SMALL = 1 << 24  # an integer that is known to be within this has been bounded by the model, which so means any result


def not_from_nan(indices: Value, is_valid: Value) -> Value:
    """Returns `is_valid`, with the flags cleared of the indices that come from a NaN."""

    @functools.cache
    def from_nan(x: Value, depth: int) -> Value | None:
        """Returns a flag for each element, or None if no Cast of a float leads to it."""
        if depth > _DEEPEST or not x.producer or x.dtype.kind == "f":
            return None
        if source := _float_before_cast(x):
            flags: Value | None = functions.is_nan(source)
        elif x.made_by((Broadcast, Concat, Elementwise, Reshape, Slice, Take, Transpose)):
            parts = [from_nan(operand, depth + 1) for operand in x.operands]
            flags = _passed_on(x, parts) if any(parts) else None
        else:
            return None
        return None if flags and x.dtype != BOOL and bounds.of(x).are_within(-_SMALL, _SMALL) else flags

    is_lost = from_nan(indices, 0)
    return is_valid & ~is_lost if is_lost else is_valid


def _float_before_cast(x: Value) -> Value | None:
    """It knows the form that `functions.cast` gives: a choice between the highest integer and a converted float."""
    if not (x.made_by(scalars.SELECT) and x.operands[0].made_by(scalars.LESS_OR_EQUAL)):
        return None
    is_too_high, _, converted = x.operands
    is_cast = converted.made_by(scalars.CONVERT) and converted.operands[0].dtype.kind == "f"
    return is_too_high.operands[1] if is_cast else None


def _passed_on(x: Value, parts: list[Value | None]) -> Value:
    flags = [part or tensors.full(operand.shape, False, BOOL) for part, operand in zip(parts, x.operands)]
    if x.made_by(scalars.SELECT):
        return flags[0] | x.operands[0].select(*flags[1:])
    if x.made_by(Elementwise):
        return tensors.broadcast(functools.reduce(operator.or_, filter(None, parts)), x.shape)
    return x.with_operands([flags[0], *x.operands[1:]] if x.made_by(Take) else flags)
