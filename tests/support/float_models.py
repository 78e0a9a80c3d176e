"""Float models for the build to quantise, their frames, and their error as onnxruntime measures it."""

import itertools

import numpy as np

from . import graphs
from .graphs import Graph


def dense_layers(graph, x, widths, dtype=np.float32):
    for depth, width in itertools.pairwise(widths):
        weights = graph.constant(graph.random.normal(0, depth**-0.5, (depth, width)), dtype)
        x = graph.op("Relu", graph.op("Add", graph.op("MatMul", x, weights), graph.weights(width, dtype=dtype)))
    return x


def perceptron(dtype=np.float32, opset=18):
    graph = Graph(opset=opset)
    graph.output(dense_layers(graph, graph.input((6, 64), "x", dtype), (64, 96, 40), dtype), "y")
    return graph.model()


def vision(opset=18):
    """Has every kind of product that is quantised: padded, depthwise, grouped and pointwise ones, and a Gemm."""
    graph = Graph(opset=opset)
    x = graph.op("Relu", graph.op("Conv", graph.input((1, 3, 12, 12), "x"), graph.weights(16, 3, 5, 5), pads=[2] * 4))
    y = graph.op("Tanh", graph.op("Conv", x, graph.weights(16, 1, 3, 3), graph.weights(16), group=16, pads=[1] * 4))
    y = graph.op("Add", graph.op("Conv", y, graph.weights(16, 16, 1, 1)), x)
    y = graph.op("Conv", y, graph.weights(8, 8, 3, 3), group=2, strides=[2, 2], auto_pad="SAME_UPPER")
    graph.output(y, "features")
    graph.output(
        graph.op("Gemm", graph.op("Flatten", y), graph.weights(24, 288), graph.weights(24), transB=1, alpha=0.5)
    )
    return graph.model()


def with_a_fragile_layer(offset=300.0):
    """The layer `fragile` takes differences of inputs that share a large part, which rounding does not keep."""
    graph = Graph()
    x = graph.input((6, 64), "x")
    shared = graph.op(
        "Add", x, graph.op("Mul", graph.op("ReduceSum", x, graph.constant([1])), graph.constant(offset, "f"))
    )
    weights = graph.random.normal(0, 0.1, (64, 40))
    fragile = graph.op("MatMul", shared, graph.constant(weights - weights.mean(0), np.float32))
    graph.nodes[-1].name = "fragile"
    graph.output(graph.op("Add", fragile, dense_layers(graph, x, (64, 96, 40))), "y")
    return graph.model()


def frames(count, shape=(6, 64), seed=0):
    return np.random.default_rng(seed).normal(0, 1, (count, *shape)).astype(np.float32)


def errors(model, path, samples):
    """Returns the RMS of each output's difference from onnxruntime's, over the RMS of that."""
    actual, expected = [model(own) for own in samples], [graphs.reference(path, own) for own in samples]
    stacks = {
        name: [np.concatenate([own[name].ravel() for own in side]).astype(float) for side in (actual, expected)]
        for name in actual[0]
    }
    return {name: np.linalg.norm(ours - right) / np.linalg.norm(right) for name, (ours, right) in stacks.items()}


def unseen_error(model, path, shape=(6, 64)):
    return max(errors(model, path, [{"x": frame} for frame in frames(20, shape, seed=1)]).values())
