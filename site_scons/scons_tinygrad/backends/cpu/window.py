"""Depthwise convolution and pooling: a sliding window over channels-last images, vectorised across channels."""

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.primitives import Window
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue
from .kernel import Kernel, lanes_for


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
    """Views are (batch, y, x, channel), and weights (y, x, channel). `kind` is depthwise, max or sum.

    `zero` is one number, which is taken from every pixel.
    """
    batches, height, width, channels = output.shape
    kernel = Kernel(lanes_for(channels, machine.lanes))
    epilogue = Epilogue(kernel, output, formula)
    pixels = kernel.pointer(image)
    packed = None if weights is None else View.of(weights.copy())  # dense, even if they only repeat
    taps = kernel.pointer(packed) if packed else ""
    kernel.add(f"f32 zero = *{kernel.pointer(zero)};" if zero else "")
    may_meet_nan = kind == "max" and image.dtype.kind == "f"
    span = ceiling(width, ceiling(width, 8))
    products = output.size * window.size[0] * window.size[1]
    tasks = kernel.loop_over_tasks("row", batches * height, 2 * products + output.size * (formula.work + 8))
    kernel.add(
        f"long top = row % {height} * {window.strides[0]} - {window.before[0]};",
        f"long first = top < 0 ? ({window.dilations[0] - 1} - top) / {window.dilations[0]} : 0;",
        f"long last = MIN({window.size[0]}, "
        f"({image.shape[1] + window.dilations[0] - 1} - top) / {window.dilations[0]});",
        f"for (long strip = 0; strip < {ceiling(width, span)}; strip++) {{",
        f"long x = MIN(strip * {span}, {width - span});",
        "#pragma unroll 1",
        f"for (long vector = 0; vector < {ceiling(channels, kernel.lanes)}; vector++) {{",
        f"long channel = MIN(vector * {kernel.lanes}, {channels - kernel.lanes});",
        *(f"vec sum{pixel} = {c_text.splat(-np.inf if kind == 'max' else 0, FLOAT)};" for pixel in range(span)),
        "mask has_nan = 0;" if may_meet_nan else "",
    )
    # Which taps fall inside the image is known now, so the edges get code of their own in place of tests.
    strips_by_taps: dict[tuple[tuple[int, int, int], ...], list[int]] = {}
    for strip in range(ceiling(width, span)):
        left = min(strip * span, width - span) * window.strides[1] - window.before[1]
        reads = (
            (tap, pixel, pixel * window.strides[1] + tap * window.dilations[1])
            for tap in range(window.size[1])
            for pixel in range(span)
        )
        strips_by_taps.setdefault(tuple(read for read in reads if 0 <= left + read[2] < image.shape[2]), []).append(
            strip
        )
    for inside, strips in strips_by_taps.items():
        test = f"strip >= {strips[0]} && strip <= {strips[-1]}" if inside else "0"
        kernel.add(
            f"if ({test}) {{",
            "#pragma unroll 1",
            "for (long y = first; y < last; y++) {",
            f"__auto_type line = {pixels} + row / {height} * {image.strides[0]} + (top + y * "
            f"{window.dilations[0]}) * {image.strides[1]}"
            f" + (x * {window.strides[1]} - {window.before[1]}) * {image.strides[2]} + channel;",
        )
        if packed:
            for tap in sorted({tap for tap, _, _ in inside}):
                address = f"{taps} + (y * {window.size[1]} + {tap}) * {channels} + channel"
                kernel.add(f"vec w{tap} = {kernel.load(packed, address, 1, FLOAT)};")
        columns = sorted({column for _, _, column in inside})
        for column in columns:
            loaded = kernel.load(image, f"line + {column * image.strides[2]}", 1, FLOAT)
            kernel.add(f"vec v{column} = {loaded}{' - zero' * bool(zero)};")
            for tap, pixel, _ in (read for read in inside if read[2] == column):
                update = {
                    "max": f"= larger(v{column}, sum{pixel})",
                    "sum": f"+= v{column}",
                    "depthwise": f"+= v{column} * w{tap}",
                }
                kernel.add(f"sum{pixel} {update[kind]};")
            if may_meet_nan and (place := columns.index(column)) % 2 == (len(columns) - 1) % 2:
                other = columns[max(place - 1, 0)]  # one instruction tests two columns
                kernel.add(f"has_nan |= (v{column} != v{column}) | (v{other} != v{other});")
        kernel.add("}}")
    kernel.add(f"vec sums[] = {{{', '.join(f'sum{pixel}' for pixel in range(span))}}};")
    if may_meet_nan:
        _restore_nans(kernel, image, pixels, window, height, span)
    kernel.add(
        f"#pragma unroll {span if formula.work <= 4 else 1}",
        f"for (long i = 0; i < {span}; i++) {{",
        epilogue.code("sums[i]", "row", "channel", "x + i"),
    )
    return kernel.finish(label(kind, height, width, channels, *window.size), tasks, 2 * products)


def _restore_nans(kernel: Kernel, image: View, pixels: str, window: Window, height: int, span: int) -> None:
    """The fast maximum passes over a NaN, so a strip that met one reads its windows again. All bits set are a NaN."""
    row = f"row / {height} * {image.strides[0]} + (top + y * {window.dilations[0]}) * {image.strides[1]}"
    kernel.add(
        "if (__builtin_expect(__builtin_reduce_or(has_nan), 0)) {",
        f"#pragma unroll {span}",
        f"for (long i = 0; i < {span}; i++)",
        "#pragma unroll 1",
        "for (long y = first; y < last; y++)",
        "#pragma unroll 1",
        f"for (long tap = 0; tap < {window.size[1]}; tap++) {{",
        f"long column = (x + i) * {window.strides[1]} + tap * {window.dilations[1]} - {window.before[1]};",
        f"if (column < 0 || column >= {image.shape[2]}) continue;",
        f"vec v = {kernel.load(image, f'{pixels} + {row} + column * {image.strides[2]} + channel', 1, FLOAT)};",
        "sums[i] = (vec)((mask)sums[i] | (v != v));",
        "}}",
    )
