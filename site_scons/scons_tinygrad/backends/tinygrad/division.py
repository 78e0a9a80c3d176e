"""tinygrad divides by multiplying with a reciprocal, so that 41 / 41 is less than 1. Many GPUs do the same."""

import math
from collections.abc import Iterable

import numpy as np

from ...compiler.ir import formulas, primitives, scalars
from ...compiler.ir.formulas import absolute, as_bits
from ...compiler.ir.graph import Graph, Value
from ...compiler.ir.scalars import A
from . import clamps

_STEPS = (formulas.floor, formulas.nearest, formulas.nearest_quotient, formulas.float_remainder)
_WITH_EXACT_RECIPROCALS = 2.0 ** np.arange(-64, 64)


def _leading_half(x: A) -> A:
    """So few bits that the product of two is exact."""
    return (as_bits(x) & -(1 << np.finfo(x.dtype).nmant // 2 + 1)).bitcast(x.dtype)


@formulas.function(np.divide, cost=24)
def exact_quotient(dividend: A, divisor: A) -> A:
    """Exact if its type can hold it, and else within a hair of the nearest. The remainder corrects an estimate."""
    # Scaled so that neither the reciprocal nor the remainder overflows, or is flushed to zero.
    large = 2.0 ** (np.finfo(divisor.dtype).maxexp // 2 - 4)
    has_small = (absolute(dividend) < 1 / large) | (absolute(divisor) < 1 / large)
    scale = (absolute(divisor) > large).select(large**-0.5, has_small.select(divisor.like(large), 1))
    dividend, divisor = dividend * scale, divisor * scale
    reciprocal = 1 / divisor
    estimate = dividend * reciprocal
    short, leading = _leading_half(estimate), _leading_half(divisor)
    remainder = dividend - short * leading - short * (divisor - leading)
    is_ordinary = (absolute(remainder) < math.inf) & estimate.differs(0)
    return is_ordinary.select(short + remainder * reciprocal, estimate)


def needing_exactness(graph: Graph) -> set[Value]:
    """The divisions that a decision depends on, or that reach an output by no matrix product or convolution.

    The rest are lost in a sum's own rounding, and tinygrad may repeat them for each of its terms.
    """
    computed, readers = graph.computed(), graph.readers()
    decided = _upstream(computed, (value for value in computed if _decides(value, readers[value])))
    shown = _upstream(computed, graph.outputs.values(), stops=(primitives.Conv, primitives.MatMul))
    return set(filter(_is_inexact_division, decided | shown))


def _upstream(computed: list[Value], ends: Iterable[Value], stops: tuple[type, ...] = ()) -> set[Value]:
    found = set(ends)
    for value in reversed(computed):
        if value in found and not value.made_by(stops):
            found.update(value.operands)
    return found


def _decides(value: Value, readers: list[Value]) -> bool:
    """Whether an operand's last bit can make it jump. The comparison in a Relu makes nothing jump."""
    if value.dtype.kind == "f":
        return any(map(value.made_by, _STEPS))
    return not readers or not all(
        clamps.selects_an_extreme(reader, larger=True) or clamps.selects_an_extreme(reader, larger=False)
        for reader in readers
    )


def _is_inexact_division(value: Value) -> bool:
    if value.dtype.kind != "f" or not value.made_by(scalars.DIVIDE):
        return False
    divisor = value.operands[1]
    return divisor.data is None or not np.isin(divisor.array(), _WITH_EXACT_RECIPROCALS).all()
