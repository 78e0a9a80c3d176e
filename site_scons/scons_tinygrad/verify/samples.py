"""Seeded inputs that come out the same on any machine and numpy, so that a manifest need store only the seed."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..errors import Error
from ..formats import sizes as sizing
from ..formats.images import YUV_FORMATS, Fit, Image, matrix_name
from ..formats.manifest import Interface, TensorSpec
from ..formats.warp import Warp
from ..formats.words import Word
from .image_reference import planes_of

Arrays = dict[str, np.ndarray]

USUAL_SHARE = 0.15  # of the way up a range, for most samples. The reference is slow at the top
_SMALL_INTEGERS = 2  # valid as a mask, a flag or an index
_LOWEST_EXPONENT = -10
_SHORTEST_SIDE, _MOST_CHANNELS = 8, 32
_DISCS, _GRAIN, _TINT = 200, 8, 64


class Kind(Word):
    UNIT = "unit"  # floats under 1
    PICTURE = "picture"  # pixels from 0 to 255 in whatever has a picture's shape
    WIDE = "wide"  # floats of every size up to 8,192
    MEDIUM = "medium"  # up to 32, for a model that overflows on wide ones


_HIGHEST_EXPONENT = {Kind.WIDE: 13, Kind.MEDIUM: 5}


@dataclass(frozen=True)
class Sample:
    """Floats have either sign for an odd seed. For an even one they are positive, which suits Log and Sqrt too."""

    seed: int
    kind: Kind = Kind.UNIT
    sizes: tuple[tuple[str, int], ...] = ()  # of the dimensions, if there are ranges

    @property
    def title(self) -> str:
        return f"{self.kind} sample {self.seed}{title_of(dict(self.sizes))}"

    def for_call(
        self, interface: Interface, warp: Mapping[str, Any] | None = None, *, has_state: bool = True
    ) -> Arrays:
        """Returns the caller's inputs at its sizes. Without `has_state`, the artifact's own state is left to it."""
        sizes, variant = dict(self.sizes), interface.variant
        specs = [own for own in sizing.inputs_at(interface, sizes) if has_state or own.name not in interface.state]
        caches = [own for own in specs if is_cache(own, interface)]
        arrays = self.inputs([own for own in specs if own not in caches], warp)
        arrays |= Sample(self.seed).inputs(caches)
        for mask in (own for own in variant.chosen if own.is_after_call and (sizes[own.follows] or not has_state)):
            # Some decoders take padding only in their first prompt.
            arrays |= {name: np.ones_like(arrays[name]) for name, _ in mask.sides if arrays[name].dtype.kind != "f"}
        return arrays

    def inputs(self, specs: Iterable[TensorSpec], warp: Mapping[str, Any] | None = None) -> Arrays:
        specs = list(specs)
        arrays = {spec.name: self._tensor(spec) for spec in specs}
        if warp:
            geometry = Warp.from_record(warp)
            arrays |= {view.matrix: _view_of(geometry, arrays[view.matrix]) for view in geometry.views}
        for name, image in warped_images(specs).items():
            jitter = Sample(self.seed)._floats(f"{self.seed}:{name}", 9 * image.cameras).reshape(image.matrix_shape)
            arrays[name] = _view_of(image, jitter)
        return arrays

    def _tensor(self, spec: TensorSpec) -> np.ndarray:
        label, count = f"{self.seed}:{spec.name}", math.prod(spec.shape)
        if self.kind is Kind.PICTURE and is_picture(spec):
            values = _frames(label, spec.image) if spec.image else _picture(label, spec.shape)
        elif spec.dtype in ("uint8", "int8") and spec.index_limit is None:
            values = _words(label, count, spec.dtype)
        elif np.dtype(spec.dtype).kind == "f":
            values = self._floats(label, count)
        elif spec.index_limit is not None:
            values = _words(label, count, "<u4") % spec.index_limit
        else:
            values = _words(label, count, "u1") % _SMALL_INTEGERS if self.seed % 2 else np.ones(count)
        return values.astype(spec.dtype).reshape(spec.shape)

    def _floats(self, label: str, count: int) -> np.ndarray:
        """Of ten bits, which half precision holds exactly."""
        spare_bits, steps = np.divmod(_words(label, count, "<u2"), 512)
        values = (steps * 2 + 1).astype(np.float32) / 1024
        values = values * 2 - 1 if self.seed % 2 else values
        if self.kind not in _HIGHEST_EXPONENT:
            return values
        exponents = spare_bits.astype(np.int32) % (_HIGHEST_EXPONENT[self.kind] + 1 - _LOWEST_EXPONENT)
        return np.ldexp(values, exponents + _LOWEST_EXPONENT)


def is_cache(spec: TensorSpec, interface: Interface) -> bool:
    """State that grows holds neither pictures nor huge numbers, on which attention would be chaotic."""
    return bool(spec.varying) and spec.name in interface.state_inputs


def title_of(sizes: Mapping[str, int]) -> str:
    return f" ({', '.join(f'{name} is {size}' for name, size in sizes.items())})" if sizes else ""


def at_share(sample: Sample, interface: Interface, share: float = USUAL_SHARE) -> Sample:
    """Returns the sample with sizes that lie a `share` of the way up the interface's ranges."""
    if not interface.variant.dimensions:
        return sample
    if (sizes := sizing.chosen(interface, share)) is None and (sizes := sizing.chosen(interface, 0)) is None:
        raise Error("no call fits the ranges of its inputs and of its state together. Widen the state's in `shapes`.")
    return replace(sample, sizes=tuple(sizes.items()))


def zero_state(interface: Interface) -> Arrays:
    """Returns the state that the variant feeds itself, as a reset leaves it."""
    specs = sizing.inputs_at(interface, {})
    return {spec.name: np.zeros(spec.shape, spec.dtype) for spec in specs if spec.name in interface.state}


def half_blank(inputs: Arrays) -> Arrays:
    """With zeros in half of each picture, as in a mask or a sparse map. Their edge is off Winograd's squares."""
    blanked = {name: array.copy() for name, array in inputs.items()}
    for array in (array for array in blanked.values() if array.ndim >= 3):
        array[..., array.shape[-2] // 8 * 4 + 1 :, :] = 0  # this axis is a side, whether channels come first or last
    return blanked


def warped_images(specs: Iterable[TensorSpec]) -> dict[str, Image]:
    """By the name of the matrix."""
    return {matrix_name(spec.name): spec.image for spec in specs if spec.image and spec.image.fit == Fit.WARP}


def _words(label: str, count: int, dtype: str) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count * np.dtype(dtype).itemsize), dtype)


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[-1] <= 4


def is_picture(spec: TensorSpec) -> bool:
    if spec.image:
        return min(spec.image.frame.width, spec.image.frame.height) >= _SHORTEST_SIDE
    if (
        len(spec.shape) < 3
        or spec.dtype not in ("float32", "float64", "uint8")
        or not spec.size
        or spec.index_limit is not None
    ):
        return False
    channels, *sides = np.roll(spec.shape[-3:], 1) if _has_channels_last(spec.shape) else spec.shape[-3:]
    return bool(channels <= _MOST_CHANNELS and min(sides) >= _SHORTEST_SIDE)


def _picture(label: str, shape: tuple[int, ...]) -> np.ndarray:
    """Coloured discs, the large behind the small. They give a network the edges and plain areas that noise lacks."""
    channels_last = _has_channels_last(shape)
    height, width = shape[-3:-1] if channels_last else shape[-2:]
    planes = math.prod(shape) // (height * width)
    canvas = np.full((planes, height, width), 128, np.int16)
    places = _words(f"{label}:places", 3 * _DISCS, "<u2").reshape(-1, 3).tolist()
    tints = _words(f"{label}:tints", planes * _DISCS, "u1").reshape(-1, planes, 1) % _TINT
    for number, ((row, column, brightness), tint) in enumerate(zip(places, tints.astype(np.int16))):
        row, column, radius = row % height, column % width, 1 + max(height, width) * 3 // (number + 6)
        rows = slice(max(row - radius, 0), min(row + radius + 1, height))
        columns = slice(max(column - radius, 0), min(column + radius + 1, width))
        down, across = np.ogrid[rows, columns]
        inside = (down - row) ** 2 + (across - column) ** 2 <= radius**2
        np.copyto(canvas[:, rows, columns], (brightness % 256 + tint - _TINT // 2)[..., None], where=inside)
    # A sensor's grain keeps the results of a plain area from tying.
    grain = _words(f"{label}:grain", canvas.size, "u1").reshape(canvas.shape) % _GRAIN
    canvas = canvas.clip(0, 256 - _GRAIN) + grain
    return np.moveaxis(canvas.reshape(-1, shape[-1], height, width), 1, -1) if channels_last else canvas


def _frames(label: str, image: Image) -> np.ndarray:
    labels = [label, *(f"{label}:camera {number}" for number in range(1, image.cameras))]
    return np.concatenate([_frame(own, image) for own in labels])


def _frame(label: str, image: Image) -> np.ndarray:
    """Its padding is noise, which shows if it is read."""
    frame = _words(label, image.frame.size, "u1").copy()
    first, *others = colours = _picture(label, (3, image.frame.height, image.frame.width))
    if image.format in YUV_FORMATS:
        colours = np.stack([first, *((other - first + 128).clip(0, 255) for other in others)])
    for plane, colour in zip(planes_of(image, frame), colours):
        plane[...] = colour[:: len(colour) // len(plane), :: colour.shape[1] // plane.shape[1]]
    return frame


def _view_of(warp: Warp | Image, jitter: np.ndarray) -> np.ndarray:
    """A tilted view that reaches past the frame's edges, so that the border is checked too."""
    width, height = warp.frame.width, warp.frame.height
    across, down = width / warp.width, height / warp.height
    view = np.array([[1.1 * across, 0, -0.05 * width], [0, 1.1 * down, -0.05 * height], [0, 0, 1]])
    tilt = np.array(
        [
            [0.05 * across, 0.05 * across, 4],
            [0.05 * down, 0.05 * down, 4],
            [0.1 / warp.width, 0.1 / warp.height, 0.01],
        ]
    )
    return (view + tilt * jitter).astype(np.float32)
