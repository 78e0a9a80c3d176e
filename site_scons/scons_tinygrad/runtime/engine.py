"""What a Model needs from whatever runs it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..formats.manifest import TensorSpec


@dataclass(frozen=True)
class KernelTime:
    name: str
    global_size: tuple[int, ...]
    local_size: tuple[int, ...] | None
    seconds: float
    flops: int = 0


class Engine(Protocol):
    turn: AbstractContextManager[Any]  # held for each call
    driver: str | None  # the device that it needs, if that does not survive a fork
    reads_in_place: bool = False  # any input that is on its GPU, whichever library made it

    def new_buffer(self, spec: TensorSpec) -> np.ndarray:
        """Zeros, in the memory from which it takes an input fastest."""
        return np.zeros(spec.shape, spec.dtype)

    def put(self, name: str, array: np.ndarray, *, keep: bool = False) -> None:
        """Set an input. Unless `keep` is set, the array may be read in place until the next run ends."""

    def bind(self, name: str, tensor: Any) -> None:
        """Use a tinygrad Tensor, or a GpuArray, as an input where it is."""

    def enqueue(self) -> None: ...

    def wait(self) -> None: ...

    def get(self, name: str) -> np.ndarray:
        """A copy of an output."""

    def tensor(self, name: str) -> Any: ...

    def start_of(self, name: str, part: tuple[slice, ...]) -> Any:
        """The first elements of an output's Tensor along each axis."""
        return self.tensor(name)[part]

    def feed(self, input_name: str, output_name: str) -> None:
        """Make an output the next run's input, on the device."""

    def kernel_times(self) -> list[KernelTime]:
        """Run each kernel once, even if it is in a loop, and time it."""
