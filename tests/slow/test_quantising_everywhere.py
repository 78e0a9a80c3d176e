"""Quantisation and `max_error` for other devices, for models with several parts, and for trained models."""

import itertools

import numpy as np
import pytest

from support import control_flow, decoders, emulation, graphs, needs, policies
from support.float_models import errors, frames, perceptron, unseen_error, with_a_fragile_layer


@pytest.fixture
def framed(builder):
    np.savez(builder / "frames.npz", x=frames(32))
    return builder


def record(folder):
    return folder.manifest()["quantisation"]


@pytest.mark.parametrize(
    "options", [{"profile": "cross-cuda"}, {"profile": "cross-arm64"}, {"optimize": False}], ids=str
)
def test_other_kernels_get_the_same_quantised_model_and_have_its_error(framed, options):
    native = framed.build(with_a_fragile_layer(), precision="int8", inputs="frames.npz")
    expected, error = record(framed), unseen_error(native, framed / "m.onnx")
    framed.build(precision="int8", inputs="frames.npz", **options)
    assert record(framed)["model_sha256"] == expected["model_sha256"]
    assert record(framed)["errors"]["y"] == pytest.approx(expected["errors"]["y"], rel=0.02)
    assert record(framed)["errors"]["y"] == pytest.approx(error, rel=0.2)
    if options.get("profile") == "cross-cuda":
        assert any("_int8_" in kernel["name"] for kernel in framed.manifest()["kernels"])


@pytest.mark.parametrize(
    "options", [{"profile": "cross-cuda", "precision": "fp16"}, {"profile": "cross-qcom"}], ids=str
)
def test_a_product_that_halves_would_ruin_keeps_floats(framed, options):
    if "qcom" in options["profile"]:
        needs.package("tinymesa")
    framed.build(with_a_fragile_layer(), inputs="frames.npz", max_error=0.01, **options)
    (kept,) = record(framed)["kept"]
    assert kept["nodes"] == ["fragile"] and kept["errors"]["y"] > 0.1
    # The other two products still read halves, whose rounding is 3e-4 of a value.
    assert 1e-4 < record(framed)["errors"]["y"] < 2e-3


@pytest.mark.parametrize(("seed", "arch"), [(0, "sm_90"), (1, "sm_87")])
def test_on_nvidia_the_end_of_a_residual_block_also_quantises_its_result(builder, seed, arch):
    text = """(float[2,16,9,7] x) => (y) {
        a = Relu(Conv<pads=[1,1,1,1]>(x, first))
        b = Relu(Add(Conv(a, second), a))
        y = Add(Conv<pads=[1,1,1,1]>(b, third), b) }"""
    model = control_flow.with_weights(text, first=(32, 16, 3, 3), second=(32, 32, 1, 1), third=(32, 32, 3, 3))
    given = np.random.default_rng(seed).normal(size=(9, 2, 16, 9, 7)).astype(np.float32)
    np.savez(builder / "frames.npz", x=given[1:])
    with emulation.drawn_tiles(seed):
        emulated = emulation.emulated(builder, model, arch, precision="int8", inputs="frames.npz", max_error=0.1)
    assert [kernel["name"][:9] for kernel in builder.manifest()["kernels"][1:]] == ["conv_int8"] * 3
    graphs.assert_close(emulated(x=given[0]), graphs.reference(builder / "m.onnx", {"x": given[0]}), 0.05)


def test_a_device_that_would_widen_the_weights_is_refused(framed):
    needs.package("tinymesa")
    assert "only our kernels for a CPU, NVIDIA and OpenCL" in framed.refusal(
        perceptron(), weights="int8", profile="cross-qcom"
    )


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"weights": "int8"}], ids=str)
def test_a_model_of_halves_as_a_library(framed, options):
    framed.save("floats", perceptron())
    model = framed.build(perceptron(np.float16), inputs="frames.npz", is_library=True, **options)
    assert 0.002 < unseen_error(model, framed / "floats.onnx") < 0.02


@pytest.mark.parametrize("options", [{"precision": "int8"}, {"weights": "int8"}], ids=str)
def test_a_decoder_is_calibrated_on_prompts_of_any_length(builder, options):
    (builder / "prompts").mkdir()
    for seed in range(40):
        np.savez(builder / f"prompts/{seed}.npz", **decoders.calls([3 + seed % 17], seed)[0])
    model = builder.build(
        decoders.plain(), shapes=decoders.shapes(), state=decoders.STATE, inputs="prompts", max_error=0.05, **options
    )
    calls = decoders.calls((12, 1, 1, 20, 1), seed=99)
    actual, expected = (
        np.concatenate([own["logits"] for own in side], 1)
        for side in (map(model, calls), decoders.expected(builder / "m.onnx", calls))
    )
    assert 0.002 < np.linalg.norm(actual - expected) / np.linalg.norm(expected) < 0.06
    assert list(record(builder)["errors"]) == ["logits"]


def test_weights_inside_a_loop_are_quantised_and_its_inputs_cannot_be(builder):
    given = frames(12, (40, 96))
    np.savez(builder / "frames.npz", x=given)
    model = builder.build(control_flow.settling(), outputs=["y"], weights="int8", inputs="frames.npz")
    assert 1e-4 < errors(model, builder / "m.onnx", [{"x": -given[0]}])["y"] < 0.005
    assert "use weights='int8'" in builder.refusal(precision="int8", inputs="frames.npz")


def test_each_entry_has_its_frames_and_a_folder_may_be_built_first(project):
    project.declare(
        """
import numpy as np

def record(target, source, env):
    np.savez(str(target[0]), image=np.random.default_rng(0).normal(size=(48, 3, 64)))

env.Command("seen/all.npz", [], record)
"""
        + policies.declaration(more="precision='int8', inputs={'see': 'seen', 'act': 'act.npz'}, max_error=0.04"),
        see=policies.encoder(),
        act=policies.denoiser(),
    )
    given = {"noise": frames(48, (4, 64)), "row": np.arange(48) % 3}
    np.savez(project / "act.npz", **given)
    assert "its frames lack 'context', which another entry writes" in project.refusal("m_tinygrad.pkl.parts")
    np.savez(project / "act.npz", **given, context=frames(48, (1, 64), seed=3) / 2)
    project.scons()
    model, calls = project.load(), policies.calls()
    for (entry, inputs), expected in zip(calls, policies.expected(project.path, calls)):
        graphs.assert_close(model.entries[entry](inputs), expected, 0.06)
    assert 0 < record(project)["errors"]["features"] < 0.04


def test_a_trained_detector_keeps_its_promise_on_other_views(builder):
    needs.package("skimage")
    from benchmarks.int8.frames import bgr_bytes

    views, limits = bgr_bytes("input", 320)(np.random.default_rng(1)), {"cls_16": 0.01, "bbox_16": 0.03}
    np.savez(builder / "frames.npz", input=[np.uint8(own["input"]) for own in itertools.islice(views, 32)])
    source = needs.shared_model("yunet_n_320_320")
    model = builder.build(source, outputs=list(limits), precision="int8", inputs="frames.npz", max_error=limits)
    found = errors(model, source, list(itertools.islice(views, 24)))
    assert 0.3 < max(found[name] / limit for name, limit in limits.items()) < 1.2
    assert 0 < sum(layer["share"] for layer in record(builder)["kept"]) < 0.9
