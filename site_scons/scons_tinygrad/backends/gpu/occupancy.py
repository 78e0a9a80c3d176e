"""How the blocks of a launch spread over a GPU's multiprocessors, for the estimates by which tiles are chosen."""

import math
from typing import NamedTuple

from ...compiler.plan.calls import ceiling
from .gpu import Gpu

_REGISTERS = 65536  # of a multiprocessor
_RESERVED_BYTES = 1024  # of shared memory, for each block
# The share of multiprocessors that clusters can fill, by their size. An H100 holds 30 clusters of four blocks, but not
# 40 of three.
_IN_CLUSTERS = {1: 1, 2: 1, 3: 0.87, 4: 0.91}


class Load(NamedTuple):
    blocks: int  # that the busiest multiprocessor runs
    waves: int  # in which it runs them
    average: float  # of the blocks, over all multiprocessors


def resident_blocks(threads: int, registers: int, shared_bytes: int, most_shared: int) -> int:
    """Returns how many blocks a multiprocessor holds at once, which is 0 if they do not fit."""
    by_memory = (most_shared + _RESERVED_BYTES) // (shared_bytes + _RESERVED_BYTES)
    return min(_REGISTERS // (threads * registers), by_memory, 8) * (registers < 256)


def load_of(blocks: int, cluster: int, resident: int, gpu: Gpu) -> Load:
    most = math.ceil(blocks / (gpu.multiprocessors * _IN_CLUSTERS.get(cluster, 0.75)))
    return Load(most, ceiling(most, resident), blocks / gpu.multiprocessors)


def slowest(*cycles: float) -> float:
    """Returns a little more than the largest, since work that overlaps never does so perfectly."""
    return sum(own**4 for own in cycles) ** 0.25


def spreading_bytes(blocks: int, gpu: Gpu) -> int:
    """Returns an amount of shared memory with which no multiprocessor can take more than its share of the blocks.

    A launch that starts early finds only a few multiprocessors free, and would otherwise crowd onto those.
    """
    return (gpu.shared_bytes + _RESERVED_BYTES) // (ceiling(blocks, gpu.multiprocessors) + 1) * gpu.overlaps
