"""Runs a TinyJit through the internals of tinygrad, which keep inputs and state on the device, and show the kernels."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..adapter import alternate, capture, devices, launches, tensors
from ..formats.artifact import Device
from ..formats.manifest import Manifest, TensorSpec, first_runs
from ..verify.cases import Inside
from . import locking
from .engine import KernelTime, QueueEngine
from .layer_memory import Memory, runs_of, tensors_in
from .plain_engine import innermost, results_of
from .tensor_bridge import bridge


class JitEngine(QueueEngine):
    def __init__(self, jit: Any, manifest: Manifest) -> None:
        self.jit = jit = innermost(jit)
        self.device, self._manifest = manifest.target.device, manifest
        self.lock = locking.TINYGRAD
        self.driver = None if devices.survives_fork(self.device) else self.device
        self.interface = interface = manifest.interface.without_empty()
        self.input_specs = specs = {spec.name: spec for spec in interface.inputs}
        self.own = {
            name: tensors.private_zeros(specs[name].shape, specs[name].dtype, specs[name].device)
            for name in capture.input_order(jit, list(specs))
        }
        self.current = dict(self.own)
        self.specs = {spec.name: spec for spec in interface.outputs}
        self.results = dict(zip(self.specs, results_of(jit)))
        self.own_buffers = {name: tensors.buffer_of(tensor) for name, tensor in self.own.items()}
        self.launches = launches.of(jit, list(self.own.values()))
        for launch in self.launches:
            launch.runtime()
            for buffer in launch.buffers:
                tensors.allocate_privately(buffer)
        self.result_buffers = {name: tensors.buffer_of(tensor) for name, tensor in self.results.items()}
        # QCOM copies only with the CPU. So two JITs alternate, each reading the state that the other wrote.
        self._alternating: list[tuple[Any, dict[str, Any]]] = []
        self._state, self._has_run = interface.state, False
        if interface.state and self.device == Device.QCOM:
            first = {name: self.results[name] for name in interface.state.values()}
            other, second = alternate.writing_elsewhere(jit, list(first.values()))
            self._alternating = [(other, dict(zip(first, second))), (jit, first)]
            self.results |= {name: tensors.Tensor(tensor.uop) for name, tensor in first.items()}

    def taken(self, spec: TensorSpec, tensor: Any) -> Any:
        (shape, dtype, device), tensor = bridge().describe(tensor), tensors.whole(tensor)
        if (dtype, device) != (spec.dtype, spec.device) or device == Device.NPY or spec.index_limit is not None:
            return tensors.read(tensors.buffer_of(tensor), shape, dtype)
        return tensor

    def state_at_risk(self, name: str, given: Any) -> np.ndarray:
        spec = self.input_specs[name]
        return tensors.read(tensors.buffer_of(self.current[name]), spec.shape, spec.dtype)

    def put(self, name: str, value: Any) -> None:
        if isinstance(value, np.ndarray):
            self._write(name, value)
        else:
            self._bind(name, value)

    def _write(self, name: str, array: np.ndarray) -> None:
        if self.own_buffers[name].device == Device.NPY:
            bridge().synchronize(self.device)  # the last run may still be copying from it
        elif self.device == Device.CL:
            array = array.copy()  # the driver reads it later, when the caller may have changed it
        tensors.write(self.own_buffers[name], array)
        self.current[name] = self.own[name]

    def _bind(self, name: str, tensor: Any) -> None:
        buffer = tensors.buffer_of(tensor)
        others = (tensors.buffer_of(value) for other, value in self.current.items() if other != name)
        written = self.result_buffers | self._next_state_buffers()
        if any(buffer is used for used in (*written.values(), *others)):
            tensors.copy(self.own_buffers[name], buffer)
            tensor = self.own[name]
        self.current[name] = tensor

    def _next_state_buffers(self) -> dict[str, Any]:
        state = self._alternating[-1][1] if self._alternating else {}
        return {name: tensors.buffer_of(tensor) for name, tensor in state.items()}

    def enqueue(self) -> None:
        jit, state = self._alternating[-1] if self._alternating else (self.jit, {})
        capture.enqueue(jit, list(self.current.values()))
        # Until `feed` moves the state on, it stays where it was, so that a call which fails leaves it alone.
        self.current = self.own | {name: self.current[name] for name in self._state if self._alternating}
        self.result_buffers |= self._next_state_buffers()
        for name, tensor in state.items():
            self.results[name].uop = tensor.uop  # a Tensor that the caller kept shows the newest run, as elsewhere
        self._has_run = True

    def get(self, name: str) -> np.ndarray:
        return tensors.read(self.result_buffers[name], self.specs[name].shape, self.specs[name].dtype)

    def tensor(self, name: str, part: tuple[slice, ...] = ()) -> Any:
        return self.results[name][part] if part else self.results[name]

    def feed(self, input_name: str, output_name: str) -> None:
        if self._alternating:
            if self._has_run:
                self._alternating.reverse()
                self._has_run = False
            self.current[input_name] = self._alternating[0][1][output_name]
        else:
            tensors.copy(self.own_buffers[input_name], self.result_buffers[output_name])

    def kernel_times(self) -> list[KernelTime]:
        kernels = first_runs(self._manifest.kernels, [launch for launch in self.launches if launch.program is not None])
        return [KernelTime(item.name, item.work_items, item.local_size, item.seconds(), item.flops) for item in kernels]

    def inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        for name in self.input_specs:
            self._write(name, inputs[name])
        if not self._manifest.stats["c_kernels"]:
            return Inside({}, [_bytes_of(launch.buffers[0]) for launch in self._kernels_as_they_run()])
        # Our kernels for AMD are launched one by one. Those that an earlier release wrote for a CPU are one launch.
        return Inside({} if self.device == Device.CPU else tensors_in(self._manifest, self._last_runs()))

    def _kernels_as_they_run(self) -> Iterator[launches.Launch]:
        for launch in self.launches:
            if launch.program is None:
                tensors.write(launch.buffers[0].ensure_allocated(), _bytes_of(launch.buffers[1]))
            else:
                launch.seconds()
                yield launch

    def _last_runs(self) -> Iterator[tuple[int, Memory]]:
        for launch, (kernel, is_last) in zip(self._kernels_as_they_run(), runs_of(self._manifest)):
            if is_last:
                yield kernel, partial(_downloaded, launch.buffers)


def _downloaded(buffers: list[Any], place: int, first: int, size: int) -> np.ndarray:
    return _bytes_of(tensors.bytes_within(buffers[place].base, buffers[place].offset + first, size))


def _bytes_of(buffer: Any) -> np.ndarray:
    return tensors.read(buffer.ensure_allocated(), (buffer.nbytes,), np.uint8)
