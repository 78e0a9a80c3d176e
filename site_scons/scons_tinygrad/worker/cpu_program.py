"""What the kernels phase leaves for the compile phase. The weights go in a file of their own."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from ..cache.kernels import KernelCache
from ..job import Job
from ..program import Program
from .source import Description

_PROGRAM_FILE, _WEIGHTS_FILE = "program", "weights"


class Written(NamedTuple):
    program: Program
    model: Description
    code: bytes
    twin: bytes | None  # the code for this machine, in a cross-build
    cache: KernelCache  # for its counts


def give(job: Job, written: Written) -> None:
    constants = [buffer for buffer in written.program.buffers if buffer.fill]
    assert len(constants) <= 1
    if constants:
        (job.scratch / _WEIGHTS_FILE).write_bytes(constants[0].contents())

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return _WEIGHTS_FILE if constants and value is constants[0].fill else None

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
