"""Operators on the matching elements of several tensors, and casts."""

import functools
import math
import operator as python
from collections.abc import Callable

import numpy as np
import onnx

from ..ir import dtypes, formulas, functions, small_floats, tensors
from ..ir.dtypes import BFLOAT, DOUBLE, FLOAT, HALF, INT64, SMALL_FLOATS
from ..ir.graph import Value, constant
from .registry import operator

_POWER_BITS = 6  # 2**64 overflows every integer


def divide(dividend: Value, divisor: Value) -> Value:
    return dividend / divisor if dividend.dtype.kind == "f" else functions.integer_quotient(dividend, divisor)


def _integer_power(base: Value, exponent: Value) -> Value:
    """By squaring. Past 63 only 0, 1 and -1 have a power that fits, and only the exponent's parity counts."""
    exponent = exponent.convert(INT64)
    bits = ((exponent < 0) | (exponent > 63)).select(exponent & 1 | 62, exponent)
    result, square = base.like(1), base
    for bit in range(_POWER_BITS):
        result, square = (bits & 1 << bit).differs(0).select(result * square, result), square * square
    is_unit = base.equals(1) | base.equals(-1) if base.dtype.kind == "i" else base.equals(1)
    return ((exponent < 0) & ~is_unit).select(0, result)


def power(base: Value, exponent: Value) -> Value:
    known = exponent.array().item() if exponent.data is not None and exponent.size == 1 else None
    if known in (1, 2, 3, 4):
        product = functools.reduce(python.mul, [base] * int(known))
        return tensors.broadcast(product, np.broadcast_shapes(base.shape, exponent.shape))
    if known == 0.5 and base.dtype.kind == "f":  # a root is exact for a square
        root = base.equals(-math.inf).select(math.inf, functions.square_root(base))
        return tensors.broadcast(root, np.broadcast_shapes(base.shape, exponent.shape))
    if base.dtype.kind != "f" and exponent.dtype.kind != "f":
        return _integer_power(base, exponent)
    wide = DOUBLE if DOUBLE in (base.dtype, exponent.dtype) else FLOAT
    result = formulas.power(base.convert(wide), exponent.convert(wide))
    if base.dtype.kind == "f":
        return result.convert(base.dtype)
    is_whole = formulas.floor(exponent).equals(exponent) & base.differs(0)
    return is_whole.select(_integer_power(base, functions.cast(exponent, INT64)), functions.cast(result, base.dtype))


def _define_binary(name: str, combine: Callable[[Value, Value], Value]) -> None:
    @operator(name)
    def definition(first: Value, second: Value, *, broadcast: int = 0, axis: int | None = None) -> Value:
        """Before opset 7 the second operand may be aligned at `axis`, and not at the end."""
        if broadcast and axis is not None and second.rank:
            trailing = first.rank - second.rank - tensors.axis_of(first, axis)
            second = tensors.reshape(second, (*second.shape, *[1] * trailing))
        return combine(first, second)


for _name, _combine in {
    "Add": python.add,
    "Sub": python.sub,
    "Mul": python.mul,
    "Div": divide,
    "Pow": power,
    "Less": python.lt,
    "LessOrEqual": python.le,
    "Greater": python.gt,
    "GreaterOrEqual": python.ge,
    "Equal": Value.equals,
    **dict.fromkeys(("And", "BitwiseAnd"), python.and_),
    **dict.fromkeys(("Or", "BitwiseOr"), python.or_),
    **dict.fromkeys(("Xor", "BitwiseXor"), python.xor),
}.items():
    _define_binary(_name, _combine)  # type: ignore[arg-type]


@operator("Mod")
def modulo(dividend: Value, divisor: Value, *, fmod: int) -> Value:
    """The result has the dividend's sign with `fmod`, and else the divisor's."""
    is_float = dividend.dtype.kind == "f"
    rest = formulas.float_remainder(dividend, divisor) if is_float else functions.integer_remainder(dividend, divisor)
    if fmod or dividend.dtype.kind == "u":
        return rest
    if not is_float and divisor.data is not None and (divisor.data > 0).all():
        return (rest < 0).select(rest + divisor, rest)
    return (rest.differs(0) & ((rest < 0) ^ (divisor < 0))).select(rest + divisor, rest)


@operator("BitShift")
def bit_shift(x: Value, count: Value, *, direction: str) -> Value:
    width = dtypes.bits(x.dtype)
    is_too_far = (count >= width) | (count < 0)
    near = is_too_far.select(width - 1, count)
    if direction == "LEFT":
        return is_too_far.select(0, x << near)
    return is_too_far.select(x >> near >> 1, x >> near)


@operator("Where")
def where(condition: Value, if_true: Value, if_false: Value) -> Value:
    return condition.select(if_true, if_false)


@operator("Sum")
def sum_of(*terms: Value) -> Value:
    return functools.reduce(python.add, terms)


@operator("Mean", in_float32=True)
def mean_of(*terms: Value) -> Value:
    return sum_of(*terms) / len(terms)


@operator("Max")
def largest(*candidates: Value) -> Value:
    return functools.reduce(functions.maximum, candidates)


@operator("Min")
def least(*candidates: Value) -> Value:
    return functools.reduce(functions.minimum, candidates)


def declared_type(code: int | str) -> np.dtype:
    number = onnx.TensorProto.DataType.Value(code) if isinstance(code, str) else code
    return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(number))


def dtype_named(code: int | str) -> np.dtype:
    """Returns the type in which a graph computes one of ONNX's."""
    return FLOAT if declared_type(code) == BFLOAT else dtypes.require(declared_type(code))


def cast_to(x: Value, dtype: np.dtype, *, saturates: bool = True) -> Value:
    dtypes.require(x.dtype)
    if dtype in SMALL_FLOATS:
        rounded = small_floats.rounded(x.convert(FLOAT), dtype, saturates=saturates)
        return rounded if rounded.data is None else constant(rounded.array().astype(dtype))
    if dtype == HALF and x.dtype != HALF and x.dtype.itemsize > 1 and x.data is None:
        # Stated apart from the change of type, so that it still rounds where halves are computed as floats.
        x = formulas.rounded_to_half(x if x.dtype.kind == "f" else x.convert(FLOAT)).convert(FLOAT)
    return functions.cast(x, dtypes.require(dtype))


@operator("Cast")
def cast(x: Value, *, to: int | str, saturate: int = 1) -> Value:
    return cast_to(x, declared_type(to), saturates=bool(saturate))


@operator("CastLike")
def cast_like(x: Value, other: Value, *, saturate: int = 1) -> Value:
    """The importer has made a Cast of each one to a small float whose type ONNX can infer."""
    return cast_to(x, other.dtype, saturates=bool(saturate))
