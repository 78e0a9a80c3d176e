"""The kernel behind MatMul and dense and grouped convolution: on tensor cores for halves, and plain for float32.

Lanes read their operands straight from memory, with no stop in the block's own. At a batch of one a product is over
before a pipeline would have filled, and what counts is how many loads are under way at once.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass

import numpy as np

from ...compiler.ir.dtypes import FLOAT
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from . import tiles
from .gpu import Gpu
from .kernel import Kernel
from .matrices import Matrix, locate_left, read_across_lines, read_along_depth, read_left, read_right
from .results import Finish, Results, declare_tile
from .seating import FRAGMENT, MMA, Seating
from .tiles import Problem, Tile


@dataclass(frozen=True)
class Weights:
    array: np.ndarray  # (stack, columns, depth...)
    stored: Callable[[Hashable, Callable[[], np.ndarray]], View]  # keeps one copy of each arrangement

    def padded(self, columns: int, depth: int) -> np.ndarray:
        """To multiples of these."""
        matrices = self.array.reshape(*self.array.shape[:2], -1)
        return np.pad(matrices, ((0, 0), (0, -matrices.shape[1] % columns), (0, -matrices.shape[2] % depth)))

    def in_fragments(self, n: int, seating: Seating) -> np.ndarray:
        """(stack, tile, step, a lane's column, its fragment, seat, part, half), the order in which warps read them."""
        padded, seats, fragments = self.padded(8 * n, seating.step_depth), seating.seats, seating.fragments
        depth = padded.shape[2] // seating.step_depth, seating.packed_places // seats, fragments, FRAGMENT
        return padded.reshape(len(padded), -1, seats, n // fragments, *depth).transpose(0, 1, 4, 3, 6, 2, 5, 7)


@dataclass(frozen=True)
class _Round:
    """The steps whose operands a warp loads at once."""

    kernel: Kernel
    problem: Problem
    tile: Tile
    rounds: int
    turns: int
    finish: Finish

    @property
    def reach(self) -> int:
        """The depth that the block's warps cover, which may be more than there is."""
        return self.tile.shares * self.rounds * self.turns * self.problem.step_depth

    @property
    def first_row(self) -> str:
        return f"first_row + band * {16 * self.tile.m}"

    @contextlib.contextmanager
    def each_turn(self) -> Iterator[None]:
        with self.kernel.block(f"EACH(turn, {self.turns})"):
            own = f" + {self.problem.seating.first_depth}" * self.problem.in_halves
            step = f"(share * {self.rounds} + round) * {self.turns} + turn"
            self.kernel.add(f"int step = {step}, first_depth = {self.problem.step_depth} * step{own};")
            yield

    def await_operands(self) -> None:
        """As late as can be: what comes before it is done while the last kernel still runs."""
        self.kernel.add("AWAIT_OPERANDS();")
        with self.kernel.block("if (round == 0)"):
            self.finish.load()


def product(
    kind: str, results: Results, left: Matrix, right: Matrix | Weights, gpu: Gpu, *, in_halves: bool
) -> KernelCall:
    (batches, rows, columns), depth = results.sizes, left.sizes[2]
    seating = gpu.seating if in_halves else MMA
    problem = Problem(
        batches, rows, columns, depth, in_halves, _cost(left, in_halves), results.formula.work + 4, seating
    )
    name = label(kind if in_halves else f"{kind}32", *[batches] * (batches > 1), rows, columns, depth)
    tile: Tile = gpu.choose(name, tiles.candidates(problem, gpu))
    kernel = Kernel(tile.threads)
    blocks = declare_tile(kernel, results, tile)
    if isinstance(right, Weights) and in_halves:
        _declare_weights(kernel, right, problem, tile)
    finish = Finish(kernel, results, tile, seating)
    rounds, turns = tile.rounds_and_turns(problem)
    with kernel.loop("round", rounds, 1):
        walk = _Round(kernel, problem, tile, rounds, turns, finish)
        if in_halves:
            _with_tensor_cores(walk, left, right if isinstance(right, Matrix) else None)
        else:
            _with_floats(walk, left, right if isinstance(right, Matrix) else _by_depth(right))
    finish.write()
    return kernel.finish(name, blocks, 2 * batches * rows * columns * depth, name)


def _cost(left: Matrix, in_halves: bool) -> int:
    count, testing = FRAGMENT if in_halves else 4, 8 * bool(left.margins)
    if in_halves and left.is_plain:
        return 4 + testing
    loads = count // left.lanes_along_depth(count) if left.runs_along_depth else count
    return loads * (4 * len(left.formula.operands) + testing) + count * (left.formula.work + in_halves)


def _declare_weights(kernel: Kernel, weights: Weights, problem: Problem, tile: Tile) -> None:
    view = weights.stored(("fragments", tile.n), lambda: weights.in_fragments(tile.n, problem.seating))
    each, across = problem.steps * problem.step_depth * tile.columns, ceiling(problem.columns, tile.columns)
    kernel.add(
        f"const f16 *weights = {kernel.pointer(view)} + (batch * {across} + first_column / {tile.columns}) * {each}l;"
    )


def _by_depth(weights: Weights) -> Matrix:
    view = weights.stored("by depth", lambda: weights.padded(4, 1).transpose(0, 2, 1))
    return Matrix(Formula.reading(view.permute((0, 2, 1)), FLOAT), (1, 1, 1))


def _with_tensor_cores(walk: _Round, left: Matrix, right: Matrix | None) -> None:
    """Without a right operand, it reads the packed weights."""
    kernel, m, n, turns, steps = walk.kernel, walk.tile.m, walk.tile.n, walk.turns, walk.problem.steps
    seating = walk.problem.seating
    kernel.add(f"Fragment left[{turns}][{2 * m}], right[{turns}][{n}];")
    if not right:
        with walk.each_turn():
            place = f"(MIN(step, {steps - 1}) * {n} + j) * {seating.packed_places} + {seating.packed_place}"
            kernel.add(f"EACH(j, {n}) right[turn][j] = LOAD_FRAGMENT(weights + ({place}) * {FRAGMENT});")
            if walk.reach > seating.step_depth * steps:
                kernel.add(f"EACH(j, {n}) right[turn][j] = step < {steps} ? right[turn][j] : (Fragment)0;")
    if left.is_plain:
        kernel.add(f"const f16 *places[{turns}][{2 * m}];", f"flag are_inside[{turns}][{2 * m}];")
        with walk.each_turn():
            locate_left(kernel, left, "turn", m, walk.first_row, walk.reach, seating)
    walk.await_operands()
    with walk.each_turn():
        if left.is_plain:
            kernel.add(
                f"EACH(i, {2 * m}) left[turn][i] = LOAD_FRAGMENT(places[turn][i]);",
                f"EACH(i, {2 * m}) left[turn][i] = are_inside[turn][i] ? left[turn][i] : (Fragment)0;",
            )
        else:
            read_left(kernel, "left", left, "left[turn]", m, walk.first_row, walk.reach, seating)
        if right:
            read_right(kernel, "right", right, "right[turn]", n, "first_column", walk.reach, seating)
    kernel.add(f"EACH(turn, {turns}) MATRIX_STEP({m}, {n}, sums, left[turn], right[turn]);")


def _with_floats(walk: _Round, left: Matrix, right: Matrix) -> None:
    """A lane has the sums that it would have on NVIDIA's tensor cores, and reads all that they need itself."""
    kernel, m, n, turns, deep = walk.kernel, walk.tile.m, walk.tile.n, walk.turns, walk.problem.step_depth
    kernel.add(f"f32 left[{turns}][{2 * m}][{deep}], right[{turns}][{2 * n}][{deep}];")
    walk.await_operands()
    with walk.each_turn():
        own_column, own_row = f"first_column + LANE % 4 * {2 * n}", f"{walk.first_row} + 8 * i + LANE / 4"
        read_across_lines(kernel, "right", right, "right[turn]", 2 * n, deep, own_column, walk.reach)
        with kernel.block(f"EACH(i, {2 * m})"):
            read_along_depth(kernel, "left", left, "left[turn][i]", deep, own_row, walk.reach)
    kernel.add(
        f"EACH(turn, {turns}) EACH(k, {deep}) EACH(i, {2 * m}) EACH(j, {2 * n})",
        f"    sums[i / 2][j % {n}][i % 2 * 2 + j / {n}] += left[turn][i][k] * right[turn][j][k];",
    )
