"""Quantised models: integer kernels on each kind of CPU, and weights that stay bytes."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

from scons_tinygrad.backends import cpu as back_end
from scons_tinygrad.backends.cpu import planner
from scons_tinygrad.backends.cpu.clang import Machine
from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.host import cpu
from support import fake_cuda, graphs, needs, programs, quantised
from support.graphs import Graph

MACHINES = [Machine("x86_64", ("avx", "avx512f", "avx512_vnni", "avx512vbmi")), Machine("x86_64", ())]
MACHINES += [Machine("arm64", ("asimddp",)), Machine("arm64", ())]


def exact(model):
    """onnxruntime's own products saturate on some CPUs."""
    return ReferenceEvaluator(model).run(None, quantised.inputs())[0]


@pytest.mark.parametrize("seed", range(12))
def test_the_passes_change_no_bit(seed):
    model = quantised.model(seed, 2)
    graph = pipeline.optimised(onnx_model.load(model, None, {}).graph, Halves.NOWHERE)
    found = interpret(back_end.lowered(graph, MACHINES[seed % len(MACHINES)]), quantised.inputs())
    np.testing.assert_array_equal(found["y"], exact(model))


def kernels_of_exact_library(project, model, arch):
    machine, name = arch.split(",")
    settings, command = programs.for_arm64() if machine == "arm64" else ("", None)
    profiles = {"p": {"base": "cpu", "arch": arch}}
    library = f"[env.ModelLibrary('m.onnx', profile='p', TINYGRAD_PROFILES={profiles})]"
    programs.declare(project, library, programs.ONE_STEP, settings=settings, m=model).scons()
    manifest = project.manifest("libm.a")
    if not (command or set(manifest["target"]["cpu_features"]) <= set(cpu.features())):
        pytest.skip(f"needs a CPU such as {name}")
    quantised.inputs()["x"].tofile(project / "x")
    project.run(*([*command, name] if command else []), project / "main")
    np.testing.assert_array_equal(np.fromfile(project / "y", np.float32), exact(model))
    return [kernel["name"] for kernel in manifest["kernels"]]


@pytest.mark.parametrize(
    "arch", ["x86_64,x86-64", "x86_64,haswell", "x86_64,icelake-server", "arm64,cortex-a53", "arm64,cortex-a76"]
)
def test_each_kind_of_cpu(project, arch):
    names = kernels_of_exact_library(project, quantised.model(sum(arch.encode()), 1), arch)
    assert sum("int8" in name for name in names) >= 3


@pytest.mark.parametrize("arch", ["x86_64,x86-64", "x86_64,haswell", "x86_64,skylake-avx512", "arm64,cortex-a53"])
def test_winograd_of_integers_changes_no_bit(project, arch):
    names = kernels_of_exact_library(project, quantised.for_winograd(len(arch)), arch)
    depths = {name.split("_")[4] for name in names if name.startswith("int8_winograd_pixels")}
    assert depths == {"114", "54"}


@pytest.mark.parametrize("arguments", ["profile='cpu'", "TINYGRAD_OPTIMIZE=0", "profile='cuda'"])
def test_weights_stay_bytes(project, arguments):
    layers, env = quantised.Layers(0), fake_cuda.variables() if "cuda" in arguments else {}

    def weights(*shape):
        scale = layers.constant(np.full(shape[0], 2.0**-9, np.float32))
        return layers.op("DequantizeLinear", layers.constant(layers.bytes_of(np.int8, shape)), scale, axis=0)

    layers.keep(layers.op("Gemm", layers.floats(1, 500), weights(1000, 500), transB=1))
    layers.keep(layers.op("Conv", layers.stepped(layers.floats(1, 256, 3, 3)), weights(256, 256, 3, 3)))
    layers.keep(layers.op("Gather", weights(2000, 250), layers.op("ArgMax", layers.floats(2, 2000), axis=1)))
    project.declare(f"env.TinygradModel('m.onnx', {arguments})", m=(model := layers.whole())).scons(env=env)
    assert project.manifest()["file"]["size"] < 1.2 * (project / "m.onnx").stat().st_size
    np.savez(project / "x", **quantised.inputs())
    code = "import numpy as n, scons_tinygrad as s; s.load('m_tinygrad.pkl')(**n.load('x.npz'))['y'].tofile('y')"
    project.python(code, env=env)
    np.testing.assert_allclose(np.fromfile(project / "y", np.float32), exact(model), 1e-6, 1e-4)


@pytest.mark.parametrize("name", ["yolox_nano_qoperator", *needs.slow_cases("yolox_nano_qdq")])
def test_a_real_model_in_both_spellings(project, name):
    project.declare("env.TinygradModel('m.onnx')", m=needs.shared_model(name)).scons()
    manifest = project.manifest()
    assert manifest["verification"]["reference"] == "onnxruntime"
    assert not any(
        kernel["name"].startswith("conv_") and "int8" not in kernel["name"] for kernel in manifest["kernels"]
    )
    assert manifest["file"]["size"] < 1.1 * (project / "m.onnx").stat().st_size + (1 << 20)


def lowered_and_exact(graph, machine, inputs):
    model = graph.model()
    lowered = back_end.lowered(pipeline.optimised(onnx_model.load(model, None, {}).graph, Halves.NOWHERE), machine)
    np.testing.assert_allclose(
        interpret(lowered, inputs)["y0"], ReferenceEvaluator(model).run(None, inputs)[0], 1e-5, 1e-5
    )
    return planner.plan(lowered, machine).calls


def test_a_zero_point_along_the_depth_is_not_taken_for_a_columns():
    graph = Graph()
    steps = graph.op("Cast", graph.constant(graph.random.integers(0, 255, (8, 8)), np.uint8), to=6)
    weights = graph.op("Sub", steps, graph.constant(graph.random.integers(0, 255, (8, 1)), np.int32))
    graph.output(graph.op("MatMul", graph.op("Cast", graph.input((3, 8), dtype=np.uint8), to=6), weights))
    lowered_and_exact(graph, MACHINES[0], {"x0": graph.random.integers(0, 255, (3, 8), np.uint8)})


def test_an_integer_convolution_of_a_repeated_row():
    graph = Graph()
    image = graph.op("Expand", graph.input((1, 8, 1, 9), dtype=np.uint8), graph.constant([1, 8, 7, 9]))
    graph.output(graph.op("ConvInteger", image, graph.constant(graph.random.integers(0, 99, (5, 8, 3, 3)), np.uint8)))
    calls = lowered_and_exact(graph, MACHINES[0], {"x0": graph.random.integers(0, 255, (1, 8, 1, 9), np.uint8)})
    assert any("int8" in call.name for call in calls)


@pytest.mark.parametrize("zero", [0, -7])
def test_a_transposed_convolution_keeps_its_bytes(zero):
    graph = Graph(opset=19)
    steps = graph.constant(graph.random.integers(-99, 99, (16, 8, 3, 3)), np.int8)
    scales, zeros = graph.constant(np.arange(1, 9) / 999, np.float32), graph.constant([zero] * 8, np.int8)
    weights = graph.op("DequantizeLinear", steps, scales, zeros, axis=1)
    graph.output(graph.op("ConvTranspose", graph.input((1, 16, 5, 5)), weights, strides=[2, 2]))
    calls = lowered_and_exact(graph, MACHINES[0], {"x0": graph.random.random((1, 16, 5, 5), np.float32)})
    stored = [view.storage for call in calls for view in call.operands if view.storage.data is not None]
    assert max(stored, key=lambda storage: storage.size).dtype == np.int8


@pytest.mark.parametrize(("groups", "depth", "kernel"), [(1, 3, "conv_"), (4, 8, "conv_int8"), (1, 8, "conv_int8")])
def test_stems_and_groups_with_weights_off_centre_get_tiled_kernels(groups, depth, kernel):
    graph, shape = Graph(), (1, groups * depth, 6, 7)
    weights, zeros = (graph.constant(graph.random.integers(0, 256, own), np.uint8) for own in ((16, depth, 3, 3), ()))
    image = graph.input(shape, dtype=np.uint8)
    graph.output(graph.op("ConvInteger", image, weights, zeros, zeros, group=groups, pads=[1, 0, 2, 1], strides=[1, 2]))
    calls = lowered_and_exact(graph, MACHINES[0], {"x0": graph.random.integers(0, 256, shape, np.uint8)})
    assert sum(call.name.startswith(kernel) for call in calls) == 1


@pytest.mark.parametrize(("weights", "by_channel", "ways"), [("QInt8", True, 2), ("QUInt8", False, 1)])
def test_an_lstm_from_onnxruntimes_dynamic_quantiser(project, weights, by_channel, ways):
    graph = Graph()
    x, state = graph.input((10, 2, 12)), graph.input((ways, 2, 16))
    matrices = graph.weights(ways, 64, 12), graph.weights(ways, 64, 16), graph.weights(ways, 128)
    direction = "bidirectional" if ways == 2 else "reverse"
    for result in graph.op("LSTM", x, *matrices, "", state, hidden_size=16, direction=direction, results=3):
        graph.output(result)
    project.declare("env.TinygradModel('m.onnx')", plain=graph.model())
    options = {"per_channel": by_channel, "weight_type": quantization.QuantType[weights]}
    quantization.quantize_dynamic(project / "plain.onnx", project / "m.onnx", **options)
    project.scons()
    assert project.manifest()["verification"]["reference"] == "onnxruntime"
    assert sum("matmul_int8" in kernel["name"] for kernel in project.manifest()["kernels"]) == 2 * ways
    model = project.load()
    inputs = {name: graph.random.normal(size=spec.shape).astype(np.float32) for name, spec in model.inputs.items()}
    graphs.assert_close(model(inputs), graphs.reference(project / "plain.onnx", inputs), 0.05)


def test_onnxruntimes_own_products_are_checked_without_saturation(project):
    """Only a CPU without VNNI would saturate."""
    graph = Graph()
    steps, scale, zero = graph.input((2, 5, 64), dtype=np.uint8), *map(graph.constant, (np.float32(0.01), np.uint8(3)))
    weights = graph.constant(graph.random.choice([-128, 127], (64, 24)), np.int8)
    scales, zeros = graph.constant(np.arange(1, 25) / 9999, np.float32), graph.constant([0] * 24, np.int8)
    rows = graph.op("Flatten", steps, axis=2)
    for name, inputs, attributes in (
        ("QGemm", (rows, scale, zero, weights, scales, zeros), {}),
        ("MatMulIntegerToFloat", (steps, weights, scale, scales, zero), {}),
        ("DynamicQuantizeMatMul", (graph.input((5, 64)), weights, scales), {}),
        ("QAttention", (steps, weights, graph.weights(24), scale, scales, "", zero), {"num_heads": 2}),
    ):
        graph.output(graph.op(name, *inputs, domain="com.microsoft", **attributes))
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons()
    checked = project.manifest()["verification"]
    assert checked["reference"] == "onnxruntime" and max(checked["errors"].values()) < 1e-2
