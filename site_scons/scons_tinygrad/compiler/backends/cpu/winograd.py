"""A dense 3x3 convolution with a quarter of the multiplications, in squares of 4x4 results.

The weights are transformed in each step, since stored so they would take four times the room.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...ir.dtypes import FLOAT, INT32
from ...ir.primitives import Conv
from ..shared.calls import KernelCall, ceiling, label
from ..shared.formula import Formula
from ..shared.views import View
from .clang import Machine
from .epilogue import Epilogue
from .gemm import gemm
from .kernel import Kernel, lanes_for

_SIDE, _POINTS = 4, 36
_FEWEST_CHANNELS, _FEWEST_SQUARES = 16, 36
_BAND_BYTES, _MOST_BANDS = 448 << 10, 48  # a band's transforms and products stay in the second-level cache
_SKEW = 16  # elements after each row, so that rows fall into different sets of the cache
_WORK_PER_SQUARE = 400
_WAITING_FOR_MEMORY = 4  # how much longer than its arithmetic a transform takes when other cores wrote its input


def is_worthwhile(conv: Conv, weights: tuple[int, ...], result: tuple[int, ...]) -> bool:
    if (conv.window.size, conv.window.strides, conv.window.dilations, conv.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    (filters, depth, *_), (batches, _, height, width) = weights, result
    squares = batches * ceiling(height, _SIDE) * ceiling(width, _SIDE)
    with_transforms = squares * (_POINTS * filters * depth + _WORK_PER_SQUARE * (filters + depth))
    is_large = min(filters, depth) >= _FEWEST_CHANNELS and squares >= _FEWEST_SQUARES
    return is_large and with_transforms < 0.7 * 9 * depth * math.prod(result)


def convolve(
    output: View, image: View, weights: np.ndarray, before: tuple[int, ...], formula: Formula, machine: Machine
) -> Iterator[KernelCall]:
    """Views are (batch, y, x, channel), and the image runs along its channels. Weights are (y, x, channel, filter)."""
    (batches, height, width, filters), depth = output.shape, image.shape[-1]
    squares = batches * ceiling(height, _SIDE) * ceiling(width, _SIDE)
    taps = _skewed(_POINTS, depth, filters)
    yield _transform_taps(taps, View.of(weights.copy()), machine)
    # Each band reads all the taps, so where those leave the cache it takes more squares.
    fewest = 24 if taps.storage.nbytes <= 2 * _BAND_BYTES else 64
    bands = min(max(squares // max(_BAND_BYTES // (4 * _POINTS * (depth + filters)), fewest), 1), _MOST_BANDS)
    each = ceiling(squares, bands)
    pixels, products = (_skewed(each, _POINTS, channels) for channels in (depth, filters))
    firsts = View.of(np.arange(0, squares, each, dtype=INT32))
    left, right = pixels.permute((1, 0, 2)), products.permute((1, 0, 2))
    product = gemm("winograd", right, left, taps, 1, Formula.reading(None, FLOAT), machine)
    for band in range(firsts.size):
        first = firsts.narrow(0, band, 1)
        yield _transform_pixels(pixels, image, first, output.shape, before, machine)
        yield product
        yield _transform_products(output, products, first, formula, machine)


def _skewed(rows: int, *inner: int) -> View:
    size = math.prod(inner)
    return View.new((rows, size + _SKEW), FLOAT).narrow(1, 0, size).regroup((rows, *inner))


def _kernel(channels: int, machine: Machine) -> Kernel:
    kernel = Kernel(lanes_for(channels, machine.lanes))
    kernel.include(Path(__file__).with_name("winograd.h"))
    return kernel


def _open_channels(kernel: Kernel, channels: int) -> None:
    kernel.add(
        "#pragma unroll 1",
        f"for (long vector = 0; vector < {ceiling(channels, kernel.lanes)}; vector++) {{",
        f"long channel = MIN(vector * {kernel.lanes}, {channels - kernel.lanes});",
    )


def _open_squares(kernel: Kernel, band: View, first: View, result: tuple[int, ...], work: int) -> int:
    """Inside, a square starts at `top` and `left` of picture `batch`. The last band may have squares to spare."""
    (count, _, channels), down, across = band.shape, ceiling(result[1], _SIDE), ceiling(result[2], _SIDE)
    tasks = kernel.loop_over_tasks("item", count, count * channels * work * _WAITING_FOR_MEMORY)
    kernel.add(
        f"unsigned square = *{kernel.pointer(first)} + item, is_spare = square >= {result[0] * down * across};",
        f"long batch = is_spare ? 0 : square / {down * across};",
        f"long top = square / {across} % {down} * {_SIDE}, left = square % {across} * {_SIDE};",
    )
    _open_channels(kernel, channels)
    return tasks


def _transform_taps(taps: View, weights: View, machine: Machine) -> KernelCall:
    _, depth, filters = taps.shape
    kernel = _kernel(filters, machine)
    target, source = kernel.pointer(taps, written=True), kernel.pointer(weights)
    tasks = kernel.loop_over_tasks("row", depth, depth * filters * _WORK_PER_SQUARE)
    _open_channels(kernel, filters)
    read = kernel.load(weights, f"{source} + ((3 * y + x) * {depth} + row) * {filters} + channel", 1, FLOAT)
    write = f"STORE(f32, {target} + (6 * y + x) * {taps.strides[0]}l + row * {filters} + channel, found)"
    kernel.add(f"TRANSFORM(of_taps, 3, {read}, 6, {write})")
    return kernel.finish(label("winograd_taps", depth, filters), tasks, 0)


def _transform_pixels(
    band: View, image: View, first: View, result: tuple[int, ...], before: tuple[int, ...], machine: Machine
) -> KernelCall:
    kernel, (_, height, width, depth), strides = _kernel(image.shape[-1], machine), image.shape, image.strides
    target, source = kernel.pointer(band, written=True), kernel.pointer(image)
    tasks = _open_squares(kernel, band, first, result, _WORK_PER_SQUARE)
    kernel.add(
        f"#define ROW (top + y - {before[0]})",
        f"#define COLUMN (left + x - {before[1]})",
        f"#define PIXEL LOAD(f32, picture + ROW * {strides[1]} + COLUMN * {strides[2]} + channel)",
        f"const f32 *picture = {source} + batch * {strides[0]};",
        f"TRANSFORM(of_pixels, 6, (u64)ROW < {height} && (u64)COLUMN < {width} ? PIXEL : (vec)0, 6,",
        f"    STORE(f32, {target} + item * {band.strides[0]} + (6 * y + x) * {depth} + channel, found))",
    )
    return kernel.finish(label("winograd_pixels", band.shape[0], depth), tasks, 0)


def _transform_products(output: View, band: View, first: View, formula: Formula, machine: Machine) -> KernelCall:
    kernel, (_, height, width, filters) = _kernel(output.shape[-1], machine), output.shape
    epilogue, source = Epilogue(kernel, output, formula), kernel.pointer(band)
    tasks = _open_squares(kernel, band, first, output.shape, _WORK_PER_SQUARE + _SIDE**2 * formula.work)
    kernel.add(
        f"#define FINISH {epilogue.code('found', 'batch', 'channel', 'left + x', 'top + y')}",
        f"const f32 *products = {source} + item * {band.strides[0]} + channel;",
        f"TRANSFORM(of_products, 6, LOAD(f32, products + (6 * y + x) * {filters}),",
        f"    4, if (!is_spare && top + y < {height} && left + x < {width}) FINISH)",
    )
    return kernel.finish(label("winograd_results", band.shape[0], filters), tasks, 0)
