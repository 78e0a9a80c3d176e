"""Products leave out the rows that a slice would throw away, and the results are still onnxruntime's."""

import onnx
import pytest

from scons_tinygrad.compiler.frontend import onnx_model
from scons_tinygrad.compiler.ir.interpreter import check, interpret
from scons_tinygrad.compiler.ir.primitives import MatMul
from scons_tinygrad.compiler.passes.skip_unread_rows import skip_unread_rows
from scons_tinygrad.formats.model_file import ModelFile
from support import graphs
from support.graphs import Graph

SIDE = 6  # of every axis, so that no shape would give away a slice along the wrong one


def rows_of_products(tmp_path, net):
    """Compares the results after the pass with onnxruntime's, and returns the rows of each product."""
    onnx.save(model := net.model(), tmp_path / "m.onnx")
    check(graph := skip_unread_rows(onnx_model.load(model, ModelFile(None), {}).graph))
    feeds = {name: net.random.normal(size=x.shape).astype(x.dtype) for name, x in graph.inputs.items()}
    graphs.assert_close(interpret(graph, feeds), graphs.reference(tmp_path / "m.onnx", feeds))
    return [x.size // x.shape[-1] for x in graph.computed() if x.made_by(MatMul)]


def linear(net, x):
    return net.op("Add", net.op("MatMul", x, net.weights(SIDE, SIDE)), net.weights(SIDE))


def norm(net, x):
    return net.op("LayerNormalization", x, net.weights(SIDE), net.weights(SIDE))


def layer(net, x):
    scores = net.op("MatMul", linear(net, x), net.op("Transpose", x, perm=[0, 2, 1]))
    x = net.op("Add", x, linear(net, net.op("MatMul", net.op("Softmax", scores), x)))
    return net.op("Add", x, linear(net, net.op("Relu", linear(net, norm(net, x)))))


@pytest.mark.parametrize("token", [0, -1])
def test_all_that_follows_the_last_attention_is_computed_for_one_token(tmp_path, token):
    net = Graph()
    last = norm(net, layer(net, layer(net, net.input((1, 20, SIDE)))))
    net.output(linear(net, net.op("Gather", last, net.constant(token), axis=1)))
    assert rows_of_products(tmp_path, net) == [20] * 9 + [1] * 4


def test_what_is_also_needed_whole_is_not_computed_twice(tmp_path):
    net = Graph()
    net.output(hidden := linear(net, net.input((1, 20, SIDE))))
    net.output(net.op("Gather", linear(net, hidden), net.constant(3), axis=1))
    assert rows_of_products(tmp_path, net) == [20, 1]


def sliced_at_random(seed):
    net = Graph(seed)

    def pick(options):
        return options[net.random.integers(len(options))]

    def reshaped(x, *shape):
        return net.op("Reshape", x, net.constant(shape))

    steps = [
        *[lambda x: linear(net, x)] * 4,
        lambda x: norm(net, x),
        lambda x: net.op("Mul", x, net.weights(*pick([(SIDE, 1), (SIDE, 1, 1), (1, SIDE, SIDE)]))),
        lambda x: net.op("Add", x, pick(made)),
        lambda x: net.op("Softmax", x, axis=pick([0, 1, 2])),
        lambda x: net.op("Sub", x, net.op("ReduceMean", x, net.constant([pick([0, 1, 2])]), keepdims=pick([0, 1]))),
        lambda x: net.op("Transpose", x, perm=net.random.permutation(3).tolist()),
        lambda x: net.op("MatMul", x, net.weights(SIDE, SIDE, SIDE)),
        lambda x: reshaped(linear(net, reshaped(x, *pick([(-1, SIDE), (SIDE, 1, 2, 3, SIDE)]))), SIDE, SIDE, SIDE),
    ]
    made = [net.input((SIDE,) * 3)]
    for _ in range(6):
        made.append(pick(steps)(made[-1]))
    for x in (linear(net, made[-1]), pick(made))[: pick([1, 1, 2])]:
        for axis in net.random.permutation(3)[: pick([1, 2])]:
            start, end, step = pick([(0, 1, 1), (-2, SIDE, 1), (1, SIDE, 2), (4, 0, -3)])
            x = net.op("Slice", x, *(net.constant([int(number)]) for number in (start, end, axis, step)))
        net.output(x)
    return net


def test_any_slices_of_any_layers(tmp_path):
    fewest_rows = [min(rows_of_products(tmp_path, sliced_at_random(seed)), default=SIDE**2) for seed in range(60)]
    assert sum(rows < SIDE**2 for rows in fewest_rows) >= 20
