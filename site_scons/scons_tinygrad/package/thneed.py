"""Writes a Program of OpenCL kernels as a .thneed."""

import hashlib
from pathlib import Path

import numpy as np

from ..errors import Error
from ..formats import thneed
from ..formats.manifest import TensorSpec
from ..program import Buffer, Program

_COPY = (
    "__kernel void copy(__global uchar *to, "
    "__global const uchar *from) { to[get_global_id(0)] = from[get_global_id(0)]; }"
)


def write(path: Path, program: Program) -> None:
    ids = {buffer: thneed.object_id(number) for number, buffer in enumerate(program.buffers, start=1)}
    objects: list[thneed.MemoryObject] = [
        {"id": name, "arg_type": "float*", "size": buffer.size, "needs_load": buffer.runs is not None}
        for buffer, name in ids.items()
    ]
    weights = {name: buffer.contents() for buffer, name in ids.items() if buffer.runs}
    programs: dict[str, str] = {}
    kernels: list[thneed.Kernel] = []
    for launch in program.launches:
        if any(place.offset for place in launch.operands):
            raise Error("this tinygrad passes a kernel part of a buffer, which a thneed cannot. Use tinygrad 0.14.0.")
        if launch.needs_its_workgroup:
            raise Error(
                f"this tinygrad gives kernel {launch.name} a fixed workgroup, which a thneed cannot. "
                "Use tinygrad 0.14.0."
            )
        source = launch.source or _COPY
        # tinygrad names a kernel by its shape alone, and the format keys sources by name.
        name = f"{launch.name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
        programs[name] = source.replace(f" {launch.name}(", f" {name}(", 1)
        arguments = [ids[place.buffer] for place in launch.operands]
        kernels.append(
            thneed.Kernel(
                name=name,
                work_dim=3,
                global_work_size=list(launch.grid),
                local_work_size=[1, 1, 1],
                num_args=len(arguments),
                args=arguments,
                args_size=[8] * len(arguments),
            )
        )

    def port(spec: TensorSpec, buffer: Buffer) -> thneed.Port:
        size = spec.size * np.dtype(spec.dtype).itemsize
        return thneed.Port(
            name=spec.name,
            buffer_id=ids[buffer],
            size=size,
            shape=spec.shape,
            dtype=spec.dtype,
            index_limit=spec.index_limit,
        )

    inputs = [port(spec, program.inputs[spec.name]) for spec in program.interface.inputs]
    outputs = [port(spec, program.outputs[spec.name]) for spec in program.interface.outputs]
    thneed.write(path, thneed.Recording(programs, objects, kernels, inputs, outputs, weights, {}))
