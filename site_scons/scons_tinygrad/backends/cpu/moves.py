"""Kernels that only move elements: padding, taking by lists of indices, and appending to a cache."""

import math
from collections.abc import Mapping, Sequence

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Conditional,
    Expr,
    Size,
    all_of,
    minimum,
    offset_terms,
    sum_of,
)
from ...compiler.codegen.statements import AUTO
from ...compiler.ir.dtypes import Number
from ...compiler.ir.extents import Extent
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View
from .epilogue import clamped
from .kernel import Kernel
from .maps import WORK_PER_ELEMENT


def pad(output: View, source: View, before: Sequence[int], fill: Number) -> KernelCall:
    """Copies the source into the output, which must be a whole storage, and fills the margins."""
    order = output.order
    output, source, before = output.permute(order), source.permute(order), [before[axis] for axis in order]
    while (
        len(before) > 1
        and output.shape[-1] == source.shape[-1]
        and len(before) - 1 not in output.extents
        and (joined := source.reshape((*source.shape[:-2], math.prod(source.shape[-2:]))))
    ):
        before = [*before[:-2], before[-2] * source.shape[-1]]
        source, output = joined, output.regroup((*output.shape[:-2], math.prod(output.shape[-2:])))
    kernel, filler = Kernel(1), c_text.number(fill, output.dtype)
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    width, left, inner = output.shape[-1], before[-1], source.shape[-1]
    *rows, (_, needed) = kernel.sides(output)

    def up_to(stop: Size) -> Size:
        return minimum(stop, needed) if isinstance(needed, Expr) else stop

    with kernel.split_among("row", rows, output.size * WORK_PER_ELEMENT) as row:
        to = kernel.let("to", target + row * width, AUTO)
        start, inside = kernel.let("from", 0), kernel.let("inside", 1)
        for axis, size in enumerate(output.shape[:-1]):
            index = kernel.let(f"i{axis}", row // math.prod(output.shape[axis + 1 : -1]) % size - before[axis])
            kernel.update(inside, "&=", all_of(index >= 0, index < source.shape[axis]))
            kernel.update(start, "+=", index * source.strides[axis])
        with kernel.loop("i", up_to(Conditional(inside, left, left + inner))) as i:
            kernel.assign(to[i], filler)
        with kernel.when(inside), kernel.loop("i", up_to(left + inner) - left) as i:
            kernel.assign(to[left + i], origin[start + i * source.strides[-1]])
        with kernel.loop("i", start=left + inner, stop=needed) as i:
            kernel.assign(to[i], filler)
    return kernel.finish(label("pad", output.size // width, width), 0)


def take(output: View, source: View, lists: Mapping[int, View]) -> KernelCall:
    """Along each axis that has a list, output[..., i, ...] = source[..., list[i], ...]."""
    kernel = Kernel(1)
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    *outer, last = output.order
    sizes = [output.shape[axis] for axis in outer]

    def offset_along(axis: int, index: Expr) -> Expr:
        if axis in lists:
            index = clamped(kernel.pointer(lists[axis])[index * lists[axis].strides[0]], source.shape[axis])
        return index * source.strides[axis]

    sides = kernel.sides(output)
    with kernel.split_among("row", [sides[axis] for axis in outer], output.size * WORK_PER_ELEMENT) as row:
        to = kernel.let("to", sum_of(target, *offset_terms(row, sizes, [output.strides[axis] for axis in outer])), AUTO)
        start = kernel.let("from", origin, AUTO)
        for place, axis in enumerate(outer):
            kernel.update(start, "+=", offset_along(axis, row // math.prod(sizes[place + 1 :]) % sizes[place]))
        with kernel.loop("i", sides[last][1]) as i:
            kernel.assign(to[i * output.strides[last]], start[offset_along(last, i)])
    return kernel.finish(label("take", math.prod(sizes), output.shape[last]), 0)


def append(cache: View, part: View, axis: int, start: Extent, count: Extent) -> KernelCall:
    """Writes no further than the cache has room."""
    kernel = Kernel(1)
    target, origin = kernel.pointer(cache, written=True), kernel.pointer(part)
    first, sides = kernel.needed(start, cache.shape[axis]), kernel.sides(part.needing({}))
    fitting = kernel.let("fitting", minimum(kernel.needed(count, part.shape[axis]), cache.shape[axis] - first))
    sides[axis], rows = (part.shape[axis], fitting), part.shape[:-1]
    with kernel.split_among("row", sides[:-1], part.size * WORK_PER_ELEMENT) as row:
        to = kernel.let(
            "to", sum_of(target, first * cache.strides[axis], *offset_terms(row, rows, cache.strides[:-1])), AUTO
        )
        source = kernel.let("from", sum_of(origin, *offset_terms(row, rows, part.strides[:-1])), AUTO)
        with kernel.loop("i", sides[-1][1]) as i:
            kernel.assign(to[i * cache.strides[-1]], source[i * part.strides[-1]])
    return kernel.finish(label("append", math.prod(rows), part.shape[-1]), 0)
