"""Opens one of tinygrad's devices the way that an artifact was built for. It works with any tinygrad."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

from ..adapter import cuda_sharing
from ..adapter.open_cpu import open_cpu
from ..errors import DeviceError, first_line
from ..formats.artifact import Device

# These devices keep their queues or signals in CPU buffers.
NEEDS_CPU = (Device.CPU, Device.AMD, Device.QCOM)
_READ_AT_OPEN = ("AMD_IFACE", "GMMU")


def open_device(name: str, flags: Mapping[str, str], *, has_internals: bool = False) -> Any:
    """The caller's own choice of interface for this device stands. Otherwise the build's applies."""
    import tinygrad

    if name in NEEDS_CPU:
        open_cpu(is_probed=has_internals)
    try:
        with contextlib.ExitStack() as settings:
            if name != Device.CPU and name not in os.environ.get("DEV", ""):
                for flag in set(_READ_AT_OPEN) & set(flags):
                    os.environ.setdefault(flag, flags[flag])
                if flags["DEV"] != name:
                    settings.enter_context(tinygrad.Context(DEV=flags["DEV"]))
            if name == Device.CUDA:
                settings.enter_context(cuda_sharing.in_the_primary_context())
            return tinygrad.Device[name]
    except Exception as error:
        cause = first_line(error.exceptions[0] if isinstance(error, ExceptionGroup) else error)
        raise DeviceError(f"cannot open the {name} device ({cause}). Run `scons-tinygrad doctor`.") from error


def generation(device: Any) -> str:
    """Returns the GPU as it reports itself, whatever DEV says, or nothing if this tinygrad does not show that."""
    name = getattr(device, "device_name", None) if device.device == Device.CL else getattr(device, "arch", None)
    return str(name or "") if device.device == Device.CL else str(name or "").partition(",")[0]


if __name__ == "__main__":  # for host/device_probe.py
    import sys

    try:
        print(generation(open_device(sys.argv[1], os.environ)))
    except DeviceError as error:
        sys.exit(str(error).partition(". Run")[0])
