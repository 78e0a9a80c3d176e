"""Moves arrays from the host to an artifact's inputs, through memory that the GPU can copy by itself."""

import ctypes
import weakref
from collections.abc import Mapping

import numpy as np

from ...formats.manifest import TensorSpec
from ...formats.warp import Warp
from . import frames
from .driver import DEVICE_MEMORY, HOST_MEMORY, RectangleCopy, cuda, pinned

_lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # to callers, by identity


def pinned_like(spec: TensorSpec) -> np.ndarray:
    return pinned(spec.size * np.dtype(spec.dtype).itemsize).view(spec.dtype).reshape(spec.shape)


def lend(spec: TensorSpec) -> np.ndarray:
    array = pinned_like(spec)
    _lent[id(array)] = array
    return array


class Uploads:
    def __init__(self, specs: Mapping[str, TensorSpec], addresses: Mapping[str, int], warp: Warp | None) -> None:
        self._specs, self._addresses, self._warp = specs, addresses, warp
        self._stages: dict[str, tuple[np.ndarray, int]] = {}
        self._under_way: set[str] = set()

    def wait(self) -> None:
        cuda.cuStreamSynchronize(None)
        self._under_way.clear()

    def send(self, arrays: Mapping[str, np.ndarray]) -> None:
        """When it returns, the arrays are the caller's again."""
        if not self._under_way.isdisjoint(arrays):
            self.wait()
        self._under_way.update(arrays)
        for name, array in arrays.items():
            stage, address = (array, array.ctypes.data) if _lent.get(id(array)) is array else self._stage(name)
            matrix = arrays.get(name.replace("frame", "M")) if name.endswith("frame") else None
            if self._warp and matrix is not None:
                for rectangle in frames.rectangles_read(self._warp, matrix):
                    self._send_rectangle(array, stage, self._addresses[name], rectangle, self._warp.frame.stride)
            else:
                if stage is not array:
                    stage[...] = array
                cuda.cuMemcpyHtoDAsync_v2(self._addresses[name], address, stage.nbytes, None)
        if any(id(array) in _lent for array in arrays.values()):
            self.wait()

    def _stage(self, name: str) -> tuple[np.ndarray, int]:
        if name not in self._stages:
            stage = pinned_like(self._specs[name])
            self._stages[name] = stage, stage.ctypes.data
        return self._stages[name]

    @staticmethod
    def _send_rectangle(frame: np.ndarray, stage: np.ndarray, target: int, part: frames.Rectangle, stride: int) -> None:
        if stage is not frame:
            staged, given = (_rows(memory, part, stride) for memory in (stage, frame))
            staged[...] = given
        copy = RectangleCopy(width=part.width, height=part.height, source_pitch=stride, target_pitch=stride)
        copy.source_memory, copy.source_host = HOST_MEMORY, stage.ctypes.data + part.start
        copy.target_memory, copy.target_device = DEVICE_MEMORY, target + part.start
        cuda.cuMemcpy2DAsync_v2(ctypes.byref(copy), None)


def _rows(frame: np.ndarray, part: frames.Rectangle, stride: int) -> np.ndarray:
    (step,) = frame.strides
    return np.lib.stride_tricks.as_strided(frame[part.start :], (part.height, part.width), (stride * step, step))
