"""precision="int8", `weights` and `max_error`, judged by onnxruntime's float model on inputs that no build saw."""

import numpy as np
import pytest

from scons_tinygrad.quantise import search
from support import float_models, graphs
from support.control_flow import with_weights
from support.float_models import errors, frames, perceptron, unseen_error, vision, with_a_fragile_layer
from support.graphs import Graph


def in_int8(builder, model, given=None, **options):
    np.savez(builder / "frames.npz", x=frames(48) if given is None else given)
    return builder.build(model, precision="int8", inputs="frames.npz", **options)


def record(builder):
    return builder.manifest()["quantisation"]


def test_every_kind_of_convolution_is_quantised_and_its_error_is_as_stated(builder):
    model = in_int8(builder, vision(opset=11), frames(48, (1, 3, 12, 12)), max_error=0.1)
    found = errors(model, builder / "m.onnx", [{"x": frame} for frame in frames(20, (1, 3, 12, 12), seed=1)])
    assert (record(builder)["layers"], record(builder)["kept"], record(builder)["held_back_frames"]) == (5, [], 12)
    assert found == pytest.approx(record(builder)["errors"], rel=0.2) and 0.002 < max(found.values()) < 0.05
    assert sum("int8" in kernel["name"] for kernel in builder.manifest()["kernels"]) >= 4


def test_the_layer_that_costs_the_most_stays_in_float_and_is_shown(builder):
    model = in_int8(builder, with_a_fragile_layer())
    (kept,) = record(builder)["kept"]
    assert (kept["nodes"], kept["precision"], record(builder)["limits"]) == (["fragile"], "float", {"y": 0.02})
    assert kept["share"] == pytest.approx(64 * 40 / (64 * 40 + 64 * 96 + 96 * 40), rel=1e-3) and kept["errors"]["y"] > 1
    assert 0.001 < unseen_error(model, builder / "m.onnx") < 0.02
    shown = builder.command("inspect", "m_tinygrad.pkl")
    assert "fragile: 20.4% of the work; alone in int8 it would cost" in shown and "limit 0.02" in shown
    assert "quantised/model.onnx" in builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", status=1)
    assert "onnxruntime" in builder.command("verify", "m_tinygrad.pkl", "--onnx", "scratch/quantised/model.onnx")


def test_a_limit_that_cannot_hold_names_the_layers_and_one_that_can(builder):
    np.savez(builder / "frames.npz", x=frames(48))
    refusal = builder.refusal(perceptron(), precision="int8", inputs="frames.npz", max_error=1e-4)
    assert "only if nearly every layer stays in float" in refusal and "n0_0 (0.0" in refusal
    advised = float(refusal.partition("max_error=")[2].split()[0])
    assert unseen_error(in_int8(builder, None, max_error=advised), builder / "m.onnx") < 1.2 * advised < 0.03
    assert not record(builder)["kept"]


def test_the_promise_is_checked_on_the_artifact_whatever_the_search_believes(builder, monkeypatch):
    monkeypatch.setattr(search, "search", lambda layers, *_: ([0] * len(layers), []))
    np.savez(builder / "frames.npz", x=frames(48))
    refusal = builder.refusal(with_a_fragile_layer(), precision="int8", inputs="frames.npz")
    assert "12 frames that were held back from 36 others, over its max_error of 0.02" in refusal


def test_channels_of_very_different_sizes_are_moved_into_the_weights(builder):
    graph, sizes = Graph(), np.where(np.arange(64) % 16, 1, 200)
    weights = graph.constant(graph.random.normal(0, 1, (64, 40)) / sizes[:, None], np.float32)
    graph.output(
        graph.op("MatMul", graph.op("Mul", graph.input((6, 64), "x"), graph.constant(sizes, "f")), weights), "y"
    )
    # With one scale, a step would be 5, and the 60 channels of size 1 would be lost.
    assert unseen_error(in_int8(builder, graph.model()), builder / "m.onnx") < 0.02


def test_an_integer_output_is_held_to_its_share_of_elements(builder):
    graph = Graph()
    graph.output(
        graph.op("ArgMax", float_models.dense_layers(graph, graph.input((60, 64), "x"), (64, 40)), axis=1), "y"
    )
    model, given = in_int8(builder, graph.model(), frames(48, (60, 64)), max_error={"y": 0.1}), frames(48, (60, 64))
    held_back = [{"x": frame} for number, frame in enumerate(given) if number // 3 % 4 == 2]
    differs = np.mean([model(own)["y"] != graphs.reference(builder / "m.onnx", own)["y"] for own in held_back])
    assert 0 < record(builder)["errors"]["y"] == pytest.approx(differs, rel=0.01)


def test_state_that_the_frames_leave_out_is_carried_through_them(builder):
    """The state grows to five times the input, so ranges that were set on zeros would clip it all."""
    graph = Graph()
    x, total = graph.input((6, 64), "x"), graph.input((6, 64), "total")
    graph.output(graph.op("Add", graph.op("Mul", total, graph.constant(0.8, "f")), graph.op("Abs", x)), "next_total")
    graph.output(float_models.dense_layers(graph, total, (64, 40)), "y")
    model, state = in_int8(builder, graph.model()), np.zeros((6, 64), np.float32)
    for frame in frames(20, seed=1):
        expected, actual = graphs.reference(builder / "m.onnx", {"x": frame, "total": state}), model(x=frame)
        state = expected["next_total"]
    assert 0 < np.linalg.norm(actual["y"] - expected["y"]) < 0.02 * np.linalg.norm(expected["y"])


@pytest.mark.parametrize(("weights", "bits", "least", "most"), [("int8", 9, 0.001, 0.015), ("int4", 5, 0.03, 0.15)])
def test_weights_need_no_frames_and_a_tied_table_is_stored_once(builder, weights, bits, least, most):
    graph = Graph()
    table = graph.weights(4000, 64)
    rows = graph.op("Tanh", graph.op("Gather", table, graph.input((5,), "ids", np.int64)))
    graph.output(graph.op("MatMul", rows, graph.op("Transpose", table)), "y")
    model = builder.build(graph.model(), weights=weights)
    assert least < errors(model, builder / "m.onnx", [{"ids": np.array([7, 0, 3999, 12, 800])}])["y"] < most
    assert builder.manifest()["stats"]["memory_bytes"] < 4000 * 64 * bits / 8 + 4 * 5 * 4000 + 16_000
    assert "its error on real inputs is not known" in builder.command("inspect", "m_tinygrad.pkl")


def test_frames_make_weights_of_4_bits_better_and_a_limit_raises_some_to_8(builder):
    mixing = np.random.default_rng(2).normal(0, 0.3, (8, 64)).astype(np.float32)
    given, unseen = (frames(48, (6, 8), seed) @ mixing + 0.05 * frames(48, seed=seed + 5) for seed in (0, 1))
    np.savez(builder / "frames.npz", x=given)

    def error(**options):
        model = builder.build(perceptron(), weights="int4", **options)
        return errors(model, builder / "m.onnx", [{"x": frame} for frame in unseen])["y"]

    fitted = error(inputs="frames.npz", max_error=0.5)
    assert fitted < 0.7 * error() and error(inputs="frames.npz", max_error=0.8 * fitted) < 0.8 * fitted
    assert [layer["precision"] for layer in record(builder)["kept"]] == ["int8 weights"]


def holding(number):
    given = frames(12)
    given[3, 0, 0] = number
    return given


def test_an_infinity_that_the_model_clips_is_taken(builder):
    model = with_weights("(float[6,64] x) => (y) {\n y = MatMul(Clip(x, -3.0, 3.0), w)\n}", w=(64, 40))
    model = in_int8(builder, model, holding(np.inf), max_error=0.05)
    assert 0 < errors(model, builder / "m.onnx", [{"x": holding(np.inf)[3]}])["y"] < 0.05


@pytest.mark.parametrize(
    ("given", "options", "complaint"),
    [
        (frames(7), {}, "frames.npz: it holds only 7 different frames, too few"),
        (frames(2).repeat(20, 0), {}, "it holds only 2 different frames"),
        (frames(1) + frames(40, seed=1) / 200, {}, "frames.npz: its frames are all alike"),
        (holding(np.nan), {}, "frames.npz, frame 3: input 'x' holds a NaN"),
        (holding(np.inf), {}, "frames.npz, frame 3: input 'x' holds an infinity"),
        (frames(12), {"max_error": {"z": 0.1}}, "max_error names 'z', which is not an output"),
        (frames(12), {"outputs": ["x"]}, "no convolution or matrix product with float weights"),
    ],
)
def test_what_cannot_be_calibrated_is_refused(builder, given, options, complaint):
    np.savez(builder / "frames.npz", x=given)
    assert complaint in builder.refusal(perceptron(), precision="int8", inputs="frames.npz", **options)


def test_diff_does_not_count_padding_as_integers_that_agree(builder):
    for name, threshold in (("a", 2.0), ("b", 2.2)):
        builder.build(with_weights(f"(float[200] x) => (y) {{\n y = NonZero(Greater(x, {threshold}))\n}}"), name)
    np.savez(builder / "frames.npz", x=(given := frames(4, (200,))))
    found = [(np.flatnonzero(frame > 2), np.flatnonzero(frame > 2.2)) for frame in given]
    agree, count = sum((a[: len(b)] == b).sum() for a, b in found), sum(len(a) for a, _ in found)
    shown = builder.command_json("diff", "a_tinygrad.pkl", "b_tinygrad.pkl", "--inputs", "frames.npz", "--runs", 1)
    assert 0.1 < shown["error"]["y"] == pytest.approx(1 - agree / count)
