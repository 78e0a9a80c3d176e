"""A GPU's Program as a TinyJit, which holds its kernels' code and so runs with tinygrad alone."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..adapter import cuda_jit, tensors
from ..backends.tinygrad.tracing import Traced, arguments_for, returned
from ..formats.manifest import Device
from ..program import Buffer, Program, Role
from ..runtime import cuda


def assembled(
    program: Program, ptx: Mapping[str, bytes], machine_code: Mapping[bytes, bytes], *, overlaps: bool, by_keyword: bool
) -> Traced:
    """`ptx` is by source, and `machine_code` by PTX."""
    traced = plain(program, ptx, Device.CUDA, by_keyword=by_keyword)
    by_hash = {hashlib.sha256(text).hexdigest(): cuda_jit.Compressed(code) for text, code in machine_code.items()}
    traced.jit.extras = {cuda.EXTRAS_KEY: {"format": cuda.FORMAT, "overlaps": overlaps, "machine_code": by_hash}}
    return traced


def plain(program: Program, code: Mapping[str, bytes], device: str, *, by_keyword: bool) -> Traced:
    """With nothing for an engine of ours. `code` is by source."""
    interface = program.interface.without_empty()
    arguments = arguments_for(interface, by_keyword=by_keyword)
    held = {program.inputs[name]: tensor for name, tensor in arguments.items()}
    copies = []
    for spec in (spec for spec in interface.inputs if spec.device != device):
        held[program.inputs[spec.name]] = target = tensors.empty(spec.shape, spec.dtype, device)
        copies.append((target, arguments[spec.name]))
    results = {spec.name: tensors.empty(spec.shape, spec.dtype, device) for spec in interface.outputs}
    held |= {program.outputs[name]: tensor for name, tensor in results.items()}
    held |= {buffer: _tensor_for(buffer, device) for buffer in program.buffers if buffer not in held}
    calls = [
        cuda_jit.Call(
            launch.name,
            device,
            code[launch.source or ""],
            launch.grid[0],
            launch.threads,
            [(held[place.buffer], place.offset) for place in launch.operands],
            launch.written,
            launch.flops,
        )
        for launch in program.launches
    ]
    names, result = list(arguments) if by_keyword else None, returned(results, by_keyword=by_keyword)
    jit = cuda_jit.assembled(list(arguments.values()), names, copies, calls, program.run_order, result)
    return Traced(jit, arguments)


def _tensor_for(buffer: Buffer, device: str) -> Any:
    if buffer.role is Role.SCRATCH:
        return tensors.empty((buffer.size,), np.uint8, device)
    assert buffer.fill is not None
    return tensors.filled(buffer.size, device, buffer.fill)
