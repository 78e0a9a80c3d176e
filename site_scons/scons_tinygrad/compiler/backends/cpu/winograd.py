"""A dense 3x3 convolution with a quarter of the multiplications, in squares of 4x4 results. Of integers, it is exact.

The weights are transformed in each step, since stored so they would take four times the room, or eight.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ...ir.dtypes import FLOAT, INT32
from ...ir.primitives import Conv
from ..shared import c_text
from ..shared.calls import KernelCall, ceiling, label
from ..shared.formula import Formula
from ..shared.views import View
from .clang import Machine
from .epilogue import Epilogue
from .kernel import Kernel, lanes_for
from .tiling import Tile, choose_tile

_SIDE, _POINTS = 4, 36
_FEWEST_CHANNELS = 16
_BAND_BYTES, _MOST_BANDS = 448 << 10, 48  # a band's transforms and products stay in the second-level cache
_FEWEST_IN_A_BAND = 32  # squares, for each band transforms the taps again
_FEWEST_ITEMS = 8  # for threads to share
_MOST_VECTORS = 2  # of a tile: a narrow panel leaves room for a long stretch of taps
_TAP_BYTES = 48 << 10  # that are transformed at once
_STREAMED_BYTES = 256 << 10
_SKEW = 64  # bytes after each row, so that rows fall into different sets of the cache
_WORK_PER_SQUARE, _WORK_PER_FILTER = 400, 200  # for each channel
_WAITING_FOR_MEMORY = 4  # how much longer than its arithmetic a transform takes when other cores wrote its input


def is_worthwhile(conv: Conv, weights: tuple[int, ...], result: tuple[int, ...]) -> bool:
    if (conv.window.size, conv.window.strides, conv.window.dilations, conv.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    (filters, depth, *_), (batches, _, height, width) = weights, result
    squares = batches * ceiling(height, _SIDE) * ceiling(width, _SIDE)
    transforms = squares * _WORK_PER_SQUARE * (filters + depth) + _WORK_PER_FILTER * filters * depth
    is_less = squares * _POINTS * filters * depth + transforms < 0.7 * 9 * depth * math.prod(result)
    return is_less and min(filters, depth) >= _FEWEST_CHANNELS


def convolve(
    output: View, image: View, weights: np.ndarray, before: tuple[int, ...], formula: Formula, machine: Machine
) -> Iterator[KernelCall]:
    """Views are (batch, y, x, channel), and the image runs along its channels. Weights are (y, x, channel, filter).

    An image of integers has the type of the machine's `dot`, and whole groups of channels.
    """
    (batches, height, width, filters), depth = output.shape, image.shape[-1]
    squares = batches * ceiling(height, _SIDE) * ceiling(width, _SIDE)
    square_bytes = _POINTS * (image.dtype.itemsize * depth + 4 * filters)
    bands = min(max(squares // max(_BAND_BYTES // square_bytes, _FEWEST_IN_A_BAND), 1), _MOST_BANDS)
    each = ceiling(squares, bands)
    tile = choose_tile(each, each, min(ceiling(filters, machine.lanes), _MOST_VECTORS) * machine.lanes, machine)
    each = ceiling(each, tile.rows) * tile.rows
    pixels = _band(each, depth, image.dtype)
    products = _band(each, ceiling(filters, tile.columns) * tile.columns, FLOAT if image.dtype == FLOAT else INT32)
    firsts = View.of(np.arange(0, squares, each, dtype=INT32))
    product = _multiply(products, pixels, weights, tile, machine)
    for band in range(firsts.size):
        first = firsts.narrow(0, band, 1)
        yield _transform_pixels(pixels, image, first, output.shape, before, machine)
        yield product
        yield _transform_products(output, products, first, formula, machine)


def _band(squares: int, channels: int, dtype: np.dtype) -> View:
    size = _POINTS * channels
    skewed = View.new((squares, size + _SKEW // dtype.itemsize), dtype)
    return skewed.narrow(1, 0, size).regroup((squares, _POINTS, channels))


def _name(part: str, band: View, *sizes: int) -> str:
    """A build takes only those that start with "winograd" to round more."""
    return label("int8_" * (band.dtype != FLOAT) + "winograd" + part, *sizes)


def _include_transforms(kernel: Kernel, band: View, exact_vector: str) -> None:
    is_exact = band.dtype != FLOAT
    kernel.include(
        Path(__file__).with_name("winograd.h"), IS_EXACT=int(is_exact), Vector=exact_vector if is_exact else "vec"
    )


def _open_squares(kernel: Kernel, band: View, channels: int, first: View, result: tuple[int, ...], work: int) -> int:
    """Inside, a square starts at `top` and `left` of picture `batch`. The last band may have squares to spare."""
    count, down, across = band.shape[0], ceiling(result[1], _SIDE), ceiling(result[2], _SIDE)
    tasks = kernel.loop_over_tasks("item", count, count * channels * work * _WAITING_FOR_MEMORY)
    kernel.add(
        f"unsigned square = *{kernel.pointer(first)} + item, is_spare = square >= {result[0] * down * across};",
        f"long batch = is_spare ? 0 : square / {down * across};",
        f"long top = square / {across} % {down} * {_SIDE}, left = square % {across} * {_SIDE};",
        "#pragma unroll 1",
        f"for (long vector = 0; vector < {ceiling(channels, kernel.lanes)}; vector++) {{",
        f"long channel = MIN(vector * {kernel.lanes}, {channels - kernel.lanes});",
    )
    return tasks


def _transform_pixels(
    band: View, image: View, first: View, result: tuple[int, ...], before: tuple[int, ...], machine: Machine
) -> KernelCall:
    (_, height, width, depth), strides, element = image.shape, image.strides, c_text.element_type(image.dtype)
    kernel = Kernel(lanes_for(depth, machine.lanes * 4 // image.dtype.itemsize))
    _include_transforms(kernel, band, "vi16")
    target, source = kernel.pointer(band, written=True), kernel.pointer(image)
    tasks = _open_squares(kernel, band, depth, first, result, _WORK_PER_SQUARE)
    kernel.add(
        f"#define ROW (top + y - {before[0]})",
        f"#define COLUMN (left + x - {before[1]})",
        f"#define PIXEL LOAD({element}, picture + ROW * {strides[1]} + COLUMN * {strides[2]} + channel)",
        f"const {element} *picture = {source} + batch * {strides[0]};",
        f"TRANSFORM(of_pixels, (u64)ROW < {height} && (u64)COLUMN < {width} ? PIXEL : (Vector)0, 6,",
        f"    STORE({element}, {target} + item * {band.strides[0]} + (6 * y + x) * {depth} + channel, found))",
    )
    return kernel.finish(_name("_pixels", band, band.shape[0], depth), tasks, 0)


def _packed(weights: np.ndarray, panels: int, tile: Tile, group: int) -> np.ndarray:
    """To (panel, step, vector, tap, lane, channel of the group). Filters of zeros fill the last panel."""
    filled = np.pad(weights, [(0, 0)] * 3 + [(0, panels * tile.columns - weights.shape[-1])])
    return filled.reshape(9, -1, group, panels, tile.vectors, tile.lanes).transpose(3, 1, 4, 0, 5, 2).copy()


def _multiply(products: View, pixels: View, weights: np.ndarray, tile: Tile, machine: Machine) -> KernelCall:
    (squares, _, depth), panels = pixels.shape, products.shape[-1] // tile.columns
    kernel, group = Kernel(tile.lanes), 1 if pixels.dtype == FLOAT else machine.dot.group
    packed, steps = View.of(_packed(weights, panels, tile, group)), depth // group
    step_bytes = 6 * tile.columns * group * pixels.dtype.itemsize
    point_rows = next((rows for rows in (6, 3, 2) if 6 // rows * panels >= _FEWEST_ITEMS), 1)
    if pixels.dtype != FLOAT:
        kernel.include(Path(__file__).with_name("dot.h"), GROUP=group, Step="i16", IS_SIGNED=1)
    _include_transforms(kernel, pixels, "Shorts")
    kernel.include(
        Path(__file__).with_name("winograd_products.h"),
        GROUP=group,
        Weight=c_text.element_type(packed.dtype),
        POINT_ROWS=point_rows,
        ROWS=tile.rows,
        VECTORS=tile.vectors,
        STRIPS=squares // tile.rows,
        PANELS=panels,
        STEPS=steps,
        STRETCH=ceiling(steps, ceiling(steps * step_bytes, _TAP_BYTES)),
        PIXELS_APART=pixels.strides[0],
        PRODUCTS_APART=products.strides[0],
        IS_STREAMED=int(packed.storage.nbytes >= _STREAMED_BYTES),
    )
    pointers = kernel.pointer(products, written=True), kernel.pointer(pixels), kernel.pointer(packed)
    tasks = kernel.loop_over_tasks("item", 6 // point_rows * panels, products.size * steps)
    kernel.add(f"multiply({', '.join(pointers)}, item / {6 // point_rows}, item % {6 // point_rows} * {point_rows});")
    name = _name("", pixels, _POINTS * squares, weights.shape[-1], depth)
    return kernel.finish(name, tasks, 2 * products.size * depth)


def _transform_products(output: View, band: View, first: View, formula: Formula, machine: Machine) -> KernelCall:
    (_, height, width, filters), is_exact = output.shape, band.dtype != FLOAT
    kernel = Kernel(lanes_for(filters, machine.lanes))
    _include_transforms(kernel, band, "vu32")
    epilogue, source = Epilogue(kernel, output, formula), kernel.pointer(band)
    tasks = _open_squares(kernel, band, filters, first, output.shape, _WORK_PER_SQUARE + _SIDE**2 * formula.work)
    finish = epilogue.code("RESULT(found)", "batch", "channel", "left + x", "top + y", vector="__auto_type")
    kernel.add(
        f"#define FINISH {finish}",
        f"__auto_type products = {source} + item * {band.strides[0]} + channel;",
        f"TRANSFORM(of_products, LOAD({'u32' if is_exact else 'f32'}, products + (6 * y + x) * {band.shape[-1]}),",
        f"    4, if (!is_spare && top + y < {height} && left + x < {width}) FINISH)",
    )
    return kernel.finish(_name("_results", band, band.shape[0], filters), tasks, 0)
