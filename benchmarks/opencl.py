"""Our OpenCL kernels on this machine's device, beside tinygrad's and, on an NVIDIA GPU, beside our own for CUDA.

OPENCL_MODELS="yolox_nano vittrack" picks some of the models.
"""

import json
import os

from scons_tinygrad.host import machine, opencl_device

from .harness import SHAPES, geometric_mean, project, python, ratio, real_model, scons, step_ms, table

MODELS = ("openpilot_0.8.9_dmonitoring_model", "yolox_nano", "yunet_n_320_320", "vittrack", "ppocr_det", "minilm")
BUILDS = {
    "ours": "profile='opencl'",
    "tinygrad's": "profile='opencl', TINYGRAD_OPTIMIZE=0",
    "adreno": "profile='cross-opencl:adreno'",
    "mali": "profile='cross-opencl:mali'",
    "cuda": "profile='cuda'",
}


def measure(folder, name, arguments):
    """Returns the milliseconds of its kernels, and of a whole step. Loading runs a cross-build's test vectors."""
    call = f"env.TinygradModel('m.pkl', {str(real_model(name))!r}, shapes={SHAPES.get(name)}, {arguments})"
    scons(project(folder, call))
    artifact, cache = folder / "m.pkl", {"TINYGRAD_CACHE": folder / "kernels"}
    profile = python("-m", "scons_tinygrad.cli", "profile", artifact, "--json", "--runs", 3, **cache)
    return json.loads(profile.output)["total_ms"], step_ms("ours", artifact, artifact, **cache)


def run(work):
    builds, rows = [kind for kind in BUILDS if kind != "cuda" or machine.nvidia_generation()], []
    for name in os.environ.get("OPENCL_MODELS", "").split() or MODELS:
        kernels, steps = {}, {}
        for number, kind in enumerate(builds):
            kernels[kind], steps[kind] = measure(work / f"{name} {number}", name, BUILDS[kind])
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
