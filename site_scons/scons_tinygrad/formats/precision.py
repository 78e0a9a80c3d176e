"""The precision that an artifact really computes in."""

import enum
from collections.abc import Mapping

from .artifact import Device
from .words import Word


class Precision(Word):
    """From the finest to the coarsest."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"

    @property
    def has_16_bits(self) -> bool:
        return self in (Precision.FP16, Precision.BF16)


class Halves(enum.Flag):
    """Where a device rounds to half precision."""

    NOWHERE = 0
    AS_DECLARED = enum.auto()
    IN_PRODUCTS = enum.auto()  # the operands of convolutions and matrix products, whatever the model declares
    AS_BFLOATS = enum.auto()  # the operands of the products that the model declares in bfloat16, to that type


def halves_on(
    device: str, flags: Mapping[str, str], precision: str | None = None, has_own_kernels: bool = False
) -> Halves:
    """Halves are slow on a CPU, and OpenCL gets them only on request. Images hold halves, but are read as floats."""
    if flags.get("IMAGE", "0") != "0":
        return Halves.IN_PRODUCTS if flags.get("FLOAT16", "0") != "0" else Halves.NOWHERE
    if device == Device.CPU or (device == Device.CL and not (has_own_kernels and precision == Precision.FP16)):
        return Halves.NOWHERE
    if precision == Precision.FP16:
        return Halves.AS_DECLARED | Halves.IN_PRODUCTS
    return Halves.AS_DECLARED | Halves.AS_BFLOATS if device == Device.CUDA and has_own_kernels else Halves.AS_DECLARED
