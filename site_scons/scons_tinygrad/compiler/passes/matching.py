"""Small steps from which the passes for transformers recognise what an exporter has spelt out."""

from ..ir import formulas, scalars
from ..ir.combiner import Combiner
from ..ir.dtypes import FLOATS_OF_16_OR_32_BITS
from ..ir.graph import Value
from ..ir.primitives import Reduce
from ..ir.scalars import ScalarOp
from ..ir.small_floats import rounded_to_bfloat


def is_conversion(x: Value) -> bool:
    """Returns whether a value is another float, perhaps rounded."""
    converts = any(map(x.made_by, (scalars.CONVERT, formulas.rounded_to_half, rounded_to_bfloat)))
    return converts and {x.dtype, x.operands[0].dtype} <= {*FLOATS_OF_16_OR_32_BITS}


def unconverted(x: Value) -> Value:
    while is_conversion(x):
        x = x.operands[0]
    return x


def operands_of(x: Value, op: ScalarOp) -> list[Value]:
    """Returns nothing unless the value is made by this operation. Conversions are passed over."""
    x = unconverted(x)
    return [unconverted(operand) for operand in x.operands] if x.made_by(op) else []


def number_in(x: Value) -> float | None:
    return float(x.array().item()) if x.data is not None and x.size == 1 else None


def with_constant(x: Value, op: ScalarOp) -> tuple[Value, Value] | None:
    """Returns the two operands of an operation, if one of them is a constant. That one comes second."""
    parts = operands_of(x, op)
    if op in (scalars.ADD, scalars.MULTIPLY):
        parts.sort(key=lambda part: part.data is not None)
    return (parts[0], parts[1]) if parts and parts[1].data is not None and parts[0].shape == x.shape else None


def quotient_in(x: Value) -> tuple[Value, Value] | None:
    """Returns the dividend and the divisor of a division, or of a multiplication by a reciprocal."""
    if parts := operands_of(x, scalars.DIVIDE):
        return parts[0], parts[1]
    parts = operands_of(x, scalars.MULTIPLY)
    for dividend, factor in zip(parts, parts[::-1]):
        if (inverse := operands_of(factor, scalars.DIVIDE)) and number_in(inverse[0]) == 1:
            return dividend, inverse[1]
    return None


def terms_of(x: Value, combiner: Combiner) -> Value | None:
    """Returns what was reduced along its last axis to make a value."""
    x = unconverted(x)
    reduce = x.producer and x.producer.primitive
    is_of_rows = isinstance(reduce, Reduce) and reduce.combiner is combiner and reduce.axes == (x.rank - 1,)
    return unconverted(x.operands[0]) if is_of_rows else None
