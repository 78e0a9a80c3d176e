"""Builds with tinygrad's compilers, with OpenCL, and for the stand-ins for GPUs."""

import json
import re
import shutil

import numpy as np
import pytest

from scons_tinygrad.formats import images
from scons_tinygrad.host import toolchain
from support import devices, fake_cuda, graphs, needs, quantised
from support.camera_cases import check_against_opencv, check_luma
from support.faults import miscompiled_as
from support.graphs import Graph, assert_matches
from support.networks import (
    CACHE,
    SELECTION,
    assert_names_the_filter,
    assert_sees_small_scores,
    deep_network,
    picture_network,
    product,
)
from support.texts import model_of


@pytest.mark.parametrize("arguments", ["profile='cpu'", "TINYGRAD_OPTIMIZE=0", "profile='cuda'"])
def test_weights_stay_bytes(project, arguments):
    layers, env = quantised.Layers(0), fake_cuda.variables() if "cuda" in arguments else {}

    def weights(*shape):
        scale = layers.constant(np.full(shape[0], 2.0**-9, np.float32))
        return layers.op("DequantizeLinear", layers.constant(layers.bytes_of(np.int8, shape)), scale, axis=0)

    layers.keep(layers.op("Gemm", layers.floats(1, 500), weights(1000, 500), transB=1))
    layers.keep(layers.op("Conv", layers.stepped(layers.floats(1, 256, 3, 3)), weights(256, 256, 3, 3)))
    layers.keep(layers.op("Gather", weights(2000, 250), layers.op("ArgMax", layers.floats(2, 2000), axis=1)))
    project.declare(f"env.TinygradModel('m.onnx', {arguments})", m=(model := layers.whole())).scons(env=env)
    assert project.manifest()["file"]["size"] < 1.2 * (project / "m.onnx").stat().st_size
    np.savez(project / "x", **quantised.inputs())
    code = "import numpy as n, scons_tinygrad as s; s.load('m_tinygrad.pkl')(**n.load('x.npz'))['y'].tofile('y')"
    project.python(code, env=env)
    np.testing.assert_allclose(np.fromfile(project / "y", np.float32), quantised.exact(model), 1e-6, 1e-4)


def test_a_gpu_gives_the_true_length(project):
    project.declare("env.TinygradModel('m.onnx', profile='cuda')", m=model_of(SELECTION))
    project.scons(env=fake_cuda.variables())
    code = """
        import scons_tinygrad
        model = scons_tinygrad.load("m_tinygrad.pkl")
        shared = model.tensors(x=[0, 0, 0, 0, 0, 7])["kept"].__cuda_array_interface__
        print(shared["shape"], model(x=[0, 2, 0, 3, 0, 0])["kept"].tolist())
    """
    assert project.python(code, env=fake_cuda.variables()).strip() == "(1,) [2.0, 3.0]"


@pytest.mark.parametrize("profile", ["cross-qcom", "cross-arm64"])
def test_a_cross_build_is_verified_with_its_camera(project, profile):
    needs.package("tinymesa")
    line = "env.TinygradModel('m.onnx', images={'x': {'camera': (64, 36), 'format': 'nv12', 'fit': 'letterbox'}})"
    project.declare(line, m=picture_network()).scons(f"profile={profile}")
    assert project.manifest()["verification"]["checked_on_host"]


@pytest.fixture(params=["TINYGRAD_OPTIMIZE=0", "profile='cuda'"])
def run_with_images(request, project):
    env = fake_cuda.variables() if "cuda" in request.param else None

    def run(model, declared, feeds):
        project.declare(f"env.TinygradModel('m.onnx', images={declared}, {request.param})", m=model).scons(env=env)
        np.savez(project / "x.npz", **feeds)
        code = "import numpy as n, scons_tinygrad as s; n.savez('seen', **s.load('m_tinygrad.pkl')(**n.load('x.npz')))"
        project.python(code, env=env)
        return np.load(project / "seen.npz")

    return run


def test_luma_is_opencvs_gray_of_a_yuv_frame(run_with_images):
    check_luma(run_with_images)


def test_each_format_of_a_camera(run_with_images):
    fits = "crop", "warp", "stretch", "letterbox", "warp", "letterbox"
    check_against_opencv(run_with_images, list(zip(images.PIXEL_BYTES, fits)))


@pytest.mark.parametrize("device", ["cuda", "qcom"])
def test_a_call_that_fails_leaves_the_state(project, device):
    profile, prelude = devices.stand_in(device) if device == "qcom" else ("cuda", "")
    variables = fake_cuda.variables() if device == "cuda" else {}
    project.declare("env.TinygradModel('m.onnx')", m=model_of(CACHE)).scons(f"profile={profile}", env=variables)
    code = """if True:
        import scons_tinygrad
        from support import networks
        networks.assert_a_failed_call_leaves_the_cache(scons_tinygrad.load("m_tinygrad.pkl"))
    """
    devices.run(project, prelude + code, env=variables)


def test_a_buffer_that_only_resembles_a_tensor_is_no_fault(project):
    """Each scale is folded into the weights after it, so the tensor that they read is never stored."""
    needs.package("tinymesa")
    graph = Graph()
    features = graph.op("Conv", graph.input((1, 4, 8, 8)), graph.weights(16, 4, 3, 3), pads=[1] * 4)
    graph.output(features)
    for last, settings in (("ArgMax", {"axis": 1}), ("LpNormalization", {"axis": 1}), ("Relu", {})):
        scaled = graph.op("Mul", features, graph.constant(1.1, np.float32))
        graph.output(graph.op(last, graph.op("Conv", scaled, graph.weights(8, 16, 1, 1)), **settings))
    shifted = graph.op("Add", features, graph.constant(0.1, np.float32))
    graph.output(graph.op("Softmax", graph.op("GlobalAveragePool", shifted), axis=1))
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons("profile=cross-qcom")
    assert project.manifest()["verification"]["layers_checked"] >= 5


@pytest.mark.parametrize(
    ("name", "profile"),
    [("m.pkl", "cross-cuda"), ("m.pkl", "cross-qcom"), ("libm.so", "cross-cuda"), ("libm.so", "cuda")],
)
def test_a_filter_that_is_3_percent_off_is_found_where_it_is(project, name, profile):
    if profile == "cross-qcom":
        needs.package("tinymesa")
    call = "TinygradModel('m.pkl', 'm.onnx'" if name == "m.pkl" else "ModelLibrary('libm.so', 'm.onnx', shared=True"
    body = f"env.{call}, profile={profile!r}, precision={'fp16' if 'cuda' in profile else None!r})"
    model, variables = deep_network(is_quantised=False), fake_cuda.variables() if profile == "cuda" else {}
    fault = miscompiled_as(project, deep_network(is_quantised=False, gain=1.03))
    assert_names_the_filter(project.declare(body, m=model).refusal(env=variables | fault), model)
    project.scons(env=variables)
    assert project.manifest(name)["verification"]["layers_checked"] >= 6


@pytest.mark.parametrize("arguments", ["profile=cpu", "optimize=0", "profile=cuda"])
def test_layers_has_each_tensors_range_and_error(project, arguments):
    env = fake_cuda.variables() if "cuda" in arguments else {}
    model = model_of("""(float[2,8] x) => (float[2,2] y) {
        wide = Mul(x, [300.0])  square = Mul(wide, wide)  root = Sqrt(square)
        y = Loop<body=g (int64 i, bool c, float[2,2] a) => (bool d, float[2,2] b) { d = Identity(c)  b = Sin(a) }>(
            3, , MatMul(Div(root, [300.0]), Transpose(x))) }""")
    body = "env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=ARGUMENTS.get('optimize', 1))"
    project.declare(body, m=model).scons(arguments, env=env)
    np.savez(project / "real.npz", x=np.stack([np.full((2, 8), 0.5), np.full((2, 8), -1)]))
    command = "layers", "m_tinygrad.pkl", "--onnx", "m.onnx", "--inputs", "real.npz"
    found = {row["tensor"]: row for row in json.loads(project.command(*command, "--json", env=env))["layers"]}
    assert (found["wide"]["least"], found["wide"]["most"], found["square"]["most"]) == (-300, 150, 90000)
    assert [name for name, row in found.items() if row["overflows_fp16"]] == ["square"]
    assert found["y"]["stored"] and found["y"]["error"] < 1e-5 and not any(row["wrong"] for row in found.values())
    assert re.search(r"square +Mul +2.25e.04 +9e.04 .* overflows fp16", project.command(*command, env=env))


@pytest.mark.parametrize(("profile", "dtype"), [("cross-cuda", np.float16), ("cross-qcom", np.float32)])
def test_fp16_has_limits_of_its_own_and_the_report_says_what_it_costs(project, profile, dtype):
    if profile == "cross-qcom":
        needs.package("tinymesa")
    body = "env.TinygradReport('report.html', env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0))"
    project.declare(body, m=product(dtype))
    assert "differs in" in project.refusal(f"profile={profile}", env=miscompiled_as(project, product(dtype, 1.05)))
    project.scons(f"profile={profile}")
    checked = project.manifest()["verification"]
    # Rounding to eleven bits moves a sum by about that share of its size.
    assert checked["precision"] == {"y0": "fp16"} and 2**-14 < checked["fp16_cost"]["y0"] < 2**-9
    assert (
        f"{checked['fp16_cost']['y0']:.3%}" in (project / "report.html").read_text().partition("What rounding costs")[2]
    )


def test_scores_near_zero_are_seen_beside_large_boxes_on_an_adreno(builder):
    needs.package("tinymesa")
    assert_sees_small_scores(builder, "cross-qcom")


@pytest.mark.parametrize("profile", ["cpu", "cpu-llvm"])
@pytest.mark.parametrize("optimize", [0, 1])
def test_the_kernels_are_all_ours_or_all_tinygrads(project, profile, optimize):
    if profile == "cpu-llvm":
        needs.llvm()
    project.declare(f"env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE={optimize})", m=graphs.small_vision())
    project.scons(f"profile={profile}")
    assert_matches(project.load(), project / "m.onnx")
    stats = project.manifest()["stats"]
    assert stats["c_kernels"] == stats["kernels"] * optimize


@pytest.mark.parametrize("version", ["0.12.0", "0.13.0"])
def test_older_tinygrads(project, version):
    root = needs.test_tool(f"tinygrad-{version}")
    project.declare(
        "env.TinygradModel('m.onnx'); env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))", m=graphs.small_vision()
    )
    env = {"TINYGRAD_ROOT": root, "TINYGRAD_OPTIMIZE": 0}
    project.scons("-j2", env=env)
    assert not any(project.manifest(name)["stats"]["c_kernels"] for name in ("m_tinygrad.pkl", "w.pkl"))
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env={"PYTHONPATH": root}).startswith("ok")
    has_extras = version != "0.12.0"
    timed = project.command("profile", "w.pkl", "--runs", 1, env={"PYTHONPATH": root}, status=int(not has_extras))
    assert ("total" if has_extras else "does not show its kernels. Try `bench`") in timed
    assert project.command("bench", "w.pkl", "--runs", 1, env={"PYTHONPATH": root})
    assert f"built with tinygrad {version}" in project.command("verify", "w.pkl", status=1)
    assert f"profile cross-cuda does not work with tinygrad {version}" in project.refusal("profile=cross-cuda", env=env)


def test_opencl(project):
    needs.opencl()
    project.declare(
        "env.TinygradModel('m.onnx'); env.LumaWarp('w.pkl', camera=(64, 48), size=(16, 8))", m=graphs.small_vision()
    )
    project.scons("profile=opencl")
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")
    assert project.manifest()["target"]["device"] == "CL"


def test_a_libllvm_with_no_version_in_its_name_is_asked(tmp_path):
    (tmp_path / "libLLVM.so").symlink_to(needs.llvm())
    assert toolchain.llvm_version(tmp_path / "libLLVM.so") == toolchain.llvm_version(needs.llvm()) >= 18


def test_the_usb_gpu_is_found_by_id_and_waited_for(project):
    project.declare("env.TinygradModel('m.onnx', profile='usbgpu', optional=True)", m=graphs.dense())
    assert "no USB GPU is plugged in" in project.scons(env=project.hook(devices.usb(project, "1002", "744c"))).output
    # The CPU stands in for the GPU. As on the real one, a process takes tinygrad's lock, and then gets one try.
    late_link = """
import functools, sys
if any(word.startswith("scons_tinygrad.") for word in sys.orig_argv):
    from tinygrad.runtime import ops_cpu
    from tinygrad.runtime.support.system import System
    construct = ops_cpu.CPUDevice.__init__
    @functools.cache
    def is_up():
        System.flock_acquire("am_usb.lock")
        with open("attempts", "a") as attempts:
            return attempts.write("x") and attempts.tell() > {failures}
    def over_usb(*arguments):
        if not is_up():
            raise RuntimeError("the link is down")
        construct(*arguments)
    ops_cpu.CPUDevice.__init__ = over_usb
if "scons_tinygrad.worker" in sys.orig_argv:
    from scons_tinygrad.backends.tinygrad import session
    session.USB_LINK_SECONDS = {seconds}
"""
    project.declare(
        "env['TINYGRAD_PROFILES'] = {'cpu': {'base': 'cpu', 'interface': 'USB', 'optimize': False}}\n"
        "env.TinygradModel('m.onnx')"
    )

    def link(**when):
        (project / "attempts").unlink(missing_ok=True)
        return project.hook(devices.usb(project, "add1", "0001") + late_link.format(**when)) | {"TMPDIR": project.path}

    output = project.refusal(env=link(failures=1000, seconds=1))
    assert "(the link is down), after 1 s. Check the GPU's power and cable" in output and not project.artifacts()
    project.scons(env=link(failures=2, seconds=200))
    graphs.assert_matches(project.load(), project / "m.onnx")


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
    width = 4 if entry.get("opts") == [["UPCAST", 0, 2]] else 2  # timing decides what the search found
    entry["opts"] = [["UPCAST", 0, width]]
    record.write_text(json.dumps(document))
    assert project.scons().compiles == ["m_tinygrad.pkl [cpu]: tuning changed"]
    assert project.manifest()["kernels"][0]["name"] == f"r_{16 // width}_{width}_8"
    graphs.assert_matches(project.load(), project / "m.onnx")
