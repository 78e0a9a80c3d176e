"""Bad input gives a short error, and leaves the last good artifact whole."""

import os
import resource
import signal
import sys
import time

import onnx
import pytest

from support import graphs
from support.project import wait_until

MODEL = "env.TinygradModel('m.onnx')\n"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"


def unsupported():
    graph = graphs.Graph()
    graph.output(graph.op("Reticulate", graph.op("NonMaxSuppression", graph.op("Frobnicate", graph.input((4,))))))
    return graph.model().SerializeToString()


def data_dependent():
    graph = graphs.Graph()
    graph.output(graph.op("Reshape", graph.input((4,)), graph.input((2,), "shape", "int64")))
    return graph.model().SerializeToString()


def without_its_data():
    model = graphs.dense()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "absent.data")
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


def test_bad_models_keep_the_last_good_artifact(project):
    project.declare(MODEL, m=graphs.dense(), good=graphs.dense()).scons()
    cases = [
        (LFS, "Git LFS pointer, not the data. Run `git lfs pull`"),
        (LFS.replace(b"\n", b"\r\n"), "git lfs pull"),
        (b"", "the file is empty"),
        (graphs.dense().SerializeToString()[:300], "truncated"),
        (b"<!DOCTYPE html><title>Not found</title>", "not an ONNX model"),
        (without_its_data(), "external data file 'absent.data' is missing"),
        (unsupported(), "unsupported operators: Frobnicate, Reticulate, first in node 'n0_0'."),
        (data_dependent(), "takes its setting 'shape' from the model's inputs"),
    ]
    for data, message in cases:
        (project / "m.onnx").write_bytes(data)
        line = project.refusal().splitlines()[-1]
        assert message in line and "m.onnx" in line and len(line) < 400
    graphs.assert_matches(project.load(), project / "good.onnx")


def test_a_models_properties_execute_nothing(project):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(project / "executed"),)

    model = graphs.dense()
    onnx.helper.set_model_props(model, {"output_slices": graphs.pickled({"a": Payload()})})
    output = project.declare(MODEL + "env.OnnxMetadata('m.onnx')", m=model).refusal("-k")
    assert output.count("output_slices property is not a pickled dict of slices") == 2
    assert not (project / "executed").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (
            "env.TinygradModel('m.onnx', profile='qcon')",
            "SConstruct:5: TinygradModel(m.onnx): unknown profile 'qcon'. Did you mean 'qcom'?",
        ),
        ("env.TinygradModel('m.onnx', profile='cross-cuda:90')", "Write it like sm_87"),
        ("env.TinygradModel('m.onnx', precision='half')", "precision is 'half'. Give 'fp16'"),
        ("env.TinygradModel('m.onnx', precision='int8')", "needs frames to calibrate on. Give `inputs`"),
        ("env.TinygradModel('m.onnx', weights='int2')", "weights is 'int2'. Give 'int8' or 'int4'"),
        ("env.TinygradModel('m.onnx', weights='int8', max_error=2)", "max_error is 2. Give a share from 0 to 1"),
        ("env.TinygradModel('m.onnx', chunk_bytes=0)", "chunk_bytes is 0. Give a whole number"),
        ("env.TinygradModel('m.onnx', TG_CHUNK_BYTES='45MB')", "TG_CHUNK_BYTES is '45MB'"),
        ("env.TinygradModel('m.onnx', shape={})", "unknown argument 'shape'. Did you mean 'shapes'?"),
        ("env.TinygradModel('m.onnx', shapes={'z': (1, 8)})", "shapes names 'z', which is not an input"),
        ("env.TinygradModel('m.onnx', shapes={'x': (1, 9)})", "the model declares (1, 8)"),
        ("env.TinygradModel('m.onnx', state={'x': 'y'})", "cannot feed input 'x'"),
        ("env.TinygradModel('m.onnx', tolerance=float('nan'))", "tolerance is nan"),
        ("env.TinygradModel('m.onnx', tolerance={'y': '1e-3'})", "the tolerance of 'y' is '1e-3'"),
        ("env.TinygradReport('r.html', 'm.onnx')", "none of our builders has been asked for m.onnx"),
        ("env.TinygradModel('absent.onnx')", "absent.onnx' not found"),
        ("env.TinygradModel('m.onnx', 'm.onnx')", "the target is the model itself"),
        (
            "env.TinygradModel('m.onnx', TINYGRAD_CC='no-such-cc')",
            "TINYGRAD_CC is 'no-such-cc', which is not a program",
        ),
        (
            "env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0, TINYGRAD_ROOT='#tinygrad_repo')",
            "git submodule update --init tinygrad_repo",
        ),
        ("env.TinygradModel('m.onnx', profile='usbgpu')", "needs a USB GPU"),
        ("env.TinygradModel('m.onnx', profile='qcom')", "cannot open the QCOM device"),
        ("env.DrivingWarp('w.pkl', camera=(1927, 1208))", "both sides must be even"),
        ("env.LumaWarp('w.pkl', camera=(10**9, 8))", "from 1 to 16384"),
        ("env.LumaWarp('w.pkl', camera=(64, 48), layout={'stride': 32})", "layout stride is 32"),
        ("env.LumaWarp('w.pkl')", "missing a required"),
    ],
)
def test_bad_declarations(project, line, message):
    assert message in project.declare(line, m=graphs.dense()).refusal()
    assert not project.artifacts()


def test_names_stay_text(project):
    name = "a b'\"$(touch x);`id` é"
    project.save(name, graphs.dense())
    project.declare(f"env.TinygradReport('report.html', env.TinygradModel({name + '.onnx'!r}))").scons()
    graphs.assert_matches(project.load(name), project / f"{name}.onnx")
    assert not (project / "x").exists() and "a b&#x27;&quot;$(touch x)" in (project / "report.html").read_text()


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS allows only UTF-8 names")
@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_name_in_another_encoding_than_the_terminals(project, encoding):
    name, env = os.fsdecode(b"cam\xe9ra") + " é", {"PYTHONIOENCODING": encoding}
    project.save(name, graphs.dense())
    body = f"built = env.TinygradModel({name + '.onnx'!a}) + env.OnnxMetadata({name + '.onnx'!a})\n"
    project.declare(body + "env.TinygradReport('report.html', built); env.TinygradBundle('robot.tar', built)")
    assert project.scons(env=env).compiles and not project.scons(env=env).compiles
    project.command("install", "robot.tar", "robot", env=env)
    assert project.command("verify", "robot/current/", env=env).startswith("ok")
    assert "ra " in project.command("inspect", f"{name}_tinygrad.pkl", env=env)
    project.save("plain", graphs.dense())
    graphs.assert_matches(project.load(name), project / "plain.onnx")


def test_a_report_and_a_bundle_take_the_names_of_artifacts(project):
    body = MODEL + "env.TinygradReport('report.html', 'm_tinygrad.pkl')\n"
    project.declare(body + "env.TinygradBundle('robot.tar', ['m_tinygrad.pkl.parts'])", m=graphs.dense()).scons()
    assert "onnxruntime" in (project / "report.html").read_text()
    assert b"m_tinygrad.pkl.data-0001-of-0001" in (project / "robot.tar").read_bytes()


@pytest.mark.parametrize("phase", ["compile", "reference", "verify"])
def test_a_crash_is_reported_by_its_signal(project, phase):
    project.declare(MODEL, m=graphs.dense(), good=graphs.dense()).scons()
    project.save("m", graphs.dense(1))
    env = project.hook(f"""
        import ctypes, sys
        def crash(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("worker/{phase}.py"):
                ctypes.string_at(0)
        sys.addaudithook(crash)
    """)
    assert f"the {phase} process was killed by SIGSEGV" in project.refusal(env=env)
    graphs.assert_matches(project.load(), project / "good.onnx")


def test_a_full_disk(project):
    project.declare(MODEL, m=graphs.dense(), good=graphs.dense()).scons()
    project.save("m", graphs.dense(width=20000))
    output = project.refusal(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000)))
    assert "Free some space" in output
    graphs.assert_matches(project.load(), project / "good.onnx")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_takes_its_worker_along(project, number):
    project.declare(MODEL, m=graphs.dense(), good=graphs.dense()).scons()
    project.save("m", graphs.dense(1))
    env = project.hook("""
        import os, sys, time
        def stall(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("worker/verify.py"):
                while True:
                    open("alive", "a").write("x")
                    time.sleep(0.02)
        sys.addaudithook(stall)
    """)
    with project.start_scons("-j2", env=env) as build:
        wait_until((project / "alive").exists)
        build.send_signal(number)
        assert "Traceback" not in build.communicate(timeout=20)[0]
    time.sleep(0.5)
    beats = (project / "alive").read_text()
    graphs.assert_matches(project.load(), project / "good.onnx")
    project.scons()
    graphs.assert_matches(project.load(), project / "m.onnx")
    assert (project / "alive").read_text() == beats


def test_kill_at_each_rename_of_a_split_leaves_one_whole_artifact(project):
    project.declare("CacheDir('cache')\nenv.TinygradModel('m.onnx', chunk_bytes=9000)")
    for seed in (0, 1):
        project.save(f"v{seed}", graphs.dense(seed))
        project.save("m", graphs.dense(seed))
        project.scons()
    for count in range(1, 30):
        project.save("m", graphs.dense(count % 2 ^ 1))
        env = project.hook(f"""
            import os, sys
            left = [{count}]
            def die(event, arguments):
                path = str(arguments[0]) if event == "os.rename" else ""
                if "/.m_tinygrad.pkl." in path and "build/" not in path:
                    left[0] -= 1
                    left[0] or os.kill(os.getpid(), 9)
            sys.addaudithook(die)
        """)
        with project.start_scons(env=env) as build:
            build.communicate()
        model = project.load()
        inputs = graphs.inputs_for(model)
        assert any(
            abs(model(inputs)["y"] - graphs.reference(project / f"v{seed}.onnx", inputs)["y"]).max() < 1e-5
            for seed in (0, 1)
        )
        project.scons()
        graphs.assert_matches(project.load(), project / "m.onnx")
        if build.returncode == 0:
            break
    assert 4 < count < 29
