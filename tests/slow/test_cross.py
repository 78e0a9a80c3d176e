"""Cross-builds, run on whatever can stand in for their targets."""

import json
import re
import sys
import tarfile

import numpy as np
import pytest

from benchmarks.harness import REAL_MODELS, SHAPES
from scons_tinygrad.host import cpu
from support import devices, fake_cuda, graphs, needs, random_graphs
from support.devices import on_arm64

SMALL = """
built = env.TinygradModel('m.onnx') + env.DrivingWarp('w.pkl', camera=(32, 16), size=(8, 4), frame_skip=1)
built += env.LumaWarp('luma.pkl', camera=(32, 16), size=(8, 4), border=16)
"""
ADRENO = needs.ROOT / "tests/support/adreno.py"
not_on_arm = pytest.mark.skipif(cpu.machine() == "arm64", reason="needs a host that is not arm64")


@not_on_arm
def test_an_arm64_bundle_runs_under_qemu_with_no_compiler(project):
    body = SMALL + "built += env.TinygradModel('kernels.onnx')\nenv.TinygradBundle('robot.tar', built)"
    project.declare(body, m=graphs.small_vision(), kernels=random_graphs.of(random_graphs.KINDS, 16, 9)).scons(
        "-j2", "profile=cross-arm64"
    )
    assert "built for arm64,generic, and this machine is x86_64" in project.command(
        "verify", "m_tinygrad.pkl", status=1
    )
    checked = project.manifest()["verification"]
    assert (checked["checked_on_host"], checked["checked_on_target"]) == (True, False)
    project.command("install", "robot.tar", "robot")
    verify = ("robot/current", "-m", "scons_tinygrad.cli", "verify")
    assert on_arm64(project, *verify, "robot/current/", "--record", "--threads", "3").count("ok  ") == 4
    assert project.manifest("robot/current/m_tinygrad.pkl")["verification"]["checked_on_target"]
    code = """if True:
        import numpy as np, scons_tinygrad
        from tinygrad import Tensor
        model = scons_tinygrad.load("robot/current/luma.pkl")
        frame = np.arange(model.inputs["frame"].shape[0]).astype(np.uint8)
        shared = Tensor.from_blob(frame.ctypes.data, frame.shape, dtype="uint8", device="CPU")
        print(model(frame=shared, M=np.eye(3, dtype=np.float32))["luma"][0, 6:10].tolist())
    """
    assert on_arm64(project, "robot/current", "-c", code).endswith("[6, 7, 128, 129]\n")


# What each board's kernel lists in /proc/cpuinfo, less the features that no compiler uses unasked.
ARMV8_2 = "asimd atomics asimdhp asimdrdm lrcpc asimddp"
BOARDS = {
    "Snapdragon 845": "asimd atomics asimdhp",
    "Raspberry Pi 4": "asimd",
    "Raspberry Pi 5": ARMV8_2,
    "Jetson Nano": "asimd",
    "Jetson Xavier, JetPack 4": "asimd atomics asimdhp",
    "Jetson Xavier, JetPack 5": "asimd atomics asimdhp asimdrdm",
    "Jetson Orin": ARMV8_2,
    "RK3588": ARMV8_2,
}


def test_each_board_in_the_docs_gets_what_its_kernel_reports(project):
    rows = re.findall(
        r"^\| (.+?) \| `(cross-arm64:.+?)` \|", (needs.ROOT / "docs/reference/profiles.md").read_text(), re.M
    )
    profiles = {board: profile for boards, profile in rows for board in boards.split("; ")}
    assert profiles.keys() == BOARDS.keys()
    body = "for n, p in enumerate({}): env.LumaWarp(f'{{n}}.pkl', camera=(32, 16), size=(8, 4), profile=p)"
    names = sorted(set(profiles.values()))
    project.declare(body.format(names)).scons("-j2")
    for board, profile in profiles.items():
        features = project.manifest(f"{names.index(profile)}.pkl")["target"]["cpu_features"]
        assert set(features) == set(BOARDS[board].split()), board


@not_on_arm
def test_a_later_arm64_generation_runs_only_where_it_can(project):
    project.declare("env.TinygradBundle('robot.tar', env.TinygradModel('m.onnx'))", m=graphs.small_vision())
    project.scons("profile=cross-arm64:generic+lse+fp16")
    project.command("install", "robot.tar", "robot")
    verify = ("robot/current", "-m", "scons_tinygrad.cli", "verify", "robot/current/")
    assert "ok  " in on_arm64(project, *verify, processor="cortex-a76")
    assert "lacks asimdhp, atomics" in on_arm64(project, *verify, status=1)


@not_on_arm
@needs.emulated_real_models
def test_real_models_and_warps_under_qemu(project):
    body = (
        "built = env.TinygradModel('a.onnx') + env.TinygradModel('b.onnx') + env.DrivingWarp('w.pkl', camera=(1928, "
        "1208))\n"
    )
    body += "env.TinygradBundle('robot.tar', built + env.LumaWarp('luma.pkl', camera=(1928, 1208)))"
    project.declare(
        body, a=needs.shared_model("openpilot_0.8.9_dmonitoring_model"), b=needs.shared_model("yunet_n_320_320")
    )
    project.scons("-j2", "profile=cross-arm64")
    project.command("install", "robot.tar", "robot")
    assert on_arm64(project, "robot/current", "-m", "scons_tinygrad.cli", "verify", "robot/current/").count("ok  ") == 4


def test_qcom_on_its_real_runtime(project):
    needs.package("tinymesa")
    project.declare(SMALL, m=graphs.small_vision()).scons("-j2", "profile=cross-qcom")
    assert project.manifest()["stats"]["image_reads"] > 0 == project.manifest("w.pkl")["stats"]["image_reads"]
    env = {"PATH": "", **project.hook("import sys; sys.modules['tinymesa'] = None")}
    assert project.run(sys.executable, ADRENO, "verify", ".", env=env).output.count("ok  ") == 3
    output = project.run(sys.executable, ADRENO, "verify", "w.pkl", env={"CHIP_ID": "06050001"}, status=1).output
    assert "built for QCOM a630, and this GPU is a650" in output

    def widths():
        kernels = json.loads(project.run(sys.executable, ADRENO, "profile", "luma.pkl", "--runs", 1, "--json").output)[
            "kernels"
        ]
        return [kernel["local_size"][0] for kernel in kernels]

    assert widths() != [4]
    project.run(sys.executable, ADRENO, "workgroups", "luma.pkl", env=env | {"TIME_ONLY": 1})
    assert project.scons("profile=cross-qcom").compiles == ["luma.pkl [cross-qcom]: tuning changed"]
    assert widths() == [4]
    assert project.run(sys.executable, ADRENO, "verify", "luma.pkl").output.startswith("ok")


@not_on_arm
def test_zero_copy_frames_on_qcom_need_no_compiler(project):
    """Mapping a frame runs a helper on the arm64 CPU, which tinygrad would compile there."""
    needs.package("tinymesa")
    project.declare("env.TinygradBundle('robot.tar', env.LumaWarp('luma.pkl', camera=(32, 16), size=(8, 4)))").scons(
        "profile=cross-qcom"
    )
    project.command("install", "robot.tar", "robot")
    code = f"""if True:
        import runpy, numpy as np, scons_tinygrad
        from tinygrad import Tensor
        runpy.run_path({str(ADRENO)!r})["install"]()
        model = scons_tinygrad.load("robot/current/luma.pkl")
        frame = np.arange(model.inputs["frame"].shape[0]).astype(np.uint8)
        shared = Tensor.from_blob(frame.ctypes.data, frame.shape, dtype="uint8", device="QCOM")
        print(model(frame=shared, M=np.eye(3, dtype=np.float32))["luma"][0, 6:10].tolist())
    """
    assert on_arm64(project, "robot/current", "-c", code).endswith("[6, 7, 128, 129]\n")


def test_half_precision_models_build_with_images(project):
    needs.package("tinymesa")
    graph = graphs.Graph()
    x = graph.op(
        "Conv",
        graph.input((1, 4, 8, 8), dtype=np.float16),
        *(graph.weights(*shape, dtype=np.float16) for shape in ((4, 4, 3, 3), (4,))),
        pads=[1] * 4,
    )
    graph.output(graph.op("Add", x, graph.op("Conv", x, graph.weights(4, 4, 1, 1, dtype=np.float16))))
    project.declare("env.TinygradModel('m.onnx')", m=graph.model()).scons("profile=cross-qcom")
    assert project.run(sys.executable, ADRENO, "verify", "m_tinygrad.pkl", "--onnx", "m.onnx").output.startswith("ok")


@needs.emulated_real_models
@pytest.mark.parametrize("name", [name for name in REAL_MODELS if name != "minilm"])
def test_real_models_build_for_qcom(project, name):
    needs.package("tinymesa")
    project.declare(f"env.TinygradModel('m.onnx', shapes={SHAPES.get(name)})", m=needs.shared_model(name))
    project.scons("profile=cross-qcom")
    manifest = project.manifest()
    assert manifest["stats"]["image_reads"] > 0 and manifest["verification"]["checked_on_host"]


@needs.tinygrad_checkout
@pytest.mark.parametrize("generation", ["gfx1100", "gfx1200"])
def test_amd_on_tinygrads_emulator(project, generation):
    building, env = devices.amd_emulator(project, generation)
    project.declare(SMALL, m=graphs.small_vision()).scons("-j2", f"profile=cross-amd:{generation}", env=building)
    assert project.command("verify", ".", env=env).count("ok  ") == 3
    other = "gfx1100" if generation != "gfx1100" else "gfx1200"
    assert f"built for AMD {generation}, and this GPU is {other}" in project.command(
        "verify", "w.pkl", env=env | {"DEV": f"MOCKKFD+AMD::{other}"}, status=1
    )


@pytest.mark.parametrize("profile", ["cross-arm64", "cross-cuda:sm_90", "cross-amd", "cross-qcom"])
def test_cross_builds_are_reproducible_and_take_no_gpu_lock(project, profile):
    if profile == "cross-amd":
        needs.llvm_for_amd()
    if profile == "cross-qcom":
        needs.package("tinymesa")
    body = "env.TinygradBundle('robot.tar', env.TinygradModel('m.onnx'))"
    other = project.declare(body, m=graphs.small_vision()).sibling("other")
    project.scons(f"profile={profile}")
    other.scons(f"profile={profile}", env={"TINYGRAD_CACHE": other / "cold"})
    assert "gpu_locked" not in project.event()
    assert (project / "robot.tar").read_bytes() == (other / "robot.tar").read_bytes()
    with tarfile.open(project / "robot.tar") as archive:
        assert {"m_tinygrad.pkl.json", "tinygrad/device.py", "scons_tinygrad/runtime/loader.py"} <= set(
            archive.getnames()
        )


def test_a_gpu_artifact_is_refused_without_its_gpu(project):
    project.declare("env.TinygradModel('m.onnx')", m=graphs.dense()).scons("profile=cross-cuda")
    output = project.command("verify", "m_tinygrad.pkl", env={"CUDA_VISIBLE_DEVICES": ""}, status=1)
    assert "built for CUDA sm_87, and this machine " in output
    assert "has no driver for an NVIDIA GPU" in output or fake_cuda.is_real()


def test_a_clamp_costs_a_convolution_no_more_image_reads_than_a_relu(project):
    def convolutions(activation):
        """Twelve channels are three pixels, an axis short enough for tinygrad to unroll if it seems masked."""
        graph = graphs.Graph()
        x = graph.op("Conv", graph.input((1, 8, 64, 64)), graph.weights(12, 8, 3, 3), graph.weights(12), pads=[1] * 4)
        graph.output(graph.op("Conv", graph.op(activation, x), graph.weights(4, 12, 1, 1)))
        return graph.model()

    body = "env.TinygradModel('a.onnx'); env.TinygradModel('b.onnx')"
    project.declare(body, a=convolutions("HardSwish"), b=convolutions("Relu")).scons("profile=null")
    clamped, plain = (json.loads((project / f"{name}_tinygrad.pkl.report.json").read_text()) for name in "ab")
    assert clamped["image_reads"] == plain["image_reads"]


def test_an_exact_division_takes_no_more_kernels_than_a_product(project):
    def normalised(kind):
        graph = graphs.Graph()
        x = graph.input((4, 50))
        total = graph.op("ReduceSum", x, graph.constant([1]))
        graph.output(graph.op(kind, x, total))
        graph.output(graph.op("Add", x, graph.op(kind, graph.op("ReduceL1", x, graph.constant([1])), total)))
        return graph.model()

    body = "env.TinygradModel('a.onnx'); env.TinygradModel('b.onnx')"
    project.declare(body, a=normalised("Div"), b=normalised("Mul")).scons("profile=null")
    divided, multiplied = (json.loads((project / f"{name}_tinygrad.pkl.report.json").read_text()) for name in "ab")
    assert divided["kernels"] <= multiplied["kernels"]


def instructions(project, profile, graph):
    """The names of those on floats. A kernel's host twin cannot show what the target's compiler made of it."""
    project.declare("env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=0)", m=graph.model()).scons(f"profile={profile}")
    listing = project.python(
        """
        import pathlib, pickle, sys
        from scons_tinygrad.formats import manifest, parts
        artifact = pathlib.Path("m_tinygrad.pkl")
        data = b"".join(path.read_bytes() for path in parts.checked_paths(artifact, manifest.read(artifact)))
        for part in pickle.loads(data).captured.linear.toposort():
            if part.op.name == "SOURCE" and ".entry" in part.arg:
                print(part.arg)
            elif part.op.name == "BINARY" and "qcom" in sys.argv[1]:
                from tinygrad.runtime.support.compiler_mesa import IR3Compiler
                IR3Compiler("a630").disassemble(part.arg)
        """,
        profile,
    )
    return set(re.findall(r"\b([a-z]+)\.(?:[a-z]+\.)?f(?:32)?\b", listing))


@pytest.mark.parametrize(("profile", "comparison"), [("cross-qcom", "cmps"), ("cross-cuda", "setp")])
def test_a_clamp_uses_no_instruction_that_drops_a_nan(project, profile, comparison):
    if profile == "cross-qcom":
        needs.package("tinymesa")
    graph = graphs.Graph()
    x, (low, high) = graph.input((3,)), (graph.constant(bound, np.float32) for bound in (0, 6))
    for clamped in (graph.op("Relu", x), graph.op("Clip", x, low, high), graph.op("Clip", x, "", high)):
        graph.output(clamped)
    found = instructions(project, profile, graph)
    assert comparison in found and not found & {"max", "min"}


def test_mesa_cancels_nothing_and_still_fuses(project):
    needs.package("tinymesa")
    graph = graphs.Graph()
    x = graph.input((3,))
    graph.output(graph.op("Sub", x, x))
    graph.output(graph.op("Mul", x, graph.constant(0, np.float32)))
    graph.output(graph.op("Add", graph.op("Mul", x, x), x))
    assert instructions(project, "cross-qcom", graph) >= {"add", "mul", "mad"}


def test_null_reports_and_enforces_budgets(project):
    project.declare("env.TinygradModel('m.onnx')", m=graphs.small_vision())
    assert "image reads" in project.scons("profile=null").output
    report = json.loads((project / "m_tinygrad.pkl.report.json").read_text())
    assert report["kernels"] >= 3 and report["image_reads"] > 0 and report["memory_bytes"] > 4 * 8 * 8
    assert list(project.artifacts()) == ["m_tinygrad.pkl.report.json"]
    project.declare("env.TinygradModel('m.onnx', budget={'kernels': 2})")
    assert "over its budget of 2" in project.refusal("profile=null:cross-cuda")
