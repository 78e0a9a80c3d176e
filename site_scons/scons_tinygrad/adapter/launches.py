"""A captured JIT as a flat list of kernel launches and copies."""

import ctypes
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tinygrad import Tensor
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

from .capture import IS_LEGACY

_REPEATS = 9


@dataclass(frozen=True)
class Launch:
    name: str
    buffers: list[Any]  # of a copy: destination, source
    program: Any = None  # None for a copy
    global_size: tuple[Any, ...] = ()
    local_size: tuple[int, ...] | None = None
    flops: int = 0
    runtime: Callable[[], Any] = lambda: None

    @property
    def work_items(self) -> tuple[int, ...]:
        return tuple(round(groups * size) for groups, size in zip(self.global_size, self.local_size or (1, 1, 1)))

    @property
    def takes_core_id(self) -> bool:
        return "core_id" in getattr(getattr(self.program, "arg", self.program), "runtimevars", ())

    @property
    def takes_any_workgroup(self) -> bool:
        return hasattr(self.program, "op") and self.program.src[0].arg.dont_use_locals

    @property
    def needs_its_workgroup(self) -> bool:
        return not self.takes_any_workgroup and ("_local" in self.source or "get_group_id" in self.source)

    @property
    def source(self) -> str:
        if not hasattr(self.program, "op"):
            return self.program.src
        return next((part.arg for part in self.program.src if part.op is Ops.SOURCE), "")

    @property
    def image_reads(self) -> int:
        """Load instructions that go through an image, which alone have two coordinates."""
        if not hasattr(self.program, "op"):
            return self.program.src.count("read_image") if self.program is not None else 0
        lowered = next(part.src for part in self.program.src if part.op is Ops.LINEAR)
        return sum(uop.op is Ops.LOAD and uop.src[0].op is Ops.INDEX and len(uop.src[0].src) == 3 for uop in lowered)

    def seconds(self, workgroup: tuple[int, ...] | None = None) -> float:
        """Run the kernel once, by the device's own clock."""
        groups = (
            tuple(items // size for items, size in zip(self.work_items, workgroup)) if workgroup else self.global_size
        )
        memory = [buffer.ensure_allocated()._buf for buffer in self.buffers]
        values = (None,) if self.takes_core_id else ()
        local_size = workgroup or self.local_size or (1, 1, 1)
        return self.runtime()(*memory, global_size=groups, local_size=local_size, vals=values, wait=True)

    def least_seconds(self) -> float:
        return min(self.seconds() for _ in range(_REPEATS))


def runtime_of(program: Any, device: str) -> Any:
    if not hasattr(realize, "get_runtime"):
        return realize.get_runner(device, program)._prg
    return realize.get_runtime(device, program)


def entry_point(runtime: Any) -> int:
    return ctypes.cast(runtime.fxn, ctypes.c_void_p).value or 0


def of(jit: Any, inputs: Sequence[Tensor]) -> list[Launch]:
    if IS_LEGACY:
        return list(_legacy(jit.captured, inputs))
    handles = tuple(tensor.uop.base for tensor in inputs)
    launches = []
    for call in calls_in(jit.captured.linear):
        program, buffers = call.src[0], [uop.buffer for uop in realize.resolve_params(call, handles)]
        if program.op is Ops.COPY:
            launches.append(Launch("copy", buffers))
        elif program.op is Ops.PROGRAM:
            info, estimates = program.arg, program.src[0].arg.estimates
            arguments = [buffers[slot] for slot in info.globals]
            flops = int(estimates.ops) if estimates else 0
            runtime = partial(runtime_of, program, buffers[0].device)
            launches.append(
                Launch(_plain(info.name), arguments, program, info.global_size, info.local_size, flops, runtime)
            )
        else:
            launches.append(Launch(program.op.name.lower(), buffers))
    return launches


def is_graph(call: Any) -> bool:
    return call.src[0].op is Ops.CUSTOM_FUNCTION and call.src[0].arg == "graph"


def calls_in(linear: Any) -> Iterator[Any]:
    for call in linear.src:
        if is_graph(call):
            yield from calls_in(call.src[0].src[0])
        else:
            yield call


def _legacy(captured: Any, inputs: Sequence[Tensor]) -> Iterator[Launch]:
    given = [tensor.uop.base.buffer for tensor in inputs]
    given += [given[index].view(size, dtype, offset) for index, offset, _, size, dtype in captured.extra_view_inputs]
    for row, item in enumerate(captured.jit_cache):
        buffers = [buffer or given[captured.input_replace[row, slot]] for slot, buffer in enumerate(item.bufs)]
        if spec := getattr(item.prg, "p", None):
            sizes = tuple(spec.global_size), spec.local_size and tuple(spec.local_size)
            runtime = partial(getattr, item.prg, "_prg")
            yield Launch(
                _plain(spec.name),
                [buffers[slot] for slot in spec.globals],
                spec,
                *sizes,
                int(spec.estimates.ops),
                runtime,
            )
        else:
            yield Launch("copy", buffers)


def _plain(name: str) -> str:
    return re.sub(r"\x1b\[\d*m", "", name)
