"""Operators whose results are known at build time, or are their inputs."""

import math
from typing import Any

import numpy as np

from ..ir import tensors
from ..ir.dtypes import BOOL, FLOAT, INT64, Unsupported
from ..ir.graph import MAX_ELEMENTS, Value, constant
from .arithmetic import dtype_named
from .registry import operator


@operator("Constant")
def constant_of(**attribute: Any) -> Value:
    ((kind, value),) = attribute.items()
    if kind == "sparse_value":
        raise Unsupported("is sparse")
    return constant(value, FLOAT if "float" in kind else INT64 if "int" in kind else None)


@operator("ConstantOfShape", fixed=["shape"])
def filled(shape: list[int], *, value: np.ndarray | None = None) -> Value:
    return tensors.broadcast(constant(np.float32(0) if value is None else value.reshape(())), shape)


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return constant(x.shape[start:end], INT64)


@operator("Size")
def size_of(x: Value) -> Value:
    return constant(x.size, INT64)


@operator("EyeLike")
def eye_like(x: Value, *, k: int, dtype: int | None = None) -> Value:
    return constant(np.eye(*x.shape, k=k, dtype=dtype_named(dtype) if dtype else x.dtype))  # type: ignore[misc, call-overload]


@operator("Range")
def evenly_spaced(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    if any(value.data is None for value in (start, limit, delta)):
        raise Unsupported("has a length that depends on the model's inputs")
    first, end, step = (value.array().item() for value in (start, limit, delta))
    count = max(math.ceil((end - first) / step), 0)
    if count > MAX_ELEMENTS:
        raise ValueError(f"it would have {count} elements")
    return constant(first + np.arange(count) * step, start.dtype)


@operator("Identity", "OptionalGetElement")
def identity(x: Value) -> Value:
    return x


@operator("OptionalHasElement")
def is_given(x: Value | None = None) -> Value:
    return constant(x is not None, BOOL)


@operator("Dropout", fixed=["training_mode"])
def dropout(
    x: Value, ratio: Any = None, training_mode: bool = False, *, opset: int, seed: int = 0, is_test: int = 1
) -> tuple[Value, Value]:
    drops_nothing = isinstance(ratio, Value) and ratio.data is not None and not ratio.data.any()
    if training_mode and not drops_nothing:
        raise Unsupported("is in training mode, which is random")
    return x, tensors.full(x.shape, True, BOOL if opset >= 10 else x.dtype)
