"""`known-good`: saves what an artifact gives today."""

import argparse
from typing import TypedDict

from ..verify import recorded
from .opened import Opened

_SEEDS = (21, 22)
_MOST_FRAMES = 16  # of a folder. The file holds each one whole


class Result(TypedDict):
    file: str
    samples: int


def run(options: argparse.Namespace) -> Result:
    opened = Opened(options.artifact, options)
    specs = list(opened.model.inputs.values())
    if options.file.exists():
        # Reading it first also keeps a mistyped name from overwriting a file of another kind.
        inputs = [sample for sample, _ in recorded.read_known_good(options.file, [] if options.inputs else specs, [])]
    else:
        inputs = [opened.sample(seed) for seed in _SEEDS]
    if options.inputs:
        inputs = opened.recording(options.inputs).for_checking(_MOST_FRAMES)
    recorded.write_known_good(options.file, [(sample, opened.model(sample)) for sample in inputs])
    return {"file": str(options.file), "samples": len(inputs)}


def show(result: Result) -> None:
    print(f"Saved {result['samples']} samples in {result['file']}. Name it in the builder's known_good argument.")
