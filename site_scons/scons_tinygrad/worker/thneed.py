"""Writes a traced model as a .thneed."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np

from ..adapter import capture, tensors
from ..adapter.launches import Launch
from ..errors import Error
from ..formats import thneed
from ..formats.manifest import TensorSpec
from .traced import Traced

_COPY = (
    "__kernel void copy(__global uchar *to, "
    "__global const uchar *from) { to[get_global_id(0)] = from[get_global_id(0)]; }"
)


def write(path: Path, traced: Traced, calls: list[Launch]) -> None:
    objects: dict[int, dict[str, Any]] = {}
    weights, programs, kernels = {}, {}, []
    inputs = {name: tensors.buffer_of(tensor) for name, tensor in traced.arguments.items()}

    def object_of(buffer: Any) -> str:
        if buffer.offset:
            raise Error("this tinygrad passes a kernel part of a buffer, which a thneed cannot. Use tinygrad 0.14.0.")
        base = buffer.base
        if id(base) not in objects:
            name = thneed.object_id(len(objects) + 1)
            holds_weights = base.is_allocated() and not any(base is given for given in inputs.values())
            objects[id(base)] = {"id": name, "arg_type": "float*", "size": base.nbytes, "needs_load": holds_weights}
            if holds_weights:
                weights[name] = tensors.read(base, (base.nbytes,), np.uint8).data
        return objects[id(base)]["id"]

    for call in calls:
        if (
            call.program is not None
            and not call.takes_any_workgroup
            and ("_local" in call.source or "get_group_id" in call.source)
        ):
            raise Error(
                f"this tinygrad gives kernel {call.name} a fixed workgroup, which a thneed cannot. Use tinygrad 0.14.0."
            )
        source, work = (
            (call.source, call.work_items) if call.program is not None else (_COPY, (call.buffers[0].nbytes, 1, 1))
        )
        # tinygrad names a kernel by its shape alone, and the format keys sources by name.
        name = f"{call.name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
        programs[name] = source.replace(f" {call.name}(", f" {name}(", 1)
        arguments = [object_of(buffer) for buffer in call.buffers]
        sizes = {"work_dim": 3, "global_work_size": list(work), "local_work_size": [1, 1, 1]}
        kernels.append(
            {"name": name, **sizes, "num_args": len(arguments), "args": arguments, "args_size": [8] * len(arguments)}
        )

    def port(spec: TensorSpec, buffer: Any) -> dict[str, Any]:
        """Readers that know only the format ignore the keys of ours."""
        ours = {"shape": spec.shape, "dtype": spec.dtype, "index_limit": spec.index_limit}
        if spec.declared_dtype:
            ours["declared_dtype"] = spec.declared_dtype
        return {"name": spec.name, "buffer_id": object_of(buffer), "size": buffer.nbytes, **ours}

    input_ports = [port(spec, inputs[spec.name]) for spec in traced.inputs]
    output_ports = [
        port(spec, tensor.uop.base.buffer) for spec, tensor in zip(traced.outputs, capture.results(traced.jit))
    ]
    thneed.write(
        path, thneed.Recording(programs, list(objects.values()), kernels, input_ports, output_ports, weights, {})
    )
