"""Usage: python -m benchmarks.mutation [--count N] [MODEL ...]

It needs ../shared/models and the `pictures` extra. It fails if it catches too few of the faults that matter.
"""

import argparse
import functools
import itertools
import sys
import tempfile
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from scons_tinygrad.formats.precision import Halves

from ..harness import real_model, table
from . import faults, inputs
from .subject import Subject

TARGETS = {"fp32": 0.98, "fp16": 0.95, "int8": 0.9}
DEVICES = {"cpu": Halves.NOWHERE, "qcom": Halves.IN_PRODUCTS}


@functools.lru_cache(maxsize=1)
def subject_of(name, scratch):
    subject = Subject(name, real_model(name), Path(tempfile.mkdtemp(dir=scratch)))
    assert not any(subject.is_caught(subject.sound, halves) for halves in DEVICES.values())
    return subject


def measure(name, make_fault, count, scratch):
    """For each fault that matters: the model, the kind, and whether each device's check catches it."""
    subject = subject_of(name, scratch)
    return [
        (name, kind, {device: subject.is_caught(call, halves) for device, halves in DEVICES.items()})
        for kind, call, matters in (
            subject.mutants(count, [make_fault]) if make_fault else subject.stale_outputs(count)
        )
        if matters
    ]


def row(label, results):
    caught = Counter(device for *_, verdicts in results for device in DEVICES if verdicts[device])
    return [label, str(len(results)), *(f"{caught[device] / len(results):.1%}" for device in DEVICES)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(inputs.OF_MODEL))
    parser.add_argument("--count", type=int, default=12, help="the faults of each kind in each model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        parts = itertools.product(options.models, [*faults.KINDS, None])
        running = [pool.submit(measure, name, kind, options.count, scratch) for name, kind in parts]
        results = [result for part in running for result in part.result()]
    floats = [result for result in results if "qdq" not in result[0]]
    headings = ["Faults that matter", "Caught in fp32", "Caught in fp16"]
    for column, (label, among) in enumerate((("Model", results), ("Fault, in the float models", floats))):
        keys = dict.fromkeys(result[column] for result in among)
        rows = [row(key, [result for result in among if result[column] == key]) for key in keys]
        table("", [label, *headings], [*rows, row("all", among)] if column and among else rows)
    quantised = [result for result in results if "qdq" in result[0]]
    groups = {"fp32": (floats, "cpu"), "fp16": (floats, "qcom"), "int8": (quantised, "cpu")}
    return any(
        sum(verdicts[device] for *_, verdicts in among) < TARGETS[precision] * len(among)
        for precision, (among, device) in groups.items()
    )


if __name__ == "__main__":
    sys.exit(main())
