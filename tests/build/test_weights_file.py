"""A library whose weights lie in a file beside it: that file as a product of the build, and what opening it checks."""

import ctypes
import os
import shutil

import pytest

from scons_tinygrad import Error
from support import graphs
from support.project import Project, flip_byte

BODY = """
    CacheDir("../cache")
    limit = ARGUMENTS.get("limit", 100)
    library = env.ModelLibrary("m.onnx", shared=True, embedded_bytes=limit, install="#prefix")
    env.TinygradBundle("all.tar", library)
"""
WEIGHTS = "libm.so.weights"
WIDTH = 8192  # its weights then span several of the blocks in which Python sums them


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """With the weights of another seed as `other.weights`."""
    project = Project(tmp_path_factory.mktemp("weights") / "my robot é")
    project.declare(BODY, m=graphs.dense(1, WIDTH)).scons("libm.so")
    (project / WEIGHTS).rename(project / "other.weights")
    project.save("m", graphs.dense(0, WIDTH))
    project.scons()
    return project


pytestmark = pytest.mark.xdist_group("weights file")


def failure_of_opening(library, weights=None):
    """Returns what a C program is told, which has no manifest to check the files against."""
    functions = ctypes.CDLL(str(library))
    functions.m_open.restype = functions.m_open_with.restype = ctypes.c_void_p
    functions.m_error.restype = ctypes.c_char_p
    model = functions.m_open_with(bytes(weights), 1) if weights else functions.m_open(1)
    functions.m_close(ctypes.c_void_p(model))
    return None if model else functions.m_error().decode()


def test_it_is_cached_installed_bundled_and_cleaned(built):
    project = built.sibling("other")
    assert len(project.scons().lines("fetch")) == 1
    assert (project / "libm.so").stat().st_size < 4 * 8 * WIDTH < (project / WEIGHTS).stat().st_size
    project.command("install", "all.tar", "robot")
    for folder in (".", "prefix/lib", "robot/current"):
        graphs.assert_matches(project.load(f"{folder}/libm.so"), project / "m.onnx")
        assert failure_of_opening(project / folder / "libm.so") is None
    assert WEIGHTS in project.command("inspect", "libm.so") and "m_open_with(" in (project / "m.h").read_text()

    flip_byte(project / WEIGHTS, 5000)
    (project / "prefix/lib" / WEIGHTS).unlink()
    assert f"{WEIGHTS}: damaged" in project.command("verify", "libm.so", status=1)
    mended = project.scons().output
    assert f"{WEIGHTS} was changed or damaged" in mended and f"{WEIGHTS} is missing" in mended
    assert "is up to date" in project.scons().output
    project.scons("-c")
    assert [path.parts[-4] for path in project.path.rglob("*.weights")] == ["robot"]


def test_it_goes_when_the_weights_fit_in_the_library(built):
    project = built.sibling("embedding")
    project.scons("install")
    project.scons("install", f"limit={1 << 20}")
    assert not list(project.path.rglob("*.weights")) and "m_open_with" not in (project / "m.h").read_text()
    graphs.assert_matches(project.load("prefix/lib/libm.so"), project / "m.onnx")
    assert "embedded_bytes is '2e9'. Give a whole number" in project.refusal("limit=2e9")


def test_only_its_own_whole_file_opens(built, tmp_path):
    good, word = (built / WEIGHTS).read_bytes(), slice(8192, 8200)
    other = (built / "other.weights").read_bytes()
    assert len(other) == len(good)
    causes = {
        b"": "not a file of weights",
        (built / "m.onnx").read_bytes(): "not a file of weights",
        other: "weights of another build",
        good[:4096] + other[4096:]: "damaged",
        good[:-100]: "cut short",
        good + b"\0": "damaged",
        good[:8] + b"\2" + good[9:]: "another version of scons-tinygrad",
        good[:-65] + bytes([good[-65] ^ 0x80]) + good[-64:]: "damaged",
        good[: word.start - 8] + good[word] + good[word.start - 8 : word.start] + good[word.stop :]: "damaged",
    }
    library = shutil.copy(built / "libm.so", tmp_path)
    assert f"{tmp_path / WEIGHTS}: No such file or directory. Put the file" in failure_of_opening(library)
    assert "not a file of weights" in failure_of_opening(library, tmp_path)
    assert failure_of_opening(library, built / WEIGHTS) is None
    for content, cause in causes.items():
        (tmp_path / WEIGHTS).write_bytes(content)
        assert cause in failure_of_opening(library)


def test_an_open_model_outlives_a_rename_and_refuses_a_write(built, tmp_path):
    for name in ("libm.so", "libm.so.json", WEIGHTS, "other.weights"):
        shutil.copy2(built / name, tmp_path)
    model = built.load(str(tmp_path / "libm.so"))
    os.link(tmp_path / WEIGHTS, tmp_path / "mapped")
    (tmp_path / "other.weights").replace(tmp_path / WEIGHTS)
    graphs.assert_matches(model, built / "m.onnx")
    shutil.copyfile(built / "other.weights", tmp_path / "mapped")
    with pytest.raises(Error, match="was written to while the model was open"):
        model(graphs.inputs_for(model))
