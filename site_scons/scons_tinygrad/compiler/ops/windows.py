"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ..ir import formulas, functions, primitives, tensors
from ..ir.dtypes import INT64, Unsupported
from ..ir.graph import Value, constant
from ..ir.primitives import Combiner, Window
from .overlaps import interleaved, overlapped, spread_products
from .registry import operator

Sizes = Sequence[int]


@dataclass(frozen=True)
class Placement:
    """The attributes that say where windows lie."""

    auto_pad: str = "NOTSET"
    pads: Sizes | None = None
    strides: Sizes | None = None
    dilations: Sizes | None = None
    ceil_mode: int = 0

    @property
    def states_its_pads(self) -> bool:
        return self.auto_pad in ("NOTSET", "")  # some exporters write the second

    def declared(self, image: Value, size: Sizes) -> Window:
        """With the margins that the node states, or that `auto_pad` implies."""
        rank = image.rank - 2
        pads = tuple(self.pads if self.pads and self.states_its_pads else [0] * 2 * rank)
        strides, dilations = (tuple(steps or [1] * rank) for steps in (self.strides, self.dilations))
        window = Window(tuple(size), strides, dilations, pads[:rank], pads[rank:])
        if not self.auto_pad.startswith("SAME"):
            return window
        sides = zip(image.shape[2:], strides, window.spans)
        totals = [max((-(-side // stride) - 1) * stride + span - side, 0) for side, stride, span in sides]
        before = tuple((total + (self.auto_pad == "SAME_LOWER")) // 2 for total in totals)
        return replace(window, before=before, after=tuple(np.subtract(totals, before).tolist()))

    def window(self, image: Value, size: Sizes) -> Window:
        """With the margin after the image that the last window really reaches."""
        window, after = self.declared(image, size), []
        for side, first, last, span, stride in zip(
            image.shape[2:], window.before, window.after, window.spans, window.strides
        ):
            room = side + first + last - span
            steps = -(-room // stride) if self.ceil_mode else room // stride
            if self.ceil_mode and steps * stride >= side + first:
                steps -= 1  # a window may not start in the margin after the image
            after.append(max(steps * stride + span - side - first, 0) if steps >= 0 else last)
        return replace(window, after=tuple(after))


def size_of_kernel(weights: Value, kernel_shape: Sizes) -> Sizes:
    if kernel_shape and tuple(kernel_shape) != weights.shape[2:]:
        raise ValueError(f"its kernel_shape is {tuple(kernel_shape)}, and its weights have another")
    return weights.shape[2:]


def _with_bias(x: Value, bias: Value | None) -> Value:
    return x + tensors.along(bias, 1, x.rank) if bias else x


@operator("Conv")
def conv(
    image: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int = 1,
    kernel_shape: Sizes = (),
    **placement: Any,
) -> Value:
    window = Placement(**placement).window(image, size_of_kernel(weights, kernel_shape))
    return _with_bias(primitives.Conv(window, group)(image, weights), bias)


@operator("ConvTranspose")
def transposed_conv(
    image: Value,
    weights: Value,
    bias: Value | None = None,
    *,
    group: int,
    kernel_shape: Sizes = (),
    output_padding: Sizes | None = None,
    output_shape: Sizes | None = None,
    **placement: Any,
) -> Value:
    where, rank = Placement(**placement), image.rank - 2
    stated = replace(where, auto_pad="NOTSET" if where.states_its_pads else "VALID")
    window = stated.declared(image, size_of_kernel(weights, kernel_shape))
    sides, strides = np.array(image.shape[2:]), np.array(window.strides)
    uncut = (sides - 1) * strides + window.spans + np.array(output_padding or [0] * rank)
    before, extent = np.array(window.before), uncut - window.before - window.after
    if output_shape or where.auto_pad.startswith("SAME"):
        extent = np.array(output_shape[-rank:]) if output_shape else np.minimum(sides * strides, uncut)
        before = (np.maximum(uncut - extent, 0) + (where.auto_pad != "SAME_UPPER")) // 2
    return _with_bias(_cropped(spread_products(image, weights, window, group), before, extent), bias)


def _cropped(image: Value, before: Any, sides: Any) -> Value:
    """Cuts off the margins before the image, and cuts it or fills it up with zeros to these sides."""
    after = np.add(before, sides) - image.shape[2:]
    return tensors.pad(image, [0, 0, *np.negative(before).tolist()], [0, 0, *after.tolist()], 0)


def tap_places(image: Value, window: Window) -> list[np.ndarray]:
    """For each axis, where each tap of each window lies in the image. Those in a margin are outside it."""
    axes = zip(window.extent(image.shape), window.strides, window.size, window.dilations, window.before)
    return [
        np.add.outer(np.arange(count) * stride, np.arange(size) * gap) - first
        for count, stride, size, gap, first in axes
    ]


def _pool(image: Value, combiner: Combiner, window: Window) -> Value:
    if window.size == image.shape[2:] and not any(window.before + window.after):
        return tensors.reduce(image, combiner, range(2, image.rank))
    return primitives.Pool(combiner, window)(image)


@operator("AveragePool", in_float32=True)
def average_pool(image: Value, *, kernel_shape: Sizes, count_include_pad: int = 0, **placement: Any) -> Value:
    window, declared = (
        Placement(**placement).window(image, kernel_shape),
        Placement(**placement).declared(image, kernel_shape),
    )
    if count_include_pad and max(window.dilations) > 1 and placement.get("ceil_mode"):
        raise Unsupported("combines dilations, ceil_mode and count_include_pad, on which runtimes differ")
    counts = np.ones(())
    for side, places, last in zip(image.shape[2:], tap_places(image, window), declared.after):
        counted = (places < side + last if count_include_pad else (places >= 0) & (places < side)).sum(1)
        counts = np.multiply.outer(counts, counted if np.ptp(counted) else counted[:1])
    return _pool(image, Combiner.SUM, window) * constant(1 / np.maximum(counts, 1), image.dtype)


@operator("MaxPool")
def max_pool(
    image: Value, *, outputs: int, kernel_shape: Sizes, storage_order: int = 0, **placement: Any
) -> list[Value]:
    window = Placement(**placement).window(image, kernel_shape)
    largest = _pool(image, Combiner.MAXIMUM, window)
    return [largest] if outputs == 1 else [largest, _places_of_largest(image, window, storage_order)]


def _places_of_largest(image: Value, window: Window, storage_order: int) -> Value:
    """Counted through the whole tensor. A tap in a margin is given the place of its window's nearest real one."""
    sides, extent, rank = image.shape[2:], window.extent(image.shape), image.rank - 2
    lists = {}
    for axis, (side, places) in enumerate(zip(sides, tap_places(image, window)), start=2):
        is_inside = (places >= 0) & (places < side)
        if not is_inside.any(1).all():
            raise Unsupported("has a window that lies wholly in its padding")
        first, last = (np.where(is_inside, places, fill) for fill in (side, -1))
        lists[axis] = places.clip(first.min(1, keepdims=True), last.max(1, keepdims=True)).reshape(-1)

    def by_window(x: Value) -> Value:
        taps = tensors.reshape(tensors.take(x, lists), (*x.shape[:2], *interleaved(extent, window.size)))
        order = (0, 1, *range(2, taps.rank, 2), *range(3, taps.rank, 2))
        return tensors.reshape(tensors.transpose(taps, order), (*x.shape[:2], math.prod(extent), -1))

    numbers = np.arange(math.prod(sides), dtype=INT64).reshape(sides, order="F" if storage_order else "C")
    candidates = by_window(constant(numbers[None, None]))
    best = tensors.reduce(_places_of_ties(by_window(image)), Combiner.MINIMUM, [3])
    found = tensors.look_up(candidates, tensors.count_up(candidates.shape, 2) * candidates.shape[3] + best)
    planes = np.arange(math.prod(image.shape[:2]), dtype=INT64).reshape(*image.shape[:2], *[1] * rank)
    return tensors.reshape(found, (*image.shape[:2], *extent)) + constant(planes * math.prod(sides))


def _places_of_ties(taps: Value) -> Value:
    """Returns the place of each tap that is the largest of its window, as a NaN is, and else the last place."""
    is_largest = taps.equals(tensors.reduce(taps, Combiner.MAXIMUM, [3])) | functions.is_nan(taps)
    return is_largest.select(tensors.count_up(taps.shape, 3), taps.shape[3] - 1)


@operator("LpPool", in_float32=True)
def norm_pool(image: Value, *, kernel_shape: Sizes, p: float, **placement: Any) -> Value:
    powers = formulas.power(formulas.absolute(image), image.like(p))
    return formulas.power(
        _pool(powers, Combiner.SUM, Placement(**placement).window(image, kernel_shape)), image.like(1 / p)
    )


@operator("GlobalAveragePool", in_float32=True)
def global_average_pool(image: Value) -> Value:
    return tensors.mean(image, range(2, image.rank))


@operator("GlobalMaxPool")
def global_max_pool(image: Value) -> Value:
    return tensors.reduce(image, Combiner.MAXIMUM, range(2, image.rank))


@operator("GlobalLpPool", in_float32=True)
def global_norm_pool(image: Value, *, p: float) -> Value:
    return norm_pool(image, kernel_shape=image.shape[2:], p=p)


@operator("Col2Im", fixed=["image_shape", "block_shape"], in_float32=True)
def add_up_blocks(columns: Value, image_shape: Sizes, block_shape: Sizes, **placement: Any) -> Value:
    shape = (columns.shape[0], columns.shape[1] // math.prod(block_shape), *image_shape)
    window = Placement(**placement).declared(Value(shape, columns.dtype), block_shape)
    blocks = tensors.reshape(columns, (*shape[:2], *block_shape, *window.extent(shape)))
    return _cropped(overlapped(blocks, window), window.before, image_shape)
