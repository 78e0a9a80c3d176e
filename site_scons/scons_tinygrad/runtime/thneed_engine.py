"""Replays a .thneed on pyopencl. It imports no tinygrad."""

import contextlib
import os
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import Error, choices, first_line
from ..formats import manifest as manifests
from ..formats import parts, thneed
from ..formats.manifest import TensorSpec
from . import locking
from .engine import KernelTime, QueueEngine
from .model import Model

PARTS = ("vision", "policy")
_POLICY_MARKER = "zero_pad_image_half"
_POLICY_PRELUDE = 3


def open_device() -> tuple[Any, Any]:
    """pyopencl, and a GPU if there is one."""
    try:
        import pyopencl as cl
    except ImportError:
        raise Error("running a thneed needs pyopencl. Run `pip install 'scons-tinygrad[thneed]'`.") from None
    try:
        devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    except cl.Error:
        devices = []
    if not devices:
        raise Error("no OpenCL driver was found. Install your GPU's, or one for the CPU (apt install pocl-opencl-icd).")
    return cl, max(devices, key=lambda device: bool(device.type & cl.device_type.GPU))


def load(path: Path, manifest: manifests.Manifest | None, part: str | None = None) -> Model:
    """The file is checked against its manifest, if it has one."""
    with parts.checked_throughout(path, manifest) if manifest else contextlib.nullcontext([path]) as paths:
        recording = thneed.read(paths[0])
    locking.refuse_inherited("CL", path)
    try:
        engine = ThneedEngine(recording, part)
    except Error as error:
        raise Error(f"{path}: {error}") from None
    state, slices, metadata = (manifest.state, manifest.slices, manifest.metadata) if manifest else ({}, {}, {})
    engine.interface = interface = manifests.Interface(
        tuple(engine.inputs.values()), tuple(engine.outputs.values()), state
    )
    return Model(str(path), engine, interface, slices, metadata)


def spec_of(port: thneed.Port) -> TensorSpec:
    """The format gives a size in bytes. Our files add a shape and a type; others hold flat float32."""
    dtype = port.get("dtype", "float32")
    return TensorSpec(
        port["name"],
        tuple(port.get("shape", [port["size"] // np.dtype(dtype).itemsize])),
        dtype,
        "CL",
        port.get("index_limit"),
    )


class ThneedEngine(QueueEngine):
    def __init__(self, recording: thneed.Recording, part: str | None) -> None:
        self.cl, self.device = open_device()
        self.lock = locking.own_lock()
        self.driver: str | None = "CL"
        locking.note_open("CL")
        self.context = self.cl.Context([self.device])
        self.queue = self.cl.CommandQueue(self.context, properties=self.cl.command_queue_properties.PROFILING_ENABLE)
        kernels, inputs, outputs = _select(recording, part)
        self.inputs = {port["name"]: spec_of(port) for port in inputs}
        self.outputs = {port["name"]: spec_of(port) for port in outputs}
        self.memory: dict[str, Any] = {thneed.NULL: None}
        self.copies: list[tuple[thneed.MemoryObject, int, Any]] = []  # with its pitch and its image
        try:
            for item in sorted(recording.objects, key=lambda item: item["arg_type"] in thneed.IMAGE_TYPES):
                self.memory[item["id"]] = self._allocate(item, recording.weights.get(item["id"]))
            programs = {
                name: self._build(name, recording) for name in dict.fromkeys(kernel["name"] for kernel in kernels)
            }
            self.launches = [self._prepare(kernel, programs[kernel["name"]]) for kernel in kernels]
        except self.cl.Error as error:
            raise Error(
                f"{self.device.name} refuses it ({first_line(error)}). Export it again for this device."
            ) from None
        self.input_memory = {port["name"]: self.memory[port["buffer_id"]] for port in inputs}
        self.output_memory = {port["name"]: self.memory[port["buffer_id"]] for port in outputs}

    def _allocate(self, item: thneed.MemoryObject, data: memoryview | None) -> Any:
        cl = self.cl
        is_image = item["arg_type"] in thneed.IMAGE_TYPES
        backing = self.memory[item.get("buffer_id", thneed.NULL)]
        flags = cl.mem_flags.READ_WRITE
        if not is_image:
            return cl.Buffer(self.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=data or bytes(item["size"]))
        if not self.device.image_support:
            raise Error(f"it uses images, and {self.device.name} has none. Run it on a GPU.")
        wide = item.get("float32") or os.environ.get("FLOAT32", "0") not in ("", "0")
        form = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT if wide else cl.channel_type.HALF_FLOAT)
        flat = item["arg_type"] == "image1d_t"
        shape = (item["width"],) if flat else (item["width"], item["height"])
        row_bytes = item["width"] * (16 if wide else 8)
        pitch = row_bytes if flat else item.get("row_pitch") or row_bytes
        size = pitch * (1 if flat else item["height"])
        available = backing.size if backing else len(data) if data else size
        if pitch < row_bytes or available < size:
            raise Error(f"an image of {shape} needs more than its {available} bytes at pitch {pitch}. Check FLOAT32.")
        if backing and (flat or "cl_khr_image2d_from_buffer" in self.device.extensions):
            descriptor = cl.ImageDescriptor()
            descriptor.image_type = cl.mem_object_type.IMAGE1D_BUFFER if flat else cl.mem_object_type.IMAGE2D
            descriptor.shape, descriptor.pitches, descriptor.buffer = shape, (0 if flat else pitch, 0), backing
            descriptor.array_size = descriptor.num_mip_levels = descriptor.num_samples = 0
            return cl.Image(self.context, flags, form, desc=descriptor)
        content = np.frombuffer(data or bytes(size), np.uint8)
        image = cl.create_image(
            self.context, flags | cl.mem_flags.COPY_HOST_PTR, form, shape, None if flat else (pitch,), content
        )
        if backing:
            self.copies.append((item, pitch, image))
        return image

    def _build(self, name: str, recording: thneed.Recording) -> Any:
        binary = recording.binaries.get(name)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                if name in recording.programs:
                    return self.cl.Program(self.context, recording.programs[name]).build("-w", cache_dir=False)
                return self.cl.Program(self.context, [self.device], [bytes(binary or b"")]).build()
        except self.cl.Error as error:
            if name not in recording.programs:
                raise Error(
                    f"kernel {name!r} is a binary for another GPU than {self.device.name}. Export it with sources."
                ) from None
            cause = next((line for line in str(error).splitlines() if "error:" in line), first_line(error))
            raise Error(
                f"kernel {name!r} does not build on {self.device.name} ({cause[:200]}). Export it again."
            ) from None

    def _prepare(
        self, item: thneed.Kernel, program: Any
    ) -> tuple[Any, tuple[int, ...], tuple[int, ...] | None, list[str]]:
        kernel = self.cl.Kernel(program, item["name"])
        if kernel.num_args != item["num_args"]:
            raise Error(
                f"kernel {item['name']!r} takes {kernel.num_args} arguments, not {item['num_args']}. Export it again."
            )
        for index, (argument, size) in enumerate(zip(item["args"], item["args_size"])):
            if len(argument) == 8:
                kernel.set_arg(index, self.memory[argument])
            else:
                kernel.set_arg(index, argument.encode("latin-1") if argument else self.cl.LocalMemory(size))
        return kernel, tuple(item["global_work_size"][: item["work_dim"]]), thneed.local_size(item), item["args"]

    def _share(self, arguments: list[str], *, to_image: bool) -> None:
        """Where a driver cannot lay an image over a buffer, the two are copied around each launch."""
        for item, pitch, image in self.copies:
            if item["id"] in arguments:
                buffer, width, height = self.memory[item["buffer_id"]], item["width"], item["height"]
                for row in range(height):
                    pair = (image, buffer) if to_image else (buffer, image)
                    self.cl.enqueue_copy(self.queue, *pair, offset=row * pitch, origin=(0, row), region=(width, 1))

    def _run(self) -> list[Any]:
        events = []
        for kernel, global_size, local_size, arguments in self.launches:
            try:
                self._share(arguments, to_image=True)
                events.append(self.cl.enqueue_nd_range_kernel(self.queue, kernel, global_size, local_size))
                self._share(arguments, to_image=False)
            except self.cl.Error as error:
                raise Error(
                    f"kernel {kernel.function_name!r} cannot run ({first_line(error)}). Export it for this device."
                ) from None
        return events

    def put(self, name: str, value: Any) -> None:
        self.cl.enqueue_copy(self.queue, self.input_memory[name], np.ascontiguousarray(value))

    def enqueue(self) -> None:
        self._run()

    def get(self, name: str) -> np.ndarray:
        array = np.empty(self.outputs[name].shape, self.outputs[name].dtype)
        self.cl.enqueue_copy(self.queue, array.reshape(-1), self.output_memory[name])
        return array

    def prepare_tensors(self) -> None:
        raise Error("a thneed runs without tinygrad, so it has no Tensors. Call the model for numpy arrays.")

    def feed(self, input_name: str, output_name: str) -> None:
        self.cl.enqueue_copy(self.queue, self.input_memory[input_name], self.output_memory[output_name])

    def kernel_times(self) -> list[KernelTime]:
        events = self._run()
        self.queue.finish()
        return [
            KernelTime(kernel.function_name, global_size, local_size, (event.profile.end - event.profile.start) * 1e-9)
            for (kernel, global_size, local_size, _), event in zip(self.launches, events)
        ]


def _select(
    recording: thneed.Recording, part: str | None
) -> tuple[list[thneed.Kernel], list[thneed.Port], list[thneed.Port]]:
    """The launches, inputs and outputs of the whole file, or of one half of an old supercombo."""
    if part is None:
        return recording.kernels, recording.inputs, recording.outputs
    if part not in PARTS:
        raise Error(f"unknown part {part!r}. {choices(part, PARTS)}")
    names = [kernel["name"] for kernel in recording.kernels]
    if _POLICY_MARKER not in names:
        raise Error(f"it has no {_POLICY_MARKER} launch to divide vision from policy. Run it whole.")
    divide = names.index(_POLICY_MARKER)
    buffer = recording.kernels[divide]["args"][1]
    size = next(item["size"] for item in recording.objects if item["id"] == buffer)
    features: thneed.Port = {"name": "vision", "buffer_id": buffer, "size": size, "dtype": "float16"}
    kernels = recording.kernels[:divide]
    if part == "policy":
        kernels = kernels[:_POLICY_PRELUDE] + recording.kernels[divide:]
    used = {argument for kernel in kernels for argument in kernel["args"]}
    inputs = [port for port in recording.inputs if port["buffer_id"] in used]
    return (kernels, inputs, [features]) if part == "vision" else (kernels, [*inputs, features], recording.outputs)
