"""Operators on tensors whose lengths depend on the data, against onnxruntime for many lengths. numpy runs the graph."""

import itertools

import numpy as np
import onnx
import pytest

from scons_tinygrad.compiler import pipeline
from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.interpreter import interpret
from scons_tinygrad.errors import Error
from scons_tinygrad.formats.manifest import CHECKS, LENGTHS
from scons_tinygrad.formats.precision import Halves
from support import graphs
from support.texts import model_of

# `a` is (n, 4) and `b` (m, 4). `places` lists the rows that `a` was taken from, and `n` and `m` are lists of one.
START = """
    where = NonZero(first)   places = Squeeze(where, [0])   a = Gather(x, places)   b = Compress<axis=0>(x, second)
    n = Shape<end=1>(a)   m = Shape<end=1>(b)   column = ReduceMax<keepdims=0>(a, [1])   turned = Transpose(a)
"""
UNIQUE = ("values", "firsts", "numbers", "counts")
RESIZES = (
    'mode="nearest"',
    'nearest_mode="floor", coordinate_transformation_mode="asymmetric"',
    'nearest_mode="round_prefer_ceil", coordinate_transformation_mode="align_corners"',
    'nearest_mode="ceil", coordinate_transformation_mode="tf_half_pixel_for_nn"',
    'mode="linear", coordinate_transformation_mode="pytorch_half_pixel"',
    'mode="cubic"',
    'mode="cubic", exclude_outside=1, cubic_coeff_a=-0.5',
)
CHAINS = {
    "arithmetic": "p = Sigmoid(a)  k = Unsqueeze(column, [1])  q = Mul(p, k)  y = Where(Less(q, [0.0]), q, a)",
    "less its first row": "y = Sub(a, Slice(a, [0], [1]))",
    "first rows of two": "y = Sub(Slice(b, [0], [1]), Slice(a, [0], [1]))",
    "resized": """r = Reshape(Concat<axis=0>(a, x), [-1, 1, 2, 2])
        y = Resize<mode="linear">(r, , , Concat<axis=0>(Shape<end=2>(r), [4, 4]))""",
    "up to a byte that wraps": """byte = Cast<to=2>(Add(n, [248]))  long = Tile(x, [40, 1])
        y = Slice(long, Cast<to=7>(byte), Cast<to=7>(Add(byte, Cast<to=2>([3]))))""",
    "pairs": "y = Sub(Unsqueeze(a, [1]), b)",
    "lengths that must agree": "y = Add(a, Gather(x, Range(0, Squeeze(n), 1)))",
    "shape and size": "y = Concat<axis=0>(Shape(turned), Unsqueeze(Size(b), [0]))",
    "reshape in place": "y = Reshape(Reshape(a, [1, -1, 2]), [-1, 4])",
    "reshape that moves": "y = Reshape(turned, [2, -1])",
    "reshape by a length": "y = Reshape(turned, Concat<axis=0>([2], n, [2]))",
    "flatten": "y = Flatten<axis=2>(Add(Unsqueeze(a, [1]), b))",
    "concat": "y = Concat<axis=0>(a, x, b, a)",
    "concat across": "y = Concat<axis=1>(a, Unsqueeze(column, [1]))",
    "first rows": "y = Slice(a, [0], [3])",
    "last rows": "y = Slice(a, [-3], [9223372036854775807])",
    "backward": "y = Slice(a, [-2, 1], [-9223372036854775807, 3], [0, 1], [-2, 1])",
    "up to a length": "y = Slice(x, [1], n, [0], [2])",
    "from a length": "y = Slice(x, m, [100])",
    "split": "p, y = Split(Concat<axis=0>(a, b), Concat<axis=0>(n, m))",
    "split across": "p, y = Split<axis=1, num_outputs=2>(a)",
    "padded to a length": "y = Pad(Slice(a, [0], [5]), Concat<axis=0>([0, 1], Sub([5], Min(n, [5])), [0]), 7.0)",
    "padded": "y = Pad(a, [2, 0, 1, 1])",
    "filled": "y = ConstantOfShape<value=float[1] {3}>(Concat<axis=0>(n, m))",
    "expanded": "y = Expand(Slice(x, [0], [1]), Concat<axis=0>(n, [1]))",
    "expanded as PyTorch does": "s = Shape(a)  y = Expand([2.0], Where(Equal(s, [-1]), [1], s))",
    "tiled": "y = Tile(a, [2, 2])",
    "range": "y = Range(Squeeze(n), 0, -2)",
    "sums": "y = Concat<axis=0>(ReduceSum(a, [0]), ReduceProd(a, [0]), ReduceL2(a, [0]), ReduceMin(a, [0]))",
    "mean": "y = ReduceMean<keepdims=0>(Concat<axis=0>(a, x), [0])",
    "argmax": "y = ArgMax<select_last_index=1>(Concat<axis=0>(x, a))",
    "argmax of no rows": "y = ArgMax<axis=1>(MatMul(a, turned))",
    "softmax": "y = Softmax<axis=0>(a)",
    "running total": "y = CumSum(a, 0)",
    "running backward": "y = Concat<axis=0>(CumSum<reverse=1>(a, 0), CumSum<reverse=1, exclusive=1>(Exp(a), -2))",
    "top": "v, y = TopK(column, Min(n, [3]))",
    "sorted": "y, i = TopK<axis=0, largest=0>(a, n)",
    "last": "y = Gather(Concat<axis=0>(x, a), [-1, -2])",
    "gathered by elements": "v, i = TopK<axis=0>(a, n)  y = GatherElements(a, i)",
    "scattered rows": "y = ScatterND(x, Unsqueeze(places, [1]), Neg(a))",
    "scattered elements": "y = ScatterElements(x, Expand(Unsqueeze(places, [1]), Shape(a)), Exp(a))",
    "selected again": "y = GatherND(a, Transpose(NonZero(Less(a, [0.0]))))",
    "compressed again": "y = Compress<axis=1>(turned, Less(column, [1.0]))",
    "products": "y = MatMul(MatMul(a, Transpose(b)), b)",
    "layers": "y = Gemm<transB=1>(Flatten(Conv(Reshape(a, [-1, 1, 4]), Reshape(x, [7, 1, 4]))), Transpose(x))",
    "einsum": 'y = Einsum<equation="ik,jk,jl->li">(a, b, b)',
    "einsum of a stack": 'y = Einsum<equation="...i,...i">(Unsqueeze(a, [1]), Unsqueeze(b, [0]))',
    "determinants": "y = Det(Reshape(a, [-1, 2, 2]))",
    "range of floats": "y = Range(0.5, Cast<to=1>(Squeeze(n)), 0.25)",
    "range of the data": "y = Range(Cast<to=7>(Mul(ReduceMax<keepdims=0>(x), 5.0)), -2, -3)",
    **{
        f"unique {result} with {settings}": f"""whole = Round(Concat<axis=0>(a, Slice(x, [0], [2])))
            {", ".join("y" if own == result else own for own in UNIQUE)}
                = Unique<{settings}>(Slice(whole, [2], [4], [1]))"""
        for result in UNIQUE
        for settings in ("sorted=1", "sorted=0", "axis=0", "axis=0, sorted=0")
    },
    **{
        f"resized {settings} {sizes}": f"""picture = Unsqueeze(Concat<axis=0>(Slice(x, [0], [1]), a), [0, 1])
            y = Resize<{settings}>(picture, , {sizes})"""
        for settings in RESIZES
        for sizes in (", [1, 1, 5, 3]", "[1.0, 1.0, 1.25, 1.1]", ", Concat<axis=0>([1, 1], Add(m, [1]), Add(n, [1]))")
    },
    "resized to the data": """side = Cast<to=7>(Mul(Abs(Gather(Flatten<axis=0>(x), [0])), 3.0))
        y = Resize<mode="linear">(x, , , Add(Slice(Squeeze(side), [0], [2]), [1]))""",
    "one hot": "y = OneHot<axis=0>(places, 7, [0.0, 1.0])",
    "suppressed": "y = NonMaxSuppression(Unsqueeze(a, [0]), Unsqueeze(column, [0, 1]), [99], [0.1])",
    "stacked": "y = ConcatFromSequence<axis=1, new_axis=1>(SplitToSequence<axis=1, keepdims=0>(a))",
    "a branch for none": """y = If<then_branch=t () => (float[?,4] r) { r = Slice(x, [0], [0]) },
                                   else_branch=e () => (float[?,4] s) { s = Sub(a, Gather(a, [0])) }>(Equal(n, [0]))""",
    "a turn for each": """s, y = Loop<body=g (int64 i, bool c, float[4] t) => (bool d, float[4] u, float[4] v) {
        d = Identity(c)  u = Add(t, Gather(a, i))  v = Neg(u) }>(Squeeze(n), , Gather(x, 0))""",
}
NEED_A_CAPACITY = ("range of floats", "range of the data", "resized to the data")


def imported(text, capacity=None):
    model = model_of(f"(float[7,4] x, bool[7] first, bool[7] second) => (y) {{ {START} {text} }}")
    return model, onnx_model.load(model, None, {}, capacity=capacity)


def computed(found, inputs):
    """None if a check fails."""
    outputs = interpret(pipeline.optimised(found.graph, Halves.NOWHERE), inputs)
    ends = (None if place is None else outputs[LENGTHS][place] for place in found.lengths.get("y", ()))
    return None if np.any(outputs.get(CHECKS)) else outputs["y"][tuple(map(slice, ends))]


@pytest.mark.parametrize("chain", CHAINS)
def test_as_onnxruntime(tmp_path, chain):
    (model, found), random = imported(CHAINS[chain], 28 if chain in NEED_A_CAPACITY else None), np.random.default_rng(0)
    onnx.save(model, tmp_path / "m.onnx")
    for count in range(8):
        flags = {"first": random.permutation(7) < count, "second": random.permutation(7) < (count + 3) % 8}
        inputs = {"x": random.normal(size=(7, 4)).astype(np.float32), **flags}
        expected, actual = graphs.reference(tmp_path / "m.onnx", inputs)["y"], computed(found, inputs)
        assert actual.shape == expected.shape or not (actual.size or expected.size), count
        np.testing.assert_allclose(actual.ravel(), expected.ravel(), 1e-5, 1e-5, err_msg=f"of {count} rows")


@pytest.mark.parametrize("step", [0.5, -1.0])
def test_a_range_of_floats_is_counted_in_float64(step):
    """In float32, 2.4 - -0.1 rounds down to 2.5, which would lose the last element."""
    model = model_of(f"(float a, float b) => (y) {{ y = Range(a, b, {step}) }}")
    found, ends = (
        onnx_model.load(model, None, {}, capacity=20),
        np.float32([-2.4, -1.9, -0.1, 0, 0.1, 1e-20, 1.1, 2, 2.4]),
    )
    for a, b in itertools.product(ends, ends):
        assert len(computed(found, {"a": a, "b": b})) == max(np.ceil((float(b) - float(a)) / step), 0), (a, b)
    assert computed(found, {"a": np.float32("nan"), "b": np.float32(1)}) is None


@pytest.mark.parametrize("chain", ["y = Add(a, b)", "y = Reshape(a, [-1, 8])", "v, y = TopK(column, [4])"])
def test_a_size_that_cannot_be_fails_a_check(chain):
    inputs = {"x": np.ones((7, 4)), "first": np.arange(7) < 3, "second": np.arange(7) < 4}
    assert computed(imported(chain)[1], inputs) is None


@pytest.mark.parametrize(
    "chain",
    [
        "y, at = MaxPool<kernel_shape=[2]>(Unsqueeze(turned, [0]))",
        'y = Resize<mode="linear", antialias=1>(a, , , [7, 8])',
    ],
)
def test_an_operator_that_would_read_the_padding_is_refused(chain):
    with pytest.raises(Error, match=r"(MaxPool|Resize) .* (length depends|sizes that depend) on the data"):
        imported(chain)


def test_the_first_upsample_takes_a_batch_whose_length_depends_on_the_data():
    body = "y = Upsample<scales=[1.0, 2.0]>(Compress<axis=0>(x, flags))"
    found = onnx_model.load(model_of(f"(float[3,1] x, bool[3] flags) => (y) {{ {body} }}", 8), None, {})
    assert computed(found, {"x": np.float32([[1], [2], [3]]), "flags": np.arange(3) != 1}).tolist() == [[1, 1], [3, 3]]


def test_a_range_whose_span_wraps_around_fails_the_call():
    found = onnx_model.load(model_of("(int64 a, int64 b) => (y) { y = Range(a, b, 1) }"), None, {}, capacity=20)
    assert computed(found, {"a": np.int64(-2), "b": np.int64(1)}).tolist() == [-2, -1, 0]
    assert computed(found, {"a": np.int64(-(2**62) - 1), "b": np.int64(2**62)}) is None
