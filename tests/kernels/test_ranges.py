"""A side whose size may be any in a range."""

import numpy as np
import pytest

from scons_tinygrad import Error
from support import graphs, ranged_cases
from support.texts import model_of

NEGATED = "(float[n,4] x, float[n] gain) => (y) { y = Mul(Neg(x), Unsqueeze(gain, [1])) }"


@pytest.mark.parametrize("name", ranged_cases.CASES)
def test_every_size_gives_the_models_result(builder, name):
    model, shapes = ranged_cases.model_and_shapes(name)
    ranged_cases.assert_right_at_any_size(builder.build(model, shapes=shapes), builder / "m.onnx", shapes)
    assert not builder.manifest()["others"]


@pytest.mark.parametrize("is_library", [False, True])
def test_a_size_outside_the_range_is_named(builder, is_library):
    model = builder.build(model_of(NEGATED), shapes={"x": (range(100), 4)}, is_library=is_library)
    assert model(x=[[1, 2, 3, 4]] * 3, gain=[1, 0, 2])["y"][:, 1].tolist() == [-2, 0, -4]
    assert model(x=np.ones((0, 4), "f"), gain=np.ones(0, "f"))["y"].shape == (0, 4)
    assert list(model.inputs) == ["x", "gain"] and model.inputs["x"].shape == model.outputs["y"].shape == (99, 4)
    for shapes, complaint in (
        (((100, 4), 100), "'x' has the size 100 along axis 0, and it was built for 0 to 99"),
        (((5, 4), 6), "'gain' has the size 6 along axis 0, and 'x' has 5 for the same dimension"),
        (((5, 3), 5), r"'x' has shape \(5, 3\), and should have \(5, 4\)"),
        (((4,), 5), r"'x' has shape \(4,\), and should have 2 axes"),
    ):
        with pytest.raises(Error, match=complaint):
            model(x=np.ones(shapes[0], "f"), gain=np.ones(shapes[1], "f"))


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, Unsqueeze(each, [1, 2]))",
        "y = DequantizeLinear<axis=0>(Cast<to=3>(x), each)",
        "y = com.microsoft.MultiHeadAttention<num_heads=1>(x, x, x, , Cast<to=6>(Add(Abs(each), 1.0)))",
        """y, k, v = com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1>(x, x, x, , ,
            Cast<to=6>(Expand(2, Shape(each))), Cast<to=6>(3))""",
    ],
)
def test_a_setting_that_is_too_short_for_the_batch_is_not_read_past_its_end(builder, body):
    model = model_of(f"(float[n,3,8] x, float[m] each) => (y) {{ {body} }}")
    loaded = builder.build(model, shapes={"x": (range(2, 6), 3, 8), "each": (range(2, 6),)})
    inputs = {"x": np.random.default_rng(0).random((3, 3, 8), "f") * 9, "each": np.array([1, 2, 1], "f")}
    graphs.assert_close(loaded(inputs), graphs.reference(builder / "m.onnx", inputs))
    with pytest.raises(Error, match="a size that it cannot have"):
        loaded(inputs | {"each": inputs["each"][:2]})


@pytest.mark.parametrize("size", [2, 17, 99])
def test_both_ends_and_a_size_between_are_verified(builder, size):
    def scaling(gain):
        return model_of(f"(float[n,4] x) => (y) {{ y = Mul(x, Where(Equal(Shape<end=1>(x), {size}), {gain}, 1.0)) }}")

    refusal = builder.refusal(scaling("1.0"), shapes={"x": (range(2, 100), 4)}, mutant=scaling("1.01"))
    assert "verification against onnxruntime failed" in refusal and f"(n is {size})" in refusal


@pytest.mark.parametrize("is_library", [False, True])
def test_a_range_may_have_a_step(builder, is_library):
    model = model_of("(float[n] x) => (y) { y = ReduceMax(Reshape(x, [3, -1]), [1]) }")
    loaded = builder.build(model, shapes={"x": (range(3, 400, 3),)}, is_library=is_library)
    assert loaded(x=[1, 2, 4, 3, 5, 6])["y"].tolist() == [[2], [4], [6]]
    with pytest.raises(Error, match="size 4 along axis 0, and it was built for 3 to 399 in steps of 3"):
        loaded(x=[1, 2, 3, 4])


def test_a_reshape_that_keeps_some_lengths_gives_the_rest_only_their_own_room(builder):
    model = model_of("(float[b,4,n,m] x) => (y) { y = Reshape(Neg(x), Concat<axis=0>([-1], Shape<start=2>(x))) }")
    loaded = builder.build(model, shapes={"x": (range(1, 4), 4, range(1, 30), range(1, 20))})
    x = np.random.default_rng(0).random((2, 4, 7, 5), "f")
    assert loaded.outputs["y"].shape == (12, 29, 19) and np.array_equal(loaded(x=x)["y"], -x.reshape(8, 7, 5))


def test_lists_and_ranges_go_together(builder):
    model = builder.build(model_of("(float[a,b] x) => (y) { y = Softmax(x) }"), shapes={"x": ([1, 3], range(1, 90))})
    for shape in ((3, 89), (1, 1), (3, 17)):
        inputs = {"x": np.random.default_rng(0).random(shape, "f")}
        graphs.assert_close(model(inputs), graphs.reference(builder / "m.onnx", inputs))
    with pytest.raises(Error, match="size 90 along axis 1, and it was built for 1 to 89"):
        model(x=np.ones((1, 90), "f"))


def test_the_commands_and_the_users_files_take_true_sizes(builder):
    np.savez(builder / "real.npz", x=np.ones((3, 7, 4)), gain=np.ones(7))
    arguments = {"shapes": {"x": (range(1, 50), 4)}}
    builder.build(model_of(NEGATED), **arguments)
    samples = builder.manifest()["verification"]["samples"]
    builder.command("known-good", "m_tinygrad.pkl", "good.npz", "--inputs", "real.npz")
    builder.build(inputs="real.npz", known_good="good.npz", **arguments)
    assert builder.manifest()["verification"]["samples"] >= samples + 3
    assert builder.command_json("verify", "m_tinygrad.pkl", "--onnx", "m.onnx")["failures"] == []
    layers = builder.command_json("layers", "m_tinygrad.pkl", "--onnx", "m.onnx", "--inputs", "real.npz")["layers"]
    assert any(layer["stored"] for layer in layers) and not any(layer["wrong"] for layer in layers)
    assert builder.command_json("bench", "m_tinygrad.pkl", "--runs", "2")["runs"] == 2
    assert "1 to 49" in builder.command("inspect", "m_tinygrad.pkl")
    assert "size 7 along axis 0, and it was built for 9 to 49" in builder.refusal(
        shapes={"x": (range(9, 50), 4)}, inputs="real.npz"
    )


@pytest.mark.parametrize(
    ("text", "shapes", "complaint"),
    [
        (NEGATED, {"x": (range(9), 4), "gain": (range(8),)}, "gives dimension 'n' two different ranges"),
        (NEGATED, {"x": (range(9), 4), "gain": (8,)}, "gives dimension 'n' a range, and not in 'gain'"),
        (NEGATED, {"x": (range(-1, 9), 4)}, "a size in the range of 'x'"),
        (NEGATED, {"x": (range(1 << 40), 4)}, "a size in the range of 'x'"),
        (NEGATED, {"z": (range(9), 4)}, "shapes names 'z', which is not an input"),
        ("(float[n,4] x) => (y) { y = Det(MatMul(x, Transpose(x))) }", {"x": (range(1, 4), 4)}, "give a list of sizes"),
        ("(float[n,4] x) => (y) { y = ReduceSum(x, Sub(Shape<end=1>(x), 1)) }", {"x": (range(1, 3), 4)}, "give a list"),
        ("(float[n] x) => (y) { y = Reshape(x, [2, -1]) }", {"x": (range(2, 10),)}, "that size cannot be checked"),
    ],
)
def test_refusals(builder, text, shapes, complaint):
    assert complaint in builder.refusal(model_of(text), shapes=shapes)
