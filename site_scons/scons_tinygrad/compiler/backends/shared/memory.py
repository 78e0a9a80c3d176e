"""Gives every storage an address: the weights in one buffer, and all the intermediate values in another."""

from collections.abc import Sequence

import numpy as np

from ....formats.manifest import Interface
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
        )

    return Program(interface, inputs, outputs, tuple(map(launch_of, layout.calls)))


def _weights_in_a_row(storages: Sequence[Storage]) -> dict[Storage, Place]:
    offsets, end = {}, 0
    for storage in storages:
        offsets[storage], end = end, aligned(end + storage.nbytes)

    def fill(memory: np.ndarray) -> None:
        memory[:] = 0
        for storage, start in offsets.items():
            assert storage.data is not None
            memory[start : start + storage.nbytes].view(storage.dtype).reshape(storage.data.shape)[...] = storage.data

    buffer = Buffer(Role.CONSTANT, end, fill=fill)
    return {storage: Place(buffer, offset) for storage, offset in offsets.items()}


def _sharing_scratch(calls: Sequence[KernelCall], storages: set[Storage]) -> dict[Storage, Place]:
    """Each gets the lowest gap that is free for its whole life, which keeps the working set in cache."""
    last_use = {view.storage: index for index, call in enumerate(calls) for view in call.operands}
    offsets: dict[Storage, int] = {}
    live: list[Storage] = []
    writes = ((index, call.operands[place].storage) for index, call in enumerate(calls) for place in call.written)
    for index, storage in writes:
        if storage in storages and storage not in offsets:
            live = sorted((other for other in live if last_use[other] >= index), key=offsets.__getitem__)
            start = 0
            for other in live:
                if start + storage.nbytes <= offsets[other]:
                    break
                start = aligned(offsets[other] + other.nbytes)
            offsets[storage] = start
            live.append(storage)
    buffer = Buffer(Role.SCRATCH, max((start + storage.nbytes for storage, start in offsets.items()), default=0))
    return {storage: Place(buffer, offset) for storage, offset in offsets.items()}
