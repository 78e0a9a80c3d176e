"""The kernels phase, of a pickle for a CPU: all that needs no tinygrad, done while that is being imported."""

import gc

from ..backends import cpu
from ..job import Job
from ..package.native import code_of
from . import cpu_program, handover, source
from .compilers import Compilers


def run(job: Job) -> None:
    compilers = Compilers(job)
    with source.suggesting_cuts(job):
        graph, model = source.optimised(job)
        program = cpu.compile_graph(graph, model.interface, compilers.machine)
    handover.give_cpu_kernels(job, (launch.name for launch in program.launches))
    del graph  # the program has its own copy of most weights
    gc.collect()
    code = code_of(program, compilers.clang)
    twin = code_of(program, compilers.host_clang) if compilers.checks_on_host else None
    cpu_program.give(job, cpu_program.Written(program, model, code, twin, compilers.own_cache))
