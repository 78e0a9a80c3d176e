"""Public architectures with seeded weights, in the operators that PyTorch exports, and their int8 forms."""

import logging

import numpy as np
import onnx
from onnxruntime import quantization

from tests.support.graphs import Graph

from .harness import real_model

# Each block's kernel, hidden channels, channels, whether it has squeeze-and-excite and HardSwish, and its stride.
_MOBILENET_V3 = (
    *((3, 16, 16, 0, 0, 1), (3, 64, 24, 0, 0, 2), (3, 72, 24, 0, 0, 1), (5, 72, 40, 1, 0, 2)),
    *((5, 120, 40, 1, 0, 1), (5, 120, 40, 1, 0, 1), (3, 240, 80, 0, 1, 2), (3, 200, 80, 0, 1, 1)),
    *((3, 184, 80, 0, 1, 1), (3, 184, 80, 0, 1, 1), (3, 480, 112, 1, 1, 1), (3, 672, 112, 1, 1, 1)),
    *((5, 672, 160, 1, 1, 2), (5, 960, 160, 1, 1, 1), (5, 960, 160, 1, 1, 1)),
)


class Network(Graph):
    def __init__(self, side):
        super().__init__(opset=17)
        self.x = self.input((1, 3, side, side), "x")
        self.channels = {self.x: 3}

    def seeded(self, *shape, spread=0.1):
        return self.constant(self.random.standard_normal(shape, np.float32) * np.float32(spread))

    def like(self, kind, x, *others, **attributes):
        result = self.op(kind, x, *others, **attributes)
        self.channels[result] = self.channels.get(x)
        return result

    def conv(self, x, width, size=1, stride=1, then=None, groups=1, gap=1, gain=1.2, padded=True):
        depth = self.channels[x] // groups
        weights = self.seeded(width, depth, size, size, spread=gain / (depth * size * size) ** 0.5)
        window = {"strides": [stride] * 2, "dilations": [gap] * 2, "pads": [size // 2 * gap * padded] * 4}
        result = self.op("Conv", x, weights, self.seeded(width), group=groups, kernel_shape=[size] * 2, **window)
        self.channels[result] = width
        return self.like(then, result) if then else result

    def linear(self, x, depth, width):
        return self.op("Add", self.op("MatMul", x, self.seeded(depth, width, spread=depth**-0.5)), self.seeded(width))

    def classified(self, x):
        depth = self.channels[x]
        weights = self.seeded(1000, depth, spread=depth**-0.5)
        self.output(self.op("Gemm", self.op("Flatten", x), weights, self.seeded(1000), transB=1), "y")
        return self.model()

    def resized(self, x, side):
        sizes = self.constant([1, self.channels[x], side, side])
        return self.like("Resize", x, "", "", sizes, mode="linear", coordinate_transformation_mode="half_pixel")


def resnet(counts, has_bottlenecks, side=224):
    net = Network(side)
    x = net.like("MaxPool", net.conv(net.x, 64, 7, 2, "Relu"), kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for stage, count in enumerate(counts):
        for block in range(count):
            width, stride = 64 << stage, 2 if stage and not block else 1
            if has_bottlenecks:
                inner = net.conv(
                    net.conv(net.conv(x, width, then="Relu"), width, 3, stride, "Relu"), 4 * width, gain=0.5
                )
            else:
                inner = net.conv(net.conv(x, width, 3, stride, "Relu"), width, 3, gain=0.5)
            x = x if net.channels[x] == net.channels[inner] else net.conv(x, net.channels[inner], 1, stride)
            x = net.like("Relu", net.like("Add", inner, x))
    return net.classified(net.like("GlobalAveragePool", x))


def _mobilenet_stages(net, is_dilated):
    found = [net.conv(net.x, 16, 3, 2, "HardSwish")]
    for number, (size, hidden, width, excites, swishes, stride) in enumerate(_MOBILENET_V3):
        x, then, gap = found[-1], "HardSwish" if swishes else "Relu", 2 if is_dilated and number >= 12 else 1
        inner = x if hidden == net.channels[x] else net.conv(x, hidden, then=then)
        inner = net.conv(inner, hidden, size, stride if gap == 1 else 1, then, hidden, gap)
        if excites:
            squeezed = net.conv(net.like("GlobalAveragePool", inner), -(-hidden // 32) * 8, then="Relu")
            inner = net.like("Mul", inner, net.like("HardSigmoid", net.conv(squeezed, hidden), alpha=1 / 6))
        inner = net.conv(inner, width)
        found.append(net.like("Add", inner, x) if stride == 1 and width == net.channels[x] else inner)
    return [*found, net.conv(found[-1], 960, then="HardSwish")]


def mobilenet_v3():
    net = Network(224)
    pooled = net.like("GlobalAveragePool", _mobilenet_stages(net, is_dilated=False)[-1])
    return net.classified(net.conv(pooled, 1280, then="HardSwish"))


def lraspp():
    net = Network(512)
    stages = _mobilenet_stages(net, is_dilated=True)
    gate = net.conv(net.like("GlobalAveragePool", stages[-1]), 128, then="Sigmoid")
    high = net.resized(net.like("Mul", net.conv(stages[-1], 128, then="Relu"), gate), 64)
    net.output(net.resized(net.like("Add", net.conv(stages[4], 21), net.conv(high, 21)), 512), "y")
    return net.model()


def vit_small():
    net, width, heads, tokens = Network(224), 384, 6, 197

    def number(value):
        return net.constant(value, np.float32)

    def normed(x):
        return net.op("LayerNormalization", x, number(np.ones(width)), net.seeded(width), epsilon=1e-6)

    def turned(x, shape, order):
        return net.op("Transpose", net.op("Reshape", x, net.constant(shape)), perm=order)

    patches = turned(net.conv(net.x, width, 16, 16, padded=False), [1, width, -1], [0, 2, 1])
    x = net.op("Add", net.op("Concat", net.seeded(1, 1, width), patches, axis=1), net.seeded(1, tokens, width))
    for _ in range(12):
        stacked = turned(net.linear(normed(x), width, 3 * width), [1, tokens, 3, heads, -1], [2, 0, 3, 1, 4])
        q, k, v = (net.op("Gather", stacked, net.constant(part)) for part in range(3))
        scores = net.op("MatMul", net.op("Mul", q, number(0.125)), net.op("Transpose", k, perm=[0, 1, 3, 2]))
        mixed = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores, axis=-1), v), perm=[0, 2, 1, 3])
        x = net.op("Add", x, net.linear(net.op("Reshape", mixed, net.constant([1, tokens, width])), width, width))
        inner = net.linear(normed(x), width, 4 * width)
        bent = net.op("Mul", inner, net.op("Add", net.op("Erf", net.op("Div", inner, number(2**0.5))), number(1)))
        x = net.op("Add", x, net.linear(net.op("Mul", bent, number(0.5)), 4 * width, width))
    first = net.op("Gather", normed(x), net.constant(0), axis=1)
    net.channels[first] = width
    return net.classified(first)


FLOAT = {
    "resnet18": lambda: resnet((2, 2, 2, 2), has_bottlenecks=False),
    "resnet50": lambda: resnet((3, 4, 6, 3), has_bottlenecks=True),
    "mobilenet_v3": mobilenet_v3,
    "lraspp": lraspp,
    "vit_small": vit_small,
}


class _Pictures(quantization.CalibrationDataReader):
    def __init__(self, side):
        self._left = iter(np.random.default_rng(0).uniform(-1, 1, (4, 1, 3, side, side)).astype(np.float32))

    def get_next(self):
        return next(({"x": picture} for picture in self._left), None)


def quantise(source, target, side=224):
    bytes_of = quantization.QuantType.QUInt8  # on x86, onnxruntime is several times slower with signed ones
    quantization.quantize_static(source, target, _Pictures(side), per_channel=True, activation_type=bytes_of)


def file_of(name, folder):
    """`NAME_qdq` and `NAME_dynamic` come from onnxruntime's quantiser, with a scale for each channel in the first."""
    path, (plain, _, form) = folder / f"{name}.onnx", name.rpartition("_")
    logging.disable(logging.WARNING)
    if path.exists():
        return path
    if name in FLOAT:
        onnx.save(FLOAT[name](), path)
    elif form == "qdq" and plain in FLOAT:
        quantise(file_of(plain, folder), path)
    elif name == "minilm_dynamic":
        quantization.quantize_dynamic(real_model(plain), path)
    else:
        return real_model(name)
    return path
