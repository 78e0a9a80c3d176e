"""Runs a TinyJit through tinygrad, on any device."""

from typing import Any

import numpy as np

from ..adapter import alternate, capture, devices, launches, tensors
from ..formats.manifest import Device, Manifest, first_runs
from . import turns
from .engine import Engine, KernelTime


class JitEngine(Engine):
    def __init__(self, jit: Any, manifest: Manifest) -> None:
        self.jit, self.device, self._kernels = jit, manifest.target.device, manifest.kernels
        self.turn = turns.TINYGRAD
        self.driver = None if devices.survives_fork(self.device) else self.device
        interface = manifest.interface.without_empty()
        self.input_specs = specs = {spec.name: spec for spec in interface.inputs}
        self.own = {
            name: tensors.private_zeros(specs[name].shape, specs[name].dtype, specs[name].device)
            for name in capture.input_order(jit, list(specs))
        }
        self.current = dict(self.own)
        self.specs = {spec.name: spec for spec in interface.outputs}
        self.results = dict(zip(self.specs, capture.results(jit)))
        self.own_buffers = {name: tensors.buffer_of(tensor) for name, tensor in self.own.items()}
        self.launches = launches.of(jit, list(self.own.values()))
        for launch in self.launches:
            launch.runtime()
            for buffer in launch.buffers:
                tensors.allocate_privately(buffer)
        self.result_buffers = {name: tensors.buffer_of(tensor) for name, tensor in self.results.items()}
        # QCOM copies only with the CPU. So two JITs take turns, each reading the state that the other wrote.
        self._alternating: list[tuple[Any, dict[str, Any]]] = []
        self._state, self._has_run = interface.state, False
        if interface.state and self.device == Device.QCOM and not capture.IS_LEGACY:
            first = {name: self.results[name] for name in interface.state.values()}
            other, second = alternate.writing_elsewhere(jit, list(first.values()))
            self._alternating = [(other, dict(zip(first, second))), (jit, first)]
            self.results |= {name: tensors.Tensor(tensor.uop) for name, tensor in first.items()}

    def put(self, name: str, array: np.ndarray, *, keep: bool = False) -> None:
        if self.own_buffers[name].device == Device.NPY:
            self.wait()  # the last run may still be copying from it
        elif self.device == Device.CL:
            array = array.copy()  # the driver reads it later, when the caller may have changed it
        tensors.write(self.own_buffers[name], array)
        self.current[name] = self.own[name]

    def bind(self, name: str, tensor: Any) -> None:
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

    def wait(self) -> None:
        tensors.synchronize(self.device)

    def get(self, name: str) -> np.ndarray:
        return tensors.read(self.result_buffers[name], self.specs[name].shape, self.specs[name].dtype)

    def tensor(self, name: str) -> Any:
        return self.results[name]

    def feed(self, input_name: str, output_name: str) -> None:
        if self._alternating:
            if self._has_run:
                self._alternating.reverse()
                self._has_run = False
            self.current[input_name] = self._alternating[0][1][output_name]
        else:
            tensors.copy(self.own_buffers[input_name], self.result_buffers[output_name])

    def kernel_times(self) -> list[KernelTime]:
        kernels = first_runs(self._kernels, [launch for launch in self.launches if launch.program is not None])
        return [KernelTime(item.name, item.work_items, item.local_size, item.seconds(), item.flops) for item in kernels]
