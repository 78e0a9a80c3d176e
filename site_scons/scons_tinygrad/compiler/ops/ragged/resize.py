"""Resize, where the data decides the sizes of its input or of its result.

Each call then works out the coordinates, in the same steps of float32 as ops/resize.py does at build time.
"""

import functools
import math
import operator as python
from collections.abc import Sequence
from dataclasses import dataclass

from ...ir import checks, formulas, functions, integers, ragged, tensors
from ...ir.dtypes import FLOAT, INT32, INT64, NeedsFixedLength, NotConstant
from ...ir.graph import Value, constant
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..registry import ragged_rule
from . import Plain

_COORDINATES = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners", "tf_half_pixel_for_nn")


@dataclass(frozen=True)
class _Axis:
    old: Value
    new: Value
    scale: Value

    @property
    def is_kept(self) -> bool:
        """Returns whether it is known that no element moves along it."""
        return integers.are_same(self.old, self.new) and self.scale.data is not None and self.scale.data == 1

    def coordinates(self, mode: str) -> Value:
        places = tensors.count_up([ragged.most_of(self.new)], 0, FLOAT)
        if mode == "align_corners":
            return places * (self.old - 1).convert(FLOAT) / functions.at_least(self.new - 1, 1).convert(FLOAT)
        if mode == "asymmetric":
            return places / self.scale
        centres = (places + 0.5) / self.scale
        if mode == "tf_half_pixel_for_nn":
            return centres
        return (self.new > 1).select(centres - 0.5, 0) if mode == "pytorch_half_pixel" else centres - 0.5


@ragged_rule("Resize", "Upsample")
def resize(
    plain: Plain,
    x: Tensor,
    *settings: Tensor | None,
    capacity: int | None,
    mode: str,
    scales: Sequence[float] = (),
    coordinate_transformation_mode: str = "",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    whole, named = as_ragged(x), [axis % x.rank for axis in axes or range(x.rank)]
    sizes = settings[2] if len(settings) == 3 and settings[2] and math.prod(settings[2].shape) else None
    factors = settings[:2][-1] if settings else constant(scales, FLOAT)  # an attribute in the first Upsample
    found = dict(zip(named, _axes(whole, named, sizes, factors, capacity), strict=True))
    moved = {number: axis for number, axis in found.items() if not axis.is_kept}
    keeps_ratio = sizes is not None and keep_aspect_ratio_policy != "stretch"
    if all(axis.old.data is not None and axis.new.data is not None for axis in moved.values()):
        if whole.lengths.keys() & found.keys() and (keeps_ratio or "crop" in coordinate_transformation_mode):
            raise NeedsFixedLength("works along an axis whose length depends on the data")
        room = [integers.one(found[axis].new).base if axis in moved else x.shape[axis] for axis in named]
        fixed = (*settings[:2], constant(room, INT64)) if sizes else settings
        return ragged.of(plain(whole.padded, *fixed), whole.lengths)
    is_rounded_alike = mode == "nearest" or (x.dtype.kind == "f" and x.dtype.itemsize <= FLOAT.itemsize)
    if antialias or keeps_ratio or coordinate_transformation_mode not in _COORDINATES or not is_rounded_alike:
        raise NeedsFixedLength("has sizes that depend on the data, and a mode or a type that needs them to be fixed")
    # As in onnxruntime, a result of the input's own shape is a copy, even if a scale is a little over 1.
    is_copy = functools.reduce(python.and_, (axis.old.equals(axis.new) for axis in moved.values()))
    result = whole.marked(moved) if mode == "nearest" else whole.marked(moved).convert(FLOAT)
    for number, axis in moved.items():
        checks.fail_if((axis.new < 0) | (axis.old.equals(0) & (axis.new > 0)))
        places = axis.coordinates(coordinate_transformation_mode)
        places = (is_copy | axis.scale.equals(1)).select(tensors.count_up(places.shape, 0, FLOAT), places)
        last = functions.at_least(axis.old - 1, 0).convert(INT32)
        if mode == "nearest":
            result = tensors.take(result, {number: functions.clamp(_nearest(places, nearest_mode), 0, last)})
        else:
            cubic = cubic_coeff_a if mode == "cubic" else None
            result = _interpolated(result, number, places, last, cubic, exclude_outside=bool(exclude_outside))
    lengths = {number: functions.at_least(axis.new, 0) for number, axis in moved.items()}
    return ragged.of(result.convert(x.dtype), {**whole.lengths, **lengths})


def _axes(
    x: Ragged, named: Sequence[int], sizes: Tensor | None, scales: Tensor | None, capacity: int | None
) -> list[_Axis]:
    olds, found = [x.size_along(axis) for axis in named], []
    if isinstance(sizes, Value):
        for old, size in zip(olds, ragged.sizes_in(sizes), strict=True):
            new = ragged.within_capacity(size, capacity, sizes)
            ratio = new.convert(FLOAT) / functions.at_least(old, 1).convert(FLOAT)
            found.append(_Axis(old, new, constant(1, FLOAT) if integers.are_same(old, new) else ratio))
        return found
    if sizes or not isinstance(scales, Value) or scales.data is None:
        raise NotConstant(sizes or scales)
    for axis, old, scale in zip(named, olds, scales.array().astype(FLOAT), strict=True):
        new = old if scale == 1 else (old.convert(FLOAT) * float(scale)).convert(INT64)
        found.append(_Axis(old, integers.promise(new, 0, int(scale * FLOAT.type(x.shape[axis]))), constant(scale)))
    return found


def _nearest(places: Value, mode: str) -> Value:
    below = formulas.floor(places)
    fraction = places - below
    goes_up = {"floor": constant(False), "ceil": fraction > 0, "round_prefer_floor": fraction > 0.5}
    return functions.cast(below, INT32) + goes_up.get(mode, fraction >= 0.5).convert(INT32)


def _interpolated(
    x: Value, axis: int, places: Value, last: Value, cubic: float | None, *, exclude_outside: bool
) -> Value:
    below, terms, weights = formulas.floor(places), [], []
    for offset in (0, 1) if cubic is None else (-1, 0, 1, 2):
        apart, tap = formulas.absolute(places - below - offset), functions.cast(below, INT32) + offset
        if cubic is None:
            weight = 1 - apart
        elif offset in (0, 1):
            weight = functions.polynomial(apart, [1, 0, -(cubic + 3), cubic + 2])
        else:
            weight = functions.polynomial(apart, [-4, 8, -5, 1]) * cubic
        weights.append(((tap >= 0) & (tap <= last)).select(weight, 0) if exclude_outside else weight)
        terms.append(tensors.take(x, {axis: functions.clamp(tap, 0, last)}))
    if exclude_outside:
        total = functools.reduce(python.add, weights)
        weights = [weight / total.equals(0).select(1, total) for weight in weights]
    return functools.reduce(
        python.add, (own * tensors.along(share, axis, x.rank) for own, share in zip(terms, weights))
    )
