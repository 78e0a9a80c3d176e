"""Every operator on awkward values, by family. Each case is an output, named for it, so a failure says which."""

import math

import numpy as np
import onnx

from . import by_definition
from .graphs import Graph

NAN, INF = np.nan, np.inf
FAMILIES = {}


def family(function):
    FAMILIES[function.__name__] = function
    return function


class Cases(Graph):
    def __init__(self, opset=20):
        super().__init__(opset=opset)
        self.feeds, self.expected, self.slack = {}, {}, {}

    def given(self, values, dtype=None):
        array = np.asarray(values, dtype)
        name = self.input(array.shape, dtype=array.dtype)
        self.feeds[name] = array
        return name

    def normal(self, *shape, dtype=np.float32):
        return self.given(self.random.normal(size=shape), dtype)

    def case(self, kind, *inputs, results=1, expected=None, slack=0, **attributes):
        """`expected` stands in for onnxruntime, and `slack` is an absolute error that is allowed."""
        inputs = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        for result in np.ravel(self.op(kind, *inputs, results=results, **attributes)):
            name = f"{kind} {len(self.outputs)}"
            self.output(str(result), name)
            self.slack[name] = slack
            if expected is not None:
                self.expected[name] = expected


def whole_range(dtype):
    largest = math.log10(np.finfo(dtype).max) - 0.01
    sizes = np.concatenate([np.logspace(-30, largest, 120), np.linspace(0.01, 12, 100), [1, 0.5, 2.5, 87, 88.5, 89.2]])
    return np.concatenate([sizes, -sizes, [0, INF, -INF, NAN]]).astype(dtype)


def _softplus(x):
    return np.logaddexp(0, x)


_ERF = np.vectorize(math.erf)
_FUNCTIONS = {
    **{name: getattr(np, name.lower()) for name in ("Exp", "Log", "Sqrt", "Floor", "Ceil", "Abs", "Sign")},
    **{name: getattr(np, name.lower()) for name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh")},
    **{f"A{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Round": np.rint,
    "Erf": _ERF,
    "Softplus": _softplus,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Relu": lambda x: np.maximum(x, 0),
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Mish": lambda x: x * np.tanh(_softplus(x)),
}


def _functions(cases, dtype, names):
    values = whole_range(dtype)
    x = cases.given(values)
    with np.errstate(all="ignore"):
        for name in names:
            expected = _FUNCTIONS[name](values.astype(np.float64)).astype(dtype)
            cases.case(name, x, expected=expected, slack=1e3 * np.finfo(dtype).tiny)


@family
def functions(cases):
    _functions(cases, np.float32, [name for name in _FUNCTIONS if name != "Acosh"])
    # A build needs seeded samples on which nothing is NaN, and Acosh shares no domain with Atanh.
    sizes = np.abs(whole_range(np.float32))
    at_least_one = cases.op("Max", cases.given(sizes), cases.constant(1, np.float32))
    cases.case("Acosh", at_least_one, expected=np.arccosh(np.maximum(sizes, 1, dtype=np.float64)).astype(np.float32))


@family
def doubles(cases):
    _functions(cases, np.float64, ["Exp", "Log", "Sin", "Atan", "Tanh", "Erf", "Round", "Softplus"])
    origin = np.array([[5.4e6, 4.1e5]])
    near, weights = origin + cases.random.normal(size=(3, 2)), cases.random.normal(size=(2, 3))
    offsets = cases.op("Sub", cases.given(near), cases.constant(origin))
    cases.case("MatMul", offsets, weights, expected=(near - origin) @ weights)
    cases.case("ReduceSum", cases.given([1e15, 1, -1e15]), expected=np.ones(1))
    stretched = {"mode": "linear", "coordinate_transformation_mode": "align_corners"}
    cases.case("Resize", cases.given([1.0, 2.0]), "", "", [8], expected=np.linspace(1, 2, 8), **stretched)


def _pairs(cases, values, dtype):
    column = np.array(values, dtype)[:, None]
    return column, column.T, cases.given(column), cases.given(column.T)


@family
def float_pairs(cases):
    values = [0, 1, -1, 2, -3, 0.5, -2.5, 7.25, 1e-3, 3e9, INF, -INF, NAN]
    left, right, first, second = _pairs(cases, values, np.float32)
    oracles = {"Less": np.less, "LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal, "Equal": np.equal}
    with np.errstate(all="ignore"):
        for name, oracle in (oracles | {"Max": np.maximum, "Min": np.minimum, "Pow": np.power}).items():
            cases.case(name, first, second, expected=oracle(left, right), slack=1e-35)
        cases.case("Mod", first, second, fmod=1, expected=np.fmod(left, right))
        halves = np.float32([0.1, 2049.3, 7e4, -3e5, 65519, 3e-6, 1e-9, NAN])
        rounded = cases.op("Cast", cases.given(halves), to=onnx.TensorProto.FLOAT16)
        cases.case("Cast", rounded, to=onnx.TensorProto.FLOAT, expected=halves.astype(np.float16).astype(np.float32))
    cases.case("IsNaN", first)
    cases.case("IsInf", first, detect_negative=0)
    cases.case("Clip", first, np.float32(-1), np.float32(2), expected=left.clip(-1, 2))
    cases.case("Clip", cases.given(1, np.float32), np.float32([2]), expected=np.array(2, np.float32))
    cases.case("Cast", first, to=onnx.TensorProto.BOOL)


@family
def quotients(cases):
    """One that its type can hold is exact, however large or small the operands."""
    for dtype, powers in ((np.float32, (0, -140, -110, -70, 70, 112)), (np.float64, (0, -1060, -990, 1008))):
        whole, odd = np.arange(-120.0, 120)[:, None], np.arange(3.0, 200, 2)
        divisors = np.concatenate([np.ldexp(odd, power) for power in powers])
        expected = np.broadcast_to(whole, (len(whole), len(divisors))).astype(dtype)
        quotient = cases.op("Div", cases.given(whole * divisors, dtype), cases.given(divisors, dtype))
        cases.case("Floor", quotient, expected=expected)
        cases.case("Ceil", quotient, expected=expected)
    counts = np.arange(200)
    x = cases.given(counts * 41, np.float32)

    def by(divisor):
        return cases.op("Div", x, cases.constant(divisor, np.float32))

    cases.case("Cast", by(41), to=onnx.TensorProto.INT32, expected=counts.astype(np.int32))
    cases.case("Round", by(82), expected=np.rint(counts / 2).astype(np.float32))
    cases.case("Less", by(-41), np.float32(-counts), expected=np.zeros(200, bool))
    summed = cases.op("MatMul", by(41), cases.constant(np.eye(200), np.float32))
    cases.case("Floor", summed, expected=counts.astype(np.float32))
    cases.case("Floor", cases.op("ReduceMean", cases.given(np.ones(41), np.float32)), expected=np.ones(1, np.float32))
    values = [0, 1, -3, 1e-39, 1e-20, 1e20, 3e38, np.finfo(np.float32).max, INF, -INF, NAN]
    left, right, first, second = _pairs(cases, values, np.float32)
    with np.errstate(all="ignore"):
        cases.case("Div", first, second, expected=left / right, slack=1e-44)


@family
def float_algebra(cases):
    """Identities of real numbers, which floats do not obey."""
    values = np.float32([NAN, INF, -INF, 0, 1e-9, 1e-6, 2.3, -7.5, 1e20, 3e38])
    x, large = cases.given(values), np.float32(12582912)

    def op(kind, *inputs):
        return cases.op(kind, *(item if isinstance(item, str) else cases.constant(item, np.float32) for item in inputs))

    places = cases.given(np.arange(len(values)))
    with np.errstate(all="ignore"):
        cases.case("Equal", op("Sub", x, x), np.float32(0), expected=np.isfinite(values))
        cases.case("Add", op("Mul", x, 0), np.float32(1), expected=values * 0 + 1)
        cases.case("Div", x, x, expected=values / values)
        cases.case("Div", op("Mul", x, x), x, expected=values * values / values)
        cases.case("Sub", op("Add", x, large), large, expected=values + large - large)
        cases.case("Sub", op("Add", x, 1), x, expected=values + 1 - values)
        cases.case("Div", x, op("Add", x, 1), expected=values / (values + 1))
        cases.case("Mul", op("Mul", x, 1e30), np.float32(1e-30), expected=values * 1e30 * 1e-30)
        cases.case("Greater", op("Add", x, large), large, expected=values + large > large)
        tiny = cases.given([1e-30], np.float32)
        cases.case("Add", x, op("Sub", cases.given([large]), large), expected=values)
        cases.case("Mul", x, op("Mul", cases.given([2.0**100], np.float32), 2.0**-100), expected=values)
        cases.case("ReduceSum", op("Mul", cases.given([3e38] * 40, np.float32), tiny), expected=np.float32([1.2e10]))
        # tinygrad has further rules for what it looks up.
        cases.case("Gather", op("Less", op("Add", x, large), large + 3), places, expected=values + large < large + 3)
        cases.case("Gather", op("Equal", op("Add", x, large), large), places, expected=values + large == large)
        mask = cases.op("Cast", op("Less", x, 1), to=onnx.TensorProto.FLOAT)
        cases.case("Gather", op("Mul", x, mask), places, expected=values * (values < 1))


@family
def integers(cases):
    for dtype in (np.int32, np.int64):
        bounds = np.iinfo(dtype)
        left, right, first, second = _pairs(cases, [1, -1, 2, -7, 18245, 2**24 + 1, bounds.max, bounds.min + 1], dtype)
        for name in ("Add", "Mul", "Div", "Mod", "Max", "Less", "BitwiseXor"):
            cases.case(name, first, second)
        cases.case("Mod", first, second, fmod=1, expected=np.fmod(left, right))
    cases.case(
        "Pow",
        cases.given([5, 18245, -3, -1, 3]),
        cases.given([9, 2, 5, 1001, 39]),
        expected=np.array([5**9, 18245**2, -243, -1, 3**39]),
    )
    cases.case("MatMul", cases.given([[2**40, 1]]), [[3], [1]], expected=np.array([[3 * 2**40 + 1]]))
    cases.case("Gemm", cases.given([[2**40, 1]]), [[3], [1]], alpha=-2.0, expected=np.array([[-6 * 2**40 - 2]]))
    cases.case("ReduceSum", cases.given([2**60, 1, 1]), expected=np.array([2**60 + 2]))
    cases.case("CumSum", cases.given([2**60, 1, -5]), 0, expected=np.cumsum([2**60, 1, -5]))
    cases.case("BitShift", cases.given([1, 255], np.uint8), cases.given([7, 3], np.uint8), direction="LEFT")
    cases.case("Cast", cases.given([2.9, -2.9, 2e9], np.float32), to=onnx.TensorProto.INT32)


@family
def ranks_and_sums(cases):
    bytes_ = cases.given([[9, 0, 3, 200, 0, 200]], np.uint8)
    ties = cases.given([[1, 3, 3, -0.0, 0], [-INF] * 5, [2, INF, -1, INF, 2]], np.float32)
    for x in (bytes_, ties):
        for name, last in (("ArgMax", 0), ("ArgMin", 1)):
            cases.case(name, x, axis=1, select_last_index=last)
    cases.case(
        "ArgMax",
        cases.given([[NAN, 1, 2], [1, NAN, 2], [NAN] * 3], np.float32),
        axis=1,
        keepdims=0,
        expected=np.array([0, 2, 0]),
    )
    for largest in (0, 1):
        cases.case("TopK", ties, [3], largest=largest, results=2)
    cases.case("TopK", cases.normal(37, 2), [20], axis=0, results=2)
    with_nan = cases.given([[1, NAN, 2], [-1, -2, -INF]], np.float32)
    cases.case("ReduceMax", with_nan, [1], keepdims=0, expected=np.float32([NAN, -1]))
    cases.case("ReduceMin", with_nan, [1], keepdims=0, expected=np.float32([NAN, -INF]))
    cases.case("ReduceLogSumExp", cases.given([90, 95, -3], np.float32))
    x = cases.normal(3, 2, 7)
    for name in ("ReduceProd", "ReduceL1", "ReduceL2", "ReduceMean"):
        cases.case(name, x, [0, 2], slack=1e-6)
    cases.case("ReduceSum", cases.op("Concat", x, x, x, axis=1), [0, 1], slack=1e-5)
    cases.case("CumSum", x, 2, exclusive=1, reverse=1, slack=1e-6)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        cases.case(name, cases.given([[1e4, 0, -1e4], [0, 1, 0.5]], np.float32), slack=1e-7)
    cases.case("ReduceMax", cases.given([[True, False], [False, False]]), [1])


@family
def long_sums(cases):
    cases.case(
        "GlobalAveragePool",
        cases.given(np.full((1, 2, 604, 964), 0.7), np.float32),
        expected=np.full((1, 2, 1, 1), 0.7, np.float32),
    )
    cases.case(
        "ReduceMean",
        cases.given(np.full((200_000, 3), 0.7), np.float32),
        [0],
        expected=np.full((1, 3), 0.7, np.float32),
    )
    row = cases.given(np.full((1, 300_001), 0.7), np.float32)
    cases.case(
        "MatMul", row, np.ones((300_001, 2), np.float32), expected=np.full((1, 2), 0.7 * 300_001, np.float32), slack=10
    )


@family
def indices(cases):
    x, updates = cases.normal(5, 4), cases.normal(3, 4)
    rows = cases.constant([[4], [-5], [4]])
    cases.case("Gather", x, cases.given([[3, -1], [0, 0]]), axis=1)
    cases.case("GatherElements", x, cases.given([[4, 0, -1], [2, 2, 1]]))
    cases.case("GatherND", x, cases.given([[1, 1], [0, -1]]))
    cases.case("GatherND", x, cases.given([[1], [0], [3], [-1], [2]]), batch_dims=1)
    for reduction in ("none", "add", "max"):
        for places in (
            rows,
            cases.op("Add", cases.given(np.zeros((3, 1), np.int64)), cases.constant([[3], [-5], [3]])),
        ):
            cases.case("ScatterND", x, places, updates, reduction=reduction, slack=1e-6)
    cases.case("ScatterElements", x, cases.given([[1, 0, -1, 1]]), cases.normal(1, 4), reduction="mul")
    cases.case("OneHot", cases.given([0, -1, 7]), 3, np.float32([-1, 2]))
    cases.case("Trilu", x, cases.given(1), upper=0)


@family
def movement(cases):
    x = cases.normal(2, 4, 4, 6)
    for mode in ("constant", "edge", "reflect", "wrap"):
        cases.case("Pad", x, [0, 0, 2, 1, 0, 1, 0, 3], mode=mode)
    cases.case("Pad", x, [0, -1, 1, 0, 0, 0, -2, 0], cases.given(5, np.float32))
    cases.case("Slice", x, [-1, 10], [-100, 1], [3, 1], [-2, -1])
    cases.case("Tile", x, [1, 2, 1, 3])
    cases.case("DepthToSpace", x, blocksize=2, mode="CRD")
    cases.case("SpaceToDepth", x, blocksize=2)
    cases.case("Split", x, axis=3, num_outputs=2, results=2)
    cases.case("Concat", cases.given(np.zeros((2, 0, 4, 6)), np.float32), x, axis=1)
    cases.case("Slice", x, [2], [2], [1])
    cases.case("Einsum", x, cases.normal(6, 3), equation="...iij,jk->k...", slack=1e-5)
    for mode, coordinates in (("nearest", "asymmetric"), ("linear", "align_corners"), ("cubic", "half_pixel")):
        cases.case(
            "Resize",
            x,
            "",
            np.float32([1, 1, 2, 0.7]),
            mode=mode,
            coordinate_transformation_mode=coordinates,
            slack=1e-5,
        )
    cases.case("Resize", x, "", "", [2, 4, 2, 3], mode="linear", antialias=1, slack=1e-5)


@family
def windows(cases):
    x, near = cases.normal(1, 4, 8, 7), {"slack": 1e-5}
    cases.case("Conv", x, cases.weights(2, 4, 1, 1), auto_pad="SAME_UPPER", strides=[2, 2], **near)
    cases.case(
        "Conv", x, cases.normal(6, 2, 3, 2), cases.normal(6), group=2, pads=[1, 0, 2, 1], dilations=[2, 1], **near
    )
    cases.case("ConvTranspose", x, cases.weights(4, 3, 2, 2), auto_pad="VALID", **near)
    cases.case(
        "ConvTranspose",
        x,
        cases.weights(4, 1, 4, 3),
        cases.weights(2),
        group=2,
        strides=[2, 3],
        pads=[1, 0, 1, 1],
        output_padding=[1, 0],
        dilations=[1, 2],
        **near,
    )
    cases.case("ConvTranspose", x, cases.weights(4, 2, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER", **near)
    cases.case("MaxPool", x, kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], results=2)
    cases.case(
        "MaxPool",
        cases.given(cases.random.integers(0, 256, (1, 3, 5, 5)), np.uint8),
        kernel_shape=[2, 2],
        ceil_mode=1,
        strides=[2, 2],
    )
    cases.case("AveragePool", cases.normal(1, 2, 4, 4, 4), kernel_shape=[2, 3, 2], pads=[1] * 6, **near)
    cases.case("LRN", x, size=3, **near)
    cases.case("InstanceNormalization", x, cases.weights(4), cases.weights(4), **near)
    cases.case("LayerNormalization", x, cases.weights(8, 7), axis=2, results=3, **near)


def with_holes(cases, *shape, dtype=np.float32):
    """NaNs of both signs and an infinity, few enough that most windows miss them."""
    values = cases.random.normal(size=shape).astype(dtype)
    values.flat[cases.random.choice(values.size, 5, replace=False)] = NAN, -NAN, NAN, INF, -INF
    return values


@family
def holes(cases):
    """A NaN or an infinity reaches every result that reads it, and no other."""
    for shape, size, settings in (
        ((1, 19, 9, 21), (3, 3), {"strides": [2, 2], "pads": [1] * 4}),
        ((2, 1, 6, 7), (2, 4), {"dilations": [2, 1]}),
        ((1, 3, 30), (3,), {"strides": [2]}),
        ((1, 2, 4, 4, 4), (2, 2, 2), {}),
    ):
        for dtype in (np.float32, np.float16)[: 1 + (len(size) == 1)]:
            image = with_holes(cases, *shape, dtype=dtype)
            expected = by_definition.max_pool(image.astype(np.float32), size, **settings)
            cases.case("MaxPool", cases.given(image), kernel_shape=size, expected=expected, **settings)
    image = with_holes(cases, 1, 8, 5, 5)
    cases.case("GlobalMaxPool", cases.given(image), expected=image.max((2, 3), keepdims=True))
    row = cases.given([[[1, NAN, NAN, 9, 2, 3, 3]]], np.float32)
    places = cases.op("MaxPool", row, kernel_shape=[3], strides=[2], results=2)[1]
    cases.case("Identity", places, expected=np.array([[[1, 2, 5]]]))
    for size, group, settings in (
        ((3, 3), 1, {"strides": [2, 2]}),
        ((2, 5), 2, {"strides": [3, 3], "dilations": [2, 1], "pads": [0, 1, 1, 0]}),
        ((2, 2), 4, {"dilations": [3, 2]}),
    ):
        image, weights = with_holes(cases, 1, 4, 7, 6), cases.random.normal(size=(4, 2, *size)).astype(np.float32)
        expected = by_definition.transposed_conv(image, weights, group, **settings)
        cases.case("ConvTranspose", cases.given(image), weights, group=group, expected=expected, slack=1e-5, **settings)
    for channels, group in ((3, 1), (5, 5)):
        image, weights = cases.given(with_holes(cases, 1, channels, 9, 9)), cases.weights(5, channels // group, 3, 3)
        cases.case("Conv", image, weights, group=group, pads=[1] * 4, slack=1e-5)
    blocks = with_holes(cases, 1, 2, 2, 21, 3, 8)
    expected = by_definition.overlapped(blocks, strides=[1, 4])
    columns = cases.given(blocks.reshape(1, 2 * 42, 24))
    cases.case("Col2Im", columns, expected.shape[2:], [2, 21], strides=[1, 4], expected=expected, slack=1e-5)
    # The first region reads the NaN, and the second lies outside the image.
    corner = cases.given([[[[NAN, 1, 1], [1, 1, 1], [1, 1, 1]]]], np.float32)
    regions = cases.given([[0, 0, 3, 3], [7, 0, 9, 1]], np.float32)
    for mode in ("avg", "max"):
        expected = np.float32([NAN, 0]).reshape(2, 1, 1, 1)
        cases.case("RoiAlign", corner, regions, [0, 0], mode=mode, sampling_ratio=2, expected=expected)


@family
def as_exported(cases):
    """Forms that exporters write, and that hand-made cases seldom have."""
    image = cases.normal(1, 8, 6, 6)
    for shape, group in (((8, 1, 3, 3), 8), ((8, 8, 3, 3), 1), ((8, 4, 3, 3), 2)):
        repeated = cases.op("Expand", cases.weights(1, 1, 3, 3), cases.constant(shape))
        cases.case("Conv", image, repeated, group=group, pads=[1] * 4, slack=1e-5)
    cases.case("MatMul", image, cases.op("Expand", cases.weights(6, 1), cases.constant([6, 16])), slack=1e-5)
    cases.case("Conv", image, cases.weights(2, 8, 3, 3), auto_pad="", pads=[1] * 4, slack=1e-5)
    cases.case("AffineGrid", cases.normal(1, 2, 3), [1, 1, 4, 5], slack=1e-6)
    cases.case("AffineGrid", cases.normal(2, 3, 4), [2, 1, 2, 4, 3], align_corners=1, slack=1e-6)
    exponents = cases.op("Cast", cases.given(np.arange(24)), to=onnx.TensorProto.FLOAT)
    cases.case("Cast", cases.op("Pow", cases.constant(2, np.float32), exponents), to=7, expected=2 ** np.arange(24))
    flags = cases.op("Cast", cases.op("Cast", cases.given([0, 900]), to=9), to=7)
    cases.case("Gather", np.float32([3, 4]), flags)
    level, scales = cases.given(np.full((1, 1, 4, 4), 3), np.float16), np.float32([1, 1, 1.5, 1.5])
    cases.case("Resize", level, "", scales, mode="cubic", expected=np.full((1, 1, 6, 6), 3, np.float32))


@family
def quantised(cases):
    x = cases.given([1000, 1e8, INF, -INF, 7.5, 4.5, -1.5, 0], np.float32)
    cases.case("QuantizeLinear", x, np.float32(3), np.uint8(128))
    cases.case("DynamicQuantizeLinear", cases.given([0, 2, -3, -2.4, 1.34, 0.5], np.float32), results=3)
    image = cases.given(cases.random.integers(0, 256, (1, 4, 5, 5)), np.uint8)
    filters, scales = cases.random.integers(0, 256, (3, 4, 2, 2)).astype(np.uint8), np.float32([0.011, 0.023, 0.017])
    zero = np.uint8(121)
    cases.case("ConvInteger", image, filters, zero, zero, pads=[1] * 4)
    cases.case(
        "QLinearConv",
        image,
        np.float32(0.02),
        zero,
        filters,
        scales,
        np.uint8([121] * 3),
        np.float32(0.1),
        zero,
        np.int32([5, -900, 0]),
    )
    cases.case("MatMulInteger", image, cases.random.integers(0, 256, (5, 9)).astype(np.uint8), zero)
    cases.case("DequantizeLinear", image, np.float32([1, 2, 3, 4]), np.uint8([0, 1, 2, 3]))


@family
def sampling(cases):
    image, near = cases.normal(2, 3, 5, 6), {"slack": 2e-5}
    grid = cases.given(cases.random.uniform(-2.5, 2.5, (2, 4, 3, 2)), np.float32)
    for mode, padding, corners in (("linear", "zeros", 0), ("nearest", "border", 1), ("cubic", "reflection", 0)):
        cases.case("GridSample", image, grid, mode=mode, padding_mode=padding, align_corners=corners, **near)
    cases.case("GridSample", cases.normal(2, 11, 5, 6), grid, **near)
    boxes = cases.given([[0.3, 0.4, 4.2, 3.1], [-3, -2, 9, 8], [2, 2, 2.1, 2.2]], np.float32)
    for mode in ("avg", "max"):
        bins = {"output_height": 2, "output_width": 3, "sampling_ratio": 2}
        cases.case("RoiAlign", image, boxes, cases.given([1, 0, 1]), mode=mode, **bins, **near)
    operands = image, cases.weights(4, 3, 2, 2), cases.normal(2, 8, 3, 5), cases.weights(4), cases.normal(2, 4, 3, 5)
    cases.case("DeformConv", *operands, strides=[2, 1], pads=[1, 0, 0, 0], **near)
    cases.case("STFT", cases.normal(1, 700, 1), 90, cases.weights(200), slack=1e-3)


def graph_of(text):
    return onnx.parser.parse_graph(text)


@family
def control_flow(cases):
    x, rows, weights = cases.normal(1, 6), cases.normal(20, 6), cases.weights(6, 6)
    denoiser = graph_of(f"""g (int64 i, bool c, float[1,6] a, float[1,6] b) => (bool d, float[1,6] e, float[1,6] f,
                                                                             float[6] row) {{
        d = Identity(c)   row = Gather({rows}, i)   mixed = MatMul(a, {weights})
        sum = Add(mixed, row)   f = Tanh(sum)   e = Identity(b)
    }}""")
    cases.case("Loop", 12, True, x, cases.normal(1, 6), body=denoiser, results=3, slack=1e-5)
    inner = "Scan<num_scan_inputs=1, body=h (float s, float t) => (float u) { half = Sin(s)  u = Add(half, t) }>"
    nested = graph_of(f"g (float p, float[9] line) => (float q, float r) {{ q = {inner}(p, line)  r = Neg(q) }}")
    backward = {"scan_input_directions": [1], "scan_input_axes": [1], "num_scan_inputs": 1}
    cases.case("Scan", cases.normal(), cases.normal(9, 10), body=nested, results=2, slack=1e-5, **backward)
    doubling = graph_of("""g (int64 i, bool c, int64 n) => (bool d, int64 m, int64 seen) {
        m = Add(n, n)   limit = Constant<value_int=100>()   d = Less(m, limit)   seen = Identity(n)
    }""")
    cases.case("Loop", 10, True, cases.given(3), body=doubling, results=2)
    sides = (graph_of(f"g () => (float[1,6] r) {{ r = {op}({x}) }}") for op in ("Exp", "Neg"))
    cases.case("If", cases.given(False), **dict(zip(("then_branch", "else_branch"), sides)))
    layer = cases.normal(11, 2, 3), cases.weights(2, 16, 3), cases.weights(2, 16, 4), "", np.int32([11, 4])
    cases.case("LSTM", *layer, hidden_size=4, direction="bidirectional", results=3, slack=1e-5)
    start = cases.given([3])
    cases.case("Slice", rows, start, cases.op("Add", start, cases.constant([4])))


@family
def selections(cases):
    scores, boxes = cases.normal(700), cases.normal(700, 4)
    is_good = cases.op("Greater", scores, cases.constant(0.9, np.float32))
    chosen = cases.op("GatherND", boxes, cases.op("Transpose", cases.op("NonZero", is_good)))
    cases.case("Concat", chosen, cases.op("Neg", chosen), axis=0)
    cases.case("ReduceMax", chosen, [0])
    cases.case("Compress", boxes, is_good, axis=0)
    cases.case("NonZero", cases.given(np.zeros((2, 3)), np.float32))


@family
def long_orders(cases):
    """Past the lengths that one block of a GPU takes."""
    ties = cases.given(cases.random.integers(-40, 40, (2, 1300)), np.float32)
    for x, count in (
        (ties, 150),
        (cases.normal(1, 1100), 5),
        (cases.given(cases.random.integers(-(2**62), 2**62, 600)), 600),
    ):
        cases.case("TopK", x, [count], results=2)
    cases.case("CumSum", ties, 1)
    places = cases.given(cases.random.integers(0, 2, (600, 1)) * cases.random.integers(0, 30, (600, 1)))
    for reduction in ("none", "add"):
        cases.case("ScatterND", cases.normal(30, 3), places, cases.normal(600, 3), reduction=reduction, slack=1e-4)


@family
def only_our_kernels(cases):
    """tinygrad's cannot express these."""
    corners = cases.random.uniform(0, 30, (2, 600, 2))
    boxes = cases.given(np.concatenate([corners, corners + cases.random.normal(0, 9, corners.shape)], 2), np.float32)
    scores = cases.given(cases.random.normal(size=(2, 3, 600)).round(1), np.float32)
    cases.case("NonMaxSuppression", boxes, scores, [1 << 62], np.float32([0.3]), cases.given([0.5], np.float32))
    cases.case("NonMaxSuppression", boxes, scores, [20], np.float32([0.1]), center_point_box=1)
    regions = cases.given([[0.3, 0.4, 14.2, 9.1], [-90, -70, 95, 80], [2, 2, 2, 2], [50, 50, 60, 60]], np.float32)
    for mode in ("avg", "max"):
        bins = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}
        cases.case("RoiAlign", cases.normal(1, 5, 7, 9), regions, [0] * 4, mode=mode, **bins, slack=1e-5)
