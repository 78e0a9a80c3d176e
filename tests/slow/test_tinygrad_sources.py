"""Where tinygrad writes the kernels, its digest has all that shapes them, and a faulty copy of it fails the build."""

import os

import pytest

from scons_tinygrad.formats import fingerprint
from scons_tinygrad.host import toolchain
from support import graphs, needs

MODEL = "env['TINYGRAD_OPTIMIZE'] = 0\nenv.TinygradModel('m.onnx')\n"
ALL = MODEL + "env.OnnxMetadata('m.onnx')\nenv.LumaWarp('w.pkl', camera=(64, 48), size=(16, 8))\n"


def test_edits_of_tinygrad(project):
    tinygrad = project.declare(ALL, m=graphs.dense()).copy_tinygrad()
    project.scons("-j2")
    for name in (
        "../README.md",
        "../test/test_ops.py",
        "../examples/a.py",
        "viz/serve.py",
        "runtime/ops_metal.py",
        "runtime/ops_amd.py",
        ".#tensor.py",
    ):
        (tinygrad / name).parent.mkdir(exist_ok=True)
        with (tinygrad / name).open("a") as file:
            file.write("# edited\n")
    assert not project.scons().compiles
    heuristic, new = tinygrad / "codegen/opt/heuristic.py", tinygrad / "codegen/new.py"
    edits = {
        "codegen/opt/heuristic.py": lambda: heuristic.write_text(heuristic.read_text() + "#"),
        "codegen/new.py": new.touch,
    }
    for name, edit in (*edits.items(), ("codegen/new.py", new.unlink)):
        edit()
        result = project.scons("-j2")
        assert sorted(result.compiles) == [
            f"{target} [cpu]: tinygrad: {name}" for target in ("m_tinygrad.pkl", "w.pkl")
        ]
        assert not result.lines("describe")
    assert project.command("verify", ".").count("ok  ") == 2


def test_a_flag_of_tinygrad_says_why_and_its_files_stay_out_of_the_tree(project):
    project.declare(MODEL, m=graphs.dense()).scons()
    tree = project.scons("--tree=all", "m_tinygrad.pkl.parts").output
    assert "+-tinygrad\n" in tree and ".py" not in tree
    project.declare("env['TINYGRAD_PROFILES'] = {'cpu': {'base': 'cpu', 'flags': {'NOOPT': 1}}}\n" + MODEL)
    assert project.scons().compiles == ["m_tinygrad.pkl [cpu]: flag NOOPT unset -> 1"]


@pytest.mark.parametrize("is_asked_for", [False, True])
def test_an_import_outside_the_digest_makes_it_take_in_all_of_tinygrad(project, is_asked_for):
    profiles = {"cpu": {"base": "cpu", "hash_all_of_tinygrad": is_asked_for}}
    tinygrad = project.declare(f"env['TINYGRAD_PROFILES'] = {profiles}\n{MODEL}", m=graphs.dense()).copy_tinygrad()
    with (tinygrad / "__init__.py").open("a") as file:
        file.write("\nimport tinygrad.viz\n")
    assert ("tinygrad imports more of its files than was expected" in project.scons().output) != is_asked_for
    assert project.manifest()["tinygrad"]["scope"] == "ALL" and not project.scons().compiles
    (tinygrad / "viz/__init__.py").write_text("# edited\n")
    assert project.scons("-n").compiles == ["m_tinygrad.pkl [cpu]: tinygrad: viz/__init__.py"]


@pytest.mark.parametrize("profile", ["cpu", "cross-cuda"])
def test_every_imported_tinygrad_module_is_in_the_digest(project, profile):
    """An audit hook sees each file that any process of the build runs, tinygrad's lowering helpers too."""
    graph = graphs.Graph()
    for width in range(3, 17):
        graph.output(graph.op("Sin", graph.input((width,))))
    env = project.declare(MODEL, m=graph.model()).hook(f"""
        import os, sys
        log = os.open({str(project / "ran")!r}, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        def note(event, arguments):
            if event == "exec":
                os.write(log, f"{{os.getpid()}} {{getattr(arguments[0], 'co_filename', '')}}\\n".encode())
        sys.addaudithook(note)
    """)
    project.scons(f"profile={profile}", env=env | {"TINYGRAD_CACHE": project / "cold"})
    package = toolchain.package_folder("tinygrad")
    ran = [line.split(" ", 1) for line in (project / "ran").read_text().splitlines() if f" {package}/" in line]
    files = {os.path.relpath(file, package) for _, file in ran}
    assert len(files) > 40 and len({process for process, _ in ran}) >= 2
    assert files <= set(fingerprint.source_files(package, project.manifest()["tinygrad"]["scope"]))


@pytest.mark.parametrize("device", ["QCOM", "AMD", "CUDA", "CL"])
@pytest.mark.parametrize("version", ["0.12.0", "0.13.0", None])
def test_the_runtimes_of_absent_devices_import_only_hashed_files(project, device, version):
    package = needs.test_tool(f"tinygrad-{version}") / "tinygrad" if version else toolchain.package_folder("tinygrad")
    code = f"""
        import sys, tinygrad.nn.onnx, tinygrad.runtime.graph.hcq, tinygrad.runtime.ops_{device.lower()}
        files = (module.__file__ for name, module in sys.modules.items() if name.startswith("tinygrad"))
        print(*filter(None, files), sep="\\n")
    """
    files = {
        os.path.relpath(file, package)
        for file in project.python(code, env={"PYTHONPATH": package.parent, "DEV": device}).splitlines()
    }
    assert len(files) > 40 and files <= set(fingerprint.source_files(package, device))


@pytest.mark.parametrize(
    "fault", ["Tensor.log = lambda self: self * 0", "Tensor.log = lambda self: self * float('nan')"]
)
def test_a_wrong_tinygrad_fails(project, fault):
    tinygrad = project.declare(MODEL, m=graphs.small_vision()).copy_tinygrad()
    with (tinygrad / "__init__.py").open("a") as file:
        file.write(f"\n{fault}\n")
    assert "output 'scores' differs in" in project.refusal()
    assert not project.artifacts()


def test_a_pickle_that_ignores_its_inputs_fails(project):
    """In the process that traced it, a JIT can answer from that process's buffers."""
    tinygrad = project.declare(MODEL, m=graphs.dense()).copy_tinygrad()
    with (tinygrad / "engine/jit.py").open("a") as file:
        file.write(
            "\nCapturedJit.__reduce__ = lambda j: (CapturedJit, (j.ret, "
            "j._linear.replace(src=j._linear.src[1:]), j.expected_names, j.expected_input_info))\n"
        )
    assert "verification against onnxruntime failed" in project.refusal()
