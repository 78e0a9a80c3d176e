"""The kernel that slides a window over each channel: pooling, depthwise convolution, and convolution of any type."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Name,
    cast,
    joined,
    minimum,
)
from ...compiler.ir import functions
from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import DOUBLE, FLOAT
from ...compiler.ir.expression import Expression, Operand
from ...compiler.ir.primitives import Window
from ...compiler.ir.scalars import apply
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import VECTOR_LANE, Run
from .gpu import Gpu
from .kernel import PLAIN_THREADS, Kernel
from .reader import Reader
from .scalar_text import LARGER, computed_type, literal, widened

_WIDEST_UNROLLED = 15
_LONGEST_FLOAT_SUM = 4096
_MOST_UNROLLED_STEPS = 512
_PICTURE, _LINE, _FIRST_X, _CHANNEL = map(Name, ("picture", "line", "first_x", "channel"))  # of a thread's strip


class Strip(NamedTuple):
    """Says how many results one thread computes."""

    channels: int
    pixels: int  # side by side, so that they share loads


class Slide(NamedTuple):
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
        """Returns how many taps along the last axis are unrolled."""
        return self.window.size[-1] if self.window.size[-1] <= _WIDEST_UNROLLED else 1

    def columns_for(self, pixels: int) -> int:
        return (pixels - 1) * self.window.strides[-1] + self.taps_at_once


def _strips(task: Slide, gpu: Gpu) -> list[Strip]:
    """Returns the strips that fit, the most promising first."""
    *_, width, channels = task.output.shape
    can_share = task.window.dilations[-1] == 1 and task.window.strides[-1] < task.taps_at_once

    def cycles(strip: Strip) -> float:
        """Estimates the cycles of the busiest multiprocessor, as fitted to times on an H200."""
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
        if channels % lanes == 0 and pixels <= width and lanes <= gpu.most_lanes
    ]
    return sorted(strips, key=cycles)


def slide(task: Slide, gpu: Gpu) -> KernelCall:
    _, *outer, width, channels = task.output.shape
    kind = task.combiner.value if task.weights is None else "depthwise" if task.depth == 1 else "direct"
    name = label(kind, task.output.size // channels, channels, *task.window.size, task.window.strides[-1])
    fitting = _strips(task, gpu)
    choice = gpu.choose(name, [(*own, threads) for own in fitting for threads in gpu.tuned_threads] or fitting)
    strip, kernel = Strip(*choice[:2]), gpu.new_kernel(*choice[2:])
    vectors, strips = channels // strip.channels, ceiling(width, strip.pixels)
    item, blocks = kernel.one_item_each(task.output.size // (width * channels) * strips * vectors)
    dtype = task.image.expression.dtype
    dtype = DOUBLE if dtype.kind == "f" and task.terms > _LONGEST_FLOAT_SUM and gpu.widens_long_sums else dtype
    kernel.let(_CHANNEL, item % vectors * strip.channels)
    kernel.let(_FIRST_X, item // vectors % strips * strip.pixels)
    kernel.let(_LINE, item // (vectors * strips))
    kernel.let(_PICTURE, _LINE // math.prod(outer))
    sums = kernel.filled(computed_type(dtype), "sums", strip.pixels, strip.channels, value=_start(task, dtype))
    kernel.await_operands()
    kernel.skip_if_padding(task.output, range(len(outer) + 1), _LINE, 1)
    kernel.skip_if_padding(task.output, range(len(outer) + 1, len(outer) + 2), _FIRST_X, strip.pixels)
    x = Name("x")
    run = Run((_LINE, x, _CHANNEL), (len(outer) + 1, 1, 1), strip.channels)
    finish = Reader(kernel, "finish", task.formula, run, strip.pixels)
    with kernel.each("pixel", strip.pixels) as pixel:
        kernel.let(x, minimum(_FIRST_X + pixel, width - 1))
        finish.load(pixel)
    _add_terms(kernel, task, strip, sums, _with_term(task, dtype, gpu))
    with kernel.each("pixel", strip.pixels) as pixel, kernel.when(_FIRST_X + pixel < width):
        kernel.let(x, minimum(_FIRST_X + pixel, width - 1))
        kernel.store(task.output, run, finish.value(pixel, {None: sums[pixel][VECTOR_LANE]}))
    return kernel.finish(name, blocks, 2 * task.output.size * task.terms, name)


def _start(task: Slide, dtype: np.dtype) -> str:
    return literal(task.combiner.start(dtype), dtype)


def _add_terms(kernel: Kernel, task: Slide, strip: Strip, sums: Expr, with_term: Expression) -> None:
    dtype = with_term.dtype
    window, (_, *outer, _, _), at_once = task.window, task.output.shape, task.taps_at_once
    sides, width = task.image.operands[0].shape[1:-3], task.columns_for(strip.pixels)
    is_short = task.terms * strip.pixels * strip.channels <= _MOST_UNROLLED_STEPS
    counts = {"depth": task.depth} | {f"tap{axis}": size for axis, size in enumerate(window.size[:-1])}
    with contextlib.ExitStack() as loops:
        depth, *taps = (
            loops.enter_context(kernel.unrolled(name, count, count if is_short else 1))
            for name, count in counts.items()
        )
        first_tap = loops.enter_context(kernel.unrolled("first_tap", window.size[-1] // at_once, 1))
        places = [Name(f"at{axis}") for axis in range(len(window.size))]
        for axis, size in enumerate(outer):
            start = _LINE // math.prod(outer[axis + 1 :]) % size * window.strides[axis]
            kernel.let(places[axis], start + taps[axis] * window.dilations[axis] - window.before[axis])
        run = Run((_PICTURE, *places, _CHANNEL, depth), (1, *[1] * len(places), 2, 1), strip.channels, -2)
        image = Reader(kernel, "image", task.image, run)
        columns = kernel.array(computed_type(dtype), "columns", width, strip.channels)
        with kernel.each("column", width) as column:
            across = _FIRST_X * window.strides[-1] + (first_tap + column) * window.dilations[-1] - window.before[-1]
            kernel.let(places[-1], across)
            tests = (cast("unsigned", place) < side for place, side in zip(places, sides))
            inside = kernel.let("inside", joined("&", *tests), "flag")
            image.load(inside=inside)
            with kernel.each_lane(strip.channels) as lane:
                kernel.assign(columns[column][lane], Conditional(inside, image.value(), _start(task, dtype)))
        with kernel.each("tap", at_once) as tap:
            factors = []
            if task.weights:
                run = Run((*taps, first_tap + tap, _CHANNEL, depth), run.axes[1:], strip.channels, -2)
                weights = Reader(kernel, "weight", Formula.reading(task.weights, dtype), run)
                weights.load()
                factors.append(weights.value())
            parameters = [f"{computed_type(dtype)} x{place}" for place in range(2 + len(factors))]
            function = kernel.functions.define("with_term", parameters, with_term)
            with kernel.each("pixel", strip.pixels) as pixel, kernel.each_lane(strip.channels) as lane:
                seen = columns[pixel * window.strides[-1] + tap][lane]
                kernel.assign(sums[pixel][lane], Call(function, sums[pixel][lane], seen, *factors))


def _with_term(task: Slide, dtype: np.dtype, gpu: Gpu) -> Expression:
    so_far, pixel, weight = (Operand(dtype, place) for place in range(3))
    if task.weights:
        return functions.multiply_add(pixel, weight, so_far)
    if task.combiner is Combiner.MAXIMUM and widened(dtype) == FLOAT and gpu.is_nvidia:
        return apply(LARGER, so_far, pixel)
    return task.combiner.of_two(so_far, pixel)
