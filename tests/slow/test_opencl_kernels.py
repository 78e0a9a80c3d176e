"""Our OpenCL kernels for each family of GPUs: emulated, on this machine's driver, and under tools that check them."""

import json
import subprocess
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from scons_tinygrad.backends.gpu.opencl import sources
from scons_tinygrad.families import FAMILIES
from support import (
    control_flow,
    decoders,
    emulation,
    gpu_networks,
    graphs,
    needs,
    opencl,
    policies,
    random_graphs,
    ranged_cases,
    small_weights,
    warps,
)
from support.texts import model_of


def everything(dtype):
    network = gpu_networks.Halves(dtype)
    for part in (gpu_networks.convolutions, gpu_networks.windows, gpu_networks.attention, gpu_networks.rows):
        part(network)
    return network.model()


def build_with_drawn_tiles(builder, model, family, seed=0, **options):
    with emulation.drawn_tiles(seed, chosen := {}):
        builder.build(model, profile=f"cross-opencl:{family}", **options)
    return chosen


def assert_right_on_the_driver(builder, project, tolerance=1e-4, env=None):
    artifact, model = (str(builder / name) for name in ("m_tinygrad.pkl", "m.onnx"))
    code = f"graphs.assert_matches(scons_tinygrad.load({artifact!r}), {model!r}, {tolerance})"
    assert opencl.run(project, code, env) == ""


@pytest.mark.parametrize("family", FAMILIES)
def test_random_products_and_windows_with_any_tiles(builder, family):
    for seed in range(2):
        model = random_graphs.of(random_graphs.KINDS[:3], 24, 10 * len(family) + seed)
        with emulation.drawn_tiles(seed):
            emulated = emulation.emulated(builder, model, family, "cross-opencl")
        graphs.assert_matches(emulated, builder / "m.onnx")


@pytest.mark.parametrize(("family", "precision"), [("adreno", "fp16"), ("mali", None)])
def test_any_tiles_on_the_driver(builder, project, family, precision):
    chosen = build_with_drawn_tiles(builder, everything(np.float32), family, precision=precision)
    assert any(len(tile) == 4 and tile[2] > 1 for tile in chosen.values())  # some split their depth
    assert bool(builder.manifest()["stats"]["image_reads"]) == (family == "adreno")
    assert_right_on_the_driver(builder, project, 1e-2 if precision else 1e-4)


def test_no_kernel_has_a_race_or_leaves_its_buffers(builder, project):
    """Oclgrind interprets the kernels, and reports what the specification leaves undefined."""
    text = """(float[1,8,6,5] x, float[3,160] rows) => (y, z) {
        y = MaxPool<kernel_shape=[2,2], pads=[1,1,0,0]>(Conv<pads=[1,1,1,1]>(Relu(Conv(x, first)), second))
        z = CumSum(Softmax(MatMul(rows, w)), 1) }"""
    model = control_flow.with_weights(text, first=(12, 8, 1, 1), second=(6, 12, 3, 3), w=(160, 70))
    build_with_drawn_tiles(builder, model, "adreno")
    driver = needs.present(next(Path("/usr/lib/oclgrind").glob("liboclgrind-rt.so"), None), "oclgrind")
    env = {"OPENCL_PATH": driver, "OCLGRIND_DATA_RACES": 1, "OCLGRIND_CHECK_API": 1, "OCLGRIND_NUM_THREADS": 1}
    assert_right_on_the_driver(builder, project, env=env)


@pytest.mark.parametrize("extensions", ["-all", "-all,+cl_khr_fp16"])
def test_the_kernels_are_plain_opencl_with_no_extension(project, extensions):
    line = "env.TinygradModel('m.onnx', profile='null:cross-opencl:adreno', precision='fp16', TINYGRAD_DUMP='dump')"
    project.declare(line, m=everything(np.float16)).scons()
    kernels = [path.read_text() for path in project.path.glob("dump/*/kernels/*.c")]
    assert len(kernels) > 20
    for number, text in enumerate(kernels):
        (project / f"{number}.cl").write_text(sources.PRELUDE + text.replace("#pragma prelude", ""))
    checking = (
        "-cl-std=CL1.2",
        "-fsyntax-only",
        "-Werror",
        "-pedantic",
        "-Wno-parentheses",
        "-DIMAGES=1",
        "-target",
        "spir64",
    )
    command = [needs.program("clang-19"), *checking, "-Xclang", f"-cl-ext={extensions}", *project.path.glob("*.cl")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not result.returncode, result.stderr[:3000]


def test_maps_that_share_a_launch_keep_to_the_arguments_that_any_device_takes(builder):
    slices = [f"Slice(t, [{start}], [{start + 8}])" for start in range(1, 73)]
    sums = "\n".join(f"{name} = Sum({', '.join(slices[place::4])})" for place, name in enumerate("abcd"))
    model = model_of(f"(float[80] x) => (a, b, c, d) {{ t = Softmax(x)\n{sums} }}")
    with mock.patch.object(sources, "encoded", wraps=sources.encoded) as encoded:
        builder.build(model, profile="cross-opencl")
    launches = encoded.call_args.args[0].launches
    assert 64 < max(sum(1 + own.has_start for own in launch.arguments) for launch in launches) <= 128


def test_quotients_and_roots_are_exact_with_a_driver_that_is_as_far_off_as_it_may_be(project):
    """The prelude's own first guesses are moved by two units of the last place."""
    cl, device = needs.opencl()
    prelude = sources.PRELUDE.replace("guess = dividend / divisor", "guess = OFF(dividend / divisor)")
    prelude = prelude.replace("guess = sqrt(x)", "guess = OFF(sqrt(x))")
    source = f"""#define OFF(x) as_float(as_int(x) + (int)get_global_id(0) % 5 - 2)\n{prelude}
        kernel void both(global float *a, global float *b) {{
            int i = get_global_id(0); float x = a[i];
            a[i] = quotient_of(x * b[i], b[i]); b[i] = root_of_f32(x * x); }}"""
    assert source.count("= OFF(") == 2
    first, second = np.random.default_rng(0).integers(1, 4096, (2, 5000)).astype("f") * np.float32([[2**-20], [8]])
    queue = cl.CommandQueue(context := cl.Context([device]))
    buffers = [cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=own) for own in (first, second)]
    cl.Kernel(cl.Program(context, source).build(cache_dir=False), "both")(queue, first.shape, None, *buffers)
    for buffer in buffers:
        cl.enqueue_copy(queue, second, buffer)
        np.testing.assert_array_equal(second, first)


@pytest.mark.parametrize("name", ranged_cases.CASES)
def test_every_size_of_a_range(builder, name):
    model, shapes = ranged_cases.model_and_shapes(name)
    emulated = emulation.emulated(builder, model, "adreno", "cross-opencl", shapes=shapes)
    ranged_cases.assert_right_at_any_size(emulated, builder / "m.onnx", shapes, rounds=4)


def test_a_decoder_entries_and_a_loop_on_the_driver(project):
    lines = f"""
        env["TINYGRAD_PROFILES"] = {{"p": {{"base": "cross-opencl:adreno", "platform": "x86_64-linux"}}}}
        env.TinygradModel("lm.onnx", shapes={decoders.shapes()}, state={decoders.STATE})
        env.TinygradModel("loop.onnx")
        {policies.declaration("ModelLibrary('m'", "shared=True")}
    """
    models = {"lm": decoders.plain(), "loop": control_flow.settling(), "see": policies.encoder()}
    project.declare(lines, **models, act=policies.denoiser()).scons("profile=p", "-j2")
    code = """
        from support import decoders, policies
        decoders.assert_follows(scons_tinygrad.load("lm_tinygrad.pkl"), "lm.onnx")
        policies.assert_follows(scons_tinygrad.load("libm.so"), pathlib.Path())
        loop = scons_tinygrad.load("loop_tinygrad.pkl")
        for seed in range(4):
            graphs.assert_matches(loop, "loop.onnx", seed=seed)
    """
    assert opencl.run(project, code) == ""


def test_small_weights_are_right_and_stay_small(builder):
    known = small_weights.Known()
    for write in small_weights.FAMILIES.values():
        write(known)
    emulated = emulation.emulated(builder, known.model(), "adreno", "cross-opencl")
    graphs.assert_close(emulated(known.feeds), known.expected, 1e-5)
    builder.build(small_weights.tied("MatMulNBits").model(), profile="cross-opencl")
    assert builder.manifest()["stats"]["memory_bytes"] < 1000 * 256


def test_a_warp_on_the_driver_takes_the_pixels_that_numpy_does(project):
    project.declare("env.LumaWarp('w.pkl', camera=(70, 46), layout='packed', size=(39, 21))")
    project.scons("profile=cross-opencl:mali")
    (frame, planes), matrix = warps.frame(0, (70, 46), 70, 70 * 46, 70 * 69), [[3, 0, 1], [0, 3, 3], [0, 0, 6]]
    frame.tofile(project / "frame")
    code = f"print(scons_tinygrad.load('w.pkl')(frame=np.fromfile('frame', 'u1'), M={matrix})['luma'].tolist())"
    expected = warps.sample(planes[0], np.float32(matrix), (39, 21), None)
    assert json.loads(opencl.run(project, code)) == [expected.ravel().tolist()]


def test_a_family_with_no_float64_refuses_it(builder):
    model = model_of("(double[4] x) => (y) { y = Sqrt(x) }")
    assert "computes in float64, which Mali GPUs lack" in builder.refusal(model, profile="cross-opencl:mali")


def test_a_thneed_for_an_adreno_reads_images_over_its_buffers(project):
    needs.opencl()
    project.declare("env.Thneed('m.onnx', profile='cross-opencl:adreno')", m=graphs.dense()).scons()
    assert project.manifest("m.thneed")["stats"]["image_reads"]
    assert opencl.run(project, "graphs.assert_matches(scons_tinygrad.load('m.thneed'), 'm.onnx')") == ""
    with_a_faulty_compiler = """
        import pyopencl, pytest
        start = pyopencl.Program.__init__
        pyopencl.Program.__init__ = lambda own, context, text: start(own, context, text.replace("mad(a", "mad(2 * a"))
        with pytest.raises(scons_tinygrad.Error, match="its test vectors fail"):
            scons_tinygrad.load("m.thneed")
    """
    opencl.run(project, with_a_faulty_compiler)
