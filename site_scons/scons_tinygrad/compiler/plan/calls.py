"""A kernel's launch as it is planned, before its operands have addresses."""

from dataclasses import dataclass

from ...program import Argument
from .views import View


@dataclass(frozen=True)
class KernelCall:
    name: str
    source: str
    operands: tuple[View, ...]
    tasks: int  # or a GPU's blocks
    flops: int
    origins: tuple[str, ...] = ()
    threads: int = 1  # in each block
    written: tuple[int, ...] = (0,)  # places among the operands
    tuning_id: str | None = None
    loop: tuple[int, ...] = ()  # as a KernelRecord has it
    condition: View | None = None  # as a Launch has it
    shared_bytes: int = 0  # of each block
    # Of an OpenCL kernel, as a Launch has them:
    arguments: tuple[Argument, ...] = ()
    image_reads: int = 0
    needs_its_workgroup: bool = False

    @property
    def views(self) -> tuple[View, ...]:
        """Returns all that must be in memory when it runs."""
        return (*self.operands, self.condition) if self.condition else self.operands


def ceiling(count: int, each: int) -> int:
    return -(-count // each)


def label(kind: str, *sizes: int) -> str:
    return "_".join([kind, *map(str, sizes)])
