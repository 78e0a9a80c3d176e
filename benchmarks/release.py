"""Builds and steps on the CPU, beside those of the latest release. The two alternate."""

import json
import pickle
import shutil
import statistics
import subprocess

import numpy as np

from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.verify.samples import Sample

from .cpu import model_files, retrain
from .harness import ROOT, SHAPES, geometric_mean, project, python, scons, table

FIRST_RELEASE, LATEST_RELEASE, ROUNDS = "d54601a", "8ce159c", 3
STEP = """
import pickle, sys, time, scons_tinygrad
model, inputs = scons_tinygrad.load("m_tinygrad.pkl", threads=1), pickle.load(open("inputs", "rb"))
times, end = [], time.perf_counter() + 0.5
while len(times) < 5 or time.perf_counter() < end:
    start = time.perf_counter()
    model(inputs)
    times.append(time.perf_counter() - start)
print(sorted(times)[len(times) // 2])
"""


def one_round(folder, site, name, file):
    """The seconds of a cold build, of one with new weights, and of a step."""
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.TinygradModel('m.onnx', shapes={SHAPES.get(name)})")
    shutil.copyfile(file, folder / "m.onnx")
    cold = scons(folder, PYTHONPATH=site).seconds
    retrain(folder / "m.onnx")
    again = scons(folder, PYTHONPATH=site).seconds
    inputs = Sample(1).inputs(manifests.read(folder / "m_tinygrad.pkl").inputs)
    (folder / "inputs").write_bytes(pickle.dumps(inputs))
    return cold, again, json.loads(python("-c", STEP, cwd=folder, PYTHONPATH=site).output)


def warp_round(folder, site, builder):
    """The seconds of a cold build and of a step, under a mild perspective."""
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.{builder}('m_tinygrad.pkl', camera=(1928, 1208))")
    cold, manifest = scons(folder, PYTHONPATH=site).seconds, manifests.read(folder / "m_tinygrad.pkl")
    inputs = Sample(1).inputs([spec for spec in manifest.inputs if spec.name not in manifest.state])
    zoom = 3 if builder == "DrivingWarp" else 1.2
    matrix = np.array([[zoom, 0.05, 40], [-0.03, zoom, 30], [1e-5, 2e-5, 1]], np.float32)
    (folder / "inputs").write_bytes(pickle.dumps(inputs | {name: matrix for name in inputs if name.endswith("M")}))
    return cold, json.loads(python("-c", STEP, cwd=folder, PYTHONPATH=site).output)


def compared(measure, work, sites, *arguments):
    """The two cold builds' seconds, then today's median over the release's for each thing that is timed."""
    rounds = [[measure(work / "project", site, *arguments) for site in sites] for _ in range(ROUNDS)]
    then, now = ([statistics.median(times) for times in zip(*side)] for side in zip(*rounds))
    return [then[0], now[0], *(ours / theirs for ours, theirs in zip(now, then))]


def both_sites(work, release):
    """The folders that hold the release's package and today's."""
    archive = subprocess.run(["git", "archive", release, "site_scons"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", work], input=archive.stdout, check=True)
    sites = (work / "site_scons", ROOT / "site_scons")
    for site in sites:
        python("-m", "compileall", "-q", site)
    return sites


def run(work):
    sites = both_sites(work, LATEST_RELEASE)
    cold = ["Cold build, release (s)", "Cold build, today (s)", "Cold build, ratio"]
    rows = [[name, *compared(warp_round, work, sites, name)] for name in ("DrivingWarp", "LumaWarp")]
    table("Warps: today's time over the release's", ["Warp", *cold, "Step, ratio"], rows)
    rows = [[name, *compared(one_round, work, sites, name, file)] for name, file in model_files(work).items()]
    rows.append(["geometric mean", "", "", *(geometric_mean(row[column] for row in rows) for column in (3, 4, 5))])
    table("Models: today's time over the release's", ["Model", *cold, "New weights, ratio", "Step, ratio"], rows)
