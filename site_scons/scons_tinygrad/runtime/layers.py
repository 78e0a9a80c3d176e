"""Runs a pickle's own kernels one at a time, and reads the ONNX model's tensors before their memory is used again."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from ..adapter import launches, tensors
from ..formats.manifest import Manifest
from ..verify.cases import Inside
from . import layer_memory, native
from .jit_engine import JitEngine
from .layer_memory import Memory


def inside(jit: Any, manifest: Manifest, inputs: Mapping[str, np.ndarray]) -> Inside:
    if manifest.stats["c_kernels"]:
        return Inside(_named(jit, manifest, inputs) if manifest.layers else {})
    written = []
    for call in _fed(jit, manifest, inputs).launches:
        _run(call)
        written += [_bytes_of(call.buffers[0])] if call.program is not None else []
    return Inside({}, written)


def _fed(jit: Any, manifest: Manifest, inputs: Mapping[str, np.ndarray]) -> JitEngine:
    engine = JitEngine(jit, manifest)
    for name in engine.input_specs:
        engine.put(name, inputs[name])
    return engine


def _named(jit: Any, manifest: Manifest, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    calls = _fed(jit, manifest, inputs).launches
    return layer_memory.tensors_in(manifest, _on_a_cpu(calls) if manifest.runtime else _on_a_gpu(calls, manifest))


def _on_a_cpu(calls: list[launches.Launch]) -> Iterator[tuple[int, Memory]]:
    """Each call is narrowed to one launch after another. The last of a loop's body then runs its other turns."""
    buffers: dict[int, np.ndarray] = {}

    def memory(operands: np.ndarray, place: int, first: int, size: int) -> np.ndarray:
        number, start = operands[place].tolist()
        return buffers[number][start + first : start + first + size].copy()

    for call in calls:
        if call.name != native.KERNEL_NAME:
            _run(call)
            continue
        words, table, *others = map(tensors.host_bytes, call.buffers)
        words, table = words.view(np.int64), table.view(np.int64)
        buffers.update(zip(words[native.BUFFERS :].tolist(), others))
        whole = words.copy()
        for kernel in range(whole[native.FIRST_LAUNCH], whole[native.END_LAUNCH]):
            words[native.FIRST_LAUNCH], words[native.END_LAUNCH] = kernel, kernel + 1
            call.seconds()
            words[:] = whole
            operands = native.operands_in(table)[native.launches_in(table)[kernel, native.FIRST_OPERAND] :]
            yield kernel, partial(memory, operands)


def _on_a_gpu(calls: list[launches.Launch], manifest: Manifest) -> Iterator[tuple[int, Memory]]:
    numbers = layer_memory.runs_of(manifest)
    for call in calls:
        _run(call)
        if call.program is not None:
            kernel, is_last = next(numbers)
            if is_last:
                yield kernel, partial(_downloaded, call.buffers)


def _downloaded(buffers: list[Any], place: int, first: int, size: int) -> np.ndarray:
    return _bytes_of(tensors.bytes_within(buffers[place].base, buffers[place].offset + first, size))


def _bytes_of(buffer: Any) -> np.ndarray:
    return tensors.read(buffer.ensure_allocated(), (buffer.nbytes,), np.uint8)


def _run(call: launches.Launch) -> None:
    if call.program is None:
        tensors.write(call.buffers[0].ensure_allocated(), _bytes_of(call.buffers[1]))
    else:
        call.seconds()
