"""How attention is cut up among blocks and warps, and a guess at which way is fastest."""

import functools
import itertools
from typing import NamedTuple

from ...compiler.plan.calls import ceiling
from .gpu import MOST_IN_A_CLUSTER, Gpu
from .kernel import WARP
from .occupancy import load_of, resident_blocks, slowest
from .staging import LINE_BYTES, PADDING, PANEL_DEPTH

DEEPEST_HEAD = 512  # for which every GPU has a tile


class Heads(NamedTuple):
    batches: int
    rows: int
    keys: int
    depth: int
    columns: int
    score_cost: int  # instructions for each score, beyond the softmax
    has_length: bool  # a call may have fewer keys


class AttentionTile(NamedTuple):
    """Gives a warp 16 queries and 8 n keys at a time, and a block 8 `width` of the values' columns.

    A block has `bands` of warps with different queries, and `across` with different keys. The `splits` blocks of a
    cluster share the keys too.
    """

    n: int
    width: int
    bands: int
    across: int
    stages: int
    splits: int

    @property
    def rows(self) -> int:
        return 16 * self.bands

    @property
    def keys(self) -> int:
        return 8 * self.n * self.across

    @property
    def threads(self) -> int:
        return WARP * self.bands * self.across

    def uses_warpgroups(self, gpu: Gpu) -> bool:
        return gpu.has_warpgroups and self.bands % 4 == 0

    def steps(self, heads: Heads) -> int:
        return ceiling(heads.keys, self.keys * self.splits)

    def ahead(self, heads: Heads) -> int:
        """Returns how many stages are being filled at a time."""
        return min(self.steps(heads), self.stages) if self.steps(heads) <= self.stages else self.stages - 1

    def query_bytes(self, heads: Heads) -> int:
        return ceiling(heads.depth, PANEL_DEPTH) * self.rows * LINE_BYTES

    def stage_bytes(self, heads: Heads) -> int:
        return (ceiling(heads.depth, PANEL_DEPTH) + ceiling(8 * self.width, PANEL_DEPTH)) * self.keys * LINE_BYTES

    def blocks(self, heads: Heads) -> int:
        return heads.batches * ceiling(heads.rows, self.rows) * ceiling(heads.columns, 8 * self.width) * self.splits

    def resident(self, heads: Heads, gpu: Gpu) -> int:
        sums = 4 * self.across * min(self.rows, heads.rows) * (8 * self.width + PADDING)
        shared = max(self.query_bytes(heads) + self.stages * self.stage_bytes(heads), sums)
        registers = 4 * self.width + (6 + 2 * (heads.score_cost > 3)) * self.n + 48
        return resident_blocks(self.threads, registers, shared, gpu.shared_bytes)

    def fits(self, heads: Heads, gpu: Gpu) -> bool:
        steps = self.steps(heads)
        return (
            (self.rows == 16 or self.rows < 2 * heads.rows)
            and (self.keys == 32 or self.keys < 2 * heads.keys)
            and (self.splits - 1) * steps * self.keys < heads.keys  # no block is idle
            and 8 * self.keys % self.threads == 0  # all threads copy equally many of their fragments
            and min(steps, 2) <= self.stages <= steps
            and self.threads * self.splits <= MOST_IN_A_CLUSTER
            and self.resident(heads, gpu) > 0
        )

    def cycles(self, heads: Heads, gpu: Gpu) -> float:
        """Estimates the cycles that the busiest multiprocessor takes."""
        load, warps = load_of(self.blocks(heads), self.splits, self.resident(heads, gpu), gpu), self.threads // WARP
        costs, length = _COSTS, heads.depth + 8 * self.width
        multiplying = self.n * length * (costs.wgmma if self.uses_warpgroups(gpu) else costs.mma)
        weighing = self.n * (costs.score + costs.scoring * heads.score_cost) + costs.step
        lines = self.stage_bytes(heads) / LINE_BYTES
        of_a_warp = multiplying + weighing + lines / warps * costs.copy
        step = slowest(
            load.blocks * warps / 4 * of_a_warp,
            load.average * lines * costs.global_line,
            load.waves * (of_a_warp * (costs.alone + costs.lockstep * max(warps / 4, 1)) + costs.waiting),
            load.waves * costs.latency / self.ahead(heads),
        )
        rows, parts = min(self.rows, heads.rows), self.across * (costs.part if self.splits > 1 else 1)
        finishing = rows * self.width * parts * (load.blocks * costs.finish + load.waves / warps * costs.finish_alone)
        starting = load.waves * (costs.wave + costs.cluster * (self.splits > 1)) + costs.block * load.blocks
        return self.steps(heads) * step + finishing + starting + costs.launch


class _Costs(NamedTuple):
    """Fitted to the times of many tiles for many heads on an H200."""

    wgmma: float = 0.32  # for each eight keys, and each element of a key and a value
    mma: float = 0.47
    score: float = 27  # for each eight keys
    scoring: float = 10  # likewise, for each instruction of their formula
    step: float = 48
    copy: float = 0.58  # for each line
    global_line: float = 3.4
    alone: float = 0.22  # times as long, where a warp has nothing to take turns with
    lockstep: float = 0.77  # likewise, for each warp of the block that shares its scheduler
    waiting: float = 360
    latency: float = 700
    part: float = 1.6  # times as much, if sums come from another block
    finish: float = 0.92  # for each eight sums
    finish_alone: float = 5.1
    block: float = 73
    wave: float = 170
    cluster: float = 1200
    launch: float = 2100


_COSTS = _Costs()


@functools.lru_cache(maxsize=64)
def candidates(heads: Heads, gpu: Gpu) -> list[AttentionTile]:
    """Returns the tiles that fit, the most promising first."""
    whole = ceiling(heads.columns, 8)
    widths = sorted({min(whole, most) for most in (8, 16, 32)})
    shapes = [(1, 1), (1, 2), (1, 4), (2, 1), (1, 8), (2, 2), (2, 4), (4, 1), (4, 2), (8, 1)]
    splits = (1, 2, 3, 4, 6, 7, 8) if gpu.has_clusters else (1,)
    choices = itertools.product((4, 8, 16), widths, shapes, (1, 2, 3, 4), splits)
    tiles = (AttentionTile(n, width, *shape, *others) for n, width, shape, *others in choices)
    return sorted((tile for tile in tiles if tile.fits(heads, gpu)), key=lambda tile: tile.cycles(heads, gpu))
