"""The target GPU, as far as kernels are shaped by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler.ir.dtypes import HALF
from .fragments import FLOAT_UNITS, MMA, WMMA_OF_GFX11, WMMA_OF_GFX12, MatrixUnit, tensor_cores

Choice = tuple[int, ...]  # the numbers of a tile, as in a tuning record

MOST_THREADS = 512  # which leaves each thread of a block 128 registers
_FIRST_THAT_OVERLAPS = 90
_LAYOUTS_OF_AMD = {11: WMMA_OF_GFX11, 12: WMMA_OF_GFX12}


@dataclass(frozen=True)
class Gpu:
    generation: int  # 87 for sm_87, and 12 for gfx1200
    multiprocessors: int
    # Gives the tuned choice, if there is one, from a kernel's id and its candidates, the most promising first.
    prefers: Callable[[str, Sequence[Choice]], Choice | None] = lambda *_: None
    is_amd: bool = False

    def unit_for(self, dtype: np.dtype) -> MatrixUnit:
        """Returns the hardware that multiplies matrices of float16 or float32."""
        if dtype != HALF:
            return FLOAT_UNITS
        return tensor_cores(_LAYOUTS_OF_AMD[self.generation] if self.is_amd else MMA)

    @property
    def overlaps(self) -> bool:
        """Returns whether a kernel can start, and fetch its weights, while the one before it still runs."""
        return not self.is_amd and self.generation >= _FIRST_THAT_OVERLAPS

    def choose(self, kernel_id: str, candidates: Sequence[Any]) -> Any:
        """Returns the first candidate, unless tuning has found a better. Each is a named tuple of integers."""
        by_numbers = {tuple(candidate): candidate for candidate in candidates}
        return by_numbers.get(self.prefers(kernel_id, list(by_numbers)) or (), candidates[0])


def usual_size(generation: int) -> int:
    """Returns the multiprocessors of an Orin NX, an H100, a B200, a Thor or a DGX Spark. Other generations vary."""
    return {87: 8, 90: 132, 100: 148, 101: 20, 110: 20, 121: 48}.get(generation, 64)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
