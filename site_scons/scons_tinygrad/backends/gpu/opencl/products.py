"""The OpenCL kernel for matrix products and convolutions. Each work item keeps a tile of sums in its registers.

Operands come straight through the GPU's caches, since a mobile GPU's local memory is no faster than those. Only where
the tiles are too few to fill the GPU do several work items share the depth, and add up their sums in local memory.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

from ....compiler.codegen.expr import Call, Expr, Name, Size, all_of, cast, joined, minimum, rounded_up, sum_of
from ....compiler.codegen.statements import Jump
from ....compiler.ir.dtypes import FLOAT
from ....compiler.plan.calls import KernelCall, ceiling, label
from ..addresses import VECTOR_LANE, Run
from ..kernel import BLOCK, THREAD, Kernel, or_zero
from ..matrices import Matrix
from ..product import Product
from ..reader import Reader
from ..results import BATCH, FIRST_COLUMN, FIRST_ROW, Results
from ..weights import as_matrix
from .gpu import OpenClGpu
from .kernel import PIXEL
from .tiles import Problem, Tile, candidates

_LONGEST_ODD_STEP = 7
_MOST_ACROSS = 16  # tiles side by side in a workgroup, whose other work items take further rows and the same weights
# The depth is walked by two loops. In a convolution the outer one counts the taps, and the inner one the channels.
_OUTER, _FIRST_INNER, _INNER = Name("outer"), Name("first_inner"), Name("inner")
_LINE, _ROW, _COLUMN, _SPLIT, _IS_REAL = map(Name, ("line", "row", "column", "split", "is_real"))


class _Operand(NamedTuple):
    name: str
    matrix: Matrix
    inner: int  # the length of the inner loop

    def run(self, lanes: int, *, across_lines: bool = False) -> Run:
        """If the loops follow the operand's own axes, its address needs no division in the inner one."""
        stack, lines, depth_axes = self.matrix.axes
        shape, along = self.matrix.formula.operands[0].shape, 1 if across_lines else -1
        for count in range(1, depth_axes + 1):
            if math.prod(shape[-count:]) == self.inner:
                return Run((BATCH, _LINE, _OUTER, _INNER), (stack, lines, depth_axes - count, count), lanes, along)
        return Run((BATCH, _LINE, _OUTER * self.inner + _INNER), self.matrix.axes, lanes, along)

    def along_depth(self, step: int) -> Run:
        return self.run(self.matrix.lanes_along_depth(math.gcd(step, PIXEL)))

    def loads(self, run: Run) -> int:
        views = self.matrix.formula.operands
        return sum(1 if run.is_one_access(view) or run.step(view) == 0 else run.lanes for view in views)

    def work(self, run: Run) -> int:
        return run.lanes * self.matrix.formula.work + bool(self.matrix.margins) * (run.lanes + 2)

    def read(self, kernel: Kernel, target: Expr, run: Run, line: Expr, inner: Expr) -> None:
        """Assigns each lane's element to a target that depends on VECTOR_LANE. The padding counts as zeros."""
        matrix, lines = self.matrix, run.lanes if run.along == 1 else 1
        kernel.let(_LINE, minimum(line, (matrix.sizes[1] - 1) // lines * lines))
        kernel.let(_INNER, inner)
        places = ((sum_of(own.offset, *run.strided_terms(own)), side) for own, side in matrix.margins)
        tests = [cast("unsigned", place) < side for place, side in places]
        inside = kernel.let("inside", joined("&", *tests), "flag") if tests else None
        reader = Reader(kernel, self.name, matrix.formula, run)
        reader.load(inside=inside)
        with kernel.each_lane(run.lanes) as lane:
            counts = inside if matrix.depth is None else _INNER + (0 if run.along == 1 else lane) < matrix.depth
            kernel.assign(target, or_zero(counts, reader.value()))


def multiply(product: Product, gpu: OpenClGpu) -> KernelCall:
    (results,), columns, depth = product.results, as_matrix(product.rights[0].source, gpu), product.left.sizes[2]
    inner = depth if product.end else _inner_length(product.left, columns)
    step = inner if inner <= _LONGEST_ODD_STEP else math.gcd(inner, PIXEL)
    left, right = _Operand("left", product.left, inner), _Operand("right", columns, inner)
    of_left, across, along = left.along_depth(step), right.run(PIXEL, across_lines=True), right.along_depth(step)
    # The keys of an attention lie along the depth, and weights across it.
    of_right = min((across, along), key=lambda run: right.loads(run) / run.lanes)
    costs = (
        cost(run) * elements // run.lanes
        for own, run, elements in ((left, of_left, step), (right, of_right, PIXEL * step))
        for cost in (own.loads, own.work)
    )
    # A work item that finds only padding ends early, which it must not do before a barrier.
    problem = Problem._make([*results.sizes, depth, step, *costs, results.formula.work + 2, not results.output.extents])
    kind = product.kind + "32" * (product.dtype == FLOAT)
    name = label(kind, *[problem.batches] * (problem.batches > 1), *problem[1:4])
    tile: Tile = gpu.choose(name, candidates(problem, gpu))
    kernel = gpu.new_kernel(tile.threads)
    blocks = _declare_tile(kernel, results, tile)
    sums, needed = kernel.filled("f32", "sums", tile.rows, tile.columns, value=0), None
    if product.end:
        needed = kernel.needed(product.end, depth)
        left, right = (own._replace(matrix=own.matrix._replace(depth=needed)) for own in (left, right))
    with _each_step(kernel, problem, tile, inner, needed, tile.unrolled(problem, gpu.family)):
        _add_products(kernel, sums, tile, step, (left, of_left), (right, of_right))
    (_finish_splits if tile.splits > 1 else _finish)(kernel, results, sums, tile)
    return kernel.finish(name, blocks, 2 * math.prod(problem[:4]), name)


def _inner_length(left: Matrix, right: Matrix) -> int:
    """Returns the last axis of an image's windows, or a block of quantised weights, or else the whole depth."""
    depth, (windows, blocks) = left.sizes[2], (own.formula.operands[0].shape[-own.axes[2] :] for own in (left, right))
    if len(windows) > 1:
        return windows[-1]
    return math.prod(blocks[1:]) if len(blocks) > 1 and math.prod(blocks) == depth else depth


def _declare_tile(kernel: Kernel, results: Results, tile: Tile) -> int:
    """Declares which results belong to a work item, and returns the number of workgroups."""
    (batches, rows, columns), together = results.sizes, tile.threads // tile.splits
    down, wide = ceiling(rows, tile.rows), ceiling(columns, tile.columns)
    panels = ceiling(wide, _MOST_ACROSS)
    across = ceiling(wide, panels)
    count = batches * panels * down * across
    kernel.let(_SPLIT, THREAD // together)
    item = kernel.let("item", BLOCK * together + THREAD % together, "unsigned")
    kernel.let(FIRST_ROW, item // across % down * tile.rows)
    kernel.let(FIRST_COLUMN, (item // (across * down) % panels * across + item % across) * tile.columns)
    kernel.let(BATCH, minimum(item // (across * down * panels), batches - 1))
    kernel.let(_IS_REAL, all_of(item < count, FIRST_COLUMN < columns), "flag")
    if tile.splits == 1:
        output, rows_end = results.output, len(results.output.shape) - results.column_axes
        kernel.jump_if(_IS_REAL.equals(0), Jump.RETURN)
        kernel.skip_if_padding(output, range(results.stack_axes), BATCH, 1)
        kernel.skip_if_padding(output, range(results.stack_axes, rows_end), FIRST_ROW, tile.rows)
        kernel.skip_if_padding(output, range(rows_end, len(output.shape)), FIRST_COLUMN, tile.columns)
    return ceiling(count, together)


@contextlib.contextmanager
def _each_step(
    kernel: Kernel, problem: Problem, tile: Tile, inner: int, needed: Expr | None, unrolled: int
) -> Iterator[None]:
    """Opens the loops along the depth, or along as much of it as is `needed`."""
    step, within = problem.step, inner // problem.step
    if tile.splits == 1:
        stop: Size = inner if needed is None else needed
        with (
            kernel.loop(_OUTER, problem.depth // inner, unroll=1),
            kernel.loop(_FIRST_INNER, stop, step=step, unroll=math.gcd(unrolled, within)),
        ):
            yield
        return
    steps = rounded_up(problem.depth if needed is None else needed, step)
    with kernel.loop("number", steps, start=_SPLIT, step=tile.splits, unroll=unrolled) as number:
        is_one_loop = inner == problem.depth
        kernel.let(_OUTER, 0 if is_one_loop else cast("unsigned", number) // within)
        kernel.let(_FIRST_INNER, (number if is_one_loop else cast("unsigned", number) % within) * step)
        yield


def _add_products(
    kernel: Kernel, sums: Expr, tile: Tile, step: int, left: tuple[_Operand, Run], right: tuple[_Operand, Run]
) -> None:
    def read_along_depth(name: str, operand: _Operand, run: Run, first: Expr, count: int) -> Name:
        array = kernel.array("f32", name, count, step)
        with kernel.each("i", count) as i, kernel.each("part", step // run.lanes) as part:
            place = part * run.lanes
            operand.read(kernel, array[i][place + VECTOR_LANE], run, first + i, _FIRST_INNER + place)
        return array

    lefts, (columns, run) = read_along_depth("lefts", *left, FIRST_ROW, tile.rows), right
    rights = None if run.along == 1 else read_along_depth("rights", *right, FIRST_COLUMN, tile.columns)
    with kernel.each("k", step) as k:
        if rights is None:
            line = kernel.array("f32", "rights", tile.columns)
            with kernel.each("j", tile.columns // PIXEL) as j:
                columns.read(kernel, line[PIXEL * j + VECTOR_LANE], run, FIRST_COLUMN + PIXEL * j, _FIRST_INNER + k)
        with kernel.each("i", tile.rows) as i, kernel.each("j", tile.columns) as j:
            factor = line[j] if rights is None else rights[j][k]
            kernel.assign(sums[i][j], Call("MULTIPLY_ADD", lefts[i][k], factor, sums[i][j]))


def _locate(kernel: Kernel, results: Results, down: Expr, along: Expr) -> Expr:
    """Declares the row and the column of a vector in the tile, and returns whether the results have it."""
    _, rows, columns = results.sizes
    kernel.let(_ROW, minimum(FIRST_ROW + down, rows - 1))
    kernel.let(_COLUMN, minimum(FIRST_COLUMN + along, (columns - 1) // PIXEL * PIXEL))
    return all_of(FIRST_ROW + down < rows, FIRST_COLUMN + along < columns)


def _finish(kernel: Kernel, results: Results, sums: Expr, tile: Tile) -> None:
    """The loads of all the rows come before any store, so that a compiler can see that they share a bias."""
    run = Run((BATCH, _ROW, _COLUMN), results.axes, PIXEL)
    with kernel.each("j", tile.columns // PIXEL) as j:
        formula = Reader(kernel, "finish", results.formula, run, tile.rows)
        with kernel.each("i", tile.rows) as i:
            _locate(kernel, results, i, PIXEL * j)
            formula.load(i)
        with kernel.each("i", tile.rows) as i, kernel.when(_locate(kernel, results, i, PIXEL * j)):
            kernel.store(results.output, run, formula.value(i, {None: sums[i][PIXEL * j + VECTOR_LANE]}))


def _finish_splits(kernel: Kernel, results: Results, sums: Expr, tile: Tile) -> None:
    """The work items that share a tile divide its vectors among them, and each adds the parts in a fixed order."""
    run, together = Run((BATCH, _ROW, _COLUMN), results.axes, PIXEL), tile.threads // tile.splits
    parts = kernel.shared_array("parts", FLOAT, tile.rows * tile.columns, tile.threads)
    with kernel.each("i", tile.rows) as i, kernel.each("j", tile.columns) as j:
        kernel.assign(parts[i * tile.columns + j][THREAD], sums[i][j])
    kernel.barrier()
    with kernel.loop(
        "first", tile.rows * tile.columns, start=PIXEL * _SPLIT, step=PIXEL * tile.splits, unroll=1
    ) as first:
        is_inside = _locate(kernel, results, first // tile.columns, first % tile.columns)
        with kernel.when(all_of(_IS_REAL, is_inside)):
            formula, total = (
                Reader(kernel, "finish", results.formula, run),
                kernel.filled("f32", "total", PIXEL, value=0),
            )
            formula.load()
            with kernel.loop("part", tile.splits) as part, kernel.each_lane(PIXEL) as lane:
                kernel.update(total[lane], "+=", parts[first + lane][part * together + THREAD % together])
            kernel.store(results.output, run, formula.value(0, {None: total[VECTOR_LANE]}))
