"""The target GPU, as far as kernels are shaped by it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .addresses import MOST_LANES
from .fragments import FLOAT_UNITS, ON_TENSOR_CORES, WMMA_OF_GFX11, WMMA_OF_GFX12, MatrixUnit, layout_for, tensor_cores
from .kernel import PLAIN_THREADS, Kernel

Choice = tuple[int, ...]  # the numbers of a tile, as in a tuning record

MOST_THREADS = 512  # which leaves each thread of a block 128 registers
MOST_IN_A_CLUSTER = 1024  # threads, for each of which an emulation needs a stack
_HOPPER = 90
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 101: 227, 103: 227, 110: 227}  # for a block. The others allow 99
_LAYOUTS_OF_AMD = {11: WMMA_OF_GFX11, 12: WMMA_OF_GFX12}


@dataclass(frozen=True)
class Gpu:
    generation: int  # 87 for sm_87, and 12 for gfx1200
    multiprocessors: int
    # Gives the tuned choice, if there is one, from a kernel's id and its candidates, the most promising first.
    prefers: Callable[[str, Sequence[Choice]], Choice | None] = lambda *_: None
    is_amd: bool = False

    # opencl/gpu.py has other values for these.
    most_lanes = MOST_LANES  # of a thread's vector
    widens_long_sums = True  # to float64

    @property
    def is_nvidia(self) -> bool:
        return not self.is_amd

    @property
    def tests_conditions(self) -> bool:
        """Returns whether its runtime can end a loop early. On AMD, tinygrad runs a fixed list of launches."""
        return not self.is_amd

    @property
    def most_threads(self) -> int:
        """Returns how many may work together in a block."""
        return MOST_THREADS

    @property
    def plain_threads(self) -> int:
        """Returns the size of a block whose threads do not work together."""
        return PLAIN_THREADS

    @property
    def tuned_threads(self) -> Sequence[int]:
        """Returns the sizes that tuning tries for such a block, with the usual one first."""
        return ()

    def new_kernel(self, threads: int | None = None, included: str = "") -> Kernel:
        return Kernel(threads or self.plain_threads, included)

    def unit_for(self, dtype: np.dtype) -> MatrixUnit:
        """Returns the hardware that multiplies a left operand of this type."""
        if dtype not in ON_TENSOR_CORES:
            return FLOAT_UNITS
        return tensor_cores(_LAYOUTS_OF_AMD[self.generation] if self.is_amd else layout_for(dtype), dtype)

    @property
    def overlaps(self) -> bool:
        """Returns whether a kernel can start, and fetch its weights, while the one before it still runs."""
        return self.is_nvidia and self.generation >= _HOPPER

    @property
    def has_clusters(self) -> bool:
        """Returns whether several blocks can read each other's shared memory."""
        return self.is_nvidia and self.generation >= _HOPPER

    @property
    def has_warpgroups(self) -> bool:
        """Returns whether it has wgmma, with which four warps multiply operands straight from shared memory."""
        return self.is_nvidia and self.generation == _HOPPER

    @property
    def shared_bytes(self) -> int:
        """Returns the most shared memory that an NVIDIA GPU gives a block. A multiprocessor has 1 KiB more."""
        return _SHARED_KIB.get(self.generation, 99) << 10

    def choose(self, kernel_id: str, candidates: Sequence[Any]) -> Any:
        """Returns the first candidate, unless tuning has found a better. Each is a named tuple of integers."""
        by_numbers = {tuple(candidate): candidate for candidate in candidates}
        return by_numbers.get(self.prefers(kernel_id, list(by_numbers)) or (), candidates[0])


def usual_size(generation: int) -> int:
    """Returns the multiprocessors of an Orin NX, an H100, a B200, a Thor or a DGX Spark. Other generations vary."""
    return {87: 8, 90: 132, 100: 148, 101: 20, 110: 20, 121: 48}.get(generation, 64)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
