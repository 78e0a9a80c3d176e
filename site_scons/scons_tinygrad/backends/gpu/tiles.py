"""How a matrix product is cut up among blocks and warps, and a guess at which way is fastest."""

import itertools
import math
from typing import NamedTuple

from ...compiler.plan.calls import ceiling
from .fragments import MatrixUnit
from .gpu import MOST_THREADS, Gpu
from .kernel import MOST_SHARED_BYTES, WARP
from .results import NOTES

MOST_PLAIN_COST = 12  # of an operand whose fragments are single loads
_REGISTERS = 65536  # of a multiprocessor


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int  # the length of the reduction axis
    unit: MatrixUnit
    left_cost: int  # instructions for a lane's share of one row in one step
    finish_cost: int  # for each result
    right_cost: int = 4  # as for the left
    widths: tuple[int, ...] = ()  # the columns of each of the products that share the launch
    has_norm: bool = False  # it finds the statistics of the left operand's rows too
    has_pairs: bool = False  # a product has two right operands, and each takes half of a tile's columns

    def tiles_across(self, columns: int) -> int:
        return sum(ceiling(width, columns) for width in self.widths or [self.columns])

    @property
    def depth_bytes(self) -> int:
        return self.depth * self.unit.dtype.itemsize

    @property
    def steps(self) -> int:
        return ceiling(self.depth, self.unit.step_depth)


class Tile(NamedTuple):
    """Gives a warp 16 m rows and 8 n columns. A block has `bands` of rows, and `splits` warps share a band's depth."""

    m: int
    n: int
    bands: int
    splits: int

    @property
    def rows(self) -> int:
        return 16 * self.m * self.bands

    @property
    def columns(self) -> int:
        return 8 * self.n

    @property
    def threads(self) -> int:
        return WARP * self.bands * self.splits

    def blocks(self, problem: Problem) -> int:
        return problem.batches * ceiling(problem.rows, self.rows) * problem.tiles_across(self.columns)

    def rounds_and_load_steps(self, problem: Problem) -> tuple[int, int]:
        """Returns a warp's rounds, and the steps whose operands it loads at once in each: as many as registers hold."""
        steps = ceiling(problem.steps, self.splits)
        spare = min(_REGISTERS // self.threads, 168) - 32 - 4 * self.m * self.n
        at_once = max(spare // self._step_registers(problem), 1) if problem.left_cost < 32 else 1
        rounds = ceiling(steps, min(at_once, 8))
        return rounds, ceiling(steps, rounds)

    def _step_registers(self, problem: Problem) -> int:
        return 8 * self.m + problem.unit.right_registers * self.n

    def fits(self, problem: Problem) -> bool:
        groups = problem.unit.layout.groups
        narrowest = groups * (1 + problem.has_pairs)
        return (
            self.rows // 2 < max(problem.rows, 9)
            and narrowest <= self.columns < 2 * max(problem.columns, narrowest // 2 + 1)
            and self.n <= problem.unit.most_n
            and 4 * self.splits * min(self.rows, problem.rows) * (self.columns + NOTES) <= MOST_SHARED_BYTES
            and (self.splits - 1) * math.prod(self.rounds_and_load_steps(problem)) < problem.steps  # no warp is idle
        )

    def cycles(self, problem: Problem, gpu: Gpu) -> float:
        """Estimates the cycles that the busiest multiprocessor takes, with the launch."""
        (rounds, load_steps), warps = self.rounds_and_load_steps(problem), self.threads // WARP
        blocks, rows = ceiling(self.blocks(problem), gpu.multiprocessors), min(self.rows, problem.rows)
        registers = 32 + 4 * self.m * self.n + load_steps * self._step_registers(problem)
        waves = ceiling(blocks, max(min(_REGISTERS // (registers * self.threads), 16), 1))
        of_a_step = 2 * self.m * problem.left_cost + 2 * self.n + problem.unit.instructions * self.m * self.n
        finishing = rows * self.columns / self.threads * (problem.finish_cost + 2 * self.splits)
        of_a_warp = rounds * load_steps * of_a_step + finishing + 4 * self.m * self.n + 80
        fetched = blocks * (rows + self.columns) * problem.depth_bytes
        work = 300 * waves * (rounds + 1) + of_a_warp * (2 * waves + blocks * warps / 4) + 24 * blocks + fetched / 64
        return 0.8 * work + 2100 + 1500 * problem.has_norm  # as timed beside staged tiles


_TILES = [
    tile
    for tile in map(Tile._make, itertools.product((1, 2, 4), (1, 2, 4, 8), (1, 2, 4), (1, 2, 3, 4, 6, 8, 9, 12, 16)))
    if tile.threads <= MOST_THREADS and tile.m * tile.n <= 16
]


def candidates(problem: Problem, gpu: Gpu) -> list[Tile]:
    """Returns the tiles that fit, the most promising first."""
    return sorted((tile for tile in _TILES if tile.fits(problem)), key=lambda tile: tile.cycles(problem, gpu))
