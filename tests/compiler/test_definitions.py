"""Forms of operators that need another opset, domain or type than the operator suite has. numpy runs the graph."""

import numpy as np
import onnx
import pytest

from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.check import interpret
from scons_tinygrad.errors import Error
from scons_tinygrad.verify.precision import Halves
from support import graphs
from support.operator_cases import Cases

MICROSOFT = "com.microsoft"


def computed(cases):
    graph = onnx_model.load(cases.model(), None, {}).graph
    return interpret(pipeline.optimised(graph, Halves.NOWHERE), cases.feeds)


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
