"""Cold cross-builds for a GPU beside the same model's `cpu` build. CROSS_PROFILES picks other profiles."""

import os
import shutil

from .cpu import model_files
from .harness import SHAPES, geometric_mean, project, scons, table


def cold_seconds(folder, name, file, profile):
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.TinygradModel('m.onnx', profile={profile!r}, shapes={SHAPES.get(name)})")
    shutil.copyfile(file, folder / "m.onnx")
    return scons(folder).seconds


def run(work):
    profiles, rows = os.environ.get("CROSS_PROFILES", "cross-cuda cross-opencl").split(), []
    for name, file in model_files(work).items():
        on_cpu, *crossed = (cold_seconds(work / "project", name, file, each) for each in ("cpu", *profiles))
        rows.append([name, on_cpu, *(seconds / on_cpu for seconds in crossed)])
    means = map(geometric_mean, list(zip(*rows))[2:])
    table(
        "Cold builds",
        ["Model", "cpu (s)", *(f"{own} / cpu" for own in profiles)],
        [*rows, ["Geometric mean", "", *means]],
    )
