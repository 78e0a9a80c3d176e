"""Functions on whole tensors, for the operators' definitions. They take negative axes and empty tensors."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from . import functions, primitives
from .dtypes import BOOL, INT32, UINT8, Number
from .graph import Value, constant
from .primitives import Combiner


def axis_of(x: Value, axis: int, extra: int = 0) -> int:
    """`extra` counts the axes that are about to be added."""
    if not -x.rank - extra <= axis < x.rank + extra:
        raise ValueError(f"it has no axis {axis}")
    return int(axis) % (x.rank + extra)


def full(shape: Sequence[int], number: Number, dtype: np.dtype) -> Value:
    return broadcast(constant(number, dtype), shape)


def count_up(shape: Sequence[int], axis: int, dtype: np.dtype = INT32) -> Value:
    """Each element's place along an axis, ready to be broadcast to `shape`."""
    return constant(np.arange(shape[axis], dtype=dtype).reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape))))


def reshape(x: Value, shape: Iterable[int]) -> Value:
    sizes = tuple(map(int, shape))
    if sizes.count(-1) == 1:
        sizes = tuple(x.size // max(-math.prod(sizes), 1) if size == -1 else size for size in sizes)
    source = x.operands[0] if x.made_by(primitives.Reshape) and sizes != x.shape else x
    return source if sizes == source.shape else primitives.Reshape(sizes)(source)


def flatten(x: Value) -> Value:
    return reshape(x, [x.size])


def along(x: Value, axis: int, rank: int) -> Value:
    """A list, laid along one axis of a tensor of this rank."""
    return reshape(x, [x.size, *[1] * (rank - 1 - axis % rank)])


def transpose(x: Value, axes: Iterable[int]) -> Value:
    order = tuple(axis_of(x, axis) for axis in axes)
    return x if order == tuple(range(x.rank)) else primitives.Transpose(order)(x)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != axis_of(x, source)]
    order.insert(axis_of(x, destination), axis_of(x, source))
    return transpose(x, order)


def broadcast(x: Value, shape: Iterable[int]) -> Value:
    sizes = tuple(map(int, shape))
    return x if sizes == x.shape else primitives.Broadcast(sizes)(x)


def repeat(x: Value, counts: Sequence[int], *, each: bool) -> Value:
    """Along every axis, repeats each element in place, or else the whole."""
    if set(counts) <= {1}:
        return x
    pairs = [(size, count) if each else (count, size) for size, count in zip(x.shape, counts, strict=True)]
    spaced = reshape(x, [part for size in x.shape for part in ((size, 1) if each else (1, size))])
    return reshape(broadcast(spaced, [part for pair in pairs for part in pair]), map(math.prod, pairs))


def cut(x: Value, axis: int, start: int | None = None, stop: int | None = None, step: int = 1) -> Value:
    """As a Python slice does."""
    axis = axis_of(x, axis)
    places = range(x.shape[axis])[start:stop:step]
    if len(places) == 1:
        places = range(places[0], places[0] + 1)
    return x if places == range(x.shape[axis]) else primitives.Slice(axis, places)(x)


def at(x: Value, axis: int, place: int) -> Value:
    """One slice, without its axis."""
    axis = axis_of(x, axis)
    place = range(x.shape[axis])[place]
    return reshape(cut(x, axis, place, place + 1), x.shape[:axis] + x.shape[axis + 1 :])


def concat(parts: Sequence[Value], axis: int) -> Value:
    kept = [part for part in parts if part.size] or parts
    return kept[0] if len(kept) == 1 else primitives.Concat(axis_of(kept[0], axis))(*kept)


def pad(x: Value, before: Sequence[int], after: Sequence[int], fill: Number) -> Value:
    """A negative margin cuts."""
    first, last = (tuple(max(int(margin), 0) for margin in side) for side in (before, after))
    grown = primitives.Pad(first, last, fill)
    if not x.size:
        x = full(grown.result(x)[0], fill, x.dtype)
    elif any(first + last):
        x = grown(x)
    for axis, (start, end) in enumerate(zip(before, after, strict=True)):
        x = cut(x, axis, max(-start, 0), max(x.shape[axis] + min(end, 0), 0))
    return x


def take(x: Value, lists: Mapping[int, Value | np.ndarray]) -> Value:
    """Along each axis, the elements that its list names. Lists that are known become slices where they can."""
    left = {}
    for axis, indices in sorted(lists.items()):
        known = indices if isinstance(indices, np.ndarray) else indices.data
        if known is None:
            left[axis] = indices
            continue
        known = known.clip(0, max(x.shape[axis] - 1, 0)).astype(INT32)
        steps = np.unique(np.diff(known))
        if len(known) and len(steps) <= 1 and 0 not in steps:
            step = int(steps[0]) if len(steps) else 1
            stop = int(known[-1]) + step
            x = cut(x, axis, int(known[0]), stop if stop >= 0 else None, step)
        else:
            left[axis] = constant(known)
    return primitives.Take(tuple(left))(x, *left.values()) if left else x  # type: ignore[arg-type]


def look_up(table: Value, indices: Value) -> Value:
    """`indices` count through all the table's elements."""
    return primitives.LookUp()(flatten(table), indices)


def reduce(x: Value, combiner: Combiner, axes: Iterable[int], *, may_drop_nan: bool = False) -> Value:
    """The axes stay, with one element each."""
    long_axes = tuple(sorted({axis_of(x, axis) for axis in axes if x.shape[axis_of(x, axis)] != 1}))
    if x.dtype == BOOL:
        return functions.cast(reduce(x.convert(UINT8), combiner, long_axes), BOOL)
    primitive = primitives.Reduce(combiner, long_axes, may_drop_nan)
    if not x.size:
        return full(primitive.result(x)[0], combiner.start(x.dtype), x.dtype)
    return primitive(x) if long_axes else x


def total(x: Value, axes: Iterable[int]) -> Value:
    return reduce(x, Combiner.SUM, axes)


def mean(x: Value, axes: Iterable[int]) -> Value:
    axes = {axis_of(x, axis) for axis in axes}
    count = math.prod(x.shape[axis] for axis in axes)
    if count == 1:
        return x
    return total(x, axes) / (count if x.dtype.kind == "f" else count or 1)


def matmul(left: Value, right: Value) -> Value:
    """With numpy's rules for vectors."""
    rows = reshape(left, (1, *left.shape)) if left.rank == 1 else left
    columns = reshape(right, (*right.shape, 1)) if right.rank == 1 else right
    shape, dtype = primitives.MatMul().result(rows, columns)
    product = primitives.MatMul()(rows, columns) if rows.shape[-1] else full(shape, 0, dtype)
    return reshape(product, shape[:-2] + shape[-2:-1] * (left.rank > 1) + shape[-1:] * (right.rank > 1))


def as_rows(x: Value, axis: int) -> Value:
    """Every line along an axis, as the rows of a matrix."""
    moved = move_axis(x, axis, -1)
    return reshape(moved, (math.prod(moved.shape[:-1]), moved.shape[-1]))


def from_rows(rows: Value, like: Value, axis: int) -> Value:
    """Undoes `as_rows(like, axis)`, for rows of any length."""
    others = [size for other, size in enumerate(like.shape) if other != axis_of(like, axis)]
    return move_axis(reshape(rows, (*others, rows.shape[1])), -1, axis)
