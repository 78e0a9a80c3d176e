"""Gives every storage an address: the weights in one buffer, and all the intermediate values in another."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...formats.manifest import Interface, Layer
from ...program import Buffer, Launch, Place, Program, Role
from .calls import KernelCall, ceiling
from .layout import Layout
from .views import Storage, View

ALIGNMENT = 64


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceiling(size, alignment) * alignment


def placed(layouts: Sequence[Layout], interfaces: Sequence[Interface], *, in_parts: bool = False) -> Program:
    """There is a layout for each variant. They share the weights and, as they never run at once, the scratch memory.

    With `in_parts`, each storage starts a part of its buffer, which it has to itself for as long as it lives.
    """
    storages = dict.fromkeys(view.storage for layout in layouts for call in layout.calls for view in call.views)
    places = _weights_in_a_row([storage for storage in storages if storage.data is not None])
    for layout in layouts:
        for role, views in ((Role.OUTPUT, layout.outputs), (Role.INPUT, layout.inputs)):
            places |= {view.storage: Place(Buffer(role, view.storage.nbytes)) for view in views.values()}
    calls = [call for layout in layouts for call in layout.calls]
    scratch = {storage for storage in storages if storage not in places}
    places |= (_sharing_parts if in_parts else _sharing_scratch)(calls, scratch)
    first, *others = (_program_of(layout, interface, places) for layout, interface in zip(layouts, interfaces))
    return replace(first, others=tuple(others))


def _program_of(layout: Layout, interface: Interface, places: dict[Storage, Place]) -> Program:
    def place_of(view: View) -> Place:
        start = places[view.storage]
        return Place(start.buffer, start.offset + view.offset * view.dtype.itemsize)

    def launch_of(call: KernelCall) -> Launch:
        return Launch(
            call.name,
            call.source,
            tuple(map(place_of, call.operands)),
            (call.tasks,),
            call.origins,
            call.flops,
            image_reads=call.image_reads,
            needs_its_workgroup=call.needs_its_workgroup,
            tuning_id=call.tuning_id,
            arguments=call.arguments,
            threads=call.threads,
            shared_bytes=call.shared_bytes,
            written=call.written,
            traffic=sum(min(view.size * view.dtype.itemsize, view.storage.nbytes) for view in call.operands),
            loop=call.loop,
            condition=place_of(call.condition) if call.condition else None,
        )

    inputs, outputs = (
        {name: places[view.storage].buffer for name, view in views.items()} for views in (layout.inputs, layout.outputs)
    )
    return Program(interface, inputs, outputs, tuple(map(launch_of, layout.calls)), _layers(layout))


def _layers(layout: Layout) -> tuple[Layer, ...]:
    """Says where each of the model's tensors can be read: in the last call that uses it, when it is complete."""
    last_uses = {
        view.storage: (number, place, view.offset)
        for number, call in enumerate(layout.calls)
        for place, view in enumerate(call.operands)
    }
    layers = []
    for value in layout.graph.computed():
        view = layout.views.get(value)
        if value.tensors and view and view.storage in last_uses and not view.picks:
            number, place, start = last_uses[view.storage]
            where = number, place, view.offset - start, view.shape, view.strides, view.dtype.name
            name, addend = next(iter(value.tensors.items()))
            layers.append(Layer(name, *where, addend))
    return tuple(layers)


def _weights_in_a_row(storages: Sequence[Storage]) -> dict[Storage, Place]:
    """Storages that hold the same share a place."""
    placed_arrays, offsets, end = dict[int, tuple[Storage, int]](), {}, 0
    for storage in storages:
        storage.intern()
        first, offsets[storage] = placed_arrays.setdefault(id(storage.data), (storage, end))
        end = aligned(end + storage.nbytes) if first is storage else end

    def runs() -> Iterator[memoryview]:
        for storage, _ in placed_arrays.values():
            data = np.ascontiguousarray(storage.data, storage.dtype).view(np.uint8).data
            assert len(data) == storage.nbytes
            whole = len(data) - len(data) % ALIGNMENT
            yield data[:whole]
            yield memoryview(bytes(data[whole:]) + bytes(-len(data) % ALIGNMENT))

    buffer = Buffer(Role.CONSTANT, end, runs, tuple(sorted({*offsets.values()})))
    return {storage: Place(buffer, offset) for storage, offset in offsets.items()}


def _lives(calls: Sequence[KernelCall]) -> dict[Storage, tuple[int, int]]:
    """Returns the first and last call that use each storage. One that crosses a loop's edge spans the loop."""
    lives: dict[Storage, tuple[int, int]] = {}
    for number, call in enumerate(calls):
        lives |= {view.storage: (lives.get(view.storage, (number,))[0], number) for view in call.views}
    for end, call in enumerate(calls):
        start = end + 1 - call.loop[0] if call.loop else end + 1
        for storage in (view.storage for inner in calls[start : end + 1] for view in inner.views):
            first, last = lives[storage]
            if first < start or last > end:
                lives[storage] = min(first, start), max(last, end)
    return lives


def _sharing_scratch(calls: Sequence[KernelCall], storages: set[Storage]) -> dict[Storage, Place]:
    """Gives each storage the lowest gap that is free for its whole life, which keeps the working set in cache."""
    lives = _lives(calls)
    offsets: dict[Storage, int] = {}
    live: list[Storage] = []
    for storage in sorted((storage for storage in lives if storage in storages), key=lambda item: lives[item][0]):
        live = sorted((other for other in live if lives[other][1] >= lives[storage][0]), key=offsets.__getitem__)
        start = 0
        for other in live:
            if start + storage.nbytes <= offsets[other]:
                break
            start = aligned(offsets[other] + other.nbytes)
        offsets[storage] = start
        live.append(storage)
    buffer = Buffer(Role.SCRATCH, max((start + storage.nbytes for storage, start in offsets.items()), default=0))
    return {storage: Place(buffer, offset) for storage, offset in offsets.items()}


def _sharing_parts(calls: Sequence[KernelCall], storages: set[Storage]) -> dict[Storage, Place]:
    """Goes from the largest storage down, and gives each the smallest part that is free for its whole life."""
    lives, end = _lives(calls), 0
    busy: dict[int, int] = {}  # for each part's start, a bit for each call that uses it
    offsets: dict[Storage, int] = {}
    for storage in sorted((storage for storage in lives if storage in storages), key=lambda item: -item.nbytes):
        life = (2 << lives[storage][1]) - (1 << lives[storage][0])
        offsets[storage] = start = next((start for start in reversed(busy) if not busy[start] & life), end)
        busy[start], end = busy.get(start, 0) | life, max(end, aligned(start + storage.nbytes))
    buffer = Buffer(Role.SCRATCH, end, parts=tuple(busy))
    return {storage: Place(buffer, offset) for storage, offset in offsets.items()}
