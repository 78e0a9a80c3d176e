"""Reads what tinygrad made of a graph back into a Program."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...adapter import launches, tensors
from ...formats.manifest import Interface
from ...program import Buffer, Launch, Place, Program, Role
from ...runtime.plain_engine import results_of
from .tracing import Traced


def _as_one_run(base: Any) -> list[memoryview]:
    return [tensors.read(base, (base.nbytes,), np.uint8).data]


def program_of(
    traced: Traced,
    interface: Interface,
    tuning_id: Callable[[Any], str | None],
    readers: Sequence[tuple[Any, Sequence[str]]],
) -> Program:
    """tinygrad forgets where a kernel came from. `readers` has the nodes that read each Tensor of weights."""
    nodes = {id(buffer): names for tensor, names in readers if (buffer := tensors.stored_in(tensor)) is not None}
    buffers: dict[int, Buffer] = {}

    def buffer_for(base: Any, role: Role | None = None) -> Buffer:
        if id(base) not in buffers:
            # Only weights, and what was computed from them alone, have memory before the first run.
            is_known = role is not Role.INPUT and base.is_allocated()
            runs = functools.partial(_as_one_run, base) if is_known else None
            buffers[id(base)] = Buffer(role or (Role.CONSTANT if is_known else Role.SCRATCH), base.nbytes, runs)
        return buffers[id(base)]

    def ports(role: Role, held: dict[str, Any]) -> dict[str, Buffer]:
        return {name: buffer_for(tensor.uop.base.buffer.base, role) for name, tensor in held.items()}

    results = dict(zip((spec.name for spec in interface.without_empty().outputs), results_of(traced.jit)))
    inputs, outputs = ports(Role.INPUT, traced.arguments), ports(Role.OUTPUT, results)

    def launch_of(call: launches.Launch) -> Launch:
        operands = tuple(Place(buffer_for(buffer.base), buffer.offset) for buffer in call.buffers)
        if call.program is None:
            return Launch(call.name, None, operands, (call.buffers[0].nbytes, 1, 1))
        return Launch(
            call.name,
            call.source,
            operands,
            call.work_items,
            tuple(dict.fromkeys(name for buffer in call.buffers for name in nodes.get(id(buffer.base), ()))),
            flops=call.flops,
            traffic=sum(buffer.nbytes for buffer in call.buffers),
            image_reads=call.image_reads,
            tuning_id=tuning_id(call.program),
        )

    return Program(interface, inputs, outputs, tuple(map(launch_of, traced.launches())))
