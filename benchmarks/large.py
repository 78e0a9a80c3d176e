"""A model with 5.3 GiB of external data, two of whose tensors are over 2 GiB each, as a pickle and as libraries.

It needs 16 GiB of memory, and 20 GiB of disk. Each build's progress lines go to standard error.
"""

import shutil
import sys

import numpy as np
import onnx
from onnx import TensorProto, helper

from . import process_tree
from .harness import project, python, scons, table

WORDS, WIDTH, HIDDEN, LAYERS = 150_000, 4096, 8192, 3
IDS = [0, WORDS // 2, WORDS - 1]  # the last one's row lies over 2 GiB into its table
BUILDS = {
    "pickle": ("m.pkl", "env.TinygradModel('m.pkl', '../m.onnx')"),
    "shared library": ("libm.so", "env.ModelLibrary('m', '../m.onnx', shared=True)"),
    "cross-cuda library": (None, "env.ModelLibrary('m', '../m.onnx', profile='cross-cuda')"),
}
CALL = """
import sys, time, numpy, scons_tinygrad
start = time.perf_counter()
model, expected = scons_tinygrad.load(sys.argv[1]), numpy.load("../expected.npy")
print(time.perf_counter() - start, abs(model(ids=numpy.array({ids}))["y"] - expected).max() / abs(expected).max())
"""
_ROWS_AT_ONCE = 512


def write_model(folder):
    """Also works out its result in float64, a few rows at a time, so that this process never holds a whole tensor."""
    shapes = [(WORDS, WIDTH), *[(WIDTH, HIDDEN), (HIDDEN, WIDTH)] * LAYERS, (WIDTH, WORDS)]
    random, tensors, nodes, x = np.random.default_rng(0), [], [], None
    with (folder / "m.data").open("wb") as file:
        for number, (rows, columns) in enumerate(shapes):
            tensor = TensorProto(name=f"w{number}", data_type=TensorProto.FLOAT, dims=(rows, columns))
            tensor.data_location = TensorProto.EXTERNAL
            for key, value in {"location": "m.data", "offset": file.tell(), "length": 4 * rows * columns}.items():
                tensor.external_data.add(key=key, value=str(value))
            tensors.append(tensor)
            if number:
                nodes.append(helper.make_node("MatMul", [f"x{number - 1}", tensor.name], [f"product{number}"]))
                nodes.append(helper.make_node("Tanh", [f"product{number}"], [f"x{number}"]))
            else:
                nodes.append(helper.make_node("Gather", [tensor.name, "ids"], ["x0"]))
                x = np.float64(np.arange(WORDS) == np.array(IDS)[:, None])
            product = np.zeros((len(IDS), columns))
            for first in range(0, rows, _ROWS_AT_ONCE):
                block = random.random((min(_ROWS_AT_ONCE, rows - first), columns), np.float32) - np.float32(0.5)
                block *= (12 / rows) ** 0.5 if number else 1
                file.write(block.data)
                product += x[:, first : first + len(block)] @ block
            x = np.tanh(product) if number else product
    nodes[-1].output[0] = "y"
    ids = helper.make_tensor_value_info("ids", TensorProto.INT64, [len(IDS)])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, x.shape)
    graph = helper.make_graph(nodes, "large", [ids], [y], tensors)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), folder / "m.onnx")
    np.save(folder / "expected.npy", x)


def measured(work, title):
    (artifact, line), weight_bytes = BUILDS[title], (work / "m.data").stat().st_size
    with process_tree.measuring() as usage:
        build = scons(folder := project(work / "build", line), TINYGRAD_LOCK_DIR=folder)
    print(build.output, file=sys.stderr)
    called = python("-c", CALL.format(ids=IDS), artifact, cwd=folder).output.split() if artifact else []
    shutil.rmtree(folder)
    peak = max(usage.peak_bytes, build.peak_bytes) / weight_bytes
    return [title, build.seconds, usage.cpu_seconds, peak, *(list(map(float, called)) or [None, None])]


def run(work):
    write_model(work)
    headings = ["Artifact", "Build (s)", "CPU (s)", "Peak memory / weights", "`load` (s)", "Error from float64"]
    table("5.3 GiB of weights", headings, [measured(work, title) for title in BUILDS])
