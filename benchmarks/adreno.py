"""What stands for the time on an Adreno: slots and waves beside stock's, and kernels beside the first release's."""

import json
import shutil

from modeld.cameras import CAMERAS
from modeld.loop import MODELS
from scons_tinygrad import profiles

from .cpu import model_files
from .harness import SHAPES, project, python, scons, stock_variables, table
from .release import FIRST_RELEASE, both_sites


def counts(folder, site, name, file):
    shutil.rmtree(folder, ignore_errors=True)
    project(folder, f"env.TinygradModel('m.onnx', profile='null', shapes={SHAPES.get(name)})")
    shutil.copyfile(file, folder / "m.onnx")
    scons(folder, PYTHONPATH=site)
    report = json.loads((folder / "m_tinygrad.pkl.report.json").read_text())
    return report["kernels"], report["image_reads"]


def issued_by(artifact):
    """Returns its millions of issue slots, its kernels' waves with each weighted by its slots, and their number."""
    kernels = json.loads(python("-m", "benchmarks.adreno_instructions", artifact).output)
    slots = sum(kernel["slots"] for kernel in kernels)
    return slots / 1e6, sum(kernel["waves"] * kernel["slots"] for kernel in kernels) / slots, len(kernels)


def stock_for_adreno(work, out, kind, *arguments):
    """With the flags of `cross-qcom`, which are openpilot's, and the same Mesa."""
    flags = profiles.spell(profiles.BUILT_IN["cross-qcom"], legacy=False, for_model=kind == "model")
    python("-m", "benchmarks.stock", kind, *arguments, out, **stock_variables(work) | flags)


def beside_stock(work, files):
    camera, rows = CAMERAS[0], []
    subjects = {name: f"TinygradModel('m.pkl', {str(files[name])!r}" for name in MODELS}
    subjects |= {f"{kind} warp": f"{kind.title()}Warp('m.pkl', camera={camera}" for kind in ("driving", "luma")}
    for name, call in subjects.items():
        folder = project(work / f"adreno {name}", f"env.{call}, profile='cross-qcom')")
        scons(folder)
        if name in MODELS:
            inputs = json.loads((folder / "m.pkl.json").read_text())["inputs"]
            arguments = "model", files[name], json.dumps({spec["name"]: spec["shape"] for spec in inputs})
        else:
            arguments = "warp", name.split()[0], *camera
        stock_for_adreno(work, folder / "stock.pkl", *arguments)
        slots, waves, kernels = zip(issued_by(folder / "stock.pkl"), issued_by(folder / "m.pkl"))
        rows.append([name, *slots, slots[1] / slots[0], *waves, *kernels])
    headings = ["Stock's slots (M)", "Our slots (M)", "Ours / stock"]
    headings += ["Stock's waves", "Our waves", "Stock's kernels", "Our kernels"]
    table("Through Mesa, for an Adreno 630", ["Artifact", *headings], rows)


def run(work):
    files, sites, rows = model_files(work), both_sites(work, FIRST_RELEASE), []
    beside_stock(work, files)
    for name, file in files.items():
        kernels, reads = zip(*(counts(work / "project", site, name, file) for site in sites))
        rows.append([name, *kernels, *reads])
    headings = [f"{measure}, {when}" for measure in ("Kernels", "Image reads") for when in (FIRST_RELEASE, "today")]
    table("On the null profile", ["Model", *headings], rows)
