"""A cold `cross-cuda` build beside the same model's `cpu` build, and the size of what it builds."""

import json
import shutil

from .cpu import model_files
from .harness import SHAPES, geometric_mean, project, scons, table


def cold_build(folder, name, file, profile):
    """Its seconds, and the artifact's bytes."""
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.TinygradModel('m.onnx', profile={profile!r}, shapes={SHAPES.get(name)})")
    shutil.copyfile(file, folder / "m.onnx")
    return scons(folder).seconds, json.loads((folder / "m_tinygrad.pkl.json").read_text())["file"]["size"]


def run(work):
    rows = []
    for name, file in model_files(work).items():
        (on_cpu, _), (crossed, size) = (
            cold_build(work / "project", name, file, each) for each in ("cpu", "cross-cuda")
        )
        rows.append([name, crossed / on_cpu, on_cpu, crossed, file.stat().st_size / 2**20, size / 2**20])
    headings = ["Model", "cross-cuda / cpu", "cpu (s)", "cross-cuda (s)", "ONNX (MiB)", "Artifact (MiB)"]
    table("Cold builds", headings, [*rows, ["Geometric mean", geometric_mean(row[1] for row in rows)]])
