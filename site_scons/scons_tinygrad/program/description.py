"""A Program's ports, checks, launches, stages and variants as the stream of words that runtime/c/program.c reads."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..formats.manifest import CHECKS, LENGTHS, SIZES, Check, Interface, TensorSpec, Trouble
from ..formats.ports import Ports, ports_among
from . import Buffer, Launch, Place, Program, Role

_NONE = -1


def words(*numbers: int) -> bytes:
    return np.array(numbers, "<i8").tobytes()


def block(data: bytes | str) -> bytes:
    """Returns the data after its number of words, and with a zero at its end, so that C can read it as a string."""
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    count = len(content) // 8 + 1
    return words(count) + content.ljust(8 * count, b"\0")


def description_of(program: Program, members: Mapping[int, int] | None = None) -> bytes:
    """`members` has the place in a library's structs of each port that a C caller points at."""
    variants, launches = program.variants, program.every_launch
    ports = ports_among([own.interface for own in variants])
    port_records, buffers = _port_records(variants, ports, members or {}), _buffer_numbers(program, ports)
    checks, stages, variant_records, first = list[Check](), list[_Stage](), [], 0
    for own, own_ports in zip(variants, ports):
        own_stages = _stages(launches, first, first := first + len(own.launches))
        spans = len(stages), len(own_stages), len(checks), len(own.interface.checks)
        variant_records.append(words(*spans) + _ports_record(own.interface.without_empty(), own_ports))
        checks, stages = [*checks, *own.interface.checks], [*stages, *own_stages]
    input_count = len({port for own in ports for port in own.inputs.values()})
    sizes = program.bytes_of(Role.CONSTANT), program.bytes_of(Role.SCRATCH), len(program.sources), input_count
    parts = [words(*sizes, len(port_records), len(checks), len(launches), len(stages), len(variants)), *port_records]
    parts += [block(check.complaint) + words(check.trouble == Trouble.CAPACITY) for check in checks]
    kernels = {source: number for number, source in enumerate(program.sources)}
    for launch, loop in zip(launches, _loops(launches, stages)):
        operands = [word for place in launch.operands for word in (buffers[place.buffer], place.offset)]
        counted = len(launch.operands), len(operands), *operands
        parts.append(words(kernels[launch.source or ""], launch.grid[0], *loop, *counted))
    for stage in stages:
        tested = (buffers[stage.condition.buffer], stage.condition.offset) if stage.condition else (_NONE, 0)
        parts.append(words(stage.first, stage.end, stage.iterations, stage.inner_stages, *tested))
    return b"".join([*parts, *variant_records])


def _port_records(variants: Sequence[Program], ports: Sequence[Ports], members: Mapping[int, int]) -> list[bytes]:
    records = {}
    for number, (variant, own) in enumerate(zip(variants, ports)):
        interface = variant.interface.without_empty()
        for side, specs, numbers in (
            ("input", interface.inputs, own.inputs),
            ("output", interface.outputs, own.outputs),
        ):
            for spec in (spec for spec in specs if side == "input" or spec.name not in interface.variant.in_place):
                dtype, port = np.dtype(spec.dtype), numbers[spec.name]
                # Entries may index tables of different lengths with one state, and their kernels check it.
                is_state = own.state.get(spec.name) == port
                records[port] = block(f"{side} {spec.name[:100]!r}") + words(
                    ord(dtype.kind),
                    dtype.itemsize,
                    spec.size,
                    members.get(port, _NONE),
                    _NONE if is_state else number,
                    _NONE if is_state or spec.index_limit is None else spec.index_limit,
                )
                records[port] += _axes_record(spec, interface, is_state=is_state)
    return [records[port] for port in sorted(records)]


def _axes_record(spec: TensorSpec, interface: Interface, *, is_state: bool) -> bytes:
    """Has each axis's room and the place of its size, in SIZES or LENGTHS. A port that never varies has no axes."""
    places = {
        axis: place
        for place, own in enumerate(interface.variant.chosen)
        for name, axis in own.sides
        if name == spec.name
    }
    sources = dict(enumerate(spec.lengths)) if spec.lengths else {} if is_state else places
    axes = [(room, sources.get(axis) if axis in spec.varying else None) for axis, room in enumerate(spec.shape)]
    numbers = [word for room, place in axes for word in (room, _NONE if place is None else place)] * bool(spec.varying)
    return words(len(numbers) // 2, len(numbers), *numbers)


def _ports_record(interface: Interface, ports: Ports) -> bytes:
    """State that only other entries feed is carried from itself, in case the caller has given it."""
    carries = [(ports.state[name], ports.outputs[output]) for name, output in interface.feeds.items()]
    carries += [(ports.state[name], ports.state[name]) for name in interface.variant.reads]
    special = ports.outputs.get(CHECKS, _NONE), ports.outputs.get(LENGTHS, _NONE), ports.inputs.get(SIZES, _NONE)
    return words(*special, len(carries), 2 * len(carries), *(port for pair in carries for port in pair))


def _buffer_numbers(program: Program, ports: Sequence[Ports]) -> dict[Buffer, int]:
    """The weights are buffer 0 and the scratch memory is buffer 1. The ports follow."""
    shared = {Role.CONSTANT: 0, Role.SCRATCH: 1}
    numbers = {buffer: shared[buffer.role] for buffer in program.buffers if buffer.role in shared}
    for variant, own in zip(program.variants, ports):
        for buffers, side in ((variant.inputs, own.inputs), (variant.outputs, own.outputs)):
            numbers |= {buffers[name]: len(shared) + port for name, port in side.items()}
    return numbers


class _Stage(NamedTuple):
    """A run of launches that a device takes at once or, if it has inner stages, a loop over those that follow it."""

    first: int
    end: int
    iterations: int = 1
    inner_stages: int = 0
    condition: Place | None = None


def _stages(launches: Sequence[Launch], first: int, end: int, *, is_a_body: bool = False) -> list[_Stage]:
    """A loop is a stage of its own if it has a condition, or holds one that has. Others stay within their runs."""
    found, place = list[_Stage](), end - is_a_body
    while place > first:
        last = launches[place - 1]
        start = place - (last.loop[0] if last.loop else 1)
        if any(launch.condition for launch in launches[start:place]):
            inner = _stages(launches, start, place, is_a_body=True)
            after = [_Stage(place, end)] if place < end else []
            found[:0] = _Stage(start, place, last.loop[1], len(inner), last.condition), *inner, *after
            end = start
        place = start
    return [_Stage(first, end), *found] if first < end else found


def _loops(launches: Sequence[Launch], stages: Sequence[_Stage]) -> Iterator[tuple[int, int, int]]:
    """Yields how far back each launch jumps, how often, and how many loops deep the body that it ends is."""
    depths, ends_of_stages = list[int](), {stage.end for stage in stages if stage.inner_stages}
    for end, launch in enumerate(launches, start=1):
        back, iterations = launch.loop or (0, 1)
        depths.append(1 + max(depths[len(depths) + 1 - back :], default=-1) if back else -1)
        yield back, 0 if end in ends_of_stages else iterations - 1, depths[-1]
