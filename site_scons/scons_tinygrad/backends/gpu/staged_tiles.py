"""How a staged product is cut up among blocks and warps, and a guess at how long each way takes."""

import itertools
from typing import NamedTuple

from ...compiler.plan.calls import ceiling
from .gpu import MOST_IN_A_CLUSTER, Gpu
from .kernel import WARP
from .occupancy import load_of, resident_blocks, slowest
from .staging import LINE_BYTES, PADDING
from .tiles import MOST_PLAIN_COST, Problem

_FEW_RESULTS = 2500  # on each multiprocessor. A shallow product with no more is faster without a pipeline
_MANY_BANDS, _STEPS_FOR_MANY_BANDS = 16, 16  # so large a block is slow to start and to finish
_SCHEDULERS = 4  # of warps, in a multiprocessor
_LARGE_WEIGHT_BYTES = 16 << 20


class StagedTile(NamedTuple):
    """Gives a warp 16 m rows and 8 n columns. A block has `bands` of warps down and `across` beside each other.

    The `splits` blocks of a cluster share the depth.
    """

    m: int
    n: int
    bands: int
    across: int
    stages: int
    splits: int

    @property
    def rows(self) -> int:
        return 16 * self.m * self.bands

    @property
    def columns(self) -> int:
        return 8 * self.n * self.across

    @property
    def threads(self) -> int:
        return WARP * self.bands * self.across

    @property
    def stage_bytes(self) -> int:
        return (self.rows + self.columns) * LINE_BYTES

    def steps(self, depth_bytes: int) -> int:
        return ceiling(depth_bytes, LINE_BYTES * self.splits)

    def ahead(self, depth_bytes: int, gpu: Gpu) -> int:
        """Returns how many stages are being filled at a time. A warpgroup still reads the stage before the current."""
        steps = self.steps(depth_bytes)
        return steps if steps <= self.stages else self.stages - 1 - gpu.has_warpgroups

    def blocks(self, problem: Problem) -> int:
        return problem.batches * ceiling(problem.rows, self.rows) * problem.tiles_across(self.columns) * self.splits

    def resident(self, problem: Problem, gpu: Gpu) -> int:
        shared = max(self.stages * self.stage_bytes, 4 * min(self.rows, problem.rows) * (self.columns + PADDING))
        operands = 0 if gpu.has_warpgroups else 4 * (self.m + self.n)
        return resident_blocks(self.threads, max(4 * self.m * self.n + operands + 40, 80), shared, gpu.shared_bytes)

    def fits(self, problem: Problem, gpu: Gpu) -> bool:
        steps, is_shallow = self.steps(problem.depth_bytes), problem.depth_bytes <= 2 * LINE_BYTES
        return (
            problem.rows > 16
            and not (is_shallow and problem.rows * problem.columns <= _FEW_RESULTS * gpu.multiprocessors)
            and self.rows < max(2 * problem.rows, 65)
            and self.threads * self.splits <= MOST_IN_A_CLUSTER
            and self.columns < 2 * max(problem.columns, 17)
            and (self.splits - 1) * steps * LINE_BYTES < problem.depth_bytes  # no block is idle
            and self.stages <= steps
            and (self.bands < _MANY_BANDS or steps >= _STEPS_FOR_MANY_BANDS)
            and self.ahead(problem.depth_bytes, gpu) >= min(steps, 1)
            and self.resident(problem, gpu) > 0
        )

    def cycles(self, problem: Problem, gpu: Gpu) -> float:
        """Estimates the cycles that the busiest multiprocessor takes."""
        load, warps = load_of(self.blocks(problem), self.splits, self.resident(problem, gpu), gpu), self.threads // WARP
        rows, costs = min(self.rows, problem.rows), _COSTS
        left_cost, lines = problem.left_cost + costs.statistics * problem.has_norm, rows + self.columns
        copying = rows * left_cost + self.columns * problem.right_cost
        if gpu.has_warpgroups:
            multiplying, read = self.rows * self.columns * costs.wgmma, warps / 4 * (64 + 8 * self.n)
        else:
            multiplying, read = self.rows * self.columns * costs.mma, warps * (16 * self.m + 8 * self.n)
        is_fetched_ahead = max(problem.left_cost, problem.right_cost) <= MOST_PLAIN_COST
        waiting = costs.latency / (self.ahead(problem.depth_bytes, gpu) if is_fetched_ahead else 1)
        step = slowest(
            load.blocks * multiplying,
            load.blocks * (read + lines) * costs.shared_line,
            load.blocks * copying * costs.copy,
            load.average * lines * costs.global_line,
            load.waves * (waiting + costs.step + copying / warps * costs.copy_alone),
        )
        if not gpu.has_warpgroups and load.blocks * warps <= _SCHEDULERS:
            step *= costs.lone_warp
        results, parts = rows * self.columns / self.splits, self.splits * (self.splits > 1)
        of_a_result = problem.finish_cost + costs.result + costs.part * parts
        finishing = results * of_a_result * (load.blocks * costs.finish + load.waves / warps * costs.finish_alone)
        starting = load.waves * (costs.wave + costs.cluster * bool(parts)) + costs.block * load.blocks + costs.launch
        weight_bytes = problem.columns * problem.depth_bytes
        reading = weight_bytes * costs.weight / gpu.multiprocessors
        whole = slowest(self.steps(problem.depth_bytes) * step + finishing, reading) + starting
        if gpu.has_warpgroups and weight_bytes >= _LARGE_WEIGHT_BYTES:
            return whole * (1 + costs.wide * (self.columns / (self.rows + self.columns) - 0.5))
        return whole


class _Costs(NamedTuple):
    """Fitted to the times of many tiles of many products on an H200."""

    wgmma: float = 0.014  # for each result in a step
    mma: float = 0.082
    shared_line: float = 1  # that is read or written
    global_line: float = 2.7
    copy: float = 0.18  # for each instruction that a line takes
    copy_alone: float = 0.61  # likewise, where a warp has nothing to take turns with
    statistics: float = 32  # instructions for a line, if a norm is folded in
    weight: float = 0.095  # for each byte that a multiprocessor reads from the GPU's memory
    latency: float = 690
    step: float = 110
    lone_warp: float = 1.25  # times as long, where no other warp multiplies while this one reads its operands
    result: float = 14  # instructions beyond the formula's
    part: float = 16  # likewise, for each block that it is read from
    finish: float = 0.0057  # for each of those instructions
    finish_alone: float = 0.039
    block: float = 100
    wave: float = 53
    cluster: float = 1600
    launch: float = 1500
    wide: float = 0.15  # for the share of the lines that are large weights, which on an H100 cost more than the others


_COSTS = _Costs()
_OF_WARPGROUPS = [(1, n, bands, 1) for n in (4, 8, 12, 16, 20, 24, 32) for bands in (4, 8, 12, 16)]
_OF_WARPS = [
    (2, 4, 2, 1),
    (2, 4, 2, 2),
    (2, 4, 4, 1),
    (4, 4, 2, 2),
    (4, 8, 2, 2),
    (4, 4, 2, 4),
    (4, 8, 2, 4),
    (4, 8, 4, 2),
]
_MOST_STAGES = 12


def candidates(problem: Problem, gpu: Gpu) -> list[StagedTile]:
    """Of the tiles that differ only in their stages, keeps the deepest for each number of resident blocks."""
    shapes, found = _OF_WARPGROUPS if gpu.has_warpgroups else _OF_WARPS, dict[tuple[object, ...], StagedTile]()
    for shape, splits in itertools.product(shapes, (1, 2, 3, 4, 6) if gpu.has_clusters else (1,)):
        for tile in (StagedTile(*shape, stages, splits) for stages in range(1, _MOST_STAGES + 1)):
            if tile.fits(problem, gpu):
                found[shape, splits, min(tile.resident(problem, gpu), 4)] = tile
    return list(found.values())
