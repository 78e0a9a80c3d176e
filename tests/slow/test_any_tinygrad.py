"""A tinygrad that is bumped, that has changed under us, or that a device brings without our other needs."""

import importlib.metadata
import importlib.util
import json
import re
import shutil
import sysconfig
import venv

import pytest

from scons_tinygrad.host import toolchain
from support import devices, graphs, needs, openpilot, renamed_tinygrad
from support.project import flip_byte

NO_REFERENCE = """
    import sys
    if "scons_tinygrad.worker" in sys.orig_argv:
        sys.modules["onnxruntime"] = None
"""
NO_TINYGRAD = """
import sys
sys.modules["tinygrad"] = None
"""
LOADS_RIGHT = """
import scons_tinygrad
from support import graphs
graphs.assert_matches(scons_tinygrad.load("m_tinygrad.pkl"), "m.onnx")
"""
PLAIN = "env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)"
# This stands for the helpers that a checkout has had since September, with a container that only they can read.
OWN_CONTAINER = """
import pathlib, pickle
def dump_pickle(value, path):
    pathlib.Path(path).write_bytes(b"theirs" + pickle.dumps(value))
def load_pickle(path, *, out_of_band=False):
    return pickle.loads(pathlib.Path(path).read_bytes().removeprefix(b"theirs"))
"""


def rename(root, old, new):
    for file in root.rglob("*.py"):
        if old in (text := file.read_text()):
            file.write_text(text.replace(old, new))


def append(path, code):
    path.write_text(f"{path.read_text()}\n{code}\n")


def using(root, project):
    """The variables with which a build, and a program that loads its artifacts, use that tinygrad."""
    compiler = toolchain.clang_script(toolchain.find_clang(None), project.path)
    return {"TINYGRAD_ROOT": root, "PYTHONPATH": root, "DEV": "CPU", "CC": compiler}


@pytest.fixture(scope="module")
def renamed(tmp_path_factory):
    return renamed_tinygrad.write(tmp_path_factory.mktemp("renamed"))


def test_a_bump_leaves_a_program_alone_and_an_edit_of_ours_compiles_no_kernel(project):
    project.declare("env.TinygradModel('m.onnx')", m=graphs.small_vision())
    shutil.copytree(needs.ROOT / "site_scons/scons_tinygrad", project / "site_scons/scons_tinygrad")
    tinygrad = project.copy_tinygrad()
    project.scons(env=project.hook(NO_TINYGRAD))
    append(tinygrad / "tensor.py", "raise ImportError")
    assert not project.scons().compiles and project.manifest()["tinygrad"] is None
    assert devices.run(project, NO_TINYGRAD + LOADS_RIGHT) == ""

    append(project / "site_scons/scons_tinygrad/formats/bundle.py", "# edited")
    assert project.scons().compiles and project.event()["kernel_misses"] == 0


def test_a_bump_needs_no_reference_where_tinygrad_writes_the_kernels(project):
    tinygrad = project.declare(PLAIN, m=graphs.dense()).copy_tinygrad()
    project.scons()
    vectors = project.manifest()["vectors"]
    append(tinygrad / "tensor.py", "# bumped")
    assert project.scons(env=project.hook(NO_REFERENCE)).compiles == ["m_tinygrad.pkl [cpu]: tinygrad: tensor.py"]
    assert project.manifest()["vectors"] == vectors and "onnxruntime" in project.manifest()["verification"]["reference"]

    append(tinygrad / "tensor.py", "# bumped again")
    flip_byte(*project.path.glob("build/tinygrad/m_tinygrad.pkl/reference/*/*"))
    assert project.scons().compiles and project.manifest()["vectors"] == vectors


@pytest.mark.parametrize("version", ["renamed", "0.12.0", "0.13.0"])
def test_one_program_opens_with_any_tinygrad(project, request, version):
    root = request.getfixturevalue(version) if version == "renamed" else needs.test_tool(f"tinygrad-{version}")
    project.declare("env.TinygradModel('m.onnx')", m=graphs.with_state()).scons()
    code = """
        import pickle, sys, numpy as np, scons_tinygrad
        from support import graphs
        from tinygrad import Tensor
        model = scons_tinygrad.load("m_tinygrad.pkl")
        frames = [graphs.inputs_for(model, seed)["x_img"] for seed in range(3)]
        expected = graphs.steps_with_state("m.onnx", frames)
        sys.modules.update({name: None for name in sys.modules if name.startswith("scons_tinygrad")})
        jit = pickle.load(open("m_tinygrad.pkl.data-0001-of-0001", "rb"))
        state = {name: Tensor(np.zeros((1, 4, 4, 4), "f")) for name in "ab"}
        for frame, wanted in zip(frames, expected):
            for results in (model.tensors(x_img=Tensor(frame)), bare := jit(x_img=Tensor(frame), **state)):
                graphs.assert_close({name: (y + 0).numpy() for name, y in results.items()}, wanted)
            state = {name: bare[f"next_{name}"] for name in "ab"}
    """
    assert devices.run(project, code, env=using(root, project)) == ""


def test_a_renamed_tinygrad_writes_kernels_and_two_models_share_no_weights(project, renamed):
    declaration = f"{PLAIN}; env.TinygradModel('other.onnx', TINYGRAD_OPTIMIZE=0, budget={{'kernels': 9}})"
    env = using(renamed, project)
    output = project.declare(declaration, m=graphs.dense(0), other=graphs.dense(1)).scons("-j2", env=env).output
    assert output.count("and our mends to its arithmetic; building without.") == 1 and "budget is not checked" in output
    assert project.manifest()["extras"] == "none" and "onnxruntime" in project.manifest()["verification"]["reference"]
    code = """
        import scons_tinygrad
        from support import graphs
        models = {name: scons_tinygrad.load(f"{name}_tinygrad.pkl") for name in ("m", "other")}
        for name, model in models.items():
            graphs.assert_matches(model, f"{name}.onnx")
    """
    assert devices.run(project, code, env=env) == ""
    refusal = project.refusal("profile=cross-qcom" if importlib.util.find_spec("tinymesa") else "profile=null", env=env)
    assert "The newest tinygrad that works is 0.14.0" in refusal
    assert project.declare("env.TinygradModel('m.onnx')").scons("profile=cross-arm64", env=env).compiles


@pytest.mark.parametrize("optimize", [1, 0])
@pytest.mark.parametrize("contract", ["2026-02", "2026-07"])
def test_the_daemons_run_on_a_renamed_tinygrad(project, renamed, contract, optimize):
    env = using(renamed, project)
    openpilot.declare(project, contract).scons("-j2", env=env | {"TINYGRAD_OPTIMIZE": optimize})
    openpilot.assert_daemons_agree(project, contract, env=env)


@pytest.mark.parametrize("has_writer", [False, True])
def test_september_without_the_internals(project, has_writer):
    """Its daemon uses some of them itself, so here only those go that the kernel cache needs."""
    root = project.copy_tinygrad().parent
    rename(root, "do_to_program", "lower_one_kernel")
    if has_writer:
        (root / "examples/openpilot").mkdir(parents=True)
        (root / "examples/openpilot/helpers.py").write_text(OWN_CONTAINER)
    env = using(root, project)
    openpilot.declare(project, "2026-09").scons("-j2", env=env | {"TINYGRAD_OPTIMIZE": 0})
    assert project.manifest(target := "models/driving_tinygrad.pkl")["extras"] == "arithmetic"
    assert (project / target).read_bytes().startswith(b"theirs") == has_writer
    openpilot.assert_daemons_agree(project, "2026-09", env=env)
    assert project.command("verify", target, env=env).startswith("ok")


def test_internals_that_crash_are_left_in_one_line(project):
    project.declare(PLAIN, m=graphs.dense())
    crashing = """
        import os, signal, sys
        def crash(event, arguments):
            if event == "import" and arguments[0] == "scons_tinygrad.adapter.lowering":
                os.kill(os.getpid(), signal.SIGSEGV)
        sys.addaudithook(crash)
    """
    output = project.scons(
        env=project.hook(crashing) | {"TINYGRAD_TUNE": 1, "TINYGRAD_CACHE": project / "cache"}
    ).output
    notes = [line.partition("does not work with ")[2] for line in output.splitlines() if "scons-tinygrad:" in line]
    assert notes == ["tuning; building without.", "the kernel cache, tuning and counts of kernels; building without."]
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


def test_the_doctor_tries_a_checkout(project):
    root = needs.test_tool("tinygrad-0.12.0")
    found = json.loads(project.command("doctor", "--tinygrad", root, "--json", status=1).rpartition("}")[0] + "}")
    builds = {name: (trial["ok"], trial["detail"].partition(";")[0]) for name, trial in found["builds"].items()}
    assert {name: builds[name] for name in ("cpu", "warps", "cross-arm64", "optimize=0")} == {
        **dict.fromkeys(("cpu", "warps", "cross-arm64"), (True, "our kernels")),
        "optimize=0": (True, "tinygrad's kernels"),
    }
    assert builds["openpilot's in-place calls"][0] and "The newest tinygrad that works" in builds["null"][1]
    assert "holds no tinygrad" in project.command("doctor", "--tinygrad", ".", status=1)


@pytest.mark.parametrize("optimize", [1, 0])
def test_an_old_tinygrad_may_be_handed_its_own_queue_back(project, optimize):
    root = needs.test_tool("tinygrad-0.12.0")
    env = {"TINYGRAD_ROOT": root, "PYTHONPATH": root, "TINYGRAD_OPTIMIZE": optimize}
    project.declare("env.DrivingWarp('w.pkl', camera=(8, 8), size=(4, 4), layout='packed')").scons(env=env)
    code = """
        import pickle, numpy as np
        from tinygrad import Tensor
        warp, matrices = pickle.load(open("w.pkl", "rb")), [Tensor(np.eye(3, dtype="f"), device="NPY") for _ in "ab"]
        queues = [Tensor.zeros(30, 2, 2, dtype="uint8").contiguous().realize() for _ in "ab"]
        for step in range(1, 8):
            frame = np.full(96, step, np.uint8)
            frames = [Tensor.from_blob(frame.ctypes.data, (96,), dtype="uint8") for _ in "ab"]
            results = warp(*(x for view in zip(queues, frames, matrices) for x in view))
            queues, _ = results[::2], results[1].numpy()
        print(*queues[0].numpy()[::6, 0, 0], *results[3].numpy()[0, ::6, 0, 0])
    """
    compiler = toolchain.clang_script(toolchain.find_clang(None), project.path)
    assert project.python(code, env=env | {"DEV": "CPU", "CC": compiler}) == "3 4 5 6 7 3 7\n"


def test_in_place_calls_on_the_tinygrad_of_may(project):
    env = {"TINYGRAD_ROOT": needs.test_tool("tinygrad-0.13.0"), "TINYGRAD_OPTIMIZE": 0}
    openpilot.declare(project, "2026-09").scons(target := "models/driving_tinygrad.pkl", env=env)
    assert project.manifest(target)["verification"]["checked_on_target"]


def link_into(folder, names):
    folder.mkdir(parents=True, exist_ok=True)
    for package in map(importlib.metadata.distribution, names):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (folder / top).symlink_to(package.locate_file(top))


def test_the_install_for_a_device_without_onnx(project):
    """A Python with only numpy and SCons, and a folder with what the docs name."""
    page = (needs.ROOT / "docs/guides/openpilot.md").read_text()
    packages = re.search(r"--no-deps --target /data/scons-tinygrad \S+ (.*)", page)[1].replace('"', "").split()
    link_into(data := project / "data", [re.match(r"\w+", name)[0] for name in packages])
    (data / "scons_tinygrad").symlink_to(needs.ROOT / "site_scons/scons_tinygrad")
    venv.create(python := project / "python")
    link_into(project / sysconfig.get_path("purelib", vars={"base": python}), ["numpy", "scons"])
    project.copy_tinygrad()
    script = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1].replace("/data/scons-tinygrad", str(data))
    (project / "SConscript").write_text(script)
    (project / "SConstruct").write_text("env = Environment(tools=[]); SConscript('SConscript', exports='env')")
    project.save("models/dmonitoring_model", openpilot.monitoring())
    bare, target = python / "bin/python", "models/dmonitoring_model_tinygrad.pkl"
    assert "No module named onnx" in project.run(bare, "-m", "onnx", status=1).output
    project.run(bare, "-m", "SCons", "-j8", target, env={"TINYGRAD_CC": needs.program("clang-19"), "PYTHONPATH": None})
    assert "onnxruntime" in project.manifest(target)["verification"]["reference"]


@pytest.mark.parametrize(
    "fault", ["import os; os.kill(os.getpid(), 9)", "raise OSError(28, 'No space left on device')", "raise MemoryError"]
)
def test_a_passing_fault_of_the_machine_does_not_cost_the_extras(project, tmp_path, fault):
    """The fault strikes where only the probe of all the extras goes."""
    shutil.copytree(toolchain.package_folder("tinygrad"), tmp_path / "tinygrad")
    with (tmp_path / "tinygrad/__init__.py").open("a") as file:
        file.write("\ndef strike(event, arguments):\n")
        file.write(f"    if event == 'import' and arguments[0] == 'scons_tinygrad.adapter.lowering': {fault}\n")
        file.write("__import__('sys').addaudithook(strike)\n")
    refusal = project.declare(PLAIN, m=graphs.dense()).refusal(env=using(tmp_path, project))
    assert re.search("killed by SIGKILL|No space left|out of memory", refusal) and "building without" not in refusal
