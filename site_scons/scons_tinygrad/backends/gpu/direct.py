"""The kernel for small products, and for all those of float32: on tensor cores if its type suits them.

Lanes read their operands straight from global memory, not through shared memory. A small product is over before a
pipeline would have filled, and what counts is how many loads are under way at once.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...compiler.codegen.expr import Call, Conditional, Expr, Name, Size, address_of, cast, maximum, minimum, rounded_up
from ...compiler.codegen.statements import MatrixStep
from ...compiler.plan.calls import ceiling
from .addresses import VECTOR_LANE
from .fragments import FLOAT_UNITS, MMA
from .gpu import Gpu
from .kernel import WARP, WARP_NUMBER, Kernel
from .matrices import FIRST_DEPTH, NO_FRAGMENT, Matrix, MatrixReader
from .norms import RowStatistics
from .prefetching import prefetch
from .product import Columns, Product
from .results import BATCH, DOWN, FIRST_COLUMN, FIRST_ROW, Finish, PartialSums, declare_tile
from .tiles import Problem, Tile
from .weights import InFragments, Weights, as_matrix

_STEP = Name("step")  # counts along the whole depth
_BAND, _SPLIT = Name("band"), Name("split")
_SUMS = Name("sums"), Name("second_sums")  # for each right operand


class _Round(NamedTuple):
    """Writes one iteration of a warp's main loop, which loads several steps' operands and then multiplies them."""

    kernel: Kernel
    problem: Problem
    tile: Tile
    number: Expr
    rounds: Size
    load_steps: int
    finish: Finish
    statistics: RowStatistics | None

    @property
    def reach(self) -> int:
        """Returns the depth that the block's warps cover, which may be more than the operands have."""
        rounds = self.tile.rounds_and_load_steps(self.problem)[0]
        return self.tile.splits * rounds * self.load_steps * self.problem.unit.step_depth

    @property
    def first_row(self) -> Expr:
        return FIRST_ROW + _BAND * (16 * self.tile.m)

    def reader(self, name: str, matrix: Matrix) -> MatrixReader:
        return MatrixReader(self.kernel, name, matrix, self.reach, self.problem.unit.layout)

    @contextlib.contextmanager
    def each_load_step(self, own_depth: Expr | int = 0) -> Iterator[Expr]:
        """Opens a loop over the round's steps. `own_depth` is where a lane's elements start within a step."""
        with self.kernel.each("load_step", self.load_steps) as load_step:
            self.kernel.let(_STEP, (_SPLIT * self.rounds + self.number) * self.load_steps + load_step)
            self.kernel.let(FIRST_DEPTH, self.problem.unit.step_depth * _STEP + own_depth)
            yield load_step

    def await_operands(self) -> None:
        """Belongs as late as possible, since what comes before it is done while the previous kernel still runs."""
        self.kernel.await_operands()
        with self.kernel.when(self.number.equals(0)):
            self.finish.load()


class _Packed(NamedTuple):
    """Locates a lane's fragments of packed weights."""

    starts: Expr  # an array with the address of each one in the first step
    step_size: int  # in elements


def write_product(kernel: Kernel, product: Product, problem: Problem, tile: Tile, gpu: Gpu, first_block: int) -> None:
    unit, left, n = problem.unit, product.left, tile.n // len(product.rights)
    declare_tile(kernel, product.results[0], tile.rows, 8 * n, first_block)
    kernel.let(_SPLIT, WARP_NUMBER % tile.splits)
    first_row = kernel.let(_BAND, WARP_NUMBER // tile.splits) * (16 * tile.m)
    rights: list[Matrix | _Packed] = []
    for own, sums in zip(product.rights, _SUMS):
        kernel.filled("Sums", sums.text, tile.m, n, value=0)
        rights.append(_packed(kernel, own, product, problem, n) if own.are_packed else as_matrix(own.source, gpu))
    finish = Finish(kernel, product.results, tile.rows, 8 * n)
    statistics = RowStatistics(kernel, product.norm, 2 * tile.m) if product.norm else None
    rounds, load_steps = tile.rounds_and_load_steps(problem)
    count: Size = rounds
    if rounds > 1 and unit is not FLOAT_UNITS:
        prefetch(kernel, product, gpu, 8 * n, 0, problem.steps)
    if product.end:
        (right,) = rights
        assert isinstance(right, Matrix)
        kernel.await_operands()
        needed = kernel.needed(product.end, problem.depth)
        left, rights = left._replace(depth=needed), [right._replace(depth=needed)]
        count = kernel.let("rounds", maximum(rounded_up(needed, tile.splits * load_steps * unit.step_depth), 1))
    with kernel.loop("round", count, unroll=1) if product.end else kernel.unrolled("round", rounds, 1) as number:
        this_round = _Round(kernel, problem, tile, number, count, load_steps, finish, statistics)
        if unit is FLOAT_UNITS:
            assert isinstance(rights[0], Matrix)
            _with_floats(this_round, left, rights[0])
        else:
            _with_tensor_cores(this_round, left, rights, product.rights)
    partial = PartialSums(kernel, tile.splits, finish.rows, tile.columns, dtype=unit.sum_type)
    for side, own in enumerate(product.rights):
        if own.are_in_panels and unit is not FLOAT_UNITS and unit.layout.is_nvidias:
            partial.put(_SPLIT, _SUMS[side], tile.m, n, first_row, side * 8 * n)
            continue
        layout, in_a_row = unit.layout, 8 * n * unit.layout.groups // WARP
        with kernel.each("i", 16 * tile.m // layout.groups) as i:
            kernel.let(DOWN, first_row + layout.groups * i + layout.group)
            with kernel.when(DOWN < finish.rows):
                start = address_of(partial.array[_SPLIT][DOWN][side * 8 * n + layout.member * in_a_row])
                kernel.call("STORE", "Sum", in_a_row, start, layout.sum_at(_SUMS[side], i, VECTOR_LANE, n))
    if statistics:
        with kernel.each("i", 2 * tile.m) as i:
            statistics.put(i, WARP // MMA.groups, partial, _SPLIT, first_row + 8 * i + MMA.group)
    product.write(finish, partial)


def _packed(kernel: Kernel, columns: Columns, product: Product, problem: Problem, n: int) -> _Packed:
    """On NVIDIA's GPUs all tiles read the same panels of eight columns, so a lane's columns are eight apart."""
    weights, layout = columns.source, problem.unit.layout
    assert isinstance(weights, Weights)
    panel_n = 1 if layout.is_nvidias else n
    first = cast("const Right *", kernel.pointer(weights.encoded(InFragments(panel_n, layout))))
    panels, step_size = ceiling(weights.array.shape[1], 8 * panel_n), layout.step_depth * 8 * panel_n
    starts = kernel.array("const Right *", kernel.new_name("weights"), n)
    with kernel.each("j", n) as j:
        if layout.is_nvidias:
            own = kernel.let("own", minimum(FIRST_COLUMN + 8 * j + MMA.group, product.sizes[2] - 1), "unsigned")
            column = kernel.let("column", columns.at(own), "unsigned")
            panel, index = column // 8, column % 8 * 4 + MMA.member
        else:
            panel, index = FIRST_COLUMN // (8 * n), j * layout.packed_count + layout.packed_index
        of_panel = first + (BATCH * panels + panel) * f"{problem.steps * step_size}l"
        kernel.assign(starts[j], of_panel + index * layout.elements)
    return _Packed(starts, step_size)


def _with_tensor_cores(
    this_round: _Round, left: Matrix, rights: Sequence[Matrix | _Packed], chosen: Sequence[Columns]
) -> None:
    kernel, problem, load_steps = this_round.kernel, this_round.problem, this_round.load_steps
    m, n, statistics = this_round.tile.m, this_round.tile.n // len(rights), this_round.statistics
    layout, rows = problem.unit.layout, this_round.reader(kernel.new_name("left"), left)
    lefts = kernel.array("Fragment", "left", load_steps, 2 * m)
    columns = kernel.array("Fragment", "right", len(rights), load_steps, n)
    for side, right in enumerate(rights):
        if isinstance(right, _Packed):
            with this_round.each_load_step(layout.first_depth) as slot:
                own = columns[side][slot]
                with kernel.each("j", n) as j:
                    address = right.starts[j] + minimum(_STEP, problem.steps - 1) * right.step_size
                    kernel.assign(own[j], Call("LOAD_FRAGMENT", address))
                if this_round.reach > layout.step_depth * problem.steps:
                    with kernel.each("j", n) as j:
                        kernel.assign(own[j], Conditional(_STEP < problem.steps, own[j], NO_FRAGMENT))
        elif right.codes:
            with this_round.each_load_step(layout.first_depth) as slot, kernel.each("j", n) as j:
                column = chosen[side].at(FIRST_COLUMN + 8 * j + MMA.group)
                this_round.reader("codes", right).fragment(columns[side][slot][j], column, FIRST_DEPTH)
    if is_plain := left.is_plain:
        addresses = kernel.array("const void *", "addresses", load_steps, 2 * m)
        are_inside = kernel.array("flag", "are_inside", load_steps, 2 * m)
        with this_round.each_load_step(layout.first_depth) as slot:
            rows.locate_left_fragments(addresses[slot], are_inside[slot], m, this_round.first_row)
    this_round.await_operands()
    if statistics:
        with kernel.when(this_round.number.equals(0)), kernel.each("i", 2 * m) as i:
            statistics.start(i, rows, this_round.first_row + 8 * i + MMA.group)
    with this_round.each_load_step(layout.first_depth) as slot:
        if is_plain:
            with kernel.each("i", 2 * m) as i:
                kernel.assign(lefts[slot][i], Call("LOAD_FRAGMENT", addresses[slot][i]))
            with kernel.each("i", 2 * m) as i:
                kernel.assign(lefts[slot][i], Conditional(are_inside[slot][i], lefts[slot][i], left.filled_fragment))
        else:
            rows.left_fragments(lefts[slot], m, this_round.first_row)
        for side, right in enumerate(rights):
            if isinstance(right, Matrix) and not right.codes:
                reader = this_round.reader(kernel.new_name("right"), right)
                reader.right_fragments(columns[side][slot], n, chosen[side].at(FIRST_COLUMN))
    with kernel.each("load_step", load_steps) as slot:
        for side in range(len(rights)):
            kernel.add(MatrixStep(m, n, _SUMS[side], lefts[slot], columns[side][slot]))
        if statistics:
            with kernel.each("i", 2 * m if problem.rows > 8 else 1) as i:
                statistics.add(i, lefts[slot][i], are_inside[slot][i])


def _with_floats(this_round: _Round, left: Matrix, right: Matrix) -> None:
    """Has each lane read all that its own sums need, and multiply it alone."""
    kernel, (m, n, *_), load_steps = this_round.kernel, this_round.tile, this_round.load_steps
    depth = this_round.problem.unit.step_depth
    lefts = kernel.array("f32", "left", load_steps, 2 * m, depth)
    rights = kernel.array("f32", "right", load_steps, 2 * n, depth)
    this_round.await_operands()
    with this_round.each_load_step() as slot:
        this_round.reader("right", right).across_lines(rights[slot], 2 * n, depth, FIRST_COLUMN + MMA.member * (2 * n))
        with kernel.each("i", 2 * m) as i:
            this_round.reader("left", left).along_depth(lefts[slot][i], depth, this_round.first_row + 8 * i + MMA.group)
    with (
        kernel.each("load_step", load_steps) as slot,
        kernel.each("k", depth) as k,
        kernel.each("i", 2 * m) as i,
        kernel.each("j", 2 * n) as j,
    ):
        kernel.update(MMA.sum_at(_SUMS[0], i, j, n), "+=", lefts[slot][i][k] * rights[slot][j][k])
