"""Every attribute is read, or is listed with the reason why it cannot matter. numpy runs the graphs."""

import ast
import inspect

import numpy as np
import onnx
import onnx.reference
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from scons_tinygrad.compiler import ops
from scons_tinygrad.compiler.frontend import control_flow, onnx_model
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.compiler.ops import attributes, products, quantized_layers, recurrent, transformers, unary, windows
from scons_tinygrad.errors import Error
from support import needs
from support.operator_cases import Cases

COMPILER = needs.ROOT / "site_scons/scons_tinygrad/compiler"
# Where a definition's `**attributes` go. Each of these names its own, and so fails on any other.
CONVOLUTION = windows.conv, windows.Placement
FORWARDED_TO = {
    **dict.fromkeys(("AveragePool", "Col2Im", "Conv", "ConvTranspose", "DeformConv"), (windows.Placement,)),
    **dict.fromkeys(("LpPool", "MaxPool"), (windows.Placement,)),
    **dict.fromkeys(("ConvInteger", "FusedConv", "NhwcConv", "QLinearConv"), CONVOLUTION),
    **dict.fromkeys(("DynamicQuantizeLSTM", "GRU", "LSTM", "RNN"), (recurrent._lstm, recurrent._layer)),
    **dict.fromkeys(("Attention", "QAttention"), (transformers._attend,)),
    "FusedGemm": (products.gemm, lambda activation_alpha, activation_beta, activation_gamma: None),
    "NhwcMaxPool": (windows.max_pool, windows.Placement),
    "QLinearAveragePool": (quantized_layers._average_pool, windows.average_pool, windows.Placement),
    "QLinearLeakyRelu": (unary.leaky_relu,),
    "QLinearSoftmax": (quantized_layers._softmax,),
}


def names_taken_by(*functions):
    return {name for function in functions for name in inspect.signature(function).parameters}


def schemas():
    """Each version of each operator that we define, with the attributes that could matter."""
    for schema in (*onnx.defs.get_all_schemas_with_history(), *get_all_operator_schema()):
        if definition := ops.find(schema.domain, schema.name, schema.since_version):
            yield definition, {name for name in schema.attributes if not attributes.is_inert(schema.name, name)}


def test_a_definition_takes_every_attribute_of_its_schemas():
    missing = {
        (definition.name, name)
        for definition, names in schemas()
        for name in names - names_taken_by(definition.function, *FORWARDED_TO.get(definition.name, ()))
        if definition.name != "Constant"  # whose one attribute is its value, by any name
    }
    for schema in onnx.defs.get_all_schemas_with_history():
        if function := control_flow.OPERATORS.get(schema.name):
            missing |= {(schema.name, name) for name in schema.attributes.keys() - names_taken_by(function)}
    assert not missing


def test_a_rule_that_does_without_the_definition_takes_every_attribute_too():
    rules = ((own, names_taken_by(own.ragged_rule), names) for own, names in schemas() if own.ragged_rule)
    assert not {(own.name, name) for own, taken, names in rules if "_" in taken for name in names - taken}


def unread_parameters(source):
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
        names = (node for line in function.body for node in ast.walk(line) if isinstance(node, ast.Name))
        read = {node.id for node in names if isinstance(node.ctx, ast.Load)}
        own = function.args
        for parameter in filter(None, (*own.args, *own.kwonlyargs, own.vararg, own.kwarg)):
            if parameter.arg not in read and not parameter.arg.startswith("_"):
                yield function.name, parameter.arg


def test_every_parameter_of_a_definition_is_read():
    assert list(unread_parameters("def quantize(x, *, precision=0): return x")) == [("quantize", "precision")]
    paths = [*COMPILER.glob("ops/**/*.py"), COMPILER / "frontend/control_flow.py"]
    assert not [found for path in paths for found in unread_parameters(path.read_text())]


def computed(cases):
    return list(interpret(onnx_model.load(cases.model(), None, {}).graph, cases.feeds).values())


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_quantiser_divides_in_its_precision(dtype):
    cases, scales = Cases(opset=23), np.float32([0.0001, 0.00037])
    x, precision = cases.normal(20000, 2), onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    cases.case("QuantizeLinear", x, scales, np.int16([0, 0]), precision=precision)
    expected = np.rint(cases.feeds[x].astype(dtype) / scales.astype(dtype)).astype(float).clip(-32768, 32767)
    np.testing.assert_array_equal(computed(cases)[0], expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32])
@pytest.mark.parametrize(("mode", "antialias"), [("linear", 1), ("cubic", 1), ("cubic", 0)])
def test_resized_integers_are_rounded(dtype, mode, antialias):
    cases = Cases()
    picture = cases.given(cases.random.integers(-128, 128, (1, 1, 23, 31)).astype(dtype))
    cases.case("Resize", picture, "", "", [1, 1, 10, 13], mode=mode, antialias=antialias)
    (expected,) = onnx.reference.ReferenceEvaluator(cases.model()).run(None, cases.feeds)
    apart = computed(cases)[0].astype(int) - expected
    assert np.abs(apart).max() <= 1 and np.count_nonzero(apart) <= 2  # ties


@pytest.mark.parametrize("kind", ["LayerNormalization", "GroupNormalization", "RMSNormalization"])
def test_a_norm_may_ask_for_float64(kind):
    """The squares of these numbers overflow float32."""
    cases, values = Cases(opset=23), np.float32([[[1e30, -1e30]]])
    settings = [np.ones(1, np.float32)] + [np.zeros(1, np.float32)] * (kind != "RMSNormalization")
    groups = {"num_groups": 1} if kind == "GroupNormalization" else {}
    cases.case(kind, cases.given(values), *settings, stash_type=onnx.TensorProto.DOUBLE, **groups)
    np.testing.assert_array_equal(computed(cases)[0], np.float32([[[1, -1]]]), strict=True)


@pytest.mark.parametrize(("is_test", "spatial"), [(1, 1), (0, 1), (0, 0)])
def test_before_opset_7_a_batch_norm_trains_unless_told(is_test, spatial):
    cases, shape = Cases(opset=6), (3,) if spatial else (3, 4)
    x, ones, zeros = cases.normal(5, 3, 4), np.ones(shape, np.float32), np.zeros(shape, np.float32)
    cases.case("BatchNormalization", x, ones, zeros, zeros, ones, is_test=is_test, spatial=spatial, epsilon=0.0)
    values, axes = cases.feeds[x], (0, 2) if spatial else 0
    expected = values if is_test else (values - values.mean(axes, keepdims=True)) / values.std(axes, keepdims=True)
    np.testing.assert_allclose(computed(cases)[0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "kind", "operands", "settings", "complaint"),
    [
        (6, "Dropout", [], {}, "is in training mode"),
        (20, "Conv", [np.ones((1, 1, 2), "f")], {"kernel_shape": [3]}, r"its kernel_shape is \(3,\)"),
        (20, "MaxPool", [], {"kernel_shape": [2], "auto_pad": "SAME"}, "has the auto_pad 'SAME', which is none of"),
        (20, "Gelu", [], {"approximate": "sigmoid"}, "has the approximate 'sigmoid'"),
        (20, "LpNormalization", [], {"p": 3}, "has the p 3"),
        (20, "Resize", ["", np.ones(3, "f")], {"mode": "area"}, "has the mode 'area'"),
        (20, "Split", [], {"axis": 2, "num_outputs": 2}, "its num_outputs is 2, and it has 1"),
        (20, "RNN", [np.ones((1, 2, 4), "f"), np.ones((1, 2, 2), "f")], {"hidden_size": 3}, "its hidden_size"),
    ],
)
def test_a_value_that_cannot_be_followed_is_refused(opset, kind, operands, settings, complaint):
    cases = Cases(opset=opset)
    cases.case(kind, cases.normal(1, 1, 4), *operands, **settings)
    with pytest.raises(Error, match=complaint):
        computed(cases)
