"""Depthwise convolution and pooling: a sliding window over channels-last images, vectorised across channels."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Initialiser,
    Name,
    all_of,
    any_of,
    cast,
    minimum,
    pointee,
    rounded_up,
)
from ...compiler.codegen.statements import AUTO, Jump
from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.primitives import Window
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, position_of
from .kernel import Kernel, lanes_for


class _Read(NamedTuple):
    """Says that a tap of the window, for one pixel of a strip, reads this column of the strip's input."""

    tap: int
    pixel: int
    column: int


def slide(
    kind: str,
    output: View,
    image: View,
    window: Window,
    weights: np.ndarray | None,
    formula: Formula,
    machine: Machine,
    zero: View | None = None,
) -> KernelCall:
    """Slides a window over views of (batch, y, x, channel), with weights of (y, x, channel).

    `kind` is depthwise, max or sum. `zero` holds one number, which is subtracted from every pixel.
    """
    _, height, width, channels = output.shape
    kernel, span = Kernel(lanes_for(channels, machine.lanes)), ceiling(width, ceiling(width, 8))
    epilogue = Epilogue(kernel, output, formula)
    pixels = kernel.pointer(image)
    packed = None if weights is None else View.of(weights.copy())  # dense, even if they only repeat
    taps = kernel.pointer(packed) if packed else 0
    offset = kernel.let("zero", pointee(kernel.pointer(zero)), "f32") if zero else None
    may_meet_nan, has_nan = kind == "max" and image.dtype.kind == "f", Name("has_nan")
    products, gap = output.size * window.size[0] * window.size[1], window.dilations[0]

    def line_at(y: Expr) -> Expr:
        return pixels + row // height * image.strides[0] + (top + y * gap) * image.strides[1]

    def add_line(y: Expr, reads: Sequence[_Read]) -> None:
        left = (x * window.strides[1] - window.before[1]) * image.strides[2]
        line, factors = kernel.let("line", line_at(y) + left + channel, AUTO), {}
        if packed:
            for tap in sorted({read.tap for read in reads}):
                address = taps + (y * window.size[1] + tap) * channels + channel
                factors[tap] = kernel.let(f"w{tap}", kernel.load(packed, address, 1, FLOAT), "vec")
        by_column, values = defaultdict(list), list[Expr]()
        for read in reads:
            by_column[read.column].append(read)
        for column in sorted(by_column):
            loaded = kernel.load(image, line + column * image.strides[2], 1, FLOAT)
            values.append(value := kernel.let(f"v{column}", loaded if offset is None else loaded - offset, "vec"))
            for tap, pixel, _ in by_column[column]:
                if kind == "max":
                    kernel.assign(sums[pixel], Call("larger", value, sums[pixel]))
                else:
                    kernel.update(sums[pixel], "+=", value * factors[tap] if packed else value)
            if may_meet_nan and len(values) % 2 == len(by_column) % 2:
                other = values[-2:][0]  # one instruction tests two columns
                kernel.update(has_nan, "|=", value.differs(value) | other.differs(other))

    def restore_nans(listed: Expr) -> None:
        """The fast maximum skips a NaN, so a strip that met one reads its windows again. All bits set are a NaN."""
        with (
            kernel.when(Call("__builtin_expect", Call("__builtin_reduce_or", has_nan), 0)),
            kernel.loop("i", span, unroll=span) as i,
            kernel.loop("y", start=first, stop=last, unroll=1) as y,
            kernel.loop("tap", window.size[1], unroll=1) as tap,
        ):
            column = kernel.let("column", (x + i) * window.strides[1] + tap * window.dilations[1] - window.before[1])
            kernel.jump_if(any_of(column < 0, column >= image.shape[2]), Jump.CONTINUE)
            v = kernel.let("v", kernel.load(image, line_at(y) + column * image.strides[2] + channel, 1, FLOAT), "vec")
            kernel.assign(listed[i], cast("vec", cast("mask", listed[i]) | v.differs(v)))

    *lines, (_, needed_width), _ = kernel.sides(output)
    with kernel.split_among("row", lines, 2 * products + output.size * (formula.work + 8)) as row:
        top = kernel.let("top", row % height * window.strides[0] - window.before[0])
        first = kernel.let("first", Conditional(top < 0, (gap - 1 - top) // gap, 0))
        last = kernel.let("last", minimum(window.size[0], (image.shape[1] + gap - 1 - top) // gap))
        with kernel.loop("strip", rounded_up(needed_width, span)) as strip:
            x = kernel.let("x", minimum(strip * span, width - span))
            with kernel.each_vector("channel", channels) as channel:
                start = c_text.splat(-np.inf if kind == "max" else 0, FLOAT)
                sums = [kernel.let(f"sum{pixel}", start, "vec") for pixel in range(span)]
                if may_meet_nan:
                    kernel.let(has_nan, 0, "mask")
                # Which taps fall inside the image is known now, so the edges get code of their own in place of tests.
                for reads, strips in _strips_by_reads(window, span, width, image.shape[2]).items():
                    is_among = all_of(strip >= strips[0], strip <= strips[-1]) if reads else 0
                    with kernel.when(is_among), kernel.loop("y", start=first, stop=last, unroll=1) as y:
                        add_line(y, reads)
                listed = kernel.array("vec", "sums", span, value=Initialiser(*sums))
                if may_meet_nan:
                    restore_nans(listed)
                with kernel.loop("i", span, unroll=span if formula.work <= 4 else 1) as i:
                    epilogue.store_after(listed[i], "vec", position_of(row, channel, x + i))
    return kernel.finish(label(kind, height, width, channels, *window.size), 2 * products)


def _strips_by_reads(window: Window, span: int, width: int, image_width: int) -> dict[tuple[_Read, ...], list[int]]:
    """Groups the strips of `span` results in a row by which of their reads fall inside the image."""
    stride, gap, found = window.strides[1], window.dilations[1], dict[tuple[_Read, ...], list[int]]()
    reads = [_Read(tap, pixel, pixel * stride + tap * gap) for tap in range(window.size[1]) for pixel in range(span)]
    for strip in range(ceiling(width, span)):
        left = min(strip * span, width - span) * stride - window.before[1]
        found.setdefault(tuple(read for read in reads if 0 <= left + read.column < image_width), []).append(strip)
    return found
