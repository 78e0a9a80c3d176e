"""Planted faults fail the build, and the stand-ins for onnxruntime work."""

import numpy as np
import pytest

from scons_tinygrad.formats.manifest import TensorSpec
from scons_tinygrad.verify import cases, compare, limits, vectors
from scons_tinygrad.verify.samples import Kind, Sample
from support import graphs
from support.faults import IN_WORKER, NO_EVALUATOR, NO_ONNXRUNTIME, faulty_compiler, miscompiled_as

MODEL = "env.TinygradModel('m.onnx'{})\n"


@pytest.mark.parametrize("profile", ["cpu", "cross-arm64"])
def test_a_miscompiled_kernel_fails_and_keeps_the_last_artifact(project, profile):
    project.declare(MODEL.format(""), m=graphs.dense(activation="Tanh")).scons()
    good = project.artifacts()
    output = project.refusal(f"profile={profile}", env=faulty_compiler(project, "s/step < 8/step < 7/"))
    assert "verification against onnxruntime failed: output 'y', slice '" in output
    assert " of 16 elements; the worst is [0, " in output and project.artifacts() == good


def test_a_tolerance_can_be_set_per_model(project):
    env = faulty_compiler(project, "s/vec value = sums/vec value = 1.002f * sums/")
    assert "(rounding explains " in project.declare(MODEL.format(""), m=graphs.dense()).refusal(env=env)
    assert "(tolerance 0.001)" in project.declare(MODEL.format(", tolerance=1e-3")).refusal(env=env)
    project.declare(MODEL.format(", tolerance=1e-2")).scons(env=env)
    assert 1e-3 < project.manifest()["verification"]["errors"]["y"] < 1e-2


def test_a_warp_that_takes_the_neighbouring_byte_fails(project):
    project.declare("env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))")
    env = faulty_compiler(project, "s/listed.at. /(listed[at] ^ 1) /")
    assert "verification against numpy failed: output 'new_queue'" in project.refusal(env=env)


@pytest.mark.parametrize(
    "fault", ["Tensor.log = lambda self: self * 0", "Tensor.log = lambda self: self * float('nan')"]
)
def test_a_wrong_tinygrad_fails(project, fault):
    tinygrad = project.declare(MODEL.format(", TINYGRAD_OPTIMIZE=0"), m=graphs.small_vision()).copy_tinygrad()
    with (tinygrad / "__init__.py").open("a") as file:
        file.write(f"\n{fault}\n")
    assert "output 'scores' differs in" in project.refusal()
    assert not project.artifacts()


def test_without_onnxruntime_the_evaluator_finds_a_fault_of_the_importer(project):
    project.declare(MODEL.format(""), m=graphs.small_vision())
    env = miscompiled_as(project, graphs.small_vision(1), also=NO_ONNXRUNTIME)
    assert "against onnx's reference evaluator failed" in project.refusal(env=env)
    env = project.hook(NO_ONNXRUNTIME)
    assert "so it is checked against onnx's reference evaluator" in project.scons(env=env).output
    assert project.manifest()["verification"]["reference"] == "onnx's reference evaluator"
    assert "reference evaluator" in project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env=env)


def test_with_no_reference_everything_says_unchecked(project):
    body = "CacheDir('cache')\nenv.TinygradReport('report.html', env.TinygradModel('m.onnx'))"
    env = project.declare(body, m=graphs.dense()).hook(NO_ONNXRUNTIME + NO_EVALUATOR)
    assert "m_tinygrad.pkl [cpu]: UNCHECKED: onnxruntime is not installed, and " in project.scons(env=env).output
    project.scons("-c")
    fetched = project.scons(env=env)
    assert fetched.lines("fetch") and "UNCHECKED" in fetched.output
    assert project.command("verify", "m_tinygrad.pkl", "--record").startswith("unchecked  m_tinygrad.pkl")
    checked = project.manifest()["verification"]
    assert checked["unchecked"] and not (checked["reference"] or checked["checked_on_target"])
    assert "UNCHECKED" in project.command("inspect", "m_tinygrad.pkl")
    assert "UNCHECKED" in (project / "report.html").read_text()
    assert "so it is unchecked" in project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env=env, status=1)
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


def test_an_output_that_the_samples_leave_at_zero_is_named(project):
    graph = graphs.Graph()
    graph.output(graph.op("Relu", graph.op("Sub", graph.input((4,), "x"), graph.constant(10_000, np.float32))), "rare")
    assert (
        "output 'rare' would pass with its values halved"
        in project.declare(MODEL.format(""), m=graph.model()).scons().output
    )
    np.savez(project / "real.npz", x=[20_000] * 4)
    assert "would pass" not in project.declare(MODEL.format(", inputs='real.npz'")).scons().output


def two_outputs(factor=1.0):
    graph = graphs.Graph()
    x = graph.op("MatMul", graph.input((1, 8)), graph.weights(8, 16))
    graph.output(x, "boxes")
    graph.output(graph.op("Mul", x, graph.constant(factor, np.float32)), "scores")
    return graph.model()


def test_a_tolerance_can_be_set_per_output(project):
    env = miscompiled_as(project, two_outputs(1.005))
    project.declare(MODEL.format(", tolerance={'boxes': 1e-2}"), m=two_outputs())
    assert "output 'scores' differs" in project.refusal(env=env)
    assert "Did you mean 'scores'?" in project.declare(MODEL.format(", tolerance={'score': 1e-2}")).refusal(env=env)
    project.declare(MODEL.format(", tolerance={'scores': 1e-2}")).scons(env=env)
    assert project.manifest()["verification"]["errors"]["scores"] == pytest.approx(0.005)
    assert project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


@pytest.mark.parametrize(("shape", "bound", "sample"), [((3,), 3000, "wide"), ((1, 3, 8, 8), 200, "picture")])
def test_a_fault_that_needs_large_values_is_seen(project, shape, bound, sample):
    def clipped(highest):
        graph = graphs.Graph()
        graph.output(graph.op("Min", graph.input(shape), graph.constant(highest, np.float32)))
        return graph.model()

    project.declare(MODEL.format(""), m=clipped(1e9))
    assert f"on {sample} sample" in project.refusal(env=miscompiled_as(project, clipped(bound)))


def test_a_scatter_never_keeps_the_frames_before(project):
    graph = graphs.Graph()
    position = graph.op("Clip", graph.input((1, 1), "x"), *(graph.constant(bound, np.float32) for bound in (0, 15)))
    zeros = graph.constant(np.zeros((16, 2)), np.float32)
    graph.output(graph.op("ScatterND", zeros, graph.op("Cast", position, to=7), graph.input((1, 2), "feature")), "grid")
    # Without its first kernel, which copies the zeros in, each frame's writes stay.
    env = faulty_compiler(project, "/^long column = MIN(vector/s/$/ continue;/")
    assert "failed: output 'grid' " in project.declare(MODEL.format(""), m=graph.model()).refusal(env=env)
    project.scons()
    model = project.load()
    assert [np.flatnonzero(model(x=[[x]], feature=[[1, 1]])["grid"][:, 0]).tolist() for x in (7, 3)] == [[7], [3]]


@pytest.mark.parametrize("builder", [MODEL.format(""), "env.DrivingWarp('w.pkl', camera=(64, 48), size=(16, 8))"])
def test_state_that_is_not_carried_fails(project, builder):
    graph = graphs.Graph()
    graph.output(graph.op("Add", graph.input((4,), "total"), graph.input((4,), "x")), "next_total")
    forgetful = "from scons_tinygrad.runtime import program_engine; program_engine.CARRIES_STATE = 0"
    env = project.declare(builder, m=graph.model()).hook(IN_WORKER + forgetful)
    assert "on step 2 of a sequence" in project.refusal(env=env)


def test_a_kernel_that_writes_to_its_input_fails(project):
    graph = graphs.Graph()
    graph.output(graph.op("Relu", graph.input((64,), "img")))
    env = faulty_compiler(project, "/^void kernel/s/$/ operands[1][0] = 1;/")
    assert "it writes to the caller's input 'img'" in project.declare(MODEL.format(""), m=graph.model()).refusal(
        env=env
    )


def test_a_result_that_depends_on_earlier_calls_fails_however_small_the_trace():
    class Drifting:
        slices, calls = {}, 0

        def __call__(self, inputs):
            self.calls += 1
            return {"y": inputs["x"] + np.float32(1e-6 * self.calls)}

        def reset(self):
            pass

    x = np.ones(4, np.float32)
    with pytest.raises(cases.Mismatch, match="output 'y' keeps earlier calls"):
        cases.run(Drifting(), [cases.Case("ones", {"x": x}, {"y": [limits.by_tolerance(x, 1e-2)]})])


def test_a_vector_keeps_every_channel_and_never_narrows_a_limit():
    random = np.random.default_rng(0)
    for _ in range(50):
        rows, channels = random.integers(100, 4000), random.integers(2, 100)
        values = np.tile(np.arange(channels, dtype=np.float32), rows)
        bound = compare.Bound(values, np.exp(random.uniform(-60, 60, values.size)).astype(np.float32))
        kept = vectors._restored(vectors._stored(bound))
        assert len(kept.values) <= vectors.MAX_ELEMENTS and len(set(kept.values)) == channels
        widened = kept.limits / bound.limits[:: kept.stride]
        assert widened.min() >= 1 and widened.max() < 1.01


@pytest.mark.parametrize("shape", [(1, 3, 32, 48), (2, 32, 48, 3), (1, 1, 32, 48)])
def test_pictures_span_a_cameras_range_and_have_plain_areas(shape):
    picture = Sample(2, Kind.PICTURE).inputs([TensorSpec("x", shape, "float32")])["x"]
    assert 0 <= picture.min() < 40 and 215 < picture.max() <= 255 and (picture == picture.round()).all()
    assert np.median(np.abs(np.diff(picture, axis=shape.index(48)))) < 8


def test_known_good_outputs_and_real_inputs(project):
    project.declare(MODEL.format(""), m=graphs.dense()).scons()
    seeded = project.manifest()["verification"]["samples"]
    real = np.random.default_rng(0).normal(0, 5, (3, 1, 8))
    np.savez(project / "real.npz", x=real)
    project.command("known-good", "m_tinygrad.pkl", "good.npz", "--inputs", "real.npz")
    saved = np.load(project / "good.npz")
    graphs.assert_close(
        {"y": saved["2/output/y"]}, graphs.reference(project / "m.onnx", {"x": real[2].astype(np.float32)})
    )
    project.declare(MODEL.format(", inputs='real.npz', known_good='good.npz'")).scons()
    assert project.manifest()["verification"]["samples"] == seeded + 3 + 3
    project.save("m", graphs.dense(1))
    assert "against the known-good outputs failed" in project.refusal()
    project.declare(MODEL.format("")).scons()
    assert "Saved 3 samples" in project.command("known-good", "m_tinygrad.pkl", "good.npz")
    project.declare(MODEL.format(", known_good='good.npz'")).scons(env=project.hook(NO_ONNXRUNTIME))
    assert project.manifest()["verification"]["reference"] == "known-good outputs"
    assert "not a known-good file" in project.command("known-good", "m_tinygrad.pkl", "real.npz", status=1)


def test_a_model_that_seeded_inputs_cannot_check_asks_for_real_ones(project):
    graph = graphs.Graph()
    graph.output(graph.op("Sqrt", graph.op("Sub", graph.input((4,), "x"), graph.constant(10_000, np.float32))))
    assert "nothing can be checked" in project.declare(MODEL.format(""), m=graph.model()).refusal()
    real = np.array([10_001, 10_004, 10_009, 10_016], np.float32)
    np.savez(project / "real.npz", x=real)
    project.declare(MODEL.format(", inputs='real.npz'")).scons()
    assert project.load()(x=real)["y0"].tolist() == [1, 2, 3, 4]


def test_a_pickle_that_ignores_its_inputs_fails(project):
    """In the process that traced it, a JIT can answer from that process's buffers."""
    tinygrad = project.declare(MODEL.format(""), m=graphs.dense()).copy_tinygrad()
    with (tinygrad / "engine/jit.py").open("a") as file:
        file.write(
            "\nCapturedJit.__reduce__ = lambda j: (CapturedJit, (j.ret, "
            "j._linear.replace(src=j._linear.src[1:]), j.expected_names, j.expected_input_info))\n"
        )
    assert "verification against onnxruntime failed" in project.refusal()


def test_integer_outputs_are_exact_unless_a_tolerance_is_given(project):
    graph = graphs.Graph()
    scaled = graph.op("MatMul", graph.input((1, 8)), graph.constant(graph.random.normal(0, 10, (8, 512)), np.float32))
    graph.output(graph.op("Cast", scaled, to=6))
    env = faulty_compiler(project, "s/vec value = sums/vec value = 1.002f * sums/")
    assert "output 'y0' differs in" in project.declare(MODEL.format(""), m=graph.model()).refusal(env=env)
    project.declare(MODEL.format(", tolerance=0.2")).scons(env=env)
    assert 0 < project.manifest()["verification"]["errors"]["y0"] < 0.2
