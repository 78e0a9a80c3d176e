"""The choice of profile and compiler, and sharing the machine."""

import itertools
import json
import sys

import pytest

from scons_tinygrad.formats.locks import locked
from scons_tinygrad.host import cores
from support import graphs
from support.project import wait_until

EXCLUSIVE = "env['TINYGRAD_PROFILES'] = {'gpu': {'base': 'cpu', 'exclusive': True}}\n"
two_cores = pytest.mark.skipif(cores.count() < 2, reason="needs two cores")


def test_a_profile_that_cannot_run_never_becomes_another(project):
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense())
    assert "cpu-llvm needs libLLVM" in project.refusal(
        "profile=cpu-llvm", env={"LLVM_PATH": "/absent", "TINYGRAD_OPTIMIZE": 0}
    )
    env = project.hook("from scons_tinygrad.host import toolchain; toolchain.package_version = lambda name: None")
    assert "pip install 'scons-tinygrad[qcom]'" in project.refusal("profile=cross-qcom", env=env)
    assert not project.artifacts()
    project.scons("profile=cpu-llvm", env={"LLVM_PATH": "/absent"})  # our own kernels need no libLLVM
    graphs.assert_matches(project.load(), project / "m.onnx")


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
