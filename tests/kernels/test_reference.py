"""Where the reference spells an operator out, it gives what ONNX or onnxruntime defines, and sound models pass."""

import contextlib
import math

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.verify.reference import model as reference_model
from scons_tinygrad.verify.reference import skeleton
from scons_tinygrad.verify.reference.model import Reference
from scons_tinygrad.verify.reference.perturb import Noise
from support import graphs
from support.graphs import Graph
from support.texts import model_of


def exact(tmp_path, model, inputs):
    onnx.save(model, tmp_path / "m.onnx")
    reference = Reference(skeleton.read(ModelFile(tmp_path / "m.onnx"), Cut()), Halves.NOWHERE, "onnxruntime")
    return reference.exact(inputs).outputs


def windows_with_same_padding(seed, *, spelled_out=False):
    graph = Graph(seed, opset=19)
    sides = graph.random.integers(7, 14, 2)
    x = graph.input((1, 2, *sides.tolist()), "x")
    for op, settings in [("Conv", {}), ("MaxPool", {}), ("AveragePool", {}), ("AveragePool", {"count_include_pad": 1})]:
        for mode in ("SAME_UPPER", "SAME_LOWER"):
            size, strides, dilations = (graph.random.integers(1, most, 2) for most in (4, 6, 3))
            totals = np.maximum((-(-sides // strides) - 1) * strides + (size - 1) * dilations + 1 - sides, 0)
            before = (totals + (mode == "SAME_LOWER")) // 2
            margins = {"pads": [*before.tolist(), *(totals - before).tolist()]} if spelled_out else {"auto_pad": mode}
            window = {"kernel_shape": size.tolist(), "strides": strides.tolist(), "dilations": dilations.tolist()}
            weights = [graph.weights(3, 2, *size)] * (op == "Conv")
            graph.output(graph.op(op, x, *weights, **settings, **window, **margins))
    return graph.model(), {"x": graph.random.normal(size=(1, 2, *sides)).astype(np.float32)}


# With seed 2, onnx's evaluator fails on a dilated window.
@pytest.mark.parametrize("seed", [0, 1, *range(3, 12)])
def test_same_padding_is_that_of_the_specification(tmp_path, seed):
    model, inputs = windows_with_same_padding(seed)
    evaluator = ReferenceEvaluator(windows_with_same_padding(seed, spelled_out=True)[0])
    graphs.assert_close(exact(tmp_path, model, inputs), dict(zip(evaluator.output_names, evaluator.run(None, inputs))))


def test_same_padding_passes_verification(builder):
    builder.build(windows_with_same_padding(0)[0])
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"


def quantised_lstm(seed, direction):
    graph, ways = Graph(seed, opset=13), 1 + (direction == "bidirectional")
    levels = [graph.constant(graph.random.integers(-63, 64, (ways, depth, 64)), np.int8) for depth in (20, 16)]
    shape = (ways, 64) if seed % 2 else (ways,)
    settings = [graph.constant(graph.random.uniform(0.004, 0.008, shape), "f"), graph.constant(np.zeros(shape), "i1")]
    state = [graph.input((ways, 2, 16), name) if seed % 2 else "" for name in "hc"]
    operands = graph.input((12, 2, 20), "x"), *levels, graph.weights(ways, 128), "", *state, "", *settings * 2
    attributes = {"hidden_size": 16, "direction": direction, "domain": "com.microsoft"}
    for result in graph.op("DynamicQuantizeLSTM", *operands, results=3, **attributes):
        graph.output(result)
    sides = {value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim] for value in graph.inputs}
    return graph.model(), {name: graph.random.normal(0, 0.5, own).astype(np.float32) for name, own in sides.items()}


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("seed", range(2))
def test_the_quantised_lstm_is_onnxruntimes(tmp_path, seed, direction):
    model, inputs = quantised_lstm(seed, direction)
    graphs.assert_close(exact(tmp_path, model, inputs), graphs.reference(tmp_path / "m.onnx", inputs), 1e-5)


def test_quantised_lstms_pass_verification(builder):
    models = {f"m{seed}": quantised_lstm(seed, ["bidirectional", "forward"][seed % 3 == 2])[0] for seed in range(5)}
    for name, model in models.items():
        builder.build(model, name)
        checked = builder.manifest(f"{name}_tinygrad.pkl")["verification"]
        assert checked["reference"] == "onnxruntime" and not checked["unseen"]
        assert "the trials with noise" not in checked["left_out"]


@pytest.mark.parametrize("operator", ["Scan", "Loop"])
@pytest.mark.parametrize(
    ("carried", "stacked", "last", "rows"),
    [
        ("sum", "sum", 7, [1, 3, 7]),
        ("sum", "row", 7, [1, 2, 4]),
        ("sum", "old", 7, [0, 1, 3]),
        ("old", "sum", 0, [1, 2, 4]),
    ],
)
def test_a_body_may_repeat_a_result_or_return_an_input(builder, operator, carried, stacked, last, rows):
    results = f"float[1] {carried}, float[1] {stacked}"
    calls = {
        "Scan": f"""Scan<num_scan_inputs=1, body=step (float[1] old, float[1] row) => ({results}) {{
            sum = Add(old, row)
        }}>(first, x)""",
        "Loop": f"""Loop<body=step (int64 i, bool c, float[1] old) => (bool c, {results}) {{
            row = Gather(x, i)
            sum = Add(old, row)
        }}>(3, , first)""",
    }
    built = builder.build(model_of(f"(float[1] first, float[3,1] x) => (y, ys) {{ y, ys = {calls[operator]} }}"))
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    found = built(first=np.float32([0]), x=np.float32([[1], [2], [4]]))
    assert (found["y"].item(), found["ys"].ravel().tolist()) == (last, rows)


def test_reductions_of_weights_keep_their_own_types(builder):
    model = model_of("""(float[2] x, float16[2] h) => (y, z) <float[2,2] w = {1, 2, 4, 3}> {
        halves = Cast<to=10>(w)
        y = If<
            then_branch=first () => (float[2] p) { most = ReduceMax<keepdims=0>(w, [1])  p = Mul(x, most) },
            else_branch=second () => (float[2] q) { most = ReduceMax<keepdims=0>(halves, [0])  q = Cast<to=1>(most) }
        >(Greater(Gather(x, 0), 0.0))
        z = Mul(h, ReduceMin<keepdims=0>(CastLike(w, h), [1]))
    }""")
    built = builder.build(model)
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    for sign, expected in ((1, [2, 4]), (-1, [4, 3])):
        found = built(x=np.float32([sign, sign]), h=np.float16([2, 2]))
        assert (found["y"].tolist(), found["z"].tolist()) == (expected, [2, 6])


def test_a_normalisation_of_one_pixel_gives_its_bias(builder):
    graph, bias = Graph(opset=21), np.linspace(-1, 1, 24, dtype=np.float32)
    x, settings = graph.input((1, 24, 1, 1), "x"), (graph.weights(24), graph.constant(bias))
    graph.output(graph.op("InstanceNormalization", x, *settings))
    graph.output(graph.op("GroupNormalization", x, *settings, num_groups=24))
    graph.output(
        graph.op("Add", graph.op("LayerNormalization", x, graph.weights(1)), graph.constant(bias[:, None, None]))
    )
    builder.build(graph.model())
    for output in builder.load()(x=np.full((1, 24, 1, 1), 5000, np.float32)).values():
        np.testing.assert_allclose(output.ravel(), bias, atol=1e-6)


def test_a_long_mean_does_not_drift(tmp_path):
    model = model_of("(float[1,1,1024,1024] x) => (a, b) { a = ReduceMean(x)  b = GlobalAveragePool(x) }")
    model = onnx.shape_inference.infer_shapes(model)
    for mean in exact(tmp_path, model, {"x": np.full((1, 1, 1024, 1024), 0.1, np.float32)}).values():
        assert mean.shape == (1, 1, 1, 1) and mean == np.float32(0.1)


@pytest.mark.parametrize("profile", ["cpu", "cross-cuda"])
def test_one_mean_of_terms_that_share_their_error_passes(builder, profile):
    model = model_of("""(float[1,3,512,512] x) => (float[1,1,1,1] y) {
        y = ReduceMean(InstanceNormalization(x, [1.0, 1.0, 1.0], [0.0, 0.0, 0.0])) }""")
    builder.build(model, profile=profile)
    assert builder.manifest()["verification"]["share_of_limit"]["y"] < 0.5


def test_onnxruntimes_quantised_pool_counts_the_taps_that_overhang(builder):
    graph = Graph()
    settings = [graph.constant(0.1, np.float32), graph.constant(3, np.uint8)] * 2
    window = {
        "ceil_mode": 1,
        "kernel_shape": [3, 2],
        "strides": [2, 2],
        "pads": [1, 0, 0, 0],
        "domain": "com.microsoft",
    }
    x = graph.input((1, 2, 5, 7), "x", np.uint8)
    for counts_margins in (0, 1):
        graph.output(graph.op("QLinearAveragePool", x, *settings, count_include_pad=counts_margins, **window))
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx", 1.01 / 128)


@pytest.mark.parametrize("opset", [21, 22, 24])
@pytest.mark.parametrize("shape", [(), (64, 64)])
def test_the_noise_in_a_loop_is_new_for_each_iteration_and_element(tmp_path, opset, shape):
    steps = (1 << 14) // math.prod(shape) + 4
    sides = f"[{','.join(map(str, shape))}]" if shape else ""
    text = f"""(float{sides} x) => (y) <int64 count = {{{steps}}}, bool on = {{1}}> {{
        y = Loop<body=step (int64 i, bool c) => (bool d, float{sides} w) {{
            d = Identity(c)
            w = Add(x, x)
        }}>(count, on)
    }}"""
    onnx.save(model_of(text, opset=opset), tmp_path / "m.onnx")
    reference = Reference(skeleton.read(ModelFile(tmp_path / "m.onnx"), Cut()), Halves.NOWHERE, "onnxruntime")
    inputs = {"x": np.ones(shape, np.float32)}
    assert (reference.exact(inputs).outputs["y"] == 2).all()
    errors = reference.trials([inputs])[0]["y"].astype(np.float64) / 2 - 1
    assert 0.5 < errors.std() / Noise.FLOAT32.value < 2 and abs(errors.mean()) < 0.05 * errors.std()
    for along in (np.moveaxis(errors, axis, 0) for axis in range(errors.ndim)):
        assert abs(np.corrcoef(along[1:].ravel(), along[:-1].ravel())[0, 1]) < 0.05


@pytest.mark.parametrize("opset", [21, 22])
def test_the_trials_of_a_large_model_with_a_loop_are_the_same_on_any_number_of_cores(tmp_path, monkeypatch, opset):
    for threshold in ("_WORK_FOR_A_THREAD", "_WORK_FOR_A_SESSION", "_WORK_FOR_A_COPIED_BYTE"):
        monkeypatch.setattr(reference_model, threshold, 0)
    text = """(float[4096] x) => (float[4096] y) <int64 count = {20}, bool on = {1}> {
        y = Loop<body=step (int64 i, bool c, float[4096] v) => (bool d, float[4096] w) {
            d = Identity(c)
            w = Cos(v)
        }>(count, on, x)
    }"""
    onnx.save(model_of(text, opset=opset), tmp_path / "m.onnx")
    inputs, runs, asked = {"x": np.ones(4096, np.float32)}, [], []
    for spare in (0, 3):

        def borrow(wanted, spare=spare):
            asked.append(wanted)
            return contextlib.nullcontext(spare)

        read = skeleton.read(ModelFile(tmp_path / "m.onnx"), Cut())
        reference = Reference(read, Halves.NOWHERE, "onnxruntime", borrow)
        expected = reference.exact(inputs).outputs["y"]
        runs.append(np.array([trial["y"] - expected for trial in reference.trials([inputs] * 4)]))
    assert asked == [3, 3] and np.array_equal(*runs) and 0 < np.abs(runs[0]).max() < 1e-3
    assert np.abs(np.corrcoef(runs[0]) - np.eye(4)).max() < 0.5  # each trial has noise of its own


def test_an_exporters_notes_are_left_out_of_the_sessions(tmp_path):
    model = model_of("(float[4] x) => (float[4] y) { y = Cos(x) }")
    model.graph.node[0].doc_string = note = "a stack trace\n" * 1000
    model.graph.node[0].metadata_props.add(key="pkg.torch.onnx.stack_trace", value=note)
    onnx.save(model, tmp_path / "m.onnx")
    assert skeleton.read(ModelFile(tmp_path / "m.onnx"), Cut()).model.ByteSize() < len(note) / 10
