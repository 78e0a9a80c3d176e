"""Runs a CPU artifact through the C runtime that its pickle holds. native/program.h describes the table."""

import ctypes
import mmap
import time
import weakref
from collections import deque
from typing import Any

import numpy as np

from ..adapter import launches, tensors
from ..errors import Error
from ..formats.manifest import Manifest
from . import native
from .cpu_engine import YIELD, CpuEngine
from .engine import KernelTime

_SHARE_TASKS = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)
_WORTH_HANDING_OVER = 1 << 18  # bytes of an output, which is then not copied


class _Results:
    """The arrays that runs write one output to. Memory comes back when the caller has dropped every view of it."""

    def __init__(self, like: np.ndarray, slot: int) -> None:
        self._like, self.slot = like, slot
        self._free: deque[tuple[mmap.mmap, int]] = deque(maxlen=2)

    def fresh(self) -> tuple[np.ndarray, int]:
        """With its address."""
        memory, address = self._free.pop() if self._free else (mmap.mmap(-1, self._like.nbytes, mmap.MAP_PRIVATE), 0)
        array: np.ndarray = np.ndarray(self._like.shape, self._like.dtype, memory)
        address = address or array.ctypes.data
        weakref.finalize(array, self._free.append, (memory, address)).atexit = False
        return array, address


class ProgramEngine(CpuEngine):
    def __init__(self, jit: Any, manifest: Manifest, threads: int) -> None:
        super().__init__(jit, manifest)
        call = next((launch for launch in self.launches if launch.name == native.KERNEL_NAME), None)
        if call is None:
            raise Error("it launches no kernel")
        _, table, constants, scratch, *_ = call.buffers
        self._table = tensors.host_bytes(table).view(np.int64)
        self._code = launches.entry_point(call.runtime())
        views = [*self.input_views.values(), *self.output_views.values()]
        addresses = [tensors.address_of(constants), tensors.address_of(scratch), *(view.ctypes.data for view in views)]
        self._buffers = np.array(addresses, np.uint64)
        self._large_outputs = {
            name: _Results(view, slot)
            for slot, (name, view) in enumerate(self.output_views.items(), start=2 + len(self.input_views))
            if view.nbytes >= _WORTH_HANDING_OVER and name not in manifest.state.values()
        }
        self._written: dict[str, np.ndarray] = {}
        self._slots = {name: slot for slot, name in enumerate(self.input_views, start=2)}
        self._entry, self._run = _SHARE_TASKS(self._code + native.SHARE_TASKS_AT), self._run_of(self._table)
        self._arguments = (self._run.ctypes.data,)
        self._share(native.launches_in(self._table)[:, native.TASKS].tolist(), threads)
        self._run[native.HELPERS] = len(self._helpers)

    def _run_of(self, table: np.ndarray) -> np.ndarray:
        run = np.zeros(native.RUN_WORDS, np.uint64)
        offsets = self._code + native.KERNEL_OFFSETS_AT
        run[:5] = np.array([table.ctypes.data, self._buffers.ctypes.data, self._code, offsets, YIELD], np.uint64)
        return run

    def _point_at(self, name: str, address: int) -> None:
        self._buffers[self._slots[name]] = address

    def enqueue(self) -> None:
        if self._large_outputs:
            self._renew_outputs()
        super().enqueue()

    def _renew_outputs(self) -> None:
        self._written.clear()
        for name, results in self._large_outputs.items():
            self._written[name], self._buffers[results.slot] = results.fresh()

    def get(self, name: str) -> np.ndarray:
        return self._written[name] if name in self._written else super().get(name)

    def tensor(self, name: str) -> Any:
        """From now on it is written to the Tensor's own memory."""
        if name in self._written:
            self.output_views[name][...] = self._written.pop(name)
            self._buffers[self._large_outputs.pop(name).slot] = self.output_views[name].ctypes.data
        return super().tensor(name)

    def kernel_times(self) -> list[KernelTime]:
        """On one thread. Each launch in turn is made the first of a copy of the table, and its tasks the only ones."""
        self._renew_outputs()
        times, table = [], self._table.copy()
        run = self._run_of(table)
        address, first = run.ctypes.data, native.launches_in(table)[0]
        for kernel, launch in zip(self._kernels, native.launches_in(self._table)):
            first[:] = launch
            first[native.LOOP], table[native.TASK_COUNT] = 0, launch[native.TASKS]
            start = time.perf_counter()
            self._entry(address, 1)
            seconds = time.perf_counter() - start
            times.append(KernelTime(kernel.name, (int(launch[native.TASKS]),), None, seconds, kernel.flops))
        return times
