"""Scalar operations on Tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...compiler.ir import formulas, scalars
from ...compiler.ir.dtypes import FLOAT, HALF
from ...compiler.ir.expression import Call, Expression, Literal, Operand, formula_of
from ...compiler.ir.scalars import ScalarOp
from . import documented
from .division import exact_quotient


def _divide(dividend: Any, divisor: Any) -> Any:
    return dividend / divisor if dividend.is_floating_point() else dividend.div(divisor, rounding_mode="trunc")


def _nearest(x: Any) -> Any:
    below = x.floor()
    is_odd = (below * 0.5).floor() * 2 != below
    return ((x - below > 0.5) | ((x - below == 0.5) & is_odd)).where(below + 1, below)


def at_most(x: Any, bound: Any) -> Any:
    """In the form that tinygrad makes a maximum of. It takes a selection for a mask, and tiles a kernel for that."""
    return -(-x < -bound).where(-bound, -x)


_DIRECT: dict[ScalarOp, Callable[..., Any]] = {
    scalars.ADD: operator.add,
    scalars.SUBTRACT: operator.sub,
    scalars.MULTIPLY: operator.mul,
    scalars.MULTIPLY_ADD: lambda first, second, addend: first * second + addend,
    scalars.DIVIDE: _divide,
    scalars.REMAINDER: lambda dividend, divisor: dividend - _divide(dividend, divisor) * divisor,
    scalars.NEGATE: operator.neg,
    scalars.SQUARE_ROOT: lambda x: (x < 0).where(np.nan, x.sqrt()),  # LLVM's estimate of it makes -inf inf
    scalars.LESS: operator.lt,
    # tinygrad's own is "not greater", which a NaN passes.
    scalars.LESS_OR_EQUAL: lambda a, b: (a < b) | (a == b) if a.is_floating_point() else a <= b,
    scalars.NOT_EQUAL: operator.ne,
    scalars.AND: operator.and_,
    scalars.OR: operator.or_,
    scalars.XOR: operator.xor,
    scalars.NOT: operator.invert,
    scalars.SHIFT_LEFT: documented.shift_left,
    scalars.SHIFT_RIGHT: documented.shift_right,
    scalars.SELECT: lambda condition, if_true, if_false: condition.where(if_true, if_false),
    # A GPU has instructions for the first three. The formulas of the others need their order kept.
    formulas.exponential: lambda x: x.exp(),
    formulas.logarithm: lambda x: x.log(),
    formulas.sigmoid: lambda x: x.sigmoid(),
    formulas.floor: lambda x: x.floor(),
    formulas.nearest: _nearest,
}


def apply(op: ScalarOp, operands: Sequence[Any], given: Sequence[np.dtype], dtype: np.dtype, device: str) -> Any:
    if op is scalars.CONVERT and given[0].kind == "b" and dtype.kind in "iu":
        # tinygrad 0.14 drops the cast of a flag that is used as an index, and then fails on it.
        return operands[0].where(documented.number(1, dtype, device), documented.number(0, dtype, device))
    if op is scalars.CONVERT:
        return operands[0].cast(documented.dtype_for(dtype))
    if op is scalars.BITCAST:
        return operands[0].bitcast(documented.dtype_for(dtype))
    if (op.formula or op is scalars.DIVIDE) and dtype == HALF:  # a small half has no reciprocal among halves
        return apply(op, [x.float() for x in operands], [FLOAT] * len(given), FLOAT, device).half()
    if op is formulas.nearest_quotient:
        return _nearest(apply(exact_quotient, operands, given, dtype, device))
    if op is exact_quotient:
        # tinygrad gives a kernel to each operand of a step that is broadcast, so no step with several may be.
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        return _by_formula(op, [x.expand(shape) for x in operands], given, device) * 1
    return _DIRECT[op](*operands) if op in _DIRECT else _by_formula(op, operands, given, device)


def _by_formula(op: ScalarOp, operands: Sequence[Any], given: Sequence[np.dtype], device: str) -> Any:
    def visit(step: Expression, parts: list[Any]) -> Any:
        if isinstance(step, Operand):
            return operands[step.place]
        if isinstance(step, Literal):
            return documented.number(step.number, step.dtype, device)
        assert isinstance(step, Call)
        return apply(step.op, parts, [part.dtype for part in step.parts], step.dtype, device)

    return formula_of(op, tuple(given)).fold(visit)
