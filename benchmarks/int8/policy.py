"""SmolVLA, quantised in the build, as a share of one core's int8 peak. It takes the variables of the suite `policies`.

Its weights are seeded, so its error says nothing of a trained policy's. The limit lets every layer be quantised.
"""

import os
import statistics
import time
from pathlib import Path

import numpy as np

from scons_tinygrad.formats import manifest as manifests

from .. import peaks, policies, policy_step
from ..harness import project, scons, table
from . import session_of

FRAMES, TURNS = 8, 7


def record_frames(exports, example, folder):
    see, random = session_of(exports / "see.onnx"), np.random.default_rng(0)
    for name in ("see", "act"):
        (folder / name).mkdir(parents=True)
    for number in range(FRAMES):
        drawn = {name: random.permuted(array, axis=-1) for name, array in example.items()}
        noise = drawn.pop("noise")
        context = {name.replace("seen.", "context."): array for name, array in see(drawn).items()}
        np.savez(folder / f"see/{number}.npz", **drawn)
        np.savez(folder / f"act/{number}.npz", sample=noise, step=np.array(number), **context)


def run(work):
    exports = Path(os.environ.get("POLICY_EXPORTS", work / "exports"), "smolvla").absolute()
    policies.exported(exports, "smolvla", "parts")
    example = dict(np.load(exports / "parts.npz"))
    expected, _ = example.pop("action"), example.pop("weight_bytes")
    record_frames(exports, example, work)
    settings = "precision='int8', inputs={'see': 'see', 'act': 'act'}, max_error=1"
    build = scons(project(work, f"{policies.declaration(exports, 'parts').removesuffix(')')}, {settings})"))
    policy, machine, turns = policy_step.ours(exports, "parts", work / "m.pkl", 1), peaks.Peaks(work), []
    error = np.linalg.norm(policy(**example) - expected) / np.linalg.norm(expected)
    for _ in range(TURNS):
        start = time.perf_counter()
        policy(**example)
        turns.append((time.perf_counter() - start, machine.per_second("bytes")))
    seconds, peak = map(statistics.median, zip(*turns))
    see, act = manifests.read(work / "m.pkl").variants
    operations = peaks.operations_in(see.kernels) + policy_step.STEPS * peaks.operations_in(act.kernels)
    table(
        "SmolVLA in int8, from observations to actions on one thread",
        ["Build (s)", "Error", "ms", "GOP", "Peak (GOP/s)", "Share of it"],
        [[build.seconds, error, 1e3 * seconds, operations / 1e9, peak / 1e9, f"{operations / seconds / peak:.0%}"]],
    )
