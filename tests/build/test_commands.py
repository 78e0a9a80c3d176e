"""The scons-tinygrad command."""

import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest

from support import graphs
from support.project import flip_byte

pytestmark = pytest.mark.xdist_group("commands")


@pytest.fixture(scope="module")
def built(module_project):
    body = "for name in 'ab': env.TinygradModel(name + '.onnx', chunk_bytes=5000)\nenv.OnnxMetadata('a.onnx')"
    module_project.declare(body, a=graphs.dense(0), b=graphs.dense(1)).scons("-j2")
    return module_project


def test_inspect_unpickles_nothing(built):
    env = built.hook("import sys; sys.modules['tinygrad'] = None")
    found = json.loads(built.command("inspect", "a_tinygrad.pkl", "--json", env=env))
    assert found["source"]["sha256"] == hashlib.sha256((built / "a.onnx").read_bytes()).hexdigest()
    assert [chunk["sha256"] for chunk in found["chunks"]] == [
        hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(built.path.glob("a_*.data-*"))
    ]
    text = built.command("inspect", "a_tinygrad.pkl.parts", env=env)
    assert all(fact in text for fact in ("x: float32 (1, 8) on NPY", "tail: 4:", "seed-0", "against onnxruntime"))


def test_verify_finds_damaged_stale_and_foreign_artifacts(built, project):
    shutil.copytree(built.path, project.path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("build"))
    assert project.command("verify", ".").count("integrity, source, test vectors") == 2
    assert "stale: b.onnx is not the model" in project.command("verify", "a_tinygrad.pkl", "--onnx", "b.onnx", status=1)
    chunk = sorted(project.path.glob("a_*.data-*"))[1]
    flip_byte(chunk)
    project.save("b", graphs.dense(2))
    (project / "old_tinygrad.pkl").write_bytes(b"from another tool")
    output = project.command("verify", ".", status=1)
    assert (
        f"{chunk.name}: damaged" in output
        and "stale" in output
        and "old_tinygrad.pkl.json: cannot read the manifest" in output
    )


def test_bench(built):
    found = built.command_json("bench", "a_tinygrad.pkl", "--runs", 7)
    assert found["runs"] == 7 and found["load_ms"] > 0 and found["unjitted_ms"]["p50"] > 0
    assert 0 < found["enqueue_ms"]["p50"] <= found["total_ms"]["p50"] <= found["total_ms"]["p99"]
    assert "over the ceiling" in built.command("bench", "a_tinygrad.pkl", "--max-ms", "1e-9", status=1)


def test_profile_and_its_trace(built):
    found = built.command_json("profile", "a_tinygrad.pkl", "--trace", "trace.json")
    (product,) = (kernel for kernel in found["kernels"] if kernel["name"].startswith("matmul"))
    assert product["gflops"] * product["ms"] * 1e6 == pytest.approx(2 * 8 * 16)
    assert sum(kernel["share"] for kernel in found["kernels"]) == pytest.approx(1)
    events = json.loads((built / "trace.json").read_text())["traceEvents"]
    assert sum(event["dur"] for event in events if event["ph"] == "X") == pytest.approx(found["total_ms"] * 1e3)


def test_diff(built):
    same, other = (built.command_json("diff", "a_tinygrad.pkl", f"{name}_tinygrad.pkl") for name in "ab")
    assert same["provenance"] == {} and set(same["largest_difference"].values()) == {0}
    assert other["provenance"]["checkpoint"] == ["seed-0", "seed-1"] and other["largest_difference"]["y.tail"] > 0.01
    assert "median call" in built.command("diff", "a_tinygrad.pkl", "b_tinygrad.pkl")


def test_doctor(project):
    found = json.loads(project.command("doctor", "--json", env={"LLVM_PATH": "/absent"}))
    assert found["tinygrad"].startswith("0.14.0") and "clang version" in found["clang"]
    assert found["profiles"]["cpu"]["ok"] and "apt install libllvm19" in found["profiles"]["cross-amd"]["detail"]


@pytest.mark.parametrize("command", ["inspect", "verify", "bench", "profile"])
def test_a_missing_artifact(project, command):
    assert "absent.pkl.json: cannot read the manifest" in project.command(command, "absent.pkl", status=1)


@pytest.mark.parametrize("command", ["inspect", "profile"])
def test_a_reader_may_leave_early(built, command):
    reader, writer = os.pipe()
    os.close(reader)
    arguments = [sys.executable, "-m", "scons_tinygrad.cli", command, built / "a_tinygrad.pkl"]
    result = subprocess.run(arguments, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert (result.returncode, result.stderr) == (0, "")
