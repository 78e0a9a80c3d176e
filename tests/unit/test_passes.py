"""The frontend and each pass alone, by numpy's evaluation of the graph against onnxruntime's."""

import numpy as np
import onnx
import onnx.parser
import pytest

from scons_tinygrad import Error
from scons_tinygrad.backends import cpu
from scons_tinygrad.backends.cpu.clang import Machine
from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir import primitives
from scons_tinygrad.compiler.ir.interpreter import check, interpret
from scons_tinygrad.compiler.passes.boundary import set_boundary
from scons_tinygrad.compiler.passes.fold_scales import fold_scales
from scons_tinygrad.compiler.passes.fuse import fuse
from scons_tinygrad.compiler.passes.halves import narrow_products, round_natively, widen_halves
from scons_tinygrad.compiler.passes.long_products import split_long_products
from scons_tinygrad.compiler.passes.pads import dissolve_pads
from scons_tinygrad.compiler.passes.sink_views import sink_views
from scons_tinygrad.formats.model_file import ModelFile
from scons_tinygrad.formats.precision import Halves
from support import graphs, random_graphs
from support.graphs import Graph


def imported(model):
    graph = onnx_model.load(model, ModelFile(None), {}).graph
    check(graph)
    return graph


def parsed(text, opset=18):
    return imported(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}, "my" : 1]> g {text}'))


def kinds(graph):
    return [
        primitive.op.name if hasattr(primitive, "op") else type(primitive).__name__
        for primitive in (value.producer.primitive for value in graph.computed())
    ]


def feeds_for(graph):
    random = np.random.default_rng(1)
    return {name: random.normal(size=value.shape).astype(value.dtype) for name, value in graph.inputs.items()}


def assert_alike(before, after, tolerance=1e-5):
    check(after)
    graphs.assert_close(interpret(after, feeds_for(before)), interpret(before, feeds_for(before)), tolerance)


@pytest.mark.parametrize(
    "last_passes",
    [
        [lambda graph: cpu.lowered(graph, Machine("x86_64", ()))],
        [dissolve_pads, sink_views, lambda graph: fuse(graph, 1000)],
    ],
    ids=["cpu", "gpu"],
)
@pytest.mark.parametrize("kind", random_graphs.KINDS)
def test_the_graph_is_well_formed_and_right_after_every_pass(tmp_path, kind, last_passes):
    onnx.save(model := random_graphs.of([kind], 20, 3), tmp_path / "m.onnx")
    graph = imported(model)
    feeds = feeds_for(graph)
    expected = graphs.reference(tmp_path / "m.onnx", feeds)
    for apply in (*pipeline.passes(Halves.NOWHERE), *last_passes):
        graph = apply(graph)
        check(graph)
        graphs.assert_close(interpret(graph, feeds), expected)


def test_a_view_after_a_product_moves_behind_the_arithmetic_but_not_into_a_norm():
    start = "(float[3, 4] x, float[4, 5] w, float[5, 3] r) => (float[5, 3] y) { p = MatMul(x, w)\n t = Transpose(p)\n"
    residual = parsed(start + "a = Add(t, r)\n y = Mul(a, t) }")
    assert kinds(fuse(sink_views(residual))) == ["Transpose", "Fused", "Transpose"]
    assert_alike(residual, sink_views(residual))
    normalised = parsed(start + "a = Add(t, r)\n y = Softmax(a) }")
    assert kinds(fuse(sink_views(normalised), 100)) == ["Fused", "Transpose", "Fused"]


def test_a_pad_joins_the_margins_of_a_convolution_only_if_it_holds_zeros():
    for fill, expected in ((0, ["Conv"]), (2, ["Take", "select", "select", "Conv"])):
        constants = f"<int64[8] p = {{0, 0, 1, 0, 0, 0, 2, 1}}, float f = {{{fill}}}>"
        graph = parsed(
            f"(float[1, 2, 4, 4] x, float[3, 2, 2, 2] w) => (float y) {constants} "
            f"{{ a = Pad(x, p, f)\n y = Conv(a, w) }}"
        )
        assert kinds(dissolve_pads(graph)) == expected
        assert_alike(graph, dissolve_pads(graph))


def test_narrowing_rounds_what_products_read_and_nothing_else():
    graph = parsed(
        "(float[3, 4] x, float[4, 4] w) => (float y, float a) { a = Abs(x)\n p = MatMul(a, w)\n y = Add(p, x) }"
    )
    feeds, narrowed = feeds_for(graph), narrow_products(graph)
    check(narrowed)
    left, right = (np.float64(np.float16(array)) for array in (np.abs(feeds["x"]), feeds["w"]))
    graphs.assert_close(interpret(narrowed, feeds), {"y": left @ right + feeds["x"], "a": np.abs(feeds["x"])}, 1e-6)


def test_narrowing_keeps_the_small_steps_of_a_state():
    graph = parsed(
        "(float[1, 3, 4] x, float[3, 4] step, float[4, 4] w) => (float y, float next_x) <int64[1] axes = {0}> {"
        "old = Squeeze(x, axes)\n new = Add(old, step)\n next_x = Unsqueeze(new, axes)\n"
        "p = MatMul(old, w)\n q = MatMul(new, w)\n y = Add(p, q) }"
    )
    feeds = feeds_for(graph)
    np.testing.assert_array_equal(interpret(narrow_products(graph), feeds)["next_x"], feeds["x"] + feeds["step"])


def test_narrowing_keeps_a_maximum_equal_to_its_element():
    graph = parsed(
        "(float[1, 1, 6, 6] x, float[6, 6] w) => (float heat, float y, float peaks) { heat = MatMul(x, w)\n"
        "top = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(heat)\n y = MatMul(top, w)\n"
        "same = Equal(heat, top)\n flags = Cast<to = 1>(same)\n"
        "unit = Constant<value = float[6, 1] {1, 1, 1, 1, 1, 1}>()\n peaks = MatMul(flags, unit) }"
    )
    found = interpret(narrow_products(graph), feeds_for(graph))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(found["heat"][0, 0], 1, "edge"), (3, 3))
    assert found["peaks"].ravel().tolist() == (found["heat"][0, 0] == windows.max((2, 3))).sum(1).tolist()


def test_two_branches_may_use_one_name():
    branch = (
        "then_branch = a () => (float[2] t) {{ t = {}(x) }}, else_branch = b () => (float[2] t) {{ t = Identity(x) }}"
    )
    body = f"p = If<{branch.format('Neg')}>(c)\n q = If<{branch.format('Abs')}>(c)\n y = Sub(q, p)"
    graph = parsed(f"(float[2] x) => (float[2] y) <bool c = {{1}}> {{ {body} }}")
    assert interpret(graph, {"x": [1, -2]})["y"].tolist() == [2, 0]


def test_nodes_may_come_in_any_order_but_not_in_a_circle():
    graph = parsed("(float[2] x) => (float[2] y) { y = Add(a, b)\n b = Neg(a)\n unused = Frobnicate(x)\n a = Abs(x) }")
    assert kinds(graph) == ["absolute", "negate", "add"]
    with pytest.raises(Error, match="depends on itself"):
        parsed("(float[2] x) => (float[2] y) { y = Add(x, b)\n b = Neg(y) }")


def test_a_local_function_takes_its_callers_attributes():
    function = (
        '<domain: "my", opset_import: ["" : 18]> Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }'
    )
    graph = parsed(f"(float[1] x) => (float[1] y) {{ h = my.Leak<slope = 0.5>(x)\n y = my.Leak(h) }} {function}")
    assert interpret(graph, {"x": [-200]})["y"].tolist() == [-1]


@pytest.mark.parametrize(("opset", "expected"), [(11, 0.25), (13, 0.5)])
def test_an_attributes_default_is_that_of_the_models_opset(opset, expected):
    graph = parsed("(float[1,2,2] x) => (float[1,2,2] y) { y = Softmax(x) }", opset)
    assert (interpret(graph, {"x": np.zeros((1, 2, 2))})["y"] == expected).all()


def normalised_conv(also_reads_conv=False, dtype=np.float32):
    graph = Graph()
    conv = graph.op(
        "Conv",
        graph.input((1, 3, 5, 5), dtype=dtype),
        graph.weights(4, 3, 3, 3, dtype=dtype),
        graph.weights(4, dtype=dtype),
    )
    settings = [*(graph.weights(4, dtype=dtype) for _ in range(3)), graph.constant([1, 2, 3, 4], dtype)]
    graph.output(graph.op("Relu", graph.op("BatchNormalization", conv, *settings)))
    if also_reads_conv:
        graph.output(conv)
    return imported(graph.model())


def test_a_batch_norm_folds_into_its_convolution():
    after = fold_scales(before := normalised_conv())
    assert_alike(before, after)
    assert kinds(after) == ["Conv", "add", "less", "select"] and set(after.computed()[0].producer.origins) == {
        "n0_0",
        "n1_0",
    }


@pytest.mark.parametrize("options", [{"also_reads_conv": True}, {"dtype": np.float16}])
def test_a_shared_convolution_and_half_weights_are_left_alone(options):
    before = widen_halves(normalised_conv(**options))
    assert kinds(fold_scales(before)) == kinds(before)


def test_widening_leaves_no_half_but_the_stored_weights():
    before = set_boundary(normalised_conv(dtype=np.float16))
    assert {value.dtype.name for side in (before.inputs, before.outputs) for value in side.values()} == {"float32"}
    assert_alike(before, after := widen_halves(before), 1e-2)
    assert "float16" not in {value.dtype.name for value in after.computed()}
    assert after.computed()[0].operands[1].data.dtype == np.float16


@pytest.mark.parametrize(
    ("apply", "expected"), [(widen_halves, ["rounded_to_half"]), (round_natively, ["convert"] * 2)]
)
def test_an_explicit_cast_to_half_rounds_either_way(apply, expected):
    graph = apply(parsed("(float[1] x) => (float[1] y) { h = Cast<to = 10>(x)\n y = Cast<to = 1>(h) }"))
    assert kinds(graph) == expected and interpret(graph, {"x": [2049.3]})["y"].tolist() == [2050]


def test_only_a_very_deep_product_is_cut_into_stretches():
    for depth, products in ((1000, 1), (40_001, 2)):
        before = parsed(f"(float[2,{depth}] a, float[{depth},3] b) => (float[2,3] y) {{ y = MatMul(a, b) }}")
        assert_alike(before, after := split_long_products(before))
        assert kinds(after).count("MatMul") == products


def test_fusion_keeps_what_two_kernels_read_and_remembers_every_node():
    after = fuse(before := normalised_conv(also_reads_conv=True))
    assert_alike(before, after)
    first, second = (value.producer for value in after.computed())
    assert isinstance(first.primitive.head, primitives.Conv) and second.primitive.head is None
    assert (first.origins, second.origins) == (("n0_0",), ("n1_0", "n2_0"))


@pytest.mark.parametrize("view", ["Transpose<perm=[0,2,3,1]>", "Squeeze"])
def test_arithmetic_sinks_beneath_the_views_of_one_element(view):
    graph = parsed(
        f"(float[1,3,2,2] x, float[1,3,2,2] w) => (y) {{ c = Conv(x, w) t = {view}(c) "
        "s = Flatten<axis=0>(t) y = Tanh(s) }"
    )
    assert_alike(graph, sunk := sink_views(graph))
    assert kinds(sunk)[-1] == "Reshape"
