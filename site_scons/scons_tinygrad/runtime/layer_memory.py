"""Reads the ONNX model's tensors from where a manifest says that they lie, whatever runs the kernels."""

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np

from ..formats.manifest import Layer, Manifest, run_order

# Given the place of a kernel's operand, a distance from its start and a size, it returns a copy of those bytes.
Memory = Callable[[int, int, int], np.ndarray]


def runs_of(manifest: Manifest) -> Iterator[tuple[int, bool]]:
    """The number of each kernel that a step runs, and whether that is its last run."""
    order = run_order([kernel.loop for kernel in manifest.kernels])
    runs_left = Counter(order)
    for kernel in order:
        runs_left[kernel] -= 1
        yield kernel, not runs_left[kernel]


def tensors_in(manifest: Manifest, launched: Iterable[tuple[int, Memory]]) -> dict[str, np.ndarray]:
    """`launched` runs the step, and pauses after the last run of each kernel."""
    by_kernel = defaultdict(list)
    for layer in manifest.layers:
        by_kernel[layer.kernel].append(layer)
    return {layer.name: _read(layer, memory) for kernel, memory in launched for layer in by_kernel[kernel]}


def read_by_launch(
    manifest: Manifest,
    first_launch: int,
    launch: Callable[[int], int],
    operand: Callable[..., int],
    check: Callable[[int], None],
) -> dict[str, np.ndarray]:
    """`launch` and `operand` are the C runtime's `run_alone` and `read_operand`, and `check` takes their status."""

    def read(kernel: int, place: int, first: int, size: int) -> np.ndarray:
        memory = np.empty(size, np.uint8)
        check(operand(first_launch + kernel, place, first, size, memory.ctypes.data))
        return memory

    def launched() -> Iterator[tuple[int, Memory]]:
        for kernel in range(len(manifest.kernels)):
            check(launch(first_launch + kernel))
            yield kernel, functools.partial(read, kernel)

    return tensors_in(manifest, launched())


def _read(layer: Layer, memory: Memory) -> np.ndarray:
    if layer.dtype == "bfloat16":  # which numpy lacks. It is the upper half of a float32
        return (_read(replace(layer, dtype="uint16"), memory).astype(np.uint32) << 16).view(np.float32)
    size = np.dtype(layer.dtype).itemsize
    reaches = [(side - 1) * stride for side, stride in zip(layer.shape, layer.strides)]
    first, last = sum(reach for reach in reaches if reach < 0), sum(reach for reach in reaches if reach > 0)
    data = memory(layer.operand, size * (layer.shift + first), size * (last - first + 1))
    strides = [size * stride for stride in layer.strides]
    stored = np.ndarray(layer.shape, layer.dtype, data.data, -size * first, strides)
    return np.add(stored, layer.addend, dtype=np.int16, order="C") if layer.addend else stored.copy()
