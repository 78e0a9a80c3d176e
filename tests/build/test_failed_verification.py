"""What scons does when verification fails, or has no onnxruntime to go by."""

import numpy as np
import pytest

from support import graphs
from support.faults import IN_WORKER, NO_EVALUATOR, NO_ONNXRUNTIME, faulty_compiler, miscompiled_as

MODEL = "env.TinygradModel('m.onnx'{})\n"


@pytest.mark.parametrize("profile", ["cpu", "cross-arm64"])
def test_a_miscompiled_kernel_fails_and_keeps_the_last_artifact(project, profile):
    project.declare(MODEL.format(""), m=graphs.dense(activation="Tanh")).scons()
    good = project.artifacts()
    output = project.refusal(f"profile={profile}", env=faulty_compiler(project, "s/step < 8/step < 7/"))
    assert "verification against onnxruntime failed: output 'y', slice '" in output
    assert " of 16 elements; the worst is [0, " in output and project.artifacts() == good


def test_a_warp_that_takes_the_neighbouring_byte_fails(project):
    project.declare("env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))")
    env = faulty_compiler(project, "s/listed.at. /(listed[at] ^ 1) /")
    assert "verification against numpy failed: output 'new_queue'" in project.refusal(env=env)


def test_without_onnxruntime_the_evaluator_finds_a_fault_of_the_importer(project):
    project.declare(MODEL.format(""), m=graphs.small_vision())
    env = miscompiled_as(project, graphs.small_vision(1), also=NO_ONNXRUNTIME)
    assert "against onnx's reference evaluator failed" in project.refusal(env=env)
    env = project.hook(NO_ONNXRUNTIME)
    assert "so it is checked against onnx's reference evaluator" in project.scons(env=env).output
    assert project.manifest()["verification"]["reference"] == "onnx's reference evaluator"
    assert "reference evaluator" in project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env=env)


def test_with_no_reference_everything_says_unchecked(project):
    body = "CacheDir('cache')\nenv.TinygradReport('report.html', env.TinygradModel('m.onnx'))"
    env = project.declare(body, m=graphs.dense()).hook(NO_ONNXRUNTIME + NO_EVALUATOR)
    assert "m_tinygrad.pkl [cpu]: UNCHECKED: onnxruntime is not installed, and " in project.scons(env=env).output
    project.scons("-c")
    fetched = project.scons(env=env)
    assert fetched.lines("fetch") and "UNCHECKED" in fetched.output
    assert project.command("verify", "m_tinygrad.pkl", "--record").startswith("unchecked  m_tinygrad.pkl")
    checked = project.manifest()["verification"]
    assert checked["unchecked"] and not (checked["reference"] or checked["checked_on_target"])
    assert "UNCHECKED" in project.command("inspect", "m_tinygrad.pkl")
    assert "UNCHECKED" in (project / "report.html").read_text()
    assert "so it is unchecked" in project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env=env, status=1)
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


@pytest.mark.parametrize("builder", [MODEL.format(""), "env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))"])
def test_state_that_is_not_carried_fails(project, builder):
    graph = graphs.Graph()
    graph.output(graph.op("Add", graph.input((4,), "total"), graph.input((4,), "x")), "next_total")
    forgetful = "from scons_tinygrad.runtime import program_engine; program_engine.CARRIES_STATE = 0"
    env = project.declare(builder, m=graph.model()).hook(IN_WORKER + forgetful)
    assert "on step 2 of a sequence" in project.refusal(env=env)


def test_known_good_outputs_and_real_inputs(project):
    project.declare(MODEL.format(""), m=graphs.dense()).scons()
    seeded = project.manifest()["verification"]["samples"]
    real = np.random.default_rng(0).normal(0, 5, (3, 1, 8))
    np.savez(project / "real.npz", x=real)
    project.command("known-good", "m_tinygrad.pkl", "good.npz", "--inputs", "real.npz")
    saved = np.load(project / "good.npz")
    graphs.assert_close(
        {"y": saved["2/output/y"]}, graphs.reference(project / "m.onnx", {"x": real[2].astype(np.float32)})
    )
    project.declare(MODEL.format(", inputs='real.npz', known_good='good.npz'")).scons()
    assert project.manifest()["verification"]["samples"] == seeded + 3 + 3
    project.save("m", graphs.dense(1))
    assert "against the known-good outputs failed" in project.refusal()
    project.declare(MODEL.format("")).scons()
    assert "Saved 3 samples" in project.command("known-good", "m_tinygrad.pkl", "good.npz")
    project.declare(MODEL.format(", known_good='good.npz'")).scons(env=project.hook(NO_ONNXRUNTIME))
    assert project.manifest()["verification"]["reference"] == "known-good outputs"
    assert "not a known-good file" in project.command("known-good", "m_tinygrad.pkl", "real.npz", status=1)
