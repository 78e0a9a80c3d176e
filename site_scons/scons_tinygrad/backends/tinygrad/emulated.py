"""Runs one of our kernels for AMD on this machine, where a cross-build's TinyJit would launch it."""

import ctypes
import functools
import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from ...runtime.binding import Code

_BYTES_PER_THREAD = 20 << 20  # as runtime/c/cpu.c gives an emulation


@functools.cache
def _thread_memory(_thread: int) -> Any:
    return (ctypes.c_char * _BYTES_PER_THREAD).from_buffer(mmap.mmap(-1, _BYTES_PER_THREAD, mmap.MAP_PRIVATE))


class Emulated:
    """Its code is built as backends/gpu/host.h describes."""

    def __init__(self, code: bytes, cores: Callable[[], int]) -> None:
        self._run_blocks = ctypes.CFUNCTYPE(None)(Code(np.frombuffer(code, np.uint8), len(code), {}).start)
        self._cores = cores

    def __call__(self, *memory: Any, global_size: tuple[int, ...], **_launch: Any) -> float:
        operands, blocks = (ctypes.c_void_p * len(memory))(*(item.va_addr for item in memory)), global_size[0]
        threads = min(self._cores(), blocks)

        def run_share(thread: int) -> None:
            self._run_blocks(
                _thread_memory(thread), operands, blocks * thread // threads, blocks * (thread + 1) // threads
            )

        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(run_share, range(threads)))
        return 0.0
