"""Running our own machine code as a kernel of a TinyJit."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tinygrad import Tensor, helpers
from tinygrad.renderer import Estimates
from tinygrad.runtime.support.elf import jit_loader
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, UOp


def is_supported() -> bool:
    return hasattr(ops, "ProgramInfo") and hasattr(Tensor, "custom_kernel")


def flatten(elf: bytes) -> bytes:
    """An object file as position-independent code whose first byte is its function."""
    return jit_loader(elf)


def program(name: str, code: bytes, parameters: Sequence[Any] = (), written: Sequence[int] = (), flops: int = 0) -> UOp:
    """A finished PROGRAM that takes pointers. It writes through those at the positions `written`."""
    slots = tuple(range(len(parameters)))
    read = tuple(slot for slot in slots if slot not in written)
    info = ops.ProgramInfo(name=name, globals=slots, outs=tuple(written), ins=read, local_size=(1, 1, 1))
    parts = [
        UOp.sink(*parameters, arg=ops.KernelInfo(name=name, estimates=Estimates(ops=flops))),
        UOp(Ops.LINEAR, src=tuple(parameters)),
        UOp(Ops.SOURCE, arg=""),
        UOp(Ops.BINARY, arg=code),
    ]
    if hasattr(info, "target"):
        info = dataclasses.replace(info, target=helpers.DEV.target("CPU"))
    else:
        parts.insert(1, UOp(Ops.DEVICE, arg="CPU"))
    return UOp(Ops.PROGRAM, src=tuple(parts), arg=info)


def call(name: str, code: bytes, arguments: Sequence[Tensor], written: Sequence[int], flops: int) -> list[Tensor]:
    """Returns the arguments as they are after the call."""
    buffers = [tensor if index in written else tensor.contiguous() for index, tensor in enumerate(arguments)]
    return Tensor.custom_kernel(*buffers, fxn=lambda *parameters: program(name, code, parameters, written, flops))
