"""A keypoint detector's tail on a CPU: pools over a heat map, and kernels that stop at a length that the data sets."""

import numpy as np
import pytest

from support import graphs
from support.control_flow import with_weights

SIZE = 700


@pytest.mark.parametrize(("most", "largest"), [(3, 1), (40, 0), (300, 1)])
def test_any_number_of_points_in_any_order(builder, most, largest):
    """A call with many points comes before one with few, whose kernels must not read what the first has left."""
    text = f"""(float[{SIZE}] heat, int32[{SIZE}] keys) => (best, places, described, mean) {{
        found = Reshape(NonZero(Greater(heat, 0.0)), [-1])
        best, order = TopK<largest={largest}>(Gather(keys, found), Min(Shape(found), [{most}]))
        places = Gather(found, order)
        described = Softmax(MatMul(Relu(MatMul(Gather(table, found), first)), second))
        mean = ReduceSum(described, [0])
    }}"""
    model = builder.build(with_weights(text, table=(SIZE, 16), first=(16, 40), second=(40, 24)))
    random, limits = np.random.default_rng(most), np.iinfo(np.int32)
    for count in (SIZE, 1, 650, 2, most, most + 1, most - 1, 17, 90):
        heat = np.where(random.permutation(SIZE) < count, 1, -1).astype(np.float32)
        # The extremes tie with what fills the padding.
        inputs = {"heat": heat, "keys": random.choice([limits.min, limits.max, *range(50)], SIZE).astype(np.int32)}
        actual, expected = model(inputs), graphs.reference(builder / "m.onnx", inputs)
        graphs.assert_close(actual, expected, 1e-5)
        np.testing.assert_array_equal(actual["best"], expected["best"])
    empty = model(heat=-np.abs(heat), keys=inputs["keys"])
    assert empty["best"].shape == empty["places"].shape == (0,) and not empty["mean"].any()


def test_any_pool_of_few_channels(builder):
    graph = graphs.Graph(opset=19)
    for kind in ["MaxPool", "AveragePool"] * 5:
        size, draw = graph.random.integers(2, 8, 2), graph.random.integers
        image = graph.input(
            (int(draw(1, 3)), int(graph.random.choice([1, 1, 3])), int(draw(14, 20)), int(draw(30, 60)))
        )
        window = {"pads": draw(0, np.tile(size, 2)), "strides": [draw(1, 3), 1], "dilations": draw(1, 3, 2)}
        pooled = graph.op(kind, image, kernel_shape=size, **{key: np.array(own) for key, own in window.items()})
        graph.output(graph.op("Tanh", pooled))
    graphs.assert_matches(builder.build(graph.model()), builder / "m.onnx", 1e-5)


def test_a_nan_reaches_each_window_that_covers_it(builder):
    graph = graphs.Graph()
    graph.output(graph.op("MaxPool", graph.input((1, 1, 9, 40), "x"), kernel_shape=[3, 5]), "y")
    heat = graph.random.normal(size=(1, 1, 9, 40)).astype(np.float32)
    heat[0, 0, 4, 20] = np.nan
    expected = np.lib.stride_tricks.sliding_window_view(heat, (3, 5), (2, 3)).max((-1, -2))
    np.testing.assert_array_equal(builder.build(graph.model())(x=heat)["y"], expected)
