"""The fused layers that onnxruntime's optimiser writes into transformers."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import tensors
from ..ir.dtypes import INT32, Unsupported
from ..ir.graph import Value, constant
from .indexing import gather
from .normalization import layer_normalization, simplified_layer_normalization
from .quantized_layers import integer_matmul_to_float
from .reductions import softmax
from .registry import MICROSOFT, operator


@operator("SkipLayerNormalization", domains=(MICROSOFT,))
def skip_layer_normalization(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    summed = x + skip + bias if bias else x + skip
    return *layer_normalization(summed, scale, shift, epsilon=epsilon), summed


@operator("SkipSimplifiedLayerNormalization", domains=(MICROSOFT,))
def skip_simplified_layer_normalization(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value | None, ...]:
    summed = x + skip + bias if bias else x + skip
    return simplified_layer_normalization(summed, scale, epsilon=epsilon), None, None, summed


@operator("EmbedLayerNormalization", domains=(MICROSOFT,))
def embed_layer_normalization(
    tokens: Value,
    segments: Value | None,
    token_table: Value,
    position_table: Value,
    segment_table: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    positions: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, Value, Value]:
    positions = positions or tensors.count_up(tokens.shape, 1)
    summed = gather(token_table, tokens, axis=0) + gather(position_table, positions, axis=0)
    if segments and segment_table:
        summed = summed + gather(segment_table, segments, axis=0)
    attended = mask.equals(1).convert(INT32) if mask else tensors.full(tokens.shape, 0, INT32)
    return (
        layer_normalization(summed, scale, shift, epsilon=epsilon)[0],
        tensors.flatten(tensors.total(attended, [1])),
        summed,
    )


def attended_keys(mask: Value, batch: int, length: int) -> Value:
    """Which keys count, as (batch, 1, query, key). A list holds each sequence's end, and then perhaps its start."""
    if mask.rank in (2, 3):
        return tensors.reshape(mask, (batch, 1, -1, mask.shape[-1])) > 0
    if mask.shape not in ((batch,), (2 * batch,)):
        raise Unsupported(f"has a mask of shape {mask.shape}")
    bounds, keys = tensors.reshape(mask, (-1, batch, 1, 1, 1)), constant(np.arange(length), mask.dtype)
    is_before_end = keys < tensors.at(bounds, 0, 0)
    return is_before_end if bounds.shape[0] == 1 else is_before_end & (keys >= tensors.at(bounds, 0, 1))


@operator("Attention", domains=(MICROSOFT,), in_float32=True)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    _shared_length: Value | None = None,  # of a shared cache, which is refused
    **attributes: Any,
) -> list[Value]:
    projected = tensors.matmul(x, weights) + bias if bias else tensors.matmul(x, weights)
    return _attend(projected, mask, past, attention_bias, **attributes)


@operator("QAttention", domains=(MICROSOFT,))
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    weights_scale: Value,
    mask: Value | None = None,
    x_zero: Value | None = None,
    weights_zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    projected = integer_matmul_to_float(x, weights, x_scale, weights_scale, x_zero, weights_zero, bias)
    return _attend(projected, mask, past, None, **attributes)


def _attend(
    projected: Value,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] | None = None,
    mask_filter_value: float = -10000,
    scale: float = 0,
    do_rotary: int = 0,
    past_present_share_buffer: int = 0,
) -> list[Value]:
    if do_rotary or past_present_share_buffer:
        raise Unsupported("has rotary embeddings or a shared cache")
    batch, length, width = projected.shape
    ends = itertools.accumulate(qkv_hidden_sizes or [width // 3] * 3, initial=0)
    queries, keys, values = (
        tensors.transpose(
            tensors.reshape(tensors.cut(projected, 2, *span), (batch, length, num_heads, -1)), (0, 2, 1, 3)
        )
        for span in itertools.pairwise(ends)
    )
    if past:
        keys, values = (tensors.concat([tensors.at(past, 0, side), new], 2) for side, new in enumerate((keys, values)))
    scores = tensors.matmul(queries, tensors.move_axis(keys, 2, 3)) * (scale or 1 / math.sqrt(queries.shape[3]))
    scores = scores + attention_bias if attention_bias else scores
    if mask and mask.shape[1:] != (1,):  # one that is the same for all keys changes nothing
        scores = attended_keys(mask, batch, keys.shape[2]).select(scores, scores + mask_filter_value)
    if unidirectional:
        is_past = constant(np.tri(length, keys.shape[2], keys.shape[2] - length, bool))
        scores = is_past.select(scores, float(np.finfo(np.float32).min))  # a mask's filter value can tie with it
    result = tensors.reshape(tensors.move_axis(tensors.matmul(softmax(scores, 3), values), 1, 2), (batch, length, -1))
    if keys.shape != values.shape:
        return [result]
    return [result, tensors.concat([tensors.reshape(side, (1, *side.shape)) for side in (keys, values)], 0)]
