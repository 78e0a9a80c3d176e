"""bfloat16 and the floats of 8 bits. A graph computes with them as float32, and only its constants are stored so."""

import math
from typing import Any

import ml_dtypes
import numpy as np

from . import dtypes, formulas, functions
from .dtypes import BFLOAT, FLOAT, INT32
from .scalars import A

_MANTISSA_BITS, _BIAS, _SIGN_OF_A_BYTE = 23, 127, 0x80


def _limits(dtype: np.dtype) -> Any:
    return ml_dtypes.finfo(dtype)


def _has_infinity(dtype: np.dtype) -> bool:
    return "fn" not in dtype.name


def _has_one_zero(dtype: np.dtype) -> bool:
    """Such a type gives the bits of -0 to its only NaN."""
    return dtype.name.endswith("uz")


def rounded(x: A, dtype: np.dtype, *, saturates: bool) -> A:
    """Rounds a float32 to the nearest number of a small type, with ties to even. The result is still a float32."""
    return rounded_to_bfloat(x) if dtype == BFLOAT else _rounded(x, dtype, saturates=saturates)


@formulas.function(lambda x: x.astype(BFLOAT), cost=8)
def rounded_to_bfloat(x: A) -> A:
    """It is one operation, so that the passes for transformers can see through it."""
    return _rounded(x, BFLOAT, saturates=False)


def _rounded(x: A, dtype: np.dtype, *, saturates: bool) -> A:
    limits, size = _limits(dtype), formulas.absolute(x)
    bits, spare = formulas.as_bits(size), _MANTISSA_BITS - limits.nmant
    # Without its payload, a NaN cannot overflow the sum.
    bits = functions.at_most(bits, 0xFF << _MANTISSA_BITS)
    nearest = (bits + (bits >> spare & 1) + ((1 << spare - 1) - 1) & -(1 << spare)).bitcast(FLOAT)
    if dtype != BFLOAT:  # which has the exponents of a float32
        tiniest, largest = float(limits.smallest_subnormal), float(limits.max)
        nearest = (size < float(limits.tiny)).select(formulas.nearest(size * (1 / tiniest)) * tiniest, nearest)
        too_large = largest if saturates else math.inf if _has_infinity(dtype) else math.nan
        nearest = (nearest > largest).select(too_large, nearest)
    signed = functions.is_nan(x).select(x, formulas.with_sign(nearest, x))
    return signed.equals(0).select(0, signed) if _has_one_zero(dtype) else signed


def as_stored(array: np.ndarray) -> np.ndarray:
    """Returns small floats as the unsigned integers that kernels load, and any other array as it is."""
    return array.view(dtypes.unsigned_like(array.dtype)) if array.dtype in dtypes.SMALL_FLOATS else array


def widened(stored: A, dtype: np.dtype) -> A:
    """Returns the float32 that an element of an array of `dtype` stands for, given that element `as_stored`."""
    if dtype not in dtypes.SMALL_FLOATS:
        return stored.convert(FLOAT)
    bits = stored.convert(dtypes.UINT32)
    if dtype == BFLOAT:
        return (bits << 16).bitcast(FLOAT)
    limits, size = _limits(dtype), (bits & _SIGN_OF_A_BYTE - 1).convert(INT32)
    rebiased = (size << _MANTISSA_BITS - limits.nmant) + (_BIAS - 1 + limits.minexp << _MANTISSA_BITS)
    # No step makes a subnormal float32, which a device may flush, or take long over.
    subnormal = size.convert(FLOAT) * float(limits.smallest_subnormal)
    number = (size < 1 << limits.nmant).select(subnormal, rebiased.bitcast(FLOAT))
    if _has_one_zero(dtype):
        number = bits.equals(_SIGN_OF_A_BYTE).select(math.nan, number)
    else:
        beyond = int(as_stored(np.array(limits.max, dtype))) + 1
        special = size.equals(beyond).select(number.like(math.inf), math.nan) if _has_infinity(dtype) else math.nan
        number = (size < beyond).select(number, special)
    return (number.bitcast(dtypes.UINT32) | (bits & _SIGN_OF_A_BYTE) << 24).bitcast(FLOAT)
