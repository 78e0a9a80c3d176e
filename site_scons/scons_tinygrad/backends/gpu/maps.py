"""The kernel for expressions on their own, which is also the one that copies. Several can share a launch."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import Name
from ...compiler.codegen.statements import Jump
from ...compiler.ir import functions
from ...compiler.ir.dtypes import INT32, INT64
from ...compiler.ir.expression import Operand
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import Pick, View
from .addresses import MOST_LANES, Run, lanes_within
from .gpu import Gpu
from .kernel import BLOCK, THREAD, THREADS
from .reader import Reader

_BUSY_THREADS = 256  # on each multiprocessor, below which a thread had better take fewer elements
_SHORT_FORMULA = 24
_ELEMENT = Name("element")


class Map(NamedTuple):
    output: View
    formula: Formula
    condition: Formula | None = None  # says which elements are stored

    def arranged(self, arrange: Callable[[View], View]) -> "Map":
        condition = self.condition and self.condition.arranged(arrange)
        return Map(arrange(self.output), self.formula.arranged(arrange), condition)

    def views_read(self) -> Iterator[View]:
        return (view for own in (self.formula, self.condition) if own for view in own.views if view)


def map_elements(maps: Sequence[Map], gpu: Gpu) -> KernelCall:
    kernel, blocks = gpu.new_kernel(), 0
    kernel.await_operands()
    for number, own in enumerate(maps):
        output, formula, condition = own.arranged(operator.methodcaller("permute", own.output.order))
        run = _run(Map(output, formula, condition), gpu)
        first, blocks = blocks, blocks + ceiling(output.size // run.lanes, kernel.threads)
        with kernel.when(BLOCK < blocks):
            element = kernel.let(_ELEMENT, ((BLOCK - first) * THREADS + THREAD) * run.lanes, "unsigned")
            kernel.jump_if(element >= output.size, Jump.RETURN)
            kernel.skip_if_padding(output, range(len(output.shape)), element, run.lanes)
            if stores := condition and Reader(kernel, f"stores{number}_", condition, run._replace(lanes=1)):
                stores.load()
            with stores.when_true() if stores else contextlib.nullcontext():
                reader = Reader(kernel, f"map{number}_", formula, run)
                reader.load()
                kernel.store(output, run, reader.value())
            kernel.add(Jump.RETURN)
    size, work = sum(own.output.size for own in maps), sum(own.output.size * own.formula.work for own in maps)
    return kernel.finish(label("map" if work else "copy", size), blocks, work)


def _run(own: Map, gpu: Gpu) -> Run:
    """Returns the widest run that is stored in one access and still leaves enough threads to fill the GPU."""
    output, formula, condition = own
    lanes = lanes_within(output.size, gpu.most_lanes if formula.work <= _SHORT_FORMULA else MOST_LANES // 2)
    while True:
        run = Run((_ELEMENT,), (len(output.shape),), lanes)
        fills = output.size // lanes >= _BUSY_THREADS * gpu.multiprocessors
        is_stored_whole = not condition or all(run.step(view) == 0 for view in condition.operands)
        if lanes == 1 or (fills and is_stored_whole and run.is_one_access(output)):
            return run
        lanes //= 2


def appending(cache: View, part: Formula, axis: int, start: View, count: View) -> Map:
    """Writes the first `count` places of a part into a cache, from `start` on and no further than it has room."""
    shape, room = part.operands[0].shape, cache.shape[axis]
    places = View.of(np.arange(shape[axis], dtype=INT32).reshape(-1, *[1] * (len(shape) - 1 - axis)))
    views = tuple(view.broadcast(shape) for view in (places, start, count))
    place, first = Operand(INT32, 0).convert(INT64), functions.at_least(Operand(INT64, 1), 0)
    condition = Formula((place < Operand(INT64, 2)) & (first < room - place), views)
    target = View(cache.storage, shape, cache.strides, cache.offset, (Pick(views[1], room, cache.strides[axis]),))
    return Map(target, part, condition)
