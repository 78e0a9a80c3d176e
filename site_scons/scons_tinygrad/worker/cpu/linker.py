"""Joins a stage's steps into one tinygrad kernel: their code, their weights, and one arena of scratch memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...adapter import machine_code, tensors
from .clang import Clang, source_of
from .kernel import MAX_OPERANDS, Step, ceiling
from .views import Storage

_ALIGNMENT = 64
_CODE_OFFSETS = 4096


def _aligned(size: int, alignment: int = _ALIGNMENT) -> int:
    return ceiling(size, alignment) * alignment


class LinkedStage:
    def __init__(self, name: str, steps: Sequence[Step], outputs: Sequence[str], inputs: Sequence[str]) -> None:
        self.name, self.steps, self.externals = name, list(steps), [*outputs, *inputs]
        self.summary = [(step.name, step.tasks, step.flops) for step in steps]
        buffers = [f"b{index}" for index in range(len(self.externals) + 2)]
        parameters = ", ".join(f"char *{buffer}" for buffer in buffers)
        macros = {
            "PARAMETERS": parameters,
            "BUFFERS": ", ".join(buffers),
            "MAX_OPERANDS": MAX_OPERANDS,
            "CODE_OFFSETS": _CODE_OFFSETS,
        }
        definitions = "".join(f"#define {macro} {value}\n" for macro, value in macros.items())
        self.sources = list(dict.fromkeys([definitions + source_of("driver.c"), *(step.source for step in steps)]))

    def image_of(self, code: dict[str, bytes], arch: str) -> bytes:
        """The driver, the offset of each kernel, and the kernels. Nothing else in a stage depends on the machine."""
        driver, *kernels = (code[source] for source in self.sources)
        assert len(driver) <= _CODE_OFFSETS
        # arm64 code finds its constants by page, so it must keep its place within one.
        alignment = 4096 if arch.startswith("arm64") else _ALIGNMENT
        image, offsets = driver.ljust(_CODE_OFFSETS + 8 * len(kernels), b"\0"), []
        for kernel in kernels:
            offsets.append(_aligned(len(image), alignment))
            image = image.ljust(offsets[-1], b"\0") + kernel
        return image[:_CODE_OFFSETS] + np.array(offsets, "<i8").tobytes() + image[_CODE_OFFSETS + 8 * len(kernels) :]

    def link(self, image: bytes) -> None:
        self.image = image
        operands = [view for step in self.steps for view in step.operands]
        scratch, self.arena_bytes = _share_scratch(self.steps)
        weights, end = {}, _aligned(8 * (1 + 4 * len(self.steps) + 2 * len(operands)))
        for storage in dict.fromkeys(view.storage for view in operands if view.storage.data is not None):
            weights[storage], end = end, _aligned(end + storage.nbytes)
        table, first = [len(self.steps)], 0
        for step in self.steps:
            table += [self.sources.index(step.source) - 1, step.tasks, first, len(step.operands)]
            first += len(step.operands)
        arena = len(self.externals)
        for view in operands:
            storage = view.storage
            if storage.external is not None:
                buffer, start = self.externals.index(storage.external), 0
            else:
                buffer, start = (arena, scratch[storage]) if storage in scratch else (arena + 1, weights[storage])
            table += [buffer, start + view.offset * view.dtype.itemsize]
        self.constants = tensors.empty((end,), np.uint8, "CPU")
        memory = tensors.host_bytes(tensors.buffer_of(self.constants))
        memory[:] = 0
        memory[: 8 * len(table)] = np.array(table, "<i8").view(np.uint8)
        for storage, start in weights.items():
            assert storage.data is not None
            memory[start : start + storage.nbytes].view(storage.dtype).reshape(storage.data.shape)[...] = storage.data
        self.whole_stage = tensors.from_numpy(np.array([-1, 0], np.int64), "CPU")
        self.steps = []

    def call(self, outputs: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        arena = tensors.empty((self.arena_bytes,), np.uint8, "CPU")
        flops = sum(flops for _, _, flops in self.summary)
        written = [*range(len(outputs)), len(self.externals)]
        return machine_code.call(
            self.name, self.image, [*outputs, *inputs, arena, self.constants, self.whole_stage], written, flops
        )[: len(outputs)]


def link_all(stages: Sequence[LinkedStage], clang: Clang) -> dict[str, Any]:
    """Returns what the loader needs to run the stages on threads. A plain unpickler carries it along unused."""
    dispatcher = source_of("dispatcher.c")
    code = clang.compile_all([*(source for stage in stages for source in stage.sources), dispatcher])
    for stage in stages:
        stage.link(stage.image_of(code, clang.arch))
    return {
        "dispatcher": machine_code.program("dispatch", code[dispatcher]),
        "steps": {stage.name: stage.summary for stage in stages},
    }


def twins_of(stages: Sequence[LinkedStage], host: Clang) -> dict[bytes, Any]:
    """The same C, compiled for the machine that checks a cross-build."""
    code = host.compile_all([source for stage in stages for source in stage.sources])
    twins = {}
    for stage in stages:
        slots = tuple(range(len(stage.externals) + 3))
        twins[stage.image] = slots, slots, machine_code.program(stage.name, stage.image_of(code, host.arch))
    return twins


def _share_scratch(steps: Sequence[Step]) -> tuple[dict[Storage, int], int]:
    """Each storage gets the lowest gap that is free for its whole life, which keeps the working set in cache."""
    last_use = {view.storage: index for index, step in enumerate(steps) for view in step.operands}
    offsets: dict[Storage, int] = {}
    live: list[Storage] = []
    for index, step in enumerate(steps):
        storage = step.operands[0].storage
        if storage.external is None and storage not in offsets:
            live = sorted((other for other in live if last_use[other] >= index), key=offsets.__getitem__)
            start = 0
            for other in live:
                if start + storage.nbytes <= offsets[other]:
                    break
                start = _aligned(offsets[other] + other.nbytes)
            offsets[storage] = start
            live.append(storage)
    return offsets, max((start + storage.nbytes for storage, start in offsets.items()), default=_ALIGNMENT)
