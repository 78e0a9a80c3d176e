"""The least and the most that each element of a tensor can be, whatever the inputs are.

An index that is proved to be in range needs no check in a call. A float may also be NaN, whatever its bounds say, and
is followed only through operations that do not round.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from . import dtypes, formulas, integers, scalars
from .combiner import Combiner
from .graph import Elementwise, Value
from .primitives import Broadcast, Concat, LookUp, Rank, Reduce, Reshape, Slice, Take, Transpose

_DEEPEST = 96  # nodes back from the index
_MOST_ELEMENTS = 1 << 16  # a larger tensor has one pair of bounds for all
_LARGEST_EXACT = 1 << 52  # the bounds are float64


class Bounds(NamedTuple):
    """Arrays that broadcast to the tensor's shape."""

    low: np.ndarray
    high: np.ndarray

    def are_within(self, low: int, high: int) -> bool:
        return bool(self.low.min() >= low and self.high.max() <= high)

    def of_all(self) -> Bounds:
        return _between(self.low.min(), self.high.max())


def of(x: Value) -> Bounds:
    with np.errstate(all="ignore"):
        return _Search().of(x, 0)


def _between(low: object, high: object) -> Bounds:
    return Bounds(np.asarray(low, np.float64), np.asarray(high, np.float64))


def _spanning(*candidates: np.ndarray) -> Bounds:
    return _between(functools.reduce(np.minimum, candidates), functools.reduce(np.maximum, candidates))


def _of_type(dtype: np.dtype) -> Bounds:
    return _between(*((-np.inf, np.inf) if dtype.kind == "f" else dtypes.extremes(dtype)))


class _Search:
    def __init__(self) -> None:
        self._found: dict[Value, Bounds] = {}

    def of(self, x: Value, depth: int) -> Bounds:
        if x not in self._found:
            widest, found = _of_type(x.dtype), self._derived(x, depth + 1) if depth < _DEEPEST else None
            if found is None or not (found.low.min() >= widest.low and found.high.max() <= widest.high):
                found = widest  # it may have wrapped around, or be a constant NaN
            self._found[x] = found if max(found.low.size, found.high.size) <= _MOST_ELEMENTS else found.of_all()
        return self._found[x]

    def _derived(self, x: Value, depth: int) -> Bounds | None:
        if x.data is not None:
            return _between(*([x.array()] * 2 if x.size <= _MOST_ELEMENTS else (x.array().min(), x.array().max())))
        if not x.producer:  # an input, or the number of a loop's iteration
            return _between(integers.one(x).low, integers.one(x).high) if x.size == 1 and x.dtype.kind == "i" else None
        primitive = x.producer.primitive
        if isinstance(primitive, Rank):
            return _between(0, x.operands[0].shape[1] - 1)
        if isinstance(primitive, Elementwise):
            return self._elementwise(x, primitive.op, depth)
        is_extreme = isinstance(primitive, Reduce) and primitive.combiner in (Combiner.MINIMUM, Combiner.MAXIMUM)
        if isinstance(primitive, LookUp | Take) or (is_extreme and x.dtype.kind != "f"):
            return self._picked(x, self.of(x.operands[0], depth))
        if not isinstance(primitive, Broadcast | Concat | Reshape | Slice | Transpose):
            return None
        parts = [self.of(operand, depth) for operand in x.operands]
        if max(x.size, x.operands[0].size) > _MOST_ELEMENTS:
            return _spanning(*(end for part in parts for end in part.of_all()))
        spread = [[np.broadcast_to(end, own.shape) for end in part] for part, own in zip(parts, x.operands)]
        return Bounds(*(primitive.evaluate(*ends) for ends in zip(*spread)))

    @staticmethod
    def _picked(x: Value, table: Bounds) -> Bounds:
        """Rows that are taken from a table keep the bounds of each column."""
        assert x.producer is not None
        if not isinstance(take := x.producer.primitive, Take) or table.low.shape != x.operands[0].shape:
            return table.of_all()
        high = np.broadcast_to(table.high, table.low.shape)
        return Bounds(table.low.min(take.axes, keepdims=True), high.max(take.axes, keepdims=True))

    def _elementwise(self, x: Value, op: scalars.ScalarOp, depth: int) -> Bounds | None:
        kind = x.operands[-1].dtype
        if op is scalars.SELECT:
            return self._selected(*x.operands, depth=depth)
        if op not in _OF_ANY_NUMBERS and (kind.kind == "f" or op not in _OF_INTEGERS):
            return None
        given = [self.of(operand, depth) for operand in x.operands]
        may_wrap = (op is scalars.NEGATE and kind.kind != "f") or (op is scalars.CONVERT and kind == dtypes.UINT64)
        if may_wrap and not given[0].are_within(-_LARGEST_EXACT, _LARGEST_EXACT):
            return None  # float64 cannot tell the ends of a 64-bit type from their neighbours
        if op is scalars.CONVERT:
            return _converted(given[0], kind, x.dtype)
        if op in _OF_ANY_NUMBERS:
            return _OF_ANY_NUMBERS[op](*given, is_float=kind.kind == "f")
        found = _OF_INTEGERS[op](*given)
        exact = [found] if op in (scalars.REMAINDER, scalars.AND) else [found, *given]
        return found if all(own and own.are_within(-_LARGEST_EXACT, _LARGEST_EXACT) for own in exact) else None

    def _selected(self, condition: Value, first: Value, second: Value, *, depth: int) -> Bounds:
        may, yes, no = (self.of(own, depth) for own in (condition, first, second))
        if condition.made_by(scalars.NOT_EQUAL) and set(condition.operands) == {first}:
            return no  # the first is chosen only where it is NaN
        if condition.made_by(scalars.LESS):  # as in a clamp, where the comparison bounds what it chooses
            left, right = condition.operands
            less, more = self.of(left, depth), self.of(right, depth)
            yes = Bounds(
                np.maximum(yes.low, less.low) if first is right else yes.low,
                np.minimum(yes.high, more.high) if first is left else yes.high,
            )
            if first.made_by(scalars.ADD) and first.operands[0] is left and left.dtype.kind == "i":  # as in a modulus
                most = more.high - 1 + self.of(first.operands[1], depth).high
                yes = Bounds(yes.low, np.minimum(yes.high, most)) if yes.low.min() > _of_type(left.dtype).low else yes
            # A comparison with NaN is false too, and then says nothing of the other operand.
            no = Bounds(
                np.maximum(no.low, more.low) if second is left and _is_number(right) else no.low,
                np.minimum(no.high, less.high) if second is right and _is_number(left) else no.high,
            )
        either = _between(np.minimum(yes.low, no.low), np.maximum(yes.high, no.high))
        return Bounds(*(np.select([may.low == 1, may.high == 0], ends, both) for *ends, both in zip(yes, no, either)))


def _is_number(x: Value) -> bool:
    return x.dtype.kind != "f" or (x.data is not None and not np.isnan(x.data).any())


def _converted(x: Bounds, old: np.dtype, new: np.dtype) -> Bounds | None:
    if new.kind != "f":
        return None if new == dtypes.BOOL else _between(np.trunc(x.low), np.trunc(x.high))
    whole = 1 << np.finfo(new).nmant
    is_exact = new.itemsize >= old.itemsize if old.kind == "f" else x.are_within(-whole, whole)
    return x if is_exact else None


def _less(left: Bounds, right: Bounds, *, is_float: bool) -> Bounds:
    """Ends that are equal prove nothing, as float64 rounds the largest integers."""
    is_exact = np.abs(left.low) < _LARGEST_EXACT
    is_false = (left.low > right.high) | (is_exact & (left.low == right.high))
    return _between((left.high < right.low) & (not is_float), ~is_false)


def _quotient(dividend: Bounds, divisor: Bounds) -> Bounds | None:
    if divisor.low.min() <= 0:
        return None
    return _spanning(*(np.trunc(top / bottom) for top in dividend for bottom in divisor))


def _remainder(dividend: Bounds, divisor: Bounds) -> Bounds | None:
    """It has the sign of the dividend."""
    most = divisor.high - 1
    return _between(np.clip(dividend.low, -most, 0), np.clip(dividend.high, 0, most)) if divisor.low.min() > 0 else None


def _masked(first: Bounds, second: Bounds) -> Bounds | None:
    highs = [own.high for own in (first, second) if own.low.min() >= 0]
    return _between(0, functools.reduce(np.minimum, highs)) if highs else None


_OF_ANY_NUMBERS: dict[scalars.ScalarOp, Callable[..., Bounds | None]] = {
    scalars.CONVERT: lambda x, **_: x,
    scalars.LESS: _less,
    scalars.LESS_OR_EQUAL: lambda left, right, **_: _between(0, left.low <= right.high),
    scalars.NEGATE: lambda x, **_: Bounds(-x.high, -x.low),
    formulas.floor: lambda x, **_: _between(*map(np.floor, x)),
    formulas.nearest: lambda x, **_: _between(*map(np.rint, x)),
}
_OF_INTEGERS: dict[scalars.ScalarOp, Callable[..., Bounds | None]] = {
    scalars.ADD: lambda first, second: Bounds(first.low + second.low, first.high + second.high),
    scalars.SUBTRACT: lambda first, second: Bounds(first.low - second.high, first.high - second.low),
    scalars.MULTIPLY: lambda first, second: _spanning(*(one * other for one in first for other in second)),
    scalars.DIVIDE: _quotient,
    scalars.REMAINDER: _remainder,
    scalars.AND: _masked,
}
