"""The `layers` command, kernels named by their nodes, progress, and TINYGRAD_DUMP."""

import re

import pytest

from support import graphs
from support.networks import chain
from support.texts import model_of

MODEL = "env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=ARGUMENTS.get('optimize', 1))"


def test_layers_fails_on_other_weights(project):
    project.declare(MODEL + "\nenv.LumaWarp('w.pkl', camera=(64, 48), size=(8, 8))", m=chain(), other=chain(2)).scons()
    output = project.command("layers", "m_tinygrad.pkl", "--onnx", "other.onnx", status=1)
    assert output.count("WRONG") == 1 and "it first differs from other.onnx" in output  # each layer's error is its own
    assert "it has no layers" in project.command("layers", "w.pkl", "--onnx", "m.onnx", status=1)
    project.save("other", graphs.dense())
    assert "other inputs" in project.command("layers", "m_tinygrad.pkl", "--onnx", "other.onnx", status=1)


@pytest.mark.parametrize("optimize", [0, 1])
def test_kernels_are_named_by_their_nodes(project, optimize):
    project.declare(f"env.TinygradReport('report.html', {MODEL})", m=chain()).scons(f"optimize={optimize}")
    found = project.command_json("profile", "m_tinygrad.pkl", "--trace", "trace.json")
    kernel = max((kernel for kernel in found["kernels"] if "layer1" in kernel["nodes"]), key=lambda k: k["gflops"] or 0)
    assert kernel["share_of_arithmetic"] == pytest.approx(kernel["gflops"] / found["peak_gflops"])
    assert kernel["share_of_bandwidth"] * found["peak_gigabytes_per_second"] == pytest.approx(
        kernel["gigabytes_per_second"]
    )
    assert '"name": "layer1' in (project / "trace.json").read_text()
    assert re.search(r">layer\d[^<]*</span>(</td><td[^>]*>[\d.%]+){3}", (project / "report.html").read_text())


def test_layers_sees_a_tail_whose_length_depends_on_the_data(project):
    text = """(float[7,4] x) => (y) { kept = Compress<axis=0>(x, Greater(Gather<axis=1>(x, 0), 0.4))
        bent = Exp(kept)  y = Mul(bent, 2.0) }"""
    project.declare(MODEL, m=model_of(text), other=model_of(text.replace("Exp", "Sin"))).scons()
    (last,) = (
        row
        for row in project.command_json("layers", "m_tinygrad.pkl", "--onnx", "m.onnx")["layers"]
        if row["tensor"] == "y"
    )
    assert last["stored"] and not last["wrong"]
    assert "first differs" in project.command("layers", "m_tinygrad.pkl", "--onnx", "other.onnx", status=1)


def test_a_long_compile_says_where_it_is(project):
    body = "import scons_tinygrad.tool.process as process\nprocess.PROGRESS_SECONDS = 0\nenv.TinygradModel('m.onnx')"
    progress = project.declare(body, m=graphs.dense()).scons(env={"TINYGRAD_CACHE": project / "cold"}).progress
    assert progress[0] == "  m_tinygrad.pkl: starting, 0 s\n"
    assert any("kernel 1 of 1" in line for line in progress)


def test_a_dump_compiles_the_named_targets_even_if_they_are_current(project):
    body = "CacheDir('cache')\nenv.TinygradModel('sub/m.onnx')\nenv.TinygradModel('other.onnx')"
    project.declare(body, other=graphs.dense(), **{"sub/m": chain()}).scons()
    before, dump = project.artifacts("sub"), project / "seen/sub/m_tinygrad.pkl.dump"
    (dump / "kernels").mkdir(parents=True)
    (dump / "kernels/999_of_an_earlier_model.c").touch()
    result = project.scons("sub/m_tinygrad.pkl.parts", env={"TINYGRAD_DUMP": "seen"})
    assert result.compiles == ["sub/m_tinygrad.pkl [cpu]: TINYGRAD_DUMP is set"]
    assert list((project / "seen").rglob("*.dump")) == [dump]

    passes = sorted(dump.glob("*.txt"))
    assert [int(path.name[:2]) for path in passes] == list(range(len(passes)))
    assert passes[0].name == "00_imported.txt" and passes[-1].name.endswith("_fuse.txt")
    first, last = passes[0].read_text(), passes[-1].read_text()
    assert all("input 'x'" in text and "layer1" in text and "output 'y'" in text for text in (first, last))
    assert "Fused" in last and "Fused" not in first
    kernels, sources = project.manifest("sub/m_tinygrad.pkl")["kernels"], sorted(dump.glob("kernels/*"))
    assert [path.name for path in sources] == [f"{n:03}_{kernel['name']}.c" for n, kernel in enumerate(kernels)]
    assert all("void kernel(" in path.read_text() for path in sources)
    assert project.artifacts("sub") == before and not project.scons().compiles
