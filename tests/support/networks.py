"""Small models that tests of both tiers build."""

import numpy as np
import pytest

from scons_tinygrad import Error

from .graphs import Graph

SELECTION = """(float[6] x, float[1] total) => (float[?] kept, float[1] next_total) {
    kept = Compress(x, Greater(x, [0.0]))  next_total = Add(total, ReduceSum(kept)) }"""


def picture_network(dtype=np.float32):
    graph = Graph()
    x = graph.op("Cast", graph.input((1, 3, 32, 32), "x", dtype), to=1)
    graph.output(graph.op("Relu", graph.op("Conv", x, graph.weights(8, 3, 3, 3), strides=[2, 2])), "y")
    graph.output(x, "seen")
    return graph.model()


CACHE = """(float[1,4] row, int64[1] skip, float[4,4] cache, int64[1] filled)
    => (float[4] y, float[4,4] next_cache, int64[1] next_filled) {
    next_cache = ScatterND(cache, Unsqueeze(Add(filled, Where(Greater(skip, [1]), [9], [0])), [0]), row)
    next_filled = Add(filled, [1])
    y = ReduceSum<keepdims=0>(next_cache, [0]) }"""


def assert_a_failed_call_leaves_the_cache(model):
    row = np.ones((1, 4), np.float32)
    for step in range(1, 5):
        with pytest.raises(Error, match="node 'next_cache' is given an index beyond its tensor"):
            model(row=50 * row, skip=[2])
        assert model(row=row, skip=[0])["y"].tolist() == [step] * 4
    with pytest.raises(Error, match="if a cache is full, reset the state"):
        model(row=row, skip=[0])
    model.reset()
    assert model(row=row, skip=[0])["y"].tolist() == [1] * 4


def deep_network(*, is_quantised, gain=1.0):
    """The gain is that of one filter, in the second of six layers. In floats, an offset hides it in the output."""
    graph, channels = Graph(opset=13), 3

    def rounded(value, scale, zero):
        settings = graph.constant(scale, np.float32), graph.constant(zero, np.uint8)
        quantised = graph.op("QuantizeLinear", value, *settings)
        return graph.op("DequantizeLinear", quantised, *settings) if is_quantised else value

    x = rounded(graph.op("Tanh", graph.op("Mul", graph.input((1, 3, 24, 24)), graph.constant(0.01, "f"))), 0.008, 128)
    for layer in range(6):
        levels = graph.constant(graph.random.integers(-127, 128, (32, channels, 3, 3)), np.int8)
        scales = np.where((np.arange(32) == 5) & (layer == 1), gain, 1) * (2 / 9 / channels) ** 0.5 / 73
        weights = graph.op("DequantizeLinear", levels, graph.constant(scales, np.float32), axis=0)
        x = graph.op("Conv", x, weights, graph.constant(graph.random.normal(0, 0.1, 32), np.float32), pads=[1] * 4)
        x, channels = rounded(graph.op("Relu", x), 0.0137, 7), 32
    graph.output(x if is_quantised else graph.op("Add", x, graph.constant(1000, np.float32)))
    return graph.model()


def assert_names_the_filter(refusal, model):
    """For a `deep_network` that was compiled with another gain."""
    second = [node.output[0] for node in model.graph.node if node.op_type == "Conv"][1]
    assert "failed: tensor " in refusal and "the worst is [0, 5, " in refusal
    assert f"{second!r} (Conv)" in refusal.partition("It first goes wrong in")[2]


def chain(gain=1):
    """Three layers with a state. The gain is of the second's weights."""
    graph = Graph()
    x = graph.op("Add", graph.input((1, 4, 6, 6), "x"), graph.input((1, 4, 1, 1), "memory"))
    for number in range(3):
        weights = np.random.default_rng(number).normal(0, 0.2, (4, 4, 3, 3)) * (gain if number == 1 else 1)
        x = graph.op("Conv", x, graph.constant(weights, np.float32), pads=[1] * 4)
        graph.nodes[-1].name = f"layer{number}"
        x = graph.op("Tanh", x)
    graph.output(x, "y")
    graph.output(graph.op("GlobalAveragePool", x), "next_memory")
    return graph.model()


def detector(score_factor=1.0, logit_factor=1.0):
    """Boxes of hundreds of pixels share an output with scores of about 1e-9."""
    graph = Graph()
    x = graph.input((1, 16, 8))
    boxes = graph.op("Mul", graph.op("MatMul", x, graph.weights(8, 4)), graph.constant(400, np.float32))
    logits = graph.op("MatMul", x, graph.constant(graph.random.normal(0, 1e-4, (8, 3)), np.float32))
    logits = graph.op("Add", logits, graph.constant(-20 * logit_factor, np.float32))
    scores = graph.op("Mul", graph.op("Sigmoid", logits), graph.constant(score_factor, np.float32))
    graph.output(graph.op("Concat", boxes, scores, axis=2), "found")
    return graph.model()


def product(dtype, factor=1.0):
    graph = Graph()
    graph.weights(4, dtype=np.float16)  # used by nothing
    weights = graph.constant(graph.random.normal(0, 0.3, (64, 32)) * factor, dtype)
    graph.output(graph.op("MatMul", graph.input((4, 64), dtype=dtype), weights))
    return graph.model()


def assert_sees_small_scores(builder, profile):
    for mutant in (detector(score_factor=0), detector(logit_factor=1.001)):
        refusal = builder.refusal(detector(), profile=profile, mutant=mutant)
        assert "output 'found' differs in 48 of 112 elements" in refusal
    builder.build(profile=profile)
