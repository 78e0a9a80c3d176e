"""The CUDA back end's fast kernels, on awkward shapes. With no GPU their own source runs on the host."""

import json

import numpy as np
import pytest

from scons_tinygrad.backends.gpu import tiles
from scons_tinygrad.backends.gpu.gpu import Gpu
from support import fake_cuda, graphs
from support.graphs import Graph

HALF = np.float16


class Halves(Graph):
    """Builds the same network, with weights that halves hold exactly, in either type."""

    def __init__(self, dtype):
        super().__init__(opset=20)
        self.dtype = dtype

    def x(self, *shape):
        """As a layer before would leave it: stored, and an image with its channels last."""
        given = self.input(shape, dtype=self.dtype)
        if len(shape) == 4:
            return self.op("MaxPool", given, kernel_shape=[1, 1], pads=[0] * 4)
        return self.op("MatMul", given, self.constant(np.eye(shape[-1]), self.dtype))

    def w(self, *shape):
        return self.constant(self.random.normal(0, 0.3, shape).astype(HALF), self.dtype)

    def number(self, value):
        return self.constant(np.asarray(value, HALF), self.dtype)

    def conv(self, x, *shape, **attributes):
        return self.op("Conv", x, self.w(*shape), self.w(shape[0]), **attributes)


def convolutions(net):
    x, raw = net.x(2, 24, 9, 7), net.input((1, 3, 13, 12), dtype=net.dtype)
    net.output(net.op("Relu", net.op("Add", net.conv(x, 24, 24, 3, 3, pads=[1] * 4), x)))
    net.output(net.conv(x, 21, 24, 1, 1, strides=[2, 2]))
    net.output(net.conv(x, 12, 12, 2, 3, group=2, dilations=[2, 1], pads=[2, 0, 1, 3]))
    net.output(net.conv(net.op("Mul", raw, net.number(0.5)), 16, 3, 7, 7, strides=[2, 2], pads=[3] * 4))
    net.output(net.conv(raw, 8, 3, 4, 4, strides=[4, 4]))
    net.output(net.conv(net.op("Pad", x, net.constant([0, 0, 0, 1, 0, 0, 1, 1])), 8, 24, 3, 3))
    net.output(net.op("ConvTranspose", x, net.w(24, 8, 4, 4), strides=[2, 2], pads=[1] * 4))
    net.output(net.op("Conv", x, net.input((5, 24, 2, 2), dtype=net.dtype)))
    net.output(net.conv(net.input((1, 8, 1, 5), dtype=net.dtype), 8, 8, 3, 3, pads=[1] * 4))
    gate = net.op("Sigmoid", net.conv(net.op("GlobalAveragePool", x), 24, 24, 1, 1))
    net.output(net.conv(net.op("Mul", x, gate), 40, 24, 1, 1))


def windows(net):
    x = net.x(2, 16, 11, 10)
    net.output(net.op("Gelu", net.conv(x, 16, 1, 7, 7, group=16, pads=[3] * 4)))
    net.output(net.conv(x, 32, 1, 3, 5, group=16, strides=[2, 2], pads=[1, 2, 1, 2]))
    net.output(net.conv(x, 8, 2, 3, 3, group=8, dilations=[2, 2], pads=[2] * 4))
    net.output(net.op("AveragePool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    net.output(net.conv(net.input((1, 6, 40), dtype=net.dtype), 6, 1, 17, group=6, pads=[8, 8]))
    twice = net.constant([1, 1, 2, 2], np.float32)
    for mode in ("nearest", "linear"):
        grown = net.op("Resize", x, "", twice, mode=mode)
        net.output(net.conv(net.op("Concat", grown, net.x(2, 8, 22, 20), axis=1), 8, 24, 1, 1))
    peaks(net)


def peaks(net):
    """A value equals its own maximum, whichever of its uses store it. Few values, so that halves add no ties."""

    def heat(*shape):
        return net.op("Mul", net.op("Ceil", net.input(shape, dtype=net.dtype)), net.number(0.37))

    def is_peak(x, pooled):
        pool = net.op("MaxPool", pooled, kernel_shape=[3, 3], pads=[1] * 4)
        return net.op("Cast", net.op("Equal", x, pool), to=1)

    whole, cut = heat(1, 1, 16, 16), heat(1, 2, 16, 16)
    net.output(is_peak(whole, whole))
    net.output(is_peak(*(net.op("Slice", cut, *map(net.constant, ([0], [end], [1]))) for end in (2, 1))))


def attention(net):
    for queries, keys, depth, width in ((19, 45, 40, 24), (3, 300, 8, 72), (17, 17, 5, 3)):
        q, k, v = (net.x(2, count, size) for count, size in ((queries, depth), (keys, depth), (keys, width)))
        scores = net.op("MatMul", net.op("Mul", q, net.number(0.25)), net.op("Transpose", k, perm=[0, 2, 1]))
        mask = np.where(net.random.random((queries, keys)) < 0.3, -1e4, 0)
        net.output(net.op("MatMul", net.op("Softmax", net.op("Add", scores, net.number(mask))), v))


def rows(net):
    for shape in ((37, 96), (3, 1003), (2, 6000)):
        x = net.input(shape, dtype=net.dtype)
        net.output(net.op("LayerNormalization", x, net.w(shape[1]), net.w(shape[1])))
    image = net.x(1, 12, 30, 31)
    net.output(net.op("InstanceNormalization", image, net.w(12), net.w(12)))
    net.output(net.op("Softmax", image, axis=1))
    net.output(net.op("GlobalAveragePool", net.op("Abs", net.x(1, 8, 150, 140))))
    turned = net.op(
        "Transpose", net.op("MatMul", net.op("Transpose", image, perm=[0, 2, 3, 1]), net.w(12, 12)), perm=[0, 3, 1, 2]
    )
    net.output(net.op("Add", net.op("Mul", turned, net.w(12, 1, 1)), image))


def built(project, write, dtype, arguments=""):
    """Its results, and onnxruntime's for the same network in float32."""
    nets = {kind: Halves(kind) for kind in (dtype, np.float32)}
    for net in nets.values():
        write(net)
    project.declare(f"env.TinygradModel('m.onnx', profile='cuda', {arguments})", m=nets[dtype].model())
    project.save("exact", nets[np.float32].model())
    project.scons(env=fake_cuda.variables())
    script = """
        import numpy, scons_tinygrad
        from support import graphs
        model = scons_tinygrad.load("m_tinygrad.pkl")
        numpy.savez("inputs.npz", **graphs.inputs_for(model))
        numpy.savez("results.npz", **model(graphs.inputs_for(model)))
    """
    fake_cuda.run(project, script)
    return dict(np.load(project / "results.npz")), graphs.reference(
        project / "exact.onnx", dict(np.load(project / "inputs.npz"))
    )


def kernels(project):
    return [kernel["name"].partition("_")[0] for kernel in project.manifest()["kernels"]]


@pytest.mark.parametrize("write", [convolutions, windows, attention, rows])
def test_in_halves(project, write):
    graphs.assert_close(*built(project, write, HALF), 4e-3)
    assert kernels(project).count("attention") == 3 * (write is attention)


def test_float32_stays_float32_unless_halves_are_asked_for(project):
    graphs.assert_close(*built(project, convolutions, np.float32), 2e-6)
    assert "conv" not in kernels(project) and project.manifest()["verification"]["precision"]["y0"] == "fp32"
    graphs.assert_close(*built(project, convolutions, np.float32, "precision='fp16'"), 4e-3)
    assert "conv32" not in kernels(project) and project.manifest()["verification"]["precision"]["y0"] == "fp16"
    assert "onnxruntime" in project.command("verify", "m_tinygrad.pkl", "--onnx", "m.onnx", env=fake_cuda.variables())


@pytest.mark.parametrize("dtype", [HALF, np.float32])
def test_a_sample_of_all_tiles(project, dtype):
    """Each product has another depth, and so an entry of its own in the tuning record."""
    depths, gpu, random, record = range(264, 264 + 8 * 8, 8), Gpu(90, 132), np.random.default_rng(0), {}
    for depth in depths:
        found = tiles.candidates(tiles.Problem(1, 70, 43, depth, gpu.unit_for(dtype), 4, 4), gpu)
        tile = found[random.integers(len(found))]
        record[f"matmul{'' if dtype is HALF else 32}_70_43_{depth}"] = tile

    def write(net):
        x = net.x(70, max(depths))
        for depth in depths:
            net.output(net.op("MatMul", net.op("Slice", x, *map(net.constant, ([0], [depth], [1]))), net.w(depth, 43)))

    entries = {name: {"tile": list(tile)} for name, tile in record.items()}
    artifacts = {"m_tinygrad.pkl": {f"CUDA:{fake_cuda.arch()}": entries}}
    (project / "tuning.json").write_text(json.dumps({"format": 1, "artifacts": artifacts}))
    graphs.assert_close(*built(project, write, dtype), 2e-3 if dtype is HALF else 2e-6)
    profile = json.loads(project.command("profile", "m_tinygrad.pkl", "--json", "--runs", 1, env=fake_cuda.variables()))
    threads = {kernel["name"]: kernel["local_size"][0] for kernel in profile["kernels"] if kernel["name"] in record}
    assert threads == {name: tile.threads for name, tile in record.items()}


def test_a_transformer_block_takes_seven_launches(project):
    def write(net):
        x = net.op("Add", net.input((1, 20, 32), dtype=net.dtype), net.w(20, 32))

        def linear(x, *shape):
            return net.op("Add", net.op("MatMul", x, net.w(*shape)), net.w(shape[1]))

        def norm(x):
            return net.op("LayerNormalization", x, net.w(32), net.w(32))

        joined = net.op("Reshape", linear(norm(x), 32, 96), net.constant([1, 20, 3, 2, 16]))
        q, k, v = (
            net.op("Gather", net.op("Transpose", joined, perm=[2, 0, 3, 1, 4]), net.constant(i)) for i in range(3)
        )
        weights = net.op("Softmax", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2])))
        heads = net.op("Transpose", net.op("MatMul", weights, v), perm=[0, 2, 1, 3])
        x = net.op("Add", x, linear(net.op("Reshape", heads, net.constant([1, 20, 32])), 32, 32))
        net.output(net.op("Add", x, linear(net.op("Gelu", linear(norm(x), 32, 64)), 64, 32)))

    graphs.assert_close(*built(project, write, HALF), 4e-3)
    assert kernels(project) == ["map", "rows", "matmul", "attention", "matmul", "rows", "matmul", "matmul"]
