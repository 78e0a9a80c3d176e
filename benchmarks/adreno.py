"""Kernels and image reads on the `null` profile, beside the first release's. They stand for the time on an Adreno."""

import json
import shutil

from .cpu import model_files
from .harness import SHAPES, project, scons, table
from .release import RELEASE, both_sites


def counts(folder, site, name, file):
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.TinygradModel('m.onnx', profile='null', shapes={SHAPES.get(name)})")
    shutil.copyfile(file, folder / "m.onnx")
    scons(folder, PYTHONPATH=site)
    report = json.loads((folder / "m_tinygrad.pkl.report.json").read_text())
    return report["kernels"], report["image_reads"]


def run(work):
    sites, rows = both_sites(work), []
    for name, file in model_files(work).items():
        kernels, reads = zip(*(counts(work / "project", site, name, file) for site in sites))
        rows.append([name, *kernels, *reads])
    headings = [f"{measure}, {when}" for measure in ("Kernels", "Image reads") for when in (RELEASE, "today")]
    table("On the null profile", ["Model", *headings], rows)
