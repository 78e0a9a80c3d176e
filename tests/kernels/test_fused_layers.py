"""The layers that onnxruntime's tools fuse, in whole builds: each is verified, even if onnxruntime's CPU lacks it."""

import math

import numpy as np
import pytest

from scons_tinygrad import Error
from support import attention_cases, families, graphs
from support.attention_cases import GROUPS, HEADS, MICROSOFT, SIZE
from support.operator_cases import Cases


def test_layers_for_a_gpu_are_verified_against_onnxruntime(builder):
    cases = Cases(opset=14)
    attention_cases.packed_attention(cases)
    attention_cases.group_norm(cases, channels_last=0, activation=0)
    for skip_shape in (None, (2, 6), (2, 1, 1, 6), (2, 2, 3, 6)):
        attention_cases.group_norm(cases, skip_shape)
    attention_cases.group_norm(cases, (2, 6), channels_last=0)
    x, skip, picture = cases.normal(2, 3, 4), cases.normal(2, 3, 4), cases.normal(1, 3, 4, 2)
    bias, filters = (np.float32(cases.random.normal(size=shape)) for shape in (4, (5, 3, 2, 2)))
    biased, settings = cases.feeds[x] + bias, {"domain": MICROSOFT, "slack": 1e-5}
    cases.case("BiasAdd", x, bias, skip, expected=biased + cases.feeds[skip], **settings)
    gate = biased[..., 2:] * (1 + np.vectorize(math.erf)(biased[..., 2:] / math.sqrt(2))) / 2
    cases.case("BiasSplitGelu", x, bias, expected=np.float32(biased[..., :2] * gate), **settings)
    windows = np.lib.stride_tricks.sliding_window_view(cases.feeds[picture], (3, 2), (1, 2))
    cases.case("NhwcConv", picture, filters, expected=np.einsum("brkcyx,fyxc->brkf", windows, filters), **settings)
    product = cases.feeds[x] @ np.diag(bias) + bias
    curve = product * (1 + np.tanh(math.sqrt(2 / math.pi) * (product + 0.044715 * product**3))) / 2
    cases.case("GemmFastGelu", x, np.diag(bias), bias, expected=curve, **settings)
    model = builder.build(cases.model())
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    families.assert_right(cases, model(cases.feeds), builder)


def decoder(dtype=np.float32, **settings):
    graph = graphs.Graph()
    cache = [graph.input((1, GROUPS, 4, SIZE), name, dtype) for name in ("keys", "values")]
    packed, last = graph.input((1, 1, (HEADS + 2 * GROUPS) * SIZE), "x", dtype), graph.input((1,), "last", np.int32)
    further = [graph.constant(4, np.int32), *(graph.constant(own, dtype) for own in attention_cases.angles(4, 8))]
    settings |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "do_rotary": 1, "domain": MICROSOFT}
    results = graph.op("GroupQueryAttention", packed, "", "", *cache, last, *further, results=3, **settings)
    following = graph.op("Add", last, graph.constant(1, np.int32))
    for result, name in zip([*results, following], ("y", "next_keys", "next_values", "next_last")):
        graph.output(result, name)
    return graph.model()


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 5e-3)])
def test_a_cache_fills_and_then_fails_the_call(builder, dtype, tolerance):
    model, random = builder.build(decoder(dtype)), np.random.default_rng(0)
    state = {name: np.zeros(model.inputs[name].shape, dtype) for name in ("keys", "values")} | {"last": np.int32([0])}
    for _ in range(4):
        x = random.normal(size=model.inputs["x"].shape).astype(dtype)
        expected = graphs.reference(builder / "m.onnx", state | {"x": x})
        np.testing.assert_allclose(model(x=x)["y"], expected["y"], atol=tolerance)
        state = {name: expected[f"next_{name}"].astype(state[name].dtype) for name in state}
    with pytest.raises(Error, match=r"node 'n0_0' is given an index beyond its tensor.* if a cache is full, reset"):
        model(x=x)
    np.testing.assert_allclose(model(x=x, last=[3])["y"], expected["y"], atol=tolerance)


def test_the_samples_reach_the_end_of_the_cache(builder):
    assert "failed: output 'y' differs" in builder.refusal(decoder(), mutant=decoder(local_window_size=3))
