"""Operators whose results are known at build time, or are their inputs."""

import math
from typing import Any

import numpy as np

from ..ir import checks, formulas, functions, integers, ragged, tensors
from ..ir.dtypes import BOOL, FLOAT, HALF, INT64, NotConstant, Unsupported
from ..ir.graph import MAX_ELEMENTS, Value, constant
from ..ir.ragged import Tensor
from .arithmetic import dtype_named
from .registry import operator

_FARTHEST = 1 << 62  # beyond any capacity, and short of an overflow


@operator("Constant")
def constant_of(**attribute: Any) -> Value:
    ((kind, value),) = attribute.items()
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
def evenly_spaced(start: Value, limit: Value, delta: Value, *, capacity: int | None) -> Tensor:
    known = [integers.simplified(value) for value in (start, limit, delta)]
    if any(value.data is None for value in known):
        return _range_from_data(known[0], known[1], known[2], capacity)
    first, end, step = (value.array().item() for value in known)
    count = max(math.ceil((end - first) / step), 0)
    if count > MAX_ELEMENTS:
        raise ValueError(f"it would have {count} elements")
    return constant(first + np.arange(count) * step, start.dtype)


def _range_from_data(start: Value, limit: Value, delta: Value, capacity: int | None) -> Tensor:
    if delta.data is None:
        raise NotConstant(delta)
    step, unknown = delta.array().item(), limit if limit.data is None else start
    if not step:
        raise ValueError("its step is zero")
    wide = INT64 if start.dtype.kind != "f" else FLOAT if start.dtype == HALF else start.dtype
    first, end = (tensors.reshape(x, ()).convert(wide) for x in (start, limit))
    if wide == INT64:
        span = integers.simplified(end - first if step > 0 else first - end)
        if integers.one(span).high > _FARTHEST:  # the ends may be so far apart that it has wrapped around
            checks.fail_if((span > 0).differs(end > first if step > 0 else first > end))
        count = span if abs(step) == 1 else (functions.clamp(span, 0, _FARTHEST) + (abs(step) - 1)) / abs(step)
    elif abs(math.frexp(step)[0]) == 0.5:
        count = _float_count(first, end, step)
    else:  # the quotient would round, and could then give another count than onnxruntime's
        raise NotConstant(unknown, f"takes a length from the model's inputs, and its step {step:g} is no power of two")
    count = ragged.within_capacity(count, capacity, unknown)
    if integers.one(count).low < 0:
        count = functions.at_least(count, 0)
    steps = constant(np.arange(ragged.most_of(count)) * step, wide)
    return ragged.of((first + steps).convert(start.dtype), {0: count})


def _float_count(first: Value, end: Value, step: float) -> Value:
    """Counts as in float64, which onnxruntime and a constant Range use, though not every device has that type."""
    span = end - first
    checks.fail_if(functions.is_nan(span))
    steps = functions.clamp(span / step, 0, _FARTHEST)
    count = -formulas.floor(-steps)
    if span.dtype == FLOAT:
        # Knuth's two-sum gives what the subtraction rounded away. It matters only where `steps` came out whole.
        taken = end - span
        lost = (end - (span + taken)) + (taken - first)
        count += (count.equals(steps) & (steps > 0) & (lost / step > steps * 2.0**-53)).convert(FLOAT)
    return functions.cast(count, INT64)


@operator("Identity", "Optional", "OptionalGetElement", takes_ragged=True)
def identity(x: Value | None = None) -> Value | None:
    return x


@operator("OptionalHasElement", takes_ragged=True)
def is_given(x: Value | None = None) -> Value:
    return constant(x is not None, BOOL)


@operator("Dropout", fixed=["training_mode"])
def dropout(
    x: Value, ratio: Value | float | None = None, training_mode: bool = False, *, opset: int, is_test: int = 1
) -> tuple[Value, Value]:
    """Before opset 7 it trains unless `is_test` is set. Before opset 12 the ratio is an attribute."""
    drops_nothing = ratio.data is not None and not ratio.data.any() if isinstance(ratio, Value) else ratio == 0
    if (training_mode or not is_test) and not drops_nothing:
        raise Unsupported("is in training mode, which is random", remedy="Export the model in evaluation mode.")
    return x, tensors.full(x.shape, True, BOOL if opset >= 10 else x.dtype)
