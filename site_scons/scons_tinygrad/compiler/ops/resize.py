"""Resize, one axis at a time.

Coordinates are worked out in float32, as onnxruntime does, so that ties fall alike. Only to interpolate float64 are
they float64.
"""

import functools
import math
import operator as python
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import dtypes, formulas, functions, tensors
from ..ir.dtypes import DOUBLE, FLOAT, Unsupported
from ..ir.graph import Value, constant
from .registry import operator

_HALF = np.float32(0.5)
_OLD_NEAREST = "before opset 11"  # the element before when it enlarges, and the one after when it shrinks


@dataclass(frozen=True)
class _Axis:
    old: int
    new: int
    scale: np.floating  # its type is that of the coordinates
    region: tuple[float, float]

    def coordinates(self, mode: str) -> np.ndarray:
        """In the source, of each element of the result."""
        real = type(self.scale)
        places, last = np.arange(self.new, dtype=real), real(self.old - 1)
        centres = (places + _HALF) / self.scale - _HALF
        if mode == "half_pixel" or (mode == "pytorch_half_pixel" and self.new > 1):
            return centres
        if mode == "half_pixel_symmetric":
            return centres + real(self.old / 2) * (1 - real(self.new) / (self.scale * real(self.old)))
        if mode in ("asymmetric", "pytorch_half_pixel"):
            return places / self.scale
        if mode == "tf_half_pixel_for_nn":
            return (places + _HALF) / self.scale
        if mode == "align_corners":
            return places * last / real(max(self.new - 1, 1))
        if mode != "tf_crop_and_resize":
            raise Unsupported(f"has the coordinates {mode!r}")
        start, end = map(real, self.region)
        if self.new == 1:
            return np.array([_HALF * (start + end) * last])
        return start * last + places * (end - start) * last / real(self.new - 1)


def _nearest(axis: _Axis, coordinates: np.ndarray, mode: str) -> np.ndarray:
    if mode == _OLD_NEAREST:
        mode = "ceil" if axis.scale < 1 else "floor"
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
    x: Value,
    named: Sequence[int],
    roi: Sequence[float],
    scales: Sequence[float],
    sizes: Sequence[int],
    policy: str,
    real: np.dtype,
) -> dict[int, _Axis]:
    old = np.array([x.shape[axis] for axis in named], real)
    if sizes:
        factors = np.array(sizes, real) / old
        if policy != "stretch":
            factors[:] = factors.min() if policy == "not_larger" else factors.max()
            sizes = np.floor(factors * old + _HALF).astype(int).tolist()
    else:
        factors = np.array(scales, real)
        sizes = (factors * old).astype(FLOAT).astype(int).tolist()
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
    real = DOUBLE if x.dtype == DOUBLE and mode != "nearest" else FLOAT
    found = _axes(x, named, roi if roi and crops else (), scales or (), sizes or (), keep_aspect_ratio_policy, real)
    if not crops and all(axis.new == axis.old for axis in found.values()):
        return x  # as in onnxruntime and PyTorch, even if a scale is a little over 1
    found = {number: axis for number, axis in found.items() if axis.scale != 1 or axis.region != (0, 1)}
    coordinates = {number: axis.coordinates(coordinate_transformation_mode) for number, axis in found.items()}
    if mode == "nearest":
        result = tensors.take(
            x, {number: _nearest(found[number], places, nearest_mode) for number, places in coordinates.items()}
        )
    else:
        result = x.convert(real)  # as halves, the weights would not add up to 1
        shrinking = [number for number, axis in found.items() if axis.new <= axis.old]
        # Along the last axis each element is fetched alone, so that comes when the picture is smallest.
        for number in (*shrinking, *sorted(found.keys() - shrinking, reverse=True)):
            axis = found[number]
            cubic = cubic_coeff_a if mode == "cubic" else None
            taps = _taps(
                axis, coordinates[number], cubic, antialias=bool(antialias), exclude_outside=bool(exclude_outside)
            )
            terms = [
                tensors.take(result, {number: places}) * tensors.along(constant(weights, real), number, x.rank)
                for places, weights in zip(*taps)
            ]
            result = functools.reduce(python.add, terms)
        if x.dtype.kind != "f":
            result = functions.clamp(result, *map(float, dtypes.extremes(x.dtype)))
            if antialias or mode == "cubic":  # onnxruntime truncates the results of a plain linear one
                result = formulas.nearest(result)
        result = functions.cast(result, x.dtype)
    for number, places in coordinates.items() if crops else ():
        is_outside = tensors.along(constant((places < 0) | (places > x.shape[number] - 1)), number, x.rank)
        result = is_outside.select(np.array(extrapolation_value, x.dtype).item(), result)
    return result


@operator("Resize", "Upsample", since=7, fixed=["scales"])
def old_resize(x: Value, scales: Sequence[float], *, mode: str) -> Value:
    return resize(x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode=_OLD_NEAREST)


@operator("AffineGrid", fixed=["size"], in_float32=True)
def affine_grid(theta: Value, size: Sequence[int], *, align_corners: int) -> Value:
    """ONNX's own definition of it loses a batch of one."""
    batch, _, *sides = size
    lines = [np.linspace(-1, 1, side) if align_corners else (2 * np.arange(side) + 1) / side - 1 for side in sides]
    coordinates = np.meshgrid(*lines, indexing="ij")[::-1]  # x comes first
    points = np.stack([*coordinates, np.ones(sides)], axis=-1).reshape(-1, len(sides) + 1)
    moved = tensors.matmul(constant(points, theta.dtype), tensors.move_axis(theta, 1, 2))
    return tensors.reshape(moved, (batch, *sides, len(sides)))
