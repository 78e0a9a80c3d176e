"""Verification on an artifact's own values: a step that tips is no fault, and a small fault in one layer is seen."""

import numpy as np
import onnx
import pytest

from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.verify import locating
from scons_tinygrad.verify.reference import skeleton
from support import fake_cuda, graphs, needs
from support.faults import miscompiled_as
from support.graphs import Graph


def declared(kind, arguments=""):
    """The build file, and the artifact's name."""
    if kind == "library":
        return f"env.ModelLibrary('libm.so', 'm.onnx', shared=True, {arguments})", "libm.so"
    return f"env.TinygradModel('m.onnx', {arguments})", "m_tinygrad.pkl"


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


@pytest.mark.parametrize(
    ("kind", "profile", "is_quantised"),
    [
        ("pickle", "cpu", True),
        ("pickle", "cross-cuda", False),
        ("pickle", "cross-qcom", False),
        ("library", "cpu", True),
        ("library", "cross-cuda", False),
        ("library", "cuda", False),
    ],
)
def test_a_filter_that_is_3_percent_off_is_found_where_it_is(project, kind, profile, is_quantised):
    if profile == "cross-qcom":
        needs.package("tinymesa")
    body, name = declared(kind, "precision='fp16'" * ("cuda" in profile))
    variables = fake_cuda.variables() if profile == "cuda" else {}
    model = deep_network(is_quantised=is_quantised)
    fault = miscompiled_as(project, deep_network(is_quantised=is_quantised, gain=1.03))
    output = project.declare(body, m=model).refusal(f"profile={profile}", env=variables | fault)
    second = [node.output[0] for node in model.graph.node if node.op_type == "Conv"][1]
    assert "failed: tensor " in output and "the worst is [0, 5, " in output
    assert f"{second!r} (Conv)" in output.partition("It first goes wrong in")[2]
    project.scons(f"profile={profile}", env=variables)
    assert project.manifest(name)["verification"]["layers_checked"] >= 6


def test_a_buffer_that_only_resembles_a_tensor_is_no_fault(project):
    """Each scale is folded into the weights after it, so the tensor that they read is never stored."""
    needs.package("tinymesa")
    graph = Graph()
    features = graph.op("Conv", graph.input((1, 4, 8, 8)), graph.weights(16, 4, 3, 3), pads=[1] * 4)
    graph.output(features)
    for last, settings in (("ArgMax", {"axis": 1}), ("LpNormalization", {"axis": 1}), ("Relu", {})):
        scaled = graph.op("Mul", features, graph.constant(1.1, np.float32))
        graph.output(graph.op(last, graph.op("Conv", scaled, graph.weights(8, 16, 1, 1)), **settings))
    shifted = graph.op("Add", features, graph.constant(0.1, np.float32))
    graph.output(graph.op("Softmax", graph.op("GlobalAveragePool", shifted), axis=1))
    project.declare(declared("pickle")[0], m=graph.model()).scons("profile=cross-qcom")
    assert project.manifest()["verification"]["layers_checked"] >= 5


def test_a_tolerance_holds_alone(project):
    project.declare(declared("pickle", "tolerance=0.5")[0], m=deep_network(is_quantised=True))
    project.scons(env=miscompiled_as(project, deep_network(is_quantised=True, gain=1.03)))
    assert project.manifest()["verification"]["layers_checked"] == 0


def best_of_many(*, is_backwards=False, table_factor=1.0):
    """Each score is within rounding of many others, so no few trials can show every row that may win."""
    graph = Graph()
    x, table = graph.input((64, 32)), graph.random.normal(0, 1, (4000, 2)).astype(np.float32)
    columns = np.tile(graph.random.normal(0, 0.3, (32, 1)), 4000) + graph.random.normal(0, 1e-7, (32, 4000))
    if is_backwards:  # the same sums, which round differently
        x, columns = graph.op("Gather", x, graph.constant(np.arange(32)[::-1]), axis=1), columns[::-1]
    else:
        graph.op("Identity", graph.constant(0))  # so that the later tensors have the same names
    _, best = graph.op("TopK", graph.op("MatMul", x, graph.constant(columns, "f")), graph.constant([1]), results=2)
    rare = np.where(np.arange(4000)[:, None] % 40 == 0, table * table_factor, 0)
    graph.output(graph.op("Gather", graph.constant(rare, np.float32), best), "y")
    return graph.model()


@pytest.mark.parametrize("kind", ["pickle", "library"])
def test_a_tie_may_tip_and_what_follows_it_must_still_be_right(project, kind):
    body, name = declared(kind)
    project.declare(body, m=best_of_many())
    wrong = best_of_many(is_backwards=True, table_factor=1.01)
    assert "output 'y' differs" in project.refusal(env=miscompiled_as(project, wrong))
    project.scons(env=miscompiled_as(project, best_of_many(is_backwards=True)))
    assert project.manifest(name)["verification"]["tipped"]
    assert project.command("verify", name, "--onnx", "m.onnx").startswith("ok")


def test_keypoints_that_a_network_ranks_are_right(project):
    path = needs.shared_model("aliked_topk")
    project.declare("env.TinygradModel('m.onnx')", m=path).scons()
    inputs = {"image": np.random.default_rng(0).random((1, 3, 256, 320), np.float32)}
    actual, expected = project.load()(inputs), graphs.reference(path, inputs)
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)
    is_same = (actual["xy"] == expected["xy"]).all(-1)[0]
    assert is_same.mean() > 0.9
    np.testing.assert_allclose(actual["desc"][..., is_same], expected["desc"][..., is_same], atol=1e-3)


@pytest.mark.parametrize("seed", range(6))
def test_a_tensor_is_found_in_a_padded_buffer_among_others(tmp_path, seed):
    graph = Graph(seed)
    shape = (1, *graph.random.integers(2, 12, 3).tolist())
    wanted = graph.op("Relu", graph.input(shape, "x"))
    graph.output(graph.op("Conv", wanted, graph.weights(4, shape[1], 1, 1)))
    onnx.save(graph.model(), tmp_path / "m.onnx")
    x, dtype = graph.random.normal(size=shape).astype(np.float32), (np.float16, np.float32)[seed % 2]

    def stored(array):
        laid_out = array.transpose(0, 2, 3, 1) if seed < 4 else array
        padded = np.pad(laid_out, [(0, 0), (0, 0), (0, seed), (0, 3)], constant_values=np.nan)
        return padded.astype(dtype).ravel().view(np.uint8)

    buffers = [stored(x), stored(x.clip(0)), stored(np.abs(x)), np.zeros(7, np.uint8)]
    found = locating.located(skeleton.read(ModelFile(tmp_path / "m.onnx"), Cut()), "onnxruntime", {"x": x}, buffers)
    assert list(found) == [wanted]
    np.testing.assert_array_equal(found[wanted], x.clip(0).astype(dtype))
