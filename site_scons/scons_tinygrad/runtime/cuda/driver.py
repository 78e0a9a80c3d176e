"""The few calls of libcuda that Python makes. All work goes to the default stream, as tinygrad's and PyTorch's does."""

import contextlib
import ctypes
import functools
import os
import weakref
from ctypes import c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

import numpy as np

from ...errors import DeviceError, Error

# These are attributes of a device.
KILOHERTZ, MULTIPROCESSOR_COUNT, IS_INTEGRATED, MEMORY_KILOHERTZ, MEMORY_BUS_BITS = 13, 16, 18, 36, 37
_GENERATION_MAJOR, _GENERATION_MINOR = 75, 76
POINTER_DEVICE = 9
_PORTABLE = 1
_ARGUMENTS: dict[str, tuple[Any, ...]] = {
    "cuCtxGetCurrent": (c_void_p,),
    "cuCtxSetCurrent": (c_void_p,),
    "cuDeviceGetAttribute": (c_void_p, c_int, c_int),
    "cuDevicePrimaryCtxRetain": (c_void_p, c_int),
    "cuEventCreate": (c_void_p, c_uint),
    "cuEventDestroy_v2": (c_void_p,),
    "cuEventElapsedTime": (c_void_p, c_void_p, c_void_p),
    "cuEventRecord": (c_void_p, c_void_p),
    "cuInit": (c_uint,),
    "cuMemAlloc_v2": (c_void_p, c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemFreeHost": (c_void_p,),
    "cuMemHostAlloc": (c_void_p, c_size_t, c_uint),
    "cuMemcpyDtoDAsync_v2": (c_uint64, c_uint64, c_size_t, c_void_p),
    "cuMemcpyDtoHAsync_v2": (c_void_p, c_uint64, c_size_t, c_void_p),
    "cuMemcpyHtoDAsync_v2": (c_uint64, c_void_p, c_size_t, c_void_p),
    "cuPointerGetAttribute": (c_void_p, c_int, c_uint64),
    "cuStreamSynchronize": (c_void_p,),
}


class _Driver:
    """Each function raises an Error where it would return one."""

    @functools.cached_property
    def _library(self) -> ctypes.CDLL:
        return ctypes.CDLL("libcuda.so.1")

    def __getattr__(self, name: str) -> Any:
        function = getattr(self._library, name)
        function.argtypes, function.errcheck = _ARGUMENTS[name], self._check
        setattr(self, name, function)
        return function

    def _check(self, status: int, function: Any, _: Any) -> None:
        if status:
            self._library.cuGetErrorString(status, ctypes.byref(text := c_char_p()))
            cause = text.value.decode() if text.value else f"error {status}"
            raise Error(f"NVIDIA's driver fails in {function.__name__}: {cause}. Run `scons-tinygrad doctor`.")


cuda = _Driver()


def result_of(function: Any, *arguments: Any, kind: Any = c_void_p) -> Any:
    """Of a function that writes it through its first argument."""
    result = kind()
    function(ctypes.byref(result), *arguments)
    return result.value


def release_with(owner: object, function: str, handle: int) -> None:
    """Not at exit, when the driver may be gone."""
    weakref.finalize(owner, _release, function, handle, os.getpid()).atexit = False


def _release(function: str, handle: int, process: int) -> None:
    if os.getpid() == process:  # a forked child has no driver
        with contextlib.suppress(Error):
            getattr(cuda, function)(handle)


def pinned(size: int) -> np.ndarray:
    """Zeros in host memory that the GPU can copy by itself."""
    address = result_of(cuda.cuMemHostAlloc, size, _PORTABLE)
    memory = (ctypes.c_char * size).from_address(address)
    release_with(memory, "cuMemFreeHost", address)
    array = np.frombuffer(memoryview(memory), np.uint8)
    array[:] = 0
    return array


def attribute(number: int) -> int:
    return result_of(cuda.cuDeviceGetAttribute, number, 0, kind=c_int)


def arch() -> str:
    """Of the first GPU. It starts the driver."""
    try:
        cuda.cuInit(0)
    except OSError:
        raise DeviceError("this machine has no driver for an NVIDIA GPU. Install it, or use another profile.") from None
    return f"sm_{attribute(_GENERATION_MAJOR)}{attribute(_GENERATION_MINOR)}"


def multiprocessors() -> int:
    return attribute(MULTIPROCESSOR_COUNT)
