"""What onnxruntime's quantiser writes. Each quantised tensor comes with its scale and its zero point."""

import math
import operator as python
from collections.abc import Callable, Sequence
from typing import Any

from ..ir import formulas, primitives, tensors
from ..ir.dtypes import FLOAT
from ..ir.graph import Value, constant
from ..ir.primitives import Combiner
from . import reductions, unary, windows
from .quantization import (
    by_column,
    centred,
    dequantize,
    dynamic_quantize,
    integer_matmul,
    laid_over,
    quantize,
    requantized,
)
from .registry import MICROSOFT, operator


def _quantized_like(operand: Value, real: Value, scale: Value, zero: Value | None = None) -> Value:
    return quantize(real, scale, zero or constant(0, operand.dtype))


def _define_binary(name: str, combine: Callable[[Value, Value], Value]) -> None:
    @operator(name, domains=(MICROSOFT,))
    def definition(*inputs: Value) -> Value:
        return _quantized_like(inputs[0], combine(dequantize(*inputs[:3]), dequantize(*inputs[3:6])), *inputs[6:])


def _define_unary(name: str, function: Callable[..., Value]) -> None:
    @operator(name, domains=(MICROSOFT,))
    def definition(*inputs: Value, **attributes: Any) -> Value:
        return _quantized_like(inputs[0], function(dequantize(*inputs[:3]), **attributes), *inputs[3:])


def _softmax(x: Value, *, opset: int, axis: int = -1) -> Value:
    """Its attribute `opset` is that of the Softmax which it replaced."""
    return reductions.along_axes(reductions.softmax, x, axis, opset)


def _with_channels_last(pool: Callable[[Value], Value], image: Value) -> Value:
    return tensors.move_axis(pool(tensors.move_axis(image, -1, 1)), 1, -1)


def _average_pool(image: Value, *, channels_last: int = 0, **attributes: Any) -> Value:
    def pool(x: Value) -> Value:
        if not attributes.get("count_include_pad"):
            return windows.average_pool(x, **attributes)
        # This operator is onnxruntime's own. Unlike AveragePool, it counts taps that `ceil_mode` puts past the margin.
        size = attributes["kernel_shape"]
        placement = {
            name: value for name, value in attributes.items() if name not in ("kernel_shape", "count_include_pad")
        }
        window = windows.Placement(**placement).window(x, size)
        return primitives.Pool(Combiner.SUM, window)(x) * (1 / math.prod(size))

    return _with_channels_last(pool, image) if channels_last else pool(image)


_define_binary("QLinearAdd", python.add)
_define_binary("QLinearMul", python.mul)
_define_unary("QLinearSigmoid", formulas.sigmoid)
_define_unary("QLinearLeakyRelu", unary.leaky_relu)
_define_unary("QLinearSoftmax", _softmax)
_define_unary("QLinearAveragePool", _average_pool)


@operator("NhwcMaxPool", domains=(MICROSOFT,))
def max_pool_of_channels_last(image: Value, **attributes: Any) -> Value:
    return _with_channels_last(lambda x: windows.max_pool(x, outputs=1, **attributes)[0], image)


@operator("QLinearConcat", domains=(MICROSOFT,))
def quantized_concat(scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = (dequantize(*inputs[first : first + 3]) for first in range(0, len(inputs), 3))
    return tensors.concat([quantize(part, scale, zero) for part in parts], axis)


@operator("QLinearWhere", domains=(MICROSOFT,))
def quantized_where(condition: Value, *inputs: Value) -> Value:
    return _quantized_like(inputs[0], condition.select(dequantize(*inputs[:3]), dequantize(*inputs[3:6])), *inputs[6:])


def _mean(
    x: Value, axes: Sequence[int], x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None
) -> Value:
    sums = tensors.total(centred(x, x_zero and laid_over(x_zero, x)), axes)  # exact, so that ties stay ties
    count = math.prod(x.shape[axis] for axis in axes)
    return requantized(sums, x_scale, constant(1, FLOAT), scale * count, zero or constant(0, x.dtype))


@operator("QLinearGlobalAveragePool", domains=(MICROSOFT,))
def quantized_global_average_pool(image: Value, *settings: Value, channels_last: int = 0) -> Value:
    return _mean(image, range(1, image.rank - 1) if channels_last else range(2, image.rank), *settings)


@operator("QLinearReduceMean", domains=(MICROSOFT,))
def quantized_mean(
    x: Value,
    x_scale: Value,
    x_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
    *,
    axes: Sequence[int],
    keepdims: int,
) -> Value:
    axes = [tensors.axis_of(x, axis) for axis in axes]
    means = _mean(x, axes, x_scale, x_zero, scale, zero)
    return tensors.reshape(means, (size for axis, size in enumerate(means.shape) if keepdims or axis not in axes))


@operator("QGemm", domains=(MICROSOFT,))
def quantized_gemm(
    left: Value,
    left_scale: Value,
    left_zero: Value,
    right: Value,
    right_scale: Value,
    right_zero: Value,
    bias: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    """With no scale, the result is a float."""
    left, right = (tensors.transpose(x, (1, 0)) if flag else x for x, flag in ((left, transA), (right, transB)))
    sums = integer_matmul(left, right, left_zero, right_zero)
    sums, factor = sums + bias if bias else sums, by_column(left_scale) * alpha
    if scale is None:
        return sums.convert(FLOAT) * (factor * by_column(right_scale))
    return requantized(
        sums, factor, by_column(right_scale), by_column(scale), by_column(zero or constant(0, left.dtype))
    )


@operator("MatMulIntegerToFloat", domains=(MICROSOFT,))
def integer_matmul_to_float(
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    left_zero: Value | None = None,
    right_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    factor = by_column(left_scale).convert(FLOAT) * by_column(right_scale).convert(FLOAT)
    real = (integer_matmul(left, right, left_zero, right_zero).convert(FLOAT) * factor).convert(left_scale.dtype)
    return real + bias if bias else real


@operator("DynamicQuantizeMatMul", domains=(MICROSOFT,))
def dynamic_matmul(
    left: Value, right: Value, right_scale: Value, right_zero: Value | None = None, bias: Value | None = None
) -> Value:
    levels, scale, zero = dynamic_quantize(left)
    return integer_matmul_to_float(levels, right, scale, right_scale, zero, right_zero, bias)
