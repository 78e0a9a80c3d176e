"""Forms of operators that need another opset, domain or type than the operator suite has. numpy runs the graph."""

import functools
import itertools

import numpy as np
import onnx
import pytest

from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.compiler.passes.unroll import unroll_loops
from scons_tinygrad.errors import Error
from scons_tinygrad.formats.manifest import CHECKS
from scons_tinygrad.formats.precision import Halves
from support import graphs
from support.operator_cases import Cases
from support.texts import model_of

MICROSOFT = "com.microsoft"


def computed(cases):
    graph = onnx_model.load(cases.model(), None, {}).graph
    results = interpret(pipeline.optimised(graph, Halves.NOWHERE), cases.feeds)
    assert not results.pop(CHECKS, np.zeros(1)).any()
    return results


@pytest.fixture
def assert_as_onnxruntime(tmp_path):
    def check(cases):
        onnx.save(cases.model(), tmp_path / "m.onnx")
        graphs.assert_close(computed(cases), graphs.reference(tmp_path / "m.onnx", cases.feeds), 1e-5)

    return check


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_without_a_region(assert_as_onnxruntime, mode):
    cases = Cases(opset=10)
    for scales in ([1, 1, 1.1, 1.1], [1, 1, 1.1, 0.6], [1, 1, 0.7, 2.5]):
        cases.case("Resize", cases.normal(1, 2, 5, 7), np.float32(scales), mode=mode)
    assert_as_onnxruntime(cases)


def test_a_batch_norm_for_each_element(assert_as_onnxruntime):
    cases = Cases(opset=7)
    settings = [cases.random.uniform(1, 2, (3, 4)).astype(np.float32) for _ in range(4)]
    cases.case("BatchNormalization", cases.normal(2, 3, 4), *settings, spatial=0)
    assert_as_onnxruntime(cases)


def test_before_opset_7_slopes_are_for_channels():
    cases = Cases(opset=6)
    cases.case("PRelu", cases.given(-np.ones((1, 2, 2)), np.float32), np.float32([2, 3]))
    assert computed(cases)["PRelu 0"].tolist() == [[[-2, -2], [-3, -3]]]


def test_a_form_that_predates_the_definition_is_unsupported():
    cases = Cases(opset=7)
    cases.case("MeanVarianceNormalization", cases.normal(1, 2, 3, 3), across_channels=1)
    with pytest.raises(Error, match="is unsupported"):
        computed(cases)


def test_a_quantised_average_rounds_its_ties_to_even():
    cases, scale, zero = Cases(), np.float32(0.02), np.uint8(0)
    image = cases.random.integers(0, 256, (1, 300, 1, 2), np.uint8)
    cases.case("QLinearGlobalAveragePool", cases.given(image), scale, zero, scale, zero, domain=MICROSOFT)
    np.testing.assert_array_equal(computed(cases)["QLinearGlobalAveragePool 0"], np.rint(image.mean(3, keepdims=True)))


@pytest.mark.parametrize("domain", ["", MICROSOFT])
def test_four_bit_weights(assert_as_onnxruntime, domain):
    cases, int4 = Cases(opset=21), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    levels, zeros = np.arange(-8, 7).reshape(3, 5).astype(int4), np.array([0, 7, -8], int4)
    operands = map(cases.constant, (levels, np.float32([0.5, 2, 3]), zeros))
    cases.case("Mul", cases.normal(3, 5), cases.op("DequantizeLinear", *operands, axis=0, domain=domain))
    assert_as_onnxruntime(cases)


@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention_where_every_key_is_masked(assert_as_onnxruntime, unidirectional):
    cases = Cases()
    settings = {"num_heads": 2, "rotary_embedding_dim": 0, "mask_filter_value": float(np.finfo(np.float32).min)}
    for mask in ([[0, 0, 1, 1], [0, 0, 0, 0]], [[1], [0]]):
        operands = cases.normal(2, 4, 8), cases.weights(8, 24), cases.weights(24), cases.given(mask, np.int32)
        cases.case("Attention", *operands, unidirectional=unidirectional, domain=MICROSOFT, **settings)
    assert_as_onnxruntime(cases)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_grid_sample(assert_as_onnxruntime, padding):
    cases = Cases()
    for mode, corners in itertools.product(("nearest", "linear", "cubic"), (0, 1)):
        for sides in ((5, 6), (1, 2), (3, 4, 2))[: 2 if mode == "cubic" else 3]:
            if not (corners and padding == "reflection" and 1 in sides):  # onnxruntime divides by zero
                grid = cases.given(cases.random.uniform(-4, 4, (2, *[4] * len(sides), len(sides))), np.float32)
                settings = {"mode": mode, "padding_mode": padding, "align_corners": corners}
                cases.case("GridSample", cases.normal(2, 3, *sides), grid, **settings)
    assert_as_onnxruntime(cases)


@pytest.mark.parametrize("ratio", [0, 3])
def test_roi_align(assert_as_onnxruntime, ratio):
    cases = Cases()
    corners = np.sort(cases.random.uniform(-6, 24, (9, 2, 2)), 1).reshape(9, 4)
    operands = cases.normal(2, 3, 8, 9), cases.given(corners, np.float32), cases.random.integers(0, 2, 9)
    for mode, pixels in itertools.product(("avg", "max"), ("half_pixel", "output_half_pixel")):
        settings = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5, "sampling_ratio": ratio}
        cases.case("RoiAlign", *operands, mode=mode, coordinate_transformation_mode=pixels, **settings)
    assert_as_onnxruntime(cases)


@pytest.mark.parametrize("length", [1, 12, 131, 400, 1031, 2 * 521])
def test_fourier_transforms(length):
    cases = Cases()
    real, both = cases.normal(2, length, 1), cases.normal(2, length, 2)
    signal, spectrum = cases.feeds[real][..., 0], cases.feeds[both] @ [1, 1j]
    cases.case("DFT", real, onesided=1)
    cases.case("DFT", both, inverse=1)
    cases.case("DFT", both, length + 3)
    cases.case("DFT", both, 2 * length - 1, inverse=1, onesided=1)
    expected = np.fft.rfft(signal), np.fft.ifft(spectrum), np.fft.fft(spectrum, length + 3)
    for found, wanted in zip(
        computed(cases).values(), (*expected, np.fft.irfft(spectrum, 2 * length - 1)), strict=True
    ):
        np.testing.assert_allclose(found @ [1, 1j][: found.shape[-1]], wanted, atol=1e-5 * np.abs(wanted).max())


def test_rarer_operators(assert_as_onnxruntime):
    cases = Cases()
    for hop in (1, 7, 50):
        cases.case("STFT", cases.normal(2, 130, 1), hop, cases.weights(32))
    cases.case("ReverseSequence", cases.normal(4, 3, 2), cases.given([1, 4, 3]))
    cases.case("GlobalLpPool", cases.normal(1, 2, 3, 4), p=3)
    cases.case("Col2Im", cases.normal(1, 12, 8), [5, 6], [2, 3], strides=[3, 1], dilations=[2, 1], pads=[1, 0, 0, 0])
    assert_as_onnxruntime(cases)


def test_what_onnxruntimes_optimiser_writes(assert_as_onnxruntime):
    cases = Cases()
    image, rows, case = cases.normal(1, 3, 5, 5), cases.normal(2, 3, 4), functools.partial(cases.case, domain=MICROSOFT)
    filters = image, cases.weights(3, 3, 1, 1), cases.weights(3)
    case("FusedConv", *filters, image, activation="Relu")
    for name, parameters in (("Clip", [-0.1, 0.2]), ("HardSigmoid", [0.3, 0.4]), ("LeakyRelu", [0.2])):
        case("FusedConv", *filters, activation=name, activation_params=parameters)
    case("FusedGemm", cases.normal(2, 4), cases.weights(3, 4), transB=1, activation="LeakyRelu", activation_alpha=0.3)
    case("FusedMatMul", rows, cases.normal(2, 3, 5), transA=1, alpha=0.5)
    case("FusedMatMul", rows, cases.normal(5, 3, 4), transBatchA=1, transBatchB=1, transB=1)
    case("QuickGelu", rows, alpha=1.2)
    case("SkipSimplifiedLayerNormalization", rows, cases.normal(2, 3, 4), cases.weights(4), epsilon=1e-5)
    cases.case("SimplifiedLayerNormalization", rows, cases.weights(4), axis=-1, epsilon=1e-5)
    assert_as_onnxruntime(cases)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_what_onnxruntimes_quantiser_writes(assert_as_onnxruntime, dtype):
    cases, middle = Cases(), dtype(100 if dtype == np.uint8 else -28)
    case = functools.partial(cases.case, domain=MICROSOFT)

    def operand(*shape, scale=0.0313):
        return cases.given(middle + cases.random.integers(-60, 60, shape), dtype), np.float32(scale), middle

    image, rows, result = operand(1, 3, 6, 6), operand(5, 8), (np.float32(0.0171), middle)
    weights, scales = cases.random.integers(-50, 50, (8, 4)).astype(np.int8), np.float32([0.011, 0.013, 0.017, 0.019])
    case("QLinearSigmoid", *rows, *result)
    case("QLinearLeakyRelu", *rows, *result, alpha=0.1)
    case("QLinearSoftmax", *rows, np.float32(1 / 256), dtype(np.iinfo(dtype).min), axis=-1, opset=13)
    case("QLinearConcat", *result, *rows, *operand(2, 8, scale=0.007), axis=0)
    case("QLinearWhere", cases.given([True, False] * 4), *rows, *operand(5, 8, scale=0.007), *result)
    for channels_last in (0, 1):
        case("QLinearAveragePool", *image, *result, kernel_shape=[3, 3], channels_last=channels_last)
    case("NhwcMaxPool", image[0], kernel_shape=[2, 2], strides=[1, 2])
    for ending in ((), result):
        case("QGemm", *rows, weights.T, scales, np.int8([0] * 4), np.int32([1, -900, 30, 4]), *ending, transB=1)
    case("MatMulIntegerToFloat", rows[0], weights, rows[1], scales, rows[2], "", cases.weights(4))
    case("DynamicQuantizeMatMul", cases.normal(5, 8), weights, scales)
    tokens, projection = operand(2, 5, 8), np.tile(weights, 3) + np.arange(12, dtype=np.int8)
    if dtype == np.uint8:
        settings = tokens[1], np.tile(scales, 3), cases.given([5, 3], np.int32), middle
        case("QAttention", tokens[0], projection, cases.weights(12), *settings, num_heads=2)
    assert_as_onnxruntime(cases)


PROGRAMS = {
    "positions": """s = SequenceInsert(SequenceErase(SplitToSequence(x, [1, 3, 8]), 0), Neg(x), -1)
        y = Concat<axis=0>(ConcatFromSequence<axis=0>(s), SequenceAt(s, Sub(SequenceLength(s), 2)))""",
    "an item for each turn": """s = SplitToSequence<keepdims=0>(x)
        y = Loop<body=g (int64 i, bool c) => (bool d, float[3] r) {
        d = Identity(c)  r = Exp(SequenceAt(s, i)) }>(12, Less(0, 1))""",
    "a list that grows": """s = Loop<body=g (int64 i, bool c, seq(float[3]) a) => (bool d, seq(float[3]) b) {
        d = Identity(c)  b = SequenceInsert(a, Gather(x, i)) }>(10, , SequenceEmpty())
        y = ConcatFromSequence<axis=1, new_axis=1>(s)""",
    "a tensor that grows": """y = Loop<body=g (int64 i, bool c, float[?,3] a) => (bool d, float[?,3] b) {
        d = Less(i, 9)  b = Concat<axis=0>(a, Slice(x, [0], Unsqueeze(i, [0]))) }>(, Less(0, 1), x)""",
    "a counter": """k, y = Loop<body=g (int64 i, bool c, int64 k, float[12,3] a) => (bool d, int64 l, float[12,3] b) {
        l = Add(k, 3)  d = Less(l, 40)  b = Sin(a) }>(9223372036854775807, Less(0, 1), 1, x)""",
    "a window for each turn": """y = Loop<body=g (int64 i, bool c) => (bool d, float[3,3] r) {
        d = Identity(c)  j = Unsqueeze(i, [0])  r = Slice(x, j, Add(j, [3])) }>(10, Less(0, 1))""",
    "until it is small": """y = Loop<body=g (int64 i, bool c, float[12,3] a) => (bool d, float[12,3] b) {
        b = Mul(a, 0.5)  d = Greater(ReduceMax<keepdims=0>(b), 0.01) }>(50, Less(0, 1), x)""",
    "no turns": """y = Loop<body=g (int64 i, bool c, float[12,3] a) => (bool d, float[12,3] b) {
        d = Identity(c)  b = Neg(a) }>(0, , x)""",
    "each item": """s = SequenceMap<body=g (float[?,3] a) => (float[?,3] b) { b = Abs(a) }>(SplitToSequence(x, 5))
        y = ConcatFromSequence<axis=0>(s)""",
}


@pytest.mark.parametrize("program", PROGRAMS)
def test_sequences_and_loops(tmp_path, program):
    onnx.save(model := model_of(f"(float[12,3] x) => (y) {{ {PROGRAMS[program]} }}"), tmp_path / "m.onnx")
    inputs = {"x": np.random.default_rng(0).normal(size=(12, 3)).astype(np.float32)}
    graph = pipeline.optimised(onnx_model.load(model, None, {}).graph, Halves.NOWHERE)
    for form in (graph, unroll_loops(graph)):
        graphs.assert_close(interpret(form, inputs), graphs.reference(tmp_path / "m.onnx", inputs), 1e-5)
