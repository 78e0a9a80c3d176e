"""What verification sees, and what it lets pass, at each precision."""

import dataclasses

import numpy as np
import onnx
import pytest

from scons_tinygrad import Error
from scons_tinygrad.formats import manifest as manifests
from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.onnx_cut import Cut
from scons_tinygrad.formats.precision import Halves
from scons_tinygrad.host import cpu
from scons_tinygrad.verify.reference import skeleton
from scons_tinygrad.verify.reference.model import Reference
from support import graphs
from support.graphs import Graph
from support.networks import assert_sees_small_scores, detector, product
from support.texts import model_of


@pytest.mark.parametrize("seed", range(3))
def test_the_references_depthwise_convolutions_are_onnxruntimes_plain_ones(tmp_path, seed):
    graph = Graph(seed)
    for channels in (4, 6, 12, 16, 20, 40):
        size, strides, dilations = (graph.random.integers(1, most, 2).tolist() for most in (6, 3, 3))
        placement = {"strides": strides, "dilations": dilations, "pads": graph.random.integers(0, 4, 4).tolist()}
        weights = [graph.weights(channels, 1, *size), graph.weights(channels)][: graph.random.integers(1, 3)]
        graph.output(graph.op("Conv", graph.input((2, channels, 9, 21)), *weights, group=channels, **placement))
    onnx.save(graph.model(), path := tmp_path / "m.onnx")
    inputs = {
        f"x{n}": graph.random.random((2, count, 9, 21), np.float32) for n, count in enumerate((4, 6, 12, 16, 20, 40))
    }
    reference = Reference(skeleton.read(ModelFile(path), Cut()), Halves.NOWHERE, "onnxruntime")
    graphs.assert_close(reference.exact(inputs).outputs, graphs.reference(path, inputs), 1e-6)
    graphs.assert_close(reference.trials([inputs])[0], graphs.reference(path, inputs), 1e-4)
    if cpu.machine() == "x86_64":
        assert sum(node.op_type == "ReorderOutput" for node in reference._noisy.graph.node) == 5


def test_scores_near_zero_are_seen_beside_large_boxes(builder):
    assert_sees_small_scores(builder, "cpu")


def test_the_test_vectors_and_diff_see_what_the_build_sees(builder):
    builder.build(detector())
    builder.build(detector(score_factor=0), "zeroed")
    builder.build(detector(), "plain", optimize=False)
    assert builder.command_json("diff", "m_tinygrad.pkl", "plain_tinygrad.pkl")["beyond_rounding"] == {"found": None}
    assert "'found' differs in 48 of 112" in builder.command("diff", "m_tinygrad.pkl", "zeroed_tinygrad.pkl")
    sound, zeroed = (manifests.read(builder / f"{name}_tinygrad.pkl") for name in ("m", "zeroed"))
    dataclasses.replace(zeroed, vectors=sound.vectors, source=sound.source).write(builder / "zeroed_tinygrad.pkl")
    assert "its test vectors fail here: output 'found'" in builder.command("verify", "zeroed_tinygrad.pkl", status=1)
    dataclasses.replace(zeroed, source=sound.source).write(builder / "zeroed_tinygrad.pkl")
    output = builder.command("verify", "zeroed_tinygrad.pkl", "--onnx", "m.onnx", status=1)
    assert "against m.onnx, output 'found' differs in 48 of 112" in output


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_what_is_computed_in_fp32_is_held_to_fp32(builder, dtype):
    builder.save("m", product(dtype))
    assert "differs in" in builder.refusal(mutant=product(dtype, 1.002))
    builder.build()
    checked = builder.manifest()["verification"]
    assert (checked["precision"], checked["fp16_cost"]) == ({"y0": "fp32"}, {})


def test_a_sample_that_overflows_fp16_is_left_out_and_a_real_input_that_does_fails(builder):
    graph = Graph()
    x = graph.input((1, 3, 8, 8), "x", np.float16)
    normalised = graph.op("InstanceNormalization", x, *(graph.weights(3, dtype=np.float16) for _ in range(2)))
    graph.output(graph.op("Add", normalised, graph.op("Mul", x, graph.constant(100, np.float16))))
    # tinygrad's kernels round every half. Ours round only what they store, which here is nothing.
    builder.build(graph.model(), profile="cross-cuda", optimize=False)
    assert "overflows fp16" in builder.manifest()["verification"]["left_out"]["wide sample 3"]
    assert [vector["kind"] for vector in builder.manifest()["vectors"][:3]] == ["unit", "picture", "medium"]
    np.savez(builder / "real.npz", x=np.arange(900, 1092).reshape(1, 3, 8, 8))
    output = builder.refusal(profile="cross-cuda", optimize=False, inputs="real.npz")
    assert "inf, not" in output and "on real input 0" in output


def test_a_norm_of_one_number_repeated_may_show_the_rounding_of_its_mean(builder):
    graph = Graph()
    repeated = graph.op(
        "Gather", graph.op("MatMul", graph.input((40, 8)), graph.weights(8, 1)), graph.constant([0] * 7), axis=1
    )
    graph.output(graph.op("LayerNormalization", repeated, graph.weights(7), graph.constant([1] * 7, np.float32)))
    builder.build(graph.model())
    np.testing.assert_allclose(builder.load()(x0=np.ones((40, 8), np.float32))["y0"], 1, atol=1e-4)


def ranking(largest=1, twins_swapped=False):
    """Each column has a twin that differs only by rounding, so every rank is near a tie, and either may win."""
    graph = Graph()
    x, columns = graph.input((1, 96, 32)), graph.random.normal(0, 0.3, (32, 6)).astype(np.float32)
    backwards = graph.op("Gather", x, graph.constant(np.arange(32)[::-1]), axis=2)
    twins = [
        graph.op("MatMul", x, graph.constant(columns)),
        graph.op("MatMul", backwards, graph.constant(columns[::-1])),
    ]
    scores = graph.op("Concat", *twins[:: -1 if twins_swapped else 1], axis=2)
    graph.output(graph.op("ArgMax", scores, axis=2), "classes")
    flat = graph.op("Reshape", scores, graph.constant([-1]))
    values, places = graph.op("TopK", flat, graph.constant([9]), largest=largest, results=2)
    graph.output(values, "values")
    graph.output(graph.op("Gather", graph.weights(96 * 12, 4), places), "boxes")
    return graph.model()


def test_ranks_may_differ_only_near_a_tie(builder):
    builder.build(ranking(), mutant=ranking(twins_swapped=True))
    assert builder.manifest()["verification"]["errors"]["classes"] > 0.01
    assert builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")
    assert "output 'values' differs" in builder.refusal(mutant=ranking(largest=0))


def classifier(shift=0):
    graph = Graph()
    offsets = graph.constant([shift, 0, 0, 0], np.float32)
    graph.output(
        graph.op(
            "ArgMax", graph.op("Add", graph.op("MatMul", graph.input((999, 8)), graph.weights(8, 4)), offsets), axis=1
        )
    )
    return graph.model()


def test_a_rank_that_is_not_near_a_tie_is_exact(builder):
    output = builder.refusal(classifier(), mutant=classifier(shift=0.01))
    assert "output 'y0' differs in" in output


def quantised_network(bias_steps=0):
    """A rounding that tips the other way grows layer by layer."""
    graph, step, channels = Graph(opset=13), 0.0079, 3

    def rounded(value, scale, zero):
        settings = graph.constant(scale, np.float32), graph.constant(zero, np.uint8)
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", value, *settings), *settings)

    x = rounded(graph.input((1, 3, 48, 48)), step, 128)
    for layer in range(4):
        levels = graph.constant(graph.random.integers(-127, 128, (16, channels, 3, 3)), np.int8)
        weights = graph.op("DequantizeLinear", levels, graph.constant((2 / 9 / channels) ** 0.5 / 73, np.float32))
        bias = graph.random.normal(0, 0.05, 16) + (layer == 3) * bias_steps * 0.0137 * (np.arange(16) == 5)
        x = graph.op("Conv", x, weights, graph.constant(bias, np.float32), pads=[1] * 4)
        x, channels = rounded(graph.op("Relu", x), 0.0137, 0), 16
    graph.output(x)
    return graph.model()


def test_an_int8_network_needs_no_tolerance_and_a_channel_two_steps_off_fails(builder):
    builder.save("m", quantised_network())
    assert " means; the worst is [:, " in builder.refusal(mutant=quantised_network(2))
    builder.build()
    assert builder.manifest()["verification"]["precision"] == {"y0": "int8"}
    assert builder.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx").startswith("ok")


def test_integer_products_are_judged_by_sums_that_do_not_saturate(builder):
    graph = Graph(opset=13)
    weights = graph.random.integers(-127, 128, (64, 16)).astype(np.int8)
    graph.output(graph.op("MatMulInteger", graph.input((8, 64), "x", np.uint8), graph.constant(weights)))
    builder.build(graph.model())
    x = np.full((8, 64), 255, np.uint8)
    assert (builder.load()(x=x)["y0"] == x.astype(np.int32) @ weights).all()


@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_a_recurrent_layer_that_returns_only_its_state_passes(builder, kind):
    graph, gates = Graph(), 3 + (kind == "LSTM")
    states = [graph.input((1, 1, 16)) for _ in range(gates - 2)]
    weights = [graph.weights(1, gates * 16, size) for size in (8, 16)]
    _, last = graph.op(kind, graph.input((3, 1, 8)), *weights, "", "", *states, hidden_size=16, results=2)
    graph.nodes[-1].output[0] = ""
    graph.output(last)
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx")


def test_fp16_attention_is_computed_in_fp32_on_a_cpu(builder):
    graph = Graph(opset=23)
    graph.output(graph.op("Attention", *(graph.input((1, 2, 5, 6), dtype=np.float16) for _ in range(3))))
    builder.build(graph.model())
    assert builder.manifest()["verification"]["errors"]["y0"] < 1e-5


def test_interpolation_between_values_of_very_different_sizes_passes(builder):
    graph = Graph()
    for mode in ("linear", "cubic"):
        graph.output(graph.op("Resize", graph.input((1, 1, 4, 4)), "", "", graph.constant([1, 1, 9, 10]), mode=mode))
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx")


def millimetres(factor=1):
    graph = Graph()
    lengths = graph.op("MatMul", graph.input((64, 8)), graph.weights(8, 4))
    graph.output(graph.op("Cast", graph.op("Mul", lengths, graph.constant([1, 1, 1, factor * 1e6], np.float32)), to=6))
    return graph.model()


def test_a_rounded_quantity_may_be_near_its_value_and_no_further(builder):
    builder.save("m", millimetres())
    assert "output 'y0' differs in" in builder.refusal(mutant=millimetres(1.01))
    builder.build()


def best_boxes(factor=1):
    graph = Graph()
    x = graph.input((256, 8), dtype=np.float16)
    scores = graph.op("MatMul", x, graph.weights(8, dtype=np.float16))
    boxes = graph.op("Sigmoid", graph.op("MatMul", x, graph.weights(8, 4, dtype=np.float16)))
    _, places = graph.op("TopK", scores, graph.constant([20]), results=2)
    graph.output(graph.op("Gather", graph.op("Mul", boxes, graph.constant([1, factor, 1, 1], np.float16)), places))
    return graph.model()


def test_boxes_that_fp16_ranks_are_held_by_their_means(builder):
    builder.save("m", best_boxes())
    assert "output 'y0' differs" in builder.refusal(profile="cross-cuda", mutant=best_boxes(0.5))
    builder.build(profile="cross-cuda")


def test_the_log_of_a_probability_that_underflows_on_wide_inputs_passes(builder):
    graph = Graph()
    graph.output(graph.op("Log", graph.op("Softmax", graph.op("MatMul", graph.input((1, 32)), graph.weights(32, 100)))))
    builder.build(graph.model())
    assert "underflows fp32" in builder.manifest()["verification"]["left_out"]["wide sample 3"]


@pytest.mark.parametrize("opset", [22, 23])
def test_a_wrong_score_beside_a_large_coordinate_is_found_after_a_loop(builder, opset):
    def model(scale):
        text = f"""(float[2] x) => (float[2] y) <int64 count = {{2}}, bool on = {{1}}> {{
            z = Loop<body=step (int64 i, bool c, float[2] v) => (bool d, float[2] w) {{
                d = Identity(c)
                w = Cos(v)
            }}>(count, on, x)
            y = Mul(z, [400.0, {scale}])
        }}"""
        return model_of(text, opset=opset)

    builder.save("m", model(0.01))
    assert "output 'y' differs" in builder.refusal(mutant=model(0.011))
    builder.build()


@pytest.mark.parametrize("dtype", ["float", "float16", "double"])
@pytest.mark.parametrize("opset", [16, 22])
def test_a_wrong_score_beside_a_large_coordinate_is_found_after_a_scan(builder, opset, dtype):
    def model(scale):
        text = f"""({dtype}[2] first, {dtype}[5,2] x) => (y, ones) {{
            last, sums, ones = Scan<num_scan_inputs=1, body=step ({dtype}[2] v, {dtype}[2] row) => (w, sum, one) {{
                w = Add(v, row)
                sum = Tanh(w)
                one = Constant<value={dtype}[1] {{1}}>()
            }}>(first, x)
            y = Mul(Cast<to=1>(sums), [40000.0, {scale}])
        }}"""
        return model_of(text, opset=opset)

    builder.save("m", model(0.01))
    assert "output 'y' differs" in builder.refusal(mutant=model(0.011))
    builder.build()
    assert not builder.warnings()


def summed_newton(scale=1.0, opset=20):
    """Its threshold is below the noise of a trial, so there it never ends."""
    text = f"""(float[8] x) => (float[16] y) <bool on = {{1}}> {{
        square = Add(Abs(x), 1.0)
        root, sum = Loop<body=newton (int64 i, bool c, float[8] old, float[8] a) => (goes_on, new, b) {{
            new = Mul(Add(old, Div(square, old)), 0.5)
            b = Add(a, new)
            goes_on = Greater(ReduceMax<keepdims=0>(Div(Abs(Sub(new, old)), new)), 0.000001)
        }}>(, on, square, square)
        y = Concat<axis=0>(root, Mul(sum, {scale}))
    }}"""
    return model_of(text, opset=opset)


@pytest.mark.parametrize("opset", [17, 23])
def test_a_wrong_sum_is_found_after_a_loop_that_converges_below_the_noise(builder, opset):
    built = builder.build(summed_newton(opset=opset))
    assert built(x=np.full(8, 8, np.float32))["y"][:8] == pytest.approx([3] * 8)
    assert "says little of small elements" in builder.warnings()
    assert "output 'y' differs" in builder.refusal(mutant=summed_newton(1.01, opset))


def test_a_trial_that_does_not_converge_is_given_up_early(tmp_path):
    onnx.save(summed_newton(), path := tmp_path / "m.onnx")
    reference = Reference(skeleton.read(ModelFile(path), Cut()), Halves.NOWHERE, "onnxruntime")
    inputs = {"x": np.arange(8, dtype=np.float32)}
    reference.exact(inputs)
    assert [allowed.item() for allowed in reference._feed_of_loops.values()] == [1024]
    with pytest.raises(Error):
        reference.trials([inputs])


def test_the_trials_of_a_long_loop_with_a_condition_run_to_its_end(builder):
    def model(scale):
        return model_of(f"""(float[2] x) => (float[2] y) <bool on = {{1}}> {{
            sum = Loop<body=step (int64 i, bool c, float[2] v) => (bool goes_on, float[2] w) {{
                w = Add(v, Add(Sigmoid(x), 1.0))
                goes_on = Less(Cast<to=1>(i), Add(Mul(Sigmoid(Gather(x, 0)), 0.5), 600.25))
            }}>(, on, x)
            y = Mul(sum, {scale})
        }}""")

    builder.build(model(1.0))
    assert not builder.warnings()
    assert "output 'y' differs" in builder.refusal(mutant=model(1.02))


def test_noise_may_take_a_length_past_a_capacity_that_is_enough(builder):
    def model(scale):
        return model_of(f"""(float[2] x) => (y) {{
            steps = Range(0.0, Ceil(Mul(Sigmoid(Gather(x, 0)), 10.0)), 1.0)
            y = Mul(steps, Mul(Gather(x, 1), {scale}))
        }}""")

    np.savez(builder / "real.npz", x=np.float32([30, 2]))
    built = builder.build(model(1.0), capacity=10, inputs="real.npz")
    assert built(x=np.float32([30, 2]))["y"].tolist() == list(range(0, 20, 2))
    assert not builder.warnings()
    assert "output 'y' differs" in builder.refusal(capacity=10, mutant=model(1.01))


def test_state_is_checked_where_noise_stops_the_model(builder, monkeypatch):
    def refuse(*_):
        raise Error("the sizes do not match")

    def model(factor):
        return model_of(
            f"(float[4] x, float[4] h) => (float[4] y, float[4] g) {{ y = Neg(x)  g = Add(x, Mul(h, {factor})) }}"
        )

    monkeypatch.setattr(Reference, "trials", refuse)
    builder.build(model(0.5), state={"h": "g"})
    assert "says little of small elements. Choose the share with `tolerance`" in builder.warnings()
    assert builder.manifest()["verification"]["left_out"] == {"the trials with noise": "the sizes do not match"}
    assert "step 2 of a sequence" in builder.refusal(state={"h": "g"}, mutant=model(0.6))
    builder.build(model(0.5), "chosen", state={"h": "g"}, tolerance=1e-6)
    assert not builder.warnings("chosen_tinygrad.pkl")


def test_a_constant_branch_may_choose_a_size(builder):
    def scales(name, factor):
        value = onnx.numpy_helper.from_array(np.float32([1, 1, factor, factor]))
        result = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [4])
        return onnx.helper.make_graph([onnx.helper.make_node("Constant", [], [name], value=value)], name, [], [result])

    graph = Graph()
    chosen = graph.op("If", graph.constant(True), then_branch=scales("twice", 2), else_branch=scales("thrice", 3))
    graph.output(graph.op("Resize", graph.op("Exp", graph.input((1, 1, 4, 4))), "", chosen))
    builder.build(graph.model())
    checked = builder.manifest()["verification"]
    assert checked["reference"] == "onnxruntime" and "the trials with noise" not in checked["left_out"]


def checked_by_onnxruntime(builder, graph):
    builder.build(graph.model())
    assert builder.manifest()["verification"]["reference"] == "onnxruntime"
    return builder.load()


def test_a_sum_of_nothing_but_tiny_sigmoids_passes(builder):
    """onnxruntime's own are all zero."""
    graph, weights = Graph(), np.float32([[1, -2], [3, 5]])
    logits = graph.op("Sub", graph.input((1, 2), "x"), graph.constant(22, np.float32))
    graph.output(graph.op("MatMul", graph.op("Sigmoid", logits), graph.constant(weights)), "y")
    found = checked_by_onnxruntime(builder, graph)(x=np.zeros((1, 2), np.float32))["y"]
    np.testing.assert_allclose(found[0], np.exp(-22) * weights.sum(0), 1e-5)


def test_an_opset_whose_maximum_does_not_broadcast_is_checked(builder):
    graph = Graph(opset=7)
    for dtype in (np.float32, np.float16):
        graph.output(graph.op("ReduceLogSumExp", graph.input((2, 3), dtype=dtype), axes=[1]))
    graph.output(graph.op("Upsample", graph.input((1, 1, 3, 3), dtype=np.uint8), scales=[1.0, 1, 2, 2], mode="linear"))
    checked_by_onnxruntime(builder, graph)


def test_every_integer_counts_in_a_log_sum(builder):
    graph, terms = Graph(), np.int32([[3, 2, 2, 2, 2, 2, 2]] * 20)
    graph.output(graph.op("ReduceLogSumExp", graph.input(terms.shape, "x", np.int32), graph.constant([1])), "y")
    found = checked_by_onnxruntime(builder, graph)(x=terms)["y"]
    assert (found == int(np.log(np.exp(terms[0]).sum()))).all()


def test_a_flow_that_noise_moves_by_whole_pixels(builder):
    """The picture sample has flat colours, so that a trial can land far away and still read the same."""
    model = model_of("""(float[1,3,64,64] image) => (float[1,3,64,64] y) {
        flow = Sin(Mul(Tanh(Mul(Slice(image, [0], [2], [1]), [0.01])), [20000.0]))
        y = GridSample(image, Transpose<perm=[0,2,3,1]>(flow)) }""")
    builder.build(model)
    assert "by whole pixels" in builder.manifest()["verification"]["left_out"]["picture sample 2"]


def test_peaks_that_are_equal_only_as_halves(builder):
    model = model_of("""(float16[1,4,48,48] x) => (float16[1,4,48,48] y) {
        heat = Sigmoid(Mul(x, Cast<to=10>([0.05])))
        y = Mul(heat, Cast<to=10>(Equal(heat, MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(heat)))) }""")
    builder.build(model, profile="cross-cuda")
    assert builder.manifest()["verification"]["precision"] == {"y": "fp16"}
