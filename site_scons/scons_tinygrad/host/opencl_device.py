"""What OpenCL's driver says of the device that runtime/c/opencl_driver.c would choose."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

from ..errors import DeviceError

_SECONDS = 60
# In a process of its own, since a driver does not survive a fork.
_ASK_THE_DRIVER = """
import contextlib, ctypes, json, sys
from ctypes import byref, c_size_t, c_uint, c_uint64, c_void_p

def listed(function, *arguments):
    found, count = (c_void_p * 16)(), c_uint()
    return [] if function(*arguments, 16, found, byref(count)) else [*map(c_void_p, found[: count.value])]

def fact(device, number, value):
    driver.clGetDeviceInfo(device, number, c_size_t(ctypes.sizeof(value)), byref(value), None)
    return value.value

for name in sys.argv[1:]:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL(name)
        break
platforms = listed(driver.clGetPlatformIDs)
gpus, everything = ([device for own in platforms for device in listed(driver.clGetDeviceIDs, own, c_uint64(kinds))]
                    for kinds in (4, 0xFFFFFFFF))
device = (gpus or everything)[0]
name = fact(device, 0x102B, ctypes.create_string_buffer(1024)).decode()
print(json.dumps([name, bool(gpus), fact(device, 0x1002, c_uint()), fact(device, 0x1004, c_size_t())]))
"""
_DRIVERS = ("libOpenCL.so.1", "libOpenCL.so", "/System/Library/Frameworks/OpenCL.framework/OpenCL")
_INTELS_UNITS = 16  # that do the work of one multiprocessor


class Description(NamedTuple):
    name: str
    multiprocessors: int
    workgroup: int


def describe() -> Description:
    names = [os.environ["OPENCL_PATH"]] if os.environ.get("OPENCL_PATH") else _DRIVERS
    try:
        command = [sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER, *names]
        answer = subprocess.run(command, capture_output=True, check=True, timeout=_SECONDS).stdout
    except subprocess.SubprocessError:
        raise DeviceError(
            "no OpenCL device answers. Install your GPU's driver, or one for the CPU (apt install pocl-opencl-icd), "
            "or build with cross-opencl."
        ) from None
    name, is_a_gpu, units, workgroup = json.loads(answer.splitlines()[-1])
    size = units // _INTELS_UNITS if is_a_gpu and "Intel" in name else units
    return Description(name, max(size, 1), workgroup)
