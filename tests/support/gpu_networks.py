"""Networks of awkward shapes for each kind of our fast GPU kernels, in halves or in floats."""

import numpy as np

from .graphs import Graph

HALF = np.float16


class Halves(Graph):
    """Builds the same network, with weights that halves hold exactly, in either type."""

    def __init__(self, dtype, seed=0):
        super().__init__(seed, opset=20)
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
