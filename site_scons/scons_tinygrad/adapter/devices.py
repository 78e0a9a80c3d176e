"""Opening a device the way that an artifact was built for."""

import contextlib
import os
from collections.abc import Iterator, Mapping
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
        with setting:
            return Device[name]
    except Exception as error:
        cause = first_line(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
        raise Error(f"cannot open the {name} device ({cause}). Run `scons-tinygrad doctor`.") from error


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


def use_cache_flush(program: Any) -> None:
    """QCOM compiles this helper the first time that it maps a camera frame. A cross-build brings its own."""
    from tinygrad.runtime import ops_qcom

    runtime = Device["CPU"].runtime(program.to_elf())
    ops_qcom.dcache_flush = lambda: runtime
