"""NVIDIA's pipelined products, its attention, and the fusions around them, with tiles that are drawn at random."""

from unittest import mock

import numpy as np
import pytest
from onnx import TensorProto

from scons_tinygrad.backends.gpu import tile_search
from support import decoders, emulation, fake_cuda, graphs, ranged_cases, small_weights, transformers
from support.gpu_networks import HALF, Halves
from support.transformers import cut, linear, norm, shaped, turned

ARCHS = ["sm_90", "sm_87", "sm_120"]  # with warpgroups and clusters, with neither, and with clusters alone
WRITERS = [transformers.layer, transformers.attention_alone, transformers.products]


def in_both_types(builder, write, seed=0):
    """Returns the network in halves, and saves it in float32 as the reference."""
    nets = Halves(HALF, seed), Halves(np.float32, seed)
    for net in nets:
        write(net)
    builder.save("exact", nets[1].model())
    return nets[0].model()


def assert_right(builder, model, inputs=None, tolerance=2e-3):
    inputs = inputs or graphs.inputs_for(model)
    graphs.assert_close(model(inputs), graphs.reference(builder / "exact.onnx", inputs), tolerance)


def kernels(manifest):
    return [kernel["name"].partition("_")[0] for kernel in manifest["kernels"]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("write", WRITERS)
def test_any_form_with_any_tiles(builder, write, seed):
    with emulation.drawn_tiles(seed):
        assert_right(builder, emulation.emulated(builder, in_both_types(builder, write, seed), ARCHS[seed % 3]))
    assert write is not transformers.attention_alone or "attention" in kernels(builder.manifest())


def deep_product(net):
    net.output(linear(net, net.input((300, 2100), dtype=net.dtype), 2100, 40))


@pytest.mark.parametrize("splits", [1, 2])
def test_a_block_of_four_warpgroups(builder, splits):
    def tallest(_, candidates):
        return next(own for own in candidates if own[2] == 16 and own[-1] == splits)

    with mock.patch.object(tile_search, "as_tuned", lambda _: tallest):
        model = emulation.emulated(builder, in_both_types(builder, deep_product), "sm_90")
    assert_right(builder, model)


@pytest.mark.parametrize("seed", range(10, 34 if fake_cuda.is_real() else 11))
@pytest.mark.parametrize("write", WRITERS)
def test_on_the_gpu_with_the_tiles_of_a_tuning_record(builder, project, write, seed):
    emulation.build_with_drawn_tiles(builder, project, in_both_types(builder, write, seed), seed)
    code = f"""
        import scons_tinygrad
        from support import graphs
        graphs.assert_matches(scons_tinygrad.load("m_tinygrad.pkl"), {str(builder / "exact.onnx")!r}, 2e-3)
    """
    assert fake_cuda.run(project, code) == ""


@pytest.mark.parametrize(("tokens", "rotation"), [(1, "negated"), (51, "negated"), (51, "halves")])
def test_a_decoders_layer_takes_five_launches(builder, tokens, rotation):
    def write(net):
        transformers.layer(net, batch=1, tokens=tokens, width=136, cached=40, is_packed=False, rotation=rotation)

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write, seed=4), "sm_90"))
    assert kernels(builder.manifest()) == ["map", "matmul", "attention", "matmul", "matmul", "matmul"]


@pytest.mark.parametrize("arch", ARCHS[:2])
@pytest.mark.parametrize("form", ["plain", "fused"])
def test_products_write_a_growing_cache_and_attention_stops_at_its_end(builder, arch, form):
    with emulation.drawn_tiles(0):
        options = {"shapes": decoders.shapes(), "state": decoders.STATE, "precision": "fp16"}
        model = emulation.emulated(builder, getattr(decoders, form)(), arch, **options)
    decoders.assert_follows(model, builder / "m.onnx", tolerance=1e-2)
    for variant in (builder.manifest(), *builder.manifest()["others"]):
        names = kernels(variant)
        assert names[names.index("matmul") :][:2] == ["matmul", "attention"] or form == "fused"
        assert names.count("attention") == 1


@pytest.mark.parametrize("name", ["layers", "masked"])
def test_ranges_with_any_tiles(builder, name):
    model, shapes = ranged_cases.model_and_shapes(name)
    with emulation.drawn_tiles(1):
        loaded = emulation.emulated(builder, model, "sm_90", shapes=shapes, precision="fp16")
    ranged_cases.assert_right_at_any_size(loaded, builder / "m.onnx", shapes, 2e-2, rounds=6)


@pytest.mark.parametrize("rows", [3, 70])
def test_a_folded_norm_bears_a_mean_that_is_far_larger_than_the_deviation(builder, rows):
    def write(net):
        net.output(linear(net, norm(net, net.x(rows, 520), 520, "layer"), 520, 40))

    model = emulation.emulated(builder, in_both_types(builder, write), "sm_90")
    x = np.random.default_rng(0).normal(0, 1, (rows, 520)) + np.resize([600, -90, 0], (rows, 1))
    x[2, 0] = 3000
    assert_right(builder, model, {"x0": x.astype(HALF).astype("f")})
    assert "rows" not in kernels(builder.manifest())


def test_a_norm_stays_apart_if_its_weights_have_another_use_or_would_overflow(builder):
    def write(net):
        net.opset, x, shared = 23, net.x(5, 64), net.w(64, 128)
        for _ in range(2):
            net.output(net.op("MatMul", norm(net, x, 64, "rms"), shared))
        scale, weights = np.ones(64), net.random.normal(0, 0.1, (64, 128))
        scale[0], weights[0, 0] = 300, 300
        quiet = net.op("Mul", x, net.number([1e-3, *[1] * 63]))
        net.output(net.op("MatMul", net.op("RMSNormalization", quiet, net.number(scale)), net.number(weights)))

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write), "sm_90"))
    assert kernels(builder.manifest()).count("rows") == 2  # the first two norms share one


def plain_attention(net, rows, count):
    queries, keys, values = (net.input((1, own, 16), dtype=net.dtype) for own in (rows, count, count))
    net.output(net.op("MatMul", net.op("Softmax", net.op("MatMul", queries, turned(net, keys, 0, 2, 1))), values))


@pytest.mark.parametrize("arch", ARCHS[:2])
def test_attention_over_many_keys_whose_scores_keep_growing(builder, arch):
    model = emulation.emulated(builder, in_both_types(builder, lambda net: plain_attention(net, 3, 20_000)), arch)
    inputs = graphs.inputs_for(model)
    inputs["x1"] = (inputs["x1"] * np.linspace(0, 8, 20_000)[:, None]).astype(HALF).astype("f")
    assert_right(builder, model, inputs)
    assert "attention" in kernels(builder.manifest())


def test_a_nan_reaches_the_same_results_as_in_the_reference(builder):
    model = emulation.emulated(builder, in_both_types(builder, lambda net: plain_attention(net, 20, 100)), "sm_90")
    for name, place, count in (("x0", (0, 3, 1), 16), ("x1", (0, 99, 0), 320), ("x2", (0, 50, 2), 20)):
        inputs = graphs.inputs_for(model)
        inputs[name][place] = np.nan
        assert np.isnan(model(inputs)["y0"]).sum() == count


def test_attention_that_the_model_wants_in_float32_stays_so(builder):
    def write(net):
        halves = (net.input((1, 40, 16), dtype=HALF) for _ in range(3))
        queries, keys, values = (net.op("Cast", own, to=TensorProto.FLOAT) for own in halves)
        weights = net.op("Softmax", net.op("MatMul", queries, turned(net, keys, 0, 2, 1)))
        net.output(shaped(net, net.op("MatMul", weights, values), -1))

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write), "sm_90"), tolerance=1e-5)


@pytest.mark.parametrize("arch", ARCHS[:2])
def test_quantised_blocks_with_any_tiles(builder, arch):
    known = small_weights.Known()
    for rows, depth, form in ((1, 288, {}), (70, 272, {"block": 16, "zeros": "packed"}), (40, 300, {"bits": 8})):
        known.blocked_product((rows,), 43, depth, dtype=HALF, bias=True, **form)
        known.blocked_product((rows,), 72, depth, dtype=HALF, **form | {"block": 128, "zeros": "packed"})
    with emulation.drawn_tiles(2):
        known.check(emulation.emulated(builder, known.model(), arch), 2e-3)


@pytest.mark.parametrize("width", [1, 4])
def test_a_gate_of_a_few_columns(builder, width):
    """A policy's last layer is so narrow."""

    def write(net):
        x = net.x(1, 64)
        net.output(net.op("Mul", net.op("Sigmoid", linear(net, x, 64, width)), linear(net, x, 64, width)))
        both = linear(net, net.x(3, 64), 64, 2 * width)
        net.output(net.op("Add", cut(net, both, 0, width), net.op("Tanh", cut(net, both, width, 2 * width))))

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write), "sm_90"))


def test_a_pair_and_a_slice_of_columns_that_are_not_weights(builder):
    def write(net):
        x = net.x(24, 24)
        first, second = (net.op("MatMul", x, net.x(24, width)) for width in (48, 40))
        net.output(net.op("Mul", cut(net, first, 0, 24), cut(net, first, 24, 48)))
        for span in ((8, 16), (16, 40)):
            net.output(net.op("Tanh", cut(net, second, *span)))

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write), "sm_90"))


def test_a_gate_that_is_also_an_operand_is_stored(builder):
    def write(net):
        x = net.x(24, 24)
        gate = net.op("MatMul", x, net.x(24, 24))
        net.output(net.op("Mul", net.op("MatMul", x, turned(net, gate, 1, 0)), gate))

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write), "sm_90"))


def test_a_gate_whose_depth_is_a_range(builder):
    def write(net):
        x = net.input((5, "depth"), dtype=net.dtype)
        net.output(net.op("Mul", *(net.op("MatMul", x, net.input(("depth", 32), dtype=net.dtype)) for _ in range(2))))

    model = emulation.emulated(builder, in_both_types(builder, write), "sm_90", shapes={"x0": (5, range(1, 200))})
    whole = graphs.inputs_for(model)
    for depth in (199, 70, 1):
        assert_right(builder, model, {key: x[:, :depth] if key == "x0" else x[:depth] for key, x in whole.items()})


def test_queries_that_fit_halves_only_once_they_are_scaled(builder):
    def write(net):
        queries = net.op("Tanh", net.op("Mul", net.input((2, 20, 16)), net.constant(1e-7, "f")))
        queries = transformers.narrowed(net, net.op("Mul", queries, net.constant(1e7, "f")))
        scores = net.op("MatMul", queries, net.x(2, 16, 20))
        net.output(net.op("MatMul", net.op("Softmax", scores), net.x(2, 20, 16)))

    assert_right(builder, emulation.emulated(builder, in_both_types(builder, write), "sm_90"), tolerance=5e-3)
    assert "attention" in kernels(builder.manifest())


@pytest.mark.parametrize("tokens", [20, range(1, 21)])
def test_onnxs_attention_is_one_kernel_and_gives_zeros_to_a_query_that_sees_no_key(builder, tokens):
    net = Halves(HALF)
    net.opset, sides = 23, [(1, heads, "tokens", 16) for heads in (4, 2, 2)]
    mixed = net.op("Attention", *(net.input(own, dtype=HALF) for own in sides), net.input(("tokens",) * 2, dtype=bool))
    net.output(net.op("MatMul", mixed, net.number(np.eye(16))))
    model = emulation.emulated(builder, net.model(), "sm_90", shapes={"x0": (1, 4, tokens, 16)})
    count = 20 if tokens == 20 else 13
    *operands, is_seen = graphs.inputs_for(model).values()
    (queries, keys, values), is_seen = (x[:, :, :count] for x in operands), is_seen[:count, :count]
    is_seen[3] = False
    powers = np.exp(queries @ keys.repeat(2, 1).swapaxes(2, 3) / 4) * is_seen
    expected = powers @ values.repeat(2, 1) / np.maximum(powers.sum(-1, keepdims=True), 1e-30)
    graphs.assert_close(model(dict(zip(model.inputs, (queries, keys, values, is_seen)))), {"y0": expected}, 3e-3)
    assert "attention" in kernels(builder.manifest())


def test_a_folded_norm_gives_its_shift_for_a_row_of_equal_numbers(builder):
    """BERT's epsilon would magnify the rounding of the sums a million times."""

    def write(net):
        normed = net.op("LayerNormalization", net.x(3, 520), net.w(520), net.w(520), epsilon=1e-12)
        net.output(linear(net, normed, 520, 40))

    model = emulation.emulated(builder, in_both_types(builder, write), "sm_90")
    on_zeros = graphs.reference(builder / "exact.onnx", {"x0": np.zeros((3, 520), "f")})
    graphs.assert_close(model({"x0": np.full((3, 520), [[0], [3.3], [-70]], "f")}), on_zeros, 2e-3)
    assert "rows" not in kernels(builder.manifest())


def test_a_norm_of_one_token_is_folded_though_all_the_tokens_are_returned(builder):
    nets = Halves(HALF), Halves(np.float32)
    for net in nets:
        net.output(x := net.x(1, 64, 128))
        scores = net.op("MatMul", net.op("LayerNormalization", x, net.w(128), net.w(128)), net.w(128, 96))
        net.output(net.op("Gather", scores, net.constant(5), axis=1))
    builder.save("exact", nets[1].model())
    graphs.assert_matches(emulation.emulated(builder, nets[0].model(), "sm_90"), builder / "exact.onnx", 4e-3)
    names = [kernel["name"] for kernel in builder.manifest()["kernels"]]
    assert "matmul_1_96_128" in names and not any(name.startswith("rows") for name in names)
