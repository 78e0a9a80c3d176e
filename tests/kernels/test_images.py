"""`images=`: from a camera's bytes to a model's input, beside OpenCV."""

import contextlib
import itertools
import re

import numpy as np
import pytest

from scons_tinygrad import Error
from scons_tinygrad.compiler.frontend import images as frontend
from scons_tinygrad.compiler.ir.graph import Graph as IrGraph
from scons_tinygrad.compiler.ir.graph import Value
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.formats import images
from scons_tinygrad.verify.image_reference import pictures_of
from support import cameras, graphs
from support.camera_cases import FITS, LEVELS, TILTED, check_against_opencv, check_luma, random_settings
from support.networks import picture_network


@pytest.fixture
def run(builder):
    return lambda model, declared, feeds: builder.build(model, images=declared)(feeds)


def test_every_format_and_fit(run):
    check_against_opencv(run, list(itertools.product(images.PIXEL_BYTES, FITS)))


def test_luma_is_opencvs_gray_of_a_yuv_frame(run):
    check_luma(run)


@pytest.mark.parametrize("seed", range(60))
def test_the_compiler_and_the_reference_agree(seed):
    """Also at sizes of a pixel or two, and in the colours that OpenCV lacks."""
    random = np.random.default_rng(seed)
    form, fit = str(random.choice(list(images.PIXEL_BYTES))), str(random.choice(FITS))
    settings, size = random_settings(random, form, fit)
    if seed % 3 == 0:
        settings, size = settings | {"camera": (2, 2), "layout": "packed"}, (1 + seed % 2, 1 + seed % 5)
    if form in images.YUV_FORMATS:
        settings["yuv"] = str(random.choice(["bt709", "bt2020", "bt601-full", "bt709-full"]))
    taken = Value((1, 1 if settings["channels"] in ("gray", "luma") else 3, *size[::-1]), np.dtype(np.float32))
    fed = frontend.fed({"x": taken}, {"x": images.checked(settings)})
    feeds = {"x": random.integers(0, 256, fed.inputs["x"].shape, np.uint8), "x_matrix": TILTED}
    found = interpret(IrGraph(fed.inputs, fed.pictures), feeds)["x"]
    np.testing.assert_allclose(
        found, pictures_of(fed.images, feeds)["x"].as_input(), 1e-5, 2e-2 if fit == "warp" else 2e-4
    )


@pytest.mark.parametrize(
    ("yuv", "red"),
    [("bt601", (81, 90, 240)), ("bt709", (63, 102, 240)), ("bt2020", (74, 97, 240)), ("bt601-full", (76, 85, 255))],
)
def test_each_standards_red(yuv, red):
    (y, u, v), settings = red, {"camera": (2, 1), "format": "yuyv", "yuv": yuv}
    fed = frontend.fed({"x": Value((3, 1, 2), np.dtype(np.float32))}, {"x": images.checked(settings)})
    found = interpret(IrGraph(fed.inputs, fed.pictures), {"x": np.uint8([y, u, y, v])})["x"]
    np.testing.assert_allclose(found[:, 0, 0], [255, 0, 0], atol=1.2)


@pytest.mark.parametrize(
    ("shape", "form", "fit"),
    [((1, 3, 3, 10, 12), "bgra", "letterbox"), ((3, 10, 12, 3), "nv12", "stretch"), ((3, 3, 10, 12), "rgba", "warp")],
)
def test_several_cameras_in_one_input(builder, shape, form, fit):
    graph, settings, photograph = graphs.Graph(), {"camera": (34, 22), "format": form, "fit": fit}, cameras.photograph
    graph.output(graph.op("Identity", graph.input(shape, "x")), "y")
    frames = [cameras.encoded(np.roll(photograph((34, 22)), 9 * number, 1), form) for number in range(3)]
    matrices = np.float32([TILTED + np.diag([0, 0, number / 5]) for number in range(3)])
    further = {"x_matrix": matrices} if fit == "warp" else {}
    np.savez(builder / "real.npz", x=frames, **further)
    model = builder.build(graph.model(), images={"x": settings}, inputs="real.npz")
    found = model(x=frames, **further)["y"]
    seen = found.transpose(0, 3, 1, 2) if shape[-1] == 3 else found.reshape(3, 3, 10, 12)
    for picture, frame, matrix in zip(seen, frames, matrices, strict=True):
        np.testing.assert_allclose(picture, cameras.by_opencv(frame, settings, (12, 10), matrix), atol=LEVELS)
    stack = np.stack(frames)
    for same in (stack, stack.reshape(*shape[:-3], -1), stack.tobytes(), [frame.tobytes() for frame in frames]):
        np.testing.assert_array_equal(model(x=same, **further)["y"], found)
    for wrong, complaint in (
        (frames[:2], "has 2 frames, and the model takes 3"),
        (frames[0], f"34x22 {form} from each of 3 cameras has {stack.size}, in shape"),
        ([*frames[:2], frames[2][1:]], "input 'x[2]' has"),
        ([*frames[:2], frames[2].astype(np.int8)], "lists frames that are not bytes"),
    ):
        with pytest.raises(Error, match=re.escape(complaint)):
            model(x=wrong, **further)


def test_a_letterbox_as_its_user_sees_it(builder):
    settings = {"camera": (128, 72), "format": "nv12", "fit": "letterbox", "std": 255}
    frame = cameras.encoded(cameras.photograph((128, 72)), "nv12")
    np.savez(builder / "real.npz", x=[frame, frame[::-1]])
    builder.build(picture_network(), images={"x": settings}, inputs="real.npz")
    model, picture = builder.load(), cameras.by_opencv(frame, settings, (32, 32))[None] / 255
    found = model(x=frame)["y"]
    np.testing.assert_allclose(found, graphs.reference(builder / "m.onnx", {"x": picture})["y"], atol=0.02)
    for same in (frame.ravel(), frame.tobytes(), memoryview(frame), np.asfortranarray(frame)):
        np.testing.assert_array_equal(model(x=same)["y"], found)
    np.testing.assert_allclose(model.inputs["x"].to_camera @ [[0, 32], [7, 25], [1, 1]], [[0, 128], [0, 72], [1, 1]])
    with pytest.raises(
        Error, match=r"has 27648 elements, in shape \(72, 128, 3\), and a frame of 128x72 nv12 has 13824"
    ):
        model(x=np.zeros((72, 128, 3), np.uint8))
    with pytest.raises(Error, match=r"in shape \(128, 108\), and"):
        model(x=frame.T)
    assert "x: 128x72 nv12, letterbox to 32x32 rgb" in builder.command("inspect", "m_tinygrad.pkl")
    assert builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")
    assert "Relu" in builder.command("layers", "m_tinygrad.pkl", "--onnx", "m.onnx")


@pytest.mark.parametrize(("dtype", "mean"), [(np.uint8, 0), (np.int8, 128), (np.float16, 0)])
def test_a_model_that_takes_bytes_or_halves(builder, dtype, mean):
    settings, frame = {"camera": (75, 51), "fit": "warp", "mean": mean}, cameras.photograph((75, 51))
    model = builder.build(picture_network(dtype), images={"x": settings})
    seen = model(x=frame, x_matrix=TILTED)["seen"][0]
    np.testing.assert_allclose(seen + mean, cameras.by_opencv(frame, settings, (32, 32), TILTED), atol=1)
    corner = model(x=frame, x_matrix=np.zeros((3, 3), np.float32))["seen"][0]
    assert (corner.T + mean == frame[0, 0]).all()
    assert builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({}, "it has no 'camera'"),
        ({"camera": (8, 8), "fromat": "rgb"}, "Did you mean 'format'?"),
        ({"camera": (8, 8), "format": "nv21"}, "unknown format 'nv21'"),
        ({"camera": (8, 7), "format": "nv12"}, "both sides must be even"),
        ({"camera": (7, 8), "format": "yuyv"}, "that must be even"),
        ({"camera": (8, 8), "layout": {"stride": 8}}, "layout stride is 8. Give a whole number from 24"),
        ({"camera": (8, 8), "std": [1, 0, 1]}, "std is [1, 0, 1]"),
        ({"camera": (8, 8), "mean": (0.485, 0.456, 0.406), "std": 0.229}, "Multiply both by 255"),
        ({"camera": (8, 8), "pad": 114}, "its fit is stretch"),
        ({"camera": (8, 8), "mean": (1, 2)}, "one for each channel"),
        ({"camera": (8, 8), "mean": float("nan")}, "mean is nan"),
        ({"camera": (8, 8), "yuv": "bt709"}, "its format is rgb"),
        ({"camera": (8, 8), "channels": "luma"}, "a frame of rgb has no Y plane. Give 'gray'"),
        ({"camera": (8, 8), "channels": "gray"}, "shape (1, 3, 32, 32) is not that of pictures with 1 channels"),
    ],
)
def test_bad_settings(settings, complaint):
    with pytest.raises(Error) as refusal:
        images.checked(settings).feeding("x", (1, 3, 32, 32), "float32")
    assert complaint in str(refusal.value)


@pytest.mark.parametrize(
    ("dtype", "settings", "complaint"),
    [
        ("int8", {}, "clamps 128 of a pixel's 256 levels. Give it 'mean': 128 and 'std': 1"),
        ("int8", {"mean": (128, 128, 0)}, "with a mean of 0 and a std of 1"),
        ("uint8", {"mean": 127.5}, "clamps 127 of a pixel's 256 levels. Give it 'mean': 0 and 'std': 1"),
        ("uint8", {"std": 255}, "rounds a pixel's 256 levels to 2"),
        ("int8", {"mean": 128}, None),
        ("int8", {"mean": (123.7, 116.3, 103.5), "std": 1.07}, None),
        ("int8", {"std": 2}, None),
    ],
)
def test_bytes_must_hold_the_picture(dtype, settings, complaint):
    with pytest.raises(Error, match=complaint) if complaint else contextlib.nullcontext():
        images.checked({"camera": (8, 8), **settings}).feeding("x", (1, 3, 32, 32), dtype)


def test_signed_bytes_are_refused_until_they_have_a_mean(builder):
    refusal = builder.refusal(picture_network(np.int8), is_library=True, images={"x": {"camera": (32, 32)}})
    mean = int(re.search(r"Give it 'mean': (\d+)", refusal)[1])
    builder.build(is_library=True, images={"x": {"camera": (32, 32), "mean": mean}})
    frame = cameras.photograph((32, 32))
    np.testing.assert_array_equal(builder.load("libm.so")(x=frame)["seen"][0], frame.transpose(2, 0, 1) - 128.0)
