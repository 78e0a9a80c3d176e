"""Unique, which sorts its items and keeps the first of each run of equal ones."""

from ..ir import functions, primitives, ragged, tensors
from ..ir.combiner import Combiner
from ..ir.dtypes import BOOL, INT32, INT64, NeedsFixedLength, Unsupported
from ..ir.graph import Value, constant
from ..ir.ragged import Tensor
from .ragged.shapes import reshaped
from .reductions import sort_keys
from .registry import operator
from .selection import true_places

_WIDEST_ITEM = 64  # elements. Each takes a sort of its own


@operator("Unique", takes_ragged=True)
def unique(x: Tensor, *, sorted: int, axis: int | None = None) -> list[Tensor]:
    """Returns the distinct items, where each first stands, which of them each item is, and how often each occurs."""
    if axis is None:
        x = tensors.flatten(x) if isinstance(x, Value) else reshaped(x, [constant(-1, INT64)])
    whole = ragged.as_ragged(x)
    axis = tensors.axis_of(whole.padded, axis or 0)
    if whole.lengths.keys() - {axis}:
        raise NeedsFixedLength("compares items whose size depends on the data")
    room, length = whole.shape[axis], whole.size_along(axis).convert(INT32)
    if not whole.padded.size:
        return [whole.padded, *[constant([], INT64)] * 3]
    items = tensors.reshape(tensors.move_axis(whole.padded, axis, 0), (room, -1))
    if items.shape[1] > _WIDEST_ITEM:
        raise Unsupported(f"compares items of {items.shape[1]} elements, and the limit is {_WIDEST_ITEM}")
    keys, places = items.convert(INT32) if x.dtype == BOOL else sort_keys(items), tensors.count_up([room], 0)
    order = _order_by([*[(places >= length).convert(INT32)] * bool(whole.lengths), *_columns(keys)])
    neighbours = (tensors.take(keys, {0: own}) for own in (order, tensors.take(order, {0: places.array() - 1})))
    differs = tensors.flatten(tensors.reduce(Value.differs(*neighbours), Combiner.MAXIMUM, [1]))
    is_first = (differs | places.equals(0)) & (places < length)
    starts, count = true_places(is_first, room)
    starts = tensors.pad(starts, [0], [room - starts.size], 0)
    is_last = places + 1 >= count.convert(INT32)
    counts = is_last.select(length, tensors.take(starts, {0: places.array() + 1})) - starts
    firsts = tensors.look_up(order, starts)
    runs = primitives.Accumulate(Combiner.SUM)(tensors.reshape(is_first.convert(INT32), (1, room))) - 1
    numbers = _placed(tensors.flatten(runs), order)
    if not sorted:
        by_place = _order_by([(places < count.convert(INT32)).select(firsts, room)])
        firsts, counts = (tensors.look_up(own, by_place) for own in (firsts, counts))
        numbers = tensors.look_up(_placed(places, by_place), numbers)
    return [
        ragged.of(tensors.take(whole.padded, {axis: firsts}), {axis: count}),
        ragged.of(firsts.convert(INT64), {0: count}),
        ragged.of(functions.clamp(numbers, 0, room - 1).convert(INT64), {0: whole.size_along(axis)}),
        ragged.of(counts.convert(INT64), {0: count}),
    ]


def _columns(keys: Value) -> list[Value]:
    return [tensors.at(keys, 1, column) for column in range(keys.shape[1])]


def _order_by(columns: list[Value]) -> Value:
    """Returns the places that sort the rows. Each sort is stable, so the column that matters most goes last."""
    order = tensors.count_up(columns[0].shape, 0)
    for column in reversed(columns):
        keys = tensors.reshape(tensors.take(column, {0: order}), (1, -1))
        order = tensors.look_up(order, tensors.flatten(primitives.Rank(column.size)(keys)).convert(INT32))
    return order


def _placed(values: Value, permutation: Value) -> Value:
    """Puts each value at the place that the permutation names."""
    column = tensors.reshape(values, (-1, 1))
    return tensors.flatten(primitives.Scatter(None)(column, permutation, column))
