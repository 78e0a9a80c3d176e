"""Runs a TinyJit through tinygrad, on any device."""

from typing import Any

import numpy as np

from ..adapter import capture, launches, tensors
from ..artifact.manifest import Manifest
from .engine import KernelTime


class JitEngine:
    def __init__(self, jit: Any, manifest: Manifest) -> None:
        self.jit, self.device = jit, manifest.target.device
        specs = {spec.name: spec for spec in manifest.inputs}
        self.own = {
            name: tensors.from_numpy(np.zeros(specs[name].shape, specs[name].dtype), specs[name].device)
            for name in capture.input_order(jit, list(specs))
        }
        self.current = dict(self.own)
        self.specs = {spec.name: spec for spec in manifest.outputs}
        self.results = dict(zip(self.specs, capture.results(jit)))
        self.own_buffers = {name: tensors.buffer_of(tensor) for name, tensor in self.own.items()}
        self.result_buffers = {name: tensors.buffer_of(tensor) for name, tensor in self.results.items()}
        self.launches = launches.of(jit, list(self.own.values()))
        for launch in self.launches:
            launch.runtime()

    def put(self, name: str, array: np.ndarray, *, keep: bool = False) -> None:
        if self.own_buffers[name].device == "NPY":
            self.wait()  # the last run may still be copying from it
        tensors.write(self.own_buffers[name], array)
        self.current[name] = self.own[name]

    def bind(self, name: str, tensor: Any) -> None:
        buffer = tensors.buffer_of(tensor)
        others = (tensors.buffer_of(value) for other, value in self.current.items() if other != name)
        if any(buffer is used for used in (*self.result_buffers.values(), *others)):
            tensors.copy(self.own_buffers[name], buffer)
            tensor = self.own[name]
        self.current[name] = tensor

    def enqueue(self) -> None:
        capture.enqueue(self.jit, list(self.current.values()))
        self.current = dict(self.own)

    def wait(self) -> None:
        tensors.synchronize(self.device)

    def get(self, name: str) -> np.ndarray:
        return tensors.read(self.result_buffers[name], self.specs[name].shape, self.specs[name].dtype)

    def tensor(self, name: str) -> Any:
        return self.results[name]

    def feed(self, input_name: str, output_name: str) -> None:
        tensors.copy(self.own_buffers[input_name], self.result_buffers[output_name])

    def kernel_times(self) -> list[KernelTime]:
        return [
            KernelTime(launch.name, launch.work_items, launch.local_size, launch.seconds(), launch.flops)
            for launch in self.launches
            if launch.program is not None
        ]
