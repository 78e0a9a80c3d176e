"""Tensors as strided views of storage, so that transposing, slicing and most reshaping cost nothing."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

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


@dataclass(frozen=True)
class Pick:
    """A part of an element's offset that is read from a list. An index out of range names the nearer end."""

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

    @staticmethod
    def new(shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> "View":
        """`order` lists the axes from the outermost to the innermost."""
        strides, step = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis], step = step, step * shape[axis]
        return View(Storage(step, np.dtype(dtype)), tuple(shape), tuple(strides))

    @staticmethod
    def of(array: np.ndarray) -> "View":
        """What numpy only repeats is stored once."""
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
        """Roughly how far apart neighbours lie along each axis."""
        return [
            abs(stride) + sum(abs(pick.stride) for pick in self.picks if pick.indices.strides[axis])
            for axis, stride in enumerate(self.strides)
        ]

    @property
    def order(self) -> list[int]:
        """Axes of one element, and repeated ones, count as outermost."""
        steps = self.steps
        return sorted(range(len(steps)), key=lambda axis: -(steps[axis] * (self.shape[axis] > 1) or math.inf))

    def runs_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def is_same_memory(self, other: "View") -> bool:
        """The stride of an axis of one element means nothing."""
        ours, theirs = (
            (view.storage, view.offset, view.picks, merged(view.shape, view.strides)) for view in (self, other)
        )
        return ours == theirs

    def _arranged(
        self, shape: Sequence[int], strides: Sequence[int], alike: Callable[["View"], "View"], shift: int = 0
    ) -> "View":
        """`alike` does the same to the picks' indices."""
        picks = tuple(replace(pick, indices=alike(pick.indices)) for pick in self.picks)
        return View(self.storage, tuple(shape), tuple(strides), self.offset + shift, picks)

    def with_axis(self, axis: int) -> "View":
        return self.regroup((*self.shape[:axis], 1, *self.shape[axis:]))

    def permute(self, axes: Sequence[int]) -> "View":
        shape, strides = ([sizes[axis] for axis in axes] for sizes in (self.shape, self.strides))
        return self._arranged(shape, strides, lambda view: view.permute(axes))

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
        """Of an image: (batch, channel, *extent, *size). Margins lie outside it, and must not be read."""
        apart = (np.multiply(self.strides[2:], steps).tolist() for steps in (window.strides, window.dilations))
        shape, start = (
            (*self.shape[:2], *window.extent(self.shape), *window.size),
            np.dot(window.before, self.strides[2:]),
        )
        return View(self.storage, shape, (*self.strides[:2], *next(apart), *next(apart)), self.offset - int(start))

    def can_take(self, axis: int) -> bool:
        return self.shape[axis] == 1 or not any(pick.indices.strides[axis] for pick in self.picks)

    def take(self, axis: int, indices: "View") -> "View":
        """Along an axis, the elements that a list names."""
        repeated = self.narrow(axis, 0, indices.size, 0)
        if self.shape[axis] == 1 or not self.strides[axis]:
            return repeated
        lined_up = indices.regroup((indices.size, *[1] * (len(self.shape) - 1 - axis))).broadcast(repeated.shape)
        return replace(repeated, picks=(*repeated.picks, Pick(lined_up, self.shape[axis], self.strides[axis])))

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if the elements would have to move."""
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
        return self._arranged(shape, strides[::-1], lambda view: view.regroup(shape))

    def regroup(self, shape: Sequence[int]) -> "View":
        """A reshape that is known to move nothing, such as one that divides axes, or adds and drops those of one."""
        view = self.reshape(shape)
        assert view is not None
        return view


def merged(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """(size, stride) of the fewest axes that visit the same addresses in the same order."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs


def offset_of(index: str, shape: Sequence[int], strides: Sequence[int], integer: str = "long") -> str:
    """C for the offset of the element with a flat index."""
    terms, inner, total = [], 1, math.prod(shape)
    for size, stride in reversed(merged(shape, strides)):
        term = f"({index})" if inner == 1 else f"(unsigned)({index}) / {inner}"
        inner *= size
        if stride:
            place = term if inner == total else f"(unsigned){term.removeprefix('(unsigned)')} % {size}"
            terms.append(
                f"({integer}){place if place == f'({index})' else f'({place})'}" + f" * {stride}" * (stride != 1)
            )
    return " + ".join(terms) or "0"
