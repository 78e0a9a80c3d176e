"""The mends to tinygrad's arithmetic, which work with far more of its versions than the rest of the adapter does."""

from typing import Any

import tinygrad
from tinygrad import Device, dtypes

from .assemblers import keep_floats_in
from .float_algebra import keep_float_arithmetic
from .gates import keep_inner_gates


def keep_exact_on(device: str) -> None:
    keep_exact_in(Device[device].renderer)


def keep_exact_in(renderer: Any) -> None:
    keep_inner_gates()
    keep_float_arithmetic()
    keep_floats_in(renderer)


def has_type(device: str, name: str) -> bool:
    renderer, dtype = Device[device].renderer, getattr(dtypes, name)
    if hasattr(renderer, "supported_dtypes"):
        return dtype in renderer.supported_dtypes()
    return tinygrad.device.is_dtype_supported(dtype)  # for the default device, which is a job's
