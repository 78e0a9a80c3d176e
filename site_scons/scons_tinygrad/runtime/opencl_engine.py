"""Runs a Program on an OpenCL device. Inputs and outputs are the host's arrays, which the runtime copies."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..errors import Error
from ..formats.artifact import Device
from ..formats.manifest import Manifest
from ..formats.ports import Placed, placed_variants
from . import locking
from .binding import CARRIES_STATE, STOPS_AT_CHECKS, Instance, ProgramFile
from .program_engine import ProgramEngine
from .tensor_bridge import bridge


def engines_for(file: ProgramFile, whole: Manifest) -> "list[OpenClEngine]":
    """They hold tinygrad's lock, as a call may make Tensors. One GPU would not run two models at once anyway."""
    instance = Instance(file, 1, Error)
    return [OpenClEngine(instance, variant, locking.TINYGRAD) for variant in placed_variants(whole)]


class OpenClEngine(ProgramEngine):
    driver: str | None = Device.CL

    def __init__(self, instance: Instance, variant: Placed, lock: Any) -> None:
        super().__init__(instance, variant, lock)
        hidden = self._interface.variant.hidden
        # A step brings these back with it, so that it waits for the device only once.
        self._fetched = [spec for spec in self._outputs.values() if spec.name not in hidden and not spec.varying]
        self._results: dict[str, np.ndarray] = {}

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        ordered = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        self._results = {spec.name: np.empty(spec.shape, spec.dtype) for spec in self._fetched}
        lent = {self._input_ports[name]: array.ctypes.data for name, array in ordered.items()}
        lent |= {self._output_ports[name]: array.ctypes.data for name, array in self._results.items()}
        self._run(lent, CARRIES_STATE | STOPS_AT_CHECKS * stops_at_checks)

    def get(self, name: str) -> np.ndarray:
        if name in self._results:
            return self._results.pop(name)
        spec = self._outputs[name]
        return self.instance.read(self.instance.memory(self._output_ports[name]), spec.shape, spec.dtype)

    def put_part(self, name: str, value: Any) -> None:
        dense = np.ascontiguousarray(value)
        self.instance.queue_part(self._input_ports[name], dense.shape, dense.ctypes.data, is_written=True)

    def get_parts(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        found = {name: np.empty(shape, self._outputs[name].dtype) for name, shape in shapes.items()}
        for name, array in found.items():
            self.instance.queue_part(self._output_ports[name], array.shape, array.ctypes.data, is_written=False)
        return found

    def tensor(self, name: str, part: tuple[slice, ...] = ()) -> Any:
        """It is a copy, since tinygrad's kernels cannot reach the memory of another context."""
        return bridge().from_numpy(self.get(name)[part], self._outputs[name].device)
