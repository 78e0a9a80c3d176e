"""Seeded int8 layers in every spelling. Their scales are powers of two, so every right engine gives the same bits."""

import math

import numpy as np
from onnx.reference import ReferenceEvaluator

from .graphs import Graph

SIZE = 6000


class Layers(Graph):
    """Each reads the start of `x`, and `y` is all their results in a row."""

    def __init__(self, seed):
        super().__init__(seed, opset=21)
        self.x, self.results = self.input((SIZE,), "x"), []

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def bytes_of(self, dtype, shape=()):
        """Often at the ends of their range, where pairs of products overflow 16 bits."""
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
        return self.random.integers(lowest - 99, highest + 99, shape).clip(lowest, highest).astype(dtype)

    def settings(self, exponent, dtype=None):
        dtype = dtype or self.pick(np.uint8, np.int8)
        zero = self.pick(self.bytes_of(dtype), np.array(128 * (dtype == np.uint8) - 9, dtype))
        return self.constant(2.0**exponent, np.float32), self.constant(zero)

    def floats(self, *shape):
        return self.op(
            "Reshape",
            self.op("Slice", self.x, self.constant([0]), self.constant([math.prod(shape)])),
            self.constant(shape),
        )

    def stepped(self, x, exponent=-6):
        settings = self.settings(exponent)
        return self.op("DequantizeLinear", self.op("QuantizeLinear", x, *settings), *settings)

    def levels(self, shape, axis):
        """With their scales and zero points."""
        dtype, count = self.pick(np.int8, np.int8, np.uint8), self.pick((), (shape[axis],))
        zero = self.pick(np.full(count, 128 * (dtype == np.uint8), dtype), self.bytes_of(dtype, count))
        scale = np.float32(2.0) ** self.random.integers(-9, -6, count).astype(np.float32)
        return self.constant(self.bytes_of(dtype, shape)), self.constant(scale), self.constant(zero)

    def dequantised(self, shape, axis):
        return self.op("DequantizeLinear", *self.levels(shape, axis), axis=axis)

    def keep(self, result):
        self.results.append(self.op("Reshape", self.op("Cast", result, to=1), self.constant([-1])))

    def whole(self):
        self.output(self.op("Concat", *self.results, axis=0), "y")
        return self.model()

    def window(self):
        """The image's shape, the weights', and the attributes."""
        groups, depth, filters = self.pick(
            (1, 3, 8), (1, 6, 19), (1, 16, 2), (1, 21, 40), (2, 5, 6), (19, 1, 19), (5, 1, 5)
        )
        size = self.pick((1, 1), (3, 3), (2, 5))
        attributes = {
            "group": groups,
            "strides": [self.pick(1, 2)] * 2,
            "dilations": [self.pick(1, 1, 2), self.pick(1, 2)],
        }
        attributes["pads"] = self.pick([0] * 4, [size[0] // 2, size[1] // 2, 0, size[1] - 1])
        return (self.pick(1, 2), groups * depth, 7, 11), (filters, depth, *size), attributes

    def convolution(self):
        image, weights, attributes = self.window()
        bias = self.constant(self.random.integers(-99, 99, weights[0]) / 64, np.float32)
        result = self.op("Conv", self.stepped(self.floats(*image)), self.dequantised(weights, 0), bias, **attributes)
        self.keep(self.pick(result, self.stepped(result, -3)))

    def product(self):
        rows, depth, columns = self.pick((1, 64, 70), (9, 3, 5), (7, 13, 1), (13, 50, 33))
        x = self.pick(self.floats(2, rows, depth), self.op("Transpose", self.floats(depth, rows)))
        self.keep(self.stepped(self.op("MatMul", self.stepped(x), self.dequantised((depth, columns), 1)), -3))

    def dynamic(self):
        """The zero point comes from the data."""
        image, weights, attributes = self.window()
        steps, _, zero = self.op("DynamicQuantizeLinear", self.floats(*image), results=3)
        dtype = self.pick(np.int8, np.uint8)
        filters, columns, own_zero = (self.constant(self.bytes_of(dtype, shape)) for shape in (weights, (11, 9), ()))
        self.keep(self.op("ConvInteger", steps, filters, zero, own_zero, **attributes))
        self.keep(self.op("MatMulInteger", steps, columns, zero, *self.pick([], [own_zero])))

    def between_products(self):
        x = self.stepped(self.op("Conv", self.stepped(self.floats(1, 8, 9, 9)), self.dequantised((20, 8, 1, 1), 0)), -4)
        bent = self.stepped(self.op("Mul", x, self.stepped(self.op("HardSigmoid", x, alpha=0.25), -7)), -4)
        pooled = self.stepped(self.op("MaxPool", bent, kernel_shape=[3, 3], pads=[1] * 4), -3)
        joined = self.stepped(self.op("Concat", pooled, self.stepped(self.op("Add", x, bent), -3), x, axis=1), -3)
        padded = self.op("Pad", self.op("Transpose", joined, perm=[0, 1, 3, 2]), self.constant([0, 0, 1, 0] * 2))
        self.keep(self.op("Conv", padded, self.dequantised((5, 60, 1, 1), 0)))

    def large_convolution(self, depth, filters):
        """Its pixels are at the ends of their range, and the first two filters' sums as large as sums can be."""
        is_lit = self.random.random((1, depth, 19, 22)) < 0.5
        is_lit[..., :5, :5] = True
        two = self.op("Cast", self.op("Mul", self.floats(1), self.constant(-1.5, np.float32)), to=2)  # not a constant
        image = self.op("Sub", self.op("Add", self.constant(is_lit * 255, np.uint8), two), self.constant(2, np.uint8))
        weights = self.bytes_of(np.int8, (filters, depth, 3, 3))
        weights[0], weights[1] = -128, 127
        sums = self.op("ConvInteger", image, self.constant(weights), pads=self.random.integers(0, 3, 4).tolist())
        self.keep(sums)
        self.keep(self.op("BitwiseAnd", sums, self.constant(255, np.int32)))  # the bits that a float has no room for

    def weights_alone(self):
        image, weights, attributes = self.window()
        self.keep(self.op("Conv", self.floats(*image), self.dequantised(weights, 0), **attributes))
        steps, scale, _ = self.levels((30, 17), 1)
        self.keep(self.op("MatMul", self.floats(3, 30), self.op("Mul", self.op("Cast", steps, to=1), scale)))
        self.keep(self.op("Gemm", self.floats(3, 30), self.dequantised((17, 30), self.pick(0, 1)), transB=1))
        self.keep(
            self.op("Gather", self.dequantised((9, 20), self.pick(0, 1)), self.op("ArgMax", self.floats(4, 9), axis=1))
        )


def model(seed, rounds):
    layers = Layers(seed)
    for _ in range(rounds):
        for add in (
            *[layers.convolution] * 4,
            layers.product,
            layers.dynamic,
            layers.between_products,
            layers.weights_alone,
        ):
            add()
    return layers.whole()


def for_winograd(seed):
    """Two that suit it, and one whose sums are just too large."""
    layers = Layers(seed)
    for depth, filters in ((114, 67), (54, 64), (116, 64)):
        layers.large_convolution(depth, filters)
    return layers.whole()


def inputs(seed=0):
    """Of few bits, and with a range that makes the dynamic scale a power of two."""
    x = np.random.default_rng(seed).integers(-100, 156, SIZE).astype(np.float32) / 64
    x[:2] = -100 / 64, 155 / 64
    return {"x": x}


def exact(model):
    """onnxruntime's own products saturate on some CPUs."""
    return ReferenceEvaluator(model).run(None, inputs())[0]
