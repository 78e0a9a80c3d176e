"""Building for NVIDIA's GPUs, and running there. Without one, a fake driver stands in."""

import io
import json
import re
import zlib

import numpy as np
import pytest

from scons_tinygrad.formats import warp as warps
from scons_tinygrad.formats.frames import frame_of
from scons_tinygrad.runtime.binding import ProgramFile
from scons_tinygrad.runtime.cuda import frames
from support import fake_cuda, graphs, needs
from support import warps as exact_warps

only_fake = pytest.mark.skipif(fake_cuda.is_real(), reason="needs the fake driver's counters")
MODEL = "env.TinygradModel('m.onnx')"
LOADED = """
        import numpy as np, pytest, scons_tinygrad, tinygrad
        from support import fake_cuda, graphs
        model = scons_tinygrad.load("m_tinygrad.pkl")
"""


@pytest.fixture(scope="module")
def with_state(module_project):
    module_project.declare(MODEL, m=graphs.with_state()).scons("profile=cuda", env=fake_cuda.variables())
    return module_project


def unpacked(project):
    """The PTX and the machine code in the pickle."""
    manifest = project.manifest()
    data = np.fromfile(project / manifest["chunks"][0]["name"], np.uint8, offset=manifest["program"][0])
    file = ProgramFile(data)
    stream, texts, machine_code = io.BytesIO(zlib.decompress(file.section(file.header["kernels"]))[16:]), [], []
    while stream.read(16):
        _, ptx, code = (stream.read(8 * int.from_bytes(stream.read(8), "little")) for _ in range(3))
        texts.append(ptx.rstrip(b"\0").decode())
        machine_code += [code] * code.startswith(b"\x7fELF")
    return texts, machine_code


@pytest.mark.xdist_group("cuda")
def test_state_and_tensors(with_state):
    fake_cuda.run(
        with_state,
        LOADED
        + """
        graphs.assert_follows_state(model, "m.onnx")
        model.reset()
        given = [graphs.inputs_for(model, seed)["x_img"] for seed in range(4)]
        expected, buffer = graphs.steps_with_state("m.onnx", given), model.buffer("x_img")
        for step, array in enumerate((np.empty_like(buffer), np.empty_like(buffer), buffer, buffer)):
            array[...] = given[step]
            latest = model.tensors(x_img=array)
            array[...] = 100  # the call has returned, so the array is the caller's again
        graphs.assert_close({name: tensor.numpy() for name, tensor in latest.items()}, expected[-1])
        arrays = {"x_img": given[0], "a": expected[-1]["next_b"], "b": expected[-1]["next_a"]}
        crossed = model(x_img=given[0], a=latest["next_b"], b=latest["next_a"])
        graphs.assert_close(crossed, graphs.reference("m.onnx", arrays))
    """,
    )


@pytest.mark.xdist_group("cuda")
def test_the_pickle_runs_without_our_package(with_state):
    fake_cuda.run(
        with_state,
        """
        import json, pickle, sys, numpy as np
        sys.modules["scons_tinygrad"] = None
        from tinygrad import Tensor
        from support import graphs
        jit = pickle.load(open(json.load(open("m_tinygrad.pkl.json"))["chunks"][0]["name"], "rb"))
        for seed in range(3):
            inputs = dict(zip(("x_img", "a", "b"), np.random.default_rng(seed).random((3, 1, 4, 4, 4), "f")))
            results = jit(**{name: Tensor(array, device="CUDA") for name, array in inputs.items()})
            found = {name: y.numpy() for name, y in results.items()}
            graphs.assert_close(found, graphs.reference("m.onnx", inputs))
    """,
    )


@pytest.mark.xdist_group("cuda")
def test_arrays_of_other_libraries(with_state):
    fake_cuda.run(
        with_state,
        LOADED
        + """
        from concurrent.futures import ThreadPoolExecutor
        from types import SimpleNamespace
        from tinygrad import Tensor
        inputs = graphs.inputs_for(model)
        expected = graphs.reference("m.onnx", inputs)

        def foreign(skipped=0, **changed):
            memory = Tensor(np.concatenate([np.zeros(skipped, "f"), inputs["a"].ravel()]), device="CUDA").realize()
            data = memory.uop.base.buffer._buf.value + 4 * skipped, False
            described = {"shape": (1, 4, 4, 4), "typestr": "<f4", "data": data, "version": 3, **changed}
            return SimpleNamespace(memory=memory, __cuda_array_interface__=described)

        for array in (foreign(), foreign(1), foreign(4, strides=(0, 64, 16, 4)), inputs["a"]):
            graphs.assert_close(model(inputs | {"a": array}), expected)
        for changed, words in (
            ({"strides": (256, 4, 64, 16)}, "Make it contiguous"),
            ({"typestr": "<f2"}, "Convert it on the GPU"),
            ({"shape": (4, 4, 4)}, "should have"),
            ({"data": (4096, False)}, "does not know"),
        ):
            with pytest.raises(scons_tinygrad.Error, match=words):
                model(inputs | {"a": foreign(**changed)})
        graphs.assert_close(ThreadPoolExecutor().submit(model, inputs | {"a": foreign()}).result(), expected)
        shared = SimpleNamespace(__cuda_array_interface__=model.tensors(inputs)["next_b"].__cuda_array_interface__)
        expected = graphs.reference("m.onnx", inputs | {"b": expected["next_b"]})
        graphs.assert_close(model(inputs | {"b": shared}), expected)
    """,
    )


@pytest.mark.xdist_group("cuda")
@pytest.mark.skipif(not fake_cuda.is_real(), reason="needs an NVIDIA GPU")
def test_beside_pytorch_and_cupy(with_state):
    for name in ("torch", "cupy"):
        pytest.importorskip(name)
    fake_cuda.run(
        with_state,
        """
        import cupy, torch
        layer, picture = torch.nn.Conv2d(4, 4, 3).cuda(), torch.ones(1, 4, 8, 8, device="cuda")
        before = layer(picture)
    """.rstrip(" ")
        + LOADED
        + """
        inputs = graphs.inputs_for(model)
        given = inputs | {"a": torch.tensor(inputs["a"]).cuda(), "b": cupy.asarray(inputs["b"])}
        y = model.tensors(given)["y"]
        seen = torch.as_tensor(y, device="cuda")
        assert seen.data_ptr() == cupy.asarray(y).data.ptr == y.__cuda_array_interface__["data"][0]
        graphs.assert_close({"y": seen.cpu().numpy()}, {"y": graphs.reference("m.onnx", inputs)["y"]})
        assert torch.equal(layer(picture), before)
        with pytest.raises(scons_tinygrad.Error, match="cannot be shared"):
            model(given | {"a": given["a"].clone().requires_grad_()})
        # The same tensor, changed in place, is looked at anew.
        given["a"].data = given["a"] * 2
        graphs.assert_close(model(given), graphs.reference("m.onnx", inputs | {"a": inputs["a"] * 2}))
        for wrong, words in (
            (given["a"].transpose(1, 3), "Make it contiguous"),
            *[(given["a"].half(), "Convert it on the GPU")] * 2,
            (given["a"][0], "should have"),
            (given["a"].to_sparse(), "Give a numpy array"),
        ):
            with pytest.raises(scons_tinygrad.Error, match=words):
                model(given | {"a": wrong})
    """,
    )


@only_fake
@pytest.mark.xdist_group("cuda")
def test_a_step_is_one_graph_in_the_primary_context(with_state):
    output = fake_cuda.run(
        with_state,
        LOADED
        + """
        from tinygrad import Tensor
        x = Tensor(graphs.inputs_for(model)["x_img"], device="CUDA").realize()
        names = ("graph_launches", "uploaded_bytes", "device_copies")
        before = np.array(list(map(fake_cuda.count_of, names)))
        model(x_img=x)
        print(*(list(map(fake_cuda.count_of, names)) - before))
        print(*map(fake_cuda.count_of, ("own_contexts", "overlapping_edges")))
    """,
    )
    copies_of_state, edges = 2, with_state.manifest()["stats"]["kernels"] - 1
    assert list(map(int, output.split())) == [1, 0, copies_of_state, 0, edges]


@pytest.mark.xdist_group("cuda")
@pytest.mark.parametrize("first", ["model.tensors(inputs)", "import tinygrad; tinygrad.Device['CUDA']"])
def test_tinygrad_may_come_after_the_load(with_state, first):
    """If it opens the GPU by itself, it does so in a context of its own."""
    code = f"""
        import sys, scons_tinygrad
        from support import graphs
        model = scons_tinygrad.load("m_tinygrad.pkl")
        inputs = graphs.inputs_for(model)
        graphs.assert_follows_state(model, "m.onnx")
        assert "tinygrad" not in sys.modules
        {first}
        from tinygrad import Tensor
        results = model.tensors({{name: Tensor(array, device="CUDA") for name, array in inputs.items()}})
        graphs.assert_close({{name: y.numpy() for name, y in results.items()}}, graphs.reference("m.onnx", inputs))
    """
    fake_cuda.run(with_state, code)


def test_a_warp_uploads_only_what_it_reads(project):
    project.declare("env.DrivingWarp('w.pkl', camera=(192, 120), size=(32, 16), frame_skip=0)")
    project.scons("profile=cuda", env=fake_cuda.variables())
    fake_cuda.run(
        project,
        """
        import numpy as np, scons_tinygrad
        from scons_tinygrad.formats.frames import frame_of
        from support import fake_cuda, warps
        model, layout = scons_tinygrad.load("w.pkl"), frame_of((192, 120))
        narrow = np.float32([[1, 0, 50], [0, 1, 70], [0, 0, 1]])
        beyond = np.float32([[9, 1, -40], [-1, 9, 30], [0, 0, 1]])
        for seed, matrices in enumerate([(narrow, beyond), (beyond, narrow), (narrow, narrow)]):
            frame, planes = warps.frame(seed, (192, 120), layout.stride, layout.uv_offset, layout.size)
            pinned = model.buffer("frame")
            pinned[:] = frame
            before = 0 if fake_cuda.is_real() else fake_cuda.count_of("uploaded_bytes")
            found = model(frame=pinned, M=matrices[0], big_frame=frame.repeat(2)[::2], big_M=matrices[1])
            for name, matrix in zip(("new_queue", "new_big_queue"), matrices):
                np.testing.assert_array_equal(found[name], warps.driving(planes, matrix, (32, 16)))
        assert fake_cuda.is_real() or fake_cuda.count_of("uploaded_bytes") - before < 2 * 1.5 * (32 + 12) * (16 + 12)
    """,
    )


def test_large_frames_are_staged_by_several_threads(project):
    project.declare("env.LumaWarp('w.pkl', camera=(1928, 1208), size=(64, 40))")
    project.scons("profile=cuda", env=fake_cuda.variables())
    fake_cuda.run(
        project,
        """
        import numpy as np, scons_tinygrad, threading
        from scons_tinygrad.formats.frames import frame_of
        from support import warps
        model, layout = scons_tinygrad.load("w.pkl", threads=3), frame_of((1928, 1208))
        matrix = np.float32([[30, 0, 0], [1, 29, 0], [0, 0, 1]])
        for seed in range(2):
            frame, planes = warps.frame(seed, (1928, 1208), layout.stride, layout.uv_offset, layout.size)
            expected = warps.sample(planes[0], matrix, (64, 40))
            np.testing.assert_array_equal(model(frame=frame, M=matrix)["luma"].reshape(40, 64), expected)
        assert threading.active_count() > 1
    """,
    )


def test_the_rectangles_hold_every_pixel_that_a_warp_reads():
    random, layout, cut = np.random.default_rng(0), frame_of((96, 64), {"stride": 112}), 0
    warp = warps.Warp(layout, 24, 12, frame_skip=0)
    frame, _ = exact_warps.frame(0, (96, 64), layout.stride, layout.uv_offset, layout.size)
    for _ in range(300):
        matrix = np.eye(3) + random.normal(size=(3, 3)) * [[1, 1, 60], [1, 1, 40], [0.02, 0.02, 0.3]] * random.choice(
            [0.3, 1, 50]
        )
        matrix = np.float32(matrix * random.choice([1, -1, 1e-20, 1e20]))
        matrix[1:, 0] *= random.choice([0, 1])  # level rows, of which some are passed over
        kept = np.full_like(frame, exact_warps.PADDING)
        for part in frames.rectangles_read(warp, matrix):
            part.copy(kept, frame)
        luma, chroma = (rows.reshape(-1, layout.stride)[:, :96] for rows in np.split(kept, [layout.uv_offset]))
        assert exact_warps.PADDING not in exact_warps.driving((luma, chroma[:, ::2], chroma[:, 1::2]), matrix, (24, 12))
        cut += exact_warps.PADDING in luma
    assert cut > 100
    for odd in (np.nan, np.inf, 0):
        assert frames.rectangles_read(warp, np.float32([[1, 0, 0], [0, 1, 0], [0, 0, odd]]))[0].is_read.sum() == 64


def test_native_and_cross_builds_give_the_same_kernels(project):
    project.declare(MODEL, m=graphs.dense()).scons("profile=cuda", env=fake_cuda.variables())
    native = unpacked(project)
    project.scons(f"profile=cross-cuda:{fake_cuda.arch()}", env=fake_cuda.variables())
    assert unpacked(project) == native and native[0]
    fake_cuda.run(project, LOADED + "        graphs.assert_matches(model, 'm.onnx')")


@only_fake
def test_a_faulty_driver_is_found_out_before_the_first_frame(project):
    project.declare(MODEL + "; env.ModelLibrary('m.onnx', shared=True)", m=graphs.dense())
    project.scons("profile=cuda", env=fake_cuda.variables())
    for artifact in ("m_tinygrad.pkl", "libm.so"):
        project.command("bench", artifact, "--runs", 1, env=fake_cuda.variables())
        faulty = fake_cuda.variables() | {"FAKE_CUDA_IS_FAULTY": 1}
        assert "its test vectors fail" in project.command("bench", artifact, env=faulty, status=1)


def test_an_orin_gets_ptx_that_jetpack_5_reads_and_machine_code(project):
    needs.ptxas()
    project.declare(MODEL, m=graphs.with_state()).scons("profile=cross-cuda")
    texts, machine_code = unpacked(project)
    assert {float(re.search(r"\.version (\S+)", text)[1]) <= 7.4 for text in texts} == {True}
    assert len(machine_code) == len(set(texts)) and "ptxas" in project.manifest()["compiler"]
    assert project.manifest()["verification"]["checked_on_host"]


def test_a_gpu_that_the_assembler_does_not_know_gets_ptx(project):
    if "'sm_110'" in project.run(needs.ptxas(), "--help").output:
        pytest.skip("needs a ptxas of CUDA 12")
    project.declare(MODEL + "; env.ModelLibrary('m.onnx')", m=graphs.dense()).scons("profile=cross-cuda:sm_110")
    texts, machine_code = unpacked(project)
    assert texts and not machine_code
    assert all(project.manifest(name)["verification"]["checked_on_host"] for name in ("m_tinygrad.pkl", "libm.a"))


@only_fake
def test_a_driver_that_only_the_systems_loader_finds(project):
    """As in JetPack 7.2's containers. The loader has read the variable before the hook hides it from tinygrad."""
    env = fake_cuda.variables() | project.declare(MODEL, m=graphs.dense()).hook("""
        import os, sys
        if "SCons" not in sys.orig_argv:
            del os.environ["LD_LIBRARY_PATH"]
    """)
    project.scons("profile=cuda", env=env)
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env=env).startswith("ok")


@only_fake
def test_the_peak_bandwidth_of_a_card_and_of_an_orin(with_state):
    code = """
        import ctypes, pathlib, pytest
        from scons_tinygrad.formats import manifest
        from scons_tinygrad.runtime import costs
        built, fake = manifest.read(pathlib.Path("m_tinygrad.pkl")), ctypes.CDLL("libcuda.so.1")
        assert costs.peaks_for(built).traffic == pytest.approx(3.35e12, rel=0.01)  # as an H100's data sheet says
        # An Orin NX says that it is integrated, with 918 MHz and 64 bits, which would be 14.7 GB/s.
        attributes = (ctypes.c_int * 256).in_dll(fake, "attributes")
        attributes[18], attributes[36], attributes[37] = 1, 918000, 64
        ctypes.c_double.in_dll(fake, "bytes_per_second").value = 102.4e9
        assert costs.peaks_for(built).traffic == pytest.approx(102.4e9)
        assert costs.peaks_for(built).flops
        built.verification["precision"].clear()  # as with no reference, when the kernels may be of any precision
        assert not costs.peaks_for(built).flops
    """
    fake_cuda.run(with_state, code)


def test_an_older_gpu_and_optimize_0_keep_the_kernels_of_tinygrad(project):
    for arguments in ("profile='cross-cuda:sm_75'", "profile='cross-cuda', TINYGRAD_OPTIMIZE=0, precision='fp16'"):
        project.declare(f"env.TinygradModel('m.onnx', {arguments})", m=graphs.with_state()).scons()
        assert project.manifest()["stats"]["c_kernels"] == 0 and not project.manifest()["verification"]["unchecked"]
    assert project.manifest()["verification"]["precision"]["y"] == "fp16"


def test_tuning_records_tiles_that_a_cross_build_then_uses(project):
    graph = graphs.Graph()
    graph.output(graph.op("MatMul", graph.input((40, 64)), graph.weights(64, 48)))
    project.declare(MODEL, m=graph.model()).scons("profile=cuda", env=fake_cuda.variables() | {"TINYGRAD_TUNE": 1})
    record, tuned = json.loads((project / "tuning.json").read_text()), unpacked(project)
    ((name, entry),) = record["artifacts"]["m_tinygrad.pkl"][f"CUDA:{fake_cuda.arch()}"].items()
    assert (name, entry["beam"], len(entry["tile"])) == ("matmul32_40_48_64", 1, 4)
    project.scons(f"profile=cross-cuda:{fake_cuda.arch()}", env=fake_cuda.variables())
    assert unpacked(project) == tuned
    entry["tile"] = [7, 7, 7, 7]  # as another release might write
    (project / "tuning.json").write_text(json.dumps(record))
    project.scons(f"profile=cross-cuda:{fake_cuda.arch()}", env=fake_cuda.variables())
    assert project.manifest()["verification"]["errors"]["y0"] < 1e-6
