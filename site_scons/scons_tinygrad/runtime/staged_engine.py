"""Runs the CPU artifacts of version 0.1.0, in which stages of C kernels alternate with tinygrad's own.

Their pickles carry a dispatcher, which reads a table with one row for each task.
"""

import ctypes
import time
from dataclasses import replace
from typing import Any

import numpy as np

from ..adapter import launches, tensors
from ..adapter.pickling import ALIGNMENT
from ..formats.manifest import Manifest
from .cpu_engine import YIELD, CpuEngine
from .engine import KernelTime

_AFTER, _ARGUMENTS = 1, 3
_CONTROL_WORDS = 32
_DISPATCH = ctypes.CFUNCTYPE(None, *[ctypes.c_uint64] * 6)


class StagedEngine(CpuEngine):
    def __init__(self, jit: Any, manifest: Manifest, threads: int) -> None:
        super().__init__(jit, manifest)
        self._build_table(jit.extras["steps"])
        self._control = np.zeros(_CONTROL_WORDS, np.uint64)
        self._entry = _DISPATCH(launches.entry_point(launches.runtime_of(jit.extras["dispatcher"], "CPU")))
        self._arguments = self._arguments_for(self._table)
        self._share([step.global_size[0] for step, _ in self._steps], threads)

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
        return self._control.ctypes.data, table.ctypes.data, *table.shape, YIELD

    def _point_at(self, name: str, address: int) -> None:
        rows, columns, offsets = self._cells[name]
        self._table[rows, columns] = offsets + address

    def _alignment_of(self, name: str) -> int:
        return ALIGNMENT if name in self._needs_alignment else super()._alignment_of(name)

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
