"""Prints types, numbers and the graph's elementwise expressions as C on vectors, with a variable for each step."""

import copy
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from ..ir import dtypes, formulas, scalars
from ..ir.dtypes import BOOL, Number
from ..ir.expression import Call, Entry, Expression, Literal, Operand, formula_of
from ..ir.scalars import ScalarOp
from . import expr
from .expr import Expr

TYPES = Path(__file__).with_name("types.h").read_text(encoding="utf-8")
INFIX = {
    scalars.ADD: "+",
    scalars.SUBTRACT: "-",
    scalars.MULTIPLY: "*",
    scalars.DIVIDE: "/",
    scalars.REMAINDER: "%",
    scalars.LESS: "<",
    scalars.LESS_OR_EQUAL: "<=",
    scalars.NOT_EQUAL: "!=",
    scalars.AND: "&",
    scalars.OR: "|",
    scalars.XOR: "^",
    scalars.SHIFT_LEFT: "<<",
    scalars.SHIFT_RIGHT: ">>",
}
# The functions that each formula needs, by name. Most of a model's kernels repeat the same few activations.
_printed_formulas: dict[tuple[object, ...], dict[str, str]] = {}


def with_sizes(path: Path, sizes: Mapping[str, object]) -> str:
    """Returns the text of a header, after a `#define` for each of its parameters."""
    return "".join(f"#define {name} {size}\n" for name, size in sizes.items()) + path.read_text(encoding="utf-8")


@functools.cache
def element_type(dtype: np.dtype) -> str:
    return {BOOL: "u8", dtypes.BFLOAT: "bf16"}.get(dtype) or f"{dtype.kind}{dtypes.bits(dtype)}"


def vector_type(dtype: np.dtype) -> str:
    return "mask" if dtype == BOOL else f"v{element_type(dtype)}"


def number(value: Number, dtype: np.dtype) -> str:
    """Returns a C literal of the type that such an element has in memory."""
    if dtype.kind != "f":
        return (
            f"({element_type(dtype)}){int(value) % (1 << 64):#x}ul"
            if abs(value) >= 1 << 31
            else f"({element_type(dtype)}){int(value)}"
        )
    with np.errstate(over="ignore"):
        real = float(np.array(value, dtype))
    # Some GPUs have no float64, even for a literal.
    text = f"{real!r}{'f' * (dtype != dtypes.DOUBLE)}" if math.isfinite(real) else repr(real).upper()
    text = text.replace("INF", "INFINITY")
    return f"({element_type(dtype)}){text}"


def splat(value: Number, dtype: np.dtype) -> str:
    return f"(mask){-int(value)}" if dtype == BOOL else f"({vector_type(dtype)}){number(value, dtype)}"


def select(dtype: np.dtype, condition: str, if_true: str, if_false: str) -> str:
    bits = "mask" if dtype == BOOL else vector_type(dtypes.signed_like(dtype))
    return f"SELECT({vector_type(dtype)}, {bits}, {condition}, {if_true}, {if_false})"


def from_memory(vector: Expr, stored: np.dtype, dtype: np.dtype) -> Expr:
    """Converts a vector that was loaded as `stored` to the form in which a kernel computes with `dtype`."""
    if dtype == BOOL:
        return expr.Call("CONVERT", "mask", vector.differs(0))
    return vector if stored == dtype else expr.Call("CONVERT", vector_type(dtype), vector)


def to_memory(vector: Expr, dtype: np.dtype) -> Expr:
    return expr.Call("CONVERT", "vu8", vector & 1) if dtype == BOOL else vector


class Functions:
    """Collects a kernel's inline functions: those for its expressions, and for the formulas that they call."""

    type_of, literal = staticmethod(vector_type), staticmethod(splat)

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def __str__(self) -> str:
        return "\n".join(self._texts.values())

    def define(
        self,
        name: str,
        parameters: Sequence[str],
        expression: Expression,
        entry: Callable[[Entry, str], str] | None = None,
    ) -> str:
        """Adds a function that computes an expression, and returns its name.

        `parameters` declares x0, x1 and so on. `entry` prints a table look-up, given the variable with its indices.
        """
        lines: list[str] = []

        def visit(step: Expression, parts: list[str]) -> str:
            if isinstance(step, Operand):
                return f"x{step.place}"
            if isinstance(step, Literal):
                return self.literal(step.number, step.dtype)
            if isinstance(step, Entry):
                assert entry is not None
                label, text = "entry", entry(step, parts[0])
            else:
                assert isinstance(step, Call)
                label, text = step.op.name, self._call(step.op, [part.dtype for part in step.parts], step.dtype, parts)
            lines.append(f"    {self.type_of(step.dtype)} {label}_{len(lines)} = {text};")
            return f"{label}_{len(lines) - 1}"

        result = expression.fold(visit)
        header = f"INLINE {self.type_of(expression.dtype)} {name}({', '.join(parameters) or 'void'}) {{"
        self._texts[name] = "\n".join([header, *lines, f"    return {result};", "}"])
        return name

    def _formula(self, op: ScalarOp, given: list[np.dtype], parts: list[str]) -> str:
        name, key = f"{op.name}_{element_type(given[0])}", (type(self), op, *given)
        if key not in _printed_formulas:
            alone = copy.copy(self)
            alone._texts = {}
            parameters = [f"{self.type_of(kind)} x{place}" for place, kind in enumerate(given)]
            alone.define(name, parameters, formula_of(op, tuple(given)))
            _printed_formulas[key] = alone._texts
        for function, text in _printed_formulas[key].items():
            self._texts.setdefault(function, text)
        return f"{name}({', '.join(parts)})"

    def _call(self, op: ScalarOp, given: list[np.dtype], dtype: np.dtype, parts: list[str]) -> str:
        vector = vector_type(dtype)
        if op.formula:
            call = self._formula(op, given, parts)
            return f"NEAREST({parts[0]}, {call})" if op is formulas.nearest else call
        if op in INFIX:
            text = f"{parts[0]} {INFIX[op]} {parts[1]}"
            return f"CONVERT(mask, {text})" if op.gives_bool else text
        if op is scalars.SELECT:
            return select(dtype, *parts)
        if op is scalars.CONVERT:
            return f"CONVERT({vector}, {'-' * (given[0] == BOOL)}{parts[0]})"
        templates = {
            scalars.MULTIPLY_ADD: "{} * {} + {}",  # clang fuses the two only within one statement
            scalars.NEGATE: "-{}",
            scalars.NOT: "~{}",
            scalars.BITCAST: f"({vector}){{}}",
            scalars.SQUARE_ROOT: f"SQUARE_ROOT(__builtin_sqrt{'f' * (dtype == dtypes.FLOAT)}, {{}})",
        }
        return templates[op].format(*parts)
