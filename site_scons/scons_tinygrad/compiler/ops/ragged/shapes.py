"""Operators that rearrange, cut and join."""

import functools
import math
import operator as python
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ...ir import checks, functions, integers, ragged, tensors
from ...ir.dtypes import INT64, NeedsFixedLength, NotConstant
from ...ir.graph import Value, constant
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..registry import ragged_rule
from . import Plain

Setting = Tensor | Sequence[int]  # an input or, in an old opset, an attribute


def known(setting: Setting | None) -> list[int]:
    if isinstance(setting, Ragged) or (isinstance(setting, Value) and setting.data is None):
        raise NotConstant(setting)
    return [] if setting is None else np.ravel(setting.array() if isinstance(setting, Value) else setting).tolist()


def _sizes(setting: Setting) -> list[Value]:
    if isinstance(setting, Ragged):
        raise NotConstant(setting)
    return ragged.sizes_in(setting if isinstance(setting, Value) else constant(setting, INT64))


def _bounded_sizes(setting: Setting) -> list[Value]:
    """The error names the whole list."""
    sizes = _sizes(setting)
    try:
        for size in sizes:
            ragged.most_of(size)
    except NotConstant:
        raise NotConstant(setting) from None
    return sizes


def _product(sizes: Sequence[Value]) -> Value:
    return functools.reduce(python.mul, sizes, Value.literal(1, INT64))


def _shape(x: Ragged) -> list[Value]:
    return [x.size_along(axis) for axis in range(x.rank)]


@ragged_rule("Shape")
def shape_of(_: Plain, x: Ragged, *, start: int = 0, end: int | None = None) -> Value:
    return ragged.list_of(_shape(x)[start:end])


@ragged_rule("Size")
def size_of(_: Plain, x: Ragged) -> Value:
    return integers.promise(_product(_shape(x)), 0, x.padded.size)


def reshaped(x: Ragged, sizes: Sequence[Value]) -> Tensor:
    """One size may be -1."""
    if ragged.has_ranges() and (found := _reshaped_in_place(x, sizes)):
        return found
    sizes, count = list(sizes), _product(_shape(x))
    exact = [integers.one(size).exact for size in sizes]
    fixed = math.prod(size for size in exact if size is not None and size >= 0)
    most = x.padded.size // max(fixed, 1)
    if -1 in exact:
        others = [size for size, number in zip(sizes, exact) if number != -1]
        left = count / functions.at_least(_product(others), 1)
        sizes[exact.index(-1)] = integers.promise(left, 0, _room_for_the_rest(x, others))
    checks.fail_if(_product(sizes).differs(count))
    room = [min(ragged.most_of(size), most) if number in (None, -1) else number for size, number in zip(sizes, exact)]
    varying = [axis for axis, number in enumerate(exact) if number in (None, -1)]
    lengths = {axis: _within(sizes[axis], room[axis]) for axis in varying}
    if not (x.padded.size and math.prod(room)):
        return ragged.of(tensors.full(room, 0, x.dtype), lengths)
    if len(x.lengths) == len(varying) == 1 and math.prod(x.shape[: min(x.lengths)]) == math.prod(room[: varying[0]]):
        # In each of the same number of blocks the real elements come first, so none has to move.
        blocks = tensors.reshape(x.padded, (math.prod(room[: varying[0]]), -1))
        return ragged.of(tensors.reshape(tensors.cut(blocks, 1, 0, math.prod(room[varying[0] :])), room), lengths)
    return ragged.of(_gathered(x, sizes, room), lengths)


def _room_for_the_rest(x: Ragged, others: Sequence[Value]) -> int:
    """Returns the most that a -1 can stand for. A length that is also among the other sizes adds nothing to it."""
    rooms, divisor = dict(enumerate(x.shape)), 1
    for size in others:
        same = (axis for axis, length in x.lengths.items() if axis in rooms and integers.are_same(length, size))
        if (axis := next(same, None)) is None:
            divisor *= max(integers.one(size).low, 1)
        else:
            del rooms[axis]
    return math.prod(rooms.values()) // divisor


def _gathered(x: Ragged, sizes: Sequence[Value], room: Sequence[int]) -> Value:
    """Reshapes by working out where each element was. The last axes move as whole rows if they keep their sizes."""
    kept, dtype = 0, ragged.index_type()
    while kept < min(x.rank, len(room)) - 1 and x.rank - 1 - kept not in x.lengths:
        if integers.one(sizes[-1 - kept]).exact != x.shape[-1 - kept]:
            break
        kept += 1
    old, new, zero = x.shape[: x.rank - kept], room[: len(room) - kept], Value.literal(0, dtype)
    strides = (_product(sizes[axis + 1 : len(new)]).convert(dtype) for axis in range(len(new)))
    flat, places = sum((tensors.count_up(new, axis, dtype) * own for axis, own in enumerate(strides)), zero), zero
    for axis in (axis for axis in reversed(range(len(old))) if old[axis] > 1):
        size = functions.at_least(x.size_along(axis), 1).convert(dtype)
        places, flat = places + flat % size * math.prod(old[axis + 1 :]), flat / size
    places = tensors.broadcast(places, new)
    if (width := math.prod(room[len(new) :])) == 1:
        return tensors.reshape(tensors.look_up(x.marked(), places), room)
    if sum(size > 1 for size in new) == 1:
        return tensors.reshape(
            tensors.take(tensors.reshape(x.marked(), (-1, width)), {0: tensors.flatten(places)}), room
        )
    within_a_row = tensors.count_up([width], 0, dtype)
    return tensors.reshape(tensors.look_up(x.marked(), tensors.reshape(places, (*new, 1)) * width + within_a_row), room)


def _reshaped_in_place(x: Ragged, sizes: Sequence[Value]) -> Tensor | None:
    """Proves, if it can, that each length stays as it is and in its order, so that nothing moves or can fail."""
    old, new = [integers.one(size) for size in _shape(x)], [integers.one(size) for size in sizes]
    if (unknown := integers.Integer(-1)) in new:
        left = Counter(size for size in old if size.terms)
        left.subtract(size for size in new if size.terms)
        whole, part = (math.prod(size.base for size in own if not size.terms and size != unknown) for own in (old, new))
        if not part or whole % part or min(left.values(), default=0) < 0 or left.total() > (whole == part):
            return None
        new[new.index(unknown)] = next(left.elements(), integers.Integer(whole // part))
    if _between_lengths(old) != _between_lengths(new):
        return None
    axes = dict(zip((axis for axis, size in enumerate(new) if size.terms), sorted(x.lengths)))
    room = [x.shape[axes[axis]] if axis in axes else size.base for axis, size in enumerate(new)]
    return ragged.of(tensors.reshape(x.padded, room), {axis: x.lengths[own] for axis, own in axes.items()})


def _between_lengths(sizes: Sequence[integers.Integer]) -> list[int | integers.Integer]:
    """Returns the lengths, with the product of the fixed sizes before, between and after them."""
    found: list[int | integers.Integer] = []
    run = 1
    for size in sizes:
        found, run = ([*found, run, size], 1) if size.terms else (found, run * size.base)
    return [*found, run]


def _within(size: Value, room: int) -> Value:
    """Outside it, a check has failed."""
    fits = 0 <= integers.one(size).low <= integers.one(size).high <= room or ragged.is_of_dimensions(size)
    return size if fits else functions.clamp(size, 0, room)


@ragged_rule("Reshape")
def reshape(_: Plain, x: Tensor, shape: Setting, *, allowzero: int = 0) -> Tensor:
    whole, sizes = as_ragged(x), _bounded_sizes(shape)
    copies = [integers.one(size).exact == 0 and not allowzero for size in sizes]
    return reshaped(whole, [whole.size_along(axis) if copies[axis] else size for axis, size in enumerate(sizes)])


@ragged_rule("Flatten")
def flatten(_: Plain, x: Ragged, *, axis: int) -> Tensor:
    sides = zip((_shape(x)[:axis], _shape(x)[axis:]), (x.shape[:axis], x.shape[axis:]))
    return reshaped(x, [integers.promise(_product(sizes), 0, math.prod(room)) for sizes, room in sides])


def with_axis(x: Tensor, axis: int) -> Tensor:
    whole = as_ragged(x)
    axis = tensors.axis_of(whole.padded, axis, extra=1)
    padded = tensors.reshape(whole.padded, (*whole.shape[:axis], 1, *whole.shape[axis:]))
    return ragged.of(padded, {other + (other >= axis): length for other, length in whole.lengths.items()})


@ragged_rule("Unsqueeze")
def unsqueeze(_: Plain, x: Tensor, axes: Setting) -> Tensor:
    named = known(axes)
    return functools.reduce(with_axis, sorted(axis % (x.rank + len(named)) for axis in named), x)


def without_axes(padded: Value, lengths: dict[int, Value], dropped: Sequence[int]) -> Tensor:
    kept = [axis for axis in range(padded.rank) if axis not in dropped]
    left = {place: lengths[axis] for place, axis in enumerate(kept) if axis in lengths}
    return ragged.of(tensors.reshape(padded, (padded.shape[axis] for axis in kept)), left)


@ragged_rule("Squeeze")
def squeeze(_: Plain, x: Tensor, axes: Setting | None = None) -> Tensor:
    """With no axes named, a length of 1 would change the rank, and so fails a check."""
    whole = as_ragged(x)
    named, padded = [axis % x.rank for axis in known(axes)], whole.padded
    for axis, length in whole.lengths.items():
        if axis in named or not named:
            checks.fail_if(length.differs(1) if named else length.equals(1))
        padded = tensors.cut(padded, axis, 0, 1) if axis in named else padded
    single = [axis for axis, size in enumerate(x.shape) if size == 1 and axis not in whole.lengths]
    return without_axes(padded, dict(whole.lengths), named or single)


@ragged_rule("Transpose")
def transpose(plain: Plain, x: Ragged, *, perm: Sequence[int] | None = None) -> Tensor:
    order = list(perm or reversed(range(x.rank)))
    return ragged.of(plain(x.padded), {order.index(axis): length for axis, length in x.lengths.items()})


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    whole, order = as_ragged(x), [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(destination % x.rank, source % x.rank)
    lengths = {order.index(axis): length for axis, length in whole.lengths.items()}
    return ragged.of(tensors.transpose(whole.padded, order), lengths)


def _of_shape(padded: Value, sizes: Sequence[Value]) -> Tensor:
    for size in sizes:
        checks.fail_if(size < 0)
    room = [ragged.most_of(size) for size in sizes]
    return ragged.of(tensors.broadcast(padded, room), dict(enumerate(map(_within, sizes, room))))


@ragged_rule("ConstantOfShape")
def filled(plain: Plain, shape: Setting) -> Tensor:
    return _of_shape(plain([]), _bounded_sizes(shape))


@ragged_rule("Expand")
def expand(_: Plain, x: Tensor, shape: Setting) -> Tensor:
    parts = [as_ragged(x), as_ragged(_of_shape(constant(False), _bounded_sizes(shape)))]
    (padded, other), lengths = ragged.broadcast_together(parts)
    result = tensors.broadcast(padded, np.broadcast_shapes(padded.shape, other.shape))
    return ragged.of(result, {result.rank + axis: length for axis, length in lengths.items()})


@ragged_rule("Tile")
def tile(_: Plain, x: Tensor, repeats: Setting) -> Tensor:
    whole, counts = as_ragged(x), _bounded_sizes(repeats)
    padded, lengths = whole.padded, dict(whole.lengths)
    for axis, count in enumerate(counts):
        if integers.one(count).exact != 1:
            checks.fail_if(count < 0)
            size, room = whole.size_along(axis), whole.shape[axis] * ragged.most_of(count)
            places = tensors.count_up([room], 0, INT64) % functions.at_least(size, 1)
            source = Ragged(padded, lengths).marked([axis])
            padded, lengths[axis] = tensors.take(source, {axis: places}), _within(size * count, room)
    return ragged.of(padded, lengths)


def joined(parts: Sequence[Tensor], axis: int) -> Tensor:
    if len(parts) == 2 and isinstance(parts[0], ragged.Cache) and parts[0].takes(parts[1], axis):
        return parts[0].followed_by(parts[1])
    wholes = [whole for whole in map(as_ragged, parts) if whole.padded.size] or list(map(as_ragged, parts))
    if not any(whole.lengths for whole in wholes):
        return tensors.concat([whole.padded for whole in wholes], axis)
    axis = tensors.axis_of(wholes[0].padded, axis)
    for other in (other for other in range(wholes[0].rank) if other != axis):
        wholes = ragged.matched(wholes, [other] * len(wholes))
    padded, lengths = tensors.concat([whole.marked([axis]) for whole in wholes], axis), dict(wholes[0].lengths)
    places = wanted = tensors.count_up([padded.shape[axis]], 0, INT64)
    end = Value.literal(0, INT64)
    for number, whole in enumerate(wholes, start=1):
        end = end + whole.size_along(axis)
        if axis in whole.lengths and number < len(wholes):  # what follows it skips its padding
            places = (wanted < end).select(places, places + (whole.shape[axis] - whole.lengths[axis]))
    return ragged.of(tensors.take(padded, {axis: places}), lengths | {axis: end})


@ragged_rule("Concat")
def concat(_: Plain, *parts: Tensor, axis: int = 1) -> Tensor:
    return joined(parts, axis)


def _stretch(x: Ragged, axis: int, start: Value, count: Value, step: int = 1) -> Tensor:
    """For a count that is known to be within the length."""
    room = min(max(integers.one(count).high, 0), -(-x.shape[axis] // abs(step)))
    places = integers.simplified(start) + constant(np.arange(room) * step, INT64)
    return ragged.of(tensors.take(x.marked([axis]), {axis: places}), {**x.lengths, axis: count})


def _from_either_end(place: Value, size: Value, low: int, high: Value) -> Value:
    bounds, room = integers.one(place), integers.one(size).high
    if bounds.low >= room:
        return high
    if bounds.low < 0:
        place = (place < 0).select(functions.at_least(place, -room - 1) + size, place)
    if integers.one(place).low < low:
        place = functions.at_least(place, low)
    return place if (integers.one(high) - integers.one(place)).low >= 0 else functions.at_most(place, high)


def _sliced(x: Ragged, axis: int, start: Value, end: Value, step: int) -> Tensor:
    size, asked = x.size_along(axis), integers.one(end) - integers.one(start)
    if step > 0:
        first, last = (_from_either_end(place, size, 0, size) for place in (start, end))
    else:
        first, last = _from_either_end(start, size, 0, size - 1), _from_either_end(end, size, -1, size - 1)
    span = last - first if step > 0 else first - last
    if start.data is None and asked.exact is not None and 0 < asked.base * np.sign(step) <= x.shape[axis]:
        # A window of one length, at an offset from the data.
        checks.fail_if(span.differs(abs(asked.base)))
        return _stretch(x, axis, first, constant(-(-abs(asked.base) // abs(step)), INT64), step)
    span = functions.at_least(span, 0) if integers.one(span).low < 0 else span
    count = span if abs(step) == 1 else (span + (min(abs(step), ragged.LONGEST) - 1)) / min(abs(step), ragged.LONGEST)
    return _stretch(x, axis, first, count, step)


@ragged_rule("Slice")
def sliced(
    _: Plain, x: Tensor, starts: Setting, ends: Setting, axes: Setting | None = None, steps: Setting | None = None
) -> Tensor:
    firsts = _sizes(starts)
    named, strides = known(axes) or range(len(firsts)), known(steps) or [1] * len(firsts)
    for axis, start, end, step in zip(named, firsts, _sizes(ends), strides, strict=True):
        x = _sliced(as_ragged(x), tensors.axis_of(as_ragged(x).padded, axis), start, end, step)
    return x


@ragged_rule("Split")
def split(plain: Plain, x: Tensor, split: Setting | None = None, *, axis: int = 0) -> list[Tensor]:
    whole, axis = as_ragged(x), axis % x.rank
    if split is None:
        if axis in whole.lengths:
            raise NeedsFixedLength("divides a length that depends on the data")
        return [ragged.of(part, whole.lengths) for part in plain(whole.padded)]
    parts, start = [], Value.literal(0, INT64)
    for size in _bounded_sizes(split):
        checks.fail_if(size < 0)
        parts.append(_stretch(whole, axis, start, _within(size, whole.shape[axis])))
        start += size
    checks.fail_if(start.differs(whole.size_along(axis)))
    return parts


@ragged_rule("Pad")
def pad(
    _: Plain,
    x: Tensor,
    pads: Setting,
    constant_value: Value | None = None,
    axes: Setting | None = None,
    *,
    mode: str,
    value: float = 0,
) -> Tensor:
    whole, margins = as_ragged(x), _bounded_sizes(pads)
    if mode not in ("constant", "edge", "reflect"):
        raise NeedsFixedLength(f"has the mode {mode!r}, and sizes that depend on the data")
    fill = tensors.reshape(constant_value, ()) if constant_value and constant_value.size else constant(value, x.dtype)
    padded, lengths, named = whole.padded, dict(whole.lengths), known(axes) or range(x.rank)
    for axis, before, after in zip(named, margins, margins[len(named) :]):
        axis, size = axis % x.rank, whole.size_along(axis % x.rank)
        if integers.one(before).exact != 0 or integers.one(after).exact != 0:
            length = integers.simplified(before + size + after)
            checks.fail_if(length < 0)
            places = tensors.count_up([ragged.most_of(length)], 0, INT64) - before
            source = Ragged(padded, lengths).marked([axis])
            if mode == "constant":
                is_inside = tensors.along((places >= 0) & (places < size), axis, x.rank)
                padded = is_inside.select(tensors.take(source, {axis: places}), fill)
            else:
                padded = tensors.take(source, {axis: _brought_inside(places, size, before, after, mode)})
            lengths[axis] = _within(length, padded.shape[axis])
    return ragged.of(padded, lengths)


def _brought_inside(places: Value, size: Value, before: Value, after: Value, mode: str) -> Value:
    """A margin that cuts, or that needs a second reflection, fails a check."""
    for margin in (before, after):
        checks.fail_if(margin < 0)
        checks.fail_if(margin >= size if mode == "reflect" else size < 1)
    if mode == "edge":
        return functions.clamp(places, 0, size - 1)
    return (places < 0).select(-places, (places < size).select(places, 2 * (size - 1) - places))
