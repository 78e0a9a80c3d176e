"""How a cold build grows with the number of nodes: chains of one operator each."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from .harness import project, scons, table

SHAPE, COUNTS = (1, 8, 8, 8), (30, 300)
_TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0].astype(np.float32)
# Each with its inputs after the first. None means the chain's own input.
OPERATORS = {
    "Sin": [],
    "Atan": [],
    "Softmax": [],
    "Add": [None],
    "MatMul": [_TURN],
    "Conv": [_TURN.reshape(8, 8, 1, 1)],
    "LayerNormalization": [np.ones(8, np.float32)],
    "ScatterND": [np.array([[0, 1, 2]]), np.ones((1, 8), np.float32)],
    "Gather": [np.array([0])],
}


def chain(operator, count):
    given = {f"c{place}": array for place, array in enumerate(OPERATORS[operator])}
    others = ["y0" if array is None else name for name, array in given.items()]
    constants = [numpy_helper.from_array(array, name) for name, array in given.items() if array is not None]
    nodes = [helper.make_node(operator, [f"y{step}", *others], [f"y{step + 1}"]) for step in range(count)]
    first, last = (helper.make_tensor_value_info(f"y{step}", onnx.TensorProto.FLOAT, SHAPE) for step in (0, count))
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def seconds(work, operator, count, optimize):
    folder = work / f"{operator}_{count}_{optimize}"
    project(folder, f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})")
    onnx.save(chain(operator, count), folder / "m.onnx")
    return scons(folder).seconds


def run(work):
    for optimize, back_end in ((1, "CPU"), (0, "tinygrad")):
        times = {name: [seconds(work, name, count, optimize) for count in COUNTS] for name in OPERATORS}
        headings = ["Operator", *(f"{count} nodes (s)" for count in COUNTS), "Large / small"]
        rows = [[name, small, large, large / small] for name, (small, large) in times.items()]
        table(f"Ten times the nodes, on the {back_end} back end", headings, rows)
