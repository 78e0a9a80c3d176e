"""Opening a device the way that an artifact was built for."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import tinygrad
from tinygrad import Device, helpers

from ..errors import Error, first_line

# These devices keep their queues or signals in CPU buffers.
NEEDS_CPU = ("CPU", "AMD", "QCOM")
_READ_AT_OPEN = ("AMD_IFACE", "GMMU")


def package_folder() -> Path:
    return Path(tinygrad.__file__).parent


def open_device(name: str, flags: Mapping[str, str]) -> Any:
    """The caller's own choice of interface for this device stands; otherwise the build's applies."""
    if name in NEEDS_CPU:
        from .open_cpu import open_cpu

        open_cpu()
    setting = contextlib.nullcontext()
    if name != "CPU" and (not hasattr(helpers, "Target") or helpers.DEV.device != name):
        for flag in set(_READ_AT_OPEN) & set(flags):
            os.environ.setdefault(flag, flags[flag])
        if hasattr(helpers, "Target"):
            setting = helpers.Context(DEV=flags["DEV"])
    try:
        with setting, _in_the_primary_context() if name == "CUDA" else contextlib.nullcontext():
            return Device[name]
    except Exception as error:
        cause = first_line(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
        raise Error(f"cannot open the {name} device ({cause}). Run `scons-tinygrad doctor`.") from error


def sparing_the_renderer(name: str) -> contextlib.AbstractContextManager[Any]:
    """The CPU loads its renderer as it opens, which may be all of LLVM. Only for a process of one thread."""
    return helpers.Context(DEV="CPU") if name == "CPU" and hasattr(helpers, "Target") else contextlib.nullcontext()


@contextlib.contextmanager
def _in_the_primary_context() -> Iterator[None]:
    """tinygrad would make a context of its own. PyTorch and CuPy use this one, and break if another is current."""
    with _finding_libcuda_as_the_system_does():
        from tinygrad.runtime.ops_cuda import cuda

    def share(context: Any, _flags: int, device: Any) -> int:
        return cuda.cuDevicePrimaryCtxRetain(context, device) or cuda.cuCtxSetCurrent(context._obj)

    create, cuda.cuCtxCreate_v2 = cuda.cuCtxCreate_v2, share
    try:
        yield
    finally:
        cuda.cuCtxCreate_v2 = create


@contextlib.contextmanager
def _finding_libcuda_as_the_system_does() -> Iterator[None]:
    """tinygrad searches a few folders of its own. JetPack 7.2's containers keep the driver in none of them.

    Given a bare name, the system's loader finds the driver that our own calls and PyTorch's use.
    """
    from tinygrad.runtime.support.c import DLL

    search = DLL.findlib

    def find(name: str, *arguments: Any) -> str | None:
        if name == "cuda":
            with contextlib.suppress(OSError):
                return ctypes.CDLL("libcuda.so.1")._name
        return search(name, *arguments)

    DLL.findlib = staticmethod(find)
    try:
        yield
    finally:
        DLL.findlib = staticmethod(search)


def survives_fork(name: str) -> bool:
    """Up to 0.13, and with HCQ2, even the CPU runs its kernels on a thread of its own."""
    return name == "CPU" and not hasattr(Device[name], "tasks") and os.environ.get("HCQ2", "0") == "0"


def _forget_spare_buffers() -> None:
    """tinygrad keeps freed CPU buffers for reuse, and the parent's next Tensor would get the same memory."""
    if "CPU" in Device._opened_devices:
        with helpers.Context(ALLOW_DEVICE_USAGE=1):
            getattr(Device["CPU"].allocator, "cache", {}).clear()


os.register_at_fork(after_in_child=_forget_spare_buffers)


class _Allowed:
    def __init__(self, is_our_turn: Callable[[], bool]) -> None:
        self.is_our_turn = is_our_turn

    def __bool__(self) -> bool:
        return self.is_our_turn() or bool(helpers.ALLOW_DEVICE_USAGE)


def allow_use_when(is_our_turn: Callable[[], bool]) -> None:
    """While any thread lowers a kernel, tinygrad forbids devices to all of them. This exempts ours."""
    tinygrad.device.ALLOW_DEVICE_USAGE = _Allowed(is_our_turn)


def from_any_thread() -> contextlib.AbstractContextManager[Any]:
    """OpenCL compiles at load, through a cache whose SQLite connection works only in the thread that made it."""
    is_main = threading.current_thread() is threading.main_thread()
    return contextlib.nullcontext() if is_main else helpers.Context(CACHELEVEL=0)


def close_all() -> None:
    """tinygrad does this at exit, which a forked process skips."""
    for name in Device._opened_devices:
        Device[name].finalize()


def generation(device: Any) -> str:
    """The GPU as it reports itself, whatever DEV says."""
    if device.device == "CL":
        return device.device_name
    return str(getattr(device, "arch", None) or "").partition(",")[0]


@contextlib.contextmanager
def reading_binaries_of(device: Any, flags: Mapping[str, str]) -> Iterator[None]:
    """QCOM parses a kernel by the type of its current renderer. A bare instance tells it, and needs no compiler."""
    if device.device != "QCOM" or not hasattr(helpers, "Target"):
        yield
        return
    from tinygrad.renderer import cstyle, nir

    renderer = object.__new__(nir.IR3Renderer if ":IR3" in flags["DEV"] else cstyle.QCOMCLRenderer)
    device._select_renderer = lambda: renderer
    try:
        yield
    finally:
        del device._select_renderer


def attach_cache_flush(jit: Any, program: Any) -> None:
    """QCOM compiles this helper the first time that it maps a camera frame. A cross-build brings its own."""
    jit.extras = {"cache_flush": program}


def use_cache_flush(jit: Any) -> None:
    if (program := getattr(jit, "extras", {}).get("cache_flush")) is not None:
        from tinygrad.runtime import ops_qcom

        runtime = Device["CPU"].runtime(program.to_elf())
        ops_qcom.dcache_flush = lambda: runtime
