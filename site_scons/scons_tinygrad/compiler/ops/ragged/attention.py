"""onnxruntime's fused attention and its neighbours, on any number of tokens and on a cache that grows."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import checks, formulas, functions, integers, ragged, tensors
from ...ir.dtypes import FLOAT, HALF, INT64, NeedsFixedLength
from ...ir.graph import Value
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..registry import ragged_rule
from ..rotary import angles_at, rotated
from ..transformers import attended_keys
from . import Plain
from .elements import refuse_lengths, shares
from .products import by_groups
from .shapes import joined, moved

_LOWEST = float(np.finfo(FLOAT).min)


def _applied(function: Callable[[Value], Value], x: Tensor) -> Ragged:
    """For a function that leaves the axes with lengths where they are."""
    return Ragged(function(as_ragged(x).padded), as_ragged(x).lengths)


def _wide(x: Tensor) -> Ragged:
    return _applied(lambda own: own.convert(FLOAT) if own.dtype == HALF else own, x)


def _heads(x: Tensor, count: int) -> Ragged:
    """Turns (batch, token, all heads' elements) into (batch, head, token, element)."""
    refuse_lengths(x, [2])
    return as_ragged(moved(_applied(lambda own: tensors.reshape(own, (*own.shape[:2], count, -1)), x), 2, 1))


def _parts(x: Tensor, axis: int, sizes: Sequence[int]) -> list[Ragged]:
    spans, whole = itertools.pairwise(itertools.accumulate(sizes, initial=0)), as_ragged(x)
    return [Ragged(tensors.cut(whole.padded, axis, *span), whole.lengths) for span in spans]


def _attended(
    queries: Ragged, keys: Tensor, values: Tensor, scale: float, adjusted: Callable[[Ragged], Value]
) -> Tensor:
    """`adjusted` applies masks and biases to the scores, which are (batch, head, query, key)."""
    scores = as_ragged(by_groups(_wide(queries), moved(_wide(keys), 2, 3)))
    scores = _applied(lambda own: own * (scale or 1 / math.sqrt(queries.shape[3])), scores)
    found = as_ragged(moved(by_groups(shares(Ragged(adjusted(scores), scores.lengths), 3), _wide(values)), 1, 2))
    return ragged.of(tensors.reshape(found.padded, (*found.shape[:2], -1)).convert(queries.dtype), found.lengths)


def _beside(scores: Ragged, other: Tensor) -> Value:
    """Returns a mask or a bias with the scores' room."""
    (_, padded), _ = ragged.broadcast_together([scores, as_ragged(other)])
    after = [size - own if own > 1 else 0 for size, own in zip(scores.shape[-padded.rank :], padded.shape)]
    return tensors.pad(padded, [0] * padded.rank, after, 0)


def _places(scores: Ragged) -> tuple[Value, Value]:
    """Returns each key's place and each query's, where the queries are the last tokens."""
    earlier = integers.simplified(scores.size_along(3) - scores.size_along(2))
    return tensors.count_up(scores.shape, 3, INT64), tensors.count_up(scores.shape, 2, INT64) + earlier


def _ends_and_starts(mask: Ragged, scores: Ragged) -> Value:
    """Returns a list mask for the batch's whole room. In the mask itself, any starts follow the last true end."""
    size, batch, room = mask.size_along(0), scores.size_along(0), scores.shape[0]
    ends = mask.with_room(0, room).padded
    if integers.are_same(size, batch):
        return ends
    checks.fail_if(size.differs(batch) & size.differs(batch * 2))
    starts = tensors.take(mask.with_room(0, 2 * room).padded, {0: tensors.count_up([room], 0, INT64) + batch})
    return tensors.concat([ends, size.equals(batch).select(0, starts)], 0)


def _masked(scores: Ragged, mask: Tensor | None, bias: Tensor | None, filter_value: float, causal: int) -> Value:
    found = scores.padded + _beside(scores, _wide(bias)) if bias else scores.padded
    if mask and mask.rank == 1:
        counts = attended_keys(_ends_and_starts(as_ragged(mask), scores), scores.shape[0], scores.shape[3])
        found = counts.select(found, found + filter_value)
    elif mask and mask.shape[1:] != (1,):
        own = as_ragged(mask)
        lengths = {axis and axis + 4 - mask.rank: length for axis, length in own.lengths.items()}
        counts = _beside(scores, Ragged(attended_keys(own.padded, own.shape[0], own.shape[-1]), lengths))
        found = counts.select(found, found + filter_value)
    if causal:
        keys, queries = _places(scores)
        found = (keys <= queries).select(found, _LOWEST)
    return found


@ragged_rule("MultiHeadAttention")
def multi_head_attention(
    _: Plain,
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Value | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_keys: Tensor | None = None,
    past_values: Tensor | None = None,
    *shared_cache: Tensor | None,
    outputs: int,
    num_heads: int,
    scale: float = 0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000,
) -> list[Tensor]:
    if not (key and value) or any(shared_cache) or outputs > 3 or (past_keys and key.rank == 4):
        raise NeedsFixedLength("has sizes that vary, and packed operands, a shared cache or an output of scores")
    parts, start = [as_ragged(x) for x in (query, key, value)], 0
    for place, x in ((place, x) for place, x in enumerate(parts) if x.rank == 3):
        biased = x.padded + tensors.cut(bias, 0, start, start + x.shape[2]) if bias else x.padded
        parts[place], start = _heads(Ragged(biased, x.lengths), num_heads), start + x.shape[2]
    queries, (keys, values) = parts[0], _after((past_keys, past_values), parts[1:])
    if unidirectional:  # onnxruntime's providers do not agree on which keys a query would see otherwise
        checks.fail_if((queries.size_along(2) > 1) & queries.size_along(2).differs(parts[1].size_along(2)))

    def adjusted(scores: Ragged) -> Value:
        return _masked(scores, mask, attention_bias, mask_filter_value, unidirectional)

    return [_attended(queries, keys, values, scale, adjusted), keys, values]


def _after(pasts: Sequence[Tensor | None], parts: Sequence[Ragged]) -> list[Tensor]:
    return [joined([past, new], 2) if past else ragged.of(new.padded, new.lengths) for past, new in zip(pasts, parts)]


@ragged_rule("Attention")
def attention(
    _: Plain,
    x: Tensor,
    weights: Value,
    bias: Value | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    *shared_cache: Tensor | None,
    outputs: int,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    mask_filter_value: float = -10000,
    scale: float = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> Tensor:
    if past or any(shared_cache) or past_present_share_buffer or do_rotary or outputs > 1:
        raise NeedsFixedLength("has sizes that vary, and a cache or rotary embeddings")
    projected = _applied(lambda own: tensors.matmul(own, weights) + bias if bias else tensors.matmul(own, weights), x)
    sizes = qkv_hidden_sizes or [projected.shape[2] // 3] * 3
    queries, keys, values = (_heads(part, num_heads) for part in _parts(projected, 2, sizes))
    return _attended(
        queries, keys, values, scale, lambda own: _masked(own, mask, attention_bias, mask_filter_value, unidirectional)
    )


@ragged_rule("GroupQueryAttention")
def group_query_attention(
    _: Plain,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_keys: Tensor | None,
    past_values: Tensor | None,
    last_places: Tensor,
    longest: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    *further: Tensor | None,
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
) -> list[Tensor]:
    """The new tokens follow the whole past. So a batch may be padded only in its first prompt, as a check ensures."""
    is_quantised = {k_quant_type, v_quant_type} != {"NONE"}
    if any(further) or is_quantised or smooth_softmax == 1 or qk_output or sliding_window_cache or not causal:
        raise NeedsFixedLength("has sizes that vary, and an input or an option that needs them to be fixed")
    if key and value:
        queries, *new = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    else:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        queries, *new = _parts(_heads(query, sum(counts)), 1, counts)
    start = as_ragged(past_keys).size_along(2) if past_keys else Value.literal(0, INT64)
    total = integers.simplified(start + queries.size_along(2))
    ends = _applied(lambda own: tensors.along(own, 0, 4).convert(INT64) + 1, last_places)
    checks.fail_if(ends.size_along(0).differs(queries.size_along(0)))
    ends = ends.with_room(0, queries.shape[0])
    checks.fail_if(new[0].size_along(2).differs(queries.size_along(2)))
    checks.fail_if(tensors.reshape(longest, ()).convert(INT64).differs(total))
    is_valid = ends.padded.equals(total) | (start.equals(0) & (ends.padded > 0) & (ends.padded < total))
    checks.fail_unless_in_range(Ragged(is_valid, ends.lengths).filled(True))
    if do_rotary:
        if not (cosines and sines):
            raise ValueError("it has do_rotary, and no tables of angles")
        checks.fail_unless_in_range(total <= cosines.shape[0])
        with checks.without_indices():
            angles = angles_at(
                cosines, sines, tensors.reshape(start + tensors.count_up(queries.shape, 2, INT64), (1, -1))
            )
        queries, new[0] = (
            _applied(lambda own: rotated(own, *angles, interleaved=rotary_interleaved, heads_axis=1), x)
            for x in (queries, new[0])
        )
    keys, values = _after((past_keys, past_values), new)

    def adjusted(scores: Ragged) -> Value:
        capped = formulas.hyperbolic_tangent(scores.padded / softcap) * softcap if softcap > 0 else scores.padded
        columns, places = _places(scores)
        end = functions.at_most(places + 1, ends.padded)  # a token in a prompt's padding sees what the last one does
        is_seen = (columns < end) & (columns >= end - local_window_size) if local_window_size > 0 else columns < end
        return is_seen.select(capped, -math.inf)

    if not local_window_size:
        raise ValueError("its local_window_size is 0")
    return [_attended(queries, keys, values, scale, adjusted), keys, values]


@ragged_rule("RotaryEmbedding")
def rotary_embedding(plain: Plain, x: Tensor, *others: Tensor | None) -> Tensor:
    """Positions are the integers among its inputs. Tables of angles have a row for each token if there are none."""
    whole, tokens = as_ragged(x), x.rank - 2
    refuse_lengths(x, [-1] if x.rank == 3 else [1, -1])
    has_positions, padded = any(other and other.dtype.kind == "i" for other in others), list[Any]()
    for other in others:
        if other is None or (has_positions and other.dtype.kind == "f"):
            refuse_lengths(other, [0, 1])
            padded.append(other)
        elif other.rank < 2:  # the position of the first token
            counted = tensors.reshape(as_ragged(other).padded, (1, 1)) + tensors.count_up((1, x.shape[-2]), 1, INT64)
            padded.append(Ragged(counted, {1: whole.size_along(tokens)}).filled(0))
        else:
            own = as_ragged(other)
            for axis, of_other in ((0, 0), (tokens, 1))[own.shape[0] == 1 :]:
                checks.fail_if(own.size_along(of_other).differs(whole.size_along(axis)))
                own = own.with_room(of_other, x.shape[axis])
            padded.append(own.filled(0) if has_positions else own.padded)
    return ragged.of(plain(whole.padded, *padded), whole.lengths)


@ragged_rule("EmbedLayerNormalization")
def embed_layer_normalization(plain: Plain, tokens: Ragged, *others: Tensor | None) -> list[Tensor]:
    padded = []
    for other in others:
        own = other and as_ragged(other)
        for axis in (0, 1) if own and own.dtype.kind == "i" else ():
            if own and (axis or own.shape[0] > 1):
                checks.fail_if(own.size_along(axis).differs(tokens.size_along(axis)))
                own = own.with_room(axis, tokens.shape[axis])
        padded.append(own and own.filled(0))
    normalised, counts, summed = plain(tokens.filled(0), *padded)
    of_batch = {0: tokens.size_along(0)}
    return [ragged.of(normalised, tokens.lengths), ragged.of(counts, of_batch), ragged.of(summed, tokens.lengths)]
