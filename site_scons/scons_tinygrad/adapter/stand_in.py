"""A device that has an absent target's name and real renderer, but host memory, and runs each kernel's host twin."""

import ctypes
import itertools
import mmap
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

from tinygrad import Device
from tinygrad.device import Allocator, Compiled
from tinygrad.engine import realize
from tinygrad.engine.jit import GraphRunner, MultiGraphRunner
from tinygrad.renderer import cstyle, llvmir, nir, ptx
from tinygrad.runtime.ops_cpu import CPUProgram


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


class Twin:
    """This runs in place of one of tinygrad's kernels. It may take fewer buffers, or the same in another order."""

    def __init__(self, slots: Sequence[int], host_slots: Sequence[int], program: Any) -> None:
        self._places = [slots.index(slot) for slot in host_slots]
        device = SimpleNamespace(renderer=None, prof_prg_counter=itertools.count())
        binary = [program.to_elf()] if hasattr(program, "to_elf") else ["", program.src[-1].arg]
        self._loaded = CPUProgram(device, *binary)

    def __call__(self, *memory: _Memory, **_launch: Any) -> float:
        self._loaded.fxn(*(ctypes.c_uint64(memory[place].va_addr) for place in self._places))
        return 0.0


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


def install(name: str, runner_of: Callable[[str, bytes], Any] | None = None) -> None:
    """`runner_of` is given a kernel's name and its code, and returns what runs in its place. Without it, none runs."""
    renderers, graph = _TARGETS[name]

    def runtime(first: Any, binary: Any, *_others: Any, **_options: Any) -> Callable[..., float]:
        """It is given a device and a TinyELF or, until late July 2026, a name and the code."""
        kernel = (first, binary) if isinstance(binary, bytes) else (binary.name, binary.lib)
        return runner_of(*kernel) if runner_of else lambda *_, **__: 0.0

    class StandIn(Compiled):
        def __init__(self, device: str) -> None:
            super().__init__(device, _HostAllocator(self), renderers, runtime, graph)

    real_class = Device.get_class
    Device.get_class = lambda device: StandIn if device == name else real_class(device)
