"""A convolution of few channels, whose image is unfolded for the tensor cores, and the quantiser before it."""

import numpy as np
import pytest

from scons_tinygrad.backends.gpu import unfolding
from support import emulation, fake_cuda, graphs
from support.gpu_networks import HALF, Halves


@pytest.fixture
def however_small(monkeypatch):
    monkeypatch.setattr(unfolding, "_WORTH_A_LAUNCH", 0)
    monkeypatch.setattr(unfolding, "_FEWEST_ROWS", 0)


def depths(manifest):
    return [int(own["name"].split("_")[-1]) for own in manifest["kernels"] if own["name"].startswith("conv")]


def first_layers(net):
    for _ in range(6):
        rank, channels = net.random.choice([1, 2, 2, 2, 3]), int(net.random.choice([2, 3, 5, 12]))
        size, strides, dilations = (net.random.integers(*ends, rank).tolist() for ends in ((2, 5), (1, 4), (1, 3)))
        x = net.input(
            (int(net.random.integers(1, 3)), channels, *net.random.integers(7, 12, rank).tolist()), dtype=net.dtype
        )
        if net.random.random() < 0.5:  # as for a mirrored camera, or one that gives its colours in another order
            x = net.op("Slice", x, *(net.constant([int(own)]) for own in (-1, -99, net.random.choice([1, -1]), -1)))
        if net.random.random() < 0.5:
            x = net.op("Sub", x, net.w(channels, *[1] * rank))
        pads = net.random.integers(0, 4, 2 * rank).tolist()
        net.output(net.conv(x, 40, channels, *size, strides=strides, dilations=dilations, pads=pads))


@pytest.mark.parametrize(("seed", "arch"), [(0, "sm_90"), (1, "sm_87"), (2, "sm_90")])
def test_any_window(builder, however_small, seed, arch):
    nets = Halves(HALF, seed), Halves(np.float32, seed)
    for net in nets:
        first_layers(net)
    builder.save("exact", nets[1].model())
    model = emulation.emulated(builder, nets[0].model(), arch)
    inputs = graphs.inputs_for(model)
    graphs.assert_close(model(inputs), graphs.reference(builder / "exact.onnx", inputs), 4e-3)
    assert [depth % 8 for depth in depths(builder.manifest())] == [0] * 6


def test_a_hole_in_a_depth_image_spoils_only_the_windows_over_it(builder, however_small):
    net = Halves(HALF)
    net.output(net.conv(net.input((1, 1, 20, 20), "x", HALF), 16, 1, 7, 7, strides=[2, 2], pads=[3] * 4))
    model, image = emulation.emulated(builder, net.model(), "sm_90"), np.ones((1, 1, 20, 20), np.float32)
    image[0, 0, 10, 10] = image[0, 0, 0, 0] = np.nan
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image[0, 0], 3), (7, 7))[::2, ::2]
    assert (np.isnan(model(x=image)["y0"][0]) == np.isnan(windows).any((2, 3))).all()
    assert depths(builder.manifest()) == [56]


def test_bytes_are_exact_at_ties_and_at_the_limits(project):
    """On a real GPU this also checks the quantiser's quick division, which the emulation leaves to the CPU."""
    net, scale, zero = graphs.Graph(), np.float32(0.0173), np.uint8(100)
    weights = net.random.integers(-127, 128, (32, 3, 7, 7), np.int8)
    levels = net.op("QuantizeLinear", net.input((1, 3, 256, 256), "x"), net.constant(scale), net.constant(zero))
    settings = {"strides": [2, 2], "pads": [3] * 4}
    net.output(net.op("ConvInteger", levels, net.constant(weights), net.constant(zero), **settings), "y")
    ties = ((net.random.integers(-110, 165, (1, 3, 256, 256)) + 0.5) * scale).astype(np.float32)
    x = (ties.view(np.int32) + net.random.integers(-2, 3, ties.shape, np.int32)).view(np.float32)
    x[0, 0, 0, :7] = np.nan, np.inf, -np.inf, 3e38, -3e38, 1e-40, 0
    with np.errstate(over="ignore"):  # a NaN becomes the lowest level
        centred = np.clip(np.nan_to_num(np.rint(x / scale) + zero), 0, 255).astype(int) - zero
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(centred[0], [(0, 0), (3, 3), (3, 3)]), (7, 7), (1, 2))
    np.savez(project / "case.npz", x=x, y=np.einsum("chwij,fcij->fhw", windows[:, ::2, ::2], weights)[None])
    small = "env['TINYGRAD_PROFILES'] = {'small': {'base': 'cuda', 'multiprocessors': 8}}"
    project.declare(f"{small}\nenv.TinygradModel('m.onnx', profile='small')", m=net.model())
    project.scons(env=fake_cuda.variables())
    code = """
        import numpy, scons_tinygrad
        case = numpy.load("case.npz")
        assert numpy.array_equal(scons_tinygrad.load("m_tinygrad.pkl")(x=case["x"])["y"], case["y"])
    """
    assert fake_cuda.run(project, code) == "" and depths(project.manifest()) == [224]
