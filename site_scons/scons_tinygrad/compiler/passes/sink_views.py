"""Moves the views that follow a product behind the arithmetic after them, which can then fuse."""

import math
from itertools import accumulate, pairwise

import numpy as np

from ..ir import tensors
from ..ir.encoded import EncodedMatMul
from ..ir.extents import matching_axes
from ..ir.graph import Elementwise, Graph, Primitive, Value
from ..ir.layers import Attention
from ..ir.primitives import Concat, Conv, MatMul, Reduce, Reshape, Slice, Transpose
from .skip_padding import fill_of

_MOST_REPEATED = 8192  # elements of a constant


def sink_views(graph: Graph, *, keeps_fills: bool = False) -> Graph:
    """With `keeps_fills`, the filling of padding stays in the form that `skip_padding` knows."""
    readers, exported = graph.readers(), set(graph.outputs.values())
    open_ended: set[Value] = set()  # a product, or what has followed one so far with no other reader

    def only_feeds_arithmetic(value: Value) -> bool:
        return value not in exported and all(reader.made_by(Elementwise) for reader in readers[value])

    def starts_a_row(value: Value) -> bool:
        """It had better fuse with the reduction. A norm of halves begins by widening them."""
        primitives = (reader.producer and reader.producer.primitive for reader in readers[value])
        is_reduced = any(isinstance(item, Reduce) and value.rank - 1 in item.axes for item in primitives)
        return is_reduced and len(readers[value]) > 1

    def moved(value: Value, operands: list[Value]) -> Value:
        assert value.producer is not None
        primitive, pairs = value.producer.primitive, zip(value.operands, operands)
        if isinstance(primitive, Elementwise) and not starts_a_row(value) and not (keeps_fills and fill_of(value)):
            leaders = [new for old, new in pairs if new in open_ended and only_feeds_arithmetic(old)]
            leader = max((new for new in leaders if new.shape == value.shape), key=_age, default=None)
            result = _beneath(primitive, operands, leader) if leader else primitive(*operands)
            is_open = leader is not None
        else:
            result = primitive(*operands)
            is_view = value.made_by((Reshape, Transpose)) or _is_trimmed(value) or _joins_phases(value)
            follows = is_view and all(new in open_ended and len(readers[old]) == 1 for old, new in pairs)
            is_open = value.made_by((Attention, Conv, EncodedMatMul, MatMul)) or follows
        if is_open:
            open_ended.add(result)
        return result

    return graph.rewritten(moved)


def _age(value: Value) -> int:
    return value.producer.age if value.producer else 0


def _beneath(arithmetic: Primitive, operands: list[Value], leader: Value) -> Value:
    """The same result, computed before the views that made the leader."""
    view = leader.producer and leader.producer.primitive
    sources: list[Value | None] = [None]
    if isinstance(view, Concat):
        shares = zip(*(_unjoined(operand, leader, view.axis) for operand in operands))
        return view(*(_beneath(arithmetic, list(share), part) for share, part in zip(shares, leader.operands)))
    if isinstance(view, Transpose):
        sources = [_untransposed(operand, view) for operand in operands]
    elif isinstance(view, Reshape):
        sources = [_unreshaped(operand, leader) for operand in operands]
    elif isinstance(view, Slice):
        sources = [_untrimmed(operand, leader, view.axis) for operand in operands]
    if not (view and all(sources)):
        return arithmetic(*operands)
    return view(_beneath(arithmetic, list(filter(None, sources)), leader.operands[0]))


def _is_trimmed(value: Value) -> bool:
    """Of its margins, as after a transposed convolution."""
    return value.made_by(Slice) and 4 * value.size >= 3 * value.operands[0].size


def _joins_phases(value: Value) -> bool:
    """Whether it joins parts that all come from its own ONNX node, as the phases of a transposed convolution do."""
    origins = {item.producer and item.producer.origins for item in (value, *value.operands)}
    return value.made_by(Concat) and len(origins) == 1


def _unjoined(x: Value, leader: Value, axis: int) -> list[Value]:
    """Returns the share of an operand that goes with each of the leader's parts."""
    shapes = [part.shape for part in leader.operands]
    if x.made_by(Concat) and x.shape == leader.shape and [part.shape for part in x.operands] == shapes:
        return list(x.operands)
    if x.rank < leader.rank - axis or x.shape[axis - leader.rank] == 1:
        return [x] * len(shapes)
    ends = accumulate((shape[axis] for shape in shapes), initial=0)
    return [tensors.cut(x, axis - leader.rank, start, end) for start, end in pairwise(ends)]


def _lined_up(x: Value, rank: int) -> Value:
    return tensors.reshape(x, (*[1] * (rank - x.rank), *x.shape))


def _untrimmed(x: Value, leader: Value, axis: int) -> Value | None:
    if x.producer and leader.producer and x.producer.primitive == leader.producer.primitive:
        return x.operands[0] if x.operands[0].shape == leader.operands[0].shape else None
    return x if x.rank < leader.rank - axis or x.shape[axis - leader.rank] == 1 else None


def _unreshaped(x: Value, leader: Value) -> Value | None:
    """A small constant, such as a bias, is repeated along the axes that the reshape mixes with its own."""
    before = leader.operands[0].shape
    if x.size in (1, leader.size):
        return tensors.reshape(x, before if x.size > 1 or x is leader else ())
    if x.data is None:
        return None
    x, spread, sizes = _lined_up(x, leader.rank), list[int](), list[int]()
    for old, new in matching_axes(before, leader.shape):
        varies = math.prod(x.shape[new]) > 1
        spread += [size if varies else 1 for size in leader.shape[new]]
        sizes += [size if varies else 1 for size in before[old]]
    return tensors.reshape(tensors.broadcast(x, spread), sizes) if math.prod(sizes) <= _MOST_REPEATED else None


def _untransposed(x: Value, transpose: Transpose) -> Value:
    if x.producer and x.producer.primitive == transpose:
        return x.operands[0]
    if not x.rank:
        return x
    return tensors.transpose(_lined_up(x, len(transpose.axes)), np.argsort(transpose.axes).tolist())
