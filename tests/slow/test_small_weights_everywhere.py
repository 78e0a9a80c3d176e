"""bfloat16, floats of 8 bits and quantised blocks, beyond this CPU's pickles."""

import numpy as np
import pytest

from support import devices, fake_cuda, graphs, needs, small_weights
from support.small_weights import FAMILIES, Known


def all_families():
    known = Known()
    for write in FAMILIES.values():
        write(known)
    return known


def assert_script_matches(project, known, run, artifact="m_tinygrad.pkl", tolerance=1e-5):
    np.savez(project / "feeds.npz", **known.feeds)
    model = f"scons_tinygrad.load({artifact!r})"
    run(f"import numpy, scons_tinygrad; numpy.savez('results.npz', **{model}(dict(numpy.load('feeds.npz'))))")
    graphs.assert_close(dict(np.load(project / "results.npz")), known.expected, tolerance)


def check_on_nvidia(project, known, tolerance=1e-5):
    project.declare("env.TinygradModel('m.onnx', profile='cuda')", m=known.model())
    project.scons(env=fake_cuda.variables())
    assert project.manifest()["verification"]["reference"] == "onnxruntime"
    assert_script_matches(project, known, lambda code: fake_cuda.run(project, code), tolerance=tolerance)


def test_on_nvidia(project):
    check_on_nvidia(project, all_families())


def test_on_tensor_cores(project):
    known = Known()
    for write in small_weights.IN_HALVES:
        write(known, np.float16)
    check_on_nvidia(project, known, tolerance=4e-3)
    assert project.manifest()["verification"]["layers_checked"]


def test_blocks_stay_small_where_halves_are_asked_for(builder):
    builder.build(small_weights.tied("MatMulNBits").model(), profile="cross-cuda", precision="fp16")
    assert builder.manifest()["stats"]["memory_bytes"] < 1000 * 256


@pytest.mark.parametrize(("form", "bits"), [("DequantizeLinear", 5.25), ("bfloat16", 16)])
def test_nvidia_stores_a_tied_embedding_once(builder, form, bits):
    builder.build(small_weights.tied(form).model(), profile="cross-cuda")
    assert builder.manifest()["stats"]["memory_bytes"] < 1.5 * 1000 * 256 * bits / 8


def test_a_library_for_arm64(project):
    known = all_families()
    project.declare("env.ModelLibrary('m.onnx', profile='cross-arm64', shared=True)", m=known.model()).scons()
    site = needs.ROOT / "site_scons"
    assert_script_matches(project, known, lambda code: devices.on_arm64(project, site, "-c", code), "libm.so")


def test_tinygrad_widens_them(project):
    known = Known()
    known.blocked_product((3,), 37, 80, zeros="packed", bias=True)
    (indices, places), (table, rows) = (
        known.given(np.array([5, -1])),
        known.dequantized((9, 32), small_weights.INT4, 1, 16),
    )
    known.expect(known.op("Gather", table, indices), rows[places])
    x, values = known.normal(40)
    rounded = known.op("Cast", x, to=small_weights.kind_of(small_weights.BFLOAT))
    w, numbers = known.narrow(40, 8, scale=1e20)
    known.expect(known.op("MatMul", rounded, w), values.astype(small_weights.BFLOAT).astype(float) @ numbers)
    project.declare("env.TinygradModel('m.onnx', profile='cpu', TINYGRAD_OPTIMIZE=0)", m=known.model()).scons()
    assert_script_matches(project, known, project.python)


def test_an_adreno_keeps_the_range_of_bfloat16_without_images(builder):
    needs.package("tinymesa")
    known = Known()
    known.output(known.op("MatMul", known.input((1, 16), dtype=small_weights.BFLOAT), known.narrow(16, 16)[0]))
    assert '"images": False, or accept that with precision="fp16"' in builder.refusal(
        known.model(), profile="cross-qcom"
    )
    builder.build(profile={"base": "cross-qcom", "images": False})
    assert builder.manifest()["verification"]["precision"] == {"y0": "fp32"}
