"""Planted faults fail the build."""

import numpy as np
import pytest

from scons_tinygrad.formats.manifest import TensorSpec
from scons_tinygrad.verify import cases, compare, limits, vectors
from scons_tinygrad.verify.samples import Kind, Sample
from support import graphs
from support.faults import faulty_compiler


def test_a_tolerance_can_be_set_per_model(builder):
    env = faulty_compiler(builder, "s/vec value = sums/vec value = 1.002f * sums/")
    assert "(rounding explains " in builder.refusal(graphs.dense(), env=env)
    assert "(tolerance 0.001)" in builder.refusal(tolerance=1e-3, env=env)
    builder.build(tolerance=1e-2, env=env)
    assert 1e-3 < builder.manifest()["verification"]["errors"]["y"] < 1e-2


def test_an_output_that_the_samples_leave_at_zero_is_named(builder):
    graph = graphs.Graph()
    graph.output(graph.op("Relu", graph.op("Sub", graph.input((4,), "x"), graph.constant(10_000, np.float32))), "rare")
    builder.build(graph.model())
    assert "output 'rare' would pass with its values halved" in builder.warnings()
    np.savez(builder / "real.npz", x=[20_000] * 4)
    builder.build(inputs="real.npz")
    assert "would pass" not in builder.warnings()


def two_outputs(factor=1.0):
    graph = graphs.Graph()
    x = graph.op("MatMul", graph.input((1, 8)), graph.weights(8, 16))
    graph.output(x, "boxes")
    graph.output(graph.op("Mul", x, graph.constant(factor, np.float32)), "scores")
    return graph.model()


def test_a_tolerance_can_be_set_per_output(builder):
    mutant = two_outputs(1.005)
    assert "output 'scores' differs" in builder.refusal(two_outputs(), tolerance={"boxes": 1e-2}, mutant=mutant)
    assert "Did you mean 'scores'?" in builder.refusal(tolerance={"score": 1e-2}, mutant=mutant)
    builder.build(tolerance={"scores": 1e-2}, mutant=mutant)
    assert builder.manifest()["verification"]["errors"]["scores"] == pytest.approx(0.005)
    assert builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


@pytest.mark.parametrize(("shape", "bound", "sample"), [((3,), 3000, "wide"), ((1, 3, 8, 8), 200, "picture")])
def test_a_fault_that_needs_large_values_is_seen(builder, shape, bound, sample):
    def clipped(highest):
        graph = graphs.Graph()
        graph.output(graph.op("Min", graph.input(shape), graph.constant(highest, np.float32)))
        return graph.model()

    builder.save("m", clipped(1e9))
    assert f"on {sample} sample" in builder.refusal(mutant=clipped(bound))


def test_a_scatter_never_keeps_the_frames_before(builder):
    graph = graphs.Graph()
    position = graph.op("Clip", graph.input((1, 1), "x"), *(graph.constant(bound, np.float32) for bound in (0, 15)))
    zeros = graph.constant(np.zeros((16, 2)), np.float32)
    graph.output(graph.op("ScatterND", zeros, graph.op("Cast", position, to=7), graph.input((1, 2), "feature")), "grid")
    # Without the kernel that copies the zeros in, each frame's writes stay.
    env = faulty_compiler(builder, "/long column = MIN(vector . [0-9]*, [1-9]/s/$/ continue;/")
    assert "failed: output 'grid' " in builder.refusal(graph.model(), env=env)
    model = builder.build()
    assert [np.flatnonzero(model(x=[[x]], feature=[[1, 1]])["grid"][:, 0]).tolist() for x in (7, 3)] == [[7], [3]]


def test_a_kernel_that_writes_to_its_input_fails(builder):
    graph = graphs.Graph()
    graph.output(graph.op("Relu", graph.input((64,), "img")))
    env = faulty_compiler(builder, "/^void kernel/s/$/ operands[1][0] = 1;/")
    assert "it writes to the caller's input 'img'" in builder.refusal(graph.model(), env=env)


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


def test_a_model_that_seeded_inputs_cannot_check_asks_for_real_ones(builder):
    graph = graphs.Graph()
    graph.output(graph.op("Sqrt", graph.op("Sub", graph.input((4,), "x"), graph.constant(10_000, np.float32))))
    assert "nothing can be checked" in builder.refusal(graph.model())
    real = np.array([10_001, 10_004, 10_009, 10_016], np.float32)
    np.savez(builder / "real.npz", x=real)
    builder.build(inputs="real.npz")
    assert builder.load()(x=real)["y0"].tolist() == [1, 2, 3, 4]


def test_integer_outputs_are_exact_unless_a_tolerance_is_given(builder):
    graph = graphs.Graph()
    scaled = graph.op("MatMul", graph.input((1, 8)), graph.constant(graph.random.normal(0, 10, (8, 512)), np.float32))
    graph.output(graph.op("Cast", scaled, to=6))
    env = faulty_compiler(builder, "s/vec value = sums/vec value = 1.002f * sums/")
    assert "output 'y0' differs in" in builder.refusal(graph.model(), env=env)
    builder.build(tolerance=0.2, env=env)
    assert 0 < builder.manifest()["verification"]["errors"]["y0"] < 0.2
