"""How a matrix product is cut up among blocks and warps, and a guess at which way is fastest."""

import itertools
import math
from dataclasses import dataclass

from ...compiler.plan.calls import ceiling
from .gpu import MOST_SHARED_BYTES, MOST_THREADS, WARP, Gpu
from .seating import MMA, Seating

ROW_PADDING = 4  # floats after each row of sums in shared memory, which spread the rows over its banks
_REGISTERS = 65536  # of a multiprocessor


@dataclass(frozen=True)
class Problem:
    batches: int
    rows: int
    columns: int
    depth: int
    in_halves: bool
    left_cost: int  # instructions for a lane's share of one row in one step
    finish_cost: int  # for each result
    seating: Seating = MMA

    @property
    def step_depth(self) -> int:
        return self.seating.step_depth if self.in_halves else 4

    @property
    def steps(self) -> int:
        return ceiling(self.depth, self.step_depth)


@dataclass(frozen=True)
class Tile:
    """A warp has 16 m rows and 8 n columns. A block has bands of rows, each with warps that share out the depth."""

    m: int
    n: int
    bands: int
    shares: int

    @property
    def rows(self) -> int:
        return 16 * self.m * self.bands

    @property
    def columns(self) -> int:
        return 8 * self.n

    @property
    def threads(self) -> int:
        return WARP * self.bands * self.shares

    def blocks(self, problem: Problem) -> int:
        return problem.batches * ceiling(problem.rows, self.rows) * ceiling(problem.columns, self.columns)

    def rounds_and_turns(self, problem: Problem) -> tuple[int, int]:
        """A warp loads the operands of a round's steps all at once, as far as its registers go."""
        steps = ceiling(problem.steps, self.shares)
        spare = min(_REGISTERS // self.threads, 168) - 32 - 4 * self.m * self.n
        at_once = max(spare // self._step_registers(problem), 1) if problem.left_cost < 32 else 1
        rounds = ceiling(steps, min(at_once, 8))
        return rounds, ceiling(steps, rounds)

    def _step_registers(self, problem: Problem) -> int:
        return 8 * self.m + (4 if problem.in_halves else 8) * self.n

    def fits(self, problem: Problem) -> bool:
        shared_bytes = 4 * self.shares * min(self.rows, problem.rows) * (self.columns + ROW_PADDING)
        all_work = (self.shares - 1) * math.prod(self.rounds_and_turns(problem)) < problem.steps
        seats = problem.seating.seats
        is_needed = self.rows // 2 < max(problem.rows, 9) and self.columns // 2 < max(problem.columns, seats // 2 + 1)
        is_small = self.threads <= MOST_THREADS and self.m * self.n <= 16 and (problem.in_halves or self.n <= 4)
        return shared_bytes <= MOST_SHARED_BYTES and all_work and is_needed and is_small and self.columns >= seats

    def cycles(self, problem: Problem, gpu: Gpu) -> float:
        """Of the busiest multiprocessor."""
        (rounds, turns), warps = self.rounds_and_turns(problem), self.threads // WARP
        blocks, rows = ceiling(self.blocks(problem), gpu.multiprocessors), min(self.rows, problem.rows)
        registers = 32 + 4 * self.m * self.n + turns * self._step_registers(problem)
        waves = ceiling(blocks, max(min(_REGISTERS // (registers * self.threads), 16), 1))
        of_a_step = 2 * self.m * problem.left_cost + 2 * self.n + (4 if problem.in_halves else 16) * self.m * self.n
        finishing = rows * self.columns / self.threads * (problem.finish_cost + 2 * self.shares)
        of_a_warp = rounds * turns * of_a_step + finishing + 4 * self.m * self.n + 80
        fetched = blocks * (rows + self.columns) * problem.depth * (2 if problem.in_halves else 4)
        return 300 * waves * (rounds + 1) + of_a_warp * (2 * waves + blocks * warps / 4) + 24 * blocks + fetched / 64


def candidates(problem: Problem, gpu: Gpu) -> list[Tile]:
    """From the most promising on."""
    every = itertools.starmap(
        Tile, itertools.product((1, 2, 4), (1, 2, 4, 8), (1, 2, 4), (1, 2, 3, 4, 6, 8, 9, 12, 16))
    )
    return sorted((tile for tile in every if tile.fits(problem)), key=lambda tile: tile.cycles(problem, gpu))
