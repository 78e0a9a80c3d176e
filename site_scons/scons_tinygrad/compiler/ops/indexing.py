"""Operators whose indices may come from data.

One that is out of range fails a check, which a loader or a library makes an error of. It never reaches outside its
tensor: it reads NaN, or 0 for integers, and writes nothing.
"""

import functools
import math
import operator as python
from collections.abc import Sequence

import numpy as np

from ..ir import bounds, checks, functions, primitives, tensors
from ..ir.dtypes import BOOL, INT32, INT64, Unsupported
from ..ir.graph import Value, constant
from ..ir.nan_casts import not_from_nan
from ..ir.primitives import Combiner
from ..ir.tensors import axis_of
from .registry import MACHINE_LEARNING, operator

_COMBINERS = {
    "none": None,
    "add": Combiner.SUM,
    "mul": Combiner.PRODUCT,
    "max": Combiner.MAXIMUM,
    "min": Combiner.MINIMUM,
}


def in_range(indices: Value, low: int, high: int) -> Value:
    """Returns whether each index is from `low` to `high`. Unless that can be proved, each call checks it."""
    if indices.data is None and bounds.of(indices).are_within(low, high):
        return tensors.full(indices.shape, True, BOOL)
    is_valid = not_from_nan(indices, (indices >= low) & (indices <= high))
    if is_valid.data is not None and not is_valid.data.all():
        raise ValueError(f"one of its indices is outside a length of {high + 1}")
    checks.fail_unless_in_range(is_valid)
    return is_valid


def _resolved(indices: Value, size: int) -> tuple[Value, Value]:
    """Indices from 0 to the size, as int32, and whether each was in range."""
    is_valid = in_range(indices, -size, size - 1)
    within = (indices if is_valid.data is not None else is_valid.select(indices, 0)).convert(INT32)
    is_from_the_start = within.data is None and bounds.of(within).low.min() >= 0
    return within if is_from_the_start else (within < 0).select(within + size, within), is_valid


def _flat_places(coordinates: Sequence[Value], shape: Sequence[int]) -> Value:
    terms = (coordinate * math.prod(shape[axis + 1 :]) for axis, coordinate in enumerate(coordinates))
    return functools.reduce(python.add, terms)


def _where_valid(is_valid: Value, found: Value) -> Value:
    return found if is_valid.data is not None else is_valid.select(found, math.nan if found.dtype.kind == "f" else 0)


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    axis = axis_of(x, axis)
    places, is_valid = _resolved(tensors.flatten(indices), x.shape[axis])
    found = _where_valid(tensors.along(is_valid, axis, x.rank), tensors.take(x, {axis: places}))
    return tensors.reshape(found, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


@operator("ArrayFeatureExtractor", domains=(MACHINE_LEARNING,))
def last_axis_gather(x: Value, indices: Value) -> Value:
    return gather(tensors.reshape(x, (1, -1)) if x.rank == 1 else x, tensors.flatten(indices), axis=-1)


def _element_places(x: Value, indices: Value, axis: int) -> tuple[Value, Value]:
    axis = axis_of(x, axis)
    if indices.rank != x.rank or any(indices.shape[other] > x.shape[other] for other in range(x.rank) if other != axis):
        raise ValueError("its indices do not fit")
    places, is_valid = _resolved(indices, x.shape[axis])
    coordinates = [places if other == axis else tensors.count_up(indices.shape, other) for other in range(x.rank)]
    return _flat_places(coordinates, x.shape), is_valid


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    places, is_valid = _element_places(x, indices, axis)
    return _where_valid(is_valid, tensors.look_up(x, places))


def _row_places(x: Value, indices: Value, batch_axes: int) -> tuple[Value, Value, Value]:
    """The tensor as a matrix with one row for each tuple of coordinates, the rows named, and which are valid."""
    depth = batch_axes + indices.shape[-1]
    pairs = [_resolved(tensors.at(indices, -1, axis - batch_axes), x.shape[axis]) for axis in range(batch_axes, depth)]
    batches = [tensors.count_up(indices.shape[:-1], axis) for axis in range(batch_axes)]
    places = _flat_places([*batches, *(place for place, _ in pairs)], x.shape[:depth])
    is_valid = functools.reduce(python.and_, (valid for _, valid in pairs))
    rows = tensors.reshape(x, (math.prod(x.shape[:depth]), math.prod(x.shape[depth:])))
    return rows, tensors.flatten(places), tensors.flatten(is_valid)


@operator("GatherND")
def gather_rows(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    rows, places, is_valid = _row_places(x, indices, batch_dims)
    found = _where_valid(tensors.along(is_valid, 0, 2), tensors.take(rows, {0: places}))
    return tensors.reshape(found, (*indices.shape[:-1], *x.shape[batch_dims + indices.shape[-1] :]))


def scatter(rows: Value, places: Value, is_valid: Value, updates: Value, reduction: str = "none") -> Value:
    if reduction not in _COMBINERS:
        raise Unsupported(f"has the reduction {reduction!r}")
    if not places.size:
        return rows
    updates = tensors.reshape(updates, (places.size, rows.shape[1]))
    places = tensors.flatten(places if is_valid.data is not None else is_valid.select(places, -1))
    if places.data is None or _COMBINERS[reduction]:
        return primitives.Scatter(_COMBINERS[reduction])(rows, places, updates)
    # Known places make it a choice, for each row, between the old one and an update.
    writers = np.full(rows.shape[0], -1)
    writers[places.data] = np.arange(places.size)
    return constant(writers[:, None] >= 0).select(tensors.take(updates, {0: writers}), rows)


@operator("ScatterND")
def scatter_rows(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return tensors.reshape(scatter(*_row_places(x, indices, 0), updates, reduction), x.shape)


@operator("ScatterElements", "Scatter")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    column = tensors.reshape(x, (x.size, 1))
    return tensors.reshape(scatter(column, *_element_places(x, indices, axis), updates, reduction), x.shape)


@operator("TensorScatter")
def write_cache(cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> Value:
    axis, length = axis_of(cache, axis), cache.shape[axis]
    start = tensors.along(starts, 0, cache.rank) if starts else constant(0, INT64)
    source = tensors.count_up(cache.shape, axis, INT64) - start
    if mode == "circular":
        in_range(start, 0, int(np.iinfo(INT64).max))
        source = (source % length + length) % length
    else:
        in_range(start, 0, length - update.shape[axis])
    is_new = (source >= 0) & (source < update.shape[axis])
    places = tensors.broadcast(functions.clamp(source, 0, update.shape[axis] - 1), cache.shape)
    return is_new.select(gather_elements(update, places, axis=axis), cache)


@operator("MaxUnpool", fixed=["output_shape"])
def max_unpool(
    x: Value,
    indices: Value,
    output_shape: Sequence[int] | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    rank = len(kernel_shape)
    pads, strides = pads or [0] * 2 * rank, strides or [1] * rank
    sides = zip(x.shape[2:], strides, kernel_shape, pads, pads[rank:])
    shape = (*x.shape[:2], *((side - 1) * stride + size - first - last for side, stride, size, first, last in sides))
    zeros = tensors.full((math.prod(output_shape or shape), 1), 0, x.dtype)
    return tensors.reshape(scatter(zeros, *_resolved(indices, zeros.size), x), output_shape or shape)


@operator("OneHot", fixed=["depth"])
def one_hot(indices: Value, depth: float | list[float], values: Value, *, axis: int) -> Value:
    axis, count = axis_of(indices, axis, extra=1), int(np.ravel(depth)[0])
    chosen = tensors.reshape(functions.cast(indices, INT64), (*indices.shape[:axis], 1, *indices.shape[axis:]))
    places = tensors.along(constant(np.arange(count, dtype=INT64)), axis, chosen.rank)
    is_hot = (chosen < 0).select(chosen + count, chosen).equals(places)
    return is_hot.select(tensors.at(values, 0, 1), tensors.at(values, 0, 0))
