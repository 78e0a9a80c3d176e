"""How a matrix product is cut up among OpenCL's work items, and a guess at which way is fastest."""

import functools
import itertools
from typing import NamedTuple

from ....compiler.plan.calls import ceiling
from ....families import Family
from ..occupancy import slowest
from .gpu import OpenClGpu
from .kernel import PIXEL

_ROWS, _COLUMNS, _SPLITS = (1, 2, 3, 4, 5, 6, 8), (4, 8), (1, 2, 4, 8, 16, 32, 64)
_MOST_LOCAL_BYTES = 16 << 10  # half of what every device has
_FOR_INDICES = 3  # registers
_LANES, _REGISTERS, _MOST_RESIDENT = 128, 12288, 1024  # of a multiprocessor, whose registers are vectors here too
_LATENCY = 300  # cycles of a load, and of a barrier


class Problem(NamedTuple):
    batches: int
    rows: int
    columns: int
    depth: int
    step: int  # how much of the depth one iteration covers
    # For one row or one vector of columns, in one iteration:
    left_loads: int
    left_work: int
    right_loads: int
    right_work: int
    finish_work: int  # for each result
    can_split: bool


class Tile(NamedTuple):
    """Gives a work item so many rows and columns. `splits` of them, in a workgroup of `threads`, share the depth."""

    rows: int
    columns: int
    splits: int
    threads: int

    def _loaded(self, problem: Problem) -> tuple[int, int]:
        """Returns the registers that an iteration's left and right operands fill."""
        return self.rows * ceiling(problem.step, PIXEL), problem.step * self.columns // PIXEL

    def registers(self, problem: Problem) -> int:
        """Counts the sums, the left operands of an iteration, and the right ones of one place along the depth."""
        return (self.rows + 1) * self.columns // PIXEL + self._loaded(problem)[0] + _FOR_INDICES

    def unrolled(self, problem: Problem, family: Family) -> int:
        """Returns how many iterations have room to load their operands together."""
        spare = family.registers - self.rows * self.columns // PIXEL - _FOR_INDICES
        return max(count for count in (1, 2, 4) if count == 1 or count * sum(self._loaded(problem)) <= spare)

    def fits(self, problem: Problem, family: Family, most_together: int) -> bool:
        is_smallest = (self.rows, self.columns) == (1, PIXEL)
        has_room = self.registers(problem) <= family.registers and self.rows <= problem.rows
        if not (is_smallest or (has_room and self.columns - PIXEL < problem.columns)):
            return False
        return self.splits == 1 or (
            problem.can_split
            and PIXEL * self.splits <= self.threads <= most_together  # so that neighbours still load whole lines
            and 2 * self.splits * problem.step <= problem.depth
            and 4 * self.rows * self.columns * self.threads <= _MOST_LOCAL_BYTES
        )

    def cycles(self, problem: Problem, family: Family) -> float:
        """Estimates the cycles of the busiest multiprocessor, which its arithmetic, loads or waits may limit."""
        tiles = problem.batches * ceiling(problem.rows, self.rows) * ceiling(problem.columns, self.columns)
        items = ceiling(tiles * self.splits, self.threads * family.multiprocessors) * self.threads
        iterations, vectors = ceiling(problem.depth, problem.step * self.splits), self.columns // PIXEL
        results, is_split = self.rows * self.columns, self.splits > 1
        loads = self.rows * problem.left_loads + vectors * problem.right_loads
        work = problem.step * results + self.rows * problem.left_work + vectors * problem.right_work + 2 * loads
        finishing = ceiling(results, self.splits) * problem.finish_work + is_split * (4 * results + 8 * self.splits)
        instructions = iterations * (work + 4 + 8 * is_split) + finishing + 8 * self.rows + 30
        # A larger workgroup finds more of its operands in the cache.
        fetching = iterations * loads * family.load_cost * (1 + 4 / self.threads)
        waves = ceiling(items, min(_REGISTERS // self.registers(problem), _MOST_RESIDENT))
        waiting = (ceiling(iterations, self.unrolled(problem, family)) + 2 + is_split) * _LATENCY + 2 * instructions
        return slowest(items * instructions / _LANES, items * fetching / _LANES, waves * waiting)


def candidates(problem: Problem, gpu: OpenClGpu) -> list[Tile]:
    """Returns the tiles that fit, the most promising first."""
    return _ranked(problem, gpu.family, gpu.most_threads, tuple(gpu.tuned_threads))


@functools.lru_cache(maxsize=256)
def _ranked(problem: Problem, family: Family, most_together: int, workgroups: tuple[int, ...]) -> list[Tile]:
    tiles = map(Tile._make, itertools.product(_ROWS, _COLUMNS, _SPLITS, workgroups))
    fitting = (tile for tile in tiles if tile.fits(problem, family, most_together))
    return sorted(fitting, key=lambda tile: tile.cycles(problem, family))
