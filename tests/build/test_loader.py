"""What `load` refuses, and what a loaded model promises."""

import dataclasses
import gc
import os
import shutil
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import scons_tinygrad
from scons_tinygrad import Error
from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.formats import parts
from support import graphs, needs
from support.project import Project, flip_byte
from support.texts import model_of

pytestmark = pytest.mark.xdist_group("loader")
LOAD = """
    import sys, scons_tinygrad
    sys.addaudithook(lambda event, _: event == "pickle.find_class" and not sys.argv[1:] and sys.exit("unpickled"))
    try:
        scons_tinygrad.load("m_tinygrad.pkl", allow_other_tinygrad=bool(sys.argv[1:]))
        print("loaded")
    except scons_tinygrad.Error as error:
        print(error)
"""


@pytest.fixture(scope="module")
def built(module_project):
    module_project.declare("env.TinygradModel('m.onnx', chunk_bytes=20000)", m=graphs.small_vision()).scons()
    return module_project


@pytest.fixture
def copy(built, project):
    for name in built.artifacts():
        shutil.copy(built / name, project.path)
    return project


def rewrite(project, **changes):
    path = project / "m_tinygrad.pkl"
    dataclasses.replace(manifests.read(path), **changes).write(path)


def test_wrong_inputs_are_named(built):
    model = built.load()
    good = graphs.inputs_for(model)
    cases = [
        ({"img": good["img"]}, "missing input 'offset'"),
        ({**good, "imgs": good["img"]}, "unknown input 'imgs'. Did you mean 'img'?"),
        ({**good, "offset": np.zeros(8, np.float32)}, r"'offset' has shape \(8,\), and should have \(1, 8\)"),
        ({**good, "img": good["img"].astype(np.float32)}, "'img' is float32, and should be uint8"),
        ({**good, "offset": "0"}, "'offset' is a str"),
        ({**good, "offset": np.zeros((1, 8))}, "'offset' is float64, and should be float32"),
        (good["img"], "give the inputs by name: img, offset"),
    ]
    for inputs, message in cases:
        with pytest.raises(Error, match=message):
            model(inputs)


@pytest.mark.parametrize("artifact", ["m_tinygrad.pkl", "m.thneed"])
def test_python_numbers_and_lists(project, artifact):
    graph = graphs.Graph()
    kinds = {"byte": ((2, 2), np.uint8), "big": ((2,), np.int64), "flag": ((), bool), "real": ((), np.float32)}
    for name, (shape, dtype) in kinds.items():
        graph.output(graph.input(shape, name, dtype), f"same_{name}")
    if artifact == "m.thneed":
        needs.opencl()
    project.declare(f"env.{'Thneed' if artifact == 'm.thneed' else 'TinygradModel'}('m.onnx')", m=graph.model()).scons()
    model = project.load(artifact)
    good = {"byte": [[0, 255], (7.0, True)], "big": [2**53 + 1, -1.0], "flag": True, "real": 3}
    assert [array.tolist() for array in model(good).values()] == [[[0, 255], [7, 1]], [2**53 + 1, -1], True, 3.0]
    for name, value, message in (
        ("byte", [[0, 300], [0, 0]], "holds 300, which uint8 cannot hold"),
        ("byte", [[0, -1], [0, 0]], "holds -1, which uint8"),
        ("byte", [[0, 1.5], [0, 0]], "holds 1.5, which uint8"),
        ("byte", [np.zeros(2), np.array([0, np.nan])], "holds nan, which uint8"),
        ("byte", [[0, 1], [0]], "has rows of different lengths"),
        ("byte", [0, 1, 2, 3], r"has shape \(4,\)"),
        ("byte", 0, r"has shape \(\)"),
        ("big", [2**63, 0], "holds 9223372036854775808, which int64"),
        ("big", [10**5000, 0], "holds a huge integer"),
        ("big", [None, 0], "holds a NoneType"),
        ("big", ["1", 0], "holds a str"),
        ("flag", 2, "holds 2, which bool"),
        ("real", 1e39, "holds 1e.39, which float32"),
        ("real", 1j, "is a complex"),
        ("real", np.array(1.0), "is float64"),
    ):
        with pytest.raises(Error, match=f"{artifact}: input '{name}' {message}"):
            model({**good, name: value})


def test_doubles_stay_doubles(project):
    graph = graphs.Graph()
    graph.output(graph.op("Neg", graph.input((2,), "x", np.float64)), "y")
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons()
    model = project.load()
    for given in (np.array([1e300, 1 + 2**-40]), np.array([0.5, -np.inf], np.float32), [np.float64(0.1), -np.inf]):
        assert model(x=given)["y"].tolist() == [-number for number in given]
    with pytest.raises(Error, match="input 'x' is int64"):
        model(x=np.array([1, 2]))


def test_results_stay_valid_and_two_loads_are_independent(built):
    first, second = built.load(), built.load()
    inputs = [graphs.inputs_for(first, seed) for seed in range(3)]
    on_device = first.tensors(inputs[0])
    results = [second(sample) for sample in inputs[1:]]
    for result, sample in zip([{name: tensor.numpy() for name, tensor in on_device.items()}, *results], inputs):
        graphs.assert_close(result, graphs.reference(built / "m.onnx", sample))


def test_tensors_and_arrays_in_any_layout(built):
    from tinygrad import Tensor

    model = built.load()
    inputs = graphs.inputs_for(model)
    expected, image = graphs.reference(built / "m.onnx", inputs), inputs["img"]
    frozen = np.frombuffer(image.tobytes(), np.uint8).reshape(image.shape)
    forms = [
        Tensor(image, device="CPU").realize(),
        Tensor(image, device="CPU"),
        Tensor(image, device="NPY"),
        np.asfortranarray(image),
        frozen,
    ]
    for form in forms:
        graphs.assert_close(model(img=form, offset=inputs["offset"].astype(">f4")), expected)


def test_damage_is_named(copy):
    chunk = copy / copy.manifest()["chunks"][1]["name"]
    for path, harm, message in (
        (chunk, flip_byte, "damaged: its SHA-256 differs"),
        (chunk, lambda path: os.truncate(path, 5), "it has 5 bytes"),
        (chunk, os.remove, "No such file"),
        (
            copy / "m_tinygrad.pkl.json",
            lambda path: path.write_text(path.read_text().replace("uint8", "int8")),
            "checksum differs",
        ),
        (copy / "m_tinygrad.pkl.json", lambda path: path.write_text('{"format": 3}'), "format 3.*up to format 2"),
        (
            copy / "m_tinygrad.pkl.parts",
            lambda path: path.write_text("0" * 64 + "\n../../etc/passwd\n"),
            "does not list the chunks",
        ),
    ):
        good = path.read_bytes()
        harm(path)
        with pytest.raises(Error, match=f"{path.name}: .*{message}"):
            copy.load()
        path.write_bytes(good)


def test_text_files_as_git_on_windows_checks_them_out(copy, built):
    for name in ("m_tinygrad.pkl.json", "m_tinygrad.pkl.parts"):
        (copy / name).write_bytes(b"\xef\xbb\xbf" + (copy / name).read_bytes().replace(b"\n", b"\r\n"))
    for name in ("m_tinygrad.pkl", "m_tinygrad.pkl.parts", "m_tinygrad.pkl.json"):
        graphs.assert_matches(scons_tinygrad.load(str(copy / name)), built / "m.onnx")


def test_a_chunk_name_cannot_leave_the_folder(copy):
    rewrite(copy, chunks=(manifests.Piece("../secret", 1, "0" * 64),))
    with pytest.raises(Error, match="leaves the artifact's folder"):
        copy.load()


def test_another_machine_is_refused_before_unpickling(copy):
    target = manifests.read(copy / "m_tinygrad.pkl").target
    rewrite(copy, target=dataclasses.replace(target, cpu_features=("xop", "sve2")))
    assert f"built for {target.arch}, and this machine" in (output := copy.python(LOAD)) and "lacks sve2, xop" in output
    rewrite(copy, target=manifests.Target("CPU", "riscv64,generic"))
    assert "built for riscv64,generic, and this machine is" in copy.python(LOAD)


def test_another_tinygrad_is_refused_or_must_pass_the_vectors(copy):
    copy.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graphs.small_vision()).scons()
    tinygrad, env = copy.copy_tinygrad(), {"PYTHONPATH": copy / "tinygrad_repo"}
    with (tinygrad / "device.py").open("a") as file:
        file.write("# a later commit\n")
    output = copy.python(LOAD, env=env)
    assert (
        "built with tinygrad 0.14.0 (" in output
        and "this is tinygrad unversioned (" in output
        and "Run scons" in output
    )
    assert copy.python(LOAD, "override", env=env) == "loaded\n"
    # A tinygrad that accepts the pickle, runs none of it, and so gives zeros.
    with (tinygrad / "engine/jit.py").open("a") as file:
        file.write("\nCapturedJit.linear = property(lambda self: self._linear.replace(src=()))\n")
    assert "with which it fails: output 'features' differs" in copy.python(LOAD, "override", env=env)


def test_loading_needs_no_build_tool(copy):
    code = """
        import sys
        sys.modules.update(dict.fromkeys(["SCons", "onnx", "onnxruntime", "ziglang", "requests", "cryptography"]))
        sys.addaudithook(lambda event, a: event == "subprocess.Popen" and "cc" in str(a[0]) and sys.exit("compiled"))
        from scons_tinygrad.cli import main
        sys.exit(main(["verify", "."]))
    """
    assert copy.python(code, env={"PATH": ""}).startswith("ok")


def test_splitting_and_loading_never_hold_a_second_copy(project):
    """Counts Python's allocations, which do not vary as a process's size does."""
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense(width=1_000_000)).scons()
    artifact, whole = project / "m_tinygrad.pkl", project / "build/tinygrad/m_tinygrad.pkl/m_tinygrad.pkl"
    size = whole.stat().st_size
    project.load()
    for action, limit in (
        (lambda: parts.split(whole, manifests.read(whole), artifact, 1 << 24, "parts"), 0.1),
        (project.load, 0.1),
        (lambda: parts.split(whole, manifests.read(whole), artifact, size // 2 | 1, "parts"), 0.1),
        (project.load, 1.2),  # chunks that end within a page cannot be mapped
    ):
        tracemalloc.start()
        action()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < limit * size


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Its weights are over the size from which they are mapped."""
    project = Project(tmp_path_factory.mktemp("large") / "robot")
    project.declare("env.TinygradModel('m.onnx', chunk_bytes=ARGUMENTS.get('chunk'))", m=graphs.dense(width=150_000))
    return project


@pytest.mark.parametrize(("chunk_bytes", "is_mapped"), [(1 << 20, True), (1 << 26, True), (1_000_001, False)])
def test_weights_are_mapped_from_chunks_that_fill_their_pages(large, chunk_bytes, is_mapped):
    large.scons(f"chunk={chunk_bytes}")
    model = large.load()
    graphs.assert_matches(model, large / "m.onnx")
    if Path("/proc/self/maps").exists():
        mapped = Path("/proc/self/maps").read_text()
        assert {f"{chunk['name']}\n" in mapped for chunk in large.manifest()["chunks"]} == {is_mapped}


def test_a_mapped_chunk_may_be_replaced_or_touched_but_not_written_to(large, project):
    large.scons(f"chunk={1 << 20}")
    for name in large.artifacts():
        shutil.copy(large / name, project.path)
    model, (_, second, third, *_) = project.load(), (project / chunk["name"] for chunk in project.manifest()["chunks"])
    (project / "new").write_bytes(bytes(1 << 20))
    (project / "new").replace(second)
    os.utime(third, (1, 1))
    graphs.assert_matches(model, large / "m.onnx")
    for harm in (flip_byte, lambda path: os.truncate(path, 0)):
        harm(third)
        with pytest.raises(Error, match=f"{third.name} was written to while the model was loaded"):
            model(graphs.inputs_for(model))


def test_a_tensor_outlives_its_model(built):
    model = built.load()
    inputs = graphs.inputs_for(model)
    views = {name: tensor.reshape(-1) for name, tensor in model.tensors(inputs).items()}
    del model
    gc.collect()
    built.load()(graphs.inputs_for(built.load(), 1))
    expected = {name: array.ravel() for name, array in graphs.reference(built / "m.onnx", inputs).items()}
    graphs.assert_close({name: view.numpy() for name, view in views.items()}, expected)


def test_a_large_output_stays_valid_while_any_view_of_it_lives(project):
    graph = graphs.Graph()
    graph.output(graph.op("Neg", graph.input((300, 300), "x")), "y")
    model = project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons() and project.load()
    rows = [model(x=np.full((300, 300), number, np.float32))["y"][1:][0] for number in range(4)]
    chained = model(x=model(x=np.ones((300, 300), np.float32))["y"])["y"]
    tensor = model.tensors(x=chained * 7)["y"]
    assert model(x=chained * 8)["y"][0, 0] == tensor.numpy()[0, 0] == -8
    assert [set(row.tolist()) for row in rows] == [{0}, {-1}, {-2}, {-3}] and (chained == 1).all()


MAP = "(float[8] cells, float[1] place) => (float[1] y) { y = Gather(cells, Cast<to=6>(Floor(place))) }"


@pytest.mark.parametrize("optimize", [0, 1])
def test_a_bare_pickle_returns_what_it_would_without_the_check(project, optimize):
    project.declare(f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})", m=model_of(MAP)).scons()
    script = """
        import glob, pickle, numpy as np
        from tinygrad import Tensor
        jit = pickle.loads(b"".join(open(name, "rb").read() for name in sorted(glob.glob("m_tinygrad.pkl.data-*"))))
        for place in (2.5, 9):
            given = {"cells": np.arange(8, dtype="f"), "place": np.float32([place])}
            print(jit(**{name: Tensor(array, device="NPY").realize() for name, array in given.items()}).numpy())
    """
    assert project.python(script).split() == ["[2.]", "[nan]"]


def test_pickles_need_only_tinygrad_and_share_no_buffer(project):
    project.declare(
        "env.TinygradModel('a.onnx'); env.TinygradModel('b.onnx')", a=graphs.small_vision(1), b=graphs.small_vision(2)
    ).scons("-j2")
    inputs = graphs.inputs_for(project.load("a"))
    np.savez(project / "inputs.npz", **inputs)
    code = """if True:
        import hashlib, pathlib, pickle, sys
        sys.modules["scons_tinygrad"] = None
        import numpy as np
        from tinygrad import Tensor
        inputs = np.load("inputs.npz")
        outputs, mine = {}, []
        for name in "ab":
            digest, *chunks = pathlib.Path(f"{name}_tinygrad.pkl.parts").read_text().splitlines()
            data = b"".join(pathlib.Path(chunk).read_bytes() for chunk in chunks)
            assert hashlib.sha256(data).hexdigest() == digest
            jit = pickle.loads(data)
            mine += [Tensor(np.full((1, 8), 5, np.float32)).realize() for _ in range(40)]
            outputs[name] = jit(img=Tensor(inputs["img"]), offset=Tensor(inputs["offset"], device="NPY"))
        assert all((tensor.numpy() == 5).all() for tensor in mine)
        for name, tensors in outputs.items():
            np.savez(name, **{key: tensor.numpy() for key, tensor in tensors.items()})
    """
    project.run(sys.executable, "-c", code, env={"PATH": "", "DEV": "CPU"})
    for name in "ab":
        graphs.assert_close(dict(np.load(project / f"{name}.npz")), graphs.reference(project / f"{name}.onnx", inputs))
