"""`bench`: load time, and the time of calls."""

import argparse
import time
from typing import Any

import numpy as np

from ..errors import Error
from . import text
from .opened import Opened, runs_of

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}


def run(options: argparse.Namespace) -> dict[str, Any]:
    runs = runs_of(options)
    if options.max_ms is not None and not options.max_ms > 0:
        raise Error(f"--max-ms is {options.max_ms}. Give a number above 0.")
    opened = Opened(options.artifact, options)
    enqueued, finished = opened.time_calls(runs)
    result: dict[str, Any] = {
        "runs": runs,
        "load_ms": opened.load_seconds * 1e3,
        "enqueue_ms": _spread(enqueued),
        "total_ms": _spread(finished),
    }
    result["unjitted_ms"] = _spread([_one_by_one(opened) for _ in range(min(runs, 5))])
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


def show(result: dict[str, Any]) -> None:
    print(f"loaded in {result['load_ms']:.0f} ms, and called {result['runs']} times")
    labels = {
        "enqueue_ms": "jitted, enqueue",
        "total_ms": "jitted, total",
        "unjitted_ms": "un-jitted, kernel by kernel",
    }
    text.table(
        [
            ("ms", *_PERCENTILES),
            *((label, *(f"{value:.3f}" for value in result[key].values())) for key, label in labels.items()),
        ]
    )
