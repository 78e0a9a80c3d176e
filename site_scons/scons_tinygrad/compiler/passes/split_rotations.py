"""Computes a rotary embedding half by half, so that the product before it can do that as it stores its results.

Most models write x * cos + concatenate(-second, first) * sin, which would store the concatenation first. Others
concatenate in float32, and round the whole.
"""

from ..ir import scalars, tensors
from ..ir.dtypes import FLOAT
from ..ir.graph import Graph, Value
from ..ir.primitives import Concat, Slice
from .matching import is_conversion, operands_of


def split_rotations(graph: Graph) -> Graph:
    def in_halves(value: Value, terms: list[Value]) -> Value | None:
        if is_conversion(value) and terms[0].dtype == FLOAT and _is_rotation(terms[0]):
            return tensors.concat([value.with_operands([part]) for part in terms[0].operands], -1)
        if not (value.made_by(scalars.ADD) and all(term.made_by(scalars.MULTIPLY) for term in terms)):
            return None
        factors = [factor for term in terms for factor in term.operands]
        turned = next((own for own in factors if own.shape == value.shape and _turned_from(own) in factors), None)
        if not turned:
            return None
        middle, halves = turned.operands[0].shape[-1], []
        for part, span in zip(turned.operands, ((0, middle), (middle, None))):
            a, b, c, d = (part if own is turned else _cut(own, *span) for own in factors)
            halves.append(a * b + c * d)
        return tensors.concat(halves, -1)

    return graph.rewritten(in_halves)


def _is_rotation(whole: Value) -> bool:
    are_sums = all(operands_of(part, scalars.ADD) or operands_of(part, scalars.SUBTRACT) for part in whole.operands)
    return are_sums and whole.producer is not None and whole.producer.primitive == Concat(whole.rank - 1)


def _turned_from(x: Value) -> Value | None:
    primitive = x.producer and x.producer.primitive
    if primitive != Concat(x.rank - 1) or len(x.operands) != 2:
        return None
    first, second = (part.operands[0] if part.made_by(scalars.NEGATE) else part for part in x.operands)
    are_slices = first.made_by(Slice) and second.made_by(Slice)
    return first.operands[0] if are_slices and first.operands[0] is second.operands[0] else None


def _cut(x: Value, start: int, stop: int | None) -> Value:
    return tensors.cut(x, -1, start, stop) if x.rank and x.shape[-1] > 1 else x
