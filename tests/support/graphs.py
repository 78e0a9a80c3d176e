"""Small ONNX models, and onnxruntime as the reference for any model."""

import base64
import pickle

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper


class Graph:
    def __init__(self, seed=0, opset=18):
        self.random, self.opset = np.random.default_rng(seed), opset
        self.inputs, self.nodes, self.constants, self.outputs = [], [], [], []

    def input(self, shape, name=None, dtype=np.float32):
        name = name or f"x{len(self.inputs)}"
        self.inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape))
        return name

    def constant(self, value, dtype=None):
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), f"c{len(self.constants)}"))
        return self.constants[-1].name

    def weights(self, *shape, dtype=np.float32):
        return self.constant(self.random.normal(0, 0.3, shape), dtype)

    def op(self, kind, *inputs, results=1, **attributes):
        names = [f"n{len(self.nodes)}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(kind, inputs, names, **attributes))
        return names[0] if results == 1 else names

    def output(self, value, name=None):
        self.outputs.append(name or f"y{len(self.outputs)}")
        self.nodes.append(helper.make_node("Identity", [value], self.outputs[-1:]))

    def model(self, **properties):
        graph = helper.make_graph(
            self.nodes, "test", self.inputs, [onnx.ValueInfoProto(name=name) for name in self.outputs], self.constants
        )
        opsets = {node.domain: 1 for node in self.nodes} | {"": self.opset}
        model = helper.make_model(
            graph, opset_imports=[helper.make_opsetid(*item) for item in opsets.items()], ir_version=9
        )
        helper.set_model_props(model, properties)
        return onnx.shape_inference.infer_shapes(model)


def pickled(value):
    return base64.b64encode(pickle.dumps(value)).decode()


def dense(seed=0, width=16, activation="Relu"):
    graph = Graph(seed)
    graph.output(
        graph.op(activation, graph.op("Gemm", graph.input((1, 8), "x"), graph.weights(8, width), graph.weights(width))),
        "y",
    )
    return graph.model(
        model_checkpoint=f"seed-{seed}", output_slices=pickled({"head": slice(0, 4), "tail": slice(4, None)})
    )


def small_vision(seed=0):
    """Convolutions that suit images, two kinds of input and two outputs."""
    graph = Graph(seed)
    x = graph.op(
        "Mul", graph.op("Cast", graph.input((1, 4, 8, 8), "img", np.uint8), to=1), graph.constant(1 / 255, np.float32)
    )
    x = graph.op("Relu", graph.op("Conv", x, graph.weights(8, 4, 3, 3), graph.weights(8), pads=[1] * 4))
    x = graph.op("Conv", x, graph.weights(8, 1, 3, 3), group=8, strides=[2, 2], pads=[1] * 4)
    graph.output(x, "features")
    x = graph.op("Softplus", graph.op("MatMul", graph.op("Flatten", x), graph.weights(128, 8)))
    graph.output(graph.op("Add", x, graph.input((1, 8), "offset")), "scores")
    return graph.model()


def with_state(side=4):
    """Two states that feed each other, so that one which is stale or overwritten in place shows."""
    graph = Graph()
    x, a, b = (graph.input((1, 4, side, side), name) for name in ("x_img", "a", "b"))
    mixed = graph.op("Conv", graph.op("Add", x, b), graph.weights(4, 4, 3, 3), pads=[1] * 4)
    graph.output(graph.op("Tanh", graph.op("Mul", mixed, graph.constant(0.4, np.float32))), "next_a")
    graph.output(graph.op("Transpose", a, perm=[0, 1, 3, 2]), "next_b")
    graph.output(graph.op("Conv", graph.op("Sub", a, b), graph.weights(4 * side, 4, 1, 1)), "y")
    return graph.model()


def inputs_for(model, seed=7):
    random = np.random.default_rng(seed)

    def values(spec):
        if np.dtype(spec.dtype).kind == "f":
            return random.normal(0, 1, spec.shape).astype(np.float16)
        return random.integers(0, spec.index_limit or (256 if spec.dtype == "uint8" else 2), spec.shape)

    return {name: np.asarray(values(spec), spec.dtype) for name, spec in model.inputs.items()}


def reference(path, inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    session = onnxruntime.InferenceSession(str(path), options)
    halves = {value.name for value in session.get_inputs() if value.type == "tensor(float16)"}
    results = session.run(
        None, {name: array.astype(np.float16) if name in halves else array for name, array in inputs.items()}
    )
    return {value.name: result for value, result in zip(session.get_outputs(), results)}


def assert_close(actual, expected, tolerance=1e-4):
    assert list(actual) == list(expected)
    for name, wanted in expected.items():
        assert actual[name].shape == wanted.shape, name
        wanted = wanted.astype(np.float64)
        np.testing.assert_allclose(
            actual[name], wanted, rtol=0, atol=tolerance * max(np.abs(wanted).max(), 1e-2), err_msg=name
        )


def assert_matches(model, path, tolerance=1e-4, seed=7):
    inputs = inputs_for(model, seed)
    assert_close(model(inputs), reference(path, inputs), tolerance)


def steps_with_state(path, frames):
    """What onnxruntime gives for each call of a `with_state` model."""
    steps, state = [], dict.fromkeys("ab", np.zeros_like(frames[0]))
    for frame in frames:
        steps.append(reference(path, {"x_img": frame, **state}))
        state = {name: steps[-1][f"next_{name}"] for name in state}
    return steps


def assert_follows_state(model, path, tolerance=1e-4):
    frames = [inputs_for(model, seed)["x_img"] for seed in range(5)]
    model.reset()
    for frame, expected in zip(frames, steps_with_state(path, frames)):
        assert_close(model(x_img=frame), expected, tolerance)


def sparse(array, name="w", *, flat=True, raw=True):
    def tensor(own, label):
        kind = helper.np_dtype_to_tensor_dtype(own.dtype)
        return numpy_helper.from_array(own, label) if raw else helper.make_tensor(label, kind, own.shape, own.ravel())

    indices = np.flatnonzero(array) if flat else np.argwhere(array)
    return helper.make_sparse_tensor(tensor(array[array != 0], name), tensor(indices, ""), array.shape)
