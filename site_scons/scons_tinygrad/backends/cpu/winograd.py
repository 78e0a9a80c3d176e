"""A dense 3x3 convolution with a quarter of the multiplications, in squares of 4x4 results. Of integers, it is exact.

The weights are transformed in each step, since stored so they would take four times the room, or eight.

In floats, the transform spreads the rounding of a square's largest pixel over all its results, and a NaN too. So a
square is summed directly if some window in it may be far smaller than the whole, or anything in it is not finite.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.ir.dtypes import FLOAT, INT32
from ...compiler.ir.primitives import Conv
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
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
# A window may be this many times smaller than the square's average pixel. Its error is then about 2e-5 of its own size.
_MOST_UNEVEN = 32
_WIDEST_MARGIN = 2  # with more, a window could lie wholly in it
_WAITING_FOR_MEMORY = 4  # how much longer than its arithmetic a transform takes when other cores wrote its input


@dataclass(frozen=True)
class _Guard:
    """What finds the squares of floats that are too uneven for the transform, and sums them directly."""

    image: View
    before: tuple[int, ...]
    packed: View
    importance: View  # of each channel to the filters, so that a channel with large values and small weights hides none
    margin: View  # a pixel of zeros
    is_uneven: View  # for each square of a band

    @staticmethod
    def of(image: View, before: tuple[int, ...], weights: np.ndarray, packed: View, squares: int) -> "_Guard":
        energy = np.square(weights, dtype=np.float64).sum((0, 1))
        shares = (energy / np.maximum(energy.sum(0), np.finfo(np.float64).tiny)).sum(1)
        importance = View.of((shares / shares.max()).astype(FLOAT))
        margin = View.of(np.zeros(image.shape[-1], FLOAT))
        return _Guard(image, before, packed, importance, margin, View.new((squares,), INT32))


def is_worthwhile(conv: Conv, weights: tuple[int, ...], result: tuple[int, ...]) -> bool:
    if (conv.window.size, conv.window.strides, conv.window.dilations, conv.groups) != ((3, 3), (1, 1), (1, 1), 1):
        return False
    if max(conv.window.before + conv.window.after) > _WIDEST_MARGIN:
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
    packed = View.of(_packed(weights, products.shape[-1] // tile.columns, tile, _group(image, machine)))
    product = _multiply(products, pixels, packed, filters, tile, machine)
    guard = _Guard.of(image, before, weights, packed, each) if image.dtype == FLOAT else None
    for band in range(firsts.size):
        first = firsts.narrow(0, band, 1)
        yield _transform_pixels(pixels, image, first, output.shape, before, guard, machine)
        yield product
        yield _transform_products(output, products, first, formula, guard, machine)


def _group(pixels: View, machine: Machine) -> int:
    return 1 if pixels.dtype == FLOAT else machine.dot.group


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
    )
    return tasks


def _open_channels(kernel: Kernel, channels: int) -> None:
    kernel.add(
        "#pragma unroll 1",
        f"for (long vector = 0; vector < {ceiling(channels, kernel.lanes)}; vector++) {{",
        f"long channel = MIN(vector * {kernel.lanes}, {channels - kernel.lanes});",
    )


def _define_pixels(kernel: Kernel, image: View, before: tuple[int, ...]) -> None:
    """For the pixel at y and x of the square."""
    (_, height, width, _), strides = image.shape, image.strides
    kernel.add(
        f"#define ROW (top + y - {before[0]})",
        f"#define COLUMN (left + x - {before[1]})",
        f"#define IS_INSIDE ((u64)ROW < {height} && (u64)COLUMN < {width})",
        f"#define PIXEL_AT(row, column) (picture + (row) * {strides[1]} + (column) * {strides[2]})",
        f"const {c_text.element_type(image.dtype)} *picture = {kernel.pointer(image)} + batch * {strides[0]};",
    )


def _transform_pixels(
    band: View,
    image: View,
    first: View,
    result: tuple[int, ...],
    before: tuple[int, ...],
    guard: _Guard | None,
    machine: Machine,
) -> KernelCall:
    (_, height, width, depth), element = image.shape, c_text.element_type(image.dtype)
    kernel = Kernel(lanes_for(depth, machine.lanes * 4 // image.dtype.itemsize))
    _include_transforms(kernel, band, "vi16")
    target = kernel.pointer(band, written=True)
    tasks = _open_squares(kernel, band, depth, first, result, _WORK_PER_SQUARE)
    _define_pixels(kernel, image, before)
    read = f"IS_INSIDE ? LOAD({element}, PIXEL_AT(ROW, COLUMN) + channel) : (Vector)0"
    write = f"STORE({element}, {target} + item * {band.strides[0]} + (6 * y + x) * {depth} + channel, found)"
    if not guard:
        _open_channels(kernel, depth)
        kernel.add(f"TRANSFORM(of_pixels, {read}, 6, {write})")
    else:
        # Each window holds one of the square's four middle pixels or, at an edge, the real pixel nearest to that.
        kernel.add(
            "const f32 *middles[4];",
            "FOR(place, 4) { long y = 2 + place / 2, x = 2 + place % 2;",
            f"    middles[place] = PIXEL_AT(MIN(ROW, {height - 1}), MIN(COLUMN, {width - 1})); }}",
            "vec of_all = 0, of_middles[4] = {};",
        )
        _open_channels(kernel, depth)
        kernel.add(
            f"vec importance = LOAD(f32, {kernel.pointer(guard.importance)} + channel), of_rows[6] = {{}};",
            f"TRANSFORM(of_pixels, ({{ vec pixel = {read}; of_rows[y] += pixel * pixel; pixel; }}), 6, {write})",
            "of_all += importance * ((of_rows[0] + of_rows[1] + of_rows[2]) + (of_rows[3] + of_rows[4] + of_rows[5]));",
            "FOR(place, 4) { vec pixel = LOAD(f32, middles[place] + channel);",
            "    of_middles[place] += importance * pixel * pixel; }",
            "}",
            f"{kernel.pointer(guard.is_uneven, written=True)}[item] = ",
            f"    is_uneven(of_all, of_middles, {1 / (_POINTS * _MOST_UNEVEN**2)}f);",
        )
    return kernel.finish(_name("_pixels", band, band.shape[0], depth), tasks, 0)


def _packed(weights: np.ndarray, panels: int, tile: Tile, group: int) -> np.ndarray:
    """To (panel, step, vector, tap, lane, channel of the group). Filters of zeros fill the last panel."""
    filled = np.pad(weights, [(0, 0)] * 3 + [(0, panels * tile.columns - weights.shape[-1])])
    return filled.reshape(9, -1, group, panels, tile.vectors, tile.lanes).transpose(3, 1, 4, 0, 5, 2).copy()


def _multiply(products: View, pixels: View, packed: View, filters: int, tile: Tile, machine: Machine) -> KernelCall:
    (squares, _, depth), panels = pixels.shape, products.shape[-1] // tile.columns
    kernel, group = Kernel(tile.lanes), _group(pixels, machine)
    steps = depth // group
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
    name = _name("", pixels, _POINTS * squares, filters, depth)
    return kernel.finish(name, tasks, 2 * products.size * depth)


def _transform_products(
    output: View, band: View, first: View, formula: Formula, guard: _Guard | None, machine: Machine
) -> KernelCall:
    _, height, width, filters = output.shape
    kernel = Kernel(lanes_for(filters, machine.lanes))
    _include_transforms(kernel, band, "vu32")
    epilogue, source = Epilogue(kernel, output, formula), kernel.pointer(band, written=bool(guard))
    tasks = _open_squares(kernel, band, filters, first, output.shape, _WORK_PER_SQUARE + _SIDE**2 * formula.work)
    kernel.add(f"__auto_type products = {source} + item * {band.strides[0]};")
    if guard:
        _sum_directly_if_uneven(kernel, guard)
    _open_channels(kernel, filters)
    finish = epilogue.code("RESULT(found)", "batch", "channel", "left + x", "top + y", vector="__auto_type")
    read = f"LOAD({'f32' if guard else 'u32'}, products + channel + (6 * y + x) * {band.shape[-1]})"
    kernel.add(
        f"#define FINISH {finish}",
        f"TRANSFORM({'UNLESS_SUMMED' if guard else 'of_products'}, {read},",
        f"    4, if (!is_spare && top + y < {height} && left + x < {width}) FINISH)",
    )
    return kernel.finish(_name("_results", band, band.shape[0], filters), tasks, 0)


def _sum_directly_if_uneven(kernel: Kernel, guard: _Guard) -> None:
    panels, depth, vectors, _, lanes, _ = guard.packed.shape
    assert lanes == kernel.lanes
    weight = c_text.element_type(guard.packed.dtype)
    path = Path(__file__).with_name("winograd_direct.h")
    kernel.include(path, Weight=weight, PANELS=panels, DEPTH=depth, VECTORS=vectors)
    _define_pixels(kernel, guard.image, guard.before)
    kernel.add(
        f"int is_summed = {kernel.pointer(guard.is_uneven)}[item];",
        "#define UNLESS_SUMMED(line) (__builtin_expect(is_summed, 0) ? line : of_products(line))",
        "if (__builtin_expect(is_summed && !is_spare, 0)) {",
        "    const f32 *pixels[36];",
        '    _Pragma("unroll 1") for (long place = 0; place < 36; place++) { long y = place / 6, x = place % 6;',
        f"        pixels[place] = IS_INSIDE ? PIXEL_AT(ROW, COLUMN) : {kernel.pointer(guard.margin)}; }}",
        f"    sum_directly(products, pixels, {kernel.pointer(guard.packed)});",
        "}",
    )
