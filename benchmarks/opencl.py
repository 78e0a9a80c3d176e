"""Our OpenCL kernels on this machine's device, beside tinygrad's and, on an NVIDIA GPU, beside our own for CUDA.

OPENCL_MODELS="yolox_nano vittrack" picks some of the models.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from scons_tinygrad.host import cores, machine, opencl_device

from .harness import ROOT, SHAPES, geometric_mean, project, ratio, real_model, scons, table

MODELS = ("openpilot_0.8.9_dmonitoring_model", "yolox_nano", "yunet_n_320_320", "vittrack", "ppocr_det", "minilm")
BUILDS = {
    "ours": "profile='opencl'",
    "tinygrad's": "profile='opencl', TINYGRAD_OPTIMIZE=0",
    "adreno": "profile='cross-opencl:adreno'",
    "mali": "profile='cross-opencl:mali'",
    "cuda": "profile='cuda'",
}


def build(work, name, kind):
    """With locks of its own, so that the builds for one GPU can run together."""
    call = f"env.TinygradModel('m.pkl', {str(real_model(name))!r}, shapes={SHAPES.get(name)}, {BUILDS[kind]})"
    scons(folder := project(work / name / kind, call), TINYGRAD_LOCK_DIR=folder)
    return folder / "m.pkl"


def started_timer(work, artifacts):
    command = [sys.executable, "-m", "benchmarks.opencl_step", *artifacts]
    env = os.environ | {"TINYGRAD_CACHE": str(work / "kernels")}
    return subprocess.Popen(command, cwd=ROOT, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def run(work):
    builds, rows = [kind for kind in BUILDS if kind != "cuda" or machine.nvidia_generation()], []
    names = os.environ.get("OPENCL_MODELS", "").split() or MODELS
    with ThreadPoolExecutor(cores.count()) as pool:
        built = [[pool.submit(build, work, name, kind) for kind in builds] for name in names]
        timers = [started_timer(work, [outcome.result() for outcome in own]) for own in built]
    assert all(timer.stdout.readline() == "ready\n" for timer in timers)
    for name, timer in zip(names, timers):
        kernels, steps = (dict(zip(builds, own)) for own in zip(*json.loads(timer.communicate("\n")[0])))
        shares = (own["ours"] / own["tinygrad's"] for own in (kernels, steps))
        rows.append(
            [name, *shares, ratio(steps["ours"], steps.get("cuda")), steps["ours"], steps["adreno"], steps["mali"]]
        )
    means = [geometric_mean(column) if any(column) else None for column in list(zip(*rows))[1:4]]
    headings = [
        "Model",
        "Kernels / tinygrad's",
        "Step / tinygrad's",
        "Step / our CUDA",
        "Step (ms)",
        "As Adreno",
        "As Mali",
    ]
    table(f"fp32 on {opencl_device.describe().name}", headings, [*rows, ["Geometric mean", *means]])
