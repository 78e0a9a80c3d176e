"""Seeded graphs of many awkward cases of each C kernel. Each case is an output, so a failure names it."""

import numpy as np

from .graphs import Graph

CHANNELS = (1, 2, 3, 5, 8, 13, 16, 24, 35)


def _pick(graph, options):
    return options[graph.random.integers(len(options))]


def _sizes(graph, count, low, high):
    return graph.random.integers(low, high + 1, count).tolist()


def _epilogue(graph, x, channels, rank):
    kind = _pick(
        graph, ("none", "Relu", "norm", "residual", "Sigmoid", "Tanh", "Erf", "HardSwish", "LeakyRelu", "Clip")
    )
    if kind == "norm":
        variance = graph.constant(graph.random.uniform(0.5, 2, channels), np.float32)
        return graph.op("BatchNormalization", x, *(graph.weights(channels) for _ in range(3)), variance)
    if kind == "residual":
        return graph.op("Add", graph.op("Mul", x, graph.weights(channels, *[1] * rank)), graph.op("Elu", x))
    if kind == "Clip":
        return graph.op("Clip", x, graph.constant(-0.2, np.float32), graph.constant(0.7, np.float32))
    return x if kind == "none" else graph.op(kind, x)


def convolution(graph):
    rank, kind = (
        _pick(graph, (1, 2, 2, 2, 2, 3)),
        _pick(graph, ("dense", "pointwise", "depthwise", "multiplier", "grouped")),
    )
    groups = {"dense": 1, "pointwise": 1, "grouped": _pick(graph, (2, 3))}.get(kind) or _pick(graph, CHANNELS[1:])
    each_in, each_out = {"depthwise": (1, 1), "multiplier": (1, _pick(graph, (2, 3)))}.get(kind) or (
        _pick(graph, CHANNELS),
        _pick(graph, CHANNELS),
    )
    size, dilations = (
        [1] * rank if kind == "pointwise" else _sizes(graph, rank, 1, 5 if rank < 3 else 2),
        _sizes(graph, rank, 1, 2),
    )
    extent = [
        (taps - 1) * gap + extra
        for taps, gap, extra in zip(size, dilations, _sizes(graph, rank, 1, 19 if rank < 3 else 4))
    ]
    padding = _pick(
        graph,
        ({"pads": _sizes(graph, 2 * rank, 0, 3), "dilations": dilations},) * 3
        + ({}, {"auto_pad": "SAME_UPPER"}, {"auto_pad": "SAME_LOWER"}),
    )
    x = graph.input((_pick(graph, (1, 1, 2, 3)), groups * each_in, *extent))
    if _pick(graph, (False, True)):
        x = graph.op("Conv", x, graph.weights(groups * each_in, groups * each_in, *[1] * rank))
    bias = [graph.weights(groups * each_out)] * _pick(graph, (0, 1))
    strides = _sizes(
        graph, rank, 1, 2 if "auto_pad" in padding and min(size) > 1 else 1 if "auto_pad" in padding else 3
    )
    x = graph.op(
        "Conv", x, graph.weights(groups * each_out, each_in, *size), *bias, group=groups, strides=strides, **padding
    )
    return _epilogue(graph, x, groups * each_out, rank)


def matrix_product(graph):
    rows, depth, columns = (_pick(graph, (*CHANNELS, 67)) for _ in range(3))
    if _pick(graph, (False, True)):
        flip_left, flip_right = _sizes(graph, 2, 0, 1)
        left, right = (
            graph.input((rows, depth)[:: 1 - 2 * flip_left]),
            graph.weights(*(depth, columns)[:: 1 - 2 * flip_right]),
        )
        bias = graph.weights(*_pick(graph, ((columns,), (rows, 1), (rows, columns), (1,))))
        return graph.op(
            "Gemm",
            left,
            right,
            bias,
            transA=flip_left,
            transB=flip_right,
            alpha=_pick(graph, (1.0, 0.5)),
            beta=_pick(graph, (1.0, -2.0)),
        )
    left = _pick(graph, ((depth,), (rows, depth), (2, rows, depth), (2, 1, rows, depth)))
    right = _pick(graph, ((depth,), (depth, columns), (2, depth, columns), (1, 2, depth, columns)))
    return graph.op(
        "MatMul", graph.input(left), graph.input(right) if _pick(graph, (False, True)) else graph.weights(*right)
    )


def pooling(graph):
    rank, kind = _pick(graph, (1, 2, 2)), _pick(graph, ("MaxPool", "AveragePool"))
    size = _sizes(graph, rank, 2, 4)
    options = (
        {"count_include_pad": _pick(graph, (0, 1))} if kind == "AveragePool" else {"ceil_mode": _pick(graph, (0, 1))}
    )
    x = graph.input((_pick(graph, (1, 2)), _pick(graph, CHANNELS), *_sizes(graph, rank, 4, 21)))
    return graph.op(
        kind,
        x,
        kernel_shape=size,
        strides=_sizes(graph, rank, 1, 2),
        pads=[taps // 2 * _pick(graph, (0, 1)) for taps in size * 2],
        **options,
    )


def movement(graph):
    """A tensor in an odd layout, then an operator that must respect it."""
    shape, order = [_pick(graph, CHANNELS[:7]) for _ in range(4)], graph.random.permutation(4).tolist()
    x = graph.op("Transpose", graph.op("Neg", graph.input(shape)), perm=order)
    shape, axis = [shape[index] for index in order], int(graph.random.integers(4))

    def integers(*values):
        return graph.constant(values, np.int64)

    def resize(mode):
        coordinates = _pick(graph, ("asymmetric", "half_pixel", "align_corners"))
        return graph.op(
            "Resize",
            x,
            "",
            graph.constant([1, 1, 2, 3], np.float32),
            mode=mode,
            coordinate_transformation_mode=coordinates,
        )

    cases = (
        lambda: graph.op(
            _pick(graph, ("ReduceSum", "ReduceMax", "ReduceMean", "ReduceL2")),
            x,
            integers(*{axis, _pick(graph, order)}),
            keepdims=_pick(graph, (0, 1)),
        ),
        lambda: graph.op("Softmax", x, axis=axis),
        lambda: graph.op("LayerNormalization", x, graph.weights(*shape[axis:]), axis=axis, epsilon=0.1),
        lambda: graph.op("InstanceNormalization", x, graph.weights(shape[1]), graph.weights(shape[1]), epsilon=0.1),
        lambda: graph.op("Concat", graph.op("Abs", x), x, graph.weights(*shape), x, axis=axis),
        lambda: graph.op("Slice", x, integers(-1), integers(-100), integers(axis), integers(-2)),
        lambda: graph.op("Pad", x, integers(*_sizes(graph, 8, 0, 2)), graph.constant(1.5, np.float32)),
        lambda: graph.op("Gather", x, integers(*_sizes(graph, 3, -shape[axis], shape[axis] - 1)), axis=axis),
        lambda: graph.op("Exp", graph.op("Reshape", x, integers(shape[1], -1))),
        lambda: graph.op("Max", x, graph.input([size if index != axis else 1 for index, size in enumerate(shape)])),
        lambda: graph.op("Add", graph.op("Sin", x), x),
        lambda: graph.op("GlobalAveragePool", x),
        lambda: resize("nearest"),
        lambda: resize("linear"),
    )
    return _pick(graph, cases)()


KINDS = (convolution, matrix_product, pooling, movement)


def of(kinds, count, seed):
    graph = Graph(seed)
    for index in range(count):
        kind = kinds[index % len(kinds)]
        graph.output(kind(graph), f"{kind.__name__}_{index}")
    return graph.model()
