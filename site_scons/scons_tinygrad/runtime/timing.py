"""Times a loaded model's calls, and holds them to a deadline."""

import functools
import gc
import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..formats import sizes as sizing
from ..formats.deadline import Deadline
from ..formats.manifest import Manifest
from ..verify.samples import Arrays, Sample, at_share
from .model import Model

CALLS_FOR_P99 = 100
_ENOUGH_CALLS, _ENOUGH_SECONDS, _WARM_UP_CALLS = 1000, 10, 2


class Times(NamedTuple):
    """The seconds that each call took."""

    enqueued: list[float]  # until the device had been given all its work
    finished: list[float]  # until the caller had the outputs


def sample_for(model: Model, manifest: Manifest | None, seed: int) -> Arrays:
    """Returns seeded inputs, with the largest size of each range."""
    interface = model._interface
    return at_share(Sample(seed), interface, 1).for_call(interface, manifest.warp if manifest else None)


def time_calls(
    model: Model, manifest: Manifest | None, at_least: int, *, is_exact: bool = False, rate_hz: float | None = None
) -> Times:
    """Makes `at_least` calls and, unless `is_exact`, goes on until it has a thousand or has taken ten seconds."""
    sample, interface, engine = sample_for(model, manifest, 1), model._interface, model._engine
    model = model._padded()  # a seeded sample may overflow its capacity
    model(sample)
    inputs = {name: array for name, array in sample.items() if name not in model.state}
    sizes = sizing.as_inputs(interface, dict(at_share(Sample(1), interface, 1).sizes))
    rewound = {name: np.array(own, np.int64) for name, own in sizes.items() if name in interface.state}
    wanted, step_from_c = model.outputs.keys() - interface.variant.hidden, engine.step_from_c()
    step = step_from_c or functools.partial(model._start, inputs, {})
    times, first = Times([], []), time.perf_counter()
    due = first
    gc.collect()  # or the garbage of loading is collected inside some call
    for number in range(-_WARM_UP_CALLS, at_least if is_exact else max(at_least, _ENOUGH_CALLS)):
        if number >= at_least and time.perf_counter() - first > _ENOUGH_SECONDS:
            break
        with engine.lock:
            for name, array in rewound.items():  # or state that grows would soon be full
                engine.put(name, array)
        if rate_hz and number >= 0:
            time.sleep(max(due - time.perf_counter(), 0))
        start = time.perf_counter()
        step()
        enqueued = time.perf_counter()
        if not step_from_c:
            model._results(wanted)
        if number >= 0:
            times.finished.append(time.perf_counter() - start)
            times.enqueued.append(enqueued - start)
        if rate_hz:
            # A late call is not made up for, since the calls after it would then have no idle time.
            due = max(due, start - 0.5 / rate_hz) + 1 / rate_hz
    return times


def percentile_ms(seconds: Sequence[float], rank: float) -> float:
    """Returns the time of a real call: the slower one, if the rank falls between two."""
    return 1e3 * sorted(seconds)[math.ceil((len(seconds) - 1) * rank / 100)]


def check_deadline(model: Model, manifest: Manifest | None, deadline: Deadline) -> float:
    """Returns the 99th percentile in milliseconds, if it is within the deadline."""
    seconds = time_calls(model, manifest, CALLS_FOR_P99, rate_hz=deadline.rate_hz).finished
    median, p99, worst = (percentile_ms(seconds, rank) for rank in (50, 99, 100))
    if p99 > deadline.p99_ms:
        part = f"part {manifest.variant.label}" if manifest and manifest.variant.label else "it"
        is_noise = median <= deadline.p99_ms
        raise Error(
            f"{part} misses its deadline of {deadline}: of {len(seconds)} calls, p50 is {median:.3g} ms, "
            f"p99 {p99:.3g} ms and the worst {worst:.3g} ms. "
            f"{'Stop other work on this machine' if is_noise else 'Use a smaller or quantised model'}, "
            "or raise p99_ms in `budget`."
        )
    return p99
