"""Leaves out the rows of products that a slice would throw away.

A classifier reads one token of a transformer's last layer, so all that follows that layer's attention is needed for
one row only. The slice must be known at the build, which it is not along an axis whose size has a range.
"""

import functools
import math
from dataclasses import replace

from ..ir import scalars, tensors
from ..ir.encoded import EncodedMatMul
from ..ir.graph import Elementwise, Graph, Shape, Value
from ..ir.primitives import MatMul, Reduce, Reshape, Slice
from .matching import is_conversion

_LEAST_SAVING = 2  # times fewer rows. A smaller gain would not pay for the fusions that a slice can get in the way of


def skip_unread_rows(graph: Graph) -> Graph:
    slices = {x for x in graph.computed() if x.made_by(Slice) and _LEAST_SAVING * x.size <= x.operands[0].size}
    after_products = set[Value]()
    for x in reversed(_read_in_part(graph, slices)):
        if _is_product(x) or not after_products.isdisjoint(x.operands):
            after_products.add(x)
    if not (starts := {x for x in slices if x.operands[0] in after_products}):
        return graph
    wanted, parts = _read_in_part(graph, starts), dict[Value, Value]()

    @functools.cache
    def part_of(x: Value, cut: Slice | None) -> Value:
        """The passes that recognise a norm need its input to be one node, and to be widened only after that."""
        if cut and x.made_by(scalars.CONVERT) and x.dtype.itemsize > x.operands[0].dtype.itemsize:
            return x.with_operands([part_of(x.operands[0], cut)])
        return cut(x) if cut else x

    def with_parts(value: Value, operands: list[Value]) -> Value | None:
        """Makes a node's part beside its whole, which then has no reader left."""
        if value in starts:
            return parts.get(value.operands[0])
        follows_a_part = not parts.keys().isdisjoint(value.operands)
        # Views and conversions stay with the node before them, where other passes look for them.
        if value in wanted and (follows_a_part or not (value.made_by(Reshape) or is_conversion(value))):
            cuts = _cuts_of_operands(value, wanted[value]) or []
            own = [parts.get(old) or part_of(x, cut) for old, x, cut in zip(value.operands, operands, cuts)]
            if value.made_by(Reshape):
                parts[value] = tensors.reshape(own[0], wanted[value].result(value)[0])
            else:
                parts[value] = value.with_operands(own)
        return None

    return graph.rewritten(with_parts)


def _read_in_part(graph: Graph, slices: set[Value]) -> dict[Value, Slice]:
    """Returns the nodes whose readers all need the same part, and which can compute it alone. The latest come first."""
    if not slices:
        return {}
    needed: dict[Value, Slice | None] = dict.fromkeys(graph.outputs.values())  # None stands for the whole
    found: dict[Value, Slice] = {}
    for x in reversed(graph.computed()):
        assert x.producer is not None
        cuts: list[Slice | None] = [None] * len(x.operands)
        if x in slices and isinstance(x.producer.primitive, Slice):
            cuts = [x.producer.primitive]
        elif (part := needed[x]) and (own := _cuts_of_operands(x, part)):
            found[x], cuts = part, own
        for operand, cut in zip(x.operands, cuts):
            needed[operand] = cut if needed.get(operand, cut) == cut else None
    return found


def _cuts_of_operands(x: Value, part: Slice) -> list[Slice | None] | None:
    """Returns what a part of a node's result needs of each operand, or None if the node is better computed whole."""
    primitive, from_end = x.producer and x.producer.primitive, part.axis - x.rank
    if isinstance(primitive, Elementwise):
        return [
            replace(part, axis=own.rank + from_end) if own.rank >= -from_end and own.shape[from_end] > 1 else None
            for own in x.operands
        ]
    if isinstance(primitive, Reduce) and part.axis not in primitive.axes:
        return [part]
    if isinstance(primitive, Reshape) and (axis := _same_axis(x.shape, part.axis, x.operands[0].shape)) is not None:
        return [replace(part, axis=axis)]
    if _is_product(x) and from_end < -1:
        return [part, *[None] * len(x.operands[1:])]
    return None


def _is_product(x: Value) -> bool:
    """Only products with one matrix of weights count, so attention stays as it is."""
    if not x.made_by(MatMul):
        return x.made_by(EncodedMatMul)
    left, right = x.operands
    return right.data is not None and left.rank >= right.rank and right.size == math.prod(right.shape[-2:])


def _same_axis(shape: Shape, axis: int, other: Shape) -> int | None:
    """Returns where an axis is after a reshape that neither splits it nor merges it."""
    places = (own for own, size in enumerate(other) if size == shape[axis])
    return next((own for own in places if math.prod(other[:own]) == math.prod(shape[:axis])), None)
