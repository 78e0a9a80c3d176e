"""A captured JIT as a flat list of kernel launches and copies."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tinygrad import Tensor
from tinygrad.engine import realize
from tinygrad.uop.ops import Ops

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
        return "core_id" in self.program.arg.runtimevars

    @property
    def takes_any_workgroup(self) -> bool:
        return self.program.src[0].arg.dont_use_locals

    @property
    def source(self) -> str:
        return next((part.arg for part in self.program.src if part.op is Ops.SOURCE), "")

    @property
    def image_reads(self) -> int:
        """Load instructions that go through an image, which alone have two coordinates."""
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


def of(jit: Any, inputs: Sequence[Tensor]) -> list[Launch]:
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
            runtime = partial(realize.get_runtime, buffers[0].device, program)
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


def _plain(name: str) -> str:
    return re.sub(r"\x1b\[\d*m", "", name)
