"""onnxruntime's attention and rotary operators, in the forms that its model builder and its optimiser write."""

import numpy as np

MICROSOFT = "com.microsoft"
HEADS, GROUPS, SIZE = 4, 2, 32


def angles(rows, pairs):
    turns = np.arange(rows)[:, None] * 0.7 ** np.arange(pairs)
    return np.cos(turns).astype(np.float32), np.sin(turns).astype(np.float32)


def group_query(cases, last, tokens, past, total, *further, packed=False, **settings):
    """`last` has the place of each sequence's last token, and `past` is the room in the cache, if there is one."""
    batch, widths = len(last), [HEADS * SIZE, GROUPS * SIZE, GROUPS * SIZE]
    projected = [cases.normal(batch, tokens, width) for width in ([sum(widths)] if packed else widths)]
    cache = [cases.normal(batch, GROUPS, past, SIZE) if past else "" for _ in range(2)]
    lengths = cases.given(last, np.int32), total if isinstance(total, str) else np.int32(total)
    inputs = *[*projected, "", ""][:3], *cache, *lengths, *further
    settings |= {"num_heads": HEADS, "kv_num_heads": GROUPS, "domain": MICROSOFT}
    cases.case("GroupQueryAttention", *inputs, results=3, slack=1e-5, **settings)


def multi_head(cases, *inputs, results=1, **settings):
    cases.case("MultiHeadAttention", *inputs, results=results, num_heads=2, domain=MICROSOFT, slack=1e-5, **settings)


def rotary(cases, *inputs, domain=MICROSOFT, **settings):
    cases.case("RotaryEmbedding", *inputs, domain=domain, slack=1e-6, **settings)


def _attended(queries, keys, values):
    """Each is (batch, token, head, element)."""
    weights = np.exp(np.einsum("bqhe,bkhe->bhqk", queries, keys) / np.sqrt(queries.shape[3]))
    mixed = np.einsum("bhqk,bkhe->bqhe", weights / weights.sum(3, keepdims=True), values)
    return mixed.reshape(*mixed.shape[:2], -1).astype(np.float32)


def packed_attention(cases):
    """onnxruntime's CPU lacks these forms, so numpy gives the values."""
    packed, query, pairs = cases.normal(2, 3, 2, 3, 4), cases.normal(2, 3, 8), cases.normal(2, 5, 2, 2, 4)
    multi_head(cases, packed, expected=_attended(*np.moveaxis(cases.feeds[packed], 3, 0)))
    queries = cases.feeds[query].reshape(2, 3, 2, 4)
    multi_head(cases, query, pairs, expected=_attended(queries, *np.moveaxis(cases.feeds[pairs], 3, 0)))


def group_norm(cases, skip_shape=None, *, channels_last=1, activation=1):
    """onnxruntime's CPU lacks it, so numpy gives the values. The picture is 2x3, with six channels in two groups."""
    x, (scale, shift, bias) = cases.normal(2, 2, 3, 6), np.float32(cases.random.normal(size=(3, 6)))
    summed, further = cases.feeds[x].astype(np.float64), []
    if skip_shape:
        further = [cases.normal(*skip_shape), bias]
        summed = summed + cases.feeds[further[0]].reshape(2, *skip_shape[1:-1] or (1, 1), 6) + bias
    groups = summed.reshape(2, 6, 2, 3)
    normalised = (groups - groups.mean((1, 3), keepdims=True)) / np.sqrt(groups.var((1, 3), keepdims=True) + 1e-3)
    expected = normalised.reshape(summed.shape) * scale + shift
    expected = expected / (1 + np.exp(-expected)) if activation else expected
    if not channels_last:
        x, expected = cases.op("Transpose", x, perm=[0, 3, 1, 2]), expected.transpose(0, 3, 1, 2)
    settings = {"groups": 2, "epsilon": 1e-3, "activation": activation, "channels_last": channels_last}
    kind, expected = "SkipGroupNorm" if skip_shape else "GroupNorm", expected.astype(np.float32)
    cases.case(kind, x, scale, shift, *further, domain=MICROSOFT, expected=expected, slack=1e-5, **settings)
