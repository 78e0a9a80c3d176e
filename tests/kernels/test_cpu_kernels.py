"""The C kernels against onnxruntime, over seeded awkward shapes."""

import numpy as np
import pytest
from onnx.numpy_helper import from_array

from scons_tinygrad.backends import cpu as back_end
from scons_tinygrad.backends.cpu.clang import Machine
from scons_tinygrad.compiler import interface, pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.host import cpu
from support import faults, graphs, random_graphs
from support.texts import model_of


@pytest.mark.parametrize("kind", random_graphs.KINDS)
def test_random_cases(builder, kind):
    graphs.assert_matches(builder.build(random_graphs.of([kind], 30, 0)), builder / "m.onnx")


@pytest.mark.parametrize("arch", ["x86_64,x86-64", "x86_64,x86-64-v4"])
def test_other_vector_widths(builder, arch):
    """AVX-512's tiles are checked on any host, through the build's host twins."""
    builder.build(random_graphs.of(random_graphs.KINDS, 16, 5), profile={"base": "cpu", "arch": arch})
    manifest = builder.manifest()
    assert max(manifest["verification"]["errors"].values()) < 1e-4
    if cpu.machine() == "x86_64" and set(manifest["target"]["cpu_features"]) <= set(cpu.features()):
        graphs.assert_matches(builder.load(), builder / "m.onnx")


@pytest.mark.parametrize("optimize", [False, True])
def test_ceil_mode_drops_a_window_that_starts_in_the_padding(builder, optimize):
    graph = graphs.Graph(opset=13)
    for kind in ("MaxPool", "AveragePool"):
        graph.output(
            graph.op(kind, graph.input((1, 3, 5, 6)), kernel_shape=[2, 2], strides=[2, 2], pads=[1] * 4, ceil_mode=1)
        )
    builder.build(graph.model(), optimize=optimize)
    assert builder.load().outputs["y0"].shape == (1, 3, 3, 4)
    graphs.assert_matches(builder.load(), builder / "m.onnx")


def test_a_softmax_or_a_norm_is_one_kernel_along_any_axis(builder):
    graph, shapes = graphs.Graph(3), [(2, 3, 197), (5, 37, 3), (1, 2048), (2, 1500, 20), (3, 16, 16), (70, 2)]
    for shape in shapes:
        x = graph.op("Tanh", graph.input(shape))
        graph.output(graph.op("Softmax", x, axis=1))
        graph.output(graph.op("LogSoftmax", graph.input(shape), axis=-1))
        graph.output(graph.op("LayerNormalization", graph.input(shape), graph.weights(*shape[1:]), axis=1))
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx")
    names = [kernel["name"] for kernel in builder.manifest()["kernels"]]
    assert sum(name.startswith("rows") for name in names) == 3 * len(shapes) - 1  # one norm is too long


@pytest.mark.parametrize(("size", "pads", "groups"), [(2, 0, 1), (4, 1, 1), (3, 1, 2)])
def test_a_transposed_convolution_takes_in_its_bias_and_activation(builder, size, pads, groups):
    graph = graphs.Graph(size)
    weights = graph.weights(8, 20 // groups, size, size), graph.weights(20)
    spread = graph.op(
        "ConvTranspose", graph.input((1, 8, 15, 17)), *weights, strides=[2, 2], pads=[pads] * 4, group=groups
    )
    graph.output(graph.op("Sigmoid", graph.op("Mul", spread, graph.weights(20, 1, 1))))
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx")
    assert not any(kernel["name"].startswith("map") for kernel in builder.manifest()["kernels"])


def test_functions_hold_at_their_extremes(builder):
    graph = graphs.Graph(opset=20)
    x = graph.input((1024,))
    for kind in ("Exp", "Sigmoid", "Tanh", "Erf", "Gelu", "Relu"):
        graph.output(graph.op(kind, x), kind)
    graph.output(graph.op("Gelu", x, approximate="tanh"), "TanhGelu")
    builder.build(graph.model())
    sizes = np.geomspace(1e-20, 1e4, 500)
    values = np.concatenate([sizes, -sizes, np.linspace(-88, 88, 22), [0, np.nan]]).astype(np.float32)
    actual, expected = builder.load()(x0=values), graphs.reference(builder / "m.onnx", {"x0": values})
    for name, result in actual.items():
        np.testing.assert_allclose(result[:-1], expected[name][:-1], rtol=2e-5, atol=1e-6, err_msg=name)
        assert np.isnan(result[-1]), name


def test_a_model_with_more_inputs_and_outputs_than_a_kernel_takes(builder):
    graph = graphs.Graph()
    for _ in range(40):
        graph.output(graph.op("Add", graph.op("Exp", graph.input((3,))), graph.inputs[0].name))
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx")


@pytest.mark.parametrize("seed", range(3))
def test_winograd_and_deep_products(builder, seed):
    """Both need more channels than the random cases have."""
    graph = graphs.Graph(seed)
    pick = graph.random.choice
    for _ in range(3):
        depth, filters, sides = (
            int(pick([35, 48, 64])),
            int(pick([33, 64, 70])),
            graph.random.integers(23, 40, 2).tolist(),
        )
        image, pads = graph.input((int(pick([1, 2])), depth, *sides)), graph.random.integers(0, 3, 4).tolist()
        result = graph.op("Conv", image, graph.weights(filters, depth, 3, 3), graph.weights(filters), pads=pads)
        graph.output(
            graph.op(
                "Relu", graph.op("Sub", result, graph.op("Conv", image, graph.weights(filters, depth, 3, 3), pads=pads))
            )
        )
    depth = int(pick([2048, 3000, 4099]))
    graph.output(graph.op("MatMul", graph.input((int(pick([17, 150])), depth)), graph.weights(depth, 130)))
    graph.output(graph.op("Conv", graph.input((1, 384, 7, 7)), graph.weights(100, 384, 3, 3), pads=[1] * 4))
    builder.build(graph.model())
    assert any("winograd" in kernel["name"] for kernel in builder.manifest()["kernels"])
    graphs.assert_matches(builder.load(threads=3), builder / "m.onnx")


def test_a_copy_that_is_larger_than_the_cache(builder):
    graph = graphs.Graph()
    canvas = graph.input((33_001, 67))
    graph.output(graph.op("ScatterND", canvas, graph.constant([[5], [33_000]]), graph.input((2, 67))))
    graph.output(graph.op("Concat", graph.input((3, 67)), canvas, axis=0))
    builder.build(graph.model())
    graphs.assert_matches(builder.load(threads=2), builder / "m.onnx")


def assert_right_around_a_hole(builder, graph):
    holed = graph.random.normal(size=(1, 32, 32, 32)).astype(np.float32)
    holed[..., 5:22, 7:25] = 0
    graphs.assert_close(builder.load()(x0=holed), graphs.reference(builder / "m.onnx", {"x0": holed}), 1e-5)


def test_winograd_leaves_exact_sums_exact(builder):
    graph, pads = graphs.Graph(), [1] * 4
    x = graph.input((1, 32, 32, 32))
    graph.output(graph.op("LpNormalization", graph.op("Conv", x, graph.weights(32, 32, 3, 3), pads=pads), axis=1))
    ones = graph.constant(np.ones((32, 32, 3, 3), np.float32)), graph.constant(np.ones(32, np.float32))
    graph.output(graph.op("Floor", graph.op("Conv", graph.op("Sign", x), *ones, pads=pads)))
    last_counts = np.concatenate([graph.random.normal(0, 0.3, (31, 32, 3, 3)), np.ones((1, 32, 3, 3))])
    mixed = graph.op("Conv", x, graph.constant(last_counts, np.float32), ones[1], pads=pads)
    features, count = graph.op("Split", mixed, graph.constant([31, 1]), axis=1, results=2)
    graph.output(graph.op("Where", graph.op("Greater", count, graph.constant(1, np.float32)), features, count))
    builder.build(graph.model())
    assert "Winograd" not in builder.warnings()
    assert not any("winograd" in kernel["name"] for kernel in builder.manifest()["kernels"])
    assert_right_around_a_hole(builder, graph)


def has_winograd(builder, name="m_tinygrad.pkl"):
    return any("winograd" in kernel["name"] for kernel in builder.manifest(name)["kernels"])


def test_winograd_does_not_drown_a_faint_bias(builder):
    graph = graphs.Graph()
    bias = graph.constant(graph.random.normal(0, 1e-5, 32), np.float32)
    sums = graph.op("Conv", graph.input((1, 32, 32, 32)), graph.weights(32, 32, 3, 3), bias, pads=[1] * 4)
    graph.output(graph.op("LpNormalization", sums, axis=1))
    builder.build(graph.model())
    assert has_winograd(builder)
    assert_right_around_a_hole(builder, graph)


@pytest.mark.parametrize("seed", range(3))
def test_winograd_keeps_an_invalid_pixel_within_its_windows(builder, seed):
    """One channel is in other units than the rest, so that its sizes would hide an outlier among theirs."""
    graph = graphs.Graph(seed)
    (depth, filters), sides = graph.random.integers(33, 70, 2).tolist(), graph.random.integers(25, 40, 2).tolist()
    units, pads = np.where(np.arange(depth) == 3, 1e4, 1)[:, None, None], graph.random.integers(0, 3, 4).tolist()
    weights = (graph.random.normal(0, 0.3, (filters, depth, 3, 3)) / units).astype(np.float32)
    image, bias = graph.input((2, depth, *sides), "x"), graph.random.normal(0, 0.3, filters).astype(np.float32)
    graph.output(graph.op("Conv", image, graph.constant(weights), graph.constant(bias), pads=pads), "y")
    builder.build(graph.model())
    builder.build(is_library=True)
    assert has_winograd(builder) and has_winograd(builder, "libm.so")
    x = (graph.random.normal(size=(2, depth, *sides)) * units).astype(np.float32)
    for invalid in (np.nan, np.inf, -np.inf, 3e37, 1e9, 1e5, 1e3, 100):
        x[tuple(graph.random.integers(x.shape))] = invalid
    x[0, 0, -1, -1] = x[1, -1, 0, 0] = np.nan
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[::2], pads[1::2]])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    with np.errstate(invalid="ignore"):
        expected = np.einsum("bcyxij,fcij->bfyx", windows, weights) + bias[:, None, None]
        sizes = np.einsum("bcyxij,fcij->bfyx", np.abs(windows), np.abs(weights))
    is_finite = np.isfinite(expected)
    for name in ("m_tinygrad.pkl", "libm.so"):
        actual = builder.load(name, threads=2)(x=x)["y"]
        np.testing.assert_array_equal(actual[~is_finite], expected[~is_finite])
        assert (np.abs(actual[is_finite] - expected[is_finite]) <= 2e-5 * sizes[is_finite]).all()


@pytest.mark.parametrize(
    ("text", "keeps_it"),
    [
        ("y = Equal(heat, around)", False),
        ("y = GreaterOrEqual(Sub(heat, around), 0.0)", False),
        ("y = Less(Abs(Sub(heat, around)), 0.000001)", False),
        ("v, y = MaxPool<kernel_shape=[2,2]>(heat)", False),
        ("y = Floor(Div(heat, around))", False),
        ("y = Relu(Add(Mul(Add(heat, Neg(around)), 1000000.0), 1.0))", False),
        ("y = Equal(heat, Transpose<perm=[0,1,3,2]>(heat))", False),
        ("y = Greater(heat, 0.5)", True),
        ("y = Max(Relu(Sub(heat, x)), x)", True),
        ("y = Concat<axis=1>(heat, around)", True),
        ("y = ArgMax<axis=1>(Softmax<axis=1>(heat))", True),
    ],
)
def test_winograd_is_left_out_before_an_exact_comparison(text, keeps_it):
    model = model_of(f"""(float[1,32,32,32] x) => (y) {{
        heat = Sigmoid(Conv<pads=[1,1,1,1]>(x, weights, bias))
        around = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(heat)  {text} }}""")
    for name, shape in (("weights", (32, 32, 3, 3)), ("bias", 32)):
        model.graph.initializer.append(from_array(np.random.default_rng(0).normal(size=shape).astype("f"), name))
    imported = onnx_model.load(model, None, {})
    graph = pipeline.optimised(imported.graph, Halves.NOWHERE)
    program = back_end.compile_graph(graph, interface.of_model(imported, {}, "CPU"), Machine("x86_64", ("avx",)))
    assert any(launch.name.startswith("winograd") for launch in program.launches) == keeps_it


def test_the_flat_margins_of_a_letterbox_are_all_peaks(builder):
    graph, pads = graphs.Graph(), [1] * 4
    heat = graph.op(
        "Conv", graph.input((1, 32, 40, 40), "x"), graph.weights(32, 32, 3, 3), graph.weights(32), pads=pads
    )
    graph.output(graph.op("Equal", heat, graph.op("MaxPool", heat, kernel_shape=[3, 3], pads=pads)), "peaks")
    builder.build(graph.model())
    x = np.pad(graph.random.normal(size=(1, 32, 10, 40)), [(0, 0), (0, 0), (15, 15), (0, 0)], constant_values=0.447)
    assert builder.load()(x=x.astype(np.float32))["peaks"][..., 2:12, 2:-2].all()


def test_winograd_is_left_out_on_request_or_if_it_fails(builder):
    graph = graphs.Graph()
    weights = graph.weights(32, 32, 3, 3), graph.weights(32)
    graph.output(graph.op("Conv", graph.input((1, 32, 32, 32)), *weights, pads=[1] * 4))
    in_the_transform = faults.faulty_compiler(builder, "s/define B 1.5f/define B 1.5f + 1/")
    builder.build(graph.model(), env=in_the_transform)
    builder.build(graph.model(), "n", profile={"base": "cpu", "winograd": False}, env=in_the_transform)
    assert "failed its verification with Winograd's" in builder.warnings()
    assert "Winograd" not in builder.warnings("n_tinygrad.pkl")
    assert "failed its verification with Winograd's" in builder.command("inspect", "m_tinygrad.pkl")
    for name in ("m_tinygrad.pkl", "n_tinygrad.pkl"):
        assert not any("winograd" in kernel["name"] for kernel in builder.manifest(name)["kernels"])
        graphs.assert_matches(builder.load(name), builder / "m.onnx")
