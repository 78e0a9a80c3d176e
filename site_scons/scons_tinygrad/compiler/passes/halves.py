"""Computes in float32 what the model computes in halves. Weights stay stored as they are."""

from dataclasses import replace

from ..ir import formulas, scalars
from ..ir.dtypes import FLOAT, HALF
from ..ir.graph import Elementwise, Graph, Value


def widen_halves(graph: Graph) -> Graph:
    def widened(value: Value, operands: list[Value]) -> Value | None:
        primitive = value.producer and value.producer.primitive
        if not isinstance(primitive, Elementwise):
            return None
        dtype = FLOAT if value.dtype == HALF else value.dtype
        return (
            operands[0].convert(dtype)
            if primitive.op is scalars.CONVERT
            else Elementwise(primitive.op, dtype)(*operands)
        )

    return graph.rewritten(widened, lambda leaf: replace(leaf, dtype=FLOAT) if leaf.dtype == HALF else leaf)


def round_natively(graph: Graph) -> Graph:
    """Where halves are kept, converting a float32 to one rounds it, and needs no formula first."""

    def direct(value: Value, operands: list[Value]) -> Value | None:
        is_rounded = (
            value.dtype == HALF and value.made_by(scalars.CONVERT) and operands[0].made_by(formulas.rounded_to_half)
        )
        return operands[0].operands[0].convert(HALF) if is_rounded else None

    return graph.rewritten(direct)
