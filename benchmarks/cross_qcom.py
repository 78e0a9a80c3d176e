"""Cold cross-builds for Adreno beside those of the first release. The two take turns."""

import shutil

from .cpu import model_files
from .harness import SHAPES, geometric_mean, project, scons, table
from .release import FIRST_RELEASE, both_sites

MODELS = ("go1_policy", "openpilot_0.8.9_dmonitoring_model", "yunet_n_320_320", "driving_vision", "driving_policy")


def cold_build(folder, site, name, file):
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.TinygradModel('m.pkl', {str(file)!r}, shapes={SHAPES.get(name)}, profile='cross-qcom')")
    return scons(folder, PYTHONPATH=site).seconds


def run(work):
    sites, files, rows = both_sites(work, FIRST_RELEASE), model_files(work), []
    for name in MODELS:
        then, now = (cold_build(work / "project", site, name, files[name]) for site in sites)
        rows.append([name, then, now, then / now])
    rows.append(["geometric mean", "", "", geometric_mean(row[3] for row in rows)])
    table("Cold cross-qcom builds", ["Model", f"{FIRST_RELEASE} (s)", "Today (s)", "Times faster"], rows)
