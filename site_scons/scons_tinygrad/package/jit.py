"""A CPU Program as a TinyJit, which holds its code as a kernel and so runs with tinygrad alone."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..adapter import machine_code, tensors
from ..backends.tinygrad.tracing import Traced, trace
from ..errors import Error
from ..formats.manifest import Device
from ..program import Buffer, Program, Role
from ..runtime.native import KERNEL_NAME, KERNEL_OFFSETS_AT
from . import native

_MAX_BUFFERS = 56  # tinygrad passes at most 63 arguments, and a call has four of its own


def _indivisible(program: Program) -> list[range]:
    """Each launch, or each whole loop."""
    spans: list[range] = []
    for end, launch in enumerate(program.launches, start=1):
        start = end - (launch.loop[0] if launch.loop else 1)
        while spans and spans[-1].start >= start:
            spans.pop()
        spans.append(range(start, end))
    return spans


def _calls(program: Program) -> Iterator[tuple[range, list[Buffer]]]:
    """Runs of launches, each with the inputs and outputs that it touches."""
    # A call that took no input would be taken for one that need run only once, at build time.
    first, used = 0, dict.fromkeys(list(program.inputs.values())[:1])
    for span in _indivisible(program):
        touched = (place.buffer for number in span for place in program.launches[number].operands)
        own = dict.fromkeys(buffer for buffer in touched if buffer.role in (Role.INPUT, Role.OUTPUT))
        if len(own) > _MAX_BUFFERS:
            raise Error(f"one loop reads over {_MAX_BUFFERS} of its inputs. Export the model with fewer.")
        if len(used | own) > _MAX_BUFFERS:
            yield range(first, span.start), list(used)
            first, used = span.start, {}
        used |= own
    yield range(first, len(program.launches)), list(used)


def traced(program: Program, code: bytes, *, by_keyword: bool) -> Traced:
    numbers = native.buffer_numbers(program)
    own = {buffer.role: buffer for buffer in numbers}
    table = tensors.from_numpy(native.table_of(program), Device.CPU)
    constants, scratch_bytes = _filled(own.get(Role.CONSTANT)), own[Role.SCRATCH].size if Role.SCRATCH in own else 1
    calls = []
    for launches, buffers in _calls(program):
        listed = [native.CONSTANTS, native.SCRATCH, *map(numbers.__getitem__, buffers)]
        words = np.array([KERNEL_OFFSETS_AT, launches.start, launches.stop, len(listed), *listed], "<i8")
        calls.append((tensors.from_numpy(words, Device.CPU), buffers, sum(program.launches[i].flops for i in launches)))

    def function(inputs: dict[str, Any]) -> dict[str, Any]:
        held = {program.inputs[name]: tensor for name, tensor in inputs.items()}
        for spec in program.interface.without_empty().outputs:
            held[program.outputs[spec.name]] = tensors.empty(spec.shape, spec.dtype, Device.CPU)
        scratch = tensors.empty((scratch_bytes,), np.uint8, Device.CPU)
        for call, buffers, flops in calls:
            written = [3, *(place for place, buffer in enumerate(buffers, start=4) if buffer.role is Role.OUTPUT)]
            arguments = [call, table, constants, scratch, *map(held.__getitem__, buffers)]
            _, _, _, scratch, *after = machine_code.call(KERNEL_NAME, code, arguments, written, flops)
            held |= {buffer: tensor for buffer, tensor in zip(buffers, after) if buffer.role is Role.OUTPUT}
        return {name: held[buffer] for name, buffer in program.outputs.items()}

    return trace(function, program.interface, Device.CPU, by_keyword=by_keyword)


def _filled(buffer: Buffer | None) -> Any:
    if buffer and buffer.fill:
        return tensors.filled(buffer.size, Device.CPU, buffer.fill)
    return tensors.from_numpy(np.zeros(1, np.uint8), Device.CPU)
