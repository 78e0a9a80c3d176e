"""Verification on an artifact's own values: a step that tips is no fault, and a small fault in one layer is seen."""

import math

import numpy as np
import onnx
import pytest

from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.verify import locating
from scons_tinygrad.verify.reference import engines, skeleton
from scons_tinygrad.verify.stepwise import Stepwise
from support.graphs import Graph
from support.networks import assert_names_the_filter, chain, deep_network

ARTIFACTS = ["m_tinygrad.pkl", "libm.so"]


@pytest.mark.parametrize("name", ARTIFACTS)
def test_a_filter_that_is_3_percent_off_is_found_where_it_is(builder, name):
    model, mutant = deep_network(is_quantised=True), deep_network(is_quantised=True, gain=1.03)
    assert_names_the_filter(builder.refusal(model, mutant=mutant, is_library=name == "libm.so"), model)
    builder.build(is_library=name == "libm.so")
    assert builder.manifest(name)["verification"]["layers_checked"] >= 6


@pytest.mark.parametrize(
    "options", [{"optimize": False}, {"profile": "cross-arm64"}, {"profile": "cross-cuda"}], ids=str
)
def test_each_back_end_finds_the_layer(builder, options):
    output = builder.refusal(chain(), mutant=chain(1.01), **options)
    assert "It first goes wrong in node 'layer1' (Conv), which is computed with" in output


def test_a_tolerance_holds_alone(builder):
    builder.build(deep_network(is_quantised=True), tolerance=0.5, mutant=deep_network(is_quantised=True, gain=1.03))
    assert builder.manifest()["verification"]["layers_checked"] == 0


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


@pytest.mark.parametrize("name", ARTIFACTS)
def test_a_tie_may_tip_and_what_follows_it_must_still_be_right(builder, name):
    builder.save("m", best_of_many())
    wrong = best_of_many(is_backwards=True, table_factor=1.01)
    assert "output 'y' differs" in builder.refusal(mutant=wrong, is_library=name == "libm.so")
    builder.build(mutant=best_of_many(is_backwards=True), is_library=name == "libm.so")
    assert builder.manifest(name)["verification"]["tipped"]
    assert builder.command("verify", name, "--onnx", "m.onnx").startswith("ok")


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


def test_noise_that_cancels_by_chance_does_not_fail_the_tail_of_a_gelu(builder):
    """There 1 + erf(x) has few digits left, and among so many elements some get no noise from any one set of trials."""
    graph, x = Graph(), np.random.default_rng(0).uniform(-3.3, -3, (800, 1000)).astype(np.float32)
    graph.output(graph.op("Add", graph.op("Erf", graph.input(x.shape, "x")), graph.constant(1, np.float32)), "y")
    builder.save("m", graph.model())
    tails, model = np.vectorize(math.erfc)(-x).astype(np.float32), skeleton.read(ModelFile(builder / "m.onnx"), Cut())

    def complaint(stored):
        stepwise = Stepwise(model, Halves.NOWHERE, engines.ONNXRUNTIME, {"x": x}, {"y": stored})
        return stepwise.of_tensors(["y"])["y"].complaint

    assert complaint(tails) is None
    assert "differs" in complaint(tails + np.float32(1e-3))
