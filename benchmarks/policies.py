"""A diffusion policy and SmolVLA, each exported in three ways: cold builds, and calls beside onnxruntime.

TORCH_PYTHON names a Python with torch and onnxscript, if this one has neither. POLICY_EXPORTS names a folder that keeps
the exports, which take 8 GB, for the next run. POLICIES="smolvla:loop diffusion:parts" picks some of the six.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.host import cores

from . import process_tree
from .harness import ROOT, project, python, scons, table

ALL = [f"{policy}:{form}" for policy in ("diffusion", "smolvla") for form in ("unrolled", "loop", "parts")]
PROFILES = ("cpu", "cross-cuda")


def exported(folder, policy, form):
    """Returns the bytes of PyTorch's own parameters."""
    if not (record := folder / f"{form}.npz").exists():
        command = [os.environ.get("TORCH_PYTHON", sys.executable), "-m", "benchmarks.policy_networks"]
        subprocess.run([*command, folder, policy, form], cwd=ROOT, stdout=sys.stderr, check=True)
    return int(np.load(record)["weight_bytes"])


def declaration(exports, form):
    if form != "parts":
        return f"env.TinygradModel('m.pkl', {str(exports / f'{form}.onnx')!r})"
    entries = {name: str(exports / f"{name}.onnx") for name in ("see", "act")}
    return f"env.TinygradModel('m.pkl', entries={entries}, state={{'context.*': 'seen.*'}})"


def built(folder, exports, form, profile, weight_bytes):
    """The build is cold, with no kernel in any cache, and includes its verification."""
    project(folder, declaration(exports, form))
    with process_tree.measuring() as usage:
        build = scons(folder, TINYGRAD_PROFILE=profile, TINYGRAD_LOCK_DIR=folder)
    manifest, peak = manifests.read(folder / "m.pkl"), max(usage.peak_bytes, build.peak_bytes)
    return [build.seconds, usage.cpu_seconds, peak / weight_bytes, f"{manifest.file.size / weight_bytes:.3f}"]


def called(exports, form, artifact):
    threads = min(cores.count(), 2)
    (ours, our_error), (theirs, their_error) = (
        map(float, python("-m", "benchmarks.policy_step", engine, exports, form, artifact, threads).output.split()[-2:])
        for engine in ("ours", "onnxruntime")
    )
    return [threads, 1e3 * ours, 1e3 * theirs, ours / theirs, our_error, their_error]


def run(work):
    builds, calls = [], []
    for policy, form in (name.split(":") for name in os.environ.get("POLICIES", "").split() or ALL):
        exports = Path(os.environ.get("POLICY_EXPORTS", work / "exports"), policy).absolute()
        weight_bytes = exported(exports, policy, form)
        for profile in PROFILES:
            figures = built(folder := work / "build", exports, form, profile, weight_bytes)
            builds.append([policy, form, profile, weight_bytes / 1e6, *figures])
            print(*builds[-1], file=sys.stderr, flush=True)
            if profile == "cpu":
                calls.append([policy, form, *called(exports, form, folder / "m.pkl")])
                print(*calls[-1], file=sys.stderr, flush=True)
            shutil.rmtree(folder)
    headings = ["Weights (MB)", "Build (s)", "CPU (s)", "Peak memory / weights", "Artifact / weights"]
    table("Cold builds of policies", ["Policy", "Export", "Profile", *headings], builds)
    headings = ["Threads", "Ours (ms)", "onnxruntime", "Ratio", "Our error", "onnxruntime's"]
    table("From observations to actions. Errors are from PyTorch's", ["Policy", "Export", *headings], calls)
