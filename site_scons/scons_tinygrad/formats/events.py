"""What a worker tells the SCons side, one line of JSON at a time."""

from typing import Any, TypedDict


class Tuned(TypedDict):
    target: str
    kernels: dict[str, Any]  # entries of the tuning record, by kernel


class Measurements(TypedDict, total=False):
    """What the build report shows of a compile."""

    kernel_hits: int
    kernel_misses: int
    slowest: list[list[Any]]  # each a kernel's name and its seconds
    step_seconds: float
    pictures: list[str]  # PNG files in base64


class WorkerEvent(Measurements, total=False):
    phase: str
    progress: str
    note: str
    error: str
    stats: dict[str, int]
    tuning: Tuned
