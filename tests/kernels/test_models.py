"""Models of every shape and type give onnxruntime's values."""

import numpy as np
import onnx
import pytest

from support import graphs
from support.graphs import Graph, assert_matches


@pytest.mark.parametrize("optimize", [False, True])
def test_any_names_types_and_kinds_of_output(builder, optimize):
    graph = Graph()
    half = graph.input((2, 3), "self", np.float16)
    index, flag = graph.input((4,), "a/b:0 é", np.int64), graph.input((4, 1), "class", bool)
    scalar, unused = graph.input((), 'x"; }'), graph.input((2,), "unused")
    graph.output(graph.op("MatMul", half, graph.weights(3, 5, dtype=np.float16)), "half out")
    rows = graph.op("Gather", graph.weights(11, 6), index)
    graph.output(graph.op("Where", flag, rows, scalar), "rows")
    graph.output(graph.op("ArgMax", rows, axis=1), "integers")
    graph.output(index, "an input")
    graph.output(rows, "once")
    graph.output(rows, "twice")
    graph.output(graph.op("Exp", graph.weights(3)), "constant")
    model = builder.build(graph.model(), optimize=optimize)
    assert_matches(model, builder / "m.onnx", 1e-2)
    assert model.inputs["self"].dtype == model.outputs["half out"].dtype == "float32"
    assert unused in model.inputs and model.outputs["integers"].dtype == "int64"
    with pytest.raises(Exception, match="'a/b:0 é' holds 0 to 11, and indexes a table of 11 rows"):
        model({**graphs.inputs_for(model), index: np.array([0, 1, 2, 11])})


def test_input_independent_work_is_folded(builder):
    graph = Graph()
    weights = graph.op("Transpose", graph.op("Sin", graph.op("MatMul", graph.weights(16, 64), graph.weights(64, 8))))
    graph.output(graph.op("MatMul", graph.input((1, 8)), weights))
    assert_matches(builder.build(graph.model()), builder / "m.onnx")
    assert builder.manifest()["stats"]["kernels"] == 1


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_recurrent_operators(builder, kind):
    graph, gates = Graph(), {"LSTM": 4, "GRU": 3, "RNN": 1}[kind]
    variants = [
        ("forward", {}),
        ("reverse", {"clip": 0.5}),
        ("bidirectional", {"linear_before_reset": 1} if kind == "GRU" else {}),
    ]
    for direction, options in variants:
        ways = 1 + (direction == "bidirectional")
        inputs = [graph.input((3, 2, 4)), graph.weights(ways, gates * 5, 4), graph.weights(ways, gates * 5, 5)]
        if direction != "forward":
            inputs += [graph.weights(ways, gates * 10), graph.constant([3, 2], np.int32), graph.input((ways, 2, 5))]
            inputs += [graph.input((ways, 2, 5)), graph.weights(ways, 15)] if kind == "LSTM" else []
        for result in graph.op(
            kind, *inputs, results=2 + (kind == "LSTM"), hidden_size=5, direction=direction, **options
        ):
            graph.output(result)
    assert_matches(builder.build(graph.model()), builder / "m.onnx")


@pytest.mark.parametrize("optimize", [False, True])
def test_state_is_carried_and_reset(builder, optimize):
    graph = Graph()
    graph.output(graph.op("Add", graph.input((4,), "total"), graph.input((4,), "x")), "next_total")
    builder.build(graph.model(), optimize=optimize)
    model, other, ones = builder.load(), builder.load(), np.ones(4, np.float32)
    assert [model(x=ones)["next_total"][0] for _ in range(3)] == [1, 2, 3]
    assert other(x=ones)["next_total"][0] == 1
    assert [model(x=ones, total=10 * ones)["next_total"][0], model(x=ones)["next_total"][0]] == [11, 12]
    model.reset()
    assert model(x=ones)["next_total"][0] == 1


def test_old_softmax_flattens(builder):
    graph = Graph(opset=11)
    graph.output(graph.op("Softmax", graph.input((2, 3, 4)), axis=1))
    assert_matches(builder.build(graph.model(), optimize=False), builder / "m.onnx")


def test_operators_that_tinygrad_lacks_or_gets_wrong(builder):
    graph = Graph(opset=23)
    query, key, value = (graph.input((1, heads, 3, 4)) for heads in (4, 2, 2))
    graph.output(graph.op("Attention", query, key, value, is_causal=1), "grouped heads")
    graph.output(graph.op("LogSoftmax", graph.op("Mul", query, graph.constant(9, np.float32))), "logs")
    graph.output(graph.op("LpNormalization", graph.op("Relu", graph.input((16, 2)))), "zero rows")
    for result in graph.op("DynamicQuantizeLinear", graph.op("Abs", graph.input((6,))), results=3):
        graph.output(result)
    graph.output(graph.op("Mul", query, graph.op("CastLike", graph.constant(2), query)), "cast like")
    filters, points = graph.constant(np.arange(8).reshape(2, 1, 2, 2), np.uint8), graph.constant(3, np.uint8)
    graph.output(
        graph.op("ConvInteger", graph.input((1, 1, 3, 3), dtype=np.uint8), filters, points, points), "integers"
    )
    assert_matches(builder.build(graph.model()), builder / "m.onnx")


@pytest.mark.parametrize("optimize", [False, True])
def test_weights_stored_as_halves_stay_halves(builder, optimize):
    graph = Graph()
    weights = graph.op("Cast", graph.weights(1024, 1024, dtype=np.float16), to=onnx.TensorProto.FLOAT)
    graph.output(graph.op("MatMul", graph.input((1, 1024)), weights))
    assert_matches(builder.build(graph.model(), optimize=optimize), builder / "m.onnx")
    assert builder.manifest()["file"]["size"] < 1.1 * (builder / "m.onnx").stat().st_size
