"""Windows of random shapes over images with NaNs, and what a build makes of them."""

import numpy as np
import pytest

from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.compiler.passes.sink_views import sink_views
from scons_tinygrad.formats.precision import Halves
from support import by_definition, graphs
from support.operator_cases import Cases, with_holes
from support.texts import model_of


def random_window(random, longest):
    rank = random.integers(1, 4)
    size, strides, dilations = (random.integers(1, most + 1, rank).tolist() for most in (longest // rank, 4, 4))
    pads = [int(random.integers(0, (taps + 1) // 2)) for taps in size * 2]
    return size, random.integers(1, 7, rank).tolist(), {"strides": strides, "dilations": dilations, "pads": pads}


def assert_as_expected(cases):
    graph = pipeline.optimised(onnx_model.load(cases.model(), None, {}).graph, Halves.NOWHERE)
    for form in (graph, sink_views(graph)):
        with np.errstate(invalid="ignore"):
            found = interpret(form, cases.feeds)
        for name, expected in cases.expected.items():
            np.testing.assert_allclose(found[name], expected, atol=1e-4, strict=True)


@pytest.mark.parametrize("seed", range(60))
def test_a_transposed_convolution_reaches_only_where_its_taps_land(seed):
    cases = Cases()
    cases.random = random = np.random.default_rng(seed)
    (size, sides, settings), group = random_window(random, 10), int(random.choice([1, 2, 4]))
    image, weights = with_holes(cases, 2, 4, *sides), random.normal(size=(4, 3, *size)).astype(np.float32)
    bias = random.normal(size=3 * group).astype(np.float32)
    expected = by_definition.transposed_conv(image, weights, group, **settings) + bias.reshape(-1, *[1] * len(size))
    operands = cases.given(image), cases.constant(weights), cases.constant(bias)
    spread, skip = cases.op("ConvTranspose", *operands, group=group, **settings), cases.normal(*expected.shape)
    cases.case("Add", cases.op("Relu", spread), skip, expected=np.maximum(expected, 0) + cases.feeds[skip])
    assert_as_expected(cases)


@pytest.mark.parametrize("seed", range(60))
def test_blocks_are_added_where_they_lie(seed):
    cases = Cases()
    cases.random = np.random.default_rng(seed)
    size, extent, settings = random_window(cases.random, 24)
    blocks = with_holes(cases, 2, 3, *size, *extent)
    expected = by_definition.overlapped(blocks, **settings)
    columns = cases.given(blocks.reshape(2, 3 * np.prod(size), -1))
    cases.case("Col2Im", columns, expected.shape[2:], size, expected=expected, **settings)
    assert_as_expected(cases)


@pytest.mark.parametrize("optimize", [True, False])
def test_an_overlap_and_add_takes_a_few_kernels(builder, optimize):
    model = model_of("(float[1,1024,20] x) => (y) { y = Col2Im<strides=[1, 64]>(x, [1, 2240], [1, 1024]) }")
    graphs.assert_matches(builder.build(model, optimize=optimize), builder / "m.onnx")
    assert len(builder.manifest()["kernels"]) <= 6


@pytest.mark.parametrize("optimize", [True, False])
def test_a_transposed_convolution_multiplies_each_tap_once(builder, optimize):
    graph = graphs.Graph()
    graph.output(graph.op("ConvTranspose", graph.input((1, 32, 15, 15)), graph.weights(32, 8, 3, 3), strides=[2, 2]))
    graphs.assert_matches(builder.build(graph.model(), optimize=optimize), builder / "m.onnx")
    flops = sum(kernel.get("flops", 0) for kernel in builder.manifest()["kernels"])
    assert 0.8 < flops / (2 * 9 * 32 * 8 * 16 * 16) < 1.3


@pytest.mark.parametrize("dtype", ["float", "float16"])
def test_a_model_that_fills_the_holes_of_a_pool_passes_on_real_inputs(builder, dtype):
    """onnxruntime's own pool drops some of the NaNs, and would call the artifact wrong."""
    model = model_of(f"""({dtype}[1,2,4,4] x) => (filled, places, least) {{
        pooled, places = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        filled = Where(IsNaN(pooled), CastLike(-7.0, x), pooled)
        least = IsNaN(ReduceMin(x, [3]))
    }}""")
    depth = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4)
    depth.flat[[0, 7, 25]] = np.nan
    np.savez(builder / "real.npz", x=depth)
    builder.build(model, inputs="real.npz")
    assert not builder.manifest()["verification"]["unchecked"]
    found = builder.load()(x=depth)
    assert found["filled"].ravel().tolist() == [-7, -7, 13, 15, 21, 23, -7, 31]
    assert found["places"].ravel().tolist() == [0, 7, 13, 15, 21, 23, 25, 31]


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
def test_a_pool_over_a_masked_corner_passes_on_real_inputs(builder, dtype):
    """onnxruntime's own pool pads with the lowest finite number, which then wins."""
    model = model_of(f"""({dtype}[1,2,4,4] x) => (pooled, places, padded, largest, least) {{
        pooled, places = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)
        padded = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)
        largest = ReduceMax(x, [2, 3])
        least = ReduceMin(Neg(x), [2, 3])
    }}""")
    heat = np.arange(32, dtype=np.float32).reshape(1, 2, 4, 4)
    heat[0, 0, 2:, :3] = heat[0, 1] = -np.inf
    np.savez(builder / "real.npz", x=heat)
    builder.build(model, inputs="real.npz")
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    found = builder.load()(x=heat)
    assert found["padded"].ravel().tolist() == [5, 7, 5, 15, *[-np.inf] * 4]
    assert found["pooled"].ravel().tolist() == [5, 7, -np.inf, 15, *[-np.inf] * 4]
    assert found["places"].ravel().tolist() == [5, 7, 8, 15, 16, 18, 24, 26]


@pytest.mark.parametrize(("dtype", "code"), [("float", 1), ("float16", 10)])
def test_a_pool_over_a_constant_mask_passes(builder, dtype, code):
    model = model_of(f"""({dtype}[1,1,1,2] x) => (y) {{
        mask = Log(Constant<value=float[1,1,1,4] {{0, 0, 1, 1}}>())
        y = Add(x, MaxPool<kernel_shape=[1, 3], strides=[1, 2], pads=[0, 1, 0, 1]>(Cast<to={code}>(mask)))
    }}""")
    assert builder.build(model)(x=np.float32([[[[3, 5]]]]))["y"].ravel().tolist() == [-np.inf, 5]
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
