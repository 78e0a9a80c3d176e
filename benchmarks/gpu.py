"""On an NVIDIA GPU: builds this checkout with `cuda`, and compares it with a cross-build and with a tuned build.

Usage: python -m benchmarks.gpu [--cross FOLDER] [--tune N [--seconds S]]
FOLDER holds the artifacts of `scons profile=cross-cuda:sm_NN`, made on another machine. Tuning writes tuning.json.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from scons_tinygrad.cli.opened import Opened

VISION = Path("models/driving_vision_tinygrad.pkl")


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, "-m", *map(str, arguments)], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


def build(*arguments):
    start = time.perf_counter()
    python("SCons", "-j8", "profile=cuda", *arguments)
    return time.perf_counter() - start


def search(width, limit):
    start = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "SCons", "-s", "profile=cuda", f"{VISION}.parts", f"tune={width}"]
    ) as process:
        try:
            process.wait(limit)
        except subprocess.TimeoutExpired:
            process.terminate()
    return time.perf_counter() - start


def steps(*artifacts):
    """Median enqueue and total milliseconds of each. They take turns, to share the host's noise."""
    options = argparse.Namespace(threads=None, allow_other_tinygrad=False)
    opened = [Opened(artifact, options) for artifact in artifacts]
    rounds = np.array([[each.time_calls(30) for each in opened] for _ in range(15)])
    return 1e3 * np.median(rounds, axis=(0, 3))


def loop(folder):
    return json.loads(python("modeld", "--models", folder, "--frames", 200, "--json"))["frames_per_second"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cross", type=Path)
    parser.add_argument("--tune", type=int)
    parser.add_argument("--seconds", type=int, help="interrupt the search after this long, and use what it has found")
    options = parser.parse_args()
    if options.tune:
        build(f"{VISION}.parts")
        with tempfile.TemporaryDirectory() as folder:
            for path in VISION.parent.glob(f"{VISION.name}.*"):
                shutil.copy(path, folder)
            seconds = search(options.tune, options.seconds)
            build(f"{VISION}.parts")
            untuned, tuned = steps(Path(folder, VISION.name), VISION)
        print(f"tune={options.tune} took {seconds:.0f} s. Vision, ms | enqueue | total")
        print(f"untuned | {untuned[0]:.3f} | {untuned[1]:.3f}\ntuned | {tuned[0]:.3f} | {tuned[1]:.3f}")
        print(f"tuned is {untuned[1] / tuned[1]:.2f}x faster")
        return
    print(f"scons -j8 profile=cuda: {build():.0f} s; modeld: {loop('models'):.0f} frames a second", flush=True)
    if options.cross:
        print(python("scons_tinygrad.cli", "verify", options.cross), end="")
        print(
            f"modeld on the cross-build: {loop(options.cross):.0f} frames a second\nArtifact "
            "| Native (ms) | Cross-built (ms) | Cross / native"
        )
        for manifest in sorted(options.cross.glob("*.pkl.json")):
            native, cross = steps(Path("models", manifest.name), manifest)[:, 1]
            print(f"{manifest.stem} | {native:.3f} | {cross:.3f} | {cross / native:.2f}", flush=True)


if __name__ == "__main__":
    main()
