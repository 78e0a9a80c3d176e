"""Models whose sizes are ranges. `n`, `m` and `b` are the dimensions, and any further names are weights."""

import numpy as np

from . import graphs
from .control_flow import with_weights

RANGES = {"b": range(1, 4), "n": range(3, 41), "m": range(3, 22)}
_MS = "com.microsoft."
CASES = {
    "layers": (
        """(float[b,n,24] x) => (y, pooled) { h = LayerNormalization(Relu(Add(MatMul(x, w), s)), s)
            y = MatMul(h, u)  pooled = ReduceMean(h, [1]) }""",
        {"w": (24, 80), "s": (80,), "u": (80, 7)},
    ),
    "attention": (
        """(float[2,n,16] q, float[2,m,16] k) => (y, logs) { s = MatMul(q, Transpose<perm=[0,2,1]>(k))
            y = MatMul(Softmax(s), k)  logs = LogSoftmax<axis=1>(s) }""",
        {},
    ),
    "reductions": (
        """(float[n,m] x) => (top, sum, best, last, running, columns) { top = ReduceMax(x, [1])  sum = ReduceSum(x)
            best = ArgMax<axis=0>(x)  last = Gather(x, -1)  running = CumSum(x, 1)  columns = Softmax<axis=0>(x) }""",
        {},
    ),
    "moves": (
        """(float[n,m] x) => (flat, joined, back, mirrored, turned) { flat = Neg(Reshape(x, [-1]))
            joined = Concat<axis=0>(Exp(x), x)  back = Slice(Abs(x), [-1], [-99], [1], [-2])
            mirrored = Pad<mode="reflect">(Neg(x), [2, 1, 1, 2])  turned = Transpose(Tanh(x)) }""",
        {},
    ),
    "pictures": (
        """(float[b,16,n,m] x) => (y, pooled) { h = Relu(Conv<pads=[1,1,1,1]>(x, w, s))
            d = Conv<group=32, pads=[2,2,2,2], strides=[2,2]>(h, depthwise)
            y = Add(MaxPool<kernel_shape=[3,3], pads=[1,1,1,1], strides=[2,2]>(h), d)
            pooled = GlobalAveragePool(Conv(y, pointwise)) }""",
        {"w": (32, 16, 3, 3), "s": (32,), "depthwise": (32, 1, 5, 5), "pointwise": (20, 32, 1, 1)},
    ),
    "pools": (
        """(float[1,4,n,m] x) => (mean, up, top, normal, large) {
            mean = AveragePool<kernel_shape=[3,2], pads=[1,1,1,0], strides=[2,1], ceil_mode=1>(x)
            up = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)  top = GlobalMaxPool(x)
            normal = InstanceNormalization(x, s, s)  large = DepthToSpace<blocksize=2>(Neg(x)) }""",
        {"s": (4,)},
    ),
    "sound": (
        """(float[1,8,n] x) => (y) { h = Conv<dilations=[2], pads=[2,2]>(Tanh(x), w)
            y = Conv(LeakyRelu(ConvTranspose<strides=[4], pads=[2,2]>(h, up)), last) }""",
        {"w": (24, 8, 3), "up": (24, 16, 8), "last": (2, 16, 2)},
    ),
    "recurrent": (
        """(float[n,b,6] x) => (y, h) { y, h = GRU<hidden_size=5, direction="bidirectional">(x, w, r) }""",
        {"w": (2, 15, 6), "r": (2, 15, 5)},
    ),
    "fused": (
        f"""(float[b,n,16] x, float[b,m,16] k) => (y, own) {{
            y = {_MS}MultiHeadAttention<num_heads=2>(x, k, Neg(k), bias)
            h = {_MS}Attention<num_heads=4, unidirectional=1>(x, w, bias)
            own = {_MS}SkipLayerNormalization({_MS}BiasGelu(h, s), x, s) }}""",
        {"w": (16, 48), "bias": (48,), "s": (16,)},
    ),
    "masked": (
        f"""(float[b,n,16] x, float[b,n,n] links) => (y) {{
            starts = Where(Greater(ReduceSum<keepdims=0>(x, [1, 2]), 0.0), 1, 0)
            bounds = Cast<to=6>(Concat<axis=0>(Add(starts, 2), starts))
            y = MatMul(links, {_MS}Attention<num_heads=4>(x, w, bias, bounds)) }}""",
        {"w": (16, 48), "bias": (48,)},
    ),
    "selection": (
        """(float[n,4] x) => (rows, top) { rows = Compress<axis=0>(x, Greater(Gather<axis=1>(x, 0), 0.0))
            top, places = TopK<axis=0>(x, [2]) }""",
        {},
    ),
}


def model_and_shapes(name):
    model = with_weights(CASES[name][0], **CASES[name][1])
    sides = {value.name: value.type.tensor_type.shape.dim for value in model.graph.input}
    return model, {key: tuple(dim.dim_value or RANGES[dim.dim_param] for dim in own) for key, own in sides.items()}


def assert_right_at_any_size(model, path, shapes, tolerance=1e-4, rounds=12):
    """A call on NaNs at the largest sizes comes first, and leaves those in all the padding."""

    def inputs(size_of, draw):
        return {key: draw([size_of.get(side, side) for side in own]).astype("f") for key, own in shapes.items()}

    random = np.random.default_rng(0)
    for _ in range(rounds):
        model(inputs({own: own[-1] for own in RANGES.values()}, lambda shape: np.full(shape, np.nan)))
        given = inputs({own: int(random.choice(own)) for own in RANGES.values()}, random.standard_normal)
        graphs.assert_close(model(given), graphs.reference(path, given), tolerance)
