"""The target GPU, as far as kernels are shaped by it."""

from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from .seating import MMA, WMMA_OF_GFX11, WMMA_OF_GFX12, Seating

Choice = tuple[int, ...]  # the numbers of a tile, as in a tuning record

WARP = 32
MOST_THREADS = 512  # which leaves each thread of a block 128 registers
MOST_SHARED_BYTES = 48 << 10  # more must be asked for at the launch, which tinygrad does not do
_FIRST_THAT_OVERLAPS = 90
_SEATINGS_OF_AMD = {11: WMMA_OF_GFX11, 12: WMMA_OF_GFX12}


@dataclass(frozen=True)
class Gpu:
    generation: int  # 87 for sm_87, and 12 for gfx1200
    multiprocessors: int
    # Given a kernel's id and its candidates, from the most promising on.
    prefers: Callable[[str, Sequence[Choice]], Choice | None] = lambda *_: None
    is_amd: bool = False

    @property
    def seating(self) -> Seating:
        return _SEATINGS_OF_AMD[self.generation] if self.is_amd else MMA

    @property
    def overlaps(self) -> bool:
        """Whether a kernel can start, and fetch its weights, while the one before it still runs."""
        return not self.is_amd and self.generation >= _FIRST_THAT_OVERLAPS

    def choose(self, kernel_id: str, candidates: Sequence[Any]) -> Any:
        """Of dataclasses of integers, the first unless tuning has found a better."""
        by_numbers = {astuple(candidate): candidate for candidate in candidates}
        return by_numbers.get(self.prefers(kernel_id, list(by_numbers)) or (), candidates[0])


def usual_size(generation: int) -> int:
    """In multiprocessors: of an Orin NX, an H100, a B200, a Thor and a DGX Spark. The other generations vary."""
    return {87: 8, 90: 132, 100: 148, 101: 20, 110: 20, 121: 48}.get(generation, 64)


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()
