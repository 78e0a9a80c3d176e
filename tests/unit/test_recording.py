"""Folders of frames, and the measure of error over them."""

import cv2
import numpy as np
import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats import frame_folder, images
from scons_tinygrad.formats.manifest import Interface, TensorSpec
from scons_tinygrad.verify import relative_error
from scons_tinygrad.verify.recording import Recording


def camera(form="rgb", others=()):
    image = images.checked({"camera": (16, 8), "format": form}).feeding("x", (1, 3, 4, 4), "float32")
    return Interface((TensorSpec("x", (image.size,), "uint8", image=image), *others), (), {})


def blocks():
    """Returns a picture in OpenCV's order, whose pixels are alike wherever they share their chroma."""
    return np.random.default_rng(0).integers(0, 256, (4, 8, 3), np.uint8).repeat(2, 0).repeat(2, 1)


def nv12(bgr):
    planar = cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_I420).ravel()
    return np.concatenate([planar[:128], planar[128:].reshape(2, -1).T.ravel()])


@pytest.mark.parametrize(
    ("form", "by_opencv"),
    [
        ("bgr", lambda bgr: bgr),
        ("rgb", lambda bgr: bgr[..., ::-1]),
        ("gray", lambda bgr: cv2.cvtColor(bgr, cv2.COLOR_BGR2GRAY)),
        ("yuyv", lambda bgr: cv2.cvtColor(bgr, cv2.COLOR_BGR2YUV_YUYV)),
        ("nv12", nv12),
    ],
)
def test_a_picture_becomes_the_frame_that_opencv_makes_of_it(tmp_path, form, by_opencv):
    cv2.imwrite(str(tmp_path / "a.png"), blocks())
    (sample,) = Recording(tmp_path, [camera(form)]).samples()
    np.testing.assert_allclose(sample["x"], by_opencv(blocks()).ravel().astype(int), atol=1)


def test_a_wider_picture_is_cut_to_its_middle(tmp_path):
    cv2.imwrite(str(tmp_path / "a.png"), np.pad(blocks(), [(0, 0), (5, 5), (0, 0)]))
    (sample,) = Recording(tmp_path, [camera("bgr")]).samples()
    np.testing.assert_array_equal(sample["x"], blocks().ravel())


def test_files_come_in_the_order_of_their_numbers_and_others_are_passed_over(tmp_path):
    for number, name in enumerate(("day/9.npz", "day/10.npz", "night/1.npz", ".git/0.npz", "._0.npz")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / name, x=[number, 0])
    (tmp_path / "README.txt").touch()
    recording = Recording(tmp_path, [Interface((TensorSpec("x", (2,), "float32"),), (), {})])
    assert [sample["x"][0] for sample in recording.samples()] == [0, 1, 2]


PNG = cv2.imencode(".png", blocks())[1].tobytes()


@pytest.mark.parametrize(
    ("files", "interface", "complaint"),
    [
        ({"notes.txt": b""}, camera(), "it holds no .npz file and no picture"),
        ({"a.png": PNG, "b.npz": b""}, camera(), "both .npz files and pictures"),
        ({"a.png": b"text"}, camera(), "a.png: this is not a picture"),
        ({"a.png": PNG[:70]}, camera(), "a.png: cannot read the picture"),
        ({"a.png": cv2.imencode(".png", np.ones((8, 16), np.uint16))[1].tobytes()}, camera(), "over 8 bits"),
        ({"a.npz": b"text"}, camera(), "a.npz: cannot read it as .npz"),
        ({"a.png": PNG}, Interface((TensorSpec("x", (2,), "float32"),), (), {}), "Describe one with `images`"),
        ({"a.png": PNG}, camera(others=[TensorSpec("speed", (1,), "float32")]), "x, speed. Give .npz files"),
        (dict.fromkeys(("a.png", "b.png", "c.png"), PNG), camera(), "it holds over 2 frames"),
    ],
)
def test_a_bad_folder_is_refused(tmp_path, monkeypatch, files, interface, complaint):
    monkeypatch.setattr(frame_folder, "MAX_FILES", 2)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(Error, match=complaint):
        list(Recording(tmp_path, [interface]).samples())


def test_a_folder_that_is_not_the_one_in_the_key_is_refused(tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    with pytest.raises(Error, match="changed during the compile"):
        Recording(tmp_path, [camera()], frame_folder.digest_of({"a.png": "0" * 64}))


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, -np.inf], [3.0, 4.0, -np.inf], 0.1),
        ([[3.0]], [[3.0], [4.0]], 0.8),
        ([3.0, np.nan], [3.0, 4.0], relative_error.WORST),
        ([1e-9], [0.0], relative_error.WORST),
        ([1, 2, 9, 4], [1, 2, 3, 4], 0.25),
        ([1, 2, 3, 0], [1, 2, 3], 0.25),
    ],
)
def test_the_error_counts_lost_rows_and_nans(actual, expected, error):
    sums = relative_error.sums_of({"y": np.array(actual)}, {"y": np.array(expected)}, ["y"])
    assert relative_error.errors_of([sums]) == {"y": pytest.approx(error)}


def test_a_linked_folder_is_read_once(tmp_path):
    for name in ("frames/day/0.npz", "elsewhere/0.npz"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    (tmp_path / "frames/night").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/back").symlink_to(tmp_path / "frames")
    assert frame_folder.names_in(tmp_path / "frames") == ["day/0.npz", "night/0.npz"]
