"""Flag tables, the choice of profile and tinygrad, and sharing the machine."""

import itertools
import json
import platform
import shutil
import subprocess
import sys

import pytest

from scons_tinygrad import Error, profiles
from scons_tinygrad.formats.locks import locked
from scons_tinygrad.host import cores, cpu, machine, toolchain
from support import devices, graphs, needs
from support.project import wait_until

EXCLUSIVE = "env['TINYGRAD_PROFILES'] = {'gpu': {'base': 'cpu', 'exclusive': True}}\n"
two_cores = pytest.mark.skipif(cores.count() < 2, reason="needs two cores")


@pytest.mark.parametrize(
    ("name", "legacy", "expected"),
    [
        ("qcom", True, "DEV=QCOM FLOAT16=1 IMAGE=2 JIT_BATCH_SIZE=0 NOLOCALS=1"),
        ("qcom", False, "DEV=QCOM FLOAT16=1 IMAGE=1 JIT_BATCH_SIZE=0 NOLOCALS=1 OPENPILOT_HACKS=1"),
        ("cpu-llvm", True, "CPU_LLVM=1 DEV=CPU IMAGE=0 THREADS=0"),
        ("cpu-llvm", False, "DEV=CPU:LLVM IMAGE=0 NUM_CPU_THREADS=4"),
        ("usbgpu", True, "AMD_IFACE=USB AMD_LLVM=1 DEV=AMD IMAGE=0 NOLOCALS=0"),
        ("usbgpu", False, "DEV=USB+AMD:LLVM FLOAT16=1 GMMU=0 IMAGE=0 JIT_BATCH_SIZE=0"),
    ],
)
def test_flags_are_openpilots(name, legacy, expected):
    profile = profiles.resolve(name, {})
    assert (
        " ".join(f"{key}={value}" for key, value in profiles.spell(profile, legacy=legacy, for_model=True).items())
        == expected
    )
    assert profiles.spell(profile, legacy=legacy, for_model=False)["IMAGE"] == "0"


def test_the_default_follows_the_architecture(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "ROOT", tmp_path)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(toolchain, "find_llvm", lambda: None)
    name, note = machine.default_profile(machine.architecture())
    assert name == "cpu" and "no libLLVM" in note
    monkeypatch.setattr(toolchain, "find_llvm", lambda: tmp_path)
    assert machine.default_profile(machine.architecture()) == ("cpu-llvm", None)
    for marker, arch in (("TICI", "larch64"), ("AGNOS", "comma_arm64")):
        (tmp_path / marker).touch()
        assert (machine.architecture(), machine.default_profile(arch)) == (arch, ("qcom", None))


def test_a_profile_that_cannot_run_never_becomes_another(project):
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense())
    assert "cpu-llvm needs libLLVM" in project.refusal("profile=cpu-llvm", env={"LLVM_PATH": "/absent"})
    env = project.hook("from scons_tinygrad.host import toolchain; toolchain.package_version = lambda name: None")
    assert "pip install 'scons-tinygrad[qcom]'" in project.refusal("profile=cross-qcom", env=env)
    assert not project.artifacts()


@pytest.mark.parametrize(
    ("options", "beyond_the_m1"),
    [
        ("hw.optional.neon: 1\nhw.optional.armv8_1_atomics: 1\n", set()),  # macOS 11
        ("hw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 1\nhw.optional.arm.FEAT_BF16: 0\n", {"i8mm"}),
    ],
)
def test_apple_silicon_has_the_features_of_an_m1_and_those_in_sysctl(monkeypatch, options, beyond_the_m1):
    command = [*toolchain.find_clang(None), "--target=aarch64-none-elf", "-mcpu=apple-m1", "-E", "-dM", "-x", "c", "-"]
    of_an_m1 = cpu.features_in(set(subprocess.check_output(command, input="", text=True).split()))
    listing = "machdep.cpu.brand_string: A Mac\n" + options
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 0, listing))
    monkeypatch.setattr(cpu, "_facts", cpu._facts.__wrapped__)
    assert (cpu.name(), set(cpu.features.__wrapped__())) == ("A Mac", {*of_an_m1, *beyond_the_m1})


def test_an_integrated_amd_gpu_is_not_looked_for_on_usb():
    def device(name, **derived):
        return profiles.spell(profiles.resolve(name, derived), legacy=False, for_model=True)["DEV"]

    assert device("cross-amd:gfx1100") == "USB+AMD:LLVM:gfx1100"
    assert device("cross-amd:gfx1103") == "KFD+AMD:LLVM:gfx1103"
    assert device("halo", halo={"base": "cross-amd", "arch": "gfx1151"}) == "KFD+AMD:LLVM:gfx1151"
    with pytest.raises(Error, match="never on USB"):
        device("halo", halo={"base": "cross-amd:gfx1151", "interface": "USB"})


def test_a_simulated_macos_host(project):
    """Our modules see Darwin: sysctl in place of /proc, spawned phases, and the cache under Library."""
    env = project.declare("del env['TINYGRAD_PROFILE']; env.TinygradModel('m.onnx')", m=graphs.small_vision()).hook("""
        import os, sys, types
        from scons_tinygrad.host import toolchain
        from scons_tinygrad.cache import folder as cache_folder
        from scons_tinygrad.host import cpu
        from scons_tinygrad.host import machine
        from scons_tinygrad.worker import phases
        mac = types.SimpleNamespace(platform="darwin")
        cpu.sys = cache_folder.sys = machine.sys = toolchain.sys = phases.sys = mac
        mac.modules, mac.exit = sys.modules, sys.exit
        listing = "machdep.cpu.brand_string: A Mac\\nmachdep.cpu.features: SSE3 AVX1.0\\n"
        cpu.subprocess = types.SimpleNamespace(run=lambda *_, **__: types.SimpleNamespace(stdout=listing))
        machine.ROOT = machine.ROOT / "absent"
        vars(os).pop("sched_getaffinity", None)
        def watch(event, arguments):
            assert event != "os.fork", "forked"
            assert event != "open" or str(arguments[0]) not in ("/proc/cpuinfo", "/proc/meminfo")
        sys.addaudithook(watch)
        open("homes", "a").write(os.environ["HOME"] + "\\n")
    """)
    project.scons(env=env | {"HOME": project / "home", "TINYGRAD_CACHE": None, "XDG_CACHE_HOME": None})
    assert (project.manifest()["profile"], project.manifest()["target"]["arch"].partition(",")[2]) == ("cpu", "A Mac")
    assert set((project / "homes").read_text().splitlines()) == {str(project / "home")}
    assert list((project / "home/Library/Caches/scons-tinygrad/kernels").iterdir())
    graphs.assert_matches(project.load(), project / "m.onnx")


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
def test_older_tinygrads(project, version):
    root = needs.test_tool(f"tinygrad-{version}")
    project.declare(
        "env.TinygradModel('m.onnx'); env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))", m=graphs.small_vision()
    )
    env = {"TINYGRAD_ROOT": root}
    project.scons("-j2", env=env)
    assert all(project.manifest(name)["stats"]["c_kernels"] for name in ("m_tinygrad.pkl", "w.pkl"))
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env={"PYTHONPATH": root}).startswith("ok")
    assert "total" in project.command("profile", "w.pkl", "--runs", 1, env={"PYTHONPATH": root})
    assert f"built with tinygrad {version}" in project.command("verify", "w.pkl", status=1)
    assert "a cross-build needs a tinygrad of July 2026 or later" in project.refusal("profile=cross-cuda", env=env)


def test_opencl(project):
    needs.opencl()
    project.declare(
        "env.TinygradModel('m.onnx'); env.LumaWarp('w.pkl', camera=(64, 48), size=(16, 8))", m=graphs.small_vision()
    )
    project.scons("profile=opencl")
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")
    assert project.manifest()["target"]["device"] == "CL"


def test_tuning_writes_a_record_that_later_builds_apply(project):
    project.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graphs.dense()).scons()
    assert len(project.scons(env={"TINYGRAD_TUNE": 1}).lines("tune")) == 1
    assert not project.scons().compiles
    other, record = project.sibling("other"), project / "tuning.json"
    shutil.copy(record, other.path)
    assert not other.scons().lines("tune") and other.artifacts() == project.artifacts()
    document = json.loads(record.read_text())
    (kernels,) = document["artifacts"]["m_tinygrad.pkl"].values()
    (entry,) = kernels.values()
    entry["opts"] = [["UPCAST", 0, 2]]
    record.write_text(json.dumps(document))
    assert project.scons().compiles == ["m_tinygrad.pkl [cpu]: tuning changed"]
    assert project.manifest()["kernels"][0]["name"] == "r_8_2_8"
    graphs.assert_matches(project.load(), project / "m.onnx")


def test_the_usb_gpu_is_found_by_id_and_waited_for(project):
    project.declare("env.TinygradModel('m.onnx', profile='usbgpu', optional=True)", m=graphs.dense())
    assert "no USB GPU is plugged in" in project.scons(env=project.hook(devices.usb(project, "1002", "744c"))).output
    # The CPU stands in for the GPU. As on the real one, each try takes tinygrad's lock first, and then finds the link.
    late_link = """
import os, sys
if any(word.startswith("scons_tinygrad.") for word in sys.orig_argv):
    from tinygrad.runtime import ops_cpu
    from tinygrad.runtime.support.system import System
    construct = ops_cpu.CPUDevice.__init__
    def over_usb(*arguments):
        System.flock_acquire("am_usb.lock")
        with open("attempts", "a") as attempts:
            if attempts.write("x") and attempts.tell() <= {failures}:
                raise RuntimeError("the link is down")
        construct(*arguments)
    ops_cpu.CPUDevice.__init__ = over_usb
if "scons_tinygrad.worker" in sys.orig_argv:
    from scons_tinygrad.worker import session
    session.USB_LINK_SECONDS = {seconds}
"""
    project.declare(
        "env['TINYGRAD_PROFILES'] = {'cpu': {'base': 'cpu', 'interface': 'USB'}}; env.TinygradModel('m.onnx')"
    )

    def link(**when):
        (project / "attempts").unlink(missing_ok=True)
        return project.hook(devices.usb(project, "add1", "0001") + late_link.format(**when)) | {"TMPDIR": project.path}

    output = project.refusal(env=link(failures=1000, seconds=1))
    assert "the link is down, after 1 s. Check the GPU's power and cable" in output and not project.artifacts()
    project.scons(env=link(failures=2, seconds=200))
    graphs.assert_matches(project.load(), project / "m.onnx")


def test_amd_prefers_a_libllvm_that_works_and_refuses_23_by_name(project):
    """Empty files stand in for the libraries: the choice is made before one is opened."""
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense())
    (project / "lib").mkdir()
    env = {"LLVM_PATH": None} | project.hook(f"""
        import pathlib, types
        from scons_tinygrad.host import toolchain
        toolchain.library_folders = lambda: [pathlib.Path({str(project / "lib")!r})]
        toolchain.sys = types.SimpleNamespace(**vars(toolchain.sys) | {{"platform": "linux"}})
    """)

    def doctor(**more):
        found = json.loads(project.command("doctor", "--json", env=env | more))
        return found["llvm"].rpartition("/")[2], *(found["profiles"][name]["ok"] for name in ("cpu-llvm", "cross-amd"))

    refusal = "libLLVM.so.23.1 is libLLVM 23, which crashes on AMD kernels. Profile cross-amd needs libLLVM 18 to 22"
    (project / "lib/libLLVM.so.23.1").touch()
    assert refusal in project.refusal("profile=cross-amd", env=env)
    assert doctor() == ("libLLVM.so.23.1", True, False)
    (project / "lib/libLLVM.so.19.1").touch()
    assert doctor() == ("libLLVM.so.19.1", True, True)
    named = {"LLVM_PATH": project / "lib/libLLVM.so.23.1"}
    assert refusal in project.refusal("profile=cross-amd", env=env | named)
    assert doctor(**named) == ("libLLVM.so.23.1", True, False)


def test_a_libllvm_is_known_by_its_size_and_its_ends(tmp_path):
    data, identities = bytes(1 << 20), set()
    for variant in (data, data + b"\0", b"\1" + data[1:], data[1:] + b"\1"):
        (tmp_path / "libLLVM.so").write_bytes(variant)
        identities.add(toolchain.identity_of(tmp_path / "libLLVM.so"))
    assert len(identities) == 4


def test_a_libllvm_with_no_version_in_its_name_is_asked(tmp_path):
    (tmp_path / "libLLVM.so").symlink_to(needs.llvm())
    assert toolchain.llvm_version(tmp_path / "libLLVM.so") == toolchain.llvm_version(needs.llvm()) >= 18


@two_cores
@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_a_crash_in_a_helper_that_compiles_kernels_ends_the_build(project):
    graph = graphs.Graph()
    for width in range(3, 17):
        graph.output(graph.op("Sin", graph.input((width,))))
    env = project.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graph.model()).hook("""
        import os, sys
        if {"scons_tinygrad.worker", "--multiprocessing-fork"} & set(sys.orig_argv):
            import multiprocessing
            from tinygrad import codegen
            lower, is_helper = codegen.do_to_program, lambda: ":" in multiprocessing.current_process().name
            codegen.do_to_program = lambda *task: os.kill(os.getpid(), 9) if is_helper() else lower(*task)
    """)
    env |= {"TINYGRAD_CACHE": project / "cold", "TINYGRAD_LOCK_DIR": project / "locks"}
    assert "a process that compiles kernels crashed" in project.refusal("profile=cross-cuda", env=env)


@pytest.mark.parametrize("marker", ["AGNOS", "TICI"])
def test_on_agnos_the_cache_is_under_data(project, marker):
    env = project.declare("env.TinygradModel('m.onnx')", m=graphs.dense()).hook(f"""
        import pathlib
        from scons_tinygrad.cache import folder as cache_folder
        cache_folder.ROOT = pathlib.Path({str(project / "root")!r})
    """)
    (project / "root/data").mkdir(parents=True)
    (project / "root" / marker).touch()
    env |= {"HOME": project / "home", "TINYGRAD_CACHE": None, "XDG_CACHE_HOME": None}
    project.scons(env=env)
    assert list((project / "root/data/scons-tinygrad-cache/kernels").iterdir()) and not (project / "home").exists()
    assert "root/data/scons-tinygrad-cache" in project.command("cache", env=env)


def overlap(first, second, start="admitted", end="released"):
    return first[start] < second[end] and second[start] < first[end]


@two_cores
def test_gpu_jobs_never_overlap_and_cpu_jobs_run_beside_them(project):
    body = (
        EXCLUSIVE
        + "for n in 'abc': env.TinygradModel(n + '.pkl', 'm.onnx', profile='gpu')\nenv.TinygradModel('m.onnx')"
    )
    other = project.declare(body, m=graphs.dense()).sibling("other")
    env = {"TINYGRAD_LOCK_DIR": project / "locks"}
    with locked(project / "locks/scons-tinygrad-gpu.lock"):
        builds = [checkout.start_scons("-j8", env=env) for checkout in (project, other)]
        wait_until(lambda: all((checkout / "m_tinygrad.pkl.parts").exists() for checkout in (project, other)))
        assert not list(project.path.glob("[abc].pkl*"))
    assert [build.communicate() and build.returncode for build in builds] == [0, 0]
    events = [checkout.event(f"{name}.pkl") for checkout in (project, other) for name in "abc"]
    assert not any(overlap(*pair) for pair in itertools.combinations(events, 2))


def test_the_gpu_lock_is_released_on_kill(project):
    env = project.declare(EXCLUSIVE + "env.TinygradModel('m.onnx', profile='gpu')", m=graphs.dense()).hook(
        "import sys, time; 'scons_tinygrad.worker' in sys.orig_argv and open('started', 'w')"
    )
    with project.start_scons(env=env) as build:
        wait_until((project / "started").exists)
        build.kill()
    assert project.scons().compiles


@two_cores
@pytest.mark.parametrize(("memory", "most"), [(1 << 40, cores.count()), (400 << 20, 1)])
def test_jobs_are_held_to_the_cores_and_the_memory(project, memory, most):
    project.declare("for n in 'abcd': env.TinygradModel(n + '.pkl', 'm.onnx')", m=graphs.dense())
    project.scons("-j8", env={"TINYGRAD_MEMORY_BYTES": memory})
    events = [project.event(f"{name}.pkl") for name in "abcd"]
    at_once = max(
        sum(other["admitted"] <= event["admitted"] < other["released"] for other in events) for event in events
    )
    assert at_once == min(most, 4)
