"""Runs one of our GPU kernels on this machine, from the code that compiler/backends/cuda/host.h describes."""

import ctypes
import functools
import mmap
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from . import launches, machine_code

_MACHINE_BYTES = 20 << 20  # nearly all stacks, of which little is ever touched
_RUN_BLOCKS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)


@dataclass(frozen=True)
class Emulation:
    code: bytes


@functools.cache
def _machine(_core: int) -> ctypes.Array[ctypes.c_char]:
    return (ctypes.c_char * _MACHINE_BYTES).from_buffer(mmap.mmap(-1, _MACHINE_BYTES, mmap.MAP_PRIVATE))


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


class Emulator:
    def __init__(self, emulation: Emulation) -> None:
        self._program = machine_code.loaded(machine_code.program("emulation", emulation.code))
        self._run_blocks = _RUN_BLOCKS(launches.entry_point(self._program))

    def run(self, addresses: Sequence[int], blocks: int, cores: int) -> None:
        operands, cores = (ctypes.c_void_p * len(addresses))(*addresses), min(cores, blocks)

        def run_share(core: int) -> None:
            self._run_blocks(_machine(core), operands, blocks * core // cores, blocks * (core + 1) // cores)

        others = [_helpers().submit(run_share, core) for core in range(1, cores)]
        run_share(0)
        for other in others:
            other.result()
