"""Tensors as strided views of storage, so that transposing, slicing and most reshaping cost nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..ir.extents import Extents, reshaped
from ..ir.interning import interned
from ..ir.primitives import Window


@dataclass(eq=False)
class Storage:
    size: int
    dtype: np.dtype
    data: np.ndarray | None = None  # weights
    is_input: bool = False

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def intern(self) -> None:
        """Makes its weights the same flat array as those of any other storage that holds the same."""
        if self.data is not None:
            self.data = interned(self.data if self.data.ndim == 1 else self.data.reshape(-1))


@dataclass(frozen=True)
class Pick:
    """Adds a term to each element's offset that is gathered from a list of indices, clamped to `count`."""

    indices: "View"  # of the shape of the view that it belongs to
    count: int
    stride: int


@dataclass(frozen=True)
class View:
    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    picks: tuple[Pick, ...] = ()
    # How much of it a kernel needs to write. Only transposing and reshaping keep these.
    extents: Extents = field(default_factory=dict, compare=False)

    @staticmethod
    def new(shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> "View":
        """Makes a dense view of new storage. `order` lists the axes from the outermost to the innermost."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return View(Storage(step, np.dtype(dtype)), tuple(shape), tuple(strides))

    @staticmethod
    def of(array: np.ndarray) -> "View":
        """Makes a view of constant data. An axis that numpy only broadcasts is stored once."""
        distinct = array[tuple(slice(None if stride else 1) for stride in array.strides)]
        view = View.new(distinct.shape, array.dtype)
        view.storage.data = np.asarray(distinct)
        return view if distinct.shape == array.shape else view.broadcast(array.shape)

    @property
    def dtype(self) -> np.dtype:
        return self.storage.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def steps(self) -> list[int]:
        """Estimates how far apart neighbours lie along each axis, counting gathers."""
        return [
            abs(stride) + sum(abs(pick.stride) for pick in self.picks if pick.indices.strides[axis])
            for axis, stride in enumerate(self.strides)
        ]

    @property
    def order(self) -> list[int]:
        """Returns the axes from the outermost to the innermost. Broadcast axes and those of size one come first."""
        steps = self.steps
        return sorted(range(len(steps)), key=lambda axis: -(steps[axis] * (self.shape[axis] > 1) or math.inf))

    def runs_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def is_same_memory(self, other: "View") -> bool:
        """Returns whether both views visit the same addresses in the same order."""
        ours, theirs = (
            (view.storage, view.offset, view.picks, merged(view.shape, view.strides)) for view in (self, other)
        )
        return ours == theirs

    def _arranged(
        self, shape: Sequence[int], strides: Sequence[int], alike: Callable[["View"], "View"], shift: int = 0
    ) -> "View":
        """Returns another view of the same storage. `alike` rearranges the picks' indices to match."""
        picks = tuple(replace(pick, indices=alike(pick.indices)) for pick in self.picks)
        return View(self.storage, tuple(shape), tuple(strides), self.offset + shift, picks)

    def needing(self, extents: Extents) -> "View":
        return replace(self, extents=extents) if extents or self.extents else self

    def with_axis(self, axis: int) -> "View":
        return self.regroup((*self.shape[:axis], 1, *self.shape[axis:]))

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = ([sizes[axis] for axis in axes] for sizes in (self.shape, self.strides))
        extents = {place: self.extents[axis] for place, axis in enumerate(axes) if axis in self.extents}
        return self._arranged(shape, strides, lambda view: view.permute(axes)).needing(extents)

    def broadcast(self, shape: Sequence[int]) -> "View":
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides))
        return self._arranged(shape, (*[0] * (len(shape) - len(self.shape)), *own), lambda view: view.broadcast(shape))

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self._arranged(
            shape, strides, lambda view: view.narrow(axis, start, count, step), start * self.strides[axis]
        )

    def windows(self, window: Window) -> "View":
        """Views an image as (batch, channel, *extent, *size). The padding lies outside it, and must not be read."""
        apart = (np.multiply(self.strides[2:], steps).tolist() for steps in (window.strides, window.dilations))
        shape, start = (
            (*self.shape[:2], *window.extent(self.shape), *window.size),
            np.dot(window.before, self.strides[2:]),
        )
        return View(self.storage, shape, (*self.strides[:2], *next(apart), *next(apart)), self.offset - int(start))

    def can_take(self, axis: int) -> bool:
        return self.shape[axis] == 1 or not any(pick.indices.strides[axis] for pick in self.picks)

    def take(self, axis: int, indices: "View") -> "View":
        """Returns a view that gathers along an axis, at a list of indices."""
        repeated = self.narrow(axis, 0, indices.size, 0)
        if self.shape[axis] == 1 or not self.strides[axis]:
            return repeated
        lined_up = indices.regroup((indices.size, *[1] * (len(self.shape) - 1 - axis))).broadcast(repeated.shape)
        return replace(repeated, picks=(*repeated.picks, Pick(lined_up, self.shape[axis], self.strides[axis])))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """Returns a view with another shape, or None if the elements would have to move."""
        if not all(pick.indices.reshape(shape) for pick in self.picks):
            return None
        runs, strides = merged(self.shape, self.strides), []
        left, stride = 1, 1
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        found = self._arranged(shape, strides[::-1], lambda view: view.regroup(shape))
        return found.needing(reshaped(self.extents, self.shape, shape)) if self.extents else found

    def carried_over(self, source: "View", target: "View") -> "View | None":
        """This view picks elements of a dense `source`. Returns one that picks the same of a target of that shape.

        Returns None if one of its axes does not lie within one of the source's.
        """
        axes = [axis for axis in source.order if source.shape[axis] > 1]
        starts, rest = {}, self.offset - source.offset
        for axis in axes:
            starts[axis], rest = divmod(rest, source.strides[axis])
        ends, strides = dict(starts), []
        for size, stride in zip(self.shape, self.strides):
            own = next((axis for axis in axes if source.strides[axis] <= stride), None)
            if size > 1 and stride and (own is None or stride % source.strides[own]):
                return None
            strides.append(0)
            if size > 1 and own is not None:
                ends[own] += stride // source.strides[own] * (size - 1)
                strides[-1] = stride // source.strides[own] * target.strides[own]
        if self.picks or any(ends[axis] >= source.shape[axis] for axis in axes):
            return None
        shift = sum(starts[axis] * target.strides[axis] for axis in axes)
        return target._arranged(self.shape, strides, lambda view: self.carried_over(source, view) or view, shift)

    @property
    def is_all_of_its_storage(self) -> bool:
        dense = self.permute(self.order)
        return not self.picks and merged(dense.shape, dense.strides) == [(self.storage.size, 1)]

    def regroup(self, shape: Sequence[int]) -> "View":
        """Reshapes in a way that is known to move nothing, such as splitting axes, or adding those of size one."""
        view = self.reshape(shape)
        assert view is not None
        return view


def merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns the size and stride of the fewest axes that visit the same addresses in the same order."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs
