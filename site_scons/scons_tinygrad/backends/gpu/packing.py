"""Chooses one encoding for weights that several of a GPU's products share."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...compiler.ir.graph import Value
from ...compiler.passes.share_weights import Use
from . import tiles
from .fragments import FLOAT_UNITS
from .gpu import Gpu
from .weights import DepthMajor, InFragments

_USUAL_COST = 4  # of reading a plain operand, and of storing a result


class GpuPacking(NamedTuple):
    """A panel's width is the n of a tile. Whether a tile of some n fits does not depend on the number of rows."""

    gpu: Gpu

    def panel_width(self, uses: Sequence[Use]) -> int:
        if not self.gpu.is_amd:  # there, weights are laid out alike for every tile
            return 1
        least_cycles = []
        for use in uses:
            problem = tiles.Problem(*use[:4], self.gpu.unit_for(use.dtype), _USUAL_COST, _USUAL_COST)
            least_cycles.append(
                {own.n: own.cycles(problem, self.gpu) for own in tiles.candidates(problem, self.gpu)[::-1]}
            )
        widths = set.intersection(*map(set, least_cycles))
        return min(sorted(widths), key=lambda n: sum(own[n] / min(own.values()) for own in least_cycles))

    def packed(self, weights: np.ndarray, dtype: np.dtype, width: int) -> np.ndarray:
        unit = self.gpu.unit_for(dtype)
        encoding = DepthMajor(unit.load_width) if unit is FLOAT_UNITS else InFragments(width, unit.layout)
        return encoding.encode(weights.T[None])

    def stored(self, weights: Value) -> np.ndarray:
        return weights.stored()
