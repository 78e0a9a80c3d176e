"""bfloat16 and int8 on NVIDIA's tensor cores, with tiles that are drawn at random."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from support import emulation, fake_cuda, gpu_networks, graphs, quantised, small_weights, transformers
from support.gpu_networks import Halves
from support.small_weights import BFLOAT

SEEDS_AND_ARCHS = [(0, "sm_90"), (1, "sm_87")]
WRITERS = [transformers.layer, transformers.attention_alone, transformers.products, gpu_networks.convolutions]
SEEDS_ON_THE_GPU = range(10, 16 if fake_cuda.is_real() else 11)


class Bfloats(Halves):
    """Builds the same network, with weights that bfloat16 holds exactly, in either type."""

    def w(self, *shape):
        return self.number(self.random.normal(0, 0.3, shape))

    def number(self, value):
        return self.constant(np.asarray(value, BFLOAT), self.dtype)


def in_both_types(builder, write, seed=0):
    """Returns the network in bfloat16, and saves it in float32 as the reference."""
    nets = Bfloats(BFLOAT, seed), Bfloats(np.float32, seed)
    for net in nets:
        net.opset = 22  # from which a convolution takes bfloat16
        write(net)
    builder.save("exact", nets[1].model())
    return nets[0].model()


def products(manifest):
    names = (kernel["name"] for kernel in manifest["kernels"])
    return [name for name in names if name.startswith(("conv", "matmul"))]


@pytest.mark.parametrize(("seed", "arch"), SEEDS_AND_ARCHS)
@pytest.mark.parametrize("write", WRITERS)
def test_bfloat16_with_any_tiles(builder, write, seed, arch):
    with emulation.drawn_tiles(seed):
        model = emulation.emulated(builder, in_both_types(builder, write, seed), arch)
    inputs = graphs.inputs_for(model)
    graphs.assert_close(model(inputs), graphs.reference(builder / "exact.onnx", inputs), 2e-2)
    manifest = builder.manifest()
    assert all("_bf16_" in name for name in products(manifest))
    assert set(manifest["verification"]["precision"].values()) == {"bf16"}
    assert manifest["verification"]["layers_checked"]
    assert write not in WRITERS[:2] or any(kernel["name"].startswith("attention") for kernel in manifest["kernels"])


@pytest.mark.parametrize("seed", SEEDS_ON_THE_GPU)
@pytest.mark.parametrize("write", WRITERS if fake_cuda.is_real() else WRITERS[:1])
def test_bfloat16_on_the_gpu(builder, project, write, seed):
    emulation.build_with_drawn_tiles(builder, project, in_both_types(builder, write, seed), seed)
    code = f"""
        import scons_tinygrad
        from support import graphs
        graphs.assert_matches(scons_tinygrad.load("m_tinygrad.pkl"), {str(builder / "exact.onnx")!r}, 2e-2)
    """
    assert fake_cuda.run(project, code) == ""


def test_a_cpu_keeps_the_casts_inside_attention(builder):
    def write(net):
        queries, keys, values = (net.input((1, 40, 16), dtype=net.dtype) for _ in range(3))
        scores = net.op(
            "Cast", net.op("MatMul", queries, transformers.turned(net, keys, 0, 2, 1)), to=TensorProto.FLOAT
        )
        weights = net.op("Cast", net.op("Softmax", scores), to=TensorProto.BFLOAT16)
        net.output(net.op("MatMul", net.op("Cast", weights, to=small_weights.kind_of(net.dtype)), values))

    model = builder.build(in_both_types(builder, write))
    inputs = graphs.inputs_for(model) | {"x2": np.eye(40, 16, dtype=np.float32)[None]}
    weights = model(inputs)["y0"]
    assert weights.any() and np.array_equal(weights, weights.astype(BFLOAT))
    graphs.assert_close({"y0": weights}, graphs.reference(builder / "exact.onnx", inputs), 2**-7)


def test_bfloat16_keeps_its_range_between_products(builder):
    def write(net):
        x = net.input((40, 64), dtype=net.dtype)
        for scale in (1e20, 1e-30):
            x = net.op("MatMul", x, net.number(net.random.normal(0, scale, (64, 64))))
        net.output(net.op("Mul", x, net.number(1e10)))

    model = emulation.emulated(builder, in_both_types(builder, write), "sm_90")
    inputs = graphs.inputs_for(model)
    graphs.assert_close(model(inputs), graphs.reference(builder / "exact.onnx", inputs), 1e-2)


def test_a_product_that_a_model_of_bfloat16_wants_in_float32_stays_so(builder):
    """A decoder multiplies its positions by frequencies so, and bfloat16 has no whole numbers beyond 256."""

    def write(net):
        net.output(transformers.linear(net, net.input((3, 32), dtype=net.dtype), 32, 8))
        positions = net.op("Cast", net.input((5, 1), dtype=np.float32), to=TensorProto.FLOAT)
        net.output(net.op("MatMul", positions, net.op("Cast", net.number([[1, 2]]), to=TensorProto.FLOAT)))

    model = emulation.emulated(builder, in_both_types(builder, write), "sm_90")
    positions = np.arange(1001, 1006, dtype=np.float32)[:, None]
    assert np.array_equal(model(graphs.inputs_for(model) | {"x1": positions})["y1"], positions * [1, 2])
    assert builder.manifest()["verification"]["precision"] == {"y0": "bf16", "y1": "fp32"}


def test_a_loop_is_handed_its_operand_in_bfloat16(builder):
    known = small_weights.Known()
    (x, values), (y, others) = known.normal(8, 32, dtype=BFLOAT), known.normal(32, 32, dtype=BFLOAT)
    context = known.op("MatMul", y, known.constant(np.eye(32) / 4, BFLOAT))
    nodes = [helper.make_node("MatMul", ["before", context], ["p"]), helper.make_node("Sigmoid", ["p"], ["after"])]
    for _ in range(10):
        values = 1 / (1 + np.exp(-values @ others / 4))
    known.expect(known.looped(x, nodes, "after", 10, BFLOAT), values)
    known.check(emulation.emulated(builder, known.model(), "sm_90"), 1e-2)
    sizes = {kernel["traffic"] for kernel in builder.manifest()["kernels"] if kernel["name"] == "matmul_bf16_8_32_32"}
    assert max(sizes) < 4 * 32 * 32 + 2 * 8 * 32


def test_a_fault_in_a_model_of_bfloat16_is_found(builder):
    def chain(gain):
        net = Bfloats(BFLOAT)
        first = net.op("Relu", transformers.linear(net, net.input((20, 64), dtype=BFLOAT), 64, 64))
        net.output(transformers.linear(net, net.op("Mul", first, net.number([gain, *[1] * 63])), 64, 64))
        return net.model()

    assert "verification" in builder.refusal(chain(1), mutant=chain(1.25), profile="cross-cuda:sm_90")


def large_layers(seed):
    """They are deep enough for the pipeline, and have margins that hold a zero point."""
    layers = quantised.Layers(seed)
    for channels, filters, size in ((48, 70, 3), (64, 32, 3), (16, 130, 5)):
        image = layers.stepped(layers.op("MaxPool", layers.floats(1, channels, 9, 10), kernel_shape=[1, 1]))
        weights = layers.dequantised((filters, channels, size, size), 0)
        layers.keep(layers.stepped(layers.op("Conv", image, weights, pads=[1, 2, 0, 1]), -1))
    for rows, depth in ((20, 288), (18, 300), (1, 400)):
        product = layers.op("MatMul", layers.stepped(layers.floats(rows, depth)), layers.dequantised((depth, 45), 1))
        layers.keep(product)
    layers.large_convolution(128, 24)
    return layers.whole()


@pytest.mark.parametrize(("seed", "arch"), SEEDS_AND_ARCHS)
@pytest.mark.parametrize("make", [large_layers, lambda seed: quantised.model(seed, rounds=1)])
def test_int8_gives_the_exact_bits_with_any_tiles(builder, make, seed, arch):
    with emulation.drawn_tiles(seed):
        loaded = emulation.emulated(builder, model := make(seed), arch)
    np.testing.assert_array_equal(loaded(quantised.inputs())["y"], quantised.exact(model))
    in_integers = ["_int8_" in name for name in products(builder.manifest())]
    assert all(in_integers) if make is large_layers else any(in_integers)


def test_a_product_of_bytes_may_give_the_indices_of_a_gather(builder):
    net, random = graphs.Graph(opset=17), np.random.default_rng(0)
    x, weights = random.integers(0, 2, (20, 32), np.uint8), random.integers(-1, 2, (32, 16), np.int8)
    table = random.integers(0, 256, (10, 64), np.uint8)
    sums = net.op("MatMulInteger", net.input(x.shape, "x", dtype=np.uint8), net.constant(weights, np.int8))
    places = net.op("Clip", sums, net.constant(0, np.int32), net.constant(9, np.int32))
    net.output(net.op("Gather", net.input(table.shape, "table", dtype=np.uint8), places))
    (found,) = emulation.emulated(builder, net.model(), "sm_90")(x=x, table=table).values()
    np.testing.assert_array_equal(found, table[np.clip(x.astype(int) @ weights, 0, 9)])


@pytest.mark.parametrize("seed", SEEDS_ON_THE_GPU)
def test_int8_on_the_gpu(builder, project, seed):
    emulation.build_with_drawn_tiles(builder, project, model := large_layers(seed), seed)
    np.save(project / "exact.npy", quantised.exact(model))
    code = """
        import numpy, scons_tinygrad
        from support import quantised
        found = scons_tinygrad.load("m_tinygrad.pkl")(quantised.inputs())["y"]
        assert numpy.array_equal(found, numpy.load("exact.npy"))
    """
    assert fake_cuda.run(project, code) == ""
