"""`bench`: load time, and the time of calls."""

import argparse
import time
from typing import NotRequired, TypedDict

import numpy as np

from ..errors import Error
from ..formats.artifact import Kind
from . import text
from .opened import Opened, runs_of

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


class Result(TypedDict):
    """Each spread of times is by percentile."""

    runs: int
    load_ms: float
    enqueue_ms: dict[str, float]
    total_ms: dict[str, float]
    unjitted_ms: dict[str, float]
    failures: NotRequired[list[str]]


def run(options: argparse.Namespace) -> Result:
    runs = runs_of(options)
    if options.max_ms is not None and not options.max_ms > 0:
        raise Error(f"--max-ms is {options.max_ms}. Give a number above 0.")
    opened = Opened(options.artifact, options)
    enqueued, finished = opened.time_calls(runs)
    has_jit = not (opened.manifest and (opened.manifest.kind == Kind.LIBRARY or not opened.manifest.kernels))
    result: Result = {
        "runs": runs,
        "load_ms": opened.load_seconds * 1e3,
        "enqueue_ms": _spread(enqueued),
        "total_ms": _spread(finished),
        "unjitted_ms": _spread([_one_by_one(opened) for _ in range(min(runs, 5))]) if has_jit else {},
    }
    if options.max_ms is not None and result["total_ms"]["p50"] > options.max_ms:
        result["failures"] = [
            f"{opened.path}: the median call takes {result['total_ms']['p50']:.3f} ms, "
            f"over the ceiling of {options.max_ms:g}."
        ]
    return result


def _one_by_one(opened: Opened) -> float:
    """A pickle no longer has its Python function, so this is its kernels without the JIT's batching or our threads."""
    start = time.perf_counter()
    opened.engine.kernel_times()
    return time.perf_counter() - start


def _spread(seconds: list[float]) -> dict[str, float]:
    return {name: float(np.percentile(seconds, rank)) * 1e3 for name, rank in _PERCENTILES.items()}


def show(result: Result) -> None:
    print(f"loaded in {result['load_ms']:.0f} ms, and called {result['runs']} times")
    spreads = {
        "jitted, enqueue": result["enqueue_ms"],
        "jitted, total": result["total_ms"],
        "un-jitted, kernel by kernel": result["unjitted_ms"],
    }
    text.table(
        [
            ("ms", *_PERCENTILES),
            *((label, *(f"{value:.3f}" for value in spread.values())) for label, spread in spreads.items() if spread),
        ]
    )
