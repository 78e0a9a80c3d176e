"""Windows that add into an image: the work of a transposed convolution, and of Col2Im.

Along each axis, tap `t` of window `i` lands on pixel `i * stride + t * dilation`. The taps that land on the same pixels
as each other, from different windows, form a phase. Each phase is summed alone, and the sums are then interleaved.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..ir import primitives, tensors
from ..ir.graph import Value, constant
from ..ir.primitives import Window

_MOST_WRITTEN_OUT = 4  # terms of a sum. Each may take a kernel, but together they move less memory than a reduction


@dataclass(frozen=True)
class _Phases:
    """How the taps along one axis fall into phases."""

    size: int
    stride: int
    dilation: int

    @property
    def period(self) -> int:
        """Taps that are this far apart are in one phase."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def count(self) -> int:
        return min(self.period, self.size)

    @property
    def shift(self) -> int:
        """Each further tap of a phase lands this many strides further on."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    def taps_in(self, phase: int) -> int:
        return len(range(phase, self.size, self.period))


def _phases_of(window: Window) -> list[_Phases]:
    return [_Phases(*axis) for axis in zip(window.size, window.strides, window.dilations)]


def interleaved(first: Sequence[int], second: Sequence[int]) -> list[int]:
    return [item for pair in zip(first, second) for item in pair]


def _regrouped(x: Value, axis: int, count: int, sizes: Sequence[int]) -> Value:
    """Replaces `count` axes, from `axis` on, with axes of these sizes."""
    return tensors.reshape(x, (*x.shape[:axis], *sizes, *x.shape[axis + count :]))


def _with_length(x: Value, axis: int, length: int, start: int = 0) -> Value:
    """Puts `x` at `start` among zeros."""
    is_own = np.arange(x.rank) == axis
    return tensors.pad(x, (is_own * start).tolist(), (is_own * (length - start - x.shape[axis])).tolist(), 0)


def _as_pixels(sums: Value, axes: Sequence[_Phases]) -> Value:
    """Turns each of the last pairs of axes, (step, phase), into one axis of pixels. Those that no tap reaches are 0."""
    first, scattered = sums.rank - 2 * len(axes), {}
    for axis, phases in enumerate(axes):
        if phases.dilation == 1 or phases.count == 1:
            sums = _with_length(sums, first + 2 * axis + 1, phases.stride)
        else:
            steps = np.arange(sums.shape[first + 2 * axis]) * phases.stride
            scattered[first + axis] = np.add.outer(steps, np.arange(phases.count) * phases.dilation).ravel()
    pixels = tensors.reshape(
        sums, (*sums.shape[:first], *np.multiply(sums.shape[first::2], sums.shape[first + 1 :: 2]))
    )
    for axis, places in scattered.items():
        sources = np.full(places.max() + 1, -1)
        sources[places] = np.arange(len(places))
        is_reached = tensors.along(constant(sources >= 0), axis, pixels.rank)
        pixels = is_reached.select(tensors.take(pixels, {axis: sources}), 0)
    return pixels


def spread_products(image: Value, weights: Value, window: Window, groups: int) -> Value:
    """Returns a transposed convolution with no margin cut off. It may end early, or late, where the rest is zero.

    Each phase is a plain convolution, and neighbouring phases with equally many taps are the channels of one. To fill
    up the others with zeros would save kernels, but a zero times a NaN would reach pixels that no tap does.
    """
    axes, rank, filters = _phases_of(window), len(window.size), weights.shape[1]
    weights = tensors.reshape(weights, (groups, weights.shape[0] // groups, filters, math.prod(window.size)))
    shifts, counts = tuple(axis.shift for axis in axes), [axis.count for axis in axes]
    after = tuple((axis.taps_in(0) - 1) * axis.shift for axis in axes)
    parts = []
    for taps, alike in itertools.groupby(np.ndindex(*counts), lambda phase: tuple(map(_Phases.taps_in, axes, phase))):
        places = np.stack([_places_of_taps(axes, phase) for phase in alike])
        chosen = _regrouped(tensors.take(weights, {3: places.ravel()}), 3, 1, places.shape)
        kernels = tensors.transpose(chosen, (0, 3, 2, 1, *range(4, chosen.rank)))
        kernels = _regrouped(kernels, 0, 3, [groups * len(places) * filters])
        before = tuple((count - 1) * shift for count, shift in zip(taps, shifts))
        parts.append(primitives.Conv(Window(taps, (1,) * rank, shifts, before, after), groups)(image, kernels))
    batch, _, *extent = parts[0].shape
    if groups > 1:
        parts = [_regrouped(part, 1, 1, (groups, part.shape[1] // groups)) for part in parts]
    sums = tensors.reshape(tensors.concat(parts, -1 - rank), (batch, groups, *counts, filters, *extent))
    order = (0, 1, 2 + rank, *interleaved(range(3 + rank, sums.rank), range(2, 2 + rank)))
    return _regrouped(_as_pixels(tensors.transpose(sums, order), axes), 1, 2, [groups * filters])


def _places_of_taps(axes: Sequence[_Phases], phase: Sequence[int]) -> np.ndarray:
    """Returns the flat places of one phase's taps, from the last to the first, as a convolution meets them."""
    lines = [range(first, axis.size, axis.period)[::-1] for axis, first in zip(axes, phase)]
    return np.ravel_multi_index(np.meshgrid(*lines, indexing="ij"), [axis.size for axis in axes])  # type: ignore[return-value]


def overlapped(blocks: Value, window: Window) -> Value:
    """Adds up (batch, channel, *size, *extent) into an image, which ends as that of `spread_products` does."""
    axes, rank = _phases_of(window), len(window.size)
    sums = tensors.transpose(blocks, (0, 1, *interleaved(range(2, 2 + rank), range(2 + rank, blocks.rank))))
    for number, phases in enumerate(axes):
        axis, taps = 2 + 2 * number, phases.taps_in(0)
        by_phase = _regrouped(_with_length(sums, axis, taps * phases.count), axis, 1, (taps, phases.count))
        sums = _sum_of_shifted_rows(tensors.move_axis(by_phase, axis + 2, axis + 1), axis, phases.shift)
    return _as_pixels(sums, axes)


def _sum_of_shifted_rows(x: Value, axis: int, shift: int) -> Value:
    """Sums over `axis`, with each row moved `shift` places further along the next axis than the row before it."""
    rows, length = x.shape[axis : axis + 2]
    if shift == 1 and length < rows:  # either may then be taken as the rows, and fewer rows need less room
        x, rows, length = tensors.move_axis(x, axis, axis + 1), length, rows
    whole = length + (rows - 1) * shift
    if rows <= _MOST_WRITTEN_OUT:
        terms = (_with_length(tensors.at(x, axis, row), axis, whole, start=row * shift) for row in range(rows))
        return functools.reduce(operator.add, terms)
    # Rows that are read back shorter than they were written each start later than the last.
    in_line = _regrouped(_with_length(x, axis + 1, whole + shift), axis, 2, [rows * (whole + shift)])
    shifted = _regrouped(tensors.cut(in_line, axis, 0, rows * whole), axis, 1, (rows, whole))
    return _regrouped(tensors.total(shifted, [axis]), axis, 2, [whole])
