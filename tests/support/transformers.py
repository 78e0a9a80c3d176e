"""Transformers' layers as exporters write them, for `gpu_networks.Halves`. Forms and sizes are drawn at random."""

import numpy as np
from onnx import TensorProto, helper


def shaped(net, x, *shape):
    return net.op("Reshape", x, net.constant(shape))


def turned(net, x, *order):
    return net.op("Transpose", x, perm=order)


def cut(net, x, start, stop, step=1):
    return net.op("Slice", x, *(net.constant([own]) for own in (start, stop, -1, step)))


def drawn(net, *choices):
    return choices[net.random.integers(len(choices))]


def narrowed(net, x):
    return net.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(net.dtype)))


def linear(net, x, depth, width, has_bias=False):
    found = net.op("MatMul", x, net.number(net.random.normal(0, depth**-0.5, (depth, width))))
    return net.op("Add", found, net.w(width)) if has_bias else found


def norm(net, x, width, form):
    scale = net.number(net.random.uniform(0.3, 1.5, width))
    if form == "layer":
        return net.op("LayerNormalization", x, scale, net.w(width))
    wide = net.op("Cast", x, to=TensorProto.FLOAT)
    squares = net.op("ReduceMean", net.op("Pow", wide, net.constant(2, "f")), net.constant([-1]))
    factor = net.op("Reciprocal", net.op("Sqrt", net.op("Add", squares, net.constant(1e-5, "f"))))
    return net.op("Mul", scale, narrowed(net, net.op("Mul", wide, factor)))


def rotated(net, x, tokens, size, form):
    """The tensor is (batch, head, token, element)."""
    angles, half = np.arange(tokens)[:, None] * 0.8 ** np.arange(size // 2), size // 2
    if form == "negated":
        cosines, sines = (net.number(np.tile(own(angles), 2)) for own in (np.cos, np.sin))
        swapped = net.op("Concat", net.op("Neg", cut(net, x, half, size)), cut(net, x, 0, half), axis=-1)
        return net.op("Add", net.op("Mul", x, cosines), net.op("Mul", swapped, sines))
    cosines, sines = (net.constant(own(angles), "f") for own in (np.cos, np.sin))
    spans = ((0, size, 2), (1, size, 2)) if form == "neighbours" else ((0, half), (half, size))
    first, second = (net.op("Cast", cut(net, x, *span), to=TensorProto.FLOAT) for span in spans)
    real = net.op("Sub", net.op("Mul", first, cosines), net.op("Mul", second, sines))
    imaginary = net.op("Add", net.op("Mul", second, cosines), net.op("Mul", first, sines))
    return narrowed(net, net.op("Concat", real, imaginary, axis=-1))


def attended(net, queries, keys, values, sizes):
    """Each is (batch, head, token, element). Returns (batch, head, query, element)."""
    batch, heads, groups, rows, count, depth, width = sizes

    def repeated(x, size):
        spread = net.op("Expand", net.op("Unsqueeze", x, net.constant([2])), net.constant([heads // groups, 1, 1]))
        return shaped(net, spread, batch, heads, count, size) if heads > groups else x

    keys, values, scaling = turned(net, repeated(keys, depth), 0, 1, 3, 2), repeated(values, width), drawn(net, 0, 1, 2)
    if scaling == 1:
        queries, keys = (net.op("Mul", x, net.number(depth**-0.25)) for x in (queries, keys))
    elif scaling == 2:
        queries = net.op("Mul", queries, net.number(depth**-0.5))
    if is_flat := drawn(net, False, False, True):  # as in torch.nn.MultiheadAttention
        queries, keys = shaped(net, queries, -1, rows, depth), shaped(net, keys, -1, depth, count)
        values = shaped(net, values, -1, count, width)
    scores = shaped(net, net.op("MatMul", queries, keys), batch, heads, rows, count)
    scores = scores if scaling else net.op("Div", scores, net.number(depth**0.5))
    masking, is_seen = drawn(net, "none", "none", "bias", "chosen", "guarded"), net.random.random((rows, count)) < 0.7
    if masking == "bias":
        scores = net.op("Add", scores, net.w(*drawn(net, (heads, rows, count), (batch, 1, 1, count))))
    elif masking != "none":
        is_seen[0] = False  # which gives equal weights, or with the guard none
        scores = net.op("Where", net.constant(is_seen), scores, net.number(-np.inf if masking == "guarded" else -65504))
    weights = net.op("Softmax", scores)
    if masking == "guarded":
        weights = net.op("Where", net.op("IsNaN", weights), net.number(0), weights)
    weights = shaped(net, weights, -1, rows, count) if is_flat else weights
    return shaped(net, net.op("MatMul", weights, values), batch, heads, rows, width)


def attention_alone(net):
    batch, groups, rows = drawn(net, 1, 2), drawn(net, 1, 3), drawn(net, 1, 5, 64, 77, 150)
    count, depth = drawn(net, 2, 33, 64, 200, 256, 1100), drawn(net, 5, 16, 64, 72, 136)
    heads, width = groups * drawn(net, 1, 1, 4), drawn(net, depth, depth, 3, 40, 264)
    queries = net.x(batch * heads * rows, depth)
    keys, values = (
        shaped(net, net.x(batch * groups * count, own), batch, groups, count, own) for own in (depth, width)
    )
    sizes = batch, heads, groups, rows, count, depth, width
    net.output(attended(net, shaped(net, queries, batch, heads, rows, depth), keys, values, sizes))


def layer(net, **forms):
    """Has a norm, the projections, a rotation, a cache, attention, another norm and a gated product."""

    def form(name, *choices):
        return forms.get(name, drawn(net, *choices))

    batch, tokens, width = form("batch", 1, 1, 2), form("tokens", 1, 7, 51, 130), form("width", 48, 136, 264)
    groups, size, has_bias, kind = (
        drawn(net, 1, 2),
        drawn(net, 16, 24, 64),
        drawn(net, 0, 1),
        drawn(net, "layer", "rms"),
    )
    heads, cached, hidden = groups * drawn(net, 1, 3), form("cached", 0, 0, 40, 77), drawn(net, 72, 200)
    x = net.op("Add", net.input((batch, tokens, width), dtype=net.dtype), net.w(width))
    normed, counts = norm(net, x, width, kind), (heads, groups, groups)
    if form("is_packed", False, True):
        packed = linear(net, normed, width, sum(counts) * size, has_bias)
        parts = net.op("Split", packed, net.constant(np.multiply(counts, size)), axis=-1, results=3)
    else:
        parts = [linear(net, normed, width, count * size, has_bias) for count in counts]
    queries, keys, values = (turned(net, shaped(net, own, batch, tokens, -1, size), 0, 2, 1, 3) for own in parts)
    if rotation := form("rotation", None, "negated", "halves", "neighbours"):
        queries, keys = (rotated(net, own, tokens, size, rotation) for own in (queries, keys))
    if cached:
        keys, values = (net.op("Concat", net.w(batch, groups, cached, size), own, axis=2) for own in (keys, values))
    mixed = attended(net, queries, keys, values, (batch, heads, groups, tokens, cached + tokens, size, size))
    mixed = shaped(net, turned(net, mixed, 0, 2, 1, 3), batch, tokens, -1)
    x = net.op("Add", x, linear(net, mixed, heads * size, width, has_bias))
    normed = norm(net, x, width, kind)
    if drawn(net, False, True):
        gate, up = net.op("Split", linear(net, normed, width, 2 * hidden, has_bias), axis=-1, num_outputs=2, results=2)
    else:
        gate, up = (linear(net, normed, width, hidden, has_bias) for _ in range(2))
    gate = drawn(net, lambda: net.op("Gelu", gate), lambda: net.op("Mul", gate, net.op("Sigmoid", gate)))()
    net.output(net.op("Add", x, linear(net, net.op("Mul", gate, up), hidden, width)))


def products(net):
    rows, depth, columns = drawn(net, 17, 70, 200), drawn(net, 136, 200, 259, 1032), drawn(net, 20, 43, 136, 300)
    x = net.x(rows, depth)
    net.output(net.op("Relu", linear(net, x, depth, columns, has_bias=True)))
    net.output(net.op("MatMul", net.x(2, rows, depth), turned(net, net.x(2, columns, depth), 0, 2, 1)))
    channels, stride, groups = drawn(net, 12, 16, 40), drawn(net, 1, 2), drawn(net, 1, 2)
    image = net.x(2, channels * groups, 9, 13)
    net.output(net.conv(image, 44, channels, 3, 5, pads=[1, 2, 0, 3], strides=[stride] * 2, group=groups))
