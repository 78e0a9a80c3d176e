"""Opens a Program's file, whose form program/file.py describes, and calls the C runtime inside it.

Pickles hold this text, so it imports nothing of ours.
"""

import ctypes
import json
import mmap
import os
import platform
import sys
import weakref
import zlib
from ctypes import c_char_p, c_int, c_long, c_size_t, c_void_p
from typing import Any

import numpy as np

# How a step runs, as runtime/c/device.h explains.
STOPS_AT_CHECKS, CARRIES_STATE, READS_IN_PLACE, LEAVES_QUEUED = 1, 2, 4, 8
PROGRAM_FORMAT = 1
_ALIGNMENT = 64
_MACHINES = {"amd64": "x86_64", "aarch64": "arm64"}
# The result and the arguments of each function in runtime/c/embedded.c.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "open": (c_int, c_void_p, c_void_p, c_void_p, c_long, c_long),
    "close": (None,),
    "error": (c_char_p,),
    "memory": (c_void_p, c_long),
    "step": (c_int, c_long, c_void_p, c_long),
    "reset": (c_int,),
    "copy": (c_int, c_void_p, c_void_p, c_long),
    "part": (c_int, c_long, c_void_p, c_void_p, c_long),
    "launch": (c_int, c_long),
    "time": (c_int, c_long, c_void_p),
    "pieces": (c_long, c_long),
    "operand": (c_int, c_long, c_long, c_long, c_long, c_void_p),
    "block_threads": (c_long, c_long),
    "upload_rows": (c_int, c_long, c_void_p, c_long, c_long, c_long, c_long),
}

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype, libc.mmap.argtypes = c_void_p, (c_void_p, c_size_t, c_int, c_int, c_int, c_long)


def map_memory(address: int | None, size: int, protection: int, flags: int, descriptor: int = -1) -> int:
    found = libc.mmap(address, size, protection, flags, descriptor, 0)
    if found == c_void_p(-1).value:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return found


def aligned_bytes(size: int) -> np.ndarray:
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size]


def array_at(address: int, shape: tuple[int, ...], dtype: str, owner: object = None) -> np.ndarray:
    """Returns a view of the host's memory that keeps `owner` alive."""
    memory: Any = (ctypes.c_char * (int(np.prod(shape)) * np.dtype(dtype).itemsize)).from_address(address)
    memory.owner = owner
    return np.ndarray(shape, dtype, memory)


class ProgramFile:
    def __init__(self, memory: np.ndarray) -> None:
        """`memory` holds the file's bytes, from an address that is a multiple of 64."""
        end = 16 + int.from_bytes(memory[8:16].tobytes(), "little")
        self.header, self._sections = json.loads(memory[16:end].tobytes()), memory[end:]

    @property
    def device(self) -> str:
        return self.header["device"]

    def section(self, place: list[int]) -> np.ndarray:
        return self._sections[place[0] :][: place[1]]


class Code:
    """Machine code in memory of its own. Only `free` unmaps it, since a thread may be in it as Python exits."""

    def __init__(self, code: np.ndarray, size: int, addresses: dict[int, int]) -> None:
        """Memory after the code stays writable, up to `size`. `addresses` are written into the code, by place."""
        self._size = size
        self.start = map_memory(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        ctypes.memmove(self.start, code.ctypes.data, code.size)
        for place, address in addresses.items():
            c_void_p.from_address(self.start + place).value = address
        # On arm64, Linux clears the instruction cache here, and macOS leaves that to us.
        if libc.mprotect(c_void_p(self.start), c_size_t(code.size), mmap.PROT_READ | mmap.PROT_EXEC):
            raise OSError(ctypes.get_errno(), "this system does not let a process run code that it has loaded")
        if hasattr(libc, "sys_icache_invalidate"):
            libc.sys_icache_invalidate(c_void_p(self.start), c_size_t(code.size))

    def free(self) -> None:
        libc.munmap(c_void_p(self.start), c_size_t(self._size))


def _address_in_libc(name: str) -> int:
    """The runtime calls only what its system has."""
    return ctypes.cast(getattr(libc, name, 0), c_void_p).value or 0


class Instance:
    """One loaded Program. It has a method for each of `_FUNCTIONS`, and only one thread at a time may call those."""

    def __init__(
        self, file: ProgramFile, threads: int, failure: type[Exception] = RuntimeError, twin: ProgramFile | None = None
    ) -> None:
        """A `twin` has the same kernels built for this machine, and runs them on the file's weights."""
        source, self._failure = twin or file, failure
        machine = _MACHINES.get(platform.machine().lower(), platform.machine().lower())
        if source.header["format"] != PROGRAM_FORMAT:
            raise failure(f"its Program has format {source.header['format']}. Upgrade scons-tinygrad.")
        if (runtime := source.header["runtimes"].get(machine)) is None:
            raise failure(f"built for {' or '.join(source.header['runtimes'])}, and this is {machine}. Build it here.")
        imports = {place: _address_in_libc(name) for name, place in runtime["imports"].items()}
        code = [Code(source.section(runtime["code"]), runtime["variables"][1], imports)]
        self._functions = {
            name: ctypes.CFUNCTYPE(*signature)(code[0].start + runtime["exports"][f"model_{name}"])
            for name, signature in _FUNCTIONS.items()
            if f"model_{name}" in runtime["exports"]
        }
        self.is_on_a_gpu, self._port_count = source.header["runs_on_a_gpu"], file.header["port_count"]
        kernels, weights = source.section(source.header["kernels"]), file.section(file.header["weights"])
        description = file.section(file.header["description"]).copy()
        if self.is_on_a_gpu:
            kernels = np.frombuffer(zlib.decompress(kernels.data), np.uint8).copy()
        else:
            code.append(Code(kernels, kernels.size, {}))
        # A GPU has its own copy of the weights, and a forked child has no driver to close.
        kept, process = (description, None if self.is_on_a_gpu else weights), self.is_on_a_gpu and os.getpid()
        weakref.finalize(self, _close, self.close, code, process, kept).atexit = False
        start = kernels.ctypes.data if self.is_on_a_gpu else code[1].start
        self.check(self.open(description.ctypes.data, start, weights.ctypes.data, threads, sys.platform == "darwin"))

    def __getattr__(self, name: str) -> Any:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        setattr(self, name, self._functions[name])
        return self._functions[name]

    def new_pointers(self) -> Any:
        """Returns the array that `step` takes: an address for each port, or None for the runtime's own memory."""
        return (c_void_p * self._port_count)()

    def check(self, status: int) -> None:
        if status:
            raise self._failure(self.error().decode(errors="replace"))

    def read(self, address: int, shape: tuple[int, ...], dtype: str) -> np.ndarray:
        """Returns a copy of the device's memory."""
        array = np.empty(shape, dtype)
        self.check(self.copy(array.ctypes.data, address, array.nbytes))
        return array

    def queue_part(self, port: int, shape: tuple[int, ...], address: int, *, is_written: bool) -> None:
        """Copies between a dense array and a port whose shape varies. On NVIDIA, the caller waits for that."""
        self.check(self.part(port, (ctypes.c_int64 * len(shape))(*shape), address, is_written))

    def write(self, address: int, array: np.ndarray) -> None:
        ordered = np.ascontiguousarray(array)
        self.check(self.copy(address, ordered.ctypes.data, ordered.nbytes))


def _close(close: Any, code: list[Code], only_in_process: int, _kept: object) -> None:
    if not only_in_process or only_in_process == os.getpid():
        close()
        for part in code:
            part.free()
