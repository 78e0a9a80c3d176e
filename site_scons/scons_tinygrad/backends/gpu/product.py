"""The kernel behind MatMul and dense and grouped convolution: on tensor cores for halves, and plain for float32.

Lanes read their operands straight from global memory, not through shared memory. At a batch of one a product is over
before a pipeline would have filled, and what counts is how many loads are under way at once.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ...compiler.codegen.expr import (
    Call,
    Conditional,
    Expr,
    Name,
    Size,
    maximum,
    minimum,
    rounded_up,
)
from ...compiler.codegen.statements import (
    MatrixStep,
)
from ...compiler.ir import small_floats
from ...compiler.ir.dtypes import HALF, SMALL_FLOATS
from ...compiler.ir.expression import Operand
from ...compiler.ir.extents import Extent
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from . import tiles
from .fragments import FLOAT_UNITS, FRAGMENT, MMA, MatrixUnit
from .gpu import Gpu
from .kernel import Kernel
from .matrices import FIRST_DEPTH, NO_FRAGMENT, Matrix, MatrixReader
from .results import BAND, BATCH, FIRST_COLUMN, FIRST_ROW, SPLIT, SUMS, Finish, Results, declare_tile
from .tiles import Problem, Tile
from .weights import DepthMajor, InFragments, Weights

_STEP = Name("step")  # counts along the whole depth


class _Round(NamedTuple):
    """Writes one iteration of a warp's main loop, which loads several steps' operands and then multiplies them."""

    kernel: Kernel
    problem: Problem
    tile: Tile
    number: Expr
    rounds: Size
    load_steps: int
    finish: Finish

    @property
    def reach(self) -> int:
        """Returns the depth that the block's warps cover, which may be more than the operands have."""
        rounds = self.tile.rounds_and_load_steps(self.problem)[0]
        return self.tile.splits * rounds * self.load_steps * self.problem.unit.step_depth

    @property
    def first_row(self) -> Expr:
        return FIRST_ROW + BAND * (16 * self.tile.m)

    def reader(self, name: str, matrix: Matrix) -> MatrixReader:
        return MatrixReader(self.kernel, name, matrix, self.reach, self.problem.unit.layout)

    @contextlib.contextmanager
    def each_load_step(self, own_depth: Expr | int = 0) -> Iterator[Expr]:
        """Opens a loop over the round's steps. `own_depth` is where a lane's elements start within a step."""
        with self.kernel.each("load_step", self.load_steps) as load_step:
            self.kernel.let(_STEP, (SPLIT * self.rounds + self.number) * self.load_steps + load_step)
            self.kernel.let(FIRST_DEPTH, self.problem.unit.step_depth * _STEP + own_depth)
            yield load_step

    def await_operands(self) -> None:
        """Belongs as late as possible, since what comes before it is done while the previous kernel still runs."""
        self.kernel.await_operands()
        with self.kernel.when(self.number.equals(0)):
            self.finish.load()


def product(
    kind: str,
    results: Results,
    left: Matrix,
    right: Matrix | Weights,
    dtype: np.dtype,
    gpu: Gpu,
    end: Extent | None = None,
) -> KernelCall:
    """Multiplies operands of `dtype`, which is float16 or float32. The sums are float32, and stop at any `end`."""
    (batches, rows, columns), depth, unit = results.sizes, left.sizes[2], gpu.unit_for(dtype)
    problem = Problem(batches, rows, columns, depth, unit, _cost(left, unit), results.formula.work + 4)
    name = label(kind + unit.suffix, *[batches] * (batches > 1), rows, columns, depth)
    # Weights for the float units are laid out alike for every tile.
    n = right.panel_width if isinstance(right, Weights) and unit is not FLOAT_UNITS else None
    tile: Tile = gpu.choose(name, [own for own in tiles.candidates(problem, gpu) if own.n == (n or own.n)])
    kernel = Kernel(tile.threads)
    blocks = declare_tile(kernel, results, tile)
    operand = _stored(kernel, right, problem, tile) if isinstance(right, Weights) else right
    finish = Finish(kernel, results, tile, unit.layout)
    rounds, load_steps = tile.rounds_and_load_steps(problem)
    count: Size = rounds
    if end:
        assert isinstance(operand, Matrix)
        kernel.await_operands()
        needed = kernel.needed(end, depth)
        left, operand = left._replace(depth=needed), operand._replace(depth=needed)
        count = kernel.let("rounds", maximum(rounded_up(needed, tile.splits * load_steps * unit.step_depth), 1))
    with kernel.loop("round", count, unroll=1) if end else kernel.unrolled("round", rounds, 1) as number:
        this_round = _Round(kernel, problem, tile, number, count, load_steps, finish)
        if unit is FLOAT_UNITS:
            assert isinstance(operand, Matrix)
            _with_floats(this_round, left, operand)
        else:
            _with_tensor_cores(this_round, left, operand)
    finish.write()
    return kernel.finish(name, blocks, 2 * batches * rows * columns * depth, name)


def _cost(left: Matrix, unit: MatrixUnit) -> int:
    """Estimates the instructions that a lane takes to read its share of one row in one step."""
    count, testing = unit.load_width, 8 * bool(left.margins)
    if unit.dtype == HALF and left.is_plain:
        return 4 + testing
    loads = count // left.lanes_along_depth(count) if left.runs_along_depth else count
    return loads * (4 * len(left.formula.operands) + testing) + count * (left.formula.work + unit.conversion_cost)


def _stored(kernel: Kernel, weights: Weights, problem: Problem, tile: Tile) -> Matrix | Expr:
    """Encodes weights for the problem's unit. Returns a matrix, or a pointer to the block's packed fragments."""
    unit = problem.unit
    if weights.array.dtype in SMALL_FLOATS:
        view = weights.encoded(DepthMajor(unit.load_width))
        widened = small_floats.widened(Operand(view.dtype, 0), weights.array.dtype).convert(unit.dtype)
        return Matrix(Formula(widened, (view.permute((0, 2, 1)),)), (1, 1, 1))
    if unit is FLOAT_UNITS:
        view = weights.encoded(DepthMajor(unit.load_width))
        return Matrix(Formula.reading(view.permute((0, 2, 1)), unit.dtype), (1, 1, 1))
    packed = kernel.pointer(weights.encoded(InFragments(tile.n, unit.layout)))
    panel = BATCH * ceiling(problem.columns, tile.columns) + FIRST_COLUMN // tile.columns
    return kernel.let("weights", packed + panel * f"{problem.steps * unit.step_depth * tile.columns}l", "const f16 *")


def _with_tensor_cores(this_round: _Round, left: Matrix, right: Matrix | Expr) -> None:
    kernel, problem, (m, n, *_), load_steps = (
        this_round.kernel,
        this_round.problem,
        this_round.tile,
        this_round.load_steps,
    )
    layout, rows = problem.unit.layout, this_round.reader("left", left)
    lefts, rights = (
        kernel.array("Fragment", "left", load_steps, 2 * m),
        kernel.array("Fragment", "right", load_steps, n),
    )
    if isinstance(right, Expr):
        with this_round.each_load_step(layout.first_depth) as slot:
            with kernel.each("j", n) as j:
                index = (minimum(_STEP, problem.steps - 1) * n + j) * layout.packed_count + layout.packed_index
                kernel.assign(rights[slot][j], Call("LOAD_FRAGMENT", right + index * FRAGMENT))
            if this_round.reach > layout.step_depth * problem.steps:
                with kernel.each("j", n) as j:
                    kernel.assign(rights[slot][j], Conditional(_STEP < problem.steps, rights[slot][j], NO_FRAGMENT))
    if is_plain := left.is_plain:
        addresses = kernel.array("const f16 *", "addresses", load_steps, 2 * m)
        are_inside = kernel.array("flag", "are_inside", load_steps, 2 * m)
        with this_round.each_load_step(layout.first_depth) as slot:
            rows.locate_left_fragments(addresses[slot], are_inside[slot], m, this_round.first_row)
    this_round.await_operands()
    with this_round.each_load_step(layout.first_depth) as slot:
        if is_plain:
            with kernel.each("i", 2 * m) as i:
                kernel.assign(lefts[slot][i], Call("LOAD_FRAGMENT", addresses[slot][i]))
            with kernel.each("i", 2 * m) as i:
                kernel.assign(lefts[slot][i], Conditional(are_inside[slot][i], lefts[slot][i], NO_FRAGMENT))
        else:
            rows.left_fragments(lefts[slot], m, this_round.first_row)
        if isinstance(right, Matrix):
            this_round.reader("right", right).right_fragments(rights[slot], n, FIRST_COLUMN)
    with kernel.each("load_step", load_steps) as slot:
        kernel.add(MatrixStep(m, n, SUMS, lefts[slot], rights[slot]))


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
        kernel.update(MMA.sum_at(SUMS, i, j, n), "+=", lefts[slot][i][k] * rights[slot][j][k])
