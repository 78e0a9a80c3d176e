"""The CUDA back end's fast kernels, on awkward shapes. With no GPU their own source runs on the host."""

import json

import numpy as np
import pytest

from scons_tinygrad.backends.gpu import tiles
from scons_tinygrad.backends.gpu.gpu import Gpu
from support import fake_cuda, graphs
from support.gpu_networks import HALF, Halves, attention, convolutions, rows, windows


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
        found = tiles.candidates(tiles.Problem(1, 70, 43, depth, gpu.unit_for(np.dtype(dtype)), 4, 4), gpu)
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


def test_a_transformer_block_takes_five_launches(project):
    def write(net):
        x = net.op("Add", net.input((1, 20, 32), dtype=net.dtype), net.w(20, 32))

        def linear(x, *shape):
            return net.op("Add", net.op("MatMul", x, net.w(*shape)), net.w(shape[1]))

        def norm(x):
            return net.op("LayerNormalization", x, net.w(32), net.w(32))

        joined = net.op("Reshape", linear(norm(x), 32, 192), net.constant([1, 20, 3, 2, 32]))
        q, k, v = (
            net.op("Gather", net.op("Transpose", joined, perm=[2, 0, 3, 1, 4]), net.constant(i)) for i in range(3)
        )
        weights = net.op("Softmax", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2])))
        heads = net.op("Transpose", net.op("MatMul", weights, v), perm=[0, 2, 1, 3])
        x = net.op("Add", x, linear(net.op("Reshape", heads, net.constant([1, 20, 64])), 64, 32))
        net.output(net.op("Add", x, linear(net.op("Gelu", linear(norm(x), 32, 128)), 128, 32)))

    graphs.assert_close(*built(project, write, HALF), 4e-3)
    assert kernels(project) == ["map", "matmul", "attention", "matmul", "matmul", "matmul"]


@pytest.mark.parametrize("dtype", [HALF, np.float32])
def test_a_wide_pool_keeps_a_nan_in_the_windows_over_it(project, dtype):
    """On a real GPU this checks the instruction that takes the larger of two numbers."""
    net = Halves(dtype)
    net.output(net.op("MaxPool", net.input((1, 8, 13, 13), "x", dtype), kernel_shape=[9, 9], pads=[4] * 4), "y")
    x = net.random.normal(size=(1, 8, 13, 13)).astype(HALF).astype(np.float32)
    x[0, 1, 2, 3], x[0, 2, 12, 0], x[0, 3] = np.nan, np.inf, -np.inf
    padded = np.pad(x, [(0, 0), (0, 0), (4, 4), (4, 4)], constant_values=-np.inf)
    np.savez(project / "case.npz", x=x, y=np.lib.stride_tricks.sliding_window_view(padded, (9, 9), (2, 3)).max((4, 5)))
    project.declare("env.TinygradModel('m.onnx', profile='cuda')", m=net.model())
    project.scons(env=fake_cuda.variables())
    code = """
        import numpy, scons_tinygrad
        case = numpy.load("case.npz")
        numpy.testing.assert_array_equal(scons_tinygrad.load("m_tinygrad.pkl")(x=case["x"])["y"], case["y"])
    """
    assert fake_cuda.run(project, code) == ""
