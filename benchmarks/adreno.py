"""What stands for the time on an Adreno: slots, texture reads and waves, beside those of the stock recipe."""

import json

from modeld.cameras import CAMERAS
from modeld.loop import MODELS
from scons_tinygrad import profiles

from .cpu import model_files
from .harness import project, python, scons, stock_variables, table
from .opencl_counts import counts_of


def kernels_of(artifact):
    return json.loads(python("-m", "benchmarks.adreno_instructions", artifact).output)


def issued_by(artifact):
    """Returns its millions of issue slots, its kernels' waves with each weighted by its slots, and their number."""
    kernels = kernels_of(artifact)
    slots = sum(kernel["slots"] for kernel in kernels)
    return slots / 1e6, sum(kernel["waves"] * kernel["slots"] for kernel in kernels) / slots, len(kernels)


def stock_for_adreno(work, out, kind, *arguments):
    """With the flags of `cross-qcom`, which are openpilot's, and the same Mesa."""
    flags = profiles.spell(profiles.BUILT_IN["cross-qcom"], legacy=False, for_model=kind == "model")
    python("-m", "benchmarks.stock", kind, *arguments, out, **stock_variables(work) | flags)


def beside_stock(work, files):
    camera, rows, of_opencl = CAMERAS[0], [], []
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
        if name in MODELS:
            stock = sum(kernel["image_reads"] for kernel in kernels_of(folder / "stock.pkl"))
            ours = counts_of(files[name], folder / "opencl")
            reads = (count / 1e6 for count in (stock, ours.image_reads, ours.buffer_reads))
            of_opencl.append([name, ours.image_reads / stock, *reads, ours.fewest_waves, ours.launches])
    headings = ["Stock's slots (M)", "Our slots (M)", "Ours / stock"]
    headings += ["Stock's waves", "Our waves", "Stock's kernels", "Our kernels"]
    table("Through Mesa, for an Adreno 630", ["Artifact", *headings], rows)
    headings = [
        "Ours / stock",
        "Stock's texture reads (M)",
        "Ours (M)",
        "Our buffer reads (M)",
        "Fewest waves",
        "Launches",
    ]
    table("Our OpenCL kernels for an Adreno", ["Model", *headings], of_opencl)


def run(work):
    beside_stock(work, model_files(work))
