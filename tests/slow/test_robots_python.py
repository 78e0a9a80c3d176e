"""Python 3.10 with numpy 1.21 and nothing else, as JetPack 6 has."""

import ast
import tomllib

import numpy as np
from packaging.requirements import Requirement

from support import decoders, graphs, needs, policies

BARE = {"PYTHONPATH": None, "PYTHONHOME": None}


def test_it_installs_checks_and_runs_a_bundle(project):
    python = needs.test_tool("python-3.10") / "bin/python"
    lines = f"""
        deadline = {{"p99_ms": 1e4}}
        built = env.TinygradModel("lm.onnx", shapes={decoders.shapes()}, state={decoders.STATE}, budget=deadline)
        built += env.TinygradModel("v.onnx") + env.ModelLibrary("v.onnx", shared=True)[:1]
        built += env.LumaWarp("w.pkl", camera=(70, 46), size=(39, 21)) + {policies.declaration()}
        env.TinygradBundle("all.tar", built)
    """
    models = {"lm": decoders.plain(), "v": graphs.small_vision(), "see": policies.encoder(), "act": policies.denoiser()}
    project.declare(lines, **models).scons("-j2")

    def on_the_robot(*words, status=0):
        return project.run(python, "-W", "error", *words, env=BARE, status=status).output

    def command(*words, status=0):
        return on_the_robot("-m", "scons_tinygrad.cli", *words, status=status)

    project.run("tar", "-xf", "all.tar", "scons_tinygrad")
    assert "lm_tinygrad.pkl has passed" in command("install", "all.tar", "robot")
    assert command("verify", "robot/current").count("ok ") == 5
    for words in (["inspect"], ["bench", "--runs=3"], ["profile", "--runs=1"], ["diff", "robot/current/libv.so"]):
        assert command(words[0], "robot/current/v_tinygrad.pkl", *words[1:])
    assert "building needs Python 3.11 or later" in command("build", "v.onnx", status=1)
    assert "with its dependencies" in command("layers", "v_tinygrad.pkl", "--onnx", "v.onnx", status=1)

    inputs = graphs.inputs_for(project.load("v"))
    code = f"""
import sys, numpy, scons_tinygrad
inputs = {dict(zip(inputs, (array.tolist() for array in inputs.values())))}
print(scons_tinygrad.load("robot/current/v_tinygrad.pkl")(inputs)["scores"].tolist())
"""
    found = np.float32(ast.literal_eval(on_the_robot("-c", code)))
    graphs.assert_close({"scores": found}, {"scores": graphs.reference(project / "v.onnx", inputs)["scores"]})


def test_doctor_says_that_it_cannot_build(project):
    python, whole = needs.test_tool("python-3.10") / "bin/python", BARE | {"PYTHONPATH": needs.ROOT / "site_scons"}
    result = project.run(python, "-B", "-m", "scons_tinygrad.cli", "doctor", env=whole, status=1)
    assert "building needs Python 3.11 or later" in result.output


def test_pip_brings_it_only_numpy():
    listed = tomllib.loads((needs.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]

    def names_for(version):
        wanted = map(Requirement, listed)
        return {own.name for own in wanted if not own.marker or own.marker.evaluate({"python_version": version})}

    assert names_for("3.10") == {"numpy"} and names_for("3.11") == {Requirement(own).name for own in listed}


def test_an_older_one_is_told_what_to_do(project):
    ast.parse((needs.ROOT / "site_scons/scons_tinygrad/__init__.py").read_text(), feature_version=(3, 8))
    code = """
        import sys
        sys.version_info = (3, 8, 10)
        try:
            import scons_tinygrad
        except ImportError as error:
            print(error)
    """
    assert "Link the model as a C library" in project.python(code)
