"""Counts what our OpenCL kernels load in one step, and estimates their waves on an Adreno 630. No device is needed.

The kernels' own source runs on this machine, with a counter in each of the macros that load.
"""

import contextlib
import ctypes
import io
import subprocess
from typing import NamedTuple
from unittest import mock

import numpy as np

from scons_tinygrad.backends import opencl
from scons_tinygrad.backends.gpu import compilers
from scons_tinygrad.backends.gpu.opencl import products
from scons_tinygrad.host import toolchain
from tests.support.builder import Builder

_MACHINE_BYTES = 40 << 20
_COUNTERS = """
long pixels, vectors;
#undef LOAD
#undef LOAD_PIXEL
#define LOAD(type, count, array, first, name, index) vectors++
#define LOAD_PIXEL(type, count, array, first, name, index) pixels++
"""


class Counts(NamedTuple):
    image_reads: int
    buffer_reads: int  # of vectors
    fewest_waves: int  # of any product
    launches: int


def _loads(launch, gpu, folder):
    source = compilers._with_prelude(
        launch.source.replace("#pragma prelude\n", f"#pragma prelude\n{_COUNTERS}"), gpu, "host"
    )
    library = folder / f"{abs(hash(source))}.so"
    if not library.exists():
        command = [*toolchain.find_clang(None), "-x", "c", "-O1", "-w", "-march=native", "-fPIC", "-c", "-"]
        subprocess.run([*command, "-o", folder / "kernel.o"], input=source.encode(), check=True)
        subprocess.run(["cc", "-shared", folder / "kernel.o", "-o", library], check=True)
    code, machine = ctypes.CDLL(str(library)), np.zeros(_MACHINE_BYTES + 4096, np.uint8)
    memory = [np.zeros(place.buffer.size + 64, np.uint8) for place in launch.operands]
    addresses = [own.ctypes.data + -own.ctypes.data % 64 + place.offset for own, place in zip(memory, launch.operands)]
    counters = [ctypes.c_long.in_dll(code, name) for name in ("pixels", "vectors")]
    before = [own.value for own in counters]
    start = ctypes.c_void_p(machine.ctypes.data + -machine.ctypes.data % 4096)
    code.run_blocks(start, (ctypes.c_void_p * len(addresses))(*addresses), 0, launch.grid[0])
    return [own.value - earlier for own, earlier in zip(counters, before)]


def counts_of(model, folder):
    """Builds it as `qcom` does once our kernels have won. A shader core holds 2 * (96 // registers) waves."""
    planned, registers, plan, ranked = [], [], opencl.Backend.plan, products.candidates

    def noting_plan(backend, variants):
        planned.append((plan(backend, variants), backend._gpu({})))
        return planned[-1][0]

    def noting_tile(problem, gpu):
        registers.append(ranked(problem, gpu)[0].registers(problem))
        return ranked(problem, gpu)

    with (
        mock.patch.object(opencl.Backend, "plan", noting_plan),
        mock.patch.object(products, "candidates", noting_tile),
        contextlib.redirect_stdout(io.StringIO()),  # the build's events
    ):
        Builder(folder).build(model, profile={"base": "cross-qcom", "optimize": True})
    ((program, gpu),) = planned
    loads = [_loads(program.launches[number], gpu, folder) for number in program.run_order]
    return Counts(*map(sum, zip(*loads)), min(2 * (96 // max(registers)), 16), len(loads))
