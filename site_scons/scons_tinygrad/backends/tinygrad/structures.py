"""Every primitive but Elementwise, on Tensors."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...compiler.ir import dtypes, primitives
from ...compiler.ir.primitives import Combiner, Window
from ...runtime.tensor_bridge import bridge
from . import documented

LONGEST_UNSPLIT = 32767  # tinygrad splits a longer reduction in two
_STRETCH = 1024
_MOST_JOINED = 16  # each part is an argument of the kernel, and a branch in it


def _dtype(x: Any) -> np.dtype:
    return np.dtype(bridge().describe(x)[1])


def concat(parts: Sequence[Any], axis: int) -> Any:
    while len(parts) > _MOST_JOINED:
        parts = [
            concat(parts[first : first + _MOST_JOINED], axis).contiguous()
            for first in range(0, len(parts), _MOST_JOINED)
        ]
    return parts[0].cat(*parts[1:], dim=axis) if parts[1:] else parts[0]


def take_known(x: Any, axis: int, indices: np.ndarray) -> Any | None:
    """As views, if the indices repeat each element alike, or form a few straight runs."""
    times = len(indices) // x.shape[axis]
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(times)):
        return x.repeat_interleave(times, axis)
    runs: list[range] = []
    for index in indices.tolist():
        last = runs[-1] if runs else range(0)
        step = index - last[-1] if len(last) == 1 else last.step
        if last and step in (1, -1) and index == last[-1] + step:
            runs[-1] = range(last.start, index + step, step)
        elif len(runs) == _MOST_JOINED:
            return None
        else:
            runs.append(range(index, index + 1))
    return concat([x[primitives.Slice(axis, run).index] for run in runs], axis)


def take(x: Any, axis: int, indices: Any) -> Any:
    return x[(*[slice(None)] * axis, indices.clip(0, x.shape[axis] - 1).cast(documented.dtypes.int32))]


def _ordered_bits(bits: Any) -> Any:
    """Maps a float's bits to an integer in the floats' order, and back."""
    return (bits < 0).where(bits ^ dtypes.extremes(_dtype(bits))[1], bits)


def _keeping_nan(find_largest: Callable[[Any], Any], x: Any) -> Any:
    """A device's own maximum may drop a NaN, so floats are compared as integers, among which it is the largest."""
    if not x.is_floating_point():
        return find_largest(x)
    wide = x.float() if _dtype(x) == dtypes.HALF else x
    signed = dtypes.signed_like(_dtype(wide))
    keys = (wide != wide).where(dtypes.extremes(signed)[1], _ordered_bits(wide.bitcast(documented.dtype_for(signed))))
    return _ordered_bits(find_largest(keys)).bitcast(wide.dtype).cast(x.dtype)


def _largest(x: Any, axes: tuple[int, ...], *, may_drop_nan: bool) -> Any:
    return x.max(axes, keepdim=True) if may_drop_nan else _keeping_nan(lambda keys: keys.max(axes, keepdim=True), x)


def _sum(x: Any, axes: tuple[int, ...]) -> Any:
    count = math.prod(x.shape[axis] for axis in axes)
    if count <= LONGEST_UNSPLIT or not x.is_floating_point():
        return x.sum(axes, keepdim=True).cast(x.dtype)
    # In stretches, since one running sum would drift.
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows = x.permute([*kept, *axes]).reshape(-1, count).pad(((0, 0), (0, -count % _STRETCH)))
    stretches = rows.reshape(rows.shape[0], -1, _STRETCH).sum(2).contiguous()
    return _sum(stretches, (1,)).reshape([1 if axis in axes else size for axis, size in enumerate(x.shape)])


def combine(x: Any, combiner: Combiner, axes: tuple[int, ...], *, may_drop_nan: bool = False) -> Any:
    if combiner is Combiner.SUM:
        return _sum(x, axes)
    if combiner is Combiner.PRODUCT:
        return x.prod(axes, keepdim=True).cast(x.dtype)
    if combiner is Combiner.MAXIMUM:
        return _largest(x, axes, may_drop_nan=may_drop_nan)
    if x.is_floating_point():
        return -_largest(-x, axes, may_drop_nan=may_drop_nan)
    return ~_largest(~x, axes, may_drop_nan=True)


def _scatter(scatter: primitives.Scatter, data: Any, indices: Any, updates: Any) -> Any:
    """Each row looks through all the indices for its own, so nothing is written twice, nor into the data."""
    (rows, _), count = data.shape, indices.shape[0]
    is_aimed = indices.contiguous().reshape(1, count) == documented.count_up(rows, data.device).reshape(rows, 1)
    if scatter.combiner is None:
        last = is_aimed.where(documented.count_up(count, data.device), -1).max(1).contiguous()
        return (last >= 0).reshape(rows, 1).where(take(updates.contiguous(), 0, last), data)
    terms = is_aimed.unsqueeze(2).where(updates.contiguous(), scatter.combiner.start(_dtype(data))).cast(data.dtype)
    both = data.unsqueeze(1).cat(combine(terms, scatter.combiner, (1,)).contiguous(), dim=1)
    return combine(both.contiguous(), scatter.combiner, (1,)).squeeze(1)


def _rank(rank: primitives.Rank, rows: Any) -> Any:
    """Each element counts those that come before it."""
    rows, places = rows.contiguous(), documented.count_up(rows.shape[1], rows.device)
    own, other = rows.unsqueeze(2), rows.unsqueeze(1)
    is_before = (other < own) | ((other == own) & (places.reshape(1, -1) < places.reshape(-1, 1)))
    ranks = is_before.cast(documented.dtypes.int32).sum(2).contiguous()
    is_wanted = ranks.unsqueeze(1) == documented.count_up(rank.count, rows.device).reshape(-1, 1)
    return is_wanted.where(places, 0).max(2).cast(documented.dtypes.int64)


def _accumulate(accumulate: primitives.Accumulate, rows: Any) -> Any:
    rows = rows.contiguous()
    return (rows.cumsum(1) if accumulate.combiner is Combiner.SUM else rows.cumprod(1)).cast(rows.dtype)


def _images_if(suits: bool) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if suits else documented.without_images()


def _matmul(product: primitives.MatMul, left: Any, right: Any) -> Any:
    if right.ndim > 2:
        stacks = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        left, right = (x.expand(*stacks, *x.shape[-2:]) for x in (left, right))
    with _images_if(_dtype(left) == dtypes.FLOAT and not product.keeps_floats):
        return left.matmul(right, dtype=documented.dtypes.float) if product.widens else (left @ right).cast(left.dtype)


def _margins(window: Window) -> list[int]:
    """From the last axis to the first."""
    return [margin for pair in reversed(list(zip(window.before, window.after))) for margin in pair]


def _conv(conv: primitives.Conv, image: Any, weights: Any) -> Any:
    window, is_line = conv.window.in_two_dimensions(), image.ndim == 3
    wide = documented.dtypes.float if conv.widens else None
    if is_line:
        image, weights = image.unsqueeze(2), weights.unsqueeze(2)
    with _images_if(_dtype(image) == dtypes.FLOAT and image.ndim == 4 and not conv.keeps_floats):
        result = image.conv2d(weights, None, conv.groups, window.strides, window.dilations, _margins(window), wide)
    return (result.squeeze(2) if is_line else result).cast(wide or image.dtype)


def _pool(pool: primitives.Pool, image: Any) -> Any:
    window = pool.window
    padded = image.pad(_margins(window), value=pool.combiner.start(_dtype(image)))
    if pool.combiner is Combiner.MAXIMUM:
        return _keeping_nan(lambda keys: keys.max_pool2d(window.size, window.strides, window.dilations), padded)
    return padded.avg_pool2d(window.size, window.strides, window.dilations) * math.prod(window.size)


WRITERS: dict[Any, Callable[..., Any]] = {
    primitives.Reshape: lambda reshape, x: x.reshape(reshape.shape),
    primitives.Transpose: lambda transpose, x: x.permute(transpose.axes),
    primitives.Broadcast: lambda broadcast, x: x.expand(broadcast.shape),
    primitives.Slice: lambda cut, x: x[cut.index],
    primitives.Concat: lambda joined, *parts: concat(parts, joined.axis),
    primitives.Pad: lambda pad, x: x.pad(tuple(zip(pad.before, pad.after)), value=pad.fill),
    primitives.LookUp: lambda _, table, indices: take(table, 0, indices.reshape(-1)).reshape(indices.shape),
    primitives.Scatter: _scatter,
    primitives.Reduce: lambda reduce, x: combine(x, reduce.combiner, reduce.axes, may_drop_nan=reduce.may_drop_nan),
    primitives.Accumulate: _accumulate,
    primitives.Rank: _rank,
    primitives.MatMul: _matmul,
    primitives.Conv: _conv,
    primitives.Pool: _pool,
}
