"""A camera's frame as the picture that a model takes: decoded, sampled bilinearly, and normalised."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ...formats.images import FULL_RANGE, LUMA_SHARES, YUV_FORMATS, Image, Span
from . import formulas, functions, tensors
from .dtypes import FLOAT, INT32
from .graph import Primitive, Shape, Value, constant

Components = Sequence[Value]  # of some pixels, as floats and in the order of `components_of`


class Component(NamedTuple):
    """Where the bytes of one colour, or of luma or a chroma, lie."""

    plane: int  # its first byte
    first: int  # in a row
    step: int
    columns: int = 1  # that share a byte
    rows: int = 1


def components_of(image: Image) -> list[Component]:
    """Red, green and blue; or Y, U and V; or only gray or Y."""
    chroma = image.frame.uv_offset
    components = {
        "rgb": [Component(0, first, 3) for first in (0, 1, 2)],
        "bgr": [Component(0, first, 3) for first in (2, 1, 0)],
        "rgba": [Component(0, first, 4) for first in (0, 1, 2)],
        "bgra": [Component(0, first, 4) for first in (2, 1, 0)],
        "gray": [Component(0, 0, 1)],
        "nv12": [Component(0, 0, 1), Component(chroma, 0, 2, 2, 2), Component(chroma, 1, 2, 2, 2)],
        "yuyv": [Component(0, 0, 2), Component(0, 1, 4, 2), Component(0, 3, 4, 2)],
        "uyvy": [Component(0, 1, 2), Component(0, 0, 4, 2), Component(0, 2, 4, 2)],
    }[image.format]
    return components[:1] if image.has_one_component else components


class YuvRule(NamedTuple):
    """Luma counts from `black`, and chroma from 128. Each colour is then clamped."""

    black: int
    luma_gain: float
    u_gains: tuple[float, float, float]  # for red, green and blue
    v_gains: tuple[float, float, float]

    @staticmethod
    def of(image: Image) -> "YuvRule":
        red, blue = LUMA_SHARES[image.yuv.removesuffix(FULL_RANGE)]
        black, luma_gain, chroma_gain = (0, 1.0, 1.0) if image.yuv.endswith(FULL_RANGE) else (16, 255 / 219, 255 / 224)
        to_red, to_blue, green = 2 * (1 - red) * chroma_gain, 2 * (1 - blue) * chroma_gain, 1 - red - blue
        return YuvRule(black, luma_gain, (0, -to_blue * blue / green, to_blue), (to_red, -to_red * red / green, 0))


def gray_shares() -> tuple[float, float, float]:
    red, blue = LUMA_SHARES["bt601"]
    return red, 1 - red - blue, blue


class Taps(NamedTuple):
    """Along one side, for each of the model's pixels that the frame covers."""

    places: np.ndarray  # (2, count): its neighbours in the frame
    weights: np.ndarray  # of the second
    before: int  # the pixels of padding
    after: int

    @staticmethod
    def of(span: Span, own: int, camera: int) -> "Taps":
        start, stop = max(span.start, 0), min(span.start + span.length, own)
        centres = ((np.arange(start, stop) - span.start + 0.5) * camera / span.length - 0.5).clip(0, camera - 1)
        first = centres.astype(INT32)
        return Taps(
            np.stack([first, np.minimum(first + 1, camera - 1)]), (centres - first).astype(FLOAT), start, own - stop
        )


@dataclass(frozen=True)
class Fitted(Primitive):
    """A frame, stretched, letterboxed or cropped. Its result is (channel, row, column)."""

    image: Image

    def result(self, frame: Value) -> tuple[Shape, np.dtype]:
        return (len(self.image.mean), self.image.height, self.image.width), FLOAT

    def evaluate(self, frame: np.ndarray) -> np.ndarray:
        return self.spelled_out(constant(frame)).array()

    @property
    def taps(self) -> tuple[Taps, Taps]:
        """Across, then down."""
        image, (across, down) = self.image, self.image.spans
        return Taps.of(across, image.width, image.frame.width), Taps.of(down, image.height, image.frame.height)

    @property
    def padding(self) -> np.ndarray:
        """Each channel's value there."""
        return ((np.array(self.image.pad or 0) - self.image.mean) / self.image.std).astype(FLOAT)

    def spelled_out(self, frame: Value) -> Value:
        image, (across, down) = self.image, self.taps
        taken = [self._neighbours(frame, component, across, down) for component in components_of(image)]

        def corner(row: int, column: int) -> Value:
            return _colours(image, [tensors.at(tensors.at(own, 0, row), 1, column).convert(FLOAT) for own in taken])

        picture = _normalised(image, _blended(corner, constant(across.weights), constant(down.weights[:, None])))
        for axis, taps in ((2, across), (1, down)):
            shapes = ([*picture.shape[:axis], size, *picture.shape[axis + 1 :]] for size in (taps.before, taps.after))
            before, after = (tensors.broadcast(_by_channel(self.padding), shape) for shape in shapes)
            picture = tensors.concat([before, picture, after], axis)
        return picture

    def _neighbours(self, frame: Value, component: Component, across: Taps, down: Taps) -> Value:
        """(2, row, 2, column)."""
        stride, rows = self.image.frame.stride, self.image.frame.height // component.rows
        plane = tensors.reshape(tensors.cut(frame, 0, component.plane, component.plane + rows * stride), (rows, stride))
        columns = component.first + across.places // component.columns * component.step
        taken = tensors.take(plane, {0: down.places.ravel() // component.rows, 1: columns.ravel()})
        return tensors.reshape(taken, (*down.places.shape, *across.places.shape))


def warped(image: Image, frame: Value, matrix: Value) -> Value:
    """The matrix takes a pixel's numbers in the picture to its place in the frame. A NaN is left of it, or above."""
    x, y = (tensors.count_up((image.height, image.width), axis, FLOAT) for axis in (1, 0))
    across, down, depth = (first * x + second * y + third for first, second, third in entries_of(matrix))
    columns, column_weights = _neighbours_of(across / depth, image.frame.width)
    rows, row_weights = _neighbours_of(down / depth, image.frame.height)

    def corner(lower: int, right: int) -> Value:
        row = functions.clamp(rows + lower, 0, image.frame.height - 1)
        column = functions.clamp(columns + right, 0, image.frame.width - 1)
        places = (
            (row >> own.rows - 1) * image.frame.stride
            + (column >> own.columns - 1) * own.step
            + (own.plane + own.first)
            for own in components_of(image)
        )
        colours = _colours(image, [tensors.look_up(frame, own).convert(FLOAT) for own in places])
        is_inside = row.equals(rows + lower) & column.equals(columns + right)
        return is_inside.select(colours, _by_channel(image.pad)) if image.pad else colours

    return _normalised(image, _blended(corner, column_weights, row_weights))


def entries_of(matrix: Value) -> list[list[Value]]:
    return [[tensors.at(tensors.at(matrix, 0, row), 0, column) for column in range(3)] for row in range(3)]


def _neighbours_of(place: Value, size: int) -> tuple[Value, Value]:
    """The first, and the weight of the second."""
    place = functions.at_most((place > -1).select(place, -1), size)
    first = formulas.floor(place)
    return first.convert(INT32), place - first


def _by_channel(numbers: Sequence[float] | np.ndarray) -> Value:
    return constant(np.reshape(numbers, (-1, 1, 1)), FLOAT)


def _colours(image: Image, components: Components) -> Value:
    """The model's channels, from 0 to 255."""
    if image.has_one_component:
        return tensors.broadcast(components[0], (len(image.mean), *components[0].shape))

    def mixed(colours: Sequence[int]) -> Value:
        if image.format not in YUV_FORMATS:
            return tensors.concat([tensors.reshape(components[own], (1, *components[0].shape)) for own in colours], 0)
        (y, u, v), rule = components, YuvRule.of(image)
        u_gains, v_gains = (_by_channel([gains[own] for own in colours]) for gains in (rule.u_gains, rule.v_gains))
        luma = functions.at_least(y - rule.black, 0) * rule.luma_gain
        return functions.clamp(luma + (u - 128) * u_gains + (v - 128) * v_gains, 0, 255)

    if image.channels != "gray":
        return mixed(["rgb".index(letter) for letter in image.channels])
    red, green, blue = (mixed([colour]) * share for colour, share in enumerate(gray_shares()))
    return red + green + blue


def _blended(corner: Callable[[int, int], Value], across: Value, down: Value) -> Value:
    def between(first: Value, second: Value, weight: Value) -> Value:
        return first + (second - first) * weight

    upper, lower = (between(corner(row, 0), corner(row, 1), across) for row in (0, 1))
    return between(upper, lower, down)


def _normalised(image: Image, picture: Value) -> Value:
    return (picture - _by_channel(image.mean)) * _by_channel(1 / np.array(image.std))
