"""What the kernels phase leaves for the compile phase. The weights go in a file of their own."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from ..cache.kernels import KernelCache
from ..compiler.program import Program
from ..job import Job
from .source import Description

_PROGRAM_FILE, _WEIGHTS_FILE = "program", "weights"


class Written(NamedTuple):
    program: Program
    model: Description
    code: bytes
    twin: bytes | None  # the code for this machine, in a cross-build
    cache: KernelCache  # for its counts


def give(job: Job, written: Written) -> None:
    fill = None
    for buffer in (buffer for buffer in written.program.buffers if buffer.fill):
        assert buffer.fill and not fill
        (fill := buffer.fill)(memory := np.empty(buffer.size, np.uint8))
        (job.scratch / _WEIGHTS_FILE).write_bytes(memory.data)

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return _WEIGHTS_FILE if fill and value is fill else None

    with (job.scratch / _PROGRAM_FILE).open("wb") as file:
        Pickler(file).dump(written)


def take(job: Job) -> Written:
    def fill(memory: np.ndarray) -> None:
        with (job.scratch / _WEIGHTS_FILE).open("rb") as weights:
            weights.readinto(memory.data)
        (job.scratch / _WEIGHTS_FILE).unlink()  # before the system spends time on writing it to the disk

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, _name: str) -> Any:
            return fill

    with (job.scratch / _PROGRAM_FILE).open("rb") as file:
        return Unpickler(file).load()
