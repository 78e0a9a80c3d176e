"""Operators on numbers that are stored as small integers, with a scale and a zero point."""

from typing import Any

import numpy as np

from ..ir import dtypes, formulas, functions, tensors
from ..ir.dtypes import FLOAT, FLOATS_OF_8_BITS, HALF, INT8, INT32, UINT8, Unsupported
from ..ir.encoded import INT4, UINT4, Blocks, Dequantized
from ..ir.graph import Value, constant
from ..ir.primitives import Combiner
from . import windows
from .arithmetic import cast_to, declared_type, dtype_named
from .registry import MICROSOFT, operator


def laid_over(setting: Value, x: Value, axis: int = 1, block_size: int = 0) -> Value:
    """A scale or a zero point is one number, or one for each place along an axis, or one for each block along it."""
    if setting.size == 1:
        return tensors.reshape(setting, ())
    axis = tensors.axis_of(x, axis)
    if not block_size:
        return tensors.along(setting, axis, x.rank)
    repeated = tensors.repeat(setting, [block_size if other == axis else 1 for other in range(x.rank)], each=True)
    return tensors.cut(repeated, axis, 0, x.shape[axis])


def _saturated(levels: Value, zero: Value) -> Value:
    """As in onnxruntime, a NaN becomes the lowest level."""
    if zero.dtype.kind not in "iu" or zero.dtype.itemsize > 2:
        raise Unsupported(f"quantises to {zero.dtype}", remedy="Quantise the model to integers of 8 or 16 bits.")
    lowest, highest = dtypes.extremes(zero.dtype)
    shifted = levels + zero.convert(levels.dtype)
    return functions.at_most((shifted > lowest).select(shifted, lowest), highest).convert(INT32).convert(zero.dtype)


def centred(x: Value, zero: Value | None) -> Value:
    if "int" not in x.dtype.name:
        dtypes.require(x.dtype)
        raise Unsupported(f"dequantises {x.dtype}", remedy="Quantise the model to integers.")
    return x.convert(INT32) - zero.convert(INT32) if zero else x.convert(INT32)


@operator("QuantizeLinear", domains=("", MICROSOFT))
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Value:
    zero = zero or constant(0, declared_type(output_dtype) if output_dtype else UINT8)
    scale, dtype = laid_over(scale, x, axis, block_size), dtype_named(precision) if precision else FLOAT
    if dtype == HALF:
        # Like a Cast to half, this rounds even where halves are computed as floats.
        dividend, divisor = (formulas.rounded_to_half(operand.convert(FLOAT)) for operand in (x, scale))
        quotient = formulas.rounded_to_half(dividend / divisor)
    else:
        dividend, divisor = x.convert(dtype), scale.convert(dtype)
        quotient = None
    if zero.dtype == FLOAT:
        return cast_to(quotient or dividend / divisor, _float_type_of(zero), saturates=bool(saturate))
    levels = formulas.nearest(quotient) if quotient else formulas.nearest_quotient(dividend, divisor)
    return _saturated(levels, laid_over(zero, x, axis, block_size))


def _float_type_of(zero: Value) -> np.dtype:
    """Returns the type of a zero point that is a float of 8 bits. ONNX has it be 0."""
    if zero.data is None or zero.data.dtype not in FLOATS_OF_8_BITS or zero.array().any():
        raise Unsupported("has a float zero point that is not a constant 0 of 8 bits", remedy="Export it with one.")
    return zero.data.dtype


def _kept_encoded(x: Value, scale: Value, zero: Value | None, axis: int, block_size: int) -> Value | None:
    """Returns dequantised weights that stay small. Bytes with one scale for each filter do so as `Levels`."""
    if x.data is None or scale.data is None or (zero and zero.data is None) or x.rank < 2 or not x.size:
        return None
    axis = tensors.axis_of(x, axis) if scale.size > 1 else 0
    has_blocks = scale.size > 1 and block_size > 0
    is_float = x.small_type in FLOATS_OF_8_BITS
    is_small = is_float or x.dtype in (INT4, UINT4) or (x.dtype in (INT8, UINT8) and has_blocks)
    if not is_small or (x.rank > 2 and (has_blocks or axis or not is_float)):
        return None
    levels = x.data.reshape(len(x.data), -1)
    block = [1, 1] if has_blocks else list(levels.shape)
    if scale.size > 1:
        block[axis] = block_size or 1
    shape = tuple(-(-size // own) for size, own in zip(levels.shape, block))
    if has_blocks and any(own and own.shape != shape for own in (scale, zero)):
        raise ValueError(f"its blocks need scales and zero points of shape {shape}")
    scales = (scale.data if scale.data.itemsize == 2 else scale.convert(FLOAT).array()).reshape(shape)
    zeros = np.zeros((), levels.dtype) if not zero or zero.data is None else zero.data
    zeros = np.broadcast_to(zeros.reshape(shape if zeros.size > 1 else ()), shape)
    return tensors.reshape(Dequantized(Blocks(levels, scales, zeros, (block[0], block[1]))).value(), x.shape)


@operator("DequantizeLinear", domains=("", MICROSOFT))
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Value:
    dtype = dtype_named(output_dtype) if output_dtype else dtypes.require(scale.dtype)
    is_float = x.dtype == FLOAT or x.small_type is not None  # as a graph holds floats of 8 bits
    if zero and is_float:
        _float_type_of(zero)
    elif zero and zero.dtype != x.dtype and (block_size or x.dtype in (INT4, UINT4)):
        raise ValueError(f"its levels are {x.dtype} and its zero points {zero.dtype}")
    if kept := _kept_encoded(x, scale, zero, axis, block_size):
        return kept.convert(dtype)
    x = x.convert(INT8) if x.dtype in (INT4, UINT4) else x  # so that they can stay bytes
    levels = x if is_float else centred(x, zero and laid_over(zero, x, axis, block_size))
    return (levels.convert(FLOAT) * laid_over(scale, x, axis, block_size).convert(FLOAT)).convert(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize(x: Value) -> tuple[Value, Value, Value]:
    """The range always includes 0, and an input of zeros has a scale of 1."""
    low, high = (
        tensors.reshape(tensors.reduce(x, combiner, range(x.rank), may_drop_nan=True), ())
        for combiner in (Combiner.MINIMUM, Combiner.MAXIMUM)
    )
    low, high = functions.at_most(low, 0), functions.at_least(high, 0)
    scale = low.equals(high).select(1, (high - low) / 255)
    zero = _saturated(formulas.nearest_quotient(-low, scale), constant(0, UINT8))
    return quantize(x, scale, zero), scale, zero


def _by_row(setting: Value) -> Value:
    return laid_over(setting, tensors.reshape(setting, (-1, 1)), 0) if setting.rank <= 1 else setting


def by_column(setting: Value) -> Value:
    return tensors.reshape(setting, ()) if setting.size == 1 else setting


@operator("MatMulInteger")
def integer_matmul(left: Value, right: Value, left_zero: Value | None = None, right_zero: Value | None = None) -> Value:
    return tensors.matmul(
        centred(left, left_zero and _by_row(left_zero)), centred(right, right_zero and by_column(right_zero))
    )


@operator("ConvInteger")
def integer_conv(
    image: Value, weights: Value, image_zero: Value | None = None, weights_zero: Value | None = None, **attributes: Any
) -> Value:
    centred_weights = centred(weights, weights_zero and laid_over(weights_zero, weights, 0))
    return windows.conv(centred(image, image_zero and laid_over(image_zero, image)), centred_weights, **attributes)


def requantized(sums: Value, first_scale: Value, second_scale: Value, scale: Value, zero: Value) -> Value:
    factor = first_scale.convert(FLOAT) * second_scale.convert(FLOAT) / scale.convert(FLOAT)
    return _saturated(formulas.nearest(sums.convert(FLOAT) * factor), zero)


@operator("QLinearMatMul")
def quantized_matmul(
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    sums = integer_matmul(left, right, left_zero, right_zero)
    return requantized(sums, _by_row(left_scale), by_column(right_scale), _by_row(scale), _by_row(zero))


@operator("QLinearConv", domains=("", MICROSOFT))
def quantized_conv(
    image: Value,
    image_scale: Value,
    image_zero: Value,
    weights: Value,
    weights_scale: Value,
    weights_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **attributes: Any,
) -> Value:
    image = tensors.move_axis(image, -1, 1) if channels_last else image
    sums = integer_conv(image, weights, image_zero, weights_zero, bias=bias, **attributes)
    result = requantized(sums, *(laid_over(setting, sums) for setting in (image_scale, weights_scale, scale, zero)))
    return tensors.move_axis(result, 1, -1) if channels_last else result
