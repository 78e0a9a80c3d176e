"""Moves arrays from the host to an artifact's inputs, through memory that the GPU can copy by itself."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from ...formats.manifest import TensorSpec
from ...formats.warp import Warp
from ..binding import Instance
from . import frames
from .driver import cuda, pinned
from .frames import Rectangle

_WORTH_A_THREAD = 768 << 10  # bytes. One core copies far slower than the GPU does
_lent: weakref.WeakValueDictionary[int, np.ndarray] = weakref.WeakValueDictionary()  # to callers, by identity


def pinned_like(spec: TensorSpec) -> np.ndarray:
    return pinned(spec.size * np.dtype(spec.dtype).itemsize).view(spec.dtype).reshape(spec.shape)


def lend(spec: TensorSpec) -> np.ndarray:
    array = pinned_like(spec)
    _lent[id(array)] = array
    return array


class _Part(NamedTuple):
    """Of a frame."""

    given: np.ndarray
    stage: np.ndarray
    source: int  # the stage's address
    port: int
    rectangle: Rectangle

    def fill_stage(self) -> None:
        self.rectangle.copy(self.stage, self.given)

    def send(self, instance: Instance) -> None:
        start, width, stride, is_read = self.rectangle
        instance.check(instance.upload_rows(self.port, self.source, start, width, stride, len(is_read)))


class Uploads:
    def __init__(
        self,
        instance: Instance,
        specs: Mapping[str, TensorSpec],
        ports: Mapping[str, int],
        warp: Warp | None,
        threads: int,
    ) -> None:
        self._instance, self._specs, self._ports, self._warp, self._threads = instance, specs, ports, warp, threads
        self._targets = {name: instance.memory(port) for name, port in ports.items()}
        self._helpers = ThreadPoolExecutor(max(threads - 1, 1), "scons-tinygrad")
        self._stages: dict[str, tuple[np.ndarray, int]] = {}
        self._under_way: set[str] = set()
        self._matrices = {view.frame: view.matrix for view in warp.views if view.row is None} if warp else {}

    def wait(self) -> None:
        cuda.cuStreamSynchronize(None)
        self._under_way.clear()

    def send(self, arrays: Mapping[str, np.ndarray]) -> None:
        """When it returns, the arrays are the caller's again."""
        if not self._under_way.isdisjoint(arrays):
            self.wait()
        self._under_way.update(arrays)
        parts, reads_the_callers = list[_Part](), False
        for name, array in arrays.items():
            is_pinned = id(array) in _lent
            stage, source = (array, array.ctypes.data) if is_pinned else self._stage(name)
            reads_the_callers |= is_pinned
            if self._warp and self._matrices.get(name) in arrays:
                rectangles = frames.rectangles_read(self._warp, arrays[self._matrices[name]])
                frame = np.ascontiguousarray(array)
                parts += [_Part(frame, stage, source, self._ports[name], rectangle) for rectangle in rectangles]
                continue
            if not is_pinned:
                stage[...] = array
            cuda.cuMemcpyHtoDAsync_v2(self._targets[name], source, stage.nbytes, None)
        for part in self._staged(parts) if parts else ():
            part.send(self._instance)
        if reads_the_callers:
            self.wait()

    def send_part(self, name: str, array: np.ndarray) -> None:
        """For an input whose shape varies."""
        if name in self._under_way:
            self.wait()
        self._under_way.add(name)
        stage, source = self._stage(name)
        stage.reshape(-1)[: array.size].reshape(array.shape)[...] = array
        self._instance.queue_part(self._ports[name], array.shape, source, is_written=True)

    def _stage(self, name: str) -> tuple[np.ndarray, int]:
        if name not in self._stages:
            stage = pinned_like(self._specs[name])
            self._stages[name] = stage, stage.ctypes.data
        return self._stages[name]

    def _staged(self, parts: Sequence[_Part]) -> Iterator[_Part]:
        """Each as soon as it is in pinned memory, so that the GPU copies it while the next is staged."""
        yield from (part for part in parts if part.given is part.stage)
        own, *others = _shares([part for part in parts if part.given is not part.stage], self._threads)
        helping = [self._helpers.submit(_fill_stages, share) for share in others]
        for part in own:
            part.fill_stage()
            yield part
        for share, done in zip(others, helping):
            done.result()
            yield from share


def _fill_stages(parts: Sequence[_Part]) -> None:
    for part in parts:
        part.fill_stage()


def _shares(parts: Sequence[_Part], threads: int) -> list[list[_Part]]:
    """Of about the same size. Each has a band of every part."""
    total = sum(part.rectangle.width * np.count_nonzero(part.rectangle.is_read) for part in parts)
    count = min(max(int(total) // _WORTH_A_THREAD, 1), threads)
    if count == 1:
        return [list(parts)]
    shares: list[list[_Part]] = [[] for _ in range(count)]
    for part in parts:
        ends = [len(part.rectangle.is_read) * share // count for share in range(count + 1)]
        for share, first, end in zip(shares, ends, ends[1:]):
            share += [part._replace(rectangle=part.rectangle.cut(first, end))] * (first < end)
    return shares
