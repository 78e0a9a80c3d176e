"""Reading an image between its pixels, at places that come from data."""

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from . import formulas, functions, tensors
from .dtypes import INT32
from .graph import Value

_FAR = float(1 << 30)
_CUBIC = -0.75


@dataclass(frozen=True)
class Tap:
    place: Value  # along one axis, as int32
    weight: Value | None = None
    is_inside: Value | None = None  # where it is not, the pixel is 0


def whole(coordinates: Value) -> Value:
    """Of whole numbers, as int32 that cannot overflow."""
    return functions.at_most((coordinates > -_FAR).select(coordinates, -_FAR), _FAR).convert(INT32)


def nearest(coordinates: Value) -> list[Tap]:
    return [Tap(whole(formulas.nearest(coordinates)))]


def linear(coordinates: Value) -> list[Tap]:
    below = formulas.floor(coordinates)
    fraction, first = coordinates - below, whole(below)
    return [Tap(first, 1 - fraction), Tap(first + 1, fraction)]


def cubic(coordinates: Value) -> list[Tap]:
    below = formulas.floor(coordinates)
    fraction, second = coordinates - below, whole(below)

    def near(apart: Value) -> Value:
        return functions.polynomial(apart, [1, 0, -(_CUBIC + 3), _CUBIC + 2])

    def far(beyond_one: Value) -> Value:
        return beyond_one * (1 - beyond_one) * (1 - beyond_one) * _CUBIC

    weights = far(fraction), near(fraction), near(1 - fraction), far(1 - fraction)
    return [Tap(second + shift, weight) for shift, weight in enumerate(weights, start=-1)]


def among_zeros(tap: Tap, side: int) -> Tap:
    is_inside = (tap.place >= 0) & (tap.place < side)
    return Tap(is_inside.select(tap.place, 0), tap.weight, is_inside)


def terms(
    image: Value, start: Value, axes: Sequence[tuple[Sequence[Tap], int]], *, by_rows: bool = False
) -> list[Value]:
    """One for each choice of a tap along every axis. An axis has its stride, and `start` counts through the image.

    With `by_rows`, the image is a matrix of pixels, the places are a column, and each term has a pixel in each row.
    """
    chosen = [Tap(start.like(0))]
    for taps, stride in axes:
        chosen = [
            Tap(
                so_far.place + tap.place * stride,
                _both(operator.mul, so_far.weight, tap.weight),
                _both(operator.and_, so_far.is_inside, tap.is_inside),
            )
            for so_far in chosen
            for tap in taps
        ]
    table = image if by_rows else tensors.flatten(image)

    def term(tap: Tap) -> Value:
        places = start + tap.place
        pixel = tensors.take(table, {0: tensors.flatten(places)}) if by_rows else tensors.look_up(table, places)
        pixel = tap.is_inside.select(pixel, 0) if tap.is_inside else pixel
        return pixel.convert(tap.weight.dtype) * tap.weight if tap.weight else pixel

    return [term(tap) for tap in chosen]


def blended(image: Value, start: Value, axes: Sequence[tuple[Sequence[Tap], int]], *, by_rows: bool = False) -> Value:
    return functools.reduce(operator.add, terms(image, start, axes, by_rows=by_rows))


def _both(combine: Callable[[Value, Value], Value], first: Value | None, second: Value | None) -> Value | None:
    return combine(first, second) if first and second else first or second
