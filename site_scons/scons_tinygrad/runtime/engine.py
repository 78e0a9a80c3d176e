"""What a Model needs from whatever runs it."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from ..errors import Error
from ..formats.manifest import CHECKS, Interface, TensorSpec
from ..verify.cases import Inside


class KernelTime(NamedTuple):
    name: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    seconds: float
    flops: int = 0


class Engine:
    lock: AbstractContextManager[Any]  # held for each call
    driver: str | None  # the device that it needs, if that does not survive a fork
    reads_gpu_arrays = False  # in place, whichever library made them

    def new_buffer(self, spec: TensorSpec) -> np.ndarray:
        """Returns zeros, in the memory from which it takes an input fastest."""
        return np.zeros(spec.shape, spec.dtype)

    def taken(self, spec: TensorSpec, tensor: Any) -> Any:
        """Returns a tinygrad Tensor of the input's shape as a numpy array, or in a form that `step` reads in place."""
        return tensor.numpy()

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        """Runs once and carries the state on. A check that stops it is an Error, and then nothing is carried on."""
        raise NotImplementedError

    def step_from_c(self) -> Callable[[], None] | None:
        """Returns a function that repeats the last step as a C program would call it, if this is a library."""
        return None

    def state_at_risk(self, name: str, given: Any) -> np.ndarray | None:
        """Returns a copy of the state if a step would replace it with `given` before its checks, or else None."""
        raise NotImplementedError

    def put(self, name: str, value: Any) -> None:
        """Sets an input. One that is state keeps the value until it is fed."""
        raise NotImplementedError

    def put_part(self, name: str, value: Any) -> None:
        """Sets the start of each axis of an input whose shape varies. Only our own kernels have those."""
        raise NotImplementedError

    def get_parts(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
        """Returns a copy of the start of each axis of these outputs, whose shapes vary."""
        raise NotImplementedError

    def whole_state(self, name: str) -> np.ndarray:
        raise NotImplementedError

    def reset(self) -> None:
        raise NotImplementedError

    def get(self, name: str) -> np.ndarray:
        """Returns a copy of an output of the last step."""
        raise NotImplementedError

    def prepare_tensors(self) -> None:
        """This comes once, before the first step whose outputs are wanted as Tensors, and refuses if there are none."""

    def tensor(self, name: str, part: tuple[slice, ...] = ()) -> Any:
        """Returns an output as a Tensor, or the first elements of it along each axis."""
        raise NotImplementedError

    def kernel_times(self) -> list[KernelTime]:
        """Runs each kernel once, even if it is in a loop, and times it. It is empty if the kernels cannot be seen."""
        return []

    def inside(self, inputs: Mapping[str, np.ndarray]) -> Inside:
        """Runs one kernel at a time, and returns what can be read of the tensors between. It may change the state."""
        return Inside({})


class QueueEngine(Engine):
    """An engine for kernels that are not our own, which leaves the state and the checks to Python.

    State passes from one variant to another through the host's memory.
    """

    interface: Interface  # without empty tensors
    siblings: Sequence["QueueEngine"] = ()  # of the artifact's other variants

    def enqueue(self) -> None:
        raise NotImplementedError

    def feed(self, input_name: str, output_name: str) -> None:
        raise NotImplementedError

    def step(self, inputs: Mapping[str, Any], *, stops_at_checks: bool) -> None:
        given = {name: _on_the_host(value) for name, value in inputs.items() if name in self.interface.variant.reads}
        for name, value in {**inputs, **given}.items():
            self.put(name, value)
        self.enqueue()
        if stops_at_checks and self.interface.checks and (failed := self.get(CHECKS)).any():
            raise Error(self.interface.checks[failed.argmax()].complaint)
        for input_name, output_name in self.interface.state.items():
            self.feed(input_name, output_name)
        for name in {**given, **self.interface.feeds} if self.siblings else ():
            if readers := [other for other in self.siblings if name in other.interface.state_inputs]:
                array = given[name] if name in given else self.get(self.interface.feeds[name])
                for other in readers:
                    other.put(name, array)

    def reset(self) -> None:
        for engine in (self, *self.siblings):
            for spec in (spec for spec in engine.interface.inputs if spec.name in engine.interface.state_inputs):
                engine.put(spec.name, np.zeros(spec.shape, spec.dtype))


def _on_the_host(value: Any) -> np.ndarray:
    return value if isinstance(value, np.ndarray) else value.numpy()
