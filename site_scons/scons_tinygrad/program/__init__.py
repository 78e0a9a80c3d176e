"""A Program is what a back end makes of a graph: buffers, weights and launches. Nothing here knows of tinygrad."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ..formats.manifest import Interface, Layer, run_order


class Role(enum.Enum):
    INPUT = enum.auto()
    OUTPUT = enum.auto()
    SCRATCH = enum.auto()
    CONSTANT = enum.auto()


@dataclass(frozen=True, eq=False)
class Buffer:
    role: Role
    size: int  # in bytes
    fill: Callable[[np.ndarray], None] | None = None  # writes a constant's bytes, so that nobody holds a spare copy

    def contents(self) -> memoryview:
        assert self.fill is not None
        memory = np.empty(self.size, np.uint8)
        self.fill(memory)
        return memory.data


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    offset: int = 0


@dataclass(frozen=True)
class Launch:
    """One run of a kernel. It starts when all the launches before it have ended."""

    name: str
    source: str | None  # None copies the second operand to the first
    operands: tuple[Place, ...]
    grid: tuple[int, ...]  # how many independent pieces it has: a CPU's tasks, or a GPU's blocks or work items
    origins: tuple[str, ...] = ()  # the ONNX nodes that it came from
    flops: int = 0
    image_reads: int = 0
    needs_its_workgroup: bool = False  # its work items share memory
    tuning_id: str | None = None
    # Of our own kernels:
    threads: int = 1  # in each piece
    written: tuple[int, ...] = ()  # places among the operands
    traffic: int = 0
    loop: tuple[int, ...] = ()  # as a KernelRecord has it


@dataclass(frozen=True)
class Program:
    interface: Interface
    inputs: dict[str, Buffer]  # without those that are empty
    outputs: dict[str, Buffer]
    launches: tuple[Launch, ...]
    layers: tuple[Layer, ...] = ()

    @property
    def run_order(self) -> list[int]:
        return run_order([launch.loop for launch in self.launches])

    @property
    def flops(self) -> int:
        return sum(self.launches[number].flops for number in self.run_order)

    @property
    def buffers(self) -> list[Buffer]:
        used = (place.buffer for launch in self.launches for place in launch.operands)
        return list(dict.fromkeys([*self.inputs.values(), *self.outputs.values(), *used]))

    @property
    def kernels(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.source is not None]

    @property
    def sources(self) -> dict[str, Launch]:
        """Each distinct kernel's source, in the order of first use, with a launch of it."""
        return {launch.source: launch for launch in self.launches if launch.source}

    def bytes_of(self, role: Role) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.role is role)

    def weights(self) -> memoryview:
        """Our own back ends put them all in one buffer."""
        found = next((buffer for buffer in self.buffers if buffer.role is Role.CONSTANT), None)
        return found.contents() if found else memoryview(b"")
