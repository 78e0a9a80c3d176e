"""Operators that keep as many rows as the data decides. Finding more than `capacity` fails a check."""

import math

import numpy as np

from ...formats.manifest import Trouble
from ..ir import checks, functions, integers, primitives, ragged, tensors
from ..ir.combiner import Combiner
from ..ir.detection import Suppress
from ..ir.dtypes import BOOL, FLOAT, INT32, INT64, Unsupported
from ..ir.graph import Value, constant
from ..ir.ragged import Tensor
from .registry import operator

MOST_WITHOUT_CAPACITY = 1 << 20


def _rows_of(counts: Value, most: int, capacity: int | None) -> tuple[Value, Value, Value]:
    """Each of a list's items owns some rows of a result. Gives each row's owner, its place there, and the length."""
    if counts.data is not None:
        most = capacity = int(counts.array().sum())
    if capacity is None and most > MOST_WITHOUT_CAPACITY:
        raise Unsupported(f"could find {most} rows", remedy="Give the most that you expect as `capacity`.")
    room = min(most, capacity or most)
    if not room:
        return constant([], INT32), constant([], INT32), constant(0, INT64)
    ends = tensors.flatten(primitives.Accumulate(Combiner.SUM)(tensors.reshape(counts, (1, -1))))
    found = integers.promise(tensors.at(ends, 0, -1).convert(INT64), 0, most)
    checks.fail_if(found > room, Trouble.CAPACITY, room)
    # A binary search for the first item that ends after the row.
    rows, owners = tensors.count_up([room], 0), tensors.full([room], 0, INT32)
    for bit in reversed(range((counts.size - 1).bit_length())):
        is_later = tensors.look_up(ends, owners + ((1 << bit) - 1)) <= rows
        owners = is_later.select(owners + (1 << bit), owners)
    length = functions.at_most(found, room)
    # The filling lets a back end stop its search at the length.
    owners = ragged.Ragged(functions.at_most(owners, counts.size - 1), {0: length}).filled(0)
    places = rows - (tensors.look_up(ends, owners) - tensors.look_up(counts, owners))
    return owners, places, length


def true_places(flags: Value, capacity: int | None) -> tuple[Value, Value]:
    places, _, length = _rows_of(tensors.flatten(functions.cast(flags, BOOL)).convert(INT32), flags.size, capacity)
    return places, length


@operator("NonZero")
def non_zero(x: Value, *, capacity: int | None) -> Tensor:
    """As in onnxruntime, a scalar counts as a list of one."""
    (places, length), shape = true_places(x, capacity), x.shape or (1,)
    strides, sizes = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], np.maximum(shape, 1).tolist()
    coordinates = [
        tensors.reshape(places / max(stride, 1) % size, (1, places.size)) for stride, size in zip(strides, sizes)
    ]
    return ragged.of(tensors.concat(coordinates, 0).convert(INT64), {1: length})


@operator("Compress")
def compress(x: Value, condition: Value, *, capacity: int | None, axis: int | None = None) -> Tensor:
    x = tensors.flatten(x) if axis is None else x
    axis = tensors.axis_of(x, axis or 0)
    places, length = true_places(tensors.cut(condition, 0, 0, x.shape[axis]), capacity)
    return ragged.of(tensors.take(x, {axis: places}), {axis: length})


def ordered_corners(boxes: Value, *, is_centred: bool) -> Value:
    """The low ends of both axes, and then the high ones."""
    first, second = tensors.cut(boxes, 2, 0, 2), tensors.cut(boxes, 2, 2, 4)
    if is_centred:
        return tensors.concat([first - second * 0.5, first + second * 0.5], 2)
    return tensors.concat([functions.at_most(first, second), functions.at_least(first, second)], 2)


@operator("NonMaxSuppression")
def suppress(
    boxes: Value,
    scores: Value,
    most_per_class: Value | None = None,
    most_overlap: Value | None = None,
    threshold: Value | None = None,
    *,
    center_point_box: int,
    capacity: int | None,
) -> Tensor:
    batches, classes, count = scores.shape
    if boxes.shape != (batches, count, 4):
        raise ValueError("its boxes do not match its scores")
    limit = tensors.reshape(most_per_class, ()) if most_per_class and most_per_class.size else constant(0, INT64)
    most = min(max(integers.one(limit).high, 0), count)
    if not most * scores.size:
        return constant(np.zeros((0, 3), INT64))
    scores = scores.convert(FLOAT)
    if not (threshold and threshold.size):
        scores, threshold = functions.at_least(scores, float(np.finfo(FLOAT).min)), constant(-np.inf)
    settings = (tensors.reshape(x, (1,)).convert(FLOAT) for x in (most_overlap or constant(0.0), threshold))
    # One more than fits is enough to show an overflow.
    each = most if capacity is None or scores.data is not None else min(most, capacity + 1)
    kept = Suppress(each)(ordered_corners(boxes.convert(FLOAT), is_centred=bool(center_point_box)), scores, *settings)
    counts = tensors.flatten(tensors.total((kept >= 0).convert(INT32), [1]))
    counts = functions.at_most(counts, functions.clamp(limit, 0, each).convert(INT32))
    owners, places, length = _rows_of(counts, batches * classes * each, capacity)
    columns = [owners / classes, owners % classes, tensors.look_up(kept, owners * each + places)]
    return ragged.of(tensors.concat([tensors.along(x, 0, 2) for x in columns], 1).convert(INT64), {0: length})
