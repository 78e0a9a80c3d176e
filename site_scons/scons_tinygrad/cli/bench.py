"""`bench`: the time to load an artifact, and the spread of the times of its calls."""

import argparse
import time
from typing import TypedDict

from ..formats import deadline
from ..formats.artifact import Kind
from ..runtime import timing
from . import text
from .opened import Opened, runs_of

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_FEWEST_CALLS = 20


class Result(TypedDict):
    """Each spread of times is by percentile."""

    runs: int
    rate_hz: float | None
    overruns: int | None  # the calls that had not finished when the next was due
    load_ms: float
    enqueue_ms: dict[str, float]
    total_ms: dict[str, float]
    unjitted_ms: dict[str, float]
    failures: list[str]


def run(options: argparse.Namespace) -> Result:
    rate_hz = None if options.rate is None else deadline.rate("--rate", options.rate)
    given = {"p50": ("--max-ms", options.max_ms), "p99": ("--p99-ms", options.p99_ms)}
    ceilings = {rank: deadline.milliseconds(*own) for rank, own in given.items() if own[1] is not None}
    is_exact = options.runs is not None
    runs = runs_of(options) if is_exact else timing.CALLS_FOR_P99 if "p99" in ceilings else _FEWEST_CALLS
    opened = Opened(options.artifact, options)
    enqueued, finished = timing.time_calls(opened.model, opened.manifest, runs, is_exact=is_exact, rate_hz=rate_hz)
    has_jit = not (opened.manifest and (opened.manifest.kind == Kind.LIBRARY or not opened.manifest.kernels))
    total_ms = _spread(finished)
    return {
        "runs": len(finished),
        "rate_hz": rate_hz,
        "overruns": sum(seconds > 1 / rate_hz for seconds in finished) if rate_hz else None,
        "load_ms": opened.load_seconds * 1e3,
        "enqueue_ms": _spread(enqueued),
        "total_ms": total_ms,
        "unjitted_ms": _spread([_one_by_one(opened) for _ in range(min(runs, 5))]) if has_jit else {},
        "failures": [
            f"{opened.path}: the {rank} of its calls is {total_ms[rank]:.3f} ms, over the ceiling of {ceiling:g}."
            for rank, ceiling in ceilings.items()
            if total_ms[rank] > ceiling
        ],
    }


def _one_by_one(opened: Opened) -> float:
    """A pickle no longer has its Python function, so this is its kernels without the JIT's batching or our threads."""
    start = time.perf_counter()
    opened.engine.kernel_times()
    return time.perf_counter() - start


def _spread(seconds: list[float]) -> dict[str, float]:
    return {name: timing.percentile_ms(seconds, rank) for name, rank in _PERCENTILES.items()}


def show(result: Result) -> None:
    pace = f" at {result['rate_hz']:g} Hz; {result['overruns']} overran their period" if result["rate_hz"] else ""
    print(f"loaded in {result['load_ms']:.0f} ms, and called {result['runs']} times{pace}")
    spreads = {"whole call": result["total_ms"]}
    if result["unjitted_ms"]:
        spreads |= {"until enqueued": result["enqueue_ms"], "kernel by kernel": result["unjitted_ms"]}
    rows = ((label, *(f"{value:.3f}" for value in spread.values())) for label, spread in spreads.items())
    text.table([("ms", *list(_PERCENTILES)[:-1], "worst"), *rows])
