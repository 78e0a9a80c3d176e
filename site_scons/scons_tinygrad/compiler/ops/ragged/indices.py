"""Operators that gather, scatter, rank and select."""

import math

import numpy as np

from ...ir import bounds, checks, dtypes, functions, integers, primitives, ragged, tensors
from ...ir.dtypes import INT64, NeedsFixedLength, NotConstant
from ...ir.graph import Value, constant
from ...ir.nan_casts import not_from_nan
from ...ir.ragged import Ragged, Tensor, as_ragged
from ..indexing import gather_elements
from ..reductions import sort_keys
from ..registry import ragged_rule
from . import Plain
from .shapes import reshaped


def _into(x: Ragged, axis: int, named: Ragged, spare: int) -> Value:
    """Indices from either end of a length, as indices into its room. Those in the padding become `spare`.

    They are checked here, where it is known which of them count. One that is out of range stays so.
    """
    length, wide = x.size_along(axis), named.padded.convert(INT64)
    if axis in x.lengths or not bounds.of(wide).are_within(-x.shape[axis], x.shape[axis] - 1):
        is_valid = not_from_nan(wide, (wide >= -length) & (wide < length))
        checks.fail_unless_in_range(Ragged(is_valid, named.lengths).filled(True))
    if axis in x.lengths:
        places = (wide < 0).select(wide + length, wide)
        wide = ((places >= 0) & (places < length)).select(places, x.shape[axis])
    return Ragged(wide, named.lengths).filled(spare)


def _coordinates_into(x: Ragged, first_axis: int, named: Ragged, spare: int) -> Value:
    columns = (tensors.cut(named.padded, -1, place, place + 1) for place in range(named.shape[-1]))
    found = [_into(x, axis, Ragged(column, named.lengths), spare) for axis, column in enumerate(columns, first_axis)]
    return tensors.concat(found, -1)


def _unchecked(plain: Plain, *operands: Value | None) -> Value:
    with checks.without_indices():
        return plain(*operands)


@ragged_rule("Gather")
def gather(plain: Plain, table: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    x, named, axis = as_ragged(table), as_ragged(indices), axis % table.rank
    lengths = {other + (named.rank - 1) * (other > axis): size for other, size in x.lengths.items() if other != axis}
    lengths |= {axis + other: size for other, size in named.lengths.items()}
    return ragged.of(_unchecked(plain, x.marked([axis]), _into(x, axis, named, 0)), lengths)


@ragged_rule("GatherBlockQuantized")
def gather_encoded(
    plain: Plain, table: Value, indices: Ragged, *settings: Value | None, gather_axis: int = 0
) -> Tensor:
    axis = gather_axis % table.rank
    found = _unchecked(plain, table, _into(as_ragged(table), axis, indices, 0), *settings)
    return ragged.of(found, {axis + other: size for other, size in indices.lengths.items()})


@ragged_rule("GatherElements")
def gather_each(plain: Plain, table: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    x, named, axis = as_ragged(table), as_ragged(indices), axis % table.rank
    for other in (other for other in range(x.rank) if other != axis):
        checks.fail_if(named.size_along(other) > x.size_along(other))
        x = x.with_room(other, max(x.shape[other], named.shape[other]))
    return ragged.of(_unchecked(plain, x.marked(), _into(x, axis, named, 0)), named.lengths)


@ragged_rule("GatherND")
def gather_rows(plain: Plain, table: Tensor, indices: Tensor, *, batch_dims: int = 0) -> Tensor:
    x, named = as_ragged(table), as_ragged(indices)
    if named.rank - 1 in named.lengths:
        raise NeedsFixedLength("has a number of coordinates that depends on the data")
    for axis in range(batch_dims):
        x, named = ragged.matched([x, named], (axis, axis))
    depth = batch_dims + named.shape[-1]
    lengths = {axis - depth + named.rank - 1: size for axis, size in x.lengths.items() if axis >= depth}
    return ragged.of(
        _unchecked(plain, x.marked(), _coordinates_into(x, batch_dims, named, 0)), {**named.lengths, **lengths}
    )


@ragged_rule("ScatterND")
def scatter_rows(plain: Plain, data: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    """An index past the length is put out of range, where it writes nothing."""
    x, named, new = as_ragged(data), as_ragged(indices), as_ragged(updates)
    for axis in range(named.rank - 1):
        named, new = ragged.matched([named, new], (axis, axis))
    for axis in range(named.shape[-1], x.rank):
        x, new = ragged.matched([x, new], (axis, axis - named.shape[-1] + named.rank - 1))
    return ragged.of(
        _unchecked(plain, x.marked(), _coordinates_into(x, 0, named, max(x.shape)), new.marked()), x.lengths
    )


@ragged_rule("ScatterElements", "Scatter")
def scatter_each(plain: Plain, data: Tensor, indices: Tensor, updates: Tensor, *, axis: int) -> Tensor:
    x, named, new, axis = as_ragged(data), as_ragged(indices), as_ragged(updates), axis % data.rank
    for other in range(x.rank):
        named, new = ragged.matched([named, new], (other, other))
        if other != axis:
            checks.fail_if(named.size_along(other) > x.size_along(other))
            named, new = (part.with_room(other, min(x.shape[other], part.shape[other])) for part in (named, new))
    return ragged.of(_unchecked(plain, x.marked(), _into(x, axis, named, x.shape[axis]), new.marked()), x.lengths)


@ragged_rule("OneHot")
def one_hot(plain: Plain, indices: Tensor, depth: Tensor, values: Value, *, axis: int) -> Tensor:
    named, axis = as_ragged(indices), axis % (indices.rank + 1)
    lengths = {other + (other >= axis): size for other, size in named.lengths.items()}
    return ragged.of(plain(named.padded, depth, values), lengths)


@ragged_rule("TopK")
def top_k(_: Plain, values: Tensor, k: Value | int, *, axis: int, largest: int = 1) -> list[Tensor]:
    """The padding ranks last, since it loses a tie."""
    x, axis = as_ragged(values), axis % values.rank
    count = integers.simplified(tensors.reshape(k, ())) if isinstance(k, Value) else constant(k, INT64)
    if not isinstance(values, Ragged) and integers.one(count).high > ragged.LONGEST:
        raise NotConstant(k)
    checks.fail_if(count < 0)
    checks.fail_if(count > x.size_along(axis))
    keys, most = sort_keys(x.padded), min(integers.one(count).high, x.shape[axis])
    keys = Ragged(~keys if largest else keys, x.lengths).filled(dtypes.extremes(keys.dtype)[1], [axis])
    indices = tensors.from_rows(primitives.Rank(most)(tensors.as_rows(keys, axis)), x.padded, axis)
    is_within = 0 <= integers.one(count).low <= integers.one(count).high <= most
    lengths = {**x.lengths, axis: count if is_within else functions.clamp(count, 0, most)}
    return [ragged.of(result, lengths) for result in (gather_elements(x.padded, indices, axis=axis), indices)]


@ragged_rule("NonZero")
def non_zero(plain: Plain, x: Ragged) -> Tensor:
    return plain(x.filled(0))


@ragged_rule("Compress")
def compress(plain: Plain, values: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x = as_ragged(values if axis is not None else reshaped(as_ragged(values), [constant(-1, INT64)]))
    along, flags = (axis or 0) % x.rank, as_ragged(condition).filled(False)
    found = as_ragged(plain(x.padded, flags & (constant(np.arange(flags.size), INT64) < x.size_along(along))))
    return ragged.of(found.padded, {**x.lengths, along: found.size_along(along)})


@ragged_rule("NonMaxSuppression")
def suppress(plain: Plain, boxes: Tensor, scores: Tensor, *settings: Value | None) -> Tensor:
    """A NaN is no candidate."""
    corners, rated = as_ragged(boxes), as_ragged(scores)
    for axes in ((0, 0), (1, 2)):
        corners, rated = ragged.matched([corners, rated], axes)
    return plain(corners.padded, rated.filled(math.nan), *settings)
