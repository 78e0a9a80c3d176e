"""Writes a Program of our OpenCL kernels as a .thneed."""

import hashlib
from pathlib import Path

import numpy as np

from ..backends.gpu.opencl import sources
from ..backends.gpu.opencl.kernel import PIXEL
from ..formats import thneed
from ..formats.manifest import TensorSpec
from ..program import Argument, Buffer, Place, Program


class _Objects:
    """Makes an object of each part of a buffer, and of each image over one."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[Place, int], thneed.MemoryObject] = {}
        self.weights: dict[str, memoryview] = {}
        self._contents: dict[Buffer, memoryview] = {}

    def id_of(self, place: Place, argument: Argument | None = None) -> str:
        """In a thneed every operand starts its part."""
        pixel_bytes = PIXEL * argument.element_bytes if argument and argument.is_image else 0
        if (place, pixel_bytes) not in self.by_key:
            self.by_key[place, pixel_bytes] = self._image(place, pixel_bytes) if pixel_bytes else self._buffer(place)
        return self.by_key[place, pixel_bytes]["id"]

    def _buffer(self, place: Place) -> thneed.MemoryObject:
        name, buffer, part = thneed.object_id(len(self.by_key) + 1), place.buffer, place.buffer.part_at(place.offset)
        if buffer.runs:
            if buffer not in self._contents:
                self._contents[buffer] = buffer.contents()
            self.weights[name] = self._contents[buffer][part.start : part.stop]
        return {"id": name, "arg_type": "float*", "size": len(part), "needs_load": name in self.weights}

    def _image(self, place: Place, pixel_bytes: int) -> thneed.MemoryObject:
        under, width = self.id_of(place), len(place.buffer.part_at(place.offset)) // pixel_bytes
        return thneed.MemoryObject(
            id=thneed.object_id(len(self.by_key) + 1),
            arg_type="image1d_t",
            size=width * pixel_bytes,
            needs_load=False,
            width=width,
            height=0,
            row_pitch=0,
            float32=pixel_bytes == 4 * PIXEL,
            buffer_id=under,
        )


def write(path: Path, program: Program) -> None:
    objects, programs, kernels = _Objects(), dict[str, str](), list[thneed.Kernel]()
    for launch in (program.launches[number] for number in program.run_order):
        # Kernels of one shape have one name, and the format keys sources by name.
        source = sources.after_the_prelude(launch)
        name = f"{launch.name}_{hashlib.sha256(source.encode()).hexdigest()[:8]}"
        own = source.replace(f"KERNEL({launch.name},", f"KERNEL({name},")
        programs[name] = f"#define IMAGES 1\n{sources.PRELUDE}{own}"
        arguments = list(map(objects.id_of, launch.operands, launch.arguments))
        kernels.append(
            thneed.Kernel(
                name=name,
                work_dim=3,
                global_work_size=[launch.grid[0] * launch.threads, 1, 1],
                local_work_size=[1, 1, 1],
                num_args=len(arguments),
                args=arguments,
                args_size=[8] * len(arguments),
            )
        )

    def port(spec: TensorSpec, buffer: Buffer) -> thneed.Port:
        return thneed.Port(
            name=spec.name,
            buffer_id=objects.id_of(Place(buffer)),
            size=spec.size * np.dtype(spec.dtype).itemsize,
            shape=spec.shape,
            dtype=spec.dtype,
            index_limit=spec.index_limit,
        )

    inputs = [port(spec, program.inputs[spec.name]) for spec in program.interface.inputs]
    outputs = [port(spec, program.outputs[spec.name]) for spec in program.interface.outputs]
    listed = list(objects.by_key.values())
    thneed.write(path, thneed.Recording(programs, listed, kernels, inputs, outputs, objects.weights, {}))
