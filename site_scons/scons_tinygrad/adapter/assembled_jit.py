"""A TinyJit that is put together from finished machine code, with no trace."""

from collections.abc import Mapping, Sequence
from typing import Any

from tinygrad import Tensor, helpers
from tinygrad.engine import jit
from tinygrad.renderer import Estimates
from tinygrad.uop.ops import KernelInfo, Ops, ProgramInfo, UOp


def program(name: str, code: bytes, device: str, flops: int = 0, **settings: Any) -> UOp:
    """`settings` are those of tinygrad's ProgramInfo."""
    target = {"target": helpers.Target(device)} if hasattr(ProgramInfo, "target") else {}
    sink = UOp.sink(arg=KernelInfo(name=name, estimates=Estimates(ops=flops)))
    parts = sink, UOp(Ops.LINEAR), UOp(Ops.SOURCE, arg=""), UOp(Ops.BINARY, arg=code)
    return UOp(Ops.PROGRAM, src=parts, arg=ProgramInfo(name=name, **target, **settings))


def call_of(launch: Any, code: bytes, tensors: Sequence[Tensor]) -> UOp:
    """`launch` is one of a Program's, and `tensors` hold the buffers of its operands."""
    slots, wholes = tuple(range(len(tensors))), [tensor.uop.base for tensor in tensors]
    sizes = {"global_size": (launch.grid[0], 1, 1), "local_size": (launch.threads, 1, 1)}
    read = tuple(slot for slot in slots if slot not in launch.written)
    finished = program(
        launch.name, code, wholes[0].device, launch.flops, globals=slots, outs=launch.written, ins=read, **sizes
    )
    starts = (place.offset // whole.dtype.itemsize for place, whole in zip(launch.operands, wholes))
    return finished.call(*(whole[start:] if start else whole for whole, start in zip(wholes, starts)))


def assembled(
    arguments: Mapping[str, Tensor],
    copies: Sequence[tuple[Tensor, Tensor]],
    calls: Sequence[UOp],
    result: Any,
    *,
    by_keyword: bool,
) -> Any:
    """`copies` are (target, source), and come first."""
    for tensor in arguments.values():
        tensor.uop.base.buffer.ensure_allocated()
    inputs, _, places, described = jit._prepare_jit_inputs(tuple(arguments.values()), {})
    steps = [
        source.uop.base.param_like(1).copy_to_device(target.device).call(target.uop.base, source.uop.base)
        for target, source in copies
    ]
    linear = UOp(Ops.LINEAR, src=(*steps, *calls))
    # Our buffers are planned already, so tinygrad is told to leave them all as they are.
    lowered = jit.jit_lower(linear, {uop for uop in linear.toposort() if uop.op is Ops.BUFFER}, inputs)
    captured = jit.CapturedJit(result, lowered, list(arguments if by_keyword else places), described)
    return getattr(jit, "_TinyJit", jit.TinyJit)(None, captured)
