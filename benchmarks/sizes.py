"""One artifact with a range or a list of sizes, beside an artifact for each size."""

import statistics

import numpy as np

import scons_tinygrad

from .harness import project, real_model, scons, table
from .timing import median_seconds

ROUNDS = 5
# Each model's input, its shape with None for each side that varies, the range of those, and the sizes that are timed.
MODELS = {
    "minilm": ("input_ids", (1, None), range(1, 513), [1, 3, 8, 21, 100, 512]),
    "ppocr_det": ("x", (1, 3, None, None), range(32, 641, 32), [64, 160, 352, 640]),
    "yunet_s_dynamic": ("input", (1, 3, None, None), range(32, 641, 32), [64, 160, 352, 640]),
}


def built(folder, name, side, profile):
    key, shape, *_ = MODELS[name]
    shapes = {key: tuple(own or side for own in shape)}
    line = f"env.TinygradModel('m.pkl', {str(real_model(name))!r}, shapes={shapes}, profile={profile!r})"
    seconds = scons(project(folder, line)).seconds
    return scons_tinygrad.load(folder / "m.pkl", threads=1), seconds


def run(work, profile="cpu"):
    rows, builds = [], []
    for name, (_, shape, sizes, timed) in MODELS.items():
        ranged, seconds = built(work / name, name, sizes, profile)
        listed = built(work / f"{name}_listed", name, timed, profile)[0] if shape.count(None) == 1 else None
        for size in timed:
            alone, seconds_alone = built(work / f"{name}_{size}", name, size, profile)
            inputs = {key: np.ones(spec.shape, spec.dtype) for key, spec in alone.inputs.items()}
            steps = [lambda model=model, inputs=inputs: model(inputs) for model in (alone, ranged, listed) if model]
            rounds = [[median_seconds(step, 0.2) for step in steps] for _ in range(ROUNDS)]
            ms, *others = (1e3 * statistics.median(times) for times in zip(*rounds))
            rows.append([name, size, ms, others[0] / ms, others[1] / ms if listed else None])
        builds.append([name, seconds, seconds_alone])
    table(f"A call on {profile}", ["Model", "Size", "Alone (ms)", "With the range", "With the list"], rows)
    table("A cold build (s)", ["Model", "With the range", "At its largest size alone"], builds)
