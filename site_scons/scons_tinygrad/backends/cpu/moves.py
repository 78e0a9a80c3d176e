"""Kernels that only move elements: padding, and taking by lists of indices."""

import math
from collections.abc import Mapping, Sequence

from ...compiler.codegen import c_text
from ...compiler.ir.dtypes import Number
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View, offset_of
from .kernel import Kernel
from .maps import WORK_PER_ELEMENT


def pad(output: View, source: View, before: Sequence[int], fill: Number) -> KernelCall:
    """`output` is a whole storage."""
    order = output.order
    output, source, before = output.permute(order), source.permute(order), [before[axis] for axis in order]
    while (
        len(before) > 1
        and output.shape[-1] == source.shape[-1]
        and (joined := source.reshape((*source.shape[:-2], math.prod(source.shape[-2:]))))
    ):
        before = [*before[:-2], before[-2] * source.shape[-1]]
        source, output = joined, output.regroup((*output.shape[:-2], math.prod(output.shape[-2:])))
    kernel, filler = Kernel(1), c_text.number(fill, output.dtype)
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    width, left, inner = output.shape[-1], before[-1], source.shape[-1]
    tasks = kernel.loop_over_tasks("row", output.size // width, output.size * WORK_PER_ELEMENT)
    kernel.add(f"__auto_type to = {target} + row * {width};", "long from = 0, inside = 1;")
    for axis, size in enumerate(output.shape[:-1]):
        kernel.add(
            f"long i{axis} = row / {math.prod(output.shape[axis + 1 : -1])} % {size} - {before[axis]};",
            f"inside &= i{axis} >= 0 && i{axis} < {source.shape[axis]}, from += i{axis} * {source.strides[axis]};",
        )
    kernel.add(
        f"for (long i = 0; i < (inside ? {left} : {left + inner}); i++) to[i] = {filler};",
        f"if (inside) for (long i = 0; i < {inner}; i++) to[{left} + i] = {origin}[from + i * {source.strides[-1]}];",
        f"for (long i = {left + inner}; i < {width}; i++) to[i] = {filler};",
    )
    return kernel.finish(label("pad", output.size // width, width), tasks, 0)


def take(output: View, source: View, lists: Mapping[int, View]) -> KernelCall:
    """Along each axis that has a list, output[..., i, ...] = source[..., list[i], ...]."""
    kernel = Kernel(1)
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    *outer, last = output.order
    sizes = [output.shape[axis] for axis in outer]
    tasks = kernel.loop_over_tasks("row", math.prod(sizes), output.size * WORK_PER_ELEMENT)

    def offset_along(axis: int, index: str) -> str:
        if axis in lists:
            named = f"{kernel.pointer(lists[axis])}[({index}) * {lists[axis].strides[0]}]"
            index = f"MIN(MAX((long){named}, 0), {source.shape[axis] - 1})"
        return f"({index}) * {source.strides[axis]}"

    kernel.add(
        f"__auto_type to = {target} + {offset_of('row', sizes, [output.strides[axis] for axis in outer])};",
        f"__auto_type from = {origin};",
    )
    for place, axis in enumerate(outer):
        kernel.add(f"from += {offset_along(axis, f'row / {math.prod(sizes[place + 1 :])} % {sizes[place]}')};")
    kernel.add(
        f"for (long i = 0; i < {output.shape[last]}; i++)",
        f"  to[i * {output.strides[last]}] = from[{offset_along(last, 'i')}];",
    )
    return kernel.finish(label("take", math.prod(sizes), output.shape[last]), tasks, 0)
