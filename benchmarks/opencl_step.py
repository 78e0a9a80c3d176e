"""Times several builds of one model in one process. It loads them, prints "ready", and waits for a line.

Usage: python -m benchmarks.opencl_step ARTIFACT...
For each artifact, it prints the milliseconds of all its kernels, and of a whole step from numpy arrays to numpy arrays.
"""

import functools
import json
import statistics
import sys
from pathlib import Path

import scons_tinygrad
from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.runtime import costs
from scons_tinygrad.verify.samples import Sample

from .timing import median_seconds

ROUNDS = 3


def main(paths):
    models = [scons_tinygrad.load(path) for path in paths]  # which runs a cross-build's test vectors
    described = [manifests.read(path) for path in paths]
    steps = [functools.partial(model, Sample(1).inputs(own.inputs)) for model, own in zip(models, described)]
    print("ready", flush=True)
    input()
    rounds = [[median_seconds(step, budget=0.2) for step in steps] for _ in range(ROUNDS)]
    kernels = (
        sum(kernel["ms"] for kernel in costs.of_a_step(model._engine, own, costs.Peaks(), ROUNDS, statistics.median))
        for model, own in zip(models, described)
    )
    print(json.dumps([(ms, 1e3 * statistics.median(seconds)) for ms, seconds in zip(kernels, zip(*rounds))]))


if __name__ == "__main__":
    main([Path(word) for word in sys.argv[1:]])
