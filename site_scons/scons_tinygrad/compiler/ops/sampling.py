"""Operators that read an image at coordinates from data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..ir import functions, taps, tensors
from ..ir.combiner import Combiner
from ..ir.detection import PoolRegions
from ..ir.dtypes import DOUBLE, FLOAT, INT32, Unsupported
from ..ir.graph import Value, constant
from ..ir.taps import Tap
from .indexing import in_range
from .registry import MICROSOFT, operator
from .windows import Placement, conv, size_of_kernel, tap_places

_CHANNELS_OF_A_VECTOR = 8
_TAPS = {"nearest": taps.nearest, "linear": taps.linear, "cubic": taps.cubic}


def _real(x: Value) -> Value:
    return x if x.dtype == DOUBLE else x.convert(FLOAT)


def _strides(sides: Sequence[int]) -> list[int]:
    return [math.prod(sides[axis + 1 :]) for axis in range(len(sides))]


def _planes(image: Value, shape: Sequence[int]) -> Value:
    """Where each channel of each batch starts."""
    return constant(np.arange(math.prod(image.shape[:2]), dtype=INT32).reshape(shape) * math.prod(image.shape[2:]))


def _padded(tap: Tap, side: int, mode: str, *, align_corners: bool) -> Tap:
    if mode == "zeros":
        return taps.among_zeros(tap, side)
    if mode == "border" or side == 1:
        return replace(tap, place=functions.clamp(tap.place, 0, side - 1))
    # The mirrors stand on the outer pixels, or else just outside them.
    gap = 0 if align_corners else 1
    period = 2 * (side - 1 + gap)
    place = (tap.place < 0).select(-gap - tap.place, tap.place) % period
    return replace(tap, place=(place < side).select(place, period - gap - place))


@operator("GridSample", domains=("", MICROSOFT))
def grid_sample(
    image: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    (batch, channels, *sides), kind = image.shape, mode.removeprefix("bi")
    if kind not in _TAPS or padding_mode not in ("zeros", "border", "reflection"):
        raise Unsupported(f"has the modes {mode!r} and {padding_mode!r}")
    if (grid.rank, grid.shape[0], grid.shape[-1]) != (image.rank, batch, len(sides)):
        raise ValueError("its grid does not suit its image")
    count, by_rows = math.prod(grid.shape[1:-1]), channels >= _CHANNELS_OF_A_VECTOR
    by_rows &= count * len(_TAPS[kind](constant(0.0))) ** len(sides) >= math.prod(sides)  # worth a transpose
    listed = (batch * count, 1) if by_rows else (batch, 1, count)
    points, axes = tensors.reshape(_real(grid), (*listed, len(sides))), []
    for axis, (side, stride) in enumerate(zip(sides, _strides(sides))):
        from_edge = tensors.at(points, -1, -1 - axis) + 1  # x comes first
        coordinates = from_edge * 0.5 * (side - 1) if align_corners else (from_edge * side - 1) * 0.5
        found = _TAPS[kind](coordinates)
        axes.append(([_padded(tap, side, padding_mode, align_corners=bool(align_corners)) for tap in found], stride))
    if by_rows:
        pixels = tensors.reshape(tensors.move_axis(image, 1, -1), (-1, channels))
        starts = np.arange(batch, dtype=INT32).repeat(count if batch > 1 else 1)[:, None] * math.prod(sides)
        rows = taps.blended(pixels, constant(starts), axes, by_rows=True)
        result = tensors.move_axis(tensors.reshape(rows, (batch, count, channels)), 2, 1)
    else:
        result = taps.blended(image, _planes(image, (batch, channels, 1)), axes)
    return tensors.reshape(functions.cast(result, image.dtype), (batch, channels, *grid.shape[1:-1]))


@operator("DeformConv")
def deformable_conv(
    image: Value,
    weights: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    group: int,
    offset_group: int,
    kernel_shape: Sequence[int] = (),
    **placement: Any,
) -> Value:
    """What each tap reads becomes a channel, for a convolution of one pixel."""
    (batch, channels, *sides), size = image.shape, size_of_kernel(weights, kernel_shape)
    window = Placement(**placement).window(image, size)
    extent, rank, axes = window.extent(image.shape), len(sides), []
    by_tap = (batch, offset_group, 1, math.prod(size))
    shifts = tensors.reshape(_real(offsets), (*by_tap, rank, *extent))
    for axis, (side, stride, places) in enumerate(zip(sides, _strides(sides), tap_places(image, window))):
        along_axis = [count if other == axis else 1 for other, count in enumerate(extent)]
        usual = places.T[np.indices(size)[axis].reshape(-1)].reshape(-1, *along_axis)
        coordinates = tensors.at(shifts, 4, axis) + constant(usual, shifts.dtype)
        axes.append(([taps.among_zeros(tap, side) for tap in taps.linear(coordinates)], stride))
    read = taps.blended(image, _planes(image, (batch, offset_group, -1, 1, *[1] * rank)), axes)
    if mask:
        read = read * tensors.reshape(mask, (*by_tap, *extent)).convert(read.dtype)
    columns = tensors.reshape(read.convert(image.dtype), (batch, channels * math.prod(size), *extent))
    return conv(columns, tensors.reshape(weights, (weights.shape[0], -1, *[1] * rank)), bias, group=group)


@operator("RoiAlign", in_float32=True)
def align_regions(
    image: Value,
    boxes: Value,
    batches: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    is_centred, bins = coordinate_transformation_mode == "half_pixel", (output_height, output_width)
    corners = tensors.take(boxes, {1: np.array([1, 0, 3, 2])}) * spatial_scale - 0.5 * is_centred
    starts = tensors.cut(corners, 1, 0, 2)
    sizes = tensors.cut(corners, 1, 2, 4) - starts
    sizes = (sizes if is_centred else functions.at_least(sizes, 1)) / constant(bins, boxes.dtype)
    pool = PoolRegions(bins, max(sampling_ratio, 0), Combiner.SUM if mode == "avg" else Combiner.MAXIMUM)
    pooled = pool(tensors.move_axis(image, 1, 3), tensors.concat([starts, sizes], 1), batches)
    if (is_valid := in_range(batches, 0, image.shape[0] - 1)).data is None:
        pooled = tensors.along(is_valid, 0, 4).select(pooled, math.nan)
    return tensors.move_axis(pooled, 3, 1)
