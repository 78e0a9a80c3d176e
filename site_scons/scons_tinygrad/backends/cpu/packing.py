"""How a CPU's products store their weights: in panels that are as wide as a register tile."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.ir.graph import Value
from ...compiler.passes.share_weights import Use
from .clang import Machine
from .tiling import Tile, choose_tile, cycles, panel_widths


def pack(weights: np.ndarray, tile: Tile) -> np.ndarray:
    """Reorders (batch, depth, columns) to (batch, panel, depth, tile columns), as the kernel reads them."""
    columns = weights.shape[-1]
    starts = (min(start, columns - tile.columns) for start in range(0, columns, tile.columns))
    return np.stack([weights[..., start : start + tile.columns] for start in starts], axis=-3)


class CpuPacking(NamedTuple):
    """A panel's width is counted in vectors."""

    machine: Machine

    def panel_width(self, uses: Sequence[Use]) -> int:
        def cost(use: Use, width: int | None) -> float:
            return cycles(choose_tile(use.rows, use.rows, use.columns, self.machine, width), use.rows, use.columns)

        return min(panel_widths(uses[0].columns, self.machine), key=lambda width: sum(cost(use, width) for use in uses))

    def packed(self, weights: np.ndarray, dtype: np.dtype, width: int) -> np.ndarray:
        return pack(weights, choose_tile(1, 1, weights.shape[1], self.machine, width))

    def stored(self, weights: Value) -> np.ndarray:
        stored = weights.stored()
        return weights.array() if stored.dtype == np.float16 and not self.machine.reads_half else stored
