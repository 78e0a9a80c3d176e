"""A weight is stored once however it is used, and work that is repeated or known in advance is not done in a call."""

import numpy as np
import onnx
import pytest

from scons_tinygrad.compiler.ir.interning import interned
from scons_tinygrad.runtime.binding import ProgramFile
from support.graphs import Graph, assert_matches
from support.texts import model_of

CPU_AND_GPU = pytest.mark.parametrize("profile", ["cpu", "cross-cuda"])


def built(builder, model, profile="cpu", tolerance=1e-4):
    """Returns the bytes of its weights. A cross-build is checked by its own verification."""
    if loaded := builder.build(model, profile=profile):
        assert_matches(loaded, builder / "m.onnx", tolerance)
    return weight_bytes(builder)


def weight_bytes(builder):
    data = np.fromfile(builder / "m_tinygrad.pkl", np.uint8, offset=builder.manifest()["program"][0])
    return ProgramFile(data).header["weights"][1]


def size_of(model):
    return sum(len(tensor.raw_data) for tensor in model.graph.initializer)


def kernels_of(builder, kind):
    return [kernel for kernel in builder.manifest()["kernels"] if kernel["name"].startswith(kind)]


@CPU_AND_GPU
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_products_of_any_number_of_rows_share_their_weights(builder, profile, dtype):
    graph = Graph()
    weights = graph.weights(96, 192, dtype=dtype)
    for rows in (1, 7, 130):
        graph.output(graph.op("MatMul", graph.input((rows, 96), dtype=dtype), weights))
    graph.output(graph.op("Gemm", graph.input((3, 96), dtype=dtype), graph.op("Transpose", weights), transB=1))
    assert built(builder, graph.model(), profile, 1e-2) <= 1.1 * size_of(graph.model())


@CPU_AND_GPU
@pytest.mark.parametrize(
    ("dtype", "words", "axis"), [(np.float32, 1003, 0), (np.float16, 1003, 0), (np.float32, 640, 1)]
)
def test_a_tied_embedding_is_stored_once(builder, profile, dtype, words, axis):
    graph = Graph()
    table = graph.weights(*((64, words) if axis else (words, 64)), dtype=dtype)
    found = graph.op("Gather", table, graph.input((5,), "ids", np.int64), axis=axis)
    graph.output(found, "embedded")
    graph.output(graph.op("Gemm", found, table, transA=axis, transB=1 - axis))
    model = graph.model()
    assert built(builder, model, profile, 1e-2) <= 1.12 * size_of(model)
    if profile == "cpu":
        ids, loaded = np.array([0, 1, words - 1, words - 9, -2]), builder.load("m_tinygrad.pkl")
        rows = onnx.numpy_helper.to_array(model.graph.initializer[0]).take(ids, axis)
        np.testing.assert_array_equal(loaded(ids=ids)["embedded"], rows)


@CPU_AND_GPU
def test_unrolled_steps_share_weights_kernels_and_what_does_not_change(builder, profile):
    graph = Graph()
    x, context = graph.input((1, 32, 12)), graph.input((1, 64))
    filters, to_bias = graph.weights(32, 32, 5), onnx.numpy_helper.to_array(graph.constants[0]).reshape(64, 80)[:, :32]
    for step in range(6):
        bias = graph.op("MatMul", context, graph.constant(to_bias))  # each step has its own copy of these
        noise = graph.op("Mul", graph.op("Conv", x, filters, pads=[2, 2]), graph.constant(0.01 + step / 50, np.float32))
        x = graph.op(
            "Tanh", graph.op("Add", graph.op("Sub", x, noise), graph.op("Unsqueeze", bias, graph.constant([2])))
        )
    graph.output(x)
    assert built(builder, graph.model(), profile) <= 1.1 * 4 * (32 * 32 * 5 + 64 * 32)
    assert len(kernels_of(builder, "matmul")) == 1


def test_what_follows_from_the_iteration_alone_is_computed_in_the_build(builder):
    model = model_of("""(float[1,8] x) => (y) {
        last, y = Loop<body=step (int64 i, bool c, float[1,1] time, float[1,8] v)
                => (bool d, float[1,1] t, float[1,8] u) {
            d = Identity(c)  t = Sub(time, 0.1)
            u = Tanh(Add(Mul(v, 0.9), MatMul(Sin(MatMul(time, wide)), narrow)))
        }>(12, , Reshape([1.0], [1, 1]), x) }""")
    random = np.random.default_rng(0)
    for name, shape in (("wide", (1, 2048)), ("narrow", (2048, 8))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random.normal(0, 0.1, shape).astype("f"), name))
    assert built(builder, model) < 1024
    assert not kernels_of(builder, "matmul")


@pytest.mark.parametrize("seed", range(5))
def test_arrays_are_one_only_if_all_their_bits_are(seed):
    random = np.random.default_rng(seed)
    first = np.zeros((int(random.integers(2, 90)), 50), np.float32)
    assert interned(first) is interned(first.copy()) is interned(np.asfortranarray(first))
    kept = [interned(first)]
    for place, value in zip(random.choice(first.size, 20, replace=False), [-0.0, np.nan, 1e-45, 1] * 5):
        (other := first.copy()).flat[place] = value
        kept.append(interned(other))
        assert kept[-1].tobytes() == other.tobytes() and interned(other.copy()) is kept[-1]
    assert len(set(map(id, kept))) == 21
    assert interned(first.view(np.int32)).dtype == np.int32 and interned(first.T).shape == first.T.shape
