"""Sharing tinygrad's devices between threads and with a forked child, and running on QCOM with no compiler."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import tinygrad
from tinygrad import Device, helpers


def survives_fork(name: str) -> bool:
    """Until August 2026, and with HCQ2, even the CPU runs its kernels on a thread of its own."""
    return name == "CPU" and not hasattr(Device[name], "tasks") and os.environ.get("HCQ2", "0") == "0"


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


@contextlib.contextmanager
def reading_binaries_of(name: str, flags: Mapping[str, str]) -> Iterator[None]:
    """QCOM parses a kernel by the type of its current renderer. A bare instance tells it, and needs no compiler."""
    if name != "QCOM":
        yield
        return
    from tinygrad.renderer import cstyle, nir

    device, renderer = (
        Device[name],
        object.__new__(nir.IR3Renderer if ":IR3" in flags["DEV"] else cstyle.QCOMCLRenderer),
    )
    device._select_renderer = lambda: renderer
    try:
        yield
    finally:
        del device._select_renderer


def use_cache_flush(jit: Any) -> None:
    """QCOM compiles this helper the first time that it maps a camera frame. A cross-build brings its own."""
    if (program := getattr(jit, "extras", {}).get("cache_flush")) is not None:
        from tinygrad.runtime import ops_qcom

        runtime = Device["CPU"].runtime(program.to_elf())
        ops_qcom.dcache_flush = lambda: runtime
