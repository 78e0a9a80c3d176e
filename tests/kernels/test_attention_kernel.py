"""The CPU's fused attention, in the forms that exporters write, against onnxruntime and numpy."""

import numpy as np
import pytest

from support import decoders, graphs, transformers
from support.gpu_networks import Halves
from support.transformers import drawn, shaped, turned


def attention_kernels(manifest):
    return sum(kernel["name"].startswith("attention") for kernel in manifest["kernels"])


def any_attention(net):
    batch, groups, rows = drawn(net, 1, 2), drawn(net, 1, 3), drawn(net, 1, 5, 13, 150)
    count, depth = drawn(net, 2, 33, 64, 81, 200), drawn(net, 5, 16, 64, 72, 256)
    heads, width = groups * drawn(net, 1, 4), drawn(net, 8, 12, 40, 64, 72, 256)
    queries = net.input((batch, heads, rows, depth))
    keys, values = (turned(net, net.input((batch, count, groups, own)), 0, 2, 1, 3) for own in (depth, width))
    net.output(transformers.attended(net, queries, keys, values, (batch, heads, groups, rows, count, depth, width)))


@pytest.mark.parametrize("seed", range(4))
def test_any_sizes_and_masks(builder, seed):
    net = Halves(np.float32, seed)
    for _ in range(4):
        any_attention(net)
    graphs.assert_matches(builder.build(net.model()), builder / "m.onnx", 1e-5)
    assert attention_kernels(builder.manifest()) == 4


@pytest.mark.parametrize("seed", range(3))
def test_a_whole_layer_with_a_fixed_cache(builder, seed):
    transformers.layer(net := Halves(np.float32, seed), cached=77)
    graphs.assert_matches(builder.build(net.model()), builder / "m.onnx", 1e-4)
    assert attention_kernels(builder.manifest()) == 1


@pytest.mark.parametrize("form", [decoders.plain, decoders.fused])
def test_it_stops_at_the_end_of_a_growing_cache(builder, form):
    model = builder.build(form(), shapes=decoders.shapes(cache=150), state=decoders.STATE)
    decoders.assert_follows(model, builder / "m.onnx", counts=(7, 1, 20, 20, 15, 1, 1, 20, 20, 20, 3, 1))
    assert all(attention_kernels(own) == 1 for own in (builder.manifest(), *builder.manifest()["others"]))


def with_a_bias(*, is_guarded=False, returns_weights=False):
    net = Halves(np.float32)
    queries, keys, values = (net.input((rows, 16), name) for rows, name in ((7, "q"), (150, "k"), (150, "v")))
    scores = net.op("Add", net.op("MatMul", queries, turned(net, keys, 1, 0)), net.input((7, 150), "bias"))
    weights = net.op("Softmax", scores)
    weights = net.op("Where", net.op("IsNaN", weights), net.number(0), weights) if is_guarded else weights
    net.output(net.op("MatMul", weights, values), "y")
    if returns_weights:
        net.output(shaped(net, weights, -1))
    return net.model()


@pytest.mark.parametrize("is_guarded", [False, True])
def test_extreme_scores(builder, is_guarded):
    model = builder.build(with_a_bias(is_guarded=is_guarded))
    inputs = graphs.inputs_for(model)
    bias = inputs["bias"]
    bias[0], bias[1, :130], bias[2] = -np.inf, -np.inf, np.finfo(np.float32).min
    bias[3, 70], bias[4, 140], bias[5] = np.nan, np.inf, np.arange(150) * 3 - 200
    with np.errstate(invalid="ignore"):
        scores = (inputs["q"] @ inputs["k"].T + bias).astype(np.float64)
        powers = np.exp(scores - scores.max(1, keepdims=True))
        weights = powers / powers.sum(1, keepdims=True)
    expected = (np.nan_to_num(weights) if is_guarded else weights) @ inputs["v"]
    np.testing.assert_allclose(model(inputs)["y"], expected, atol=1e-4, equal_nan=True)
    assert attention_kernels(builder.manifest()) == 1


def test_weights_that_are_returned_are_not_computed_twice(builder):
    graphs.assert_matches(builder.build(with_a_bias(returns_weights=True)), builder / "m.onnx", 1e-5)
    assert not attention_kernels(builder.manifest())


def test_transposed_angles_are_turned_once_for_all_the_heads(builder):
    net = Halves(np.float32)
    cosines = net.op("Cos", turned(net, net.input((16, 21)), 1, 0))
    for heads in (3, 9):
        net.output(net.op("Mul", net.input((heads, 21, 16)), cosines))
    graphs.assert_matches(builder.build(net.model()), builder / "m.onnx", 1e-5)
    assert sum(kernel["name"].startswith("transpose") for kernel in builder.manifest()["kernels"]) == 1
