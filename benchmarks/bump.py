"""The rebuild after a bump of tinygrad, beside the stock recipe. Both sides keep their caches."""

import json
import shutil

from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.host import toolchain

from .cpu import model_files
from .harness import SHAPES, Failed, geometric_mean, project, python, ratio, scons, stock_variables, table


def bump(checkout):
    """A change to the scheduler that leaves tinygrad's kernels as they were, which is the stock recipe's best case."""
    with (checkout / "tinygrad/schedule/rangeify.py").open("a") as file:
        file.write("\n# bumped\n")


def measure(work, checkout, name, file):
    folder = project(work / name, f"env.TinygradModel('m.onnx', shapes={SHAPES.get(name)})")
    shutil.copyfile(file, folder / "m.onnx")
    scons(folder, TINYGRAD_ROOT=checkout)
    shapes = json.dumps({spec.name: spec.shape for spec in manifests.read(folder / "m_tinygrad.pkl").inputs})

    def stock(device):
        arguments = "-m", "benchmarks.stock", "model", folder / "m.onnx", shapes, folder / "stock.pkl"
        try:
            return python(*arguments, PYTHONPATH=checkout, **stock_variables(work, device)).seconds
        except Failed:
            return None

    device = next(filter(stock, ("CPU:LLVM", "CPU")), None)
    bump(checkout)
    ours = scons(folder, TINYGRAD_ROOT=checkout)
    no_op = scons(folder, TINYGRAD_ROOT=checkout)
    bump(checkout)
    theirs = device and stock(device)
    return [name, theirs, ours.seconds, ratio(theirs, ours.seconds), ours.seconds / no_op.seconds]


def run(work):
    checkout = work / "checkout"
    shutil.copytree(toolchain.package_folder("tinygrad"), checkout / "tinygrad")
    rows = [measure(work, checkout, name, file) for name, file in model_files(work).items()]
    rows.append(["geometric mean", "", "", *(geometric_mean(row[column] for row in rows) for column in (3, 4))])
    table("After a bump of tinygrad", ["Model", "Stock (s)", "Ours (s)", "Times faster", "Ours / a no-op"], rows)
