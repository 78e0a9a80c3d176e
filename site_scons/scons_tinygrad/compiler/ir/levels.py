"""The bytes that some weights were made of. Folding constants keeps track of them, so that they can stay bytes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from . import scalars
from .dtypes import FLOAT, INT32


class Levels(NamedTuple):
    """The weights are (steps - zero) * scale, with numpy's broadcasting."""

    steps: np.ndarray
    zero: np.ndarray = np.zeros((), INT32)
    scale: np.ndarray | None = None

    def moved(self, move: Callable[[np.ndarray], np.ndarray]) -> Levels:
        def alike(setting: np.ndarray) -> np.ndarray:
            return (
                setting.reshape(()) if setting.size == 1 else _compact(move(np.broadcast_to(setting, self.steps.shape)))
            )

        return Levels(move(self.steps), alike(self.zero), None if self.scale is None else alike(self.scale))

    def padded(self, margins: Sequence[tuple[int, int]]) -> Levels | None:
        """With weights of zero, if their steps can say so."""
        settings = (setting for setting in (self.zero, self.scale) if setting is not None)
        varies = any(
            size > 1 and any(margin) for own in settings for size, margin in zip(own.shape[::-1], margins[::-1])
        )
        if varies or (self.zero.astype(self.steps.dtype) != self.zero).any():
            return None
        return self._replace(steps=(np.pad(self.steps - self.zero, margins) + self.zero).astype(self.steps.dtype))

    def centred(self) -> np.ndarray:
        """In a byte, if they fit one."""
        wide = self.steps.astype(np.int16) - self.zero.astype(np.int16)
        return wide.astype(np.int8) if wide.min() >= -128 and wide.max() <= 127 else wide

    def varies_only_along(self, axis: int) -> bool:
        axis %= self.steps.ndim
        settings = (setting for setting in (self.zero, self.scale) if setting is not None and setting.size > 1)
        return all(
            setting.size == ((1,) * self.steps.ndim + setting.shape)[axis - self.steps.ndim] for setting in settings
        )


def is_byte(dtype: np.dtype) -> bool:
    return dtype.kind in "iu" and dtype.itemsize == 1


def _compact(array: np.ndarray) -> np.ndarray:
    """With one element along each axis on which it does not vary."""
    for axis in range(array.ndim):
        first = array[(*[slice(None)] * axis, slice(1))]
        array = first if not array.strides[axis] or (array == first).all() else array
    return array.copy()


def after(
    op: scalars.ScalarOp, dtype: np.dtype, arrays: Sequence[np.ndarray], given: Sequence[Levels | None]
) -> Levels | None:
    """Of an operation's result, from those of its operands."""
    if dtype not in (FLOAT, INT32):
        return None
    if op is scalars.CONVERT:
        if is_byte(arrays[0].dtype):
            return Levels(arrays[0])
        return given[0] if given[0] and given[0].scale is None else None
    if op not in (scalars.SUBTRACT, scalars.MULTIPLY):
        return None
    place = int(op is scalars.MULTIPLY and arrays[1].size > arrays[0].size)
    own, other = given[place], arrays[1 - place]
    if not own or own.scale is not None or np.broadcast_shapes(own.steps.shape, other.shape) != own.steps.shape:
        return None
    if op is scalars.MULTIPLY:
        return own._replace(scale=_compact(other)) if dtype == FLOAT else None
    is_zero_point = not own.zero.any() and (np.abs(other) <= 255).all() and (other == np.rint(other)).all()
    return own._replace(zero=_compact(other.astype(INT32))) if is_zero_point else None
