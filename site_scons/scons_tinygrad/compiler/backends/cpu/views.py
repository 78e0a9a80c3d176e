"""Tensors as strided views of storage, so that transposing, slicing and most reshaping cost nothing."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np


@dataclass(eq=False)
class Storage:
    size: int
    dtype: np.dtype
    data: np.ndarray | None = None  # weights

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class View:
    storage: Storage
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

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
    def order(self) -> list[int]:
        """Axes of one element, and repeated ones, count as outermost."""
        return sorted(
            range(len(self.shape)), key=lambda axis: -(abs(self.strides[axis]) * (self.shape[axis] > 1) or math.inf)
        )

    def runs_along(self, axis: int) -> bool:
        return self.shape[axis] == 1 or self.strides[axis] == 1

    def is_same_memory(self, other: "View") -> bool:
        """The stride of an axis of one element means nothing."""
        return (self.storage, self.offset, merged(self.shape, self.strides)) == (
            other.storage,
            other.offset,
            merged(other.shape, other.strides),
        )

    def with_axis(self, axis: int) -> "View":
        return self.regroup((*self.shape[:axis], 1, *self.shape[axis:]))

    def permute(self, axes: Sequence[int]) -> "View":
        return replace(
            self, shape=tuple(self.shape[axis] for axis in axes), strides=tuple(self.strides[axis] for axis in axes)
        )

    def broadcast(self, shape: Sequence[int]) -> "View":
        own = (stride if size > 1 else 0 for size, stride in zip(self.shape, self.strides))
        return replace(self, shape=tuple(shape), strides=(*[0] * (len(shape) - len(self.shape)), *own))

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> "View":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return View(self.storage, tuple(shape), tuple(strides), self.offset + start * self.strides[axis])

    def reshape(self, shape: Sequence[int]) -> "View | None":
        """None if the elements would have to move."""
        runs, strides = merged(self.shape, self.strides), []
        left, stride = 1, 1
        for size in reversed(shape):
            if size > 1 and left == 1:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return View(self.storage, tuple(shape), tuple(reversed(strides)), self.offset)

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


def offset_of(index: str, shape: Sequence[int], strides: Sequence[int]) -> str:
    """C for the offset of the element with a flat index."""
    terms, inner, total = [], 1, math.prod(shape)
    for size, stride in reversed(merged(shape, strides)):
        term = f"({index})" if inner == 1 else f"(unsigned)({index}) / {inner}"
        inner *= size
        if stride:
            terms.append(f"(long)({term if inner == total else f'(unsigned){term} % {size}'}) * {stride}")
    return " + ".join(terms) or "0"
