"""What a worker tells the SCons side, one line of JSON at a time."""

from collections.abc import Sequence
from typing import Any, TypedDict


class Tuned(TypedDict):
    target: str
    kernels: dict[str, Any]  # entries of the tuning record, by kernel


class KernelCost(TypedDict):
    name: str
    nodes: list[str]
    global_size: Sequence[int] | None
    local_size: Sequence[int] | None
    runs: int  # in a step. The time is that of them all
    ms: float
    share: float
    gflops: float | None
    gigabytes_per_second: float | None
    share_of_arithmetic: float | None
    share_of_bandwidth: float | None


def title_of(kernel: KernelCost) -> str:
    first, *others = kernel["nodes"] or [kernel["name"]]
    return f"{first} +{len(others)}" if others else first


def shares_of_machine(kernel: KernelCost) -> list[str]:
    """Only a cache can give more than the memory's bandwidth."""
    arithmetic, bandwidth = kernel["share_of_arithmetic"], kernel["share_of_bandwidth"]
    return [
        f"{arithmetic:.0%}" if arithmetic else "",
        "" if not bandwidth else "cached" if bandwidth > 1 else f"{bandwidth:.0%}",
    ]


class Measurements(TypedDict, total=False):
    """What the build report shows of a compile."""

    kernel_hits: int
    kernel_misses: int
    slowest_kernels: list[KernelCost]
    pictures: list[str]  # PNG files in base64


class WorkerEvent(Measurements, total=False):
    phase: str
    progress: str
    note: str
    error: str
    link_is_down: bool  # of the USB GPU
    hash_all: bool  # of tinygrad, since it imports a file that the digest leaves out
    stats: dict[str, int]
    tuning: Tuned
