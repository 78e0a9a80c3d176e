"""A dense 3x3 convolution with a quarter of the multiplications, in squares of 4x4 results. Of integers, it is exact.

The weights are transformed in each step, since stored so they would take four times the room, or eight.

In floats, the transform spreads the rounding of a square's largest pixel over all its results, and a NaN too. So a
square is summed directly if some window in it may be far smaller than the whole, or anything in it is not finite.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Initialiser,
    Member,
    Size,
    all_of,
    cast,
    maximum,
    minimum,
    negation,
    pointee,
    product_of,
    rounded_up,
)
from ...compiler.codegen.statements import AUTO, Jump
from ...compiler.ir.dtypes import FLOAT, INT32
from ...compiler.ir.primitives import Conv
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, position_of
from .kernel import Kernel, lanes_for
from .tiling import Tile, choose_tile

_SIDE, _POINTS = 4, 36
_FEWEST_CHANNELS = 16
_BAND_BYTES, _MOST_BANDS = 448 << 10, 48  # a band's transforms and products stay in the second-level cache
_FEWEST_IN_A_BAND = 32  # squares, for each band transforms the taps again
_FEWEST_ITEMS = 8  # for threads to share
_MOST_VECTORS = 2  # of a tile: a narrow panel leaves room for a long chunk of taps
_TAP_BYTES = 48 << 10  # that are transformed at once
_STREAMED_BYTES = 256 << 10
_SKEW = 64  # bytes after each row, so that rows fall into different sets of the cache
_WORK_PER_SQUARE, _WORK_PER_FILTER = 400, 200  # for each channel
# A window may be this many times smaller than the square's average pixel. Its error is then about 2e-5 of its own size.
_MOST_UNEVEN = 32
_WIDEST_MARGIN = 2  # with more, a window could lie wholly in it
_WAITING_FOR_MEMORY = 4  # how much longer than its arithmetic a transform takes when other cores wrote its input


class _Guard(NamedTuple):
    """Holds what is needed to find the squares of floats that are too uneven to transform, and to sum them directly."""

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
    output: View, image: View, weights: np.ndarray, conv: Conv, formula: Formula, machine: Machine
) -> Iterator[KernelCall]:
    """Yields three kernels for each band of squares: the input transform, the products and the output transform.

    Views are (batch, y, x, channel), and the image's channels are contiguous. Weights are (y, x, channel, filter).
    An image of integers has the type of the machine's `dot`, and whole groups of channels.
    """
    (batches, height, width, filters), depth, before = output.shape, image.shape[-1], conv.window.before
    squares = batches * ceiling(height, _SIDE) * ceiling(width, _SIDE)
    square_bytes = _POINTS * (image.dtype.itemsize * depth + 4 * filters)
    bands = min(max(squares // max(_BAND_BYTES // square_bytes, _FEWEST_IN_A_BAND), 1), _MOST_BANDS)
    each = ceiling(squares, bands)
    widest = min(ceiling(filters, machine.lanes), _MOST_VECTORS) * machine.lanes
    tile = choose_tile(each, each, widest, machine, conv.panel_width)
    each = ceiling(each, tile.rows) * tile.rows
    pixels = _band(each, depth, image.dtype)
    products = _band(each, ceiling(filters, tile.columns) * tile.columns, FLOAT if image.dtype == FLOAT else INT32)
    firsts = View.of(np.arange(0, squares, each, dtype=INT32))
    packed = View.of(_packed(weights, products.shape[-1] // tile.columns, tile, _group(image, machine)))
    guard = _Guard.of(image, before, weights, packed, each) if image.dtype == FLOAT else None
    for band in range(firsts.size):
        own = _Band(firsts.narrow(0, band, 1), each, tile.rows, output)
        if not band or output.extents:
            product = _multiply(products, pixels, packed, own, tile, machine)
        yield _transform_pixels(pixels, image, own, before, guard, machine)
        yield product
        yield _transform_products(products, own, formula, guard, machine)


def _group(pixels: View, machine: Machine) -> int:
    return 1 if pixels.dtype == FLOAT else machine.dot.group


def _band(squares: int, channels: int, dtype: np.dtype) -> View:
    size = _POINTS * channels
    skewed = View.new((squares, size + _SKEW // dtype.itemsize), dtype)
    return skewed.narrow(1, 0, size).regroup((squares, _POINTS, channels))


def _name(part: str, band: View, *sizes: int) -> str:
    """Names a kernel. A build expects extra rounding only of kernels whose names start with "winograd"."""
    return label("int8_" * (band.dtype != FLOAT) + "winograd" + part, *sizes)


def _include_transforms(kernel: Kernel, band: View, exact_vector: str) -> None:
    is_exact = band.dtype != FLOAT
    kernel.include(
        Path(__file__).with_name("winograd.h"), IS_EXACT=int(is_exact), Vector=exact_vector if is_exact else "vec"
    )


class _Square(NamedTuple):
    """Holds the variables that say where a square is. The last band may have spare squares, past the last picture."""

    item: Expr  # its number in the band
    is_spare: Expr
    batch: Expr
    top: Expr
    left: Expr


class _Band(NamedTuple):
    """Says which squares of the output a band has. Only those that a call needs are numbered."""

    first: View  # holds the number of its first square
    squares: int
    strip: int  # the products take so many squares at once
    output: View

    def grid(self, kernel: Kernel) -> tuple[Size, Size, Size]:
        """Returns the number of pictures, and of squares down and across each."""
        (_, pictures), (_, height), (_, width), _ = kernel.sides(self.output)
        return pictures, rounded_up(height, _SIDE), rounded_up(width, _SIDE)

    def strips(self, kernel: Kernel) -> Size:
        if isinstance(count := product_of(*self.grid(kernel)), int):
            return self.squares // self.strip
        left = kernel.let("squares_left", count - pointee(kernel.pointer(self.first)))
        return kernel.let("strips", rounded_up(minimum(maximum(left, 0), self.squares), self.strip))


@contextlib.contextmanager
def _each_square(kernel: Kernel, band: _Band, channels: int, work: int) -> Iterator[_Square]:
    (pictures, down, across), count = band.grid(kernel), product_of(band.strips(kernel), band.strip)
    work *= band.squares * channels * _WAITING_FOR_MEMORY
    with kernel.split_into_tasks("item", band.squares, work, count) as item:
        square = kernel.let("square", pointee(kernel.pointer(band.first)) + item, "unsigned")
        is_spare = kernel.let("is_spare", square >= pictures * down * across, "unsigned")
        batch = kernel.let("batch", Conditional(is_spare, 0, square // (down * across)))
        top, left = kernel.let("top", square // across % down * _SIDE), kernel.let("left", square % across * _SIDE)
        yield _Square(item, is_spare, batch, top, left)


class _Pixels:
    """Locates the input pixel at y and x of a square."""

    def __init__(self, kernel: Kernel, image: View, before: tuple[int, ...], square: _Square) -> None:
        self._image, self._before, self._square = image, before, square
        start = kernel.pointer(image) + square.batch * image.strides[0]
        self._picture = kernel.let("picture", start, f"const {c_text.element_type(image.dtype)} *")

    def _row_and_column(self, y: Expr, x: Expr) -> tuple[Expr, Expr]:
        return self._square.top + y - self._before[0], self._square.left + x - self._before[1]

    def is_inside(self, y: Expr, x: Expr) -> Expr:
        return all_of(*(cast("u64", at) < side for at, side in zip(self._row_and_column(y, x), self._image.shape[1:])))

    def address(self, y: Expr, x: Expr, *, clamped: bool = False) -> Expr:
        (row, column), (_, height, width, _) = self._row_and_column(y, x), self._image.shape
        if clamped:
            row, column = minimum(row, height - 1), minimum(column, width - 1)
        return self._picture + row * self._image.strides[1] + column * self._image.strides[2]


@contextlib.contextmanager
def _transformed(
    kernel: Kernel, transform: Callable[[Expr], Expr], read: Callable[[Expr, Expr], Expr], side: int
) -> Iterator[tuple[Expr, Expr, Expr]]:
    """Transforms 6x6 vectors, which `read` gives by y and x, along both axes. Gives each result's y, x and value."""
    with kernel.block():
        downs, line = kernel.array("Line", "downs", 6), kernel.let("line", None, "Line")
        with kernel.loop("x", 6, unroll=1, kind="int") as x:
            with kernel.each("y", 6) as y:
                kernel.assign(Member(line, "at")[y], read(y, x))
            kernel.assign(downs[x], transform(line))
        with kernel.loop("y", side, unroll=1, kind="int") as y:
            with kernel.each("x", 6) as x:
                kernel.assign(Member(line, "at")[x], Member(downs[x], "at")[y])
            kernel.assign(line, transform(line))
            with kernel.each("x", side) as x:
                yield y, x, kernel.let("found", Member(line, "at")[x], "Vector")


def _transform_pixels(
    band: View,
    image: View,
    squares: _Band,
    before: tuple[int, ...],
    guard: _Guard | None,
    machine: Machine,
) -> KernelCall:
    depth, element = image.shape[-1], c_text.element_type(image.dtype)
    kernel = Kernel(lanes_for(depth, machine.lanes * 4 // image.dtype.itemsize))
    _include_transforms(kernel, band, "vi16")
    target = kernel.pointer(band, written=True)

    def read(y: Expr, x: Expr) -> Expr:
        pixel: Expr = Conditional(
            pixels.is_inside(y, x), Call("LOAD", element, pixels.address(y, x) + channel), "(Vector)0"
        )
        if guard:
            pixel = kernel.let("pixel", pixel, "vec")
            kernel.update(of_rows[y], "+=", pixel * pixel)
        return pixel

    with _each_square(kernel, squares, depth, _WORK_PER_SQUARE) as square:
        pixels = _Pixels(kernel, image, before, square)
        if guard:
            # Each window holds one of the square's four middle pixels or, at an edge, the real pixel nearest to that.
            middles = kernel.array("const f32 *", "middles", 4)
            with kernel.each("place", 4) as place:
                middle = kernel.let("y", 2 + place // 2), kernel.let("x", 2 + place % 2)
                kernel.assign(middles[place], pixels.address(*middle, clamped=True))
            of_all, of_middles = (
                kernel.let("of_all", 0, "vec"),
                kernel.array("vec", "of_middles", 4, value=Initialiser()),
            )
        with kernel.each_vector("channel", depth) as channel:
            if guard:
                importance = kernel.let(
                    "importance", Call("LOAD", "f32", kernel.pointer(guard.importance) + channel), "vec"
                )
                of_rows = kernel.array("vec", "of_rows", 6, value=Initialiser())
            with _transformed(kernel, functools.partial(Call, "of_pixels"), read, 6) as (y, x, found):
                kernel.call(
                    "STORE", element, target + square.item * band.strides[0] + (6 * y + x) * depth + channel, found
                )
            if guard:
                upper, lower = (of_rows[row] + of_rows[row + 1] + of_rows[row + 2] for row in (0, 3))
                kernel.update(of_all, "+=", importance * (upper + lower))
                with kernel.each("place", 4) as place:
                    pixel = kernel.let("pixel", Call("LOAD", "f32", middles[place] + channel), "vec")
                    kernel.update(of_middles[place], "+=", importance * pixel * pixel)
        if guard:
            is_uneven = Call("is_uneven", of_all, of_middles, f"{1 / (_POINTS * _MOST_UNEVEN**2)}f")
            kernel.assign(kernel.pointer(guard.is_uneven, written=True)[square.item], is_uneven)
    return kernel.finish(_name("_pixels", band, band.shape[0], depth), 0)


def _packed(weights: np.ndarray, panels: int, tile: Tile, group: int) -> np.ndarray:
    """Reorders weights to (panel, step, vector, tap, lane, channel of the group). Zeros fill the last panel."""
    filled = np.pad(weights, [(0, 0)] * 3 + [(0, panels * tile.columns - weights.shape[-1])])
    return filled.reshape(9, -1, group, panels, tile.vectors, tile.lanes).transpose(3, 1, 4, 0, 5, 2).copy()


def _multiply(products: View, pixels: View, packed: View, band: _Band, tile: Tile, machine: Machine) -> KernelCall:
    (squares, _, depth), panels = pixels.shape, products.shape[-1] // tile.columns
    kernel, group, filters = Kernel(tile.lanes), _group(pixels, machine), band.output.shape[-1]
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
        CHUNK=ceiling(steps, ceiling(steps * step_bytes, _TAP_BYTES)),
        PIXELS_APART=pixels.strides[0],
        PRODUCTS_APART=products.strides[0],
        IS_STREAMED=int(packed.storage.nbytes >= _STREAMED_BYTES),
    )
    pointers = kernel.pointer(products, written=True), kernel.pointer(pixels), kernel.pointer(packed)
    parts, strips = 6 // point_rows, band.strips(kernel)
    if isinstance(strips, Expr):
        kernel.jump_if(strips.equals(0), Jump.RETURN)
    with kernel.split_into_tasks("item", parts * panels, products.size * steps) as item:
        kernel.call("multiply", *pointers, item // parts, item % parts * point_rows, strips)
    return kernel.finish(_name("", pixels, _POINTS * squares, filters, depth), 2 * products.size * depth)


def _transform_products(
    band: View, squares: _Band, formula: Formula, guard: _Guard | None, machine: Machine
) -> KernelCall:
    _, height, width, filters = (output := squares.output).shape
    kernel = Kernel(lanes_for(filters, machine.lanes))
    _include_transforms(kernel, band, "vu32")
    epilogue, source = Epilogue(kernel, output, formula), kernel.pointer(band, written=bool(guard))
    work = _WORK_PER_SQUARE + _SIDE**2 * formula.work

    def read(y: Expr, x: Expr) -> Expr:
        return Call("LOAD", "f32" if guard else "u32", products + channel + (6 * y + x) * band.shape[-1])

    def transform(line: Expr) -> Expr:
        transformed = Call("of_products", line)
        return Conditional(Call("__builtin_expect", is_summed, 0), line, transformed) if guard else transformed

    with _each_square(kernel, squares, filters, work) as square:
        products = kernel.let("products", source + square.item * band.strides[0], AUTO)
        if guard:
            is_summed = _sum_directly_if_uneven(kernel, guard, square, products)
        with (
            kernel.each_vector("channel", filters) as channel,
            _transformed(kernel, transform, read, _SIDE) as (y, x, found),
            kernel.when(all_of(negation(square.is_spare), square.top + y < height, square.left + x < width)),
        ):
            position = position_of(square.batch, channel, square.left + x, square.top + y)
            epilogue.store_after(Call("RESULT", found), AUTO, position)
    return kernel.finish(_name("_results", band, band.shape[0], filters), 0)


def _sum_directly_if_uneven(kernel: Kernel, guard: _Guard, square: _Square, products: Expr) -> Expr:
    """Replaces an uneven square's products with its results, and returns the variable that says whether it did."""
    panels, depth, vectors, _, lanes, _ = guard.packed.shape
    assert lanes == kernel.lanes
    weight = c_text.element_type(guard.packed.dtype)
    path = Path(__file__).with_name("winograd_direct.h")
    kernel.include(path, Weight=weight, PANELS=panels, DEPTH=depth, VECTORS=vectors)
    pixels = _Pixels(kernel, guard.image, guard.before, square)
    is_summed = kernel.let("is_summed", kernel.pointer(guard.is_uneven)[square.item], "int")
    with kernel.when(Call("__builtin_expect", all_of(is_summed, negation(square.is_spare)), 0)):
        addresses = kernel.array("const f32 *", "pixels", _POINTS)
        with kernel.loop("place", _POINTS, unroll=1) as place:
            y, x = kernel.let("y", place // 6), kernel.let("x", place % 6)
            address = Conditional(pixels.is_inside(y, x), pixels.address(y, x), kernel.pointer(guard.margin))
            kernel.assign(addresses[place], address)
        kernel.call("sum_directly", products, addresses, kernel.pointer(guard.packed))
    return is_summed
