"""The kernel that slides a window over each channel: pooling, depthwise convolution, and convolution of any type."""

import contextlib
import math
from dataclasses import dataclass

import numpy as np

from ...compiler.ir import functions
from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import DOUBLE
from ...compiler.ir.expression import Expression, Operand
from ...compiler.ir.primitives import Window
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import Run
from .gpu import Gpu
from .kernel import PLAIN_THREADS, Kernel
from .reader import Reader
from .scalar_text import computed_type, literal

_WIDEST_UNROLLED = 15
_LONGEST_FLOAT_SUM = 4096
_MOST_UNROLLED_STEPS = 512


@dataclass(frozen=True)
class Strip:
    """What one thread computes."""

    channels: int
    pixels: int  # side by side, so that they share loads


@dataclass(frozen=True)
class Slide:
    output: View  # (batch, *extent, channel)
    formula: Formula  # likewise
    image: Formula  # (batch, *sides, group, filter, depth), the same for all the filters of a group
    weights: View | None  # (*size, group, filter, depth)
    window: Window
    combiner: Combiner

    @property
    def depth(self) -> int:
        return self.weights.shape[-1] if self.weights else 1

    @property
    def terms(self) -> int:
        return self.depth * math.prod(self.window.size)

    @property
    def taps_at_once(self) -> int:
        """Along the last axis."""
        return self.window.size[-1] if self.window.size[-1] <= _WIDEST_UNROLLED else 1

    def columns_for(self, pixels: int) -> int:
        return (pixels - 1) * self.window.strides[-1] + self.taps_at_once


def _strips(task: Slide, gpu: Gpu) -> list[Strip]:
    """From the most promising on."""
    *_, width, channels = task.output.shape
    can_share = task.window.dilations[-1] == 1 and task.window.strides[-1] < task.taps_at_once

    def cycles(strip: Strip) -> float:
        """Of the busiest multiprocessor, as fitted to times on an H200."""
        threads = task.output.size // width // strip.channels * ceiling(width, strip.pixels)
        blocks, results = ceiling(threads, PLAIN_THREADS * gpu.multiprocessors), strip.pixels * strip.channels
        loads = (
            task.terms // task.taps_at_once * (task.columns_for(strip.pixels) + task.taps_at_once * bool(task.weights))
        )
        of_one_thread = 11 * loads + 2.3 * task.terms * results
        return of_one_thread + blocks * (74 + 1.4 * loads * strip.channels + results * task.formula.work)

    strips = [
        Strip(lanes, pixels)
        for lanes in (1, 2, 4, 8)
        for pixels in ((1, 2, 4) if can_share else (1,))
        if channels % lanes == 0 and pixels <= width
    ]
    return sorted(strips, key=cycles)


def slide(task: Slide, gpu: Gpu) -> KernelCall:
    _, *outer, width, channels = task.output.shape
    kind = task.combiner.value if task.weights is None else "depthwise" if task.depth == 1 else "direct"
    name = label(kind, task.output.size // channels, channels, *task.window.size, task.window.strides[-1])
    strip: Strip = gpu.choose(name, _strips(task, gpu))
    kernel, vectors, strips = Kernel(PLAIN_THREADS), channels // strip.channels, ceiling(width, strip.pixels)
    blocks = kernel.one_item_each(task.output.size // (width * channels) * strips * vectors)
    dtype = task.image.expression.dtype
    dtype = DOUBLE if dtype.kind == "f" and task.terms > _LONGEST_FLOAT_SUM else dtype
    kernel.add(
        f"int channel = item % {vectors} * {strip.channels}, first_x = item / {vectors} % {strips} * {strip.pixels};",
        f"int line = item / {vectors * strips}, picture = line / {math.prod(outer)};",
        f"{computed_type(dtype)} sums[{strip.pixels}][{strip.channels}];",
        f"EACH(pixel, {strip.pixels}) EACH(lane, {strip.channels}) sums[pixel][lane] = {_start(task, dtype)};",
        "AWAIT_OPERANDS();",
    )
    run = Run(("line", "x", "channel"), (len(outer) + 1, 1, 1), strip.channels)
    finish, locate = (
        Reader(kernel, "finish", task.formula, run, strip.pixels),
        f"int x = MIN(first_x + pixel, {width - 1});",
    )
    with kernel.block(f"EACH(pixel, {strip.pixels})"):
        kernel.add(locate)
        finish.load("pixel")
    _add_terms(kernel, task, strip, dtype)
    with kernel.block(f"EACH(pixel, {strip.pixels}) if (first_x + pixel < {width})"):
        kernel.add(locate)
        kernel.store(task.output, run, finish.value("pixel", "sums[pixel][lane]"))
    return kernel.finish(name, blocks, 2 * task.output.size * task.terms, name)


def _start(task: Slide, dtype: np.dtype) -> str:
    return literal(task.combiner.start(dtype), dtype)


def _add_terms(kernel: Kernel, task: Slide, strip: Strip, dtype: np.dtype) -> None:
    window, (_, *outer, _, _), at_once = task.window, task.output.shape, task.taps_at_once
    sides, last = task.image.operands[0].shape[1:-3], len(outer)
    is_short = task.terms * strip.pixels * strip.channels <= _MOST_UNROLLED_STEPS
    with contextlib.ExitStack() as loops:
        for index, count in (
            ("depth", task.depth),
            *((f"tap{axis}", size) for axis, size in enumerate(window.size[:-1])),
        ):
            loops.enter_context(kernel.loop(index, count, count if is_short else 1))
        loops.enter_context(kernel.loop("first_tap", window.size[-1] // at_once, 1))
        for axis, size in enumerate(outer):
            place = f"line / {math.prod(outer[axis + 1 :])} % {size} * {window.strides[axis]}"
            kernel.add(f"int at{axis} = {place} + tap{axis} * {window.dilations[axis]} - {window.before[axis]};")
        places, columns = [f"at{axis}" for axis in range(last + 1)], task.columns_for(strip.pixels)
        run = Run(("picture", *places, "channel", "depth"), (1, *[1] * len(places), 2, 1), strip.channels, -2)
        image = Reader(kernel, "image", task.image, run)
        kernel.add(f"{computed_type(dtype)} columns[{columns}][{strip.channels}];")
        with kernel.block(f"EACH(column, {columns})"):
            across = f"(first_tap + column) * {window.dilations[-1]} - {window.before[-1]}"
            inside = " & ".join(f"(unsigned){place} < {side}" for place, side in zip(places, sides))
            kernel.add(f"int at{last} = first_x * {window.strides[-1]} + {across};", f"flag inside = {inside};")
            image.load(inside="inside")
            pixel = f"inside ? {image.value()} : {_start(task, dtype)}"
            kernel.add(f"EACH(lane, {strip.channels}) columns[column][lane] = {pixel};")
        with kernel.block(f"EACH(tap, {at_once})"):
            arguments = ["sums[pixel][lane]", f"columns[pixel * {window.strides[-1]} + tap][lane]"]
            if task.weights:
                taps = (*(f"tap{axis}" for axis in range(last)), "first_tap + tap")
                run = Run((*taps, "channel", "depth"), run.axes[1:], strip.channels, -2)
                weights = Reader(kernel, "weight", Formula.reading(task.weights, dtype), run)
                weights.load()
                arguments.append(weights.value())
            parameters = [f"{computed_type(dtype)} x{place}" for place in range(len(arguments))]
            function = kernel.functions.define("with_term", parameters, _with_term(task, dtype))
            kernel.add(
                f"EACH(pixel, {strip.pixels}) EACH(lane, {strip.channels})",
                f"    sums[pixel][lane] = {function}({', '.join(arguments)});",
            )


def _with_term(task: Slide, dtype: np.dtype) -> Expression:
    so_far, pixel, weight = (Operand(dtype, place) for place in range(3))
    if task.weights:
        return functions.multiply_add(pixel, weight, so_far)
    return task.combiner.of_two(so_far, pixel)
