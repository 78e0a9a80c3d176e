"""onnxruntime's attention over queries, keys and values that are already projected, with its caches."""

import itertools
import math

import numpy as np

from ..ir import checks, formulas, functions, integers, tensors
from ..ir.combiner import Combiner
from ..ir.dtypes import FLOAT, INT32, Unsupported
from ..ir.graph import Value, constant
from .indexing import gather_elements
from .reductions import softmax
from .registry import MICROSOFT, operator
from .rotary import angles_at, rotated
from .transformers import attended_keys

_FOR_THE_CPU = "Export the model for onnxruntime's CPU provider, with a cache of floats."


def _heads(x: Value, count: int) -> Value:
    """Turns (batch, token, all heads' elements) into (batch, head, token, element)."""
    return tensors.move_axis(tensors.reshape(x, (*x.shape[:2], count, x.shape[2] // count)), 2, 1)


def _joined(heads: Value) -> Value:
    batch, count, length, size = heads.shape
    return tensors.reshape(tensors.move_axis(heads, 1, 2), (batch, length, count * size))


def _by_groups(left: Value, right: Value) -> Value:
    """Multiplies each head by its group's matrix. A group's heads become rows, so that no cache is repeated."""
    rows = tensors.reshape(left, (*right.shape[:2], -1, left.shape[3]))
    return tensors.reshape(tensors.matmul(rows, right), (*left.shape[:3], right.shape[3]))


def _scores(queries: Value, keys: Value, scale: float) -> Value:
    return _by_groups(queries, tensors.move_axis(keys, 2, 3)) * (scale or 1 / math.sqrt(queries.shape[3]))


@operator("MultiHeadAttention", domains=(MICROSOFT,), in_float32=True)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    attention_bias: Value | None = None,
    past_keys: Value | None = None,
    past_values: Value | None = None,
    *shared_cache: Value | None,
    outputs: int,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> tuple[Value, Value, Value]:
    if any(shared_cache) or outputs > 3:
        raise Unsupported(
            "has a cache that beams share, or returns its scores", remedy="Export the model without those options."
        )
    queries, keys, values = _projections(query, key, value, bias, num_heads)
    earlier = past_keys.shape[2] if past_keys else 0
    if past_keys and past_values:
        if key and key.rank == 4:
            raise Unsupported("has a past, and keys that are already split into heads")
        keys, values = tensors.concat([past_keys, keys], 2), tensors.concat([past_values, values], 2)
    scores = _scores(queries, keys, scale)
    scores = scores + attention_bias if attention_bias else scores
    batch, _, length, total = scores.shape
    if mask:
        scores = attended_keys(mask, batch, total).select(scores, scores + mask_filter_value)
    if unidirectional and length > 1:
        if earlier + length != total:  # onnxruntime's providers do not agree on which keys a query then sees
            raise Unsupported("is unidirectional, and has a different number of new keys than of queries")
        scores = constant(np.tri(length, total, earlier, bool)).select(scores, float(np.finfo(FLOAT).min))
    return _joined(tensors.matmul(softmax(scores, 3), values)), keys, values


def _projections(query: Value, key: Value | None, value: Value | None, bias: Value | None, heads: int) -> list[Value]:
    """Returns queries, keys and values by head. Keys and values that come split into heads have their bias already."""
    parts: list[Value] = []
    for x in filter(None, (query, key, value)):
        if x.rank == 5:
            parts += [tensors.reshape(tensors.at(x, 3, own), (*x.shape[:2], -1)) for own in range(x.shape[3])]
        else:
            parts.append(x)
    if len(parts) != 3:
        raise ValueError("it needs queries, keys and values")
    start = 0
    for place, x in enumerate(parts):
        if x.rank == 3:
            parts[place] = _heads(x + tensors.cut(bias, 0, start, start + x.shape[2]) if bias else x, heads)
            start += x.shape[2]
    return parts


@operator("GroupQueryAttention", domains=(MICROSOFT,), in_float32=True)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_keys: Value | None,
    past_values: Value | None,
    last_places: Value,
    longest: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    positions: Value | None = None,
    attention_bias: Value | None = None,
    sinks: Value | None = None,
    *further: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    softcap: float = 0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> tuple[Value, Value, Value]:
    """`last_places` has the place of each sequence's last token, and `longest` is the greatest length among them."""
    if {k_quant_type, v_quant_type} != {"NONE"} or any(further):
        raise Unsupported("has a quantised cache, norms of its own, or padded chunks", remedy=_FOR_THE_CPU)
    if qk_output or sliding_window_cache:
        raise Unsupported("has qk_output or sliding_window_cache", remedy="Export the model without those options.")
    if key and value:
        queries, keys, values = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    else:
        ends = list(itertools.accumulate([0, num_heads, kv_num_heads, kv_num_heads]))
        queries, keys, values = (tensors.cut(_heads(query, ends[-1]), 1, *span) for span in itertools.pairwise(ends))
    length, longest = queries.shape[2], integers.simplified(tensors.reshape(longest, ()))
    if keys.shape[2] != length:
        raise Unsupported("has a different number of keys than of queries")
    starts, lengths, room = _extents(last_places, longest, length, past_keys.shape[2] if past_keys else 0)
    places = starts + tensors.count_up((length, 1), 0)
    if do_rotary:
        if not (cosines and sines):
            raise ValueError("it has do_rotary, and no tables of angles")
        own = _given_positions(positions, longest, length) if positions else tensors.reshape(places, (-1, length))
        angles = angles_at(cosines, sines, own)
        queries, keys = (rotated(x, *angles, interleaved=rotary_interleaved, heads_axis=1) for x in (queries, keys))
    keys, values = _cached(past_keys, keys, starts, room), _cached(past_values, values, starts, room)
    scores = _scores(queries, keys, scale)
    scores = formulas.hyperbolic_tangent(scores / softcap) * softcap if softcap > 0 else scores
    if attention_bias:
        checks.fail_unless_in_range(lengths <= attention_bias.shape[3])
        scores = scores + tensors.pad(attention_bias, [0] * 4, [0, 0, 0, room - attention_bias.shape[3]], 0)
    # A token in a prompt's padding sees what the last real one does.
    columns, ends_seen = tensors.count_up([room], 0), functions.at_most(places + 1, lengths) if causal else lengths
    is_seen = columns < ends_seen
    if local_window_size >= 0:
        if not (causal and local_window_size):
            raise ValueError(f"its local_window_size is {local_window_size}, and its causal is {causal}")
        is_seen = is_seen & (columns >= ends_seen - min(local_window_size, room))
    scores = is_seen.select(scores, -math.inf)
    sinks = tensors.along(sinks, 1, 4) if sinks else scores.like(0) if smooth_softmax == 1 else None
    return _joined(_by_groups(_softmax_with(scores, sinks) if sinks else softmax(scores, 3), values)), keys, values


def _extents(last_places: Value, longest: Value, length: int, past_room: int) -> tuple[Value, Value, int]:
    """Returns where each sequence's new tokens start and where it ends, and the rows of the new cache.

    The cache grows to `longest` if that is known. Otherwise it keeps its size, and a call that needs more fails.
    """
    last = tensors.along(last_places, 0, 4).convert(INT32)
    room = max(past_room, length if longest.data is None else int(longest.array()))
    # A first prompt starts the cache again, and its shorter sequences are padded at their ends.
    is_first = longest.equals(length)
    starts = is_first.select(0, last + (1 - length)) if is_first.data is None or not is_first.data else last.like(0)
    is_valid = (last >= 0) & (last < room) & (starts >= 0) & (starts <= past_room) & (longest > 0) & (longest <= room)
    if is_valid.data is not None and not is_valid.data.all():
        raise ValueError(f"its lengths do not fit {length} tokens and a cache of {past_room}")
    checks.fail_unless_in_range(is_valid)
    return functions.clamp(starts, 0, room - length), functions.clamp(last, 0, room - 1) + 1, room


def _given_positions(positions: Value, longest: Value, length: int) -> Value:
    """In a first prompt, onnxruntime reads only the first position, and counts on from it."""
    counted = tensors.at(tensors.flatten(positions), 0, 0) + tensors.count_up((1, length), 1, positions.dtype)
    return longest.equals(length).select(counted, tensors.reshape(positions, (-1, length)))


def _cached(past: Value | None, new: Value, starts: Value, room: int) -> Value:
    """Writes the new rows after each sequence's earlier ones. As in onnxruntime, the rows after them are zeros."""
    shape, length = (*new.shape[:2], room, new.shape[3]), new.shape[2]
    if starts.data is not None and len(np.unique(starts.data)) == 1:
        start = int(starts.data.flat[0])
        filled = tensors.concat([tensors.cut(past, 2, 0, start), new], 2) if past else new
        return tensors.pad(filled, [0] * 4, [0, 0, room - start - length, 0], 0)
    rows = tensors.count_up(shape, 2) - starts
    if length > 1:
        new = gather_elements(new, tensors.broadcast(functions.clamp(rows, 0, length - 1), shape), axis=2)
    old = tensors.pad(past, [0] * 4, [0, 0, room - past.shape[2], 0], 0) if past else new.like(0)
    return tensors.broadcast((rows < 0).select(old, (rows < length).select(new, 0)), shape)


def _softmax_with(scores: Value, sinks: Value) -> Value:
    """A sink is one more score in each row, whose share of the attention goes to no value."""
    peak = functions.maximum(tensors.reduce(scores, Combiner.MAXIMUM, [3]), sinks)
    powers = formulas.exponential(scores - peak)
    return powers * (1 / (tensors.total(powers, [3]) + formulas.exponential(sinks - peak)))
