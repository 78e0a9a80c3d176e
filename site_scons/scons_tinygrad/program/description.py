"""A Program's ports, checks and launches as the stream of words that runtime/c/program.c reads."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..formats.manifest import CHECKS, Trouble
from ..library.names import ports_of
from . import Buffer, Launch, Program, Role

_NONE = -1


def words(*numbers: int) -> bytes:
    return np.array(numbers, "<i8").tobytes()


def block(data: bytes | str) -> bytes:
    """Returns the data after its number of words, and with a zero at its end, so that C can read it as a string."""
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    count = len(content) // 8 + 1
    return words(count) + content.ljust(8 * count, b"\0")


def description_of(program: Program, members: Mapping[str, int] | None = None) -> bytes:
    """`members` has the place in a library's structs of each port, by its title, that a C caller points at."""
    interface, launches = program.interface, program.launches
    inputs, outputs = ports_of(interface)
    assert [*program.inputs, *program.outputs] == [*inputs, *outputs]
    counts = len(inputs) + len(outputs), len(interface.checks), len(launches)
    sizes = program.bytes_of(Role.CONSTANT), program.bytes_of(Role.SCRATCH)
    parts = [words(*sizes, len(program.sources), len(inputs), outputs.get(CHECKS, _NONE), *counts)]
    parts += _ports(program, members or {})
    parts += [block(check.complaint) + words(check.trouble == Trouble.CAPACITY) for check in interface.checks]
    kernels, buffers = {source: number for number, source in enumerate(program.sources)}, _buffer_numbers(program)
    for launch, loop in zip(launches, _loops(launches)):
        operands = [word for place in launch.operands for word in (buffers[place.buffer], place.offset)]
        counted = len(launch.operands), len(operands), *operands
        parts.append(words(kernels[launch.source or ""], launch.grid[0], *loop, *counted))
    return b"".join(parts)


def title_of(side: str, name: str) -> str:
    return f"{side} {name!r}"


def _ports(program: Program, members: Mapping[str, int]) -> Iterator[bytes]:
    interface, outputs = program.interface.without_empty(), ports_of(program.interface)[1]
    for side, specs in (("input", interface.inputs), ("output", interface.outputs)):
        for spec in specs:
            dtype, is_state = np.dtype(spec.dtype), side == "input" and spec.name in interface.state
            yield block(title_of(side, spec.name[:100])) + words(
                ord(dtype.kind),
                dtype.itemsize,
                spec.size,
                members.get(title_of(side, spec.name), _NONE),
                outputs[interface.state[spec.name]] if is_state else _NONE,
                _NONE if spec.index_limit is None else spec.index_limit,
            )


def _buffer_numbers(program: Program) -> dict[Buffer, int]:
    """The weights are buffer 0 and the scratch memory is buffer 1. The ports follow."""
    own = {Role.CONSTANT: 0, Role.SCRATCH: 1}
    numbers = {buffer: own[buffer.role] for buffer in program.buffers if buffer.role in own}
    ports = [*program.inputs.values(), *program.outputs.values()]
    return numbers | {buffer: number for number, buffer in enumerate(ports, start=len(own))}


def _loops(launches: Sequence[Launch]) -> Iterator[tuple[int, int, int]]:
    """Yields how far back each launch jumps, how often, and how many loops deep the body that it ends is."""
    depths: list[int] = []
    for launch in launches:
        back, iterations = launch.loop or (0, 1)
        depths.append(1 + max(depths[len(depths) + 1 - back :], default=-1) if back else -1)
        yield back, iterations - 1, depths[-1]
