"""The first wrong layer of a failed build, the `layers` command, and kernels named by their nodes."""

import json
import re

import numpy as np
import onnx
import pytest

from support import fake_cuda, graphs, needs
from support.faults import faulty_compiler, miscompiled_as
from support.graphs import Graph
from support.texts import model_of

MODEL = "env.TinygradModel('m.onnx', TINYGRAD_OPTIMIZE=ARGUMENTS.get('optimize', 1))"
FAILURE = "build/tinygrad/m_tinygrad.pkl/failure"


def chain(gain=1):
    """Three layers with a state. The gain is of the second's weights."""
    graph = Graph()
    x = graph.op("Add", graph.input((1, 4, 6, 6), "x"), graph.input((1, 4, 1, 1), "memory"))
    for number in range(3):
        weights = np.random.default_rng(number).normal(0, 0.2, (4, 4, 3, 3)) * (gain if number == 1 else 1)
        x = graph.op("Conv", x, graph.constant(weights, np.float32), pads=[1] * 4)
        graph.nodes[-1].name = f"layer{number}"
        x = graph.op("Tanh", x)
    graph.output(x, "y")
    graph.output(graph.op("GlobalAveragePool", x), "next_memory")
    return graph.model()


def test_a_fault_in_one_kernel_of_a_real_model(project):
    project.declare(MODEL, m=needs.shared_model("openpilot_0.8.9_dmonitoring_model"))
    project.scons()
    (kernel,) = (kernel for kernel in project.manifest()["kernels"] if kernel["name"] == "conv_3200_24_96")
    env = faulty_compiler(project, "/step < 96;/,$ s/vec value = sums/vec value = 1.01f * sums/")
    output = project.refusal(env=env)
    assert f"It first goes wrong in node {kernel['nodes'][0]!r} (Conv)" in output and f"{FAILURE} has" in output
    assert [node.name for node in onnx.load(project / FAILURE / "layer.onnx").graph.node] == kernel["nodes"]
    assert np.load(project / FAILURE / "inputs.npz")["input_img"].shape == (1, 6, 320, 160)
    small = project.sibling("small")
    small.declare(f"env.TinygradModel('m.onnx', inputs={str(project / FAILURE / 'layer_inputs.npz')!r})")
    small.save("m", project / FAILURE / "layer.onnx")
    assert "differs in" in small.refusal(env=env)
    project.declare("env.TinygradModel('m.onnx', budget={'kernels': 999})").scons()
    assert not (project / FAILURE).exists()


@pytest.mark.parametrize("arguments", ["optimize=0", "profile=cross-arm64", "profile=cross-cuda"])
def test_each_back_end_finds_the_layer(project, arguments):
    output = project.declare(MODEL, m=chain()).refusal(arguments, env=miscompiled_as(project, chain(1.01)))
    assert "It first goes wrong in node 'layer1' (Conv), which is computed with" in output


@pytest.mark.parametrize("arguments", ["profile=cpu", "optimize=0", "profile=cuda"])
def test_layers_has_each_tensors_range_and_error(project, arguments):
    env = fake_cuda.variables() if "cuda" in arguments else {}
    model = model_of("""(float[2,8] x) => (float[2,2] y) {
        wide = Mul(x, [300.0])  square = Mul(wide, wide)  root = Sqrt(square)
        y = Loop<body=g (int64 i, bool c, float[2,2] a) => (bool d, float[2,2] b) { d = Identity(c)  b = Sin(a) }>(
            3, , MatMul(Div(root, [300.0]), Transpose(x))) }""")
    project.declare(MODEL, m=model).scons(arguments, env=env)
    np.savez(project / "real.npz", x=np.stack([np.full((2, 8), 0.5), np.full((2, 8), -1)]))
    command = "layers", "m_tinygrad.pkl", "--onnx", "m.onnx", "--inputs", "real.npz"
    found = {row["tensor"]: row for row in json.loads(project.command(*command, "--json", env=env))["layers"]}
    assert (found["wide"]["least"], found["wide"]["most"], found["square"]["most"]) == (-300, 150, 90000)
    assert [name for name, row in found.items() if row["overflows_fp16"]] == ["square"]
    assert found["y"]["stored"] and found["y"]["error"] < 1e-5 and not any(row["wrong"] for row in found.values())
    assert re.search(r"square +Mul +2.25e.04 +9e.04 .* overflows fp16", project.command(*command, env=env))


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
    progress = project.declare(body, m=graphs.dense()).scons().progress
    assert progress[0] == "  m_tinygrad.pkl: starting, 0 s\n"
    assert any("kernel" in line for line in progress)
