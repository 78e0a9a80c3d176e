"""Runs a Program of our GPU kernels on this machine's GPU, before there is any artifact."""

import ctypes
from collections.abc import Iterator, Sequence

from ..errors import Error
from ..host import cpu
from ..job import Job
from ..program import Program, Role
from ..program.call_form import CallForm
from ..program.file import Kernels, all_but_the_weights
from ..runtime.binding import Instance, ProgramFile, aligned_bytes
from . import tools


def with_zeros_for_weights(job: Job, program: Program, kernels: Kernels, forms: Sequence[CallForm] = ()) -> ProgramFile:
    start = all_but_the_weights(program, kernels, tools.runtimes_for(job, kernels.device, [cpu.machine()]), forms)
    (memory := aligned_bytes(len(start) + program.bytes_of(Role.CONSTANT))).fill(0)
    memory.data[: len(start)] = start
    return ProgramFile(memory)


def seconds_of_launches(job: Job, program: Program, kernels: Kernels) -> Iterator[float]:
    instance, seconds = Instance(with_zeros_for_weights(job, program, kernels), 1, Error), ctypes.c_double()
    for number in range(len(program.launches)):
        instance.check(instance.time(number, ctypes.byref(seconds)))
        yield seconds.value
