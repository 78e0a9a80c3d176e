"""Planted faults fail the build, and the stand-ins for onnxruntime work."""

import shlex

import numpy as np
import pytest

from scons_tinygrad import toolchain
from support import graphs

MODEL = "env.TinygradModel('m.onnx'{})\n"
NO_ONNXRUNTIME = "import sys; sys.modules['onnxruntime'] = None"


def faulty_compiler(project, edit):
    script = project / "faulty-cc"
    script.write_text(f'#!/bin/sh\nsed {shlex.quote(edit)} | exec {shlex.join(toolchain.find_clang(None))} "$@"\n')
    script.chmod(0o755)
    return {"TINYGRAD_CC": script}


@pytest.mark.parametrize("profile", ["cpu", "cross-arm64"])
def test_a_miscompiled_kernel_fails_and_keeps_the_last_artifact(project, profile):
    project.declare(MODEL.format(""), m=graphs.dense(activation="Tanh")).scons()
    good = project.artifacts()
    output = project.refusal(f"profile={profile}", env=faulty_compiler(project, "s/k0 < 8/k0 < 7/"))
    assert "verification against onnxruntime failed: output 'y', slice '" in output
    assert " of 16 elements; the worst is [0, " in output and project.artifacts() == good


def test_a_tolerance_can_be_set_per_model(project):
    env = faulty_compiler(project, "s/vec value = sums/vec value = 1.002f * sums/")
    assert "(tolerance 0.0001)" in project.declare(MODEL.format(""), m=graphs.dense()).refusal(env=env)
    project.declare(MODEL.format(", tolerance=1e-2")).scons(env=env)
    assert 1e-3 < project.manifest()["verification"]["errors"]["y"] < 1e-2


def test_a_warp_with_u_and_v_swapped_fails(project):
    project.declare("env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))")
    env = faulty_compiler(project, "s/places.column. + \\([01]\\)/places[column] + 1 - \\1/")
    assert "verification against numpy failed: output 'new_queue'" in project.refusal(env=env)


@pytest.mark.parametrize(
    "fault", ["Tensor.softplus = lambda self, **_: self * 0", "Tensor.softplus = lambda self, **_: self * float('nan')"]
)
def test_a_wrong_tinygrad_fails(project, fault):
    tinygrad = project.declare(MODEL.format(""), m=graphs.small_vision()).copy_tinygrad()
    with (tinygrad / "__init__.py").open("a") as file:
        file.write(f"\n{fault}\n")
    assert "output 'scores' differs in" in project.refusal()
    assert not project.artifacts()


def test_without_onnxruntime_the_unjitted_graph_stands_in(project):
    env = project.declare(MODEL.format(""), m=graphs.dense()).hook(NO_ONNXRUNTIME)
    assert "checked against the un-jitted graph" in project.scons(env=env).output
    assert project.manifest()["verification"]["reference"] == "the un-jitted graph"
    assert "against the un-jitted graph failed" in project.refusal(
        env=env | faulty_compiler(project, "s/k0 < 8/k0 < 7/")
    )


def test_known_good_outputs_and_real_inputs(project):
    project.declare(MODEL.format(""), m=graphs.dense()).scons()
    real = np.random.default_rng(0).normal(0, 5, (3, 1, 8))
    np.savez(project / "real.npz", x=real)
    project.command("known-good", "m_tinygrad.pkl", "good.npz", "--inputs", "real.npz")
    saved = np.load(project / "good.npz")
    graphs.assert_close(
        {"y": saved["2/output/y"]}, graphs.reference(project / "m.onnx", {"x": real[2].astype(np.float32)})
    )
    project.declare(MODEL.format(", inputs='real.npz', known_good='good.npz'")).scons()
    assert project.manifest()["verification"]["samples"] == 2 + 3 + 3
    project.save("m", graphs.dense(1))
    assert "against the known-good outputs failed" in project.refusal()
    project.declare(MODEL.format("")).scons()
    assert "Saved 3 samples" in project.command("known-good", "m_tinygrad.pkl", "good.npz")
    project.declare(MODEL.format(", known_good='good.npz'")).scons(env=project.hook(NO_ONNXRUNTIME))
    assert project.manifest()["verification"]["reference"] == "known-good outputs"
    assert "not a known-good file" in project.command("known-good", "m_tinygrad.pkl", "real.npz", status=1)


def test_a_model_that_seeded_inputs_cannot_check_asks_for_real_ones(project):
    graph = graphs.Graph()
    graph.output(graph.op("Sqrt", graph.op("Sub", graph.input((4,), "x"), graph.constant(100, np.float32))))
    assert "nothing can be checked" in project.declare(MODEL.format(""), m=graph.model()).refusal()
    np.savez(project / "real.npz", x=[101, 104, 109, 116])
    project.declare(MODEL.format(", inputs='real.npz'")).scons()
    assert project.load()(x=np.array([101, 104, 109, 116], np.float32))["y0"].tolist() == [1, 2, 3, 4]


def test_a_pickle_that_ignores_its_inputs_fails(project):
    """In the process that traced it, a JIT can answer from that process's buffers."""
    tinygrad = project.declare(MODEL.format(""), m=graphs.dense()).copy_tinygrad()
    with (tinygrad / "engine/jit.py").open("a") as file:
        file.write(
            "\nCapturedJit.__reduce__ = lambda j: (CapturedJit, (j.ret, "
            "j._linear.replace(src=j._linear.src[1:]), j.expected_names, j.expected_input_info))\n"
        )
    assert "verification against onnxruntime failed" in project.refusal()


def test_integer_outputs_are_exact_unless_a_tolerance_is_given(project):
    graph = graphs.Graph()
    scaled = graph.op("MatMul", graph.input((1, 8)), graph.constant(graph.random.normal(0, 10, (8, 512)), np.float32))
    graph.output(graph.op("Cast", scaled, to=6))
    env = faulty_compiler(project, "s/vec value = sums/vec value = 1.002f * sums/")
    assert "output 'y0' differs in" in project.declare(MODEL.format(""), m=graph.model()).refusal(env=env)
    project.declare(MODEL.format(", tolerance=0.2")).scons(env=env)
    assert 0 < project.manifest()["verification"]["errors"]["y0"] < 0.2
