"""Finds the fastest tile for each of our GPU kernels, and applies what an earlier search found."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import events
from ...job import Job
from ...program import Launch, Program
from ..base import Optimised
from . import compile_variants
from .gpu import Choice, Gpu

CANDIDATES_PER_WIDTH = 4
WORTHWHILE = 0.97  # of the time so far. Less may be the clock's noise
_TUNING_SECONDS = 50

Timer = Callable[[Program, Sequence[Launch]], Iterable[float]]  # the seconds of some of a program's launches


def note_unused(job: Job, record: Mapping[str, Any], kinds: set[str], used: Iterable[str | None]) -> None:
    """Says so if a tuning record has results of these kinds for kernels that the model no longer has."""
    tuned = {name for name, entry in record.items() if entry.keys() & kinds}
    if stale := tuned - set(used):
        events.send(
            note=f"{job.request.name} no longer has {len(stale)} of its {len(tuned)} tuned kernels. Tune it again."
        )


def as_tuned(record: Mapping[str, Any]) -> Callable[[str, Sequence[Choice]], Choice]:
    return lambda kernel_id, _: tuple(record.get(kernel_id, {}).get("tile", ()))


def best_tiles(
    variants: Sequence[Optimised], gpu: Gpu, record: Mapping[str, Any], width: int, timer: Timer
) -> dict[str, Any]:
    """In each round every kernel tries its next candidate, so a search that is cut short has tried the likeliest."""
    deadline = time.monotonic() + _TUNING_SECONDS
    done = {name for name, entry in record.items() if entry.get("beam", 0) >= width}
    kernels: dict[str, Any] = {}
    best: dict[str, float] = {}
    for rank in range(CANDIDATES_PER_WIDTH * width):
        for name, tile, seconds in _timed_round(variants, gpu, timer, rank, done, kernels):
            if seconds < WORTHWHILE * best.get(name, math.inf):
                best[name], kernels[name] = seconds, {"tile": list(tile)}
        events.progress(rank + 1, CANDIDATES_PER_WIDTH * width)
        if time.monotonic() > deadline:
            break
    reached = {"beam": (rank + 1) // CANDIDATES_PER_WIDTH}
    return {name: entry and entry | reached for name, entry in kernels.items()}


def _timed_round(
    variants: Sequence[Optimised], gpu: Gpu, timer: Timer, rank: int, done: set[str], kernels: dict[str, Any]
) -> Iterator[tuple[str, Choice, float]]:
    tried: dict[str, Choice] = {}

    def of_this_rank(kernel_id: str, candidates: Sequence[Choice]) -> Choice | None:
        kernels.setdefault(kernel_id, {})
        if kernel_id in done or rank >= len(candidates):
            return None
        return tried.setdefault(kernel_id, candidates[rank])

    graphs, interfaces, _ = zip(*variants)
    program = compile_variants(graphs, interfaces, replace(gpu, prefers=of_this_rank))
    launches = {launch.tuning_id: launch for launch in reversed(program.every_launch)}
    times = timer(program, [launches[name] for name in tried]) if tried else ()
    for (name, tile), seconds in zip(tried.items(), times, strict=True):
        print(f"{name} {tile}: {seconds * 1e6:.2f} us")
        yield name, tile, seconds
