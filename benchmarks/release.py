"""Builds and steps on the CPU, beside those of the first release. The two take turns."""

import json
import pickle
import shutil
import statistics
import subprocess

from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.verify.samples import Sample

from .cpu import model_files, retrain
from .harness import ROOT, SHAPES, geometric_mean, project, python, scons, table

RELEASE, ROUNDS = "d54601a", 3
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


def both_sites(work):
    """The folders that hold the release's package and today's."""
    archive = subprocess.run(["git", "archive", RELEASE, "site_scons"], cwd=ROOT, capture_output=True, check=True)
    subprocess.run(["tar", "-x", "-C", work], input=archive.stdout, check=True)
    sites = (work / "site_scons", ROOT / "site_scons")
    for site in sites:
        python("-m", "compileall", "-q", site)
    return sites


def run(work):
    sites, rows = both_sites(work), []
    for name, file in model_files(work).items():
        rounds = [[one_round(work / "project", site, name, file) for site in sites] for _ in range(ROUNDS)]
        then, now = ([statistics.median(times) for times in zip(*side)] for side in zip(*rounds))
        rows.append([name, then[0], now[0], *(ours / theirs for ours, theirs in zip(now, then))])
    means = [geometric_mean(row[column] for row in rows) for column in (3, 4, 5)]
    headings = ["Model", "Release's cold build, s", "Today's, s", "Cold ratio", "New weights ratio", "Step ratio"]
    table(f"Today's time over that of {RELEASE}", headings, [*rows, ["geometric mean", "", "", *means]])
