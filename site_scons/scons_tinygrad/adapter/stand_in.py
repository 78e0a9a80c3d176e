"""A device that has an absent target's name and real renderer, but host memory, and runs each kernel's host twin."""

import ctypes
import mmap
from collections.abc import Callable, Mapping
from typing import Any

from tinygrad import Device
from tinygrad.device import Allocator, Compiled
from tinygrad.engine import realize
from tinygrad.engine.jit import GraphRunner, MultiGraphRunner
from tinygrad.renderer import cstyle, llvmir, nir, ptx

from . import machine_code
from .emulation import Emulation, Emulator
from .portable import PortableOpenCLRenderer


class _Memory:
    def __init__(self, view: memoryview) -> None:
        self.view = view
        self.va_addr = ctypes.addressof(ctypes.c_char.from_buffer(view))


class _HostAllocator(Allocator):
    stands_in = True

    def _alloc(self, size: int, options: Any) -> _Memory:
        if options.external_ptr:
            return _Memory(memoryview((ctypes.c_char * size).from_address(options.external_ptr)).cast("B"))
        return _Memory(memoryview(mmap.mmap(-1, size)))

    def _as_buffer(self, memory: _Memory) -> memoryview:
        return memory.view

    def _copyin(self, memory: _Memory, data: memoryview) -> None:
        memory.view[:] = data.cast("B")

    def _copyout(self, data: memoryview, memory: _Memory) -> None:
        data.cast("B")[:] = memory.view

    def _offset(self, memory: _Memory, size: int, offset: int) -> _Memory:
        return _Memory(memory.view[offset : offset + size])


class _OneByOne:
    def __call__(self: Any, inputs: Any, variables: Any, wait: bool = False) -> None:
        realize.run_linear(self.linear, variables, inputs, update_stats=False, jit=True)


class _Graph(_OneByOne, GraphRunner):
    pass


class _MultiGraph(_OneByOne, MultiGraphRunner):
    pass


# How each real device batches launches decides the shape of the pickle.
_TARGETS = {
    "CPU": ([cstyle.ClangRenderer, llvmir.CPULLVMRenderer], None),
    "CUDA": ([ptx.PTXRenderer, cstyle.CUDARenderer, cstyle.NVCCRenderer], _MultiGraph),
    "AMD": ([llvmir.AMDLLVMRenderer, cstyle.HIPRenderer], _MultiGraph),
    "QCOM": ([nir.IR3Renderer], _Graph),
    "CL": ([cstyle.OpenCLRenderer], None),
}


def install(name: str, twins: Mapping[bytes, Any] | None, cores: Callable[[], int], *, portable: bool = False) -> None:
    """`twins` maps a program's key, to its slots, its twin's slots, and its twin.

    Our own machine code is its own key, and its twin takes the same slots, which are given as None. Our own
    GPU code maps to its Emulation, which runs on so many `cores`.

    Without it, kernels do nothing.
    """
    renderers, graph = ([PortableOpenCLRenderer], None) if portable else _TARGETS[name]

    class Twin:
        def __init__(self, key: bytes, code: bytes) -> None:
            if twins is not None:
                self.slots, self.host_slots, host = twins.get(key) or twins[code]
                self.program = machine_code.loaded(host)

        def __call__(self, *memory: _Memory, **launch: Any) -> float:
            if twins is not None:
                by_slot = dict(zip(self.slots or (), memory))
                given = memory if self.slots is None else [by_slot[slot] for slot in self.host_slots]
                self.program.fxn(*(ctypes.c_uint64(item.va_addr) for item in given))
            return 0.0

    class Emulated(Emulator):
        def __call__(self, *memory: _Memory, global_size: tuple[int, ...], **launch: Any) -> float:
            self.run([item.va_addr for item in memory], global_size[0], cores())
            return 0.0

    def runtime(_: Any, binary: Any, *_aux: Any, prg: Any = None, **_options: Any) -> Twin | Emulated:
        """Up to 0.13, it is given a name, the code and the program."""
        key, code = (binary.profile_key, binary.lib) if prg is None else (prg.key, binary)
        twin = twins and twins.get(code)
        return Emulated(twin) if isinstance(twin, Emulation) else Twin(key, code)

    class StandIn(Compiled):
        def __init__(self, device: str) -> None:
            super().__init__(device, _HostAllocator(self), renderers, runtime, graph)

    real_class = Device.get_class
    Device.get_class = lambda device: StandIn if device == name else real_class(device)
