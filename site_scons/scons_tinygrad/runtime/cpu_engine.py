"""Runs a CPU artifact with one call into C per thread. worker/cpu/dispatcher.c reads the table that is built here."""

import ctypes
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ..adapter import launches, tensors
from ..adapter.pickling import ALIGNMENT
from ..formats.manifest import Manifest
from . import turns
from .engine import KernelTime
from .jit_engine import JitEngine

_AFTER, _ARGUMENTS = 1, 3
_CONTROL_WORDS = 32
_WORTH_READING_IN_PLACE = 1 << 16
_WORTH_WAKING_A_THREAD = 12  # tasks that others could take
_DISPATCH = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 6)


class CpuEngine(JitEngine):
    def __init__(self, jit: Any, manifest: Manifest, threads: int) -> None:
        super().__init__(jit, manifest)
        self.turn, self.driver = turns.own_lock(), None
        self.input_views = {spec.name: _view(self.own_buffers[spec.name], spec) for spec in manifest.inputs}
        self.output_views = {name: _view(self.result_buffers[name], spec) for name, spec in self.specs.items()}
        self._lent: dict[str, Any] = {}
        self._build_table(jit.extras["steps"])
        self._control = np.zeros(_CONTROL_WORDS, np.uint64)
        self._entry = _DISPATCH(launches.entry_point(launches.runtime_of(jit.extras["dispatcher"], "CPU")))
        self._yield = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value
        self._arguments = self._arguments_for(self._table)
        tasks = [step.global_size[0] for step, _ in self._steps]
        widest = max(tasks) if sum(tasks) - len(tasks) >= _WORTH_WAKING_A_THREAD else 1
        self._start_helpers(min(threads, widest) - 1)

    def _start_helpers(self, count: int) -> None:
        self._helpers: list[queue.SimpleQueue[Any]] = [queue.SimpleQueue() for _ in range(count)]
        for inbox in self._helpers:
            threading.Thread(target=_help, args=(inbox, self._entry), name="scons-tinygrad", daemon=True).start()
            weakref.finalize(self, inbox.put, None)
        self._process = os.getpid()

    def _build_table(self, our_steps: dict[str, list[tuple[str, int, int]]]) -> None:
        """One row per task: a function, how many rows must end before it starts, and its arguments."""
        rows: list[list[int]] = []
        self._steps: list[tuple[KernelTime, int]] = []
        self._uses: dict[str, list[tuple[int, int, int]]] = {name: [] for name in self.own}
        self._needs_alignment = set()
        input_of = {id(buffer): name for name, buffer in self.own_buffers.items()}
        numbers = {
            (step, task): None
            for steps in our_steps.values()
            for step, (_, tasks, _) in enumerate(steps)
            for task in range(tasks)
        }
        self._task_numbers = np.array(list(numbers) or [(0, 0)], np.int64)
        address_of_task = {pair: self._task_numbers.ctypes.data + 16 * index for index, pair in enumerate(numbers)}
        for launch in self.launches:
            function = launches.entry_point(launch.runtime()) if launch.program is not None else 0
            ours = our_steps.get(launch.name)
            buffers = launch.buffers[:-1] if ours else launch.buffers
            addresses = [tensors.address_of(buffer) for buffer in buffers]
            inputs = [
                (slot, input_of[id(buffer.base)], buffer.offset)
                for slot, buffer in enumerate(buffers)
                if id(buffer.base) in input_of
            ]
            tasks = launch.global_size[0] if launch.takes_core_id else 1
            for step, (name, count, flops) in enumerate(ours or [(launch.name, tasks, launch.flops)]):
                first = len(rows)
                self._steps.append((KernelTime(name, (count,), None, 0.0, flops), first))
                for task in range(count):
                    for slot, input_name, offset in inputs:
                        self._uses[input_name].append((len(rows), _ARGUMENTS + slot, offset))
                    last = address_of_task[step, task] if ours else task if function else buffers[0].nbytes
                    rows.append([function, first, len(addresses) + 1, *addresses, last])
            if function and not ours:
                self._needs_alignment |= {name for _, name, _ in inputs}
        width = max(map(len, rows), default=0)
        self._table = np.array([row + [0] * (width - len(row)) for row in rows], np.uint64).reshape(len(rows), width)
        self._cells = {name: np.array(uses, np.int64).reshape(-1, 3).T for name, uses in self._uses.items()}

    def _arguments_for(self, table: np.ndarray) -> tuple[Any, ...]:
        return self._control.ctypes.data, table.ctypes.data, *table.shape, self._yield

    def _point_at(self, name: str, address: int) -> None:
        rows, columns, offsets = self._cells[name]
        self._table[rows, columns] = offsets + address

    def _lend(self, name: str, address: int, owner: Any) -> bool:
        if address % (ALIGNMENT if name in self._needs_alignment else self.input_views[name].itemsize):
            return False
        self._lent[name] = owner
        self._point_at(name, address)
        return True

    def put(self, name: str, array: np.ndarray, *, keep: bool = False) -> None:
        in_place = not keep and array.nbytes >= _WORTH_READING_IN_PLACE and array.flags.c_contiguous
        if not (in_place and not self._is_output(array) and self._lend(name, array.ctypes.data, array)):
            self.input_views[name][...] = array

    def _is_output(self, array: np.ndarray) -> bool:
        return any(np.may_share_memory(array, view) for view in self.output_views.values())

    def bind(self, name: str, tensor: Any) -> None:
        view = self.input_views[name]
        self.put(name, tensors.host_bytes(tensors.buffer_of(tensor)).view(view.dtype).reshape(view.shape))

    def enqueue(self) -> None:
        if self._helpers and os.getpid() != self._process:
            self._start_helpers(len(self._helpers))  # a fork copies no threads
        for inbox in self._helpers:
            inbox.put(self)
        try:
            self._entry(*self._arguments, 1)
        finally:
            while self._lent:
                name = self._lent.popitem()[0]
                self._point_at(name, self.input_views[name].ctypes.data)

    def wait(self) -> None:
        """A run has ended when `enqueue` returns."""

    def get(self, name: str) -> np.ndarray:
        return self.output_views[name].copy()

    def feed(self, input_name: str, output_name: str) -> None:
        self.input_views[input_name][...] = self.output_views[output_name]

    def kernel_times(self) -> list[KernelTime]:
        """On one thread."""
        times, control = [], np.zeros_like(self._control)
        for step, first in self._steps:
            table = self._table[first : first + step.global_size[0]].copy()
            table[:, _AFTER] = 0
            arguments = control.ctypes.data, *self._arguments_for(table)[1:]
            start = time.perf_counter()
            self._entry(*arguments, 1)
            times.append(replace(step, seconds=time.perf_counter() - start))
        return times


def _view(buffer: Any, spec: Any) -> np.ndarray:
    return tensors.host_bytes(buffer).view(spec.dtype).reshape(spec.shape)


def _help(inbox: queue.SimpleQueue[Any], entry: Callable[..., None]) -> None:
    """Sleeps between runs. It holds the engine only while it works, so that an unused model is freed."""
    while engine := inbox.get():
        entry(*engine._arguments, 0)
        del engine
