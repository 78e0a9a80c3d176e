"""Expression trees as C on single elements. Floats of 16 bits are only stored: every step is computed in float32."""

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.ir import formulas, functions, scalars
from ...compiler.ir.dtypes import BOOL, FLOAT, FLOATS_OF_16_BITS, Number
from ...compiler.ir.scalars import ScalarOp
from ...compiler.ir.small_floats import rounded_to_bfloat
from ...compiler.passes.short_quantisers import bounded, quotient_by_reciprocal

# Approximations to begin with, which two more units of the last place do not harm.
_DIVIDING_QUICKLY = (formulas.sigmoid, formulas.hyperbolic_tangent, formulas.error_function)
# Rounds as a store would. It counts for nothing, since it often merges with a rounding that the reader needs anyway.
AS_STORED = ScalarOp("as_stored", lambda x: x, cost=0)
# NVIDIA's assembler overlaps a window's loads only if each term takes few steps, and this one is a single instruction.
LARGER = ScalarOp("larger", np.maximum, functions.maximum)
# A GPU may have an instruction for each of these. The macro takes the operands, and the call of the formula.
_MACROS = {
    formulas.exponential: "EXPONENTIAL",
    formulas.nearest: "NEAREST",
    rounded_to_bfloat: "NEAREST_BFLOAT",
    LARGER: "LARGER",
    bounded: "BOUNDED",
    quotient_by_reciprocal: "QUOTIENT_BY_RECIPROCAL",
}


def widened(dtype: np.dtype) -> np.dtype:
    return FLOAT if dtype in FLOATS_OF_16_BITS else dtype


def computed_type(dtype: np.dtype) -> str:
    return "flag" if dtype == BOOL else c_text.element_type(widened(dtype))


def literal(value: Number, dtype: np.dtype) -> str:
    return c_text.number(value, widened(dtype))


class ScalarFunctions(c_text.Functions):
    type_of, literal = staticmethod(computed_type), staticmethod(literal)
    _within: ScalarOp | None = None  # the formula that is being defined

    def _call(self, op: ScalarOp, given: list[np.dtype], dtype: np.dtype, parts: list[str]) -> str:
        if op is AS_STORED:
            return f"({c_text.element_type(dtype)}){parts[0]}"
        given, dtype = list(map(widened, given)), widened(dtype)
        if op is formulas.rounded_to_half and dtype == FLOAT:
            return f"(f16){parts[0]}"
        if op.formula:
            outer, self._within = self._within, op
            call = self._formula(op, given, parts)
            self._within = outer
            return f"{_MACROS[op]}({', '.join(parts)}, {call})" if op in _MACROS and dtype == FLOAT else call
        if op is scalars.DIVIDE and dtype == FLOAT:
            return f"{'quick_quotient' if self._within in _DIVIDING_QUICKLY else 'quotient_of'}({', '.join(parts)})"
        if op in c_text.INFIX:
            return f" {c_text.INFIX[op]} ".join(parts)
        templates = {
            scalars.SELECT: "{} ? {} : {}",
            scalars.CONVERT: "{}",
            scalars.MULTIPLY_ADD: "{} * {} + {}",  # clang fuses the two only within one statement
            scalars.NEGATE: "-{}",
            scalars.NOT: "!{}" if dtype == BOOL else "~{}",
            scalars.BITCAST: f"BITCAST({computed_type(dtype)}, {computed_type(given[0])}, {{}})",
            scalars.SQUARE_ROOT: f"__builtin_sqrt{'f' * (dtype == FLOAT)}({{}})",
        }
        return templates[op].format(*parts)
