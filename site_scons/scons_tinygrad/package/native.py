"""A CPU Program as the code and the table that runtime/native reads."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..program import Buffer, Launch, Program, Role
from ..runtime import native

if TYPE_CHECKING:
    from ..backends.cpu.clang import Clang

CONSTANTS, SCRATCH = 0, 1


def kernel_sources(program: Program) -> dict[str, int]:
    """Each with its number."""
    sources = dict.fromkeys(launch.source for launch in program.launches if launch.source)
    return {source: number for number, source in enumerate(sources)}


def buffer_numbers(program: Program) -> Mapping[Buffer, int]:
    own = {Role.CONSTANT: CONSTANTS, Role.SCRATCH: SCRATCH}
    numbers = {buffer: own[buffer.role] for buffer in program.buffers if buffer.role in own}
    callers = [*program.inputs.values(), *program.outputs.values()]
    return numbers | {buffer: number for number, buffer in enumerate(callers, start=len(own))}


def _loop_words(launches: Sequence[Launch]) -> Iterator[int]:
    """Each launch's Loop."""
    depths: list[int] = []
    for launch in launches:
        back, turns = launch.loop or (0, 1)
        depths.append(1 + max(depths[len(depths) + 1 - back :], default=-1) if back else -1)
        yield back and back | turns - 1 << 32 | depths[-1] << 48


def table_of(program: Program) -> np.ndarray:
    kernels, buffers, launches = kernel_sources(program), buffer_numbers(program), program.launches
    first_operands = itertools.accumulate((len(launch.operands) for launch in launches), initial=0)
    words = [max(buffers.values()) + 1, sum(launches[number].grid[0] for number in program.run_order), len(launches)]
    for launch, loop, first_operand in zip(launches, _loop_words(launches), first_operands):
        assert launch.source
        words += [kernels[launch.source], loop, launch.grid[0], first_operand, len(launch.operands)]
    words += [
        word for launch in launches for place in launch.operands for word in (buffers[place.buffer], place.offset)
    ]
    return np.array(words, "<i8")


def code_of(program: Program, clang: Clang) -> bytes:
    """Nothing else in an artifact depends on the machine."""
    from ..backends.cpu.linking import laid_out  # the back end is slow to import, and tracing needs none of it

    runtime, sources = [native.source_of(name) for name in ("pickle_entry.c", "share_tasks.c")], kernel_sources(program)
    assert all(len(launch.operands) <= native.MAX_OPERANDS for launch in program.launches)
    objects = clang.objects([*sources, *runtime])
    pages = [laid_out([objects[source]])[0].ljust(native.PAGE, b"\0") for source in runtime]
    assert sum(map(len, pages)) == native.KERNEL_OFFSETS_AT
    kernels, offsets = laid_out(map(objects.__getitem__, sources), native.KERNEL_OFFSETS_AT + 8 * len(sources))
    return b"".join([*pages, np.array(offsets, "<i8").tobytes(), kernels])
