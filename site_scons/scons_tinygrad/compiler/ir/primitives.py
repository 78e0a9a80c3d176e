"""Every primitive but Elementwise, with its rule for shapes and its value on constants.

Their operands are never empty, and their axes never negative. `tensors` has the functions that see to that.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from . import dtypes
from .combiner import Combiner, roomy
from .dtypes import FLOAT, INT32, INT64, Number
from .expression import Expression
from .graph import Primitive, Shape, Value
from .levels import Levels

Type = tuple[Shape, np.dtype]
_FEWEST_SHARED_CHANNELS = 16  # a first layer's weights are small, and its image is seldom channels-last


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _common_type(*operands: Value) -> np.dtype:
    _require(len({operand.dtype for operand in operands}) == 1, "its operands' types differ")
    return operands[0].dtype


def _wide(dtype: np.dtype) -> np.dtype:
    return FLOAT if dtypes.is_float(dtype) else INT32


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


@dataclass(frozen=True)
class Reshape(Primitive):
    shape: Shape
    only_moves = True

    def result(self, x: Value) -> Type:
        _require(math.prod(self.shape) == x.size, f"{x.shape} cannot become {self.shape}")
        return self.shape, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(Primitive):
    axes: tuple[int, ...]
    only_moves = True

    def result(self, x: Value) -> Type:
        _require(sorted(self.axes) == list(range(x.rank)), f"{self.axes} is no order of {x.rank} axes")
        return tuple(x.shape[axis] for axis in self.axes), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class Broadcast(Primitive):
    shape: Shape
    only_moves = True

    def result(self, x: Value) -> Type:
        _require(np.broadcast_shapes(x.shape, self.shape) == self.shape, f"{x.shape} does not fill {self.shape}")
        return self.shape, x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.broadcast_to(x, self.shape)


@dataclass(frozen=True)
class Slice(Primitive):
    axis: int
    places: range
    only_moves = True

    def result(self, x: Value) -> Type:
        ends = (*self.places[:1], *self.places[-1:])
        _require(all(0 <= place < x.shape[self.axis] for place in ends), f"{self.places} leaves {x.shape}")
        return _with(x.shape, self.axis, len(self.places)), x.dtype

    @property
    def index(self) -> tuple[slice, ...]:
        start, stop, step = self.places.start, self.places.stop, self.places.step
        return (*[slice(None)] * self.axis, slice(start, None if stop < 0 else stop, step))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return x[self.index]


@dataclass(frozen=True)
class Concat(Primitive):
    axis: int

    def result(self, *parts: Value) -> Type:
        _require(len({_with(part.shape, self.axis, 0) for part in parts}) == 1, "its operands' shapes differ")
        return _with(parts[0].shape, self.axis, sum(part.shape[self.axis] for part in parts)), _common_type(*parts)

    def evaluate(self, *parts: np.ndarray) -> np.ndarray:
        return np.concatenate(parts, self.axis)


@dataclass(frozen=True)
class Append(Primitive):
    """Writes the first `count` places of a part over those of a cache from `start` on, as far as they fit.

    The places after them may hold anything. So a back end writes into the cache itself, if that is an input.
    """

    axis: int

    def result(self, cache: Value, part: Value, start: Value, count: Value) -> Type:
        _require(_with(cache.shape, self.axis, 0) == _with(part.shape, self.axis, 0), "its operands' shapes differ")
        return cache.shape, _common_type(cache, part)

    def evaluate(self, cache: np.ndarray, part: np.ndarray, start: np.ndarray, count: np.ndarray) -> np.ndarray:
        result = cache.copy()
        target = np.moveaxis(result, self.axis, 0)[int(start) :][: int(count)]
        target[...] = np.moveaxis(part, self.axis, 0)[: len(target)]
        return result


@dataclass(frozen=True)
class Within(Primitive):
    """Passes a tensor on, and says that whatever lies past a length along an axis is padding, which nobody needs."""

    axis: int

    def result(self, x: Value, length: Value) -> Type:
        return x.shape, x.dtype

    def evaluate(self, x: np.ndarray, length: np.ndarray) -> np.ndarray:
        return x


@dataclass(frozen=True)
class Pad(Primitive):
    before: tuple[int, ...]
    after: tuple[int, ...]
    fill: Number

    def result(self, x: Value) -> Type:
        return tuple(map(sum, zip(x.shape, self.before, self.after, strict=True))), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return np.pad(x, list(zip(self.before, self.after)), constant_values=np.array(self.fill, x.dtype))

    def levels_of(self, *operands: Value) -> Levels | None:
        own = operands[0].levels
        return own.padded(list(zip(self.before, self.after))) if own and self.fill == 0 else None


@dataclass(frozen=True)
class Take(Primitive):
    """Along each of `axes`, the elements that a list of indices names. One out of range names the nearer end."""

    axes: tuple[int, ...]
    only_moves = True

    def result(self, x: Value, *lists: Value) -> Type:
        _require(all(indices.rank == 1 and indices.dtype.kind == "i" for indices in lists), "its indices are no list")
        sizes = {axis: indices.size for axis, indices in zip(self.axes, lists, strict=True)}
        return tuple(sizes.get(axis, size) for axis, size in enumerate(x.shape)), x.dtype

    def evaluate(self, x: np.ndarray, *lists: np.ndarray) -> np.ndarray:
        for axis, indices in zip(self.axes, lists):
            x = x.take(indices, axis, mode="clip")
        return x


@dataclass(frozen=True)
class LookUp(Primitive):
    """An element of a table with one axis for each index. One out of range names the nearer end."""

    only_moves = True

    def result(self, table: Value, indices: Value) -> Type:
        _require(table.rank == 1 and indices.dtype.kind == "i", "it needs a flat table, and integers")
        return indices.shape, table.dtype

    def evaluate(self, table: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return table.take(indices, mode="clip")


@dataclass(frozen=True)
class Scatter(Primitive):
    """Writes each row of the updates to the row of the data that its index names. One out of range is dropped.

    Without a combiner, the last of several updates of a row wins.
    """

    combiner: Combiner | None

    def result(self, data: Value, indices: Value, updates: Value) -> Type:
        _require(data.rank == 2 and updates.shape == (*indices.shape, data.shape[1]), "its updates do not fit")
        return data.shape, _common_type(data, updates)

    def evaluate(self, data: np.ndarray, indices: np.ndarray, updates: np.ndarray) -> np.ndarray:
        result, inside = data.copy(), (indices >= 0) & (indices < len(data))
        if self.combiner:
            self.combiner.ufunc.at(result, indices[inside], updates[inside])
        else:
            result[indices[inside]] = updates[inside]
        return result


@dataclass(frozen=True)
class Reduce(Primitive):
    """The axes stay, with one element each."""

    combiner: Combiner
    axes: tuple[int, ...]
    may_drop_nan: bool = False  # for a caller who does not need the largest of a NaN and a number to be NaN

    def result(self, x: Value) -> Type:
        _require(x.dtype != dtypes.BOOL, "it takes numbers")
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape)), x.dtype

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        return self.combiner.of_array(x, self.axes)


@dataclass(frozen=True)
class Accumulate(Primitive):
    """Each row's running total or product."""

    combiner: Combiner

    def result(self, rows: Value) -> Type:
        _require(rows.rank == 2, "it takes rows")
        return rows.shape, rows.dtype

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return self.combiner.ufunc.accumulate(roomy(rows), 1).astype(rows.dtype)


@dataclass(frozen=True)
class Rank(Primitive):
    """The places of each row's least integers, from the least on. Of two that are equal, the earlier comes first."""

    count: int

    def result(self, rows: Value) -> Type:
        _require(rows.rank == 2 and rows.dtype.kind in "iu", "it takes rows of integers")
        _require(0 <= self.count <= rows.shape[1], f"it cannot pick {self.count} of {rows.shape[1]}")
        return (rows.shape[0], self.count), INT64

    def evaluate(self, rows: np.ndarray) -> np.ndarray:
        return np.argsort(rows, 1, kind="stable")[:, : self.count].astype(INT64)


@dataclass(frozen=True)
class MatMul(Primitive):
    """Of stacks of matrices, which are broadcast."""

    widens: bool = False  # its operands are halves and its result float32, or narrow integers and int32
    panel_width: int | None = None  # of its packed weights, in the back end's own unit, if other nodes share them
    keeps_floats: bool = False  # even on a device that rounds the operands of other products to halves

    def result(self, left: Value, right: Value) -> Type:
        _require(min(left.rank, right.rank) >= 2 and left.shape[-1] == right.shape[-2], "its depths differ")
        stacks = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return (*stacks, left.shape[-2], right.shape[-1]), _wide(left.dtype) if self.widens else _common_type(
            left, right
        )

    def evaluate(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            dtype = _wide(left.dtype) if self.widens else left.dtype
            return (roomy(left.astype(dtype, copy=False)) @ roomy(right)).astype(dtype)


@dataclass(frozen=True)
class Window:
    """One entry for each axis of an image after its batch and its channels."""

    size: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @property
    def spans(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilations))

    def in_two_dimensions(self) -> Window:
        """A line is a picture of one row."""
        if len(self.size) != 1:
            return self
        return Window((1, *self.size), (1, *self.strides), (1, *self.dilations), (0, *self.before), (0, *self.after))

    def extent(self, image: Shape) -> Shape:
        """How many windows fit along each axis."""
        sides = zip(image[2:], self.before, self.after, self.spans, self.strides, strict=True)
        extent = tuple((side + before + after - span) // stride + 1 for side, before, after, span, stride in sides)
        _require(min(extent) > 0 and min(*self.before, *self.after) >= 0, f"its window does not fit {image}")
        return extent

    def contents(self, image: np.ndarray, fill: Number) -> np.ndarray:
        """(batch, channel, *extent, *size)."""
        margins = [(0, 0), (0, 0), *zip(self.before, self.after)]
        padded = np.pad(image, margins, constant_values=np.array(fill, image.dtype))
        every = np.lib.stride_tricks.sliding_window_view(padded, self.spans, tuple(range(2, image.ndim)))
        return every[tuple(slice(None, None, step) for step in (1, 1, *self.strides, *self.dilations))]


@dataclass(frozen=True)
class Conv(Primitive):
    window: Window
    groups: int
    widens: bool = False  # as for MatMul
    allows_winograd: bool = False
    panel_width: int | None = None  # likewise
    keeps_floats: bool = False  # likewise
    fill: int = 0  # of the margins. Only NVIDIA's products of bytes have any other, which is their zero point

    def fixes_depth_order(self, channels: int) -> bool:
        """Returns whether its weights must be packed channels-last, whatever the image's layout, to be shared."""
        return self.panel_width is not None and channels >= _FEWEST_SHARED_CHANNELS * self.groups

    def result(self, image: Value, weights: Value) -> Type:
        _require(weights.shape[2:] == self.window.size, "its weights do not fill its window")
        fits = image.shape[1] == weights.shape[1] * self.groups and weights.shape[0] % self.groups == 0
        _require(fits, f"its weights do not suit {image.shape[1]} channels in {self.groups} groups")
        shape = (image.shape[0], weights.shape[0], *self.window.extent(image.shape))
        return shape, _wide(image.dtype) if self.widens else _common_type(image, weights)

    def evaluate(self, image: np.ndarray, weights: np.ndarray) -> np.ndarray:
        image = image.astype(_wide(image.dtype)) if self.widens else image
        extent, taps = self.window.extent(image.shape), math.prod(self.window.size)
        patches = self.window.contents(roomy(image), self.fill)
        patches = patches.reshape(len(image), self.groups, -1, math.prod(extent), taps)
        filters = roomy(weights).reshape(self.groups, -1, weights.shape[1], taps)
        sums = np.einsum("bgcpt,gfct->bgfp", patches, filters)
        return sums.reshape(len(image), -1, *extent).astype(image.dtype)


@dataclass(frozen=True)
class CentredConv(Conv):
    """Of bytes less a zero point, with so few taps that float32 holds every sum. Only the CPU has it."""

    def result(self, image: Value, weights: Value, *_zero: Value) -> Type:
        return super().result(Value(image.shape, FLOAT), Value(weights.shape, FLOAT))

    def evaluate(self, image: np.ndarray, weights: np.ndarray, *zero: np.ndarray) -> np.ndarray:
        return super().evaluate(image.astype(FLOAT) - zero[0].astype(FLOAT), weights.astype(FLOAT))


@dataclass(frozen=True)
class Pool(Primitive):
    """The sum or the largest of what each window holds of the image. A NaN is the largest of all."""

    combiner: Combiner
    window: Window

    def result(self, image: Value) -> Type:
        _require(self.combiner in (Combiner.SUM, Combiner.MAXIMUM), f"it cannot pool by {self.combiner.value}")
        return (*image.shape[:2], *self.window.extent(image.shape)), image.dtype

    def evaluate(self, image: np.ndarray) -> np.ndarray:
        contents = self.window.contents(roomy(image), self.combiner.start(image.dtype))
        return self.combiner.ufunc.reduce(contents, tuple(range(image.ndim, contents.ndim))).astype(image.dtype)


@dataclass(frozen=True)
class Fused(Primitive):
    """An expression over the operands. A `head` takes the first few of them, and its result stands in their place."""

    shape: Shape
    expression: Expression
    head: Primitive | None = None
    head_operands: int = 0

    def result(self, *operands: Value) -> Type:
        if self.head:
            _require(self.head.result(*operands[: self.head_operands])[0] == self.shape, "its head has another shape")
        return self.shape, self.expression.dtype

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        produced = [self.head.evaluate(*operands[: self.head_operands])] if self.head else []
        return np.broadcast_to(self.expression.on_arrays([*produced, *operands[self.head_operands :]]), self.shape)
