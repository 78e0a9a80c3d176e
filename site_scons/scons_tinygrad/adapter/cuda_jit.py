"""A TinyJit put together from our own GPU kernels, with no trace, and what running one needs of tinygrad."""

import ctypes
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tinygrad import Device, Tensor, helpers
from tinygrad.engine import jit
from tinygrad.renderer import Estimates
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, UOp


class Compressed(bytes):
    """Only while it is in a pickle."""

    def __reduce_ex__(self, _: Any) -> tuple[Any, ...]:
        return zlib.decompress, (zlib.compress(self, 9),)


@dataclass(frozen=True)
class Call:
    name: str
    device: str
    code: bytes  # PTX, or an object file for AMD
    blocks: int
    threads: int
    operands: Sequence[tuple[Tensor, int]]  # each with an offset in bytes
    written: Sequence[int]
    flops: int


def assembled(
    arguments: Sequence[Tensor],
    names: Sequence[str] | None,
    copies: Sequence[tuple[Tensor, Tensor]],
    calls: Sequence[Call],
    order: Sequence[int],
    result: Any,
) -> Any:
    """`copies` are (target, source), and come first. `order` numbers the calls. With `names` it takes keywords."""
    for tensor in arguments:
        tensor.uop.base.buffer.ensure_allocated()
    inputs, _, places, described = jit._prepare_jit_inputs(tuple(arguments), {})
    steps = [
        source.uop.base.param_like(1).copy_to_device(target.device).call(target.uop.base, source.uop.base)
        for target, source in copies
    ]
    launches = [_program(call).call(*(_from(*operand) for operand in call.operands)) for call in calls]
    steps += [launches[number] for number in order]
    linear = UOp(Ops.LINEAR, src=tuple(steps))
    # Our buffers are planned already, so tinygrad is told to leave them all as they are.
    lowered = jit.jit_lower(linear, {uop for uop in linear.toposort() if uop.op is Ops.BUFFER}, inputs)
    return getattr(jit, "_TinyJit", jit.TinyJit)(
        None, jit.CapturedJit(result, lowered, list(names or places), described)
    )


def _from(tensor: Tensor, offset: int) -> UOp:
    whole = tensor.uop.base
    return whole[offset // whole.dtype.itemsize :] if offset else whole


def _program(call: Call) -> UOp:
    slots = tuple(range(len(call.operands)))
    info = ops.ProgramInfo(
        name=call.name,
        global_size=(call.blocks, 1, 1),
        local_size=(call.threads, 1, 1),
        globals=slots,
        outs=tuple(call.written),
        ins=tuple(slot for slot in slots if slot not in call.written),
    )
    if hasattr(info, "target"):
        info = replace(info, target=helpers.Target(str(call.device)))  # an enum of ours would be pickled by its name
    sink = UOp.sink(arg=ops.KernelInfo(name=call.name, estimates=Estimates(ops=call.flops)))
    parts = sink, UOp(Ops.LINEAR), UOp(Ops.SOURCE, arg=""), UOp(Ops.BINARY, arg=Compressed(call.code))
    return UOp(Ops.PROGRAM, src=parts, arg=info)


def code_of(program: UOp) -> bytes:
    return program.src[-1].arg


def address_of(buffer: Any) -> int:
    return buffer.ensure_allocated()._buf.value


def context() -> int:
    return ctypes.cast(Device["CUDA"].context, ctypes.c_void_p).value or 0


def settle() -> None:
    """Ends the upload of the weights, and frees the copy of them that tinygrad would keep on the host."""
    Device["CUDA"].synchronize()
    Device["CUDA"].allocator.free_cache()
