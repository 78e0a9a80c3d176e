"""A refusal names a remedy that works, and none that does not."""

import ast
import re

import numpy as np
import pytest

from scons_tinygrad import Error
from support.texts import model_of

_BY_SIZE = 'MaxPool<kernel_shape=[2], strides=[2], auto_pad="SAME_UPPER">'  # whose margins follow its input's size


def refusal_of(builder, text, **arguments):
    return builder.refusal(model_of(text), **arguments)


@pytest.mark.parametrize(
    "text",
    [
        "(float8e5m2[4] x) => (y) { y = Cast<to=1>(x) }",
        "(float8e5m2[4] x) => (y) { y = Identity(x) }",
    ],
)
def test_an_input_of_8_bit_floats(builder, text):
    assert "float8_e5m2. Export the model with float32 or float16 in its place." in refusal_of(builder, text)
    builder.build(model_of(text.replace("float8e5m2", "float16")))


def test_a_dropout_in_training(builder):
    assert "in evaluation mode" in refusal_of(builder, "(float[4] x) => (y) { y = Dropout(x, 0.5, Less(0, 1)) }")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"(y) {{ y = {_BY_SIZE}(Reshape(Slice(x, [0], n), [1, 1, -1])) }}", [1, 3]),
        ("(y) { y = DFT<onesided=1>(Reshape(Slice(x, [0], n), [1, -1, 1])) }", [6, 0, -2, 2, -2, 0]),
        ("(y) { y = Reshape(x, Concat<axis=0>(n, [-1])) }", [0, 1, 2, 3]),
        ("(y, next_x) { y = Neg(x)  next_x = Slice(x, [0], n) }", None),
    ],
)
def test_a_size_that_a_constant_would_fix(builder, body, expected):
    assert refusal_of(builder, f"(float[4] x, int64[1] n) => {body}").endswith("Pin that with constants={'n': ...}.")
    if expected:
        builder.build(constants={"n": 4})
        np.testing.assert_allclose(builder.load()(x=[0, 1, 2, 3])["y"].ravel(), expected, atol=1e-5)


def test_nobody_is_told_to_pin_a_picture(builder):
    pooled = f"{_BY_SIZE}(Reshape(Compress(x, Greater(x, 0.0)), [1, 1, -1]))"
    assert "constants" not in refusal_of(builder, f"(float[999] x, float[1] gain) => (y) {{ y = Mul({pooled}, gain) }}")


@pytest.mark.parametrize(
    "body",
    [
        "y = Relu(Frobnicate(Cast<to=1>(Reshape(x, [2, 2]))))",
        "y = Exp(Neg(Exp(Neg(Exp(Neg(Frobnicate(Reshape(Mul(x, 2.0), [2, 2]))))))))",
    ],
)
def test_no_cut_is_suggested_that_leaves_next_to_nothing(builder, body):
    assert "outputs=" not in refusal_of(builder, f"(float[4] x) => (y) {{ {body} }}")


def test_a_suggested_cut_builds(builder):
    refusal = refusal_of(builder, "(float[2,2] x) => (y) { h = Relu(Neg(x))  y = Exp(Frobnicate(h)) }")
    builder.build(outputs=ast.literal_eval(re.search(r"outputs=(\[.*?\])", refusal)[1]))
    assert builder.load()(x=[[1, -2], [3, -4]])["h"].tolist() == [[0, 2], [0, 4]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": ["k"]}, "outputs=['k'] depends on none of its inputs. Name a tensor that does."),
        ({"constants": {"x": 1}}, "constants fixes all its inputs, which leaves nothing to compute."),
    ],
)
def test_a_cut_that_leaves_nothing(builder, arguments, message):
    assert message in refusal_of(builder, "(float[4] x) => (y) { k = Neg([1.0])  y = Add(x, k) }", **arguments)


def test_a_length_from_the_inputs_needs_a_capacity(builder):
    refusal = refusal_of(builder, "(float[1] x, float n) => (y) { y = Mul(x, Range(0.0, n, 1.0)) }")
    assert refusal.endswith("Give the longest as `capacity`. Or pin that with constants={'n': ...}.")
    model = builder.build(capacity=4)
    assert [model(x=[2], n=n)["y"].tolist() for n in (-1, 2.5, 4)] == [[], [0, 2, 4], [0, 2, 4, 6]]
    with pytest.raises(Error, match=r"gets a length over 4\. Build the model with a larger `capacity`"):
        model(x=[2], n=4.5)
