"""Exactly what changed is rebuilt, to the same bytes."""

import json
import os
import sys

import numpy as np
import onnx
import pytest

from scons_tinygrad.formats import fingerprint
from scons_tinygrad.formats.pinned import stamp_of
from scons_tinygrad.host import toolchain
from support import graphs
from support.project import flip_byte

ALL = """
env.OnnxMetadata('m.onnx')
env.TinygradModel('m.onnx')
env.LumaWarp('w.pkl', camera=(64, 48), size=(16, 8))
"""
MODEL = "env.TinygradModel('m.onnx')\n"
COUNT_WORKERS = "import sys; 'scons_tinygrad.worker' in sys.orig_argv and open('workers', 'a').write('x')"


def test_a_second_build_and_the_dry_modes_start_no_process(project):
    env = project.declare(ALL, m=graphs.dense()).hook(COUNT_WORKERS)
    assert "compile m_tinygrad.pkl [cpu]: first build" in project.scons("-n", env=env).output
    project.scons("-q", env=env, status=1)
    assert not (project / "workers").exists() and not (project / "build").exists()
    assert len(project.scons(env=env).compiles) == 2
    os.utime(project / "m.onnx")
    assert project.scons(env=env | {"BEAM": "2", "IMAGE": "1", "DEV": "CL"}).output == "scons: `.' is up to date.\n"
    project.scons("-q", env=env)
    tree = project.scons("--tree=all", "m_tinygrad.pkl.parts", env=env).output
    assert "+-scons-tinygrad\n" in tree and "+-tinygrad\n" not in tree and ".py" not in tree
    assert (project / "workers").read_text() == "xxx"
    code = (
        "import atexit, sys; atexit.register(lambda: print(sorted({'tinygrad', 'numpy', 'onnx', "
        "'requests'} & set(sys.modules))))"
    )
    assert project.scons(env=project.hook(code)).output.endswith("[]\n")


def test_each_edit_of_a_model_says_why(project):
    project.declare(ALL, m=graphs.dense()).scons("-j2")
    status = (project / "m.onnx").stat()
    project.save("m", graphs.dense(1))
    os.utime(project / "m.onnx", ns=(status.st_atime_ns, status.st_mtime_ns))
    assert project.scons("-n").compiles == project.scons().compiles == ["m_tinygrad.pkl [cpu]: weights changed"]
    assert project.event()["kernel_misses"] == 0
    graphs.assert_matches(project.load(), project / "m.onnx")
    project.save("m", graphs.dense(1, activation="Tanh"))
    assert project.scons().compiles == ["m_tinygrad.pkl [cpu]: graph changed"]
    project.declare(ALL.replace("(16, 8)", "(16, 10)"))
    assert project.scons().compiles == ["w.pkl [cpu]: warp changed"]
    project.declare("env['TINYGRAD_PROFILES'] = {'cpu': {'base': 'cpu', 'flags': {'NOOPT': 1}}}\n" + MODEL)
    assert not project.scons().compiles  # only tinygrad reads its flags
    (project / "cc").symlink_to(toolchain.clang_script(toolchain.find_clang(None), project / "build"))
    assert project.scons(env={"TINYGRAD_CC": project / "cc"}).compiles == ["m_tinygrad.pkl [cpu]: compiler changed"]


def test_another_cpu_rebuilds_native_targets_only(project):
    project.declare(MODEL + "env.TinygradModel('arm.pkl', 'm.onnx', profile='cross-arm64')", m=graphs.dense()).scons(
        "-j2"
    )
    env = project.hook("from scons_tinygrad.host import cpu; cpu.name = lambda: 'Another CPU'")
    assert project.scons(env=env).compiles == ["m_tinygrad.pkl [cpu]: machine changed"]


def test_chunks_are_split_again_without_compiling_and_cleaned(project):
    project.declare(ALL, m=graphs.dense()).scons("-j2")
    env = {"TG_CHUNK_BYTES": 5000}
    result = project.scons(env=env)
    assert (result.compiles, result.lines("split")) == ([], ["m_tinygrad.pkl: chunk_bytes 47185920 -> 5000"])
    good = project.artifacts()
    digest, *names = (project / "m_tinygrad.pkl.parts").read_text().split("\n")[:-1]
    assert names == [f"m_tinygrad.pkl.data-{number:04d}-of-{len(names):04d}" for number in range(1, len(names) + 1)]
    assert len(names) > 1 and sorted(name for name in good if "data-" in name) == names and len(digest) == 64
    for harm, name in ((flip_byte, names[1]), (os.remove, names[0]), (flip_byte, "m_tinygrad.pkl.json")):
        harm(project / name)
        result = project.scons(env=env)
        assert not result.compiles and name in result.lines("split")[0]
        assert project.artifacts() == good
    flip_byte(project / "w.pkl")
    assert project.scons(env=env).compiles == ["w.pkl [cpu]: w.pkl was changed or damaged"]
    project.scons("-c")
    assert sorted(os.listdir(project.path)) == [".sconsign.dblite", "SConstruct", "m.onnx"]


@pytest.mark.parametrize("duplicate", [True, False])
def test_variant_dir(project, duplicate):
    (project / "src").mkdir()
    onnx.save(graphs.dense(), project / "src/m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    (project / "src/SConscript").write_text("Import('env')\n" + ALL)
    project.declare(f"SConscript('src/SConscript', exports='env', variant_dir='out', duplicate={duplicate})").scons(
        "-j2"
    )
    graphs.assert_matches(project.load("out/m"), project / "src/m.onnx")
    assert not project.scons().compiles and not project.artifacts("src")


def test_two_scons_runs_in_one_checkout_compile_once(project):
    project.declare(ALL, m=graphs.dense())
    runs = [project.start_scons("-j2") for _ in range(2)]
    output = "".join(run.communicate()[0] for run in runs)
    assert [run.returncode for run in runs] == [0, 0] and output.count("compile ") == 2, output
    graphs.assert_matches(project.load(), project / "m.onnx")


@pytest.mark.parametrize("optimize", [0, 1])
def test_same_bytes_from_any_path_parallelism_and_cache_state(project, optimize):
    body = f"env['TINYGRAD_OPTIMIZE'] = {optimize}\n{ALL}env.DrivingWarp('d.pkl', camera=(64, 48), size=(16, 8))"
    cold = {"TINYGRAD_CACHE": project / "kernels"}
    project.declare(body, m=graphs.small_vision()).scons("-j4", env=cold)
    other = project.sibling("elsewhere")
    for kernel in sorted((project / "kernels/kernels").iterdir())[::2]:
        kernel.write_bytes(kernel.read_bytes()[:-1])
    other.scons("-j1", env=cold)
    assert other.artifacts() == project.artifacts()
    events = [other.event(name) for name in ("m_tinygrad.pkl", "d.pkl", "w.pkl")]
    assert all(sum(event[count] for event in events) for count in ("kernel_hits", "kernel_misses"))


def test_changing_one_layer_compiles_one_kernel(project):
    def model(activation):
        graph = graphs.Graph()
        hidden = graph.op("Relu", graph.op("MatMul", graph.input((1, 8)), graph.weights(8, 9)))
        graph.output(graph.op(activation, graph.op("MatMul", hidden, graph.weights(9, 10))))
        return graph.model()

    env = {"TINYGRAD_CACHE": project / "kernels"}
    project.declare(MODEL, m=model("Tanh")).scons(env=env)
    project.declare(MODEL, m=model("Sigmoid")).scons(env=env)
    assert project.event()["kernel_misses"] == 1


def test_cache_dir_hits_from_another_checkout_and_survives_damage(project):
    cache = project.path.with_name("cache")
    project.declare(f"CacheDir({str(cache)!r})\n{ALL}", m=graphs.dense()).scons("-j2")
    second = project.sibling("second")
    result = second.scons()
    assert (len(result.lines("fetch")), result.compiles) == (3, []) and second.artifacts() == project.artifacts()
    blob = cache / "tinygrad/cas" / project.manifest("w.pkl")["file"]["sha256"]
    blob.write_bytes(blob.read_bytes()[:100])
    third = project.sibling("third")
    assert third.scons().compiles == ["w.pkl [cpu]: first build"] and third.artifacts() == project.artifacts()
    assert not project.sibling("fourth").scons().compiles
    assert project.sibling("fifth").scons("--cache-disable", "w.pkl").compiles


def test_the_caches_keep_to_their_budget(project):
    env = {"TINYGRAD_CACHE": project / "kernels", "TINYGRAD_CACHE_BYTES": 1500}
    project.declare(f"CacheDir('cache')\n{ALL}", m=graphs.dense()).scons("-j2", env=env)
    report = json.loads(project.command("cache", "--cache-dir", "cache", "--json", env=env))
    assert report["kernel"]["misses"] == 2 and report["local"]["misses"] == 3
    for folder in ("kernels/kernels", "cache/tinygrad/cas"):
        assert sum(path.stat().st_size for path in (project / folder).iterdir()) <= 1500
    assert json.loads(project.command("cache", "--prune", "0", "--json", env=env))["kernel"]["bytes"] == 0


@pytest.mark.parametrize("home", [None, "/dev/null/nowhere"])
def test_an_unset_or_unwritable_home(project, home):
    project.declare(MODEL, m=graphs.small_vision()).scons(
        env={"HOME": home, "TINYGRAD_CACHE": None, "XDG_CACHE_HOME": None}
    )
    graphs.assert_matches(project.load(), project / "m.onnx")


def test_a_model_saved_during_its_compile_is_not_cached_under_the_old_key(project):
    project.declare(f"CacheDir('cache')\n{MODEL}", m=graphs.dense(), new=graphs.dense(1))
    env = project.hook(
        "import sys, shutil; 'scons_tinygrad.worker' in sys.orig_argv and shutil.copy('new.onnx', 'm.onnx')"
    )
    assert "changed during the compile" in project.refusal(env=env)
    assert not (project / "cache/tinygrad").exists()


def test_an_edit_through_a_memory_map_is_not_cached_under_the_old_hash(project):
    onnx.save(graphs.dense(), project / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)
    weights = np.memmap(project / "m.data", np.float32, "r+")
    weights[0] = 1  # from now on the page is dirty, and a write moves no time
    project.declare("env.OnnxMetadata('m.onnx')").scons()
    stamp = stamp_of(project / "m.data")
    weights[0] = 2
    project.declare(f"CacheDir('cache')\n{MODEL}")
    if stamp == stamp_of(project / "m.data"):
        assert "changed during the compile" in project.refusal() and not (project / "cache/tinygrad").exists()
    project.scons()
    graphs.assert_matches(project.load(), project / "m.onnx")


def test_an_interactive_scons_sees_each_edit(project):
    project.declare(MODEL, m=graphs.dense(), new=graphs.dense(1))
    commands = (
        "build .",
        "shell cp new.onnx m.onnx",
        "build .",
        "shell rm m_tinygrad.pkl.data-0001-of-0001",
        "build .",
    )
    (project / "commands").write_text("\n".join(commands) + "\n")
    output = project.run("sh", "-c", '"$0" -m SCons -Q --interactive < commands', sys.executable).output
    assert "weights changed" in output and "is missing" in output
    graphs.assert_matches(project.load(), project / "new.onnx")


SWAP_AND_PUT_BACK = """
    import os, pathlib, sys
    if "scons_tinygrad.worker" in sys.orig_argv:
        file, leave = pathlib.Path({name!r}), os._exit
        original, worker = file.read_bytes(), os.getpid()
        file.write_bytes(pathlib.Path("other", file.name).read_bytes())
        os._exit = lambda status: (os.getpid() == worker and file.write_bytes(original), leave(status))
        def put_back(event, arguments):
            if event == "exec" and getattr(arguments[0], "co_filename", "").endswith("worker/verify.py"):
                file.write_bytes(original)
        sys.addaudithook(put_back)
"""


@pytest.mark.parametrize("name", ["m.onnx", "m.data", "real.npz", "tinygrad_repo/tinygrad/gradient.py"])
def test_a_source_that_is_replaced_and_put_back_during_the_compile_publishes_nothing(project, name):
    (project / "other").mkdir()
    for seed, folder in enumerate((project.path, project / "other")):
        external = {"save_as_external_data": True, "location": "m.data", "size_threshold": 0}
        onnx.save(graphs.dense(seed), folder / "m.onnx", **external)
        np.savez(folder / "real.npz", x=np.full((1, 8), seed))
    if name.endswith(".py"):
        name = str(next(project.copy_tinygrad().rglob("gradient.py")).relative_to(project.path))
        (project / "other/gradient.py").write_text((project / name).read_text() + "# another commit\n")
    project.declare(f"env.TinygradModel('m.onnx', inputs='real.npz', TINYGRAD_OPTIMIZE={not name.endswith('.py')})")
    env = project.hook(SWAP_AND_PUT_BACK.format(name=name))
    assert f"{name} changed during the compile" in project.refusal(env=env) and not project.artifacts()


def test_a_damaged_remembered_hash_is_not_believed(project):
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense()).scons()
    before, path = project.artifacts(), project / "build/tinygrad/digests.json"
    remembered = json.loads(path.read_text())
    next(entry for name, entry in remembered.items() if name.endswith("scons_tinygrad/job.py"))[1] = "0" * 64
    path.write_text(json.dumps(remembered))
    assert not project.scons().compiles and project.artifacts() == before


def test_the_tinygrad_digest_ignores_directory_order(monkeypatch):
    package, walk = toolchain.package_folder("tinygrad"), os.walk
    expected = fingerprint.of(package, "CPU")
    monkeypatch.setattr(
        os, "walk", lambda *a, **k: ((top, folders, names[::-1]) for top, folders, names in walk(*a, **k))
    )
    assert fingerprint.of(package, "CPU") == expected


def test_a_long_chain_becomes_kernels_that_are_alike(project):
    graph = graphs.Graph()
    x = graph.input((8,))
    for _ in range(100):
        x = graph.op("Sin", x)
    graph.output(x)
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons(env={"TINYGRAD_CACHE": project / "cache"})
    graphs.assert_matches(project.load(), project / "m.onnx")
    assert project.event()["kernel_misses"] == 1
    assert project.manifest()["kernels"][0]["nodes"] == ["n0_0", "n1_0", "n2_0", "n3_0"]
