"""Gives every storage an address: the weights in one buffer, and all the intermediate values in another."""

from collections.abc import Sequence

import numpy as np

from ...formats.manifest import Interface, Layer
from ...program import Buffer, Launch, Place, Program, Role
from .calls import KernelCall, ceiling
from .layout import Layout
from .views import Storage

ALIGNMENT = 64


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return ceiling(size, alignment) * alignment


def placed(layout: Layout, interface: Interface) -> Program:
    inputs, outputs = (
        {name: Buffer(role, view.storage.nbytes) for name, view in views.items()}
        for role, views in ((Role.INPUT, layout.inputs), (Role.OUTPUT, layout.outputs))
    )
    places = {layout.inputs[name].storage: Place(buffer) for name, buffer in inputs.items()}
    places |= {layout.outputs[name].storage: Place(buffer) for name, buffer in outputs.items()}
    storages = dict.fromkeys(view.storage for call in layout.calls for view in call.operands)
    places |= _weights_in_a_row([storage for storage in storages if storage.data is not None])
    places |= _sharing_scratch(layout.calls, {storage for storage in storages if storage not in places})

    def launch_of(call: KernelCall) -> Launch:
        starts = (places[view.storage] for view in call.operands)
        operands = tuple(
            Place(start.buffer, start.offset + view.offset * view.dtype.itemsize)
            for start, view in zip(starts, call.operands)
        )
        return Launch(
            call.name,
            call.source,
            operands,
            (call.tasks,),
            call.origins,
            call.flops,
            tuning_id=call.tuning_id,
            threads=call.threads,
            written=call.written,
            traffic=sum(min(view.size * view.dtype.itemsize, view.storage.nbytes) for view in call.operands),
            loop=call.loop,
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
    offsets, end = {}, 0
    for storage in storages:
        offsets[storage], end = end, aligned(end + storage.nbytes)

    def fill(memory: np.ndarray) -> None:
        for storage, start in offsets.items():
            assert storage.data is not None
            memory[start : start + storage.nbytes].view(storage.dtype).reshape(storage.data.shape)[...] = storage.data
            memory[start + storage.nbytes : aligned(start + storage.nbytes)] = 0

    buffer = Buffer(Role.CONSTANT, end, fill=fill)
    return {storage: Place(buffer, offset) for storage, offset in offsets.items()}


def _lives(calls: Sequence[KernelCall]) -> dict[Storage, tuple[int, int]]:
    """Returns the first and last call that use each storage. One that crosses a loop's edge spans the loop."""
    lives: dict[Storage, tuple[int, int]] = {}
    for number, call in enumerate(calls):
        lives |= {view.storage: (lives.get(view.storage, (number,))[0], number) for view in call.operands}
    for end, call in enumerate(calls):
        start = end + 1 - call.loop[0] if call.loop else end + 1
        for storage in (view.storage for inner in calls[start : end + 1] for view in inner.operands):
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
