"""On an NVIDIA GPU: each model's step beside PyTorch's, then the driving warp and the frame loop.

The last two are left out if models are named.

Usage: python -m benchmarks.gpu [--release FOLDER] [--tune N] [--work FOLDER] [MODEL...]
It needs torch, torchvision and timm. FOLDER is the site_scons of the latest release, to be timed too.
"""

import argparse
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import scons_tinygrad
from modeld import cameras, constants
from models.sources import REQUIRED

from . import harness, timing
from .harness import ROOT, geometric_mean, project, python, scons, table
from .torch_models import LARGE, MODELS, POLICIES, SMALL

YOLOX = "yolox_nano"
# With a tolerance a build runs its reference fewer times, which for a billion weights saves minutes.
ARGUMENTS = {
    YOLOX: "precision='fp16'",
    "decoder_token": "tolerance=0.03, shapes={'past.0': (1, 8, range(1025), 64)}, state={'past.*': 'present.*'}",
    **dict.fromkeys(("decoder_prefill", "smolvla", "pi0", "pi0_bf16"), "tolerance=0.03"),
}


def write_model(name, folder):
    path = folder / f"{name}.onnx"
    if name in MODELS:
        python("-m", "benchmarks.torch_models", folder, name, OMP_NUM_THREADS=2)
    elif name in REQUIRED:
        python("-m", "models.reference", path)
    else:
        shutil.copyfile(harness.real_model(name), path)
    return path


def build(model, label, arguments="", **variables):
    """With locks of its own: the GPU is large enough for all the builds at once."""
    folder = project(
        model.parent / label / model.stem, f"env.TinygradModel('m.pkl', {str(model)!r}, profile='cuda', {arguments})"
    )
    seconds = scons(folder, TINYGRAD_LOCK_DIR=folder, **variables).seconds
    print(f"{model.stem}, {label}: built in {seconds:.0f} s", file=sys.stderr)
    return str(folder / "m.pkl")


def prepare(name, work, options):
    """Returns the process that will time it, and its artifacts."""
    model = write_model(name, work)
    print(f"{name}: exported", file=sys.stderr)
    command = [sys.executable, "-m", "benchmarks.gpu_step", model]
    timer = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    artifacts = {"ours": build(model, "ours", ARGUMENTS.get(name, ""))}
    if options.release:
        paths = os.pathsep.join([str(options.release), os.environ.get("PYTHONPATH", "")])
        try:
            artifacts["release"] = build(
                model, "release", ARGUMENTS[YOLOX] if name == YOLOX else "tolerance=0.5", PYTHONPATH=paths
            )
        except harness.Failed as failure:
            print(f"{name}: the release does not build it: {str(failure)[-300:]}", file=sys.stderr)
    assert timer.stdout.readline() == "ready\n"
    return timer, artifacts


def compare_steps(names, work, options):
    with ThreadPoolExecutor(len(names)) as pool:
        prepared = [pool.submit(prepare, name, work, options) for name in names]
    rows, peers, others = (
        [],
        ["PyTorch", "torch.compile"],
        ["release"] * bool(options.release) + ["tuned"] * bool(options.tune),
    )
    for name, outcome in zip(names, prepared):
        if failure := outcome.exception():
            print(f"{name} is left out: {failure!r}"[-2000:], file=sys.stderr)
            continue
        model, (timer, artifacts) = work / f"{name}.onnx", outcome.result()
        if options.tune:
            artifacts["tuned"] = build(model, "tuned", ARGUMENTS.get(name, ""), TINYGRAD_TUNE=options.tune)
        if not (answer := timer.communicate(json.dumps(artifacts) + "\n")[0]):
            print(f"{name} is left out, as it could not be timed", file=sys.stderr)
            continue
        times = json.loads(answer)
        manifest = json.loads(Path(f"{artifacts['ours']}.json").read_text())
        ratio = times["ours"] / min(times[peer] for peer in peers if peer in times)
        size = sum(own.stat().st_size for own in work.glob(f"{name}.onnx*"))
        facts = [manifest["stats"]["kernels"], times["difference"], manifest["file"]["size"] / size]
        rows.append([name, ratio, *(times.get(column) for column in ("ours", *peers, *others)), *facts])
        print(*rows[-1], file=sys.stderr, flush=True)
    headings = ["Model", "Ours / faster PyTorch", *(f"{column} (ms)" for column in ("Ours", *peers, *others))]
    headings += ["Launches", "Difference from PyTorch", "Artifact / ONNX"]
    table("A step", headings, [*rows, ["Geometric mean", geometric_mean(row[1] for row in rows)]])


def time_the_monorepo(work):
    folder, camera = harness.checkout(work / "monorepo"), cameras.CAMERAS[0]
    built = scons(folder, "profile=cuda").seconds
    warp = scons_tinygrad.load(folder / "models" / cameras.driving_warp(camera))
    road, wide = (np.float32(cameras.centred_view(camera, constants.DRIVING_SIZE, share)) for share in (0.5, 1))
    frames = np.random.default_rng(0).integers(0, 256, (16, *warp.inputs["frame"].shape), np.uint8)
    buffers = [warp.buffer("frame"), warp.buffer("big_frame")]
    sources = {
        "from numpy, the same two frames": frames[:2],
        "from numpy, 16 frames in turn": frames,
        "from its own buffers": buffers,
    }

    def warp_ms(source):
        pairs = itertools.cycle(zip(source[::2], source[1::2]))

        def step():
            frame, big_frame = next(pairs)
            warp.tensors(frame=frame, M=road, big_frame=big_frame, big_M=wide)
            warp._engine._uploads.wait()

        return 1e3 * timing.median_seconds(step)

    loop = json.loads(python("-m", "modeld", "--frames", 500, "--json", cwd=folder).output)
    rows = [
        ["scons -j8 profile=cuda (s)", built],
        *([f"Driving warp {name} (ms)", warp_ms(source)] for name, source in sources.items()),
    ]
    rows += [
        ["modeld (frames a second)", loop["frames_per_second"]],
        *([f"  {stage} (ms)", ms] for stage, ms in loop["stage_ms"].items()),
    ]
    table("The monorepo", ["Measure", "Result"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"by default, all but {', '.join(POLICIES)}")
    parser.add_argument("--release", type=Path)
    parser.add_argument("--tune", type=int)
    parser.add_argument("--work", type=Path, help="an empty folder in which to keep what is built")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (options.work or Path(temporary)).absolute()
        compare_steps(options.models or [*SMALL, YOLOX, *REQUIRED, *LARGE], work, options)
        if not options.models:
            time_the_monorepo(work)


if __name__ == "__main__":
    main()
