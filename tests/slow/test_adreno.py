"""What a cross-built Adreno kernel costs, counted in Mesa's machine code, and that the savings change no result."""

import json
import math
import sys

import numpy as np
import pytest

from benchmarks import adreno as benchmark
from scons_tinygrad.adapter.index_division import reciprocal_for
from scons_tinygrad.formats import tuning
from support import devices, graphs, needs

ADRENO = needs.ROOT / "tests/support/adreno.py"
MODEL = "env.TinygradModel('m.onnx')"


@pytest.fixture(autouse=True)
def mesa():
    needs.package("tinymesa")


def kernels_of(artifact):
    return json.loads(benchmark.python("-m", "benchmarks.adreno_instructions", artifact).output)


def test_a_block_of_a_vision_model_issues_no_more_than_stock(project):
    graph = graphs.Graph(opset=20)
    x = graph.input((1, 64, 16, 32), "img")
    inner = graph.op("Gelu", graph.op("Conv", x, graph.weights(192, 64, 1, 1), graph.weights(192)))
    graph.output(graph.op("Add", x, graph.op("Conv", inner, graph.weights(64, 192, 1, 1), graph.weights(64))))
    project.declare(MODEL, m=graph.model()).scons("profile=cross-qcom")
    shapes = json.dumps({"img": (1, 64, 16, 32)})
    benchmark.stock_for_adreno(project.path, project / "stock.pkl", "model", project / "m.onnx", shapes)
    (slots, waves, _), (stock_slots, stock_waves, _) = (
        benchmark.issued_by(project / name) for name in ("m_tinygrad.pkl", "stock.pkl")
    )
    multiply_adds = 2 * 64 * 192 * 16 * 32
    assert multiply_adds / 1e6 < slots <= stock_slots and waves >= 0.9 * stock_waves


def test_warps_keep_their_waves(project):
    body = "env.DrivingWarp('w.pkl', camera=(640, 480), size=(256, 128)); env.LumaWarp('luma.pkl', camera=(640, 480))"
    project.declare(body).scons("profile=cross-qcom")
    assert min(kernel["waves"] for name in ("w.pkl", "luma.pkl") for kernel in kernels_of(project / name)) >= 8
    assert project.manifest("w.pkl")["stats"]["kernels"] <= 6


@pytest.mark.parametrize("largest", [0, 6, 255, 1349, 32767, 70000, 1 << 20])
def test_a_reciprocal_divides_every_index_exactly(largest):
    indices, found = np.arange(largest + 1, dtype=np.int32), 0
    for divisor in (*range(2, 50), 120, 394, 1350, 1928, 65537):
        if reciprocal := reciprocal_for(divisor, largest):
            np.testing.assert_array_equal(indices * np.int32(reciprocal[0]) >> reciprocal[1], indices // divisor)
            found += 1
    assert found >= (52 if largest < 1 << 15 else 5)


def test_divided_indices_and_the_shorter_gelu_on_the_fake_driver(project):
    """A build checks neither: its host twins divide as usual, and its limits are those of halves."""
    graph = graphs.Graph(opset=20)
    shuffled = graph.op("Transpose", graph.input((3, 7, 5)), perm=[2, 0, 1])
    graph.output(graph.op("Add", graph.op("Reshape", shuffled, graph.constant([7, 15])), graph.input((7, 15))), "sum")
    x = graph.input((201,), "x")
    graph.output(graph.op("Gelu", x), "gelu")
    graph.output(graph.op("Erf", graph.op("Neg", x)), "erf")
    project.declare(MODEL, m=graph.model()).scons("profile=cross-qcom")
    code = """if True:
        import math, numpy as np, scons_tinygrad
        from support import graphs
        model = scons_tinygrad.load("m_tinygrad.pkl")
        extremes = [1e-30, -1e-6, 30, -30, 1e10, -1e10, 3e38, -3e38, np.inf, np.nan]
        inputs = graphs.inputs_for(model) | {"x": np.float32([*np.linspace(-7, 7, 191), *extremes])}
        found, x = model(inputs), inputs["x"].astype(np.float64)
        np.testing.assert_array_equal(found["sum"], inputs["x0"].transpose(2, 0, 1).reshape(7, 15) + inputs["x1"])
        erf = np.vectorize(math.erf)
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(found["gelu"], x * (1 + erf(x / math.sqrt(2))) / 2, rtol=3e-7, atol=3e-7)
        np.testing.assert_allclose(found["erf"], erf(-x), rtol=1e-5)  # alone, it keeps its small values
    """
    devices.run(project, devices.stand_in("qcom")[1] + code)


@pytest.mark.parametrize("costs_waves", [True, False])
def test_padding_is_read_without_a_branch_unless_that_costs_waves(project, costs_waves):
    """These rows are too short for an image's, so what lies beside one is another row and not the image's edge."""
    graph = graphs.Graph()
    graph.output(graph.op("Conv", graph.input((1, 16, 4, 6)), graph.weights(16, 16, 3, 3), pads=[1] * 4))
    alike = project.hook("from scons_tinygrad.adapter import adreno; adreno.waves_of = lambda _: 16")
    env = {"TINYGRAD_CACHE": project / "cache"} | ({} if costs_waves else alike)
    project.declare(MODEL, m=graph.model()).scons("profile=cross-qcom", env=env)
    code = """if True:
        import scons_tinygrad
        from support import graphs
        model = scons_tinygrad.load("m_tinygrad.pkl")
        graphs.assert_matches(model, "m.onnx", 1e-2)
        kernels = (launch.program.src[1].src for launch in model._engine.launches if launch.name.startswith("r_"))
        print(sum(uop.op.name == "LOAD" and len(uop.src) == 3 for kernel in kernels for uop in kernel))
    """
    conditional_reads = int(devices.run(project, devices.stand_in("qcom")[1] + code))
    assert bool(conditional_reads) == costs_waves


def test_a_launch_that_no_good_workgroup_divides_is_rounded_up(project):
    graph = graphs.Graph()
    graph.output(graph.op("MatMul", graph.input((1, 4)), graph.weights(4, 394)))
    graph.output(graph.op("Exp", graph.input((1031,))))
    graph.output(graph.op("Sub", graph.input((131, 1)), graph.input((1, 7))))
    project.declare(MODEL, m=graph.model()).scons("profile=cross-qcom")

    def workgroups_checked():
        """The fake driver fails on any read or write outside a buffer."""
        assert project.run(sys.executable, ADRENO, "verify", "m_tinygrad.pkl", "--onnx", "m.onnx").output[:2] == "ok"
        profile = project.run(sys.executable, ADRENO, "profile", "m_tinygrad.pkl", "--runs", 1, "--json").output
        kernels = json.loads(profile)["kernels"]
        return [kernel["local_size"] for kernel in kernels if math.prod(kernel["global_size"] or ()) > 64]

    def record(workgroup):
        kernels = {kernel["id"]: {"workgroup": workgroup} for kernel in project.manifest()["kernels"] if kernel["id"]}
        tuning.merge(project / "tuning.json", "m_tinygrad.pkl", "QCOM:a630", kernels)
        project.scons("profile=cross-qcom")

    chosen = workgroups_checked()
    assert len(chosen) >= 3 and {math.prod(workgroup) for workgroup in chosen} <= {64, 128}
    record([24, 1, 1])
    assert workgroups_checked().count([24, 1, 1]) >= 3
    record([2048, 1, 1])  # more than any kernel admits
    assert workgroups_checked() == chosen


def test_kernels_with_the_same_code_on_different_images_get_their_own_twins(project):
    graph = graphs.Graph()
    y = graph.op("Tanh", graph.op("MatMul", graph.input((1, 64)), graph.weights(64, 64)))
    graph.output(y)
    graph.output(y)
    project.declare(MODEL, m=graph.model()).scons("profile=cross-qcom")
    assert max(project.manifest()["verification"]["errors"].values()) < 1e-2
