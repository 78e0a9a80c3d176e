"""Usage: python -m benchmarks.mutation [--count N] [MODEL ...]

It needs ../shared/models and the `pictures` extra. It fails if it catches too few of the faults that matter.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

from scons_tinygrad.verify.precision import Halves

from ..harness import real_model, table
from . import inputs
from .subject import Subject

TARGETS = {"fp32": 0.98, "fp16": 0.95, "int8": 0.9}
DEVICES = {"cpu": Halves.NOWHERE, "qcom": Halves.IN_PRODUCTS}


def measure(name, count, scratch):
    """For each fault that matters: the model, the kind, and whether each device's check catches it."""
    subject = Subject(name, real_model(name), scratch)
    assert not any(subject.is_caught(subject.sound, halves) for halves in DEVICES.values())
    for kind, call, matters in itertools.chain(subject.mutants(count), subject.stale_outputs(count)):
        if matters:
            yield name, kind, {device: subject.is_caught(call, halves) for device, halves in DEVICES.items()}


def row(label, results):
    caught = Counter(device for *_, verdicts in results for device in DEVICES if verdicts[device])
    return [label, str(len(results)), *(f"{caught[device] / len(results):.1%}" for device in DEVICES)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(inputs.OF_MODEL))
    parser.add_argument("--count", type=int, default=12, help="the faults of each kind in each model")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        results = [result for name in options.models for result in measure(name, options.count, Path(scratch))]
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
