"""The products with an activation that onnxruntime's optimiser writes."""

from collections.abc import Sequence
from typing import Any

from ..ir import tensors
from ..ir.dtypes import Unsupported
from ..ir.graph import Value
from . import products, unary, windows
from .registry import MICROSOFT, operator


def _activated(x: Value, name: str, parameters: Sequence[float] = (), **named: float) -> Value:
    if name.lower() not in unary.ACTIVATIONS:
        raise Unsupported(f"has the activation {name!r}")
    function, taken = unary.ACTIVATIONS[name.lower()]
    return function(x, **dict(zip(taken, parameters)), **{key: named[key] for key in taken if key in named})


@operator("FusedConv", domains=(MICROSOFT,))
def fused_conv(
    image: Value,
    weights: Value,
    bias: Value | None = None,
    addend: Value | None = None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Value:
    result = windows.conv(image, weights, bias, **attributes)
    return _activated(result + addend if addend else result, activation, activation_params)


@operator("NhwcConv", domains=(MICROSOFT,))
def channels_last_conv(image: Value, weights: Value, bias: Value | None = None, **attributes: Any) -> Value:
    """Its filters have their channels last too."""
    result = windows.conv(tensors.move_axis(image, -1, 1), tensors.move_axis(weights, -1, 1), bias, **attributes)
    return tensors.move_axis(result, 1, -1)


@operator("BiasAdd", domains=(MICROSOFT,))
def add_bias_and_skip(x: Value, bias: Value, skip: Value) -> Value:
    return x + bias + skip


@operator("FusedGemm", domains=(MICROSOFT,))
def fused_gemm(*operands: Value, activation: str = "", **attributes: Any) -> Value:
    settings: dict[str, Any] = {"alpha": 1.0, "beta": 1.0, "transA": 0, "transB": 0} | attributes
    given = {
        name: settings.pop(key) for name in ("alpha", "beta", "gamma") if (key := f"activation_{name}") in settings
    }
    return _activated(products.gemm(*operands, **settings), activation, **given)


def _arranged(x: Value, *, transposed: int, batch_inside: int) -> Value:
    if batch_inside:
        x = tensors.move_axis(x, 0, -2)
    return tensors.move_axis(x, -1, -2) if transposed and x.rank > 1 else x


@operator("FusedMatMul", "TransposeMatMul", domains=(MICROSOFT,))
def fused_matmul(
    left: Value,
    right: Value,
    *,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    product = tensors.matmul(
        _arranged(left, transposed=transA, batch_inside=transBatchA),
        _arranged(right, transposed=transB, batch_inside=transBatchB),
    )
    return product if alpha == 1 else product * alpha


@operator("GemmFastGelu", domains=(MICROSOFT,))
def product_with_gelu(left: Value, right: Value, bias: Value | None = None) -> Value:
    return unary.fast_gelu(tensors.matmul(left, right), bias)


@operator("BiasSplitGelu", domains=(MICROSOFT,), in_float32=True)
def gated_gelu(x: Value, bias: Value) -> Value:
    both, half = x + bias, x.shape[-1] // 2
    return tensors.cut(both, -1, 0, half) * unary.gelu(tensors.cut(both, -1, half))
