"""Works out, from the outputs backward, how much of each padded tensor a call needs.

The importer says where padding starts in two ways: it marks a tensor with Within, or it fills the padding with a number
for a node that would read it. All else follows from what each primitive reads. A node that this pass knows nothing of
needs its operands whole, which is slow and still right.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import dtypes, extents, scalars
from ..ir import primitives as p
from ..ir.dtypes import FLOATS_OF_16_OR_32_BITS, INT32, INT64, is_float
from ..ir.encoded import EncodedMatMul
from ..ir.extents import OVERRUN, Extent, Extents, Need
from ..ir.graph import Elementwise, Graph, Shape, Value
from ..ir.layers import Attention, Standardise

_WORTH_SKIPPING = 64  # elements
_MOST_SIZES = 32  # in one tensor, such as a shape
_WINOGRAD_SIDE = 4


class Fill(NamedTuple):
    """A selection that has a constant past a length along an axis."""

    axis: int
    length: Value
    number: float


def has_fills(graph: Graph) -> bool:
    """Without ranges of sizes, these come from lengths that the data decides, such as a NonZero's."""
    return any(map(fill_of, graph.computed()))


def skip_padding(graph: Graph, *, has_ranges: bool = True) -> Graph:
    """The result has no Within. Each length comes before the nodes whose needs it bounds.

    Without ranges, padding begins at the first fill. What comes before that is computed whole, since a check of the
    layers may read it.
    """
    depths: dict[Value, Value] = {}
    graph = graph.rewritten(lambda value, operands: _without_zeros(value, operands, depths))
    stages, needs = _stages(graph), dict[Value, Need]()
    wanted: dict[Value, Extents] = {value: {} for value in graph.outputs.values()}
    padded = set[Value]() if has_ranges else _after_fills(graph)
    for value in reversed(graph.computed()):
        # A length that is computed from a tensor cannot say how much of that tensor to compute.
        known = {
            axis: own
            for axis, own in wanted.get(value, {}).items()
            if all(stages.get(term.length, -1) < stages[value] for term in own.terms) and value.size >= _WORTH_SKIPPING
        }
        known = known if has_ranges or value in padded or not value.tensors else {}
        need = Need(known, Extent.of(depths[value]) if value in depths else _end_of_terms(value))
        if (need.extents or need.depth) and not value.made_by(p.Within):
            needs[value] = need
        for operand, own in zip(value.operands, _of_operands(value, need), strict=True):
            wanted[operand] = _joined(wanted[operand], own) if operand in wanted else own
        wanted |= {length: {} for length in need.lengths}
    new: dict[Value, Value] = {}
    for value in sorted(graph.computed(), key=stages.__getitem__):
        operands = [new.get(operand, operand) for operand in value.operands]
        new[value] = (operands[0] if value.made_by(p.Within) else value.with_operands(operands)).standing_for(value)
    needs = {new[value]: need.with_lengths(lambda x: new.get(x, x)) for value, need in needs.items()}
    return Graph(graph.inputs, {name: new.get(value, value) for name, value in graph.outputs.items()}, needs=needs)


def _after_fills(graph: Graph) -> set[Value]:
    found = set[Value]()
    for value in graph.computed():
        if fill_of(value) or not found.isdisjoint(value.operands):
            found.add(value)
    return found


def _stages(graph: Graph) -> dict[Value, int]:
    """Orders the nodes as they were made, except that arithmetic on sizes comes as early as it can."""
    stages: dict[Value, int] = {}
    for place, value in enumerate(graph.computed()):
        is_of_sizes = all(own.size <= _MOST_SIZES for own in (value, *value.operands))
        stages[value] = max(stages.get(operand, -1) for operand in value.operands) if is_of_sizes else place
    return stages


def fill_of(value: Value) -> Fill | None:
    if not (value.made_by(scalars.SELECT) and value.operands[0].made_by(scalars.LESS)):
        return None
    (places, length), number = value.operands[0].operands, value.operands[2]
    length = length.operands[0] if length.made_by(scalars.CONVERT) and length.dtype == INT32 else length
    if places.data is None or length.data is not None or length.shape or length.dtype != INT64 or not places.rank:
        return None
    axis = value.rank - places.rank
    counts_up = (
        places.size == value.shape[axis] == places.shape[0] and (places.data.ravel() == np.arange(places.size)).all()
    )
    is_a_number = number.data is not None and number.size == 1 and value.operands[1].shape == value.shape
    return Fill(axis, length, number.array().item()) if counts_up and is_a_number else None


def _without_zeros(value: Value, operands: list[Value], depths: dict[Value, Value]) -> Value | None:
    """A product that stops at the end of its depth needs no zeros after it. To write those would copy a cache."""
    if not (value.producer and value.made_by(p.MatMul) and operands[0].dtype in FLOATS_OF_16_OR_32_BITS):
        return None
    left, right = (_unfilled(x, x.rank - back) for x, back in zip(operands, (1, 2)))
    if not (left and right and left[1] is right[1]) or right[0].data is not None:
        return None
    # Within keeps the length in the graph.
    product = value.producer.primitive(
        *(p.Within(x.rank - back)(x, left[1]) for x, back in ((left[0], 1), (right[0], 2)))
    )
    depths[product] = left[1]
    return product


def _unfilled(x: Value, axis: int) -> tuple[Value, Value] | None:
    if x.made_by(scalars.CONVERT) and is_float(x.operands[0].dtype):
        found = _unfilled(x.operands[0], axis)
        return found and (found[0].convert(x.dtype), found[1])
    fill = fill_of(x)
    return (x.operands[1], fill.length) if fill and fill.axis == axis and fill.number == 0 else None


def _end_of_terms(value: Value) -> Extent | None:
    reduce = value.producer and value.producer.primitive
    if isinstance(reduce, p.Rank):
        return _end_of_keys(value.operands[0])
    if not (isinstance(reduce, p.Reduce) and (fill := fill_of(value.operands[0]))):
        return None
    is_neutral = reduce.axes == (fill.axis,) and fill.number == reduce.combiner.start(value.dtype)
    return Extent.of(fill.length) if is_neutral else None


def _end_of_keys(keys: Value) -> Extent | None:
    """The highest key, in the padding, ranks after all the others."""
    while keys.made_by(p.Reshape) and keys.operands[0].shape[-1:] == keys.shape[-1:]:
        keys = keys.operands[0]
    fill = fill_of(keys)
    is_last = fill and (fill.axis, fill.number) == (keys.rank - 1, dtypes.extremes(keys.dtype)[1])
    return Extent.of(fill.length) if fill and is_last else None


def _joined(first: Extents, second: Extents) -> Extents:
    return {axis: both for axis, own in first.items() if axis in second and (both := own.joined(second[axis]))}


def _lined_up(own: Extents, shape: Shape, operand: Value, axes: Sequence[int] | None = None) -> dict[int, Extent]:
    """Passes extents to an operand that is broadcast to the shape."""
    missing = len(shape) - operand.rank
    kept = (axis for axis in own if axis >= missing and (axes is None or axis in axes))
    return {axis - missing: own[axis] for axis in kept if operand.shape[axis - missing] == shape[axis]}


def _changed(own: Extents, axis: int, change: Callable[[Extent], Extent | None]) -> dict[int, Extent]:
    found = {other: change(extent) if other == axis else extent for other, extent in own.items()}
    return {other: extent for other, extent in found.items() if extent}


def _of_operands(value: Value, need: Need) -> Iterator[Extents]:
    assert value.producer is not None
    primitive, own, (first, *others) = value.producer.primitive, need.extents, value.operands
    if isinstance(primitive, Elementwise | p.Broadcast):
        fill = fill_of(value)
        for place, operand in enumerate(value.operands):
            found = _lined_up(own, value.shape, operand)
            yield found | {fill.axis: Extent.of(fill.length)} if fill and place == 1 else found
    elif isinstance(primitive, p.Concat):
        start = 0
        for part in value.operands:
            yield _changed(own, primitive.axis, lambda extent: extent.shifted(-start))  # noqa: B023 - it is called at once
            start += part.shape[primitive.axis]
    elif isinstance(primitive, p.Take):
        yield {axis: extent for axis, extent in own.items() if axis not in primitive.axes}
        yield from ({0: own[axis]} if axis in own else {} for axis in primitive.axes)
    elif isinstance(primitive, p.LookUp):
        yield from ({}, own)
    elif isinstance(primitive, p.MatMul):
        last = value.rank - 1
        yield _lined_up(own, value.shape, first, range(last))
        yield _lined_up(own, value.shape, others[0], [*range(last - 1), last])
    elif isinstance(primitive, Attention):
        yield from _of_attention(value, own, primitive)
    else:
        yield _of_first_operand(value, need)
        yield from ({} for _ in others)


def _of_attention(value: Value, own: Extents, attention: Attention) -> Iterator[Extents]:
    queries, keys, values, others = attention.sorted_out(value.operands)
    of_rows = {axis: extent for axis, extent in own.items() if axis < value.rank - 1}
    length = Extent.of(others[-1]) if attention.has_length else None
    yield of_rows
    for x in (*keys, *values):
        stack = {axis: own[axis] for axis in own if axis < x.rank - 2 and x.shape[axis] > 1}
        yield stack | {x.rank - 2: length} if length else stack
    of_scores = of_rows | {value.rank - 1: length} if length else of_rows
    yield from (_lined_up(of_scores, (*queries.shape[:-1], sum(x.shape[-2] for x in keys)), x) for x in others)


def _of_first_operand(value: Value, need: Need) -> Extents:
    assert value.producer is not None
    primitive, own = value.producer.primitive, need.extents
    match primitive:
        case p.Within(axis):
            return {**own, axis: Extent.of(value.operands[1])}
        case p.Reshape():
            return extents.reshaped(own, value.shape, value.operands[0].shape)
        case p.Transpose(axes):
            return {axes[axis]: extent for axis, extent in own.items()}
        case p.Slice(axis, places):
            return _changed(
                own, axis, lambda x: x.scaled(places.step).shifted(places.start) if places.step > 0 else None
            )
        case p.Pad(before):
            return {axis: extent.shifted(-before[axis]) for axis, extent in own.items()}
        case p.Reduce(_, axes):
            kept = {axis: extent for axis, extent in own.items() if axis not in axes}
            return kept | {axes[0]: need.depth.shifted(OVERRUN)} if need.depth else kept
        case p.Accumulate():
            return own
        case EncodedMatMul() | p.Rank() | Standardise():
            return _changed(own, value.rank - 1, lambda _: None)
        case p.Conv(allows_winograd=True):  # it transforms whole squares of results
            whole = {axis: extent.shifted(_WINOGRAD_SIDE - 1) if axis > 1 else extent for axis, extent in own.items()}
            return _under_windows(whole, primitive.window)
        case p.Conv() | p.Pool():
            return _under_windows(own, primitive.window)
    return {}


def _under_windows(own: Extents, window: p.Window) -> Extents:
    found = {0: own[0]} if 0 in own else {}
    for axis, (stride, span, before) in enumerate(zip(window.strides, window.spans, window.before), start=2):
        if axis in own:
            found[axis] = own[axis].scaled(stride).shifted(span - stride - before)
    return found
