"""A GPU behind OpenCL, as far as kernels are shaped by it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ....families import GENERIC, Family
from ..fragments import FLOAT_UNITS, MatrixUnit
from ..gpu import Gpu
from ..kernel import PLAIN_THREADS
from .kernel import PIXEL, OpenClKernel

MOST_OPERANDS = 64  # with a start each, these are the 128 arguments that any device must take
_WORKGROUPS = (128, 64, 256)


@dataclass(frozen=True)
class OpenClGpu(Gpu):
    family: Family = GENERIC
    # A thneed's runner has a fixed list of launches, picks their workgroups itself, and passes only whole buffers.
    is_for_a_thneed: bool = False

    most_lanes = PIXEL
    widens_long_sums = False

    @property
    def is_nvidia(self) -> bool:
        return False

    @property
    def tests_conditions(self) -> bool:
        return not self.is_for_a_thneed

    @property
    def most_threads(self) -> int:
        return 1 if self.is_for_a_thneed else self.family.workgroup

    @property
    def plain_threads(self) -> int:
        return min(PLAIN_THREADS, self.family.workgroup)

    @property
    def tuned_threads(self) -> Sequence[int]:
        return [*dict.fromkeys(min(size, self.family.workgroup) for size in _WORKGROUPS)]

    def new_kernel(self, threads: int | None = None, included: str = "") -> OpenClKernel:
        size, takes_starts = threads or self.plain_threads, not self.is_for_a_thneed
        return OpenClKernel(size, included, reads_images=self.family.reads_images, takes_starts=takes_starts)

    def unit_for(self, dtype: np.dtype) -> MatrixUnit:
        return FLOAT_UNITS
