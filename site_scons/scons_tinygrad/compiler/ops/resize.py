"""Resize, one axis at a time. Coordinates are worked out in float32, as onnxruntime does, so that ties fall alike."""

import functools
import math
import operator as python
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import dtypes, functions, tensors
from ..ir.dtypes import FLOAT, Unsupported
from ..ir.graph import Value, constant
from .registry import operator

_HALF = np.float32(0.5)


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: np.float32
    region: tuple[float, float]

    def coordinates(self, mode: str) -> np.ndarray:
        """In the source, of each element of the result."""
        places, last = np.arange(self.new, dtype=np.float32), np.float32(self.old - 1)
        centres = (places + _HALF) / self.scale - _HALF
        if mode == "half_pixel" or (mode == "pytorch_half_pixel" and self.new > 1):
            return centres
        if mode == "half_pixel_symmetric":
            return centres + np.float32(self.old / 2) * (1 - np.float32(self.new) / (self.scale * np.float32(self.old)))
        if mode in ("asymmetric", "pytorch_half_pixel"):
            return places / self.scale
        if mode == "tf_half_pixel_for_nn":
            return (places + _HALF) / self.scale
        if mode == "align_corners":
            return places * last / np.float32(max(self.new - 1, 1))
        if mode != "tf_crop_and_resize":
            raise Unsupported(f"has the coordinates {mode!r}")
        start, end = map(np.float32, self.region)
        if self.new == 1:
            return np.array([_HALF * (start + end) * last])
        return start * last + places * (end - start) * last / np.float32(self.new - 1)


def _nearest(coordinates: np.ndarray, mode: str) -> np.ndarray:
    below = np.floor(coordinates)
    fraction = coordinates - below
    goes_up = {"floor": fraction > 1, "ceil": fraction > 0, "round_prefer_floor": fraction > 0.5}
    return (below + goes_up.get(mode, fraction >= 0.5)).astype(np.int64)


def _taps(
    axis: _Axis, coordinates: np.ndarray, cubic: float | None, *, antialias: bool, exclude_outside: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Each tap's places and weights. To shrink without aliasing, the filter is stretched."""
    stretch = min(float(axis.scale), 1) if antialias else 1
    reach = math.ceil((1 if cubic is None else 2) / stretch)
    places = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    apart = np.abs(places - coordinates.astype(np.float64)) * stretch
    if cubic is None:
        weights = np.maximum(1 - apart, 0)
    else:
        near, far = ((cubic + 2) * apart - (cubic + 3)) * apart**2 + 1, cubic * (((apart - 5) * apart + 8) * apart - 4)
        weights = np.where(apart <= 1, near, np.where(apart < 2, far, 0))
    if exclude_outside:
        weights = weights * ((places >= 0) & (places < axis.old))
    sums = weights.sum(0)
    return places.clip(0, axis.old - 1), weights / np.where(sums, sums, 1)


def _axes(
    x: Value, named: Sequence[int], roi: Sequence[float], scales: Sequence[float], sizes: Sequence[int], policy: str
) -> dict[int, _Axis]:
    old = np.array([x.shape[axis] for axis in named], np.float32)
    if sizes:
        factors = np.array(sizes, np.float32) / old
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            sizes = np.floor(factors * old + _HALF).astype(int).tolist()
    else:
        factors = np.array(scales, np.float32)
        sizes = (factors * old).astype(int).tolist()
    regions = zip(roi[: len(named)], roi[len(named) :]) if roi else [(0.0, 1.0)] * len(named)
    return {
        axis: _Axis(x.shape[axis], size, factor, region)
        for axis, size, factor, region in zip(named, sizes, factors, regions, strict=True)
    }


@operator("Resize", since=11, fixed=["roi", "scales", "sizes"])
def resize(
    x: Value,
    roi: Sequence[float] | None = None,
    scales: Sequence[float] | None = None,
    sizes: Sequence[int] | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str,
    nearest_mode: str,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Value:
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    named = [tensors.axis_of(x, axis) for axis in axes or range(x.rank)]
    found = _axes(x, named, roi if roi and crops else (), scales or (), sizes or (), keep_aspect_ratio_policy)
    found = {number: axis for number, axis in found.items() if axis.scale != 1 or axis.region != (0, 1)}
    coordinates = {number: axis.coordinates(coordinate_transformation_mode) for number, axis in found.items()}
    if mode == "nearest":
        result = tensors.take(x, {number: _nearest(places, nearest_mode) for number, places in coordinates.items()})
    else:
        result = x if x.dtype.kind == "f" else x.convert(FLOAT)
        for number, axis in found.items():
            cubic = cubic_coeff_a if mode == "cubic" else None
            taps = _taps(
                axis, coordinates[number], cubic, antialias=bool(antialias), exclude_outside=bool(exclude_outside)
            )
            terms = [
                tensors.take(result, {number: places}) * tensors.along(constant(weights, result.dtype), number, x.rank)
                for places, weights in zip(*taps)
            ]
            result = functools.reduce(python.add, terms)
        if x.dtype.kind != "f":
            result = functions.cast(functions.clamp(result, *map(float, dtypes.extremes(x.dtype))), x.dtype)
    for number, places in coordinates.items() if crops else ():
        is_outside = tensors.along(constant((places < 0) | (places > x.shape[number] - 1)), number, x.rank)
        result = is_outside.select(np.array(extrapolation_value, x.dtype).item(), result)
    return result


@operator("Resize", "Upsample", fixed=["scales"])
def old_resize(x: Value, scales: Sequence[float], *, mode: str) -> Value:
    """It takes no region. The nearest element is the one before when it enlarges, and the one after when it shrinks."""
    for rounding, part in (("floor", np.maximum(scales, 1)), ("ceil", np.minimum(scales, 1))):
        x = resize(
            x, None, part.tolist(), mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=rounding
        )
    return x


@operator("AffineGrid", fixed=["size"], in_float32=True)
def affine_grid(theta: Value, size: Sequence[int], *, align_corners: int) -> Value:
    """ONNX's own definition of it loses a batch of one."""
    batch, _, *sides = size
    lines = [np.linspace(-1, 1, side) if align_corners else (2 * np.arange(side) + 1) / side - 1 for side in sides]
    coordinates = np.meshgrid(*lines, indexing="ij")[::-1]  # x comes first
    points = np.stack([*coordinates, np.ones(sides)], axis=-1).reshape(-1, len(sides) + 1)
    moved = tensors.matmul(constant(points, theta.dtype), tensors.move_axis(theta, 1, 2))
    return tensors.reshape(moved, (batch, *sides, len(sides)))
