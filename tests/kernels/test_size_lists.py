"""A side with a list of sizes, and state that a pattern pairs."""

import ctypes
import itertools

import numpy as np
import pytest

from scons_tinygrad import Error
from support import graphs
from support.control_flow import with_weights
from support.graphs import Graph
from support.texts import model_of


def pictures():
    graph = Graph()
    x = graph.op("Conv", graph.input(("n", 16, "side", 8), "x"), graph.weights(64, 16, 3, 3), pads=[1] * 4)
    graph.output(graph.op("Mul", graph.op("Relu", x), graph.input(("n", 1, 1, 1), "gain")), "y")
    return graph.model()


@pytest.mark.parametrize("is_library", [False, True])
def test_each_call_gets_the_variant_for_its_sizes(builder, is_library):
    model = builder.build(pictures(), shapes={"x": ([2, 1], 16, [3, 5], 8)}, is_library=is_library)
    random = np.random.default_rng(0)
    for n, side in [*itertools.product((2, 1), (3, 5))] * 2:
        inputs = {"x": random.random((n, 16, side, 8), "f"), "gain": random.random((n, 1, 1, 1), "f")}
        graphs.assert_close(model(inputs), graphs.reference(builder / "m.onnx", inputs))
    assert model.inputs["x"].shape == (2, 16, 5, 8) and model.outputs["y"].shape == (2, 64, 5, 8)
    for wrong, complaint in (
        ({"x": np.ones((1, 16, 4, 8), "f")}, r"'x' has the size 4 along axis 2, and it was built for \[3, 5\]"),
        ({"x": np.ones((2, 16, 3, 8), "f")}, r"'gain' has shape \(1, 1, 1, 1\), and should have \(2, 1, 1, 1\)"),
        ({"x": np.ones((16, 3, 8), "f")}, "'x' has shape"),
        ({"x": [[1], [1, 2]]}, "rows of different lengths"),
    ):
        with pytest.raises(Error, match=complaint):
            model(inputs | wrong)
    with pytest.raises(Error, match="missing input 'x'"):
        model(gain=inputs["gain"])


def test_a_library_gives_the_shape_of_an_output_whose_rank_varies(builder):
    model = model_of("(float[n,3] x) => (y) { y = Squeeze(Neg(x)) }")
    loaded, shape = builder.build(model, shapes={"x": ([1, 2], 3)}, is_library=True), (ctypes.c_int64 * 2)()
    for rows in (1, 2):
        loaded(x=np.ones((rows, 3), "f"))
        loaded._engine._library.method("y_shape", None, ctypes.c_void_p)(shape)
        assert list(shape) == [rows, 3]


@pytest.mark.parametrize("profile", ["cpu", "cross-cuda"])
def test_the_sizes_share_the_weights(builder, profile):
    model = with_weights("(float[n,512] x) => (y) { y = Tanh(MatMul(x, w)) }", w=(512, 1024))
    builder.build(model, shapes={"x": ([1, 5, 40], 512)}, profile=profile)
    assert builder.manifest()["file"]["size"] < 1.1 * (builder / "m.onnx").stat().st_size
    assert [own["inputs"][0]["shape"][0] for own in builder.manifest()["others"]] == [5, 40]


def test_every_size_is_verified(builder):
    def scaling(gain):
        return model_of(f"(float[n,4] x) => (y) {{ y = Mul(x, Where(Equal(Shape<end=1>(x), 2), {gain}, 1.0)) }}")

    refusal = builder.refusal(scaling("1.0"), shapes={"x": ([1, 2, 3], 4)}, mutant=scaling("1.01"))
    assert refusal.startswith("with 2 along axis 0 of 'x': verification against onnxruntime failed")


def test_real_inputs_go_to_the_size_that_they_fit(builder):
    model = model_of("(float[n,4] x) => (y) { y = Neg(x) }")
    np.savez(builder / "real.npz", x=np.ones((7, 3, 4)))
    builder.build(model, shapes={"x": ([2, 3], 4)}, inputs="real.npz")
    first = builder.manifest()
    assert first["others"][0]["verification"]["samples"] == first["verification"]["samples"] + 7
    assert "input 'x' has shape (7, 3, 4)" in builder.refusal(shapes={"x": ([1, 2], 4)}, inputs="real.npz")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"shapes": {"x": ([1, 2], 4), "h": ([1, 3], 4)}, "state": {}}, "dimension 'n' as both [1, 3] and [1, 2]"),
        ({"shapes": {"x": ([1, 2], 4)}}, "input 'h' of 1 (float32 (1, 4)) and input 'h' of 2 (float32 (2, 4)) cannot"),
        ({"shapes": {"h": ([1, 2], 4)}}, "lists sizes for 'h', whose shape no call can choose"),
        ({"shapes": {"z": ([1, 2], 4)}}, "shapes names 'z', which is not an input"),
        ({"shapes": {"x": (1, [4, 5])}}, "with 5 along axis 1 of 'x': shapes gives 'x' as (1, 5)"),
        ({"shapes": {"x": ([], 4)}}, "List 1 to 64 sizes"),
        ({"shapes": {"x": ([0, 1], 4)}}, "a listed size of 'x'"),
        ({"shapes": {"x": ([*range(1, 10)], [*range(1, 10)])}}, "over 64 variants"),
        ({"state": {"h*": "next"}}, "Give each of them one *"),
        ({"state": {"h*": "new_h*"}}, "pairs 'h' with 'new_h', which is not an output"),
        ({"state": {"past.*": "present.*"}}, "pairs no input with an output"),
    ],
)
def test_refusals(builder, arguments, complaint):
    model = model_of("(float[n,4] x, float[n,4] h) => (y, next_h) { y = Mul(x, h)  next_h = Add(x, h) }")
    assert complaint in builder.refusal(model, **arguments)


@pytest.mark.parametrize("arguments", [{"state": {"*": "next_*"}}, {"state": {"h.*": "next_h.*"}, "outputs": ["y"]}])
@pytest.mark.parametrize("is_library", [False, True])
def test_state_that_a_pattern_pairs_is_carried_and_not_returned(builder, arguments, is_library):
    graph = Graph()
    x, first, second = (graph.input((2,), name) for name in ("x", "h.0", "h.1"))
    graph.output(graph.op("Add", x, first), "next_h.0")
    graph.output(graph.op("Sub", first, second), "y")
    graph.output(first, "next_h.1")
    model = builder.build(graph.model(), is_library=is_library, **arguments)
    results = [model(x=[1, 10 * step]) for step in (1, 2, 3)]
    assert [{name: y.tolist() for name, y in own.items()} for own in results] == [
        {"y": y} for y in ([0, 0], [1, 10], [1, 20])
    ]
    assert model.state == {"h.0": "next_h.0", "h.1": "next_h.1"} and list(model.outputs) == ["y"]


def test_state_that_outputs_names_is_returned(builder):
    model = model_of("(float x, float h, float g) => (next_h, next_g) { next_h = Add(x, g)  next_g = Sub(h, x) }")
    loaded = builder.build(model, state={"*": "next_*"}, outputs=["next_h"])
    assert [loaded(x=x) for x in (1, 10, 100)] == [{"next_h": 1}, {"next_h": 9}, {"next_h": 91}]
