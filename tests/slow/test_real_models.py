"""Real models give onnxruntime's values, and faults in them are caught."""

import itertools
import sys

import numpy as np
import onnx
import pytest

from benchmarks.mutation.subject import Subject
from scons_tinygrad.formats.precision import Halves
from support import devices, graphs, needs
from support.faults import faulty_compiler
from support.graphs import assert_matches


def test_threads_change_no_bit_and_sleep_between_frames(project):
    project.declare("env.TinygradModel('m.onnx')", m=needs.shared_model("yunet_n_320_320")).scons()
    models = [project.load(threads=count) for count in (1, 2, 7)]
    for seed in range(10):
        inputs = graphs.inputs_for(models[0], seed)
        alone, *others = (model(inputs) for model in models)
        assert all(np.array_equal(alone[name], other[name]) for other in others for name in alone)
    code = """
        import os, pathlib, numpy as np, scons_tinygrad
        from support.project import wait_until
        def states():
            helpers = set(os.listdir("/proc/self/task")) - others
            return [pathlib.Path(f"/proc/self/task/{task}/stat").read_text().split(") ")[1][0] for task in helpers]
        others = set(os.listdir("/proc/self/task"))
        model = scons_tinygrad.load("m_tinygrad.pkl", threads=3)
        model(input=np.zeros((1, 3, 320, 320), np.float32))
        wait_until(lambda: states() == ["S", "S"])  # a helper that spins is never asleep
        del model
        wait_until(lambda: set(os.listdir("/proc/self/task")) == others)
        print("ended")
    """
    if sys.platform == "linux":
        assert devices.run(project, code) == "ended\n"


@pytest.mark.parametrize("name", ["yolox_nano_qoperator", "yolox_nano_qdq"])
def test_a_real_model_in_both_spellings(project, name):
    project.declare("env.TinygradModel('m.onnx')", m=needs.shared_model(name)).scons()
    manifest = project.manifest()
    assert manifest["verification"]["reference"] == "onnxruntime"
    assert not any(
        kernel["name"].startswith("conv_") and "int8" not in kernel["name"] for kernel in manifest["kernels"]
    )
    assert manifest["file"]["size"] < 1.1 * (project / "m.onnx").stat().st_size + (1 << 20)


def test_keypoints_that_a_network_ranks_are_right(project):
    path = needs.shared_model("aliked_topk")
    project.declare("env.TinygradModel('m.onnx')", m=path).scons()
    inputs = {"image": np.random.default_rng(0).random((1, 3, 256, 320), np.float32)}
    actual, expected = project.load()(inputs), graphs.reference(path, inputs)
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)
    is_same = (actual["xy"] == expected["xy"]).all(-1)[0]
    assert is_same.mean() > 0.9
    np.testing.assert_allclose(actual["desc"][..., is_same], expected["desc"][..., is_same], atol=1e-3)


FAILURE = "build/tinygrad/m_tinygrad.pkl/failure"


def test_a_fault_in_one_kernel_of_a_real_model(project):
    project.declare("env.TinygradModel('m.onnx')", m=needs.shared_model("openpilot_0.8.9_dmonitoring_model"))
    project.scons()
    (kernel,) = (kernel for kernel in project.manifest()["kernels"] if kernel["name"] == "conv_3200_24_96")
    env = faulty_compiler(project, "/step < 96;/,$ s/vec value = sums/vec value = 1.01f * sums/")
    output = project.refusal(env=env)
    assert f"It first goes wrong in node {kernel['nodes'][0]!r} (Conv)" in output and f"{FAILURE} has" in output
    assert [node.name for node in onnx.load(project / FAILURE / "layer.onnx").graph.node] == kernel["nodes"]
    assert np.load(project / FAILURE / "inputs.npz")["input_img"].shape == (1, 6, 320, 160)
    small = project.sibling("small")
    small.declare(f"env.TinygradModel('m.onnx', inputs={str(project / FAILURE / 'layer_inputs.npz')!r})")
    small.save("m", project / FAILURE / "layer.onnx")
    assert "differs in" in small.refusal(env=env)
    project.declare("env.TinygradModel('m.onnx', budget={'kernels': 999})").scons()
    assert not (project / FAILURE).exists()


@pytest.mark.parametrize("name", ["go1_policy", "openpilot_0.8.9_dmonitoring_model", "yunet_s_dynamic"])
def test_faults_in_real_models_are_caught(builder, name):
    """A few of the mutation benchmark's. The first two also go through a real build."""
    needs.package("skimage")
    subject = Subject(name, needs.shared_model(name), builder.path)
    builder.save("m", subject.path)
    assert not subject.is_caught(subject.sound, Halves.NOWHERE)
    faults = itertools.chain(subject.mutants(2), subject.stale_outputs(2))
    for count, (kind, call) in enumerate((kind, call) for kind, call, matters in faults if matters):
        assert subject.is_caught(call, Halves.NOWHERE), kind
        if count < 2:
            refusal = builder.refusal(shapes=subject.shapes, mutant=onnx.load(subject.mutant_path))
            assert "verification against onnxruntime failed" in refusal
    assert count >= 8


REAL = {
    "go1_policy": None,
    "dtln_lstm_1": None,
    "openpilot_0.8.9_dmonitoring_model": None,
    "squeezenet_fp16": None,
    "yunet_n_320_320": None,
    "yunet_s_dynamic": {"input": (1, 3, 96, 160)},
    "ppocr_det": {"x": (1, 3, 96, 160)},
    "vittrack": None,
    "yolox_nano": None,
    "minilm": {"input_ids": (1, 32)},
}


@pytest.mark.parametrize("name", REAL)
def test_real_models_on_both_cpu_profiles(project, name):
    needs.llvm()
    path = needs.minilm() if name == "minilm" else needs.shared_model(name)
    (project / "m.onnx").symlink_to(path)
    project.declare(
        f"for p in ('cpu', 'cpu-llvm'): env.TinygradModel(p + '.pkl', 'm.onnx', profile=p, shapes={REAL[name]})"
    )
    project.scons("-j2")
    for artifact in ("cpu.pkl", "cpu-llvm.pkl"):
        assert_matches(project.load(artifact), path, 1e-2 if "fp16" in name else 1e-3 if name == "yolox_nano" else 1e-4)
        manifest = project.manifest(artifact)
        assert manifest["stats"]["c_kernels"] == manifest["stats"]["kernels"]
        assert not manifest["verification"]["unseen"]
        assert manifest["file"]["size"] <= 1.1 * path.stat().st_size + (1 << 20)
        assert len(manifest["chunks"]) == (2 if name == "minilm" else 1)


def test_named_state_follows_onnxruntime_over_a_sequence(project):
    path = needs.shared_model("dtln_lstm_1")
    project.declare("env.TinygradModel('m.onnx', state={'input_3': 'tf_op_layer_stack_2'})", m=path).scons()
    model = project.load()
    state = np.zeros(model.inputs["input_3"].shape, np.float32)
    for seed in range(5):
        spectrum = np.abs(graphs.inputs_for(model, seed)["input_2"])
        expected = graphs.reference(path, {"input_2": spectrum, "input_3": state})
        graphs.assert_close(model(input_2=spectrum), expected)
        state = expected["tf_op_layer_stack_2"]
