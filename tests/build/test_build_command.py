"""`scons-tinygrad build`, and how its flags are read."""

import random
import re
from pathlib import Path

import pytest

from scons_tinygrad import Error
from scons_tinygrad.cli import build_flags
from scons_tinygrad.tool import builders, library
from support import graphs, policies


def test_it_shares_its_records_and_caches_with_a_build_file(project):
    project.declare("env.TinygradModel('$m é.onnx', tolerance={'y': 1e-3})", **{"$m é": graphs.dense()})
    words = "build", "$m é.onnx", "--profile", "cpu", "--tolerance", "y=1e-3", "--cache-dir", "cache"
    assert "Ready: $m é_tinygrad.pkl" in project.command(*words)
    graphs.assert_matches(project.load("$m é"), project / "$m é.onnx")
    assert not re.search(r"^(profile.*:|platform) *$", project.command("inspect", "$m é_tinygrad.pkl"), re.MULTILINE)
    assert not project.scons().compiles and "compile" not in project.command(*words)
    (project / "build/tinygrad/$m é_tinygrad.pkl/compile.json").unlink()
    assert "from CacheDir" in project.command(*words)


def test_a_library_with_entries(project):
    policies.declare(project)
    (project / "SConstruct").write_text("raise SystemExit('this is not read')")
    words = ["build", "--shared", "-o", "out/m", "--shapes", "image=[1,3],64", "--install", "prefix"]
    words += [f"--entries={name}={name}.onnx" for name in ("see", "act")]
    words += [f"--state={name}={output}" for name, output in policies.STATE.items()]
    assert "Ready: out/libm.so, out/m.h" in project.command(*words)
    policies.assert_follows(project.load("prefix/lib/libm.so"), project.path)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("absent.onnx", "absent.onnx: no such file"),
        ("m.onnx --profile cdua", "scons-tinygrad: unknown profile 'cdua'. Did you mean 'cuda'?"),
        ("m.onnx --install here", "--install is for libraries"),
        ("m.onnx --entries a=m.onnx", "Give no other model"),
        ("m.onnx -o .", "is a folder"),
        (".", "is a folder. Name the ONNX file"),
        ("m.onnx -o libm.so", "Add --library, or --shared"),
        ("m.onnx --library -o m.pkl", "not a library's name"),
        ("m.onnx --budget p99_ms=20ms", "a number with no unit"),
        ("m.onnx --shapes 1,8", "--shapes: '1,8' has no name and value. Write INPUT=SIZES."),
        ("m.onnx --outputs z", "'z'"),
    ],
)
def test_mistakes(project, words, complaint):
    project.save("m", graphs.dense())
    assert complaint in project.command("build", *words.split(), status=1)


def test_a_model_in_place_of_its_artifact(project):
    assert "such as m_tinygrad.pkl" in project.command("bench", "m.onnx", status=1)


def test_each_argument_of_the_builders_is_a_flag():
    names = {*builders._arguments_of(builders._model)[1], *builders._arguments_of(library.library)[1]}
    assert names - {"target", "source", "shared", "optional"} == set(build_flags.FLAGS)


def read(**given):
    return build_flags.keywords_of(given, Path("/top"))


def test_values_are_read_as_a_build_file_writes_them():
    assert read(shapes=["a=1x3x8", " b = (1, 3)", "c=[1,2],range(1,9)", "d=5", "e=[1,3]", "f=range(4)"])["shapes"] == {
        **{"a": ("1", "3", "8"), "b": (1, 3), "c": ([1, 2], range(1, 9))},
        **{"d": (5,), "e": [1, 3], "f": (range(4),)},
    }
    assert read(inputs=["a=b.npz"], state=["{}"], constants=["on=true", "w=[-1.5, 2]"], outputs=["1", "a=b"]) == {
        "inputs": Path("/top/a=b.npz"),
        "state": {},
        "constants": {"on": True, "w": [-1.5, 2]},
        "outputs": ["1", "a=b"],
    }
    assert read(entries=["see=/x.onnx"], inputs=["see=f"])["inputs"] == {"see": Path("/top/f")}
    with pytest.raises(Error, match="cannot read"):
        read(capacity=["__import__('os').getpid()"])
    with pytest.raises(Error, match="twice"):
        read(budget=["kernels=1", "kernels=2"])


def test_any_text_is_read_or_refused():
    pieces, draw = [*"[](){}=,:'x1-* ", "range", "1e999", "\0", "**", "~/"], random.Random(0)
    refused = 0
    for _ in range(3000):
        name, text = draw.choice(list(build_flags.FLAGS)), "".join(draw.choices(pieces, k=draw.randrange(7)))
        try:
            assert list(read(**{name: [text]})) == [name]
        except Error:
            refused += 1
    assert 500 < refused < 2500
