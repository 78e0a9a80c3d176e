"""Quantised models: the passes change no bit, and products get integer kernels."""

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
from support import graphs, quantised
from support.graphs import Graph

MACHINES = [Machine("x86_64", ("avx", "avx512f", "avx512_vnni", "avx512vbmi")), Machine("x86_64", ())]
MACHINES += [Machine("arm64", ("asimddp",)), Machine("arm64", ())]


@pytest.mark.parametrize("seed", range(12))
def test_the_passes_change_no_bit(seed):
    model = quantised.model(seed, 2)
    graph = pipeline.optimised(onnx_model.load(model, None, {}).graph, Halves.NOWHERE)
    found = interpret(back_end.lowered(graph, MACHINES[seed % len(MACHINES)]), quantised.inputs())
    np.testing.assert_array_equal(found["y"], quantised.exact(model))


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
def test_an_lstm_from_onnxruntimes_dynamic_quantiser(builder, weights, by_channel, ways):
    graph = Graph()
    x, state = graph.input((10, 2, 12)), graph.input((ways, 2, 16))
    matrices = graph.weights(ways, 64, 12), graph.weights(ways, 64, 16), graph.weights(ways, 128)
    direction = "bidirectional" if ways == 2 else "reverse"
    for result in graph.op("LSTM", x, *matrices, "", state, hidden_size=16, direction=direction, results=3):
        graph.output(result)
    builder.save("plain", graph.model())
    options = {"per_channel": by_channel, "weight_type": quantization.QuantType[weights]}
    quantization.quantize_dynamic(builder / "plain.onnx", builder / "m.onnx", **options)
    builder.build()
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    assert sum("matmul_int8" in kernel["name"] for kernel in builder.manifest()["kernels"]) == 2 * ways
    model = builder.load()
    inputs = {name: graph.random.normal(size=spec.shape).astype(np.float32) for name, spec in model.inputs.items()}
    graphs.assert_close(model(inputs), graphs.reference(builder / "plain.onnx", inputs), 0.05)


def test_onnxruntimes_own_products_are_checked_without_saturation(builder):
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
    builder.build(graph.model())
    checked = builder.manifest()["verification"]
    assert checked["reference"] == "onnxruntime" and max(checked["errors"].values()) < 1e-2
