"""Rotary position embeddings, which turn pairs of a head's elements by angles that depend on the token's position."""

from collections.abc import Sequence

import numpy as np

from ..ir import tensors
from ..ir.dtypes import INT64, Unsupported
from ..ir.graph import Value, constant
from .indexing import in_range
from .registry import MICROSOFT, operator


def angles_at(cosines: Value, sines: Value, positions: Value) -> tuple[Value, Value]:
    """Returns the tables' rows for each position. Unlike an index of Gather, a position cannot count from the end."""
    in_range(positions, 0, cosines.shape[0] - 1)
    rows = (tensors.take(table, {0: tensors.flatten(positions)}) for table in (cosines, sines))
    found = [tensors.reshape(own, (*positions.shape, cosines.shape[1])) for own in rows]
    return found[0], found[1]


def rotated(x: Value, cosines: Value, sines: Value, *, interleaved: int, heads_axis: int) -> Value:
    """Turns the first elements of each head. The angles are (batch, token, pair), and are the same for all heads."""
    pairs = cosines.shape[-1]
    if 2 * pairs > x.shape[3]:
        raise ValueError(f"it turns {2 * pairs} elements, and a head has {x.shape[3]}")
    # A pair's two elements get an axis of their own, which is the last if they are neighbours.
    split, parts_axis = ((pairs, 2), 4) if interleaved else ((2, pairs), 3)
    sides = [*cosines.shape[:heads_axis], 1, *cosines.shape[heads_axis:]]
    cosines, sines = (tensors.reshape(own, (*sides[:parts_axis], 1, *sides[parts_axis:])) for own in (cosines, sines))
    both = tensors.reshape(tensors.cut(x, 3, 0, 2 * pairs), (*x.shape[:3], *split))
    real, imaginary = (tensors.cut(both, parts_axis, part, part + 1) for part in (0, 1))
    turned = tensors.concat([real * cosines - imaginary * sines, real * sines + imaginary * cosines], parts_axis)
    return tensors.concat([tensors.reshape(turned, (*x.shape[:3], 2 * pairs)), tensors.cut(x, 3, 2 * pairs)], 3)


def _embedded(x: Value, cosines: Value, sines: Value, head_size: int, turned: int, interleaved: int) -> Value:
    if 2 * cosines.shape[-1] < (turned or head_size):
        raise ValueError(f"it turns {turned or head_size} elements, and has angles for {2 * cosines.shape[-1]}")
    cosines, sines = (tensors.cut(own, -1, 0, (turned or head_size) // 2) for own in (cosines, sines))
    heads = x if x.rank == 4 else tensors.reshape(x, (*x.shape[:2], -1, head_size))
    result = rotated(heads, cosines, sines, interleaved=interleaved, heads_axis=1 if x.rank == 4 else 2)
    return tensors.reshape(result, x.shape)


@operator("RotaryEmbedding", in_float32=True)
def rotary_embedding(
    x: Value,
    cosines: Value,
    sines: Value,
    positions: Value | None = None,
    *,
    interleaved: int,
    rotary_embedding_dim: int,
    num_heads: int = 0,
) -> Value:
    angles = angles_at(cosines, sines, positions) if positions else (cosines, sines)
    head_size = x.shape[3] if x.rank == 4 else x.shape[2] // num_heads
    return _embedded(x, *angles, head_size, rotary_embedding_dim, interleaved)


@operator("RotaryEmbedding", domains=(MICROSOFT,), in_float32=True)
def onnxruntimes_rotary_embedding(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Value:
    """A single position is that of the first token."""
    if is_packed_batching or scale != 1:
        raise Unsupported("has packed batches or a scale")
    if positions.rank < 2:
        positions = tensors.reshape(positions, (1, 1)) + tensors.count_up((1, x.shape[-2]), 1, INT64)
    head_size = _head_size(x, num_heads, cosines.shape[1])
    return _embedded(x, *angles_at(cosines, sines, positions), head_size, rotary_embedding_dim, interleaved)


@operator("MRotaryEmbedding", domains=(MICROSOFT,), in_float32=True)
def multimodal_rotary_embedding(
    x: Value,
    positions: Value,
    cosines: Value,
    sines: Value,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    rotary_embedding_dim: int = 0,
    num_heads: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1,
) -> Value:
    """A token has a position in time, in height and in width, and each pair is turned by the angle of one of those."""
    if is_packed_batching:
        raise Unsupported("has packed batches")
    pairs = np.arange(sum(mrope_section))
    if mrope_layout:
        chosen = np.where(pairs // 3 < np.take(mrope_section, pairs % 3), pairs % 3, 0)
    else:
        chosen = np.repeat(range(3), mrope_section)

    def merged(angles: Value) -> Value:
        time, height, width = (tensors.cut(tensors.at(angles, 0, own), -1, 0, len(pairs)) for own in range(3))
        return constant(chosen == 0).select(time, constant(chosen == 1).select(height, width)) * scale

    cosines, sines = map(merged, angles_at(cosines, sines, positions))
    return _embedded(x, cosines, sines, _head_size(x, num_heads, len(pairs)), rotary_embedding_dim, interleaved)


def _head_size(x: Value, heads: int, pairs: int) -> int:
    return x.shape[3] if x.rank == 4 else x.shape[2] // heads if heads else 2 * pairs
