"""A Program is what a back end makes of a graph: buffers, weights and launches. Nothing here knows of tinygrad."""

import bisect
import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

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
    runs: Callable[[], Iterable[memoryview]] | None = None  # a constant's bytes in order, so that nobody holds a copy
    # Where each of its parts starts. No operand spans two, so a device may allocate them one by one.
    parts: tuple[int, ...] = (0,)

    def part_at(self, offset: int) -> range:
        """Returns the bytes of the part that holds an offset."""
        following = bisect.bisect(self.parts, offset)
        return range(self.parts[following - 1], self.parts[following] if following < len(self.parts) else self.size)

    def contents(self) -> memoryview:
        assert self.runs is not None
        return memoryview(bytearray().join(self.runs()))


@dataclass(frozen=True)
class Place:
    buffer: Buffer
    offset: int = 0


class Argument(NamedTuple):
    """Says how an OpenCL kernel takes an operand, which lies in one part of a buffer."""

    element_bytes: int
    is_image: bool  # of pixels with four elements each
    has_start: bool  # an int follows it, with the number of the operand's first element within the part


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
    shared_bytes: int = 0  # likewise
    written: tuple[int, ...] = ()  # places among the operands
    arguments: tuple[Argument, ...] = ()
    traffic: int = 0
    loop: tuple[int, ...] = ()  # as a KernelRecord has it
    condition: Place | None = (
        None  # a byte that is tested before each of that loop's iterations, and ends it if it is 0
    )

    @property
    def places(self) -> tuple[Place, ...]:
        return (*self.operands, self.condition) if self.condition else self.operands


@dataclass(frozen=True)
class Program:
    """Its fields describe one variant. The `others` share its weights, its scratch memory and its kernels."""

    interface: Interface
    inputs: dict[str, Buffer]  # without those that are empty
    outputs: dict[str, Buffer]
    launches: tuple[Launch, ...]
    layers: tuple[Layer, ...] = ()
    others: tuple["Program", ...] = ()

    @property
    def variants(self) -> list["Program"]:
        return [replace(self, others=()), *self.others]

    @property
    def every_launch(self) -> list[Launch]:
        return [launch for own in (self, *self.others) for launch in own.launches]

    def with_only(self, launches: Sequence[Launch]) -> "Program":
        """Returns one with the same memory, which runs these launches of any of its variants once each."""
        plain = tuple(replace(launch, loop=(), condition=None) for launch in launches)
        return replace(self, launches=plain, others=tuple(replace(own, launches=()) for own in self.others))

    @property
    def run_order(self) -> list[int]:
        """A loop with a condition counts as one iteration."""
        return run_order([() if launch.condition else launch.loop for launch in self.launches])

    @property
    def flops(self) -> int:
        return sum(self.launches[number].flops for number in self.run_order)

    @property
    def buffers(self) -> list[Buffer]:
        used = (place.buffer for launch in self.every_launch for place in launch.places)
        ports = (port for own in (self, *self.others) for port in (*own.inputs.values(), *own.outputs.values()))
        return list(dict.fromkeys([*ports, *used]))

    @property
    def kernels(self) -> list[Launch]:
        return [launch for launch in self.launches if launch.source is not None]

    @property
    def sources(self) -> dict[str, Launch]:
        """Each distinct kernel's source, in the order of first use, with a launch of it."""
        return {launch.source: launch for launch in self.every_launch if launch.source}

    def bytes_of(self, role: Role) -> int:
        return sum(buffer.size for buffer in self.buffers if buffer.role is role)

    def weight_runs(self) -> Iterable[memoryview]:
        """Our own back ends put them all in one buffer, each run of which is a multiple of 64 bytes."""
        found = next((buffer for buffer in self.buffers if buffer.role is Role.CONSTANT), None)
        return found.runs() if found and found.runs else ()
