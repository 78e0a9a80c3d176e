"""Multiplies quantised tensors by quantised weights in integers, and leaves one scale and one shift after the sums."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..ir import dtypes, formulas, functions, integers, scalars, tensors
from ..ir.dtypes import FLOAT, INT32, UINT8
from ..ir.graph import Elementwise, Graph, Shape, Value, constant
from ..ir.levels import Levels, is_byte
from ..ir.primitives import CentredConv, Combiner, Conv, MatMul, Pool

_DEEPEST = (1 << 31) // (255 * 255)
_MOST_EXACT_TAPS = (1 << 24) // (255 * 255)
_FEWEST_GROUPED_CHANNELS = 8
_LARGEST_WINOGRAD_SUM = (1 << 25) - 1  # it is found 64 times too large


@dataclass(frozen=True)
class Dot:
    """A machine's instruction: it adds up `group` products of this type and of signed bytes."""

    dtype: np.dtype
    group: int
    # Tensor cores take bytes of either sign, and would mostly multiply zeros in a convolution of small groups.
    is_of_tensor_cores: bool = False


class _Centred(NamedTuple):
    steps: Value  # bytes
    zero: Value  # one int32


class _Scaled(NamedTuple):
    """`sums` * `scale` + `shift`, where the last two are constants."""

    sums: Value
    scale: Value
    shift: Value


def has_any(graph: Graph) -> bool:
    return any(value.made_by((Conv, MatMul)) and value.operands[1].levels for value in graph.computed())


def integer_products(graph: Graph, dot: Dot, is_worth_winograd: Callable[[Conv, Shape, Shape], bool]) -> Graph:
    scaled: dict[Value, _Scaled] = {}
    read: dict[tuple[Value, Value], _Centred] = {}  # so that the products of one tensor share what they read

    def rule(value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        primitive = value.producer.primitive
        if isinstance(primitive, Elementwise):
            return _folded(primitive, operands, scaled)
        if not (isinstance(primitive, Conv | MatMul) and (levels := operands[1].levels) and levels.scale is None):
            return None
        if not levels.varies_only_along(0 if isinstance(primitive, Conv) else -1):
            return None
        steps, scale = _without_scale(operands[0])
        if not (x := _centred(steps)):
            return None
        if isinstance(primitive, Conv) and not dot.is_of_tensor_cores and _is_depthwise(primitive, operands[1]):
            sums = CentredConv(primitive.window, primitive.groups)(x.steps, operands[1], x.zero)
        elif _suits(primitive, operands[1], dot):
            if (steps, x.steps) not in read:
                read[steps, x.steps] = _for_the_machine(x, dot)
            x = read[steps, x.steps]
            if (
                isinstance(primitive, Conv)
                and is_worth_winograd(primitive, operands[1].shape, value.shape)
                and _is_exact_by_winograd(weights := levels.centred(), dot)
            ):
                sums = replace(primitive, widens=True, allows_winograd=True)(x.steps, constant(weights))
            else:
                sums = _sums(primitive, x, levels)
        elif isinstance(primitive, Conv) and value.dtype == INT32 and _is_exact_in_floats(operands[1]):
            sums = primitive(steps.convert(FLOAT), constant(levels.centred(), FLOAT))
        else:
            return None
        result = sums.convert(value.dtype) * scale if scale else sums.convert(value.dtype)
        if scale and scale.data is not None:
            scaled[result] = _Scaled(sums.convert(FLOAT), scale, constant(0, FLOAT))
        return result

    return graph.rewritten(rule)


def _without_scale(x: Value) -> tuple[Value, Value | None]:
    if x.made_by(scalars.MULTIPLY) and x.dtype == FLOAT:
        steps, scale = x.operands
        if scale.size == 1 and steps.shape == x.shape and steps.made_by(scalars.CONVERT):
            return steps.operands[0], tensors.reshape(scale, ())
    return x, None


def _centred(x: Value) -> _Centred | None:
    zero = constant(0, INT32)
    while (
        x.dtype == INT32 and x.made_by(scalars.SUBTRACT) and x.operands[1].size == 1 and x.operands[0].shape == x.shape
    ):
        x, zero = x.operands[0], zero + tensors.reshape(x.operands[1], ())
    if not (x.dtype == INT32 and x.made_by(scalars.CONVERT) and is_byte(x.operands[0].dtype)):
        return None
    known, (lowest, highest) = integers.one(zero), dtypes.extremes(x.operands[0].dtype)
    return _Centred(x.operands[0], zero) if lowest <= known.low and known.high <= highest else None


def _is_depthwise(conv: Conv, weights: Value) -> bool:
    is_sliding = weights.rank <= 4 and weights.shape[:2] == (conv.groups, 1) and conv.groups > 1
    return is_sliding and _is_exact_in_floats(weights)


def _is_exact_in_floats(weights: Value) -> bool:
    return math.prod(weights.shape[1:]) <= _MOST_EXACT_TAPS and np.abs(weights.array()).max() <= 255


def _suits(product: Conv | MatMul, weights: Value, dot: Dot) -> bool:
    """A group must lie side by side in memory: in the channels, or in a row of the window."""
    if isinstance(product, MatMul):
        return weights.size == math.prod(weights.shape[-2:]) and dot.group <= weights.shape[-2] <= _DEEPEST
    if dot.is_of_tensor_cores and product.groups > 1 and weights.shape[1] < _FEWEST_GROUPED_CHANNELS:
        return False
    has_run = weights.shape[1] >= dot.group or (weights.shape[-1] >= dot.group and product.window.dilations[-1] == 1)
    return has_run and math.prod(weights.shape[1:]) <= _DEEPEST


def _is_exact_by_winograd(weights: np.ndarray, dot: Dot) -> bool:
    """The steps span 255 and include zero, so a sum is within 255 times a filter's weights of one sign."""
    if is_byte(dot.dtype) or weights.dtype != np.int8 or weights.shape[1] % dot.group:
        return False
    of_one_sign = (np.abs(own.sum((1, 2, 3), INT32)).max() for own in (weights.clip(0), weights.clip(None, 0)))
    return 255 * int(max(of_one_sign)) <= _LARGEST_WINOGRAD_SUM


def _for_the_machine(x: _Centred, dot: Dot) -> _Centred:
    if not is_byte(dot.dtype):
        centred = (x.steps.convert(INT32) - x.zero).convert(dot.dtype)
        if x.zero.data is not None:
            centred.standing_for(x.steps, less=int(x.zero.data))
        return _Centred(centred, constant(0, INT32))
    if x.steps.dtype == dot.dtype or dot.is_of_tensor_cores:
        return x
    shift = 128 if dot.dtype == UINT8 else -128
    flipped = (x.steps.bitcast(UINT8) ^ 0x80).bitcast(dot.dtype)
    return _Centred(flipped.standing_for(x.steps, less=-shift), x.zero + shift)


def _sums(product: Conv | MatMul, x: _Centred, levels: Levels) -> Value:
    """The sum of (a - z) (w + o) is that of a w, less z times that of w, plus o times that of a - z."""
    weights, offset = levels.centred(), None
    if not is_byte(weights.dtype):
        middle = 128 if levels.steps.dtype == UINT8 else 0
        weights, offset = (levels.steps ^ middle).view(np.int8), middle - levels.zero.ravel()
    if isinstance(product, MatMul):
        depth_axes, depth, axis = (-2,), weights.shape[-2], -1
        sums, steps = replace(product, widens=True)(x.steps, constant(weights)), x.steps
    else:
        depth_axes, depth, axis = tuple(range(1, weights.ndim)), math.prod(weights.shape[1:]), 1  # type: ignore[assignment]
        steps, none = _with_margins(x, product), (0,) * len(product.window.size)
        product = replace(product, window=replace(product.window, before=none, after=none), widens=True)
        sums = product(steps, constant(weights))

    def by_filter(numbers: np.ndarray) -> Value:
        return tensors.along(constant(numbers.ravel(), INT32), axis, sums.rank)

    if x.zero.data is None or x.zero.data.any():
        sums -= x.zero * by_filter(weights.sum(depth_axes, INT32))
    if offset is None:
        return sums
    if isinstance(product, MatMul):
        totals = tensors.total(steps.convert(INT32), [-1])
    else:
        totals = _totals_of_windows(steps, product, len(weights))
    return sums + (totals - x.zero * depth) * by_filter(offset)


def _totals_of_windows(steps: Value, conv: Conv, filters: int) -> Value:
    """Of all that each filter reads."""
    batch, _, *sides = steps.shape
    by_group = tensors.reshape(steps.convert(INT32), (batch, conv.groups, -1, *sides))
    of_pixels = tensors.reshape(tensors.total(by_group, [2]), (batch, conv.groups, *sides))
    totals = Pool(Combiner.SUM, conv.window)(of_pixels)
    filters_of_a_group = filters // conv.groups if conv.groups > 1 else 1
    return tensors.repeat(totals, [1, filters_of_a_group, *[1] * len(sides)], each=True)


def _with_margins(x: _Centred, conv: Conv) -> Value:
    """They hold the zero."""
    before, after = (0, 0, *conv.window.before), (0, 0, *conv.window.after)
    if x.zero.data is not None or not any(before + after):
        return tensors.pad(x.steps, before, after, 0 if x.zero.data is None else int(x.zero.data))
    is_inside = tensors.pad(constant(np.ones((1, 1, *x.steps.shape[2:]), bool)), before, after, False)
    return is_inside.select(tensors.pad(x.steps, before, after, 0), x.zero.convert(x.steps.dtype))


def _folded(primitive: Elementwise, operands: list[Value], scaled: dict[Value, _Scaled]) -> Value | None:
    x, *others = operands
    if primitive.op in (scalars.ADD, scalars.MULTIPLY) and x not in scaled:
        *others, x = operands
    if x not in scaled or len(others) != 1 or others[0].data is None or primitive.result(*operands)[0] != x.shape:
        return None
    (sums, scale, shift), (number,) = scaled[x], others
    if primitive.op is scalars.ADD:
        found = _Scaled(sums, scale, shift + number)
    elif primitive.op is scalars.MULTIPLY:
        found = _Scaled(sums, scale * number, shift * number)
    elif primitive.op is formulas.nearest_quotient:
        found = _Scaled(sums, scale / number, shift / number)
    else:
        return None
    if not all(np.isfinite(part.array()).all() for part in found[1:]):
        return None
    scaled[result := functions.multiply_add(*found)] = found
    return formulas.nearest(result) if primitive.op is formulas.nearest_quotient else result
