"""Makes one Attention node of a product, a softmax and another product, in whichever way an exporter wrote them.

Exporters reshape between these steps, and repeat the keys of grouped heads. The node gets the finest of all the shapes
that they use, so that it needs no copy: heads that share their keys become further rows.
"""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..ir import formulas, scalars, tensors
from ..ir.combiner import Combiner
from ..ir.dtypes import BFLOAT, FLOAT, FLOATS_OF_16_OR_32_BITS, HALF
from ..ir.expression import Call, Expression, Literal, Operand
from ..ir.graph import Elementwise, Graph, Shape, Value, coming_from
from ..ir.layers import Attention
from ..ir.primitives import Broadcast, Concat, MatMul, Reshape, Slice, Transpose
from ..ir.small_floats import rounded_to_bfloat
from .matching import is_conversion, number_in, operands_of, quotient_in, terms_of, unconverted, with_constant
from .skip_padding import fill_of

_MOST_STEPS, _MOST_OPERANDS = 24, 6  # between the first product and the softmax
_MOST_PARTS = 3


class _Softmax(NamedTuple):
    scores: Value
    length: Value | None
    zeroes_nans: bool


class _Side(NamedTuple):
    """Describes an operand of one of the products as a tensor that is perhaps scaled, transposed and repeated."""

    source: Value
    spread: Shape  # to which its leading axes are broadcast. It has as many elements as the product's stack
    factor: float
    is_transposed: bool


def find_attention(graph: Graph, deepest_head: int, dtype: np.dtype = HALF, widths: range | None = None) -> Graph:
    """The back end's kernel reads queries, keys and values of this type, and perhaps only values of some widths."""
    if dtype == FLOAT and any(value.made_by(rounded_to_bfloat) for value in graph.computed()):
        return graph  # a kernel of float32 would leave out roundings that are far coarser than its own
    readers, exported = graph.readers(), set(graph.outputs.values())

    def ends_as_halves(x: Value) -> bool:
        if x.dtype == HALF:
            return True
        passes_on = all(own.made_by((Reshape, Transpose)) or is_conversion(own) for own in readers[x])
        return x not in exported and passes_on and all(map(ends_as_halves, readers[x]))

    def has_one_use(weights: Value) -> bool:
        """Weights that the model also returns must be stored anyway, and would be computed twice."""
        is_private = weights not in exported and len(readers[weights]) == 1
        return is_private and (not weights.made_by(Reshape) or has_one_use(weights.operands[0]))

    def fused(value: Value, operands: list[Value]) -> Value | None:
        if value.made_by(Reshape) and operands[0].made_by(Reshape):  # the shape between might need a copy
            return tensors.reshape(operands[0], value.shape)
        if not value.made_by(MatMul) or operands[0].dtype not in FLOATS_OF_16_OR_32_BITS:
            return None
        if widths and value.shape[-1] not in widths:
            return None
        if dtype == FLOAT:
            return _attention(value, operands, deepest_head, FLOAT) if has_one_use(value.operands[0]) else None
        # As onnxruntime's fused operators have it, a model of halves may attend in float32.
        may_be_narrow = operands[0].dtype != FLOAT or ends_as_halves(value)
        return _attention(value, operands, deepest_head) if may_be_narrow else None

    return graph.rewritten(fused)


def _attention(result: Value, operands: list[Value], deepest_head: int, dtype: np.dtype = HALF) -> Value | None:
    (weights, length), (values, values_length) = _unfilled(operands[0], -1, 0), _unfilled(operands[1], -2, 0)
    weights, is_blind = _unguarded(weights)
    if not (softmax := _softmax(weights)) or not softmax.length is length is values_length:
        return None
    if not (steps := _steps_after_product(softmax.scores)):
        return None
    product, *steps = steps
    sides = [_side(x, product.shape[:-2]) for x in product.operands] + [_side(values, result.shape[:-2])]
    types = {product.operands[0].dtype, values.dtype}
    if BFLOAT in types and len(types) > 1:
        return None
    narrow = BFLOAT if BFLOAT in types else dtype
    if narrow != FLOAT and FLOAT in types:
        narrowed = [_exactly_as_halves(side.source) for side in sides]
        sides = [side._replace(source=x) for side, x in zip(sides, narrowed) if x]
    leading = [x.shape[:-1] for x in (product, *steps, result)]
    finest = _finest([*leading, *(side.spread for side in sides)])
    sizes_agree = len({math.prod(shape) for shape in leading}) == 1
    if len(sides) < 3 or finest is None or not sizes_agree or product.operands[0].shape[-1] > deepest_head:
        return None
    queries, keys, values = (_lines(side, is_transposed) for side, is_transposed in zip(sides, (False, True, False)))
    stacks = [_split(x.shape[:-2], side.spread, finest) for x, side in zip((keys, values), sides[1:])]
    stack_axes = max((axis + 1 for shape in stacks for axis, size in enumerate(shape) if size > 1), default=0)
    finest = (*finest, 1) if stack_axes == len(finest) else finest
    scoring, others = _scoring(product, steps, sides[0].factor * sides[1].factor, finest)
    if len(others) > _MOST_OPERANDS:
        return None
    rows = _split(queries.shape[:-1], (*sides[0].spread, product.shape[-2]), finest)
    queries = tensors.broadcast(tensors.reshape(queries, (*rows, -1)), (*finest, queries.shape[-1]))
    key_parts, value_parts = (
        [tensors.reshape(part.convert(narrow), (*own[:stack_axes], *part.shape[-2:])) for part in _parts(x)]
        for x, own in zip((keys, values), stacks)
    )
    nodes = (product, *steps, unconverted(weights), result)
    with coming_from(name for node in nodes if node.producer for name in node.producer.origins):
        head = Attention(scoring, (len(key_parts), len(value_parts)), length is not None, softmax.zeroes_nans)
        found = head(queries.convert(narrow), *key_parts, *value_parts, *others, *filter(None, [length]))
        found = found if sides[2].factor == 1 else found * sides[2].factor
        if is_blind:
            found = is_blind.select(0, tensors.reshape(found, (*weights.shape[:-1], -1)))
        return tensors.reshape(found.convert(result.dtype), result.shape)


def _unguarded(weights: Value) -> tuple[Value, Value | None]:
    """ONNX's Attention zeroes the weights of a query that sees no key. Returns them unzeroed, and which queries."""
    choice = operands_of(guarded := _with_same_rows(weights), scalars.SELECT)
    is_of_rows = choice and choice[0].shape[-1:] in ((), (1,)) and choice[2].shape == guarded.shape
    return (choice[2], choice[0]) if is_of_rows and number_in(choice[1]) == 0 else (weights, None)


def _unfilled(x: Value, axis: int, number: float) -> tuple[Value, Value | None]:
    """Returns a tensor without the number that fills it past a length, and that length."""
    fill = fill_of(inner := unconverted(x))
    if fill and (fill.axis, fill.number) == (x.rank + axis, number):
        return inner.operands[1].convert(x.dtype), fill.length
    return x, None


def _with_same_rows(x: Value) -> Value:
    """Passes back over conversions, and over reshapes that leave the last axis alone."""
    while (x := unconverted(x)).made_by(Reshape) and x.operands[0].shape[-1:] == x.shape[-1:]:
        x = x.operands[0]
    return x


def _softmax(weights: Value) -> _Softmax | None:
    if choice := operands_of(weights := _with_same_rows(weights), scalars.SELECT):
        is_guard = operands_of(choice[0], scalars.NOT_EQUAL) == [choice[2]] * 2 and number_in(choice[1]) == 0
        inner = _softmax(choice[2]) if is_guard else None
        return inner and inner._replace(zeroes_nans=True)
    if not (parts := quotient_in(weights)) or not (terms := terms_of(parts[1], Combiner.SUM)):
        return None
    (terms, length), exponent = _unfilled(terms, -1, 0), operands_of(parts[0], formulas.exponential)
    shifted = operands_of(exponent[0], scalars.SUBTRACT) if exponent else []
    if unconverted(terms) is not parts[0] or not shifted or terms_of(shifted[1], Combiner.MAXIMUM) is not shifted[0]:
        return None
    scores, own_length = _unfilled(shifted[0], -1, -math.inf) if length else (shifted[0], None)
    return _Softmax(scores, length, zeroes_nans=False) if own_length is length else None


def _steps_after_product(scores: Value) -> list[Value] | None:
    """Returns the latest product that leads to the scores, and then the nodes between, in the order of their making."""
    seen, waiting = list[Value](), [scores]
    while waiting and len(seen) <= 2 * _MOST_STEPS:
        x = waiting.pop(0)
        if x not in seen and x.size == scores.size and x.shape[-1:] == scores.shape[-1:] and x.producer:
            seen.append(x)
            waiting += x.operands if x.made_by((Elementwise, Reshape)) else ()
    seen.sort(key=lambda x: x.producer.age if x.producer else 0)
    steps = [x for x in seen if x.made_by(MatMul) and x.operands[0].dtype in FLOATS_OF_16_OR_32_BITS][-1:]
    for x in seen:
        if x.made_by((Elementwise, Reshape)) and any(operand in steps for operand in x.operands):
            steps.append(x)
    return steps if steps and steps[-1] is scores and len(steps) <= _MOST_STEPS else None


def _side(x: Value, stack: Shape) -> _Side:
    """Takes off what would make the operand a formula or a copy. Other conversions and views stay."""
    found, factor, is_transposed = _Side(x, stack, 1, is_transposed=False), 1.0, False
    spread, is_whole = stack, math.prod(x.shape[:-2]) == math.prod(stack)
    while x.producer and x.rank >= 2:
        primitive, inner, swap = x.producer.primitive, x.operands[0], (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        if is_conversion(x):
            x = inner
        elif (scaled := _scaled(x)) is not None:
            x, factor = scaled[0], factor * scaled[1]
            found = _Side(x, spread, factor, is_transposed)
        elif isinstance(primitive, Transpose) and primitive.axes == swap:
            x, is_transposed = inner, not is_transposed
        elif isinstance(primitive, Reshape) and is_whole and inner.shape[-2:] == x.shape[-2:]:
            x, spread = inner, inner.shape[:-2]
        elif isinstance(primitive, Broadcast) and inner.shape[-2:] == x.shape[-2:]:
            return _Side(inner, spread, factor, is_transposed)
        elif _parts(x) != [x]:
            return _Side(x, spread, factor, is_transposed)
        else:
            break
    return found


def _parts(x: Value) -> list[Value]:
    """Returns the parts that were joined to make some keys or values, which is how a fixed cache meets new tokens."""
    whole = x.operands[0] if x.made_by(Reshape) and x.operands[0].shape[-2:] == x.shape[-2:] else x
    is_joined = whole.producer and whole.producer.primitive == Concat(whole.rank - 2)
    return list(whole.operands) if is_joined and len(whole.operands) <= _MOST_PARTS else [x]


def _scaled(x: Value) -> tuple[Value, float] | None:
    """A float32 keeps a factor that is far from 1, without which a half might overflow or lose its digits."""
    for op, power in ((scalars.MULTIPLY, 1), (scalars.DIVIDE, -1)):
        parts = with_constant(x, op)
        if parts and (number := number_in(parts[1])) and math.isfinite(number):
            given = next(own for own in unconverted(x).operands if unconverted(own) is parts[0])
            if _exactly_as_halves(given):
                return given, number**power
            return (parts[0], number**power) if 1 / 16 <= abs(number) <= 16 else None
    return None


def _exactly_as_halves(x: Value) -> Value | None:
    """Returns a tensor as halves, if it is made of those by no more than widening and moving them."""
    if x.dtype == HALF or (x.made_by(scalars.CONVERT) and x.operands[0].dtype == HALF):
        return x if x.dtype == HALF else x.operands[0]
    if not x.made_by((Broadcast, Concat, Reshape, Slice, Transpose)):
        return None
    operands = [_exactly_as_halves(operand) for operand in x.operands]
    return x.with_operands([*filter(None, operands)]) if all(operands) else None


def _lines(side: _Side, has_lines_across: bool) -> Value:
    """Returns an operand with a line for each query or key."""
    return tensors.move_axis(side.source, -1, -2) if side.is_transposed != has_lines_across else side.source


def _finest(shapes: Sequence[Shape]) -> Shape | None:
    """Returns the fewest axes of which each axis of these shapes is a run. A shape may cover only the first few."""
    ends = sorted({1, *(end for shape in shapes for end in itertools.accumulate(shape, operator.mul))})
    is_nested = all(later % earlier == 0 for earlier, later in itertools.pairwise(ends))
    return tuple(later // earlier for earlier, later in itertools.pairwise(ends)) if is_nested else None


def _split(shape: Shape, spread: Shape, finest: Shape) -> Shape:
    """Returns a shape that is broadcast to `spread` as one that is broadcast to `finest`."""
    sizes, found = list(finest), list[int]()
    for own, whole in zip((1,) * (len(spread) - len(shape)) + shape, spread, strict=True):
        while whole > 1:
            found.append(sizes[0] if own > 1 else 1)
            whole //= sizes.pop(0)
    return (*found, *[1] * len(sizes))


def _scoring(product: Value, steps: list[Value], factor: float, finest: Shape) -> tuple[Expression, list[Value]]:
    """Returns the expression that the steps compute, and its operands after the product."""
    sums: Expression = Operand(FLOAT, 0)
    found, others = {product: (sums if factor == 1 else sums * factor).convert(product.dtype)}, list[Value]()

    def part(x: Value, step: Value) -> Expression:
        if x in found:
            return found[x]
        if x.data is not None and x.size == 1:
            return Literal(x.dtype, x.array().item())
        others.append(tensors.reshape(x, (*_split(x.shape[:-1], step.shape[:-1], finest), *(x.shape[-1:] or [1]))))
        return Operand(x.dtype, len(others))

    for step in steps:
        primitive, parts = step.producer and step.producer.primitive, tuple(part(x, step) for x in step.operands)
        found[step] = Call(step.dtype, primitive.op, parts) if isinstance(primitive, Elementwise) else parts[0]
    return found[[product, *steps][-1]], others
