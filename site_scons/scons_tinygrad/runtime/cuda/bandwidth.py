"""The most bytes that the first GPU's memory can move in a second."""

import contextlib
import ctypes
import itertools

from . import driver
from .context import InContext
from .driver import cuda, result_of

_COPIED_BYTES = 128 << 20  # several times the largest cache of an integrated GPU
_COPIES = 16  # an idle Jetson takes a few of them to raise its clocks


def peak() -> float:
    """The driver's figures are right for a card only. As its memory's clock, an Orin reports one of the GPU's."""
    if driver.attribute(driver.IS_INTEGRATED):
        return 2 * _COPIED_BYTES / _seconds_of_fastest_copy()
    transfers = 2 * driver.attribute(driver.MEMORY_KILOHERTZ) * 1e3
    return transfers * driver.attribute(driver.MEMORY_BUS_BITS) / 8


def _seconds_of_fastest_copy() -> float:
    with InContext(result_of(cuda.cuDevicePrimaryCtxRetain, 0)), contextlib.ExitStack() as releases:
        source = result_of(cuda.cuMemAlloc_v2, 2 * _COPIED_BYTES)
        releases.callback(cuda.cuMemFree_v2, source)
        events = []
        for _ in range(_COPIES + 1):
            events.append(result_of(cuda.cuEventCreate, 0))
            releases.callback(cuda.cuEventDestroy_v2, events[-1])
            cuda.cuMemcpyDtoDAsync_v2(source + _COPIED_BYTES, source, _COPIED_BYTES, None)
            cuda.cuEventRecord(events[-1], None)
        cuda.cuStreamSynchronize(None)
        pairs = itertools.pairwise(events)
        return min(result_of(cuda.cuEventElapsedTime, *pair, kind=ctypes.c_float) for pair in pairs) / 1e3
