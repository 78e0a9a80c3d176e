"""One artifact with a list of sizes, beside an artifact for each size."""

import statistics

import numpy as np

import scons_tinygrad
from scons_tinygrad.formats import manifest as manifests

from .harness import project, real_model, scons, table
from .timing import median_seconds

TOKENS, ROUNDS = [1, 8, 32, 128], 5


def built(folder, tokens):
    line = f"env.TinygradModel('m.pkl', {str(real_model('minilm'))!r}, shapes={{'input_ids': (1, {tokens})}})"
    seconds = scons(project(folder, line)).seconds
    return scons_tinygrad.load(folder / "m.pkl", threads=1), seconds


def run(work):
    (listed, seconds), rows = built(work / "listed", TOKENS), []
    for tokens in TOKENS:
        alone, _ = built(work / str(tokens), tokens)
        inputs = {name: np.ones(spec.shape, spec.dtype) for name, spec in alone.inputs.items()}
        rounds = [
            [median_seconds(lambda model=model, inputs=inputs: model(inputs), 0.2) for model in (listed, alone)]
            for _ in range(ROUNDS)
        ]
        ours, theirs = (1e3 * statistics.median(times) for times in zip(*rounds))
        rows.append([tokens, ours, theirs, ours / theirs])
    table("MiniLM on one thread", ["Tokens", "With the list (ms)", "Alone (ms)", "Ratio"], rows)
    size = manifests.read(work / "listed/m.pkl").file.size / real_model("minilm").stat().st_size
    print(f"\nWith the list it builds in {seconds:.1f} s, and takes {size:.3f}x the ONNX file's room.")
