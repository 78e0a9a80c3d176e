"""What can be known at build time of small tensors of integers that depend on the data, such as shapes and offsets."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from . import dtypes, scalars
from .combiner import Combiner
from .graph import Elementwise, Value, constant
from .primitives import Broadcast, Concat, Reduce, Reshape, Slice, Take, Transpose

_MOST_ELEMENTS, _DEEPEST, _FAR = 32, 64, 1 << 30


@dataclass(frozen=True, eq=False)
class _Unknown:
    low: int
    high: int
    name: str = ""  # of the dimension that it is the size of
    source: Value | None = None  # which holds that size


@dataclass(frozen=True)
class Integer:
    """A number, plus multiples of unknowns. It does not wrap."""

    base: int
    terms: frozenset[tuple[_Unknown, int]] = frozenset()

    @staticmethod
    def between(low: int, high: int) -> Integer:
        return Integer(low) if low == high else Integer(0, frozenset({(_Unknown(low, high), 1)}))

    @property
    def exact(self) -> int | None:
        return None if self.terms else self.base

    @property
    def is_of_dimensions(self) -> bool:
        """Returns whether it varies, and only with the sizes of a call's dimensions."""
        return bool(self.terms) and all(unknown.source for unknown, _ in self.terms)

    @property
    def by_name(self) -> tuple[tuple[str, int], ...]:
        """Returns the multiple of each dimension, after the number, whose name is empty."""
        return (("", self.base), *sorted((unknown.name, times) for unknown, times in self.terms))

    @property
    def low(self) -> int:
        return self.base + sum(min(unknown.low * times, unknown.high * times) for unknown, times in self.terms)

    @property
    def high(self) -> int:
        return -self.scaled(-1).low

    def fits(self, dtype: np.dtype) -> bool:
        lowest, highest = dtypes.extremes(dtype)
        return lowest <= self.low and self.high <= highest

    def scaled(self, factor: int) -> Integer:
        terms = ((unknown, times * factor) for unknown, times in self.terms if factor)
        return Integer(self.base * factor, frozenset(terms))

    def __add__(self, other: Integer) -> Integer:
        terms = Counter(dict(self.terms))
        terms.update(dict(other.terms))
        return Integer(self.base + other.base, frozenset(term for term in terms.items() if term[1]))

    def __sub__(self, other: Integer) -> Integer:
        return self + other.scaled(-1)


_found: weakref.WeakKeyDictionary[Value, np.ndarray] = weakref.WeakKeyDictionary()


def is_followed(x: Value) -> bool:
    return x.dtype.kind in "iub" and x.size <= _MOST_ELEMENTS


def promise(x: Value, low: int, high: int) -> Value:
    """For one number, whose maker knows its range."""
    if x.data is None and not (low <= one(x).low and one(x).high <= high):
        _found[x] = np.full(x.shape, Integer.between(max(low, one(x).low), min(high, one(x).high)))
    return x


def of_dimension(size: Value, name: str, low: int, high: int) -> Value:
    """Declares a dimension's size. Sums of multiples of those are then computed from it directly."""
    _found[size] = np.full((), Integer(0, frozenset({(_Unknown(low, high, name, size), 1)})))
    return size


def one(x: Value) -> Integer:
    return each(x).item()


def each(x: Value, depth: int = 0) -> np.ndarray:
    """An array of Integers."""
    if x not in _found:
        if x.data is not None:
            found = _mapped(lambda number: Integer(int(number)), x.array())
        elif x.producer and depth < _DEEPEST and all(map(is_followed, x.operands)):
            found = _derived(x, [each(operand, depth + 1) for operand in x.operands])
        else:
            found = _anything(x)
        _found[x] = np.asarray(found, object)
    return _found[x]


def are_same(first: Value, second: Value) -> bool:
    return first is second or one(first) == one(second)


def simplified(x: Value) -> Value:
    """A constant, if it can only be that. A size that follows from dimensions gets the one formula for that size."""
    if x.data is not None or not is_followed(x):
        return x
    known = each(x)
    if x.size == 1 and x.dtype == dtypes.INT64 and (size := known.item()).is_of_dimensions and size.fits(dtypes.INT32):
        return Reshape(x.shape)(_computed(size)) if x.shape else _computed(size)
    if any(number.terms or not number.fits(x.dtype) for number in known.flat):
        return x
    return constant(np.array([number.base for number in known.flat], x.dtype).reshape(x.shape))


def _computed(size: Integer) -> Value:
    ordered = sorted(size.terms, key=lambda term: term[0].name)
    terms = [own.source if times == 1 else own.source * times for own, times in ordered if own.source]
    total = functools.reduce(operator.add, terms)
    return total + size.base if size.base else total


def _mapped(function: Callable[..., Integer], *arrays: np.ndarray) -> np.ndarray:
    return np.asarray(np.frompyfunc(function, len(arrays), 1)(*arrays), object)


def _any_of(dtype: np.dtype) -> Integer:
    return Integer.between(*map(int, dtypes.extremes(dtype)))


def _anything(x: Value) -> np.ndarray:
    return _mapped(lambda _: _any_of(x.dtype), np.zeros(x.shape))


def _derived(x: Value, operands: list[np.ndarray]) -> np.ndarray:
    assert x.producer is not None
    primitive = x.producer.primitive
    if isinstance(primitive, Broadcast | Concat | Reshape | Slice | Transpose):
        return primitive.evaluate(*operands)
    if isinstance(primitive, Take) and all(indices.data is not None for indices in x.operands[1:]):
        return primitive.evaluate(operands[0], *(indices.array() for indices in x.operands[1:]))
    if isinstance(primitive, Reduce) and primitive.combiner in (Combiner.MINIMUM, Combiner.MAXIMUM):
        rows = np.moveaxis(operands[0], primitive.axes, range(len(primitive.axes))).reshape(-1, *x.shape)
        choose = min if primitive.combiner is Combiner.MINIMUM else max
        return _mapped(lambda *terms: _extreme(choose, terms, x.dtype), *rows)
    if x.made_by(scalars.SELECT) and x.operands[0].made_by(scalars.LESS) and is_followed(x.operands[0].operands[0]):
        return _mapped(_chosen_by_order, *operands, *map(each, x.operands[0].operands))
    if isinstance(primitive, Elementwise):
        return _mapped(lambda *given: _applied(primitive, given, x.operands[-1].dtype) or _any_of(x.dtype), *operands)
    return _anything(x)


def _extreme(choose: Callable[..., int], terms: tuple[Integer, ...], dtype: np.dtype) -> Integer:
    if not all(term.fits(dtype) for term in terms):
        return _any_of(dtype)
    return Integer.between(choose(term.low for term in terms), choose(term.high for term in terms))


def _chosen_by_order(is_less: Integer, yes: Integer, no: Integer, left: Integer, right: Integer) -> Integer:
    """As in a minimum or a clamp, where the comparison bounds what it chooses."""
    if is_less.exact is not None:
        return yes if is_less.exact else no
    lowest_yes, highest_yes = max(yes.low, left.low) if yes == right else yes.low, yes.high
    lowest_no, highest_no = max(no.low, right.low) if no == left else no.low, no.high
    if yes == left:
        highest_yes = min(highest_yes, right.high)
    if no == right:
        highest_no = min(highest_no, left.high)
    return Integer.between(min(lowest_yes, lowest_no), max(highest_yes, highest_no))


def _applied(primitive: Elementwise, given: tuple[Integer, ...], dtype: np.dtype) -> Integer | None:
    """`dtype` is that of the last operand."""
    op, first, last = primitive.op, given[0], given[-1]
    if all(number.exact is not None and number.fits(dtype) for number in given) and op is not scalars.SELECT:
        return Integer(int(primitive.evaluate(*(np.array(number.base, dtype) for number in given))))
    if op is scalars.SELECT:
        either = Integer.between(min(given[1].low, last.low), max(given[1].high, last.high))
        return given[1] if first.exact == 1 or given[1] == last else last if first.exact == 0 else either
    if op is scalars.CONVERT:
        return _converted(first, dtype, primitive.dtype)
    if op in (scalars.ADD, scalars.SUBTRACT, scalars.NEGATE):
        return first + last if op is scalars.ADD else first - last if op is scalars.SUBTRACT else first.scaled(-1)
    if op is scalars.MULTIPLY and (first.exact is not None or last.exact is not None):
        return first.scaled(last.base) if first.exact is None else last.scaled(first.base)
    if not all(number.fits(dtype) for number in given):
        return None
    if op is scalars.MULTIPLY and min(first.low, last.low) >= 0:
        return Integer.between(first.low * last.low, first.high * last.high)
    if op is scalars.DIVIDE and last.exact is not None and last.base > 0 and first.low >= 0:
        if not any(number % last.base for number in (first.base, *(times for _, times in first.terms))):
            terms = ((unknown, times // last.base) for unknown, times in first.terms)
            return Integer(first.base // last.base, frozenset(terms))
        return Integer.between(first.low // last.base, first.high // last.base)
    return _compared(op, first - last)


def _converted(number: Integer, old: np.dtype, new: np.dtype) -> Integer | None:
    if number.fits(old):
        return number if number.fits(new) else None
    # It may have wrapped. If it could be any index anyway, nothing is taken for granted of it, and a run checks it.
    is_any_index = number.low <= -_FAR and number.high >= _FAR
    return None if not np.can_cast(old, new) else number if is_any_index else _any_of(old)


def _compared(op: scalars.ScalarOp, gap: Integer) -> Integer | None:
    if op is scalars.LESS:
        return Integer.between(int(gap.high < 0), int(gap.low < 0))
    if op is scalars.LESS_OR_EQUAL:
        return Integer.between(int(gap.high <= 0), int(gap.low <= 0))
    if op is scalars.NOT_EQUAL:
        return Integer.between(int(gap.low > 0 or gap.high < 0), int(gap.exact != 0))
    return None
