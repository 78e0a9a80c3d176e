"""The kernel for expressions on their own, which is also the one that copies. Several can share a launch."""

import math
import operator
from collections.abc import Sequence

from ...compiler.codegen.expr import (
    Name,
    any_of,
    pointee,
)
from ...compiler.codegen.statements import (
    Jump,
)
from ...compiler.ir.extents import Extent
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import MOST_LANES, Run, lanes_within
from .gpu import Gpu
from .kernel import BLOCK, PLAIN_THREADS, THREAD, THREADS, Kernel
from .reader import Reader

Map = tuple[View, Formula]
_BUSY_THREADS = 256  # on each multiprocessor, below which a thread had better take fewer elements
_SHORT_FORMULA = 24
_ELEMENT = Name("element")


def map_elements(maps: Sequence[Map], gpu: Gpu) -> KernelCall:
    kernel, blocks = Kernel(PLAIN_THREADS), 0
    kernel.await_operands()
    for number, (output, formula) in enumerate(maps):
        in_order = operator.methodcaller("permute", output.order)
        output, formula = in_order(output), formula.arranged(in_order)
        run = _run(output, formula, gpu)
        first, blocks = blocks, blocks + ceiling(output.size // run.lanes, kernel.threads)
        with kernel.when(BLOCK < blocks):
            element = kernel.let(_ELEMENT, ((BLOCK - first) * THREADS + THREAD) * run.lanes, "unsigned")
            kernel.jump_if(element >= output.size, Jump.RETURN)
            kernel.skip_if_padding(output, range(len(output.shape)), element, run.lanes)
            reader = Reader(kernel, f"map{number}_", formula, run)
            reader.load()
            kernel.store(output, run, reader.value())
            kernel.add(Jump.RETURN)
    size, work = sum(output.size for output, _ in maps), sum(output.size * formula.work for output, formula in maps)
    return kernel.finish(label("map" if work else "copy", size), blocks, work)


def _run(output: View, formula: Formula, gpu: Gpu) -> Run:
    """Returns the widest run that is stored in one access and still leaves enough threads to fill the GPU."""
    lanes = lanes_within(output.size, MOST_LANES if formula.work <= _SHORT_FORMULA else MOST_LANES // 2)
    while True:
        run = Run((_ELEMENT,), (len(output.shape),), lanes)
        fills = output.size // lanes >= _BUSY_THREADS * gpu.multiprocessors
        if lanes == 1 or (fills and run.is_one_access(output)):
            return run
        lanes //= 2


def append(cache: View, part: Formula, axis: int, start: Extent, count: Extent) -> KernelCall:
    """Writes no further than the cache has room."""
    kernel, shape = Kernel(PLAIN_THREADS), part.operands[0].shape
    item, blocks = kernel.one_item_each(math.prod(shape))
    kernel.await_operands()
    first, place = kernel.needed(start, cache.shape[axis]), item // math.prod(shape[axis + 1 :]) % shape[axis]
    kernel.jump_if(any_of(place >= kernel.needed(count, shape[axis]), first + place >= cache.shape[axis]), Jump.RETURN)
    reader = Reader(kernel, "part", part, run := Run((item,), (len(shape),)))
    reader.load()
    target = View(cache.storage, shape, cache.strides, cache.offset)
    with kernel.each_lane(1):
        kernel.assign(
            pointee(kernel.address(target, run, written=True, more=first * cache.strides[axis])), reader.value()
        )
    return kernel.finish(label("append", math.prod(shape)), blocks, 0)
