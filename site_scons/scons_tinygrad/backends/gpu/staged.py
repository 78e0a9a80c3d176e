"""The kernel for large products on NVIDIA's tensor cores, whose operands pass through a pipeline in shared memory.

Each stage of the pipeline holds a panel of both operands. The first panels of the weights are fetched while the
previous kernel still runs.
"""

from collections.abc import Sequence

from ...compiler.codegen.expr import Call, Expr, Name
from ...compiler.codegen.statements import Barrier
from .gpu import Gpu
from .kernel import WARP_NUMBER, Kernel
from .matrices import Matrix, MatrixReader
from .norms import RowStatistics
from .prefetching import prefetch
from .product import Product
from .results import FIRST_COLUMN, FIRST_ROW, RANK, Finish, PartialSums, declare_tile
from .staged_tiles import StagedTile
from .staging import IN_A_LINE, LINE_BYTES, PADDING, PANEL_DEPTH, Panel, own_depth, own_place
from .weights import as_matrix

_STEP = Name("step")


def write_product(kernel: Kernel, product: Product, tile: StagedTile, gpu: Gpu, first_block: int) -> None:
    (_, rows, columns), depth, width = product.sizes, product.left.sizes[2], tile.columns // len(product.rights)
    unit, line_depth = gpu.unit_for(product.dtype), LINE_BYTES // product.dtype.itemsize
    depth_bytes = depth * product.dtype.itemsize
    steps, ahead = tile.steps(depth_bytes), tile.ahead(depth_bytes, gpu)
    # Blocks that run together should share the larger operand, which the cache may not hold.
    declare_tile(kernel, product.results[0], tile.rows, width, first_block, runs_down=rows <= columns)
    kernel.reserve_shared(tile.stages * tile.stage_bytes)

    def reader(matrix: Matrix) -> MatrixReader:
        return MatrixReader(kernel, kernel.new_name("staged"), matrix, tile.splits * steps * line_depth, unit.layout)

    left = Panel(reader(product.left), tile.rows, FIRST_ROW, rows)
    rights = [Panel(reader(as_matrix(own.source, gpu)), width, FIRST_COLUMN, columns, own.at) for own in product.rights]
    starts = [0, *((tile.rows + side * width) * LINE_BYTES for side in range(len(rights)))]
    panels = list(zip([left, *rights], starts))

    def stage_of(step: Expr) -> Expr:
        return step % tile.stages * tile.stage_bytes

    def depth_of(step: Expr) -> Expr:
        return (RANK * steps + step) * line_depth

    def fetch(some: Sequence[tuple[Panel, int]], step: Expr) -> None:
        for panel, start in some:
            panel.copy(stage_of(step) + start, depth_of(step))

    def refill() -> None:
        if ahead < steps:
            with kernel.when(_STEP + ahead < steps):
                fetch(panels, _STEP + ahead)
        kernel.call("END_COPIES")

    early = [own for own in panels if own[0].reader.matrix.is_constant]
    with kernel.loop(_STEP, ahead, unroll=1, kind="unsigned"):
        fetch(early, _STEP)
    if ahead < steps:
        in_a_panel = line_depth // unit.step_depth
        prefetch(kernel, product, gpu, width, (RANK * steps + ahead) * in_a_panel, (steps - ahead) * in_a_panel)
    kernel.await_operands()
    with kernel.loop(_STEP, ahead, unroll=1, kind="unsigned"):
        fetch([own for own in panels if not own[0].reader.matrix.is_constant], _STEP)
        kernel.call("END_COPIES")
    finish = Finish(kernel, product.results, tile.rows, width)
    finish.load()
    if statistics := product.norm and RowStatistics(kernel, product.norm, left.passes):
        with left.each_pass() as (number, line):
            statistics.start(number, left.reader, FIRST_ROW + line)
    sums, count = kernel.filled("Sum", "sums", tile.m, tile.n, 4, value=0), 4 * tile.m * tile.n
    own_row = kernel.let("own_row", WARP_NUMBER % tile.bands * (16 * tile.m))
    own_column = kernel.let("own_column", WARP_NUMBER // tile.bands * (8 * tile.n))
    kernel.call("SETTLE", count, sums)
    with kernel.loop(_STEP, steps, unroll=1, kind="unsigned"):
        kernel.call("AWAIT_COPIES", ahead - 1)
        kernel.add(Barrier())
        if not gpu.has_warpgroups:
            refill()
        stage = kernel.let("stage", stage_of(_STEP))
        kernel.call("START_STEPS", 0, sums)
        operands = stage + own_row * LINE_BYTES, stage + (tile.rows + own_column) * LINE_BYTES
        kernel.call("STAGED_STEP", tile.m, tile.n, PANEL_DEPTH // 16, 1, sums, *operands)
        kernel.call("END_STEPS")
        if gpu.has_warpgroups:
            refill()
        if statistics:
            with left.each_pass() as (number, line), left.when_copied(line):
                is_inside = own_depth(depth_of(_STEP)) < depth
                statistics.add(number, Call("STAGED_FRAGMENT", own_place(stage, line)), is_inside)
        kernel.call("AWAIT_STEPS", 1)
    kernel.call("AWAIT_STEPS", 0)
    kernel.call("SETTLE", count, sums)
    kernel.add(Barrier())  # the sums take the pipeline's place
    partial = PartialSums(kernel, 1, finish.rows, tile.columns, PADDING, unit.sum_type)
    partial.put(0, sums, tile.m, tile.n, own_row, own_column)
    if statistics:
        with left.each_pass() as (number, line):
            statistics.put(number, IN_A_LINE, partial, 0, line)
    product.write(finish, partial)
