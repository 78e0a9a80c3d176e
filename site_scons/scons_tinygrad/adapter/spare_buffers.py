"""Keeps a forked child's new Tensors apart from its parent's. With an unknown tinygrad, it does nothing."""

import contextlib
import sys


def forget_spare_buffers() -> None:
    """tinygrad keeps freed CPU buffers for reuse, and maps them as shared, so both processes would be given one."""
    with contextlib.suppress(Exception):
        tinygrad = sys.modules["tinygrad"]
        if "CPU" in tinygrad.Device._opened_devices:
            with tinygrad.Context(ALLOW_DEVICE_USAGE=1):
                tinygrad.Device["CPU"].allocator.cache.clear()
