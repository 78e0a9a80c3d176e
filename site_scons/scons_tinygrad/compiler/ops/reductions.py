"""Operators that combine or rank the elements along axes."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..ir import dtypes, functions, primitives, tensors
from ..ir.dtypes import FLOAT, HALF, INT64
from ..ir.formulas import absolute, as_bits, exponential, logarithm, logarithm_of_one_plus
from ..ir.graph import Value
from ..ir.primitives import Combiner
from ..ir.tensors import axis_of, total
from .indexing import gather_elements
from .registry import operator
from .unary import size_of

Axes = Sequence[int]


def _real(x: Value) -> Value:
    return x if x.dtype.kind == "f" else x.convert(FLOAT)


def _peak(x: Value, axes: Axes) -> Value:
    """To shift by before an exponential, which then passes any NaN on."""
    return tensors.reduce(x, Combiner.MAXIMUM, axes, may_drop_nan=True)


def _log_sum_exp(x: Value, axes: Axes) -> Value:
    peak = _peak(_real(x), axes)
    shift = functions.is_infinite(peak).select(0, peak)
    return logarithm(total(exponential(_real(x) - shift), axes)) + shift


def _define_reduction(name: str, reduce: Callable[[Value, Axes], Value], *, in_float32: bool = True) -> None:
    @operator(name, fixed=["axes"], in_float32=in_float32)
    def definition(x: Value, axes: Axes | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        named = [axis_of(x, axis) for axis in np.ravel(axes)] if axes is not None else []
        reduced = named or ([] if noop_with_empty_axes else list(range(x.rank)))
        result = functions.cast(reduce(x, reduced), x.dtype)
        return tensors.reshape(
            result, (size for axis, size in enumerate(result.shape) if keepdims or axis not in reduced)
        )


_define_reduction("ReduceSum", total)
_define_reduction("ReduceMean", tensors.mean)
_define_reduction("ReduceProd", lambda x, axes: tensors.reduce(x, Combiner.PRODUCT, axes))
_define_reduction("ReduceMax", lambda x, axes: tensors.reduce(x, Combiner.MAXIMUM, axes), in_float32=False)
_define_reduction("ReduceMin", lambda x, axes: tensors.reduce(x, Combiner.MINIMUM, axes), in_float32=False)
_define_reduction("ReduceSumSquare", lambda x, axes: total(x * x, axes))
_define_reduction("ReduceL1", lambda x, axes: total(size_of(x), axes))
_define_reduction("ReduceL2", lambda x, axes: functions.square_root(_real(total(x * x, axes))))
_define_reduction("ReduceLogSum", lambda x, axes: logarithm(_real(total(x, axes))))
_define_reduction("ReduceLogSumExp", _log_sum_exp)


def sort_keys(x: Value) -> Value:
    """Integers in the order of the values. The two zeros are equal, and a NaN is above infinity."""
    if x.dtype.kind != "f":
        return x
    x = x.convert(FLOAT) if x.dtype == HALF else x
    sizes = as_bits(absolute(x))
    return functions.is_nan(x).select(dtypes.extremes(sizes.dtype)[1], (x < 0).select(-sizes, sizes))


def place_of_best(x: Value, axis: int, combiner: Combiner, *, last: bool = False) -> Value:
    """The axis stays. As in onnxruntime, a NaN wins only if it comes first."""
    count, places = x.shape[axis], tensors.count_up(x.shape, axis)
    if not count:
        raise ValueError("it has nothing to choose from")
    if x.dtype.kind == "f":
        worst = combiner.start(x.dtype)
        x = functions.is_nan(x).select(places.equals(0).select(-worst, x.like(worst)), x)
    is_best = x.equals(tensors.reduce(x, combiner, [axis], may_drop_nan=True))
    found = is_best.select(places, 0 if last else count - 1)
    return tensors.reduce(found, Combiner.MAXIMUM if last else Combiner.MINIMUM, [axis])


def _define_choice(name: str, combiner: Combiner) -> None:
    @operator(name)
    def definition(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        found = place_of_best(x, axis_of(x, axis), combiner, last=bool(select_last_index)).convert(INT64)
        return found if keepdims else tensors.at(found, axis, 0)


_define_choice("ArgMax", Combiner.MAXIMUM)
_define_choice("ArgMin", Combiner.MINIMUM)


@operator("TopK", fixed=["k"])
def top_k(x: Value, k: int | list[int], *, axis: int, largest: int = 1) -> tuple[Value, Value]:
    keys = sort_keys(x)
    ranked = primitives.Rank(int(np.ravel(k)[0]))(tensors.as_rows(~keys if largest else keys, axis))
    indices = tensors.from_rows(ranked, x, axis)
    return gather_elements(x, indices, axis=axis), indices


def _define_running(name: str, combiner: Combiner) -> None:
    @operator(name, fixed=["axis"], in_float32=True)
    def definition(x: Value, axis: int | list[int], *, exclusive: int, reverse: int) -> Value:
        along, step = int(np.ravel(axis)[0]), -1 if reverse else 1
        rows = tensors.cut(tensors.as_rows(x, along), 1, step=step)
        if exclusive and rows.size:
            rows = tensors.pad(rows, (0, 1), (0, -1), combiner.start(x.dtype))
        return tensors.from_rows(tensors.cut(primitives.Accumulate(combiner)(rows), 1, step=step), x, along)


_define_running("CumSum", Combiner.SUM)
_define_running("CumProd", Combiner.PRODUCT)


def exponentials(x: Value, axis: int) -> Value:
    """Returns a softmax before it is divided by its total."""
    return exponential(x - _peak(x, [axis]))


def softmax(x: Value, axis: int) -> Value:
    powers = exponentials(x, axis)
    return powers * (1 / total(powers, [axis]))


def _log_softmax(x: Value, axis: int) -> Value:
    """The largest term, 1, is kept out of the sum, which would round a confident class's log to zero."""
    shifted = x - _peak(x, [axis])
    is_top = shifted.equals(0)
    ties = total(is_top.convert(x.dtype), [axis]) - 1
    return shifted - logarithm_of_one_plus(total(is_top.select(0, exponential(shifted)), [axis]) + ties)


def _hardmax(x: Value, axis: int) -> Value:
    return place_of_best(x, axis, Combiner.MAXIMUM).equals(tensors.count_up(x.shape, axis)).convert(x.dtype)


def along_axes(along: Callable[[Value, int], Value], x: Value, axis: int, opset: int) -> Value:
    """Before opset 13 a softmax works on all the axes from `axis` on."""
    axis = axis_of(x, axis)
    if opset >= 13:
        return along(x, axis)
    return tensors.reshape(along(tensors.reshape(x, (*x.shape[:axis], math.prod(x.shape[axis:]))), axis), x.shape)


def _define_normalised(name: str, along: Callable[[Value, int], Value]) -> None:
    @operator(name, in_float32=True)
    def definition(x: Value, *, axis: int, opset: int) -> Value:
        return along_axes(along, x, axis, opset)


_define_normalised("Softmax", softmax)
_define_normalised("LogSoftmax", _log_softmax)
_define_normalised("Hardmax", _hardmax)
