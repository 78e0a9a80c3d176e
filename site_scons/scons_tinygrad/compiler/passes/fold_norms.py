"""Folds the scale and the shift of a norm of halves into the weights of the products that read it.

What is left is a Standardise node, which a product can compute as it reads its rows.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..ir import scalars, tensors
from ..ir.combiner import Combiner
from ..ir.dtypes import FLOAT, HALF
from ..ir.graph import Graph, Value, coming_from, constant
from ..ir.interning import interned
from ..ir.layers import Standardise
from ..ir.loops import computed_in_loops_too, in_loops_too
from ..ir.primitives import MatMul, Reshape
from .matching import is_conversion, number_in, operands_of, quotient_in, terms_of, with_constant
from .share_weights import weights_of


class _Norm(NamedTuple):
    x: Value
    kind: Standardise
    scale: np.ndarray | None
    shift: np.ndarray | None
    origins: tuple[str, ...]


def fold_norms(graphs: Sequence[Graph]) -> list[Graph]:
    """The graphs are an artifact's variants. Weights whose uses differ in scale stay, or each would need a copy."""
    values = [value for graph in graphs for value in computed_in_loops_too(graph)]
    norms, scales = _norms(values, kept=()), defaultdict[int, set[int]](set)
    for value in values:
        if (array := weights_of(value)) is not None:
            scales[id(array)].add(id(norms[value].scale if value in norms else None))
    kept, scaled = {key for key, own in scales.items() if len(own) > 1}, dict[tuple[int, int], tuple[Value, float]]()
    return [in_loops_too(lambda own: _folded(own, kept, scaled), graph) if norms else graph for graph in graphs]


def _norms(values: Sequence[Value], kept: Collection[int]) -> dict[Value, _Norm]:
    """Returns the norm before each product, if only products read it. `kept` has the ids of weights to leave alone."""
    readers, found = defaultdict[Value, list[Value]](list), dict[Value, _Norm]()
    for value in values:
        for operand in value.operands:
            readers[operand].append(value)

    def uses(x: Value) -> list[Value]:
        return [use for own in readers[x] for use in (uses(own) if _keeps_rows(own) else [own])]

    for rows in dict.fromkeys(_unreshaped(value.operands[0]) for value in values if _weights(value) is not None):
        arrays = [array for use in uses(rows) if (array := _weights(use)) is not None and id(array) not in kept]
        norm = _norm(rows, readers) if len(arrays) == len(uses(rows)) else None
        if norm and all(_can_be_scaled(array, norm.scale) for array in arrays):
            found |= dict.fromkeys(uses(rows), norm)
    return found


def _folded(graph: Graph, kept: Collection[int], scaled: dict[tuple[int, int], tuple[Value, float]]) -> Graph:
    norms, renewed = _norms(graph.computed(), kept), {value: value for value in graph.inputs.values()}

    @functools.cache
    def standardised(x: Value, kind: Standardise, shape: tuple[int, ...]) -> Value:
        return kind(tensors.reshape(renewed[x], shape))

    def rule(value: Value, operands: list[Value]) -> Value:
        assert value.producer is not None
        norm, array = norms.get(value), _weights(value)
        if norm is None or array is None or norm.x not in renewed:
            return renewed.setdefault(value, value.producer.primitive(*operands))
        with coming_from(norm.origins):
            rows = standardised(norm.x, norm.kind, operands[0].shape)
        if (key := (id(array), id(norm.scale))) not in scaled:
            scaled[key] = _scaled(array, norm.scale)
        weights, factor = scaled[key]
        sums = MatMul(widens=True)(rows, tensors.reshape(weights, operands[1].shape))
        sums = sums if factor == 1 else sums * factor
        sums = sums if norm.shift is None else sums + constant(np.einsum("k,kn", norm.shift, array, dtype=FLOAT))
        return renewed.setdefault(value, sums.convert(HALF))

    return graph.rewritten(rule) if norms else graph


def _weights(x: Value) -> np.ndarray | None:
    """Returns the weights of a product that the model itself has in halves."""
    array = weights_of(x) if x.made_by(MatMul) and x.dtype == HALF else None
    return array if array is not None and array.dtype == HALF else None


def _keeps_rows(x: Value) -> bool:
    return x.made_by(Reshape) and x.shape[-1:] == x.operands[0].shape[-1:]


def _unreshaped(x: Value) -> Value:
    return _unreshaped(x.operands[0]) if _keeps_rows(x) else x


def _norm(y: Value, readers: dict[Value, list[Value]]) -> _Norm | None:
    y, shift = _with_row(y, scalars.ADD)
    y, scale = _with_row(y, scalars.MULTIPLY)
    if not (parts := quotient_in(y)) or not (root := operands_of(parts[1], scalars.SQUARE_ROOT)):
        return None
    x, (variance, epsilon) = parts[0], with_constant(root[0], scalars.ADD) or (root[0], root[0])
    squares, number = _mean_of(variance), number_in(epsilon)
    if not (squares and operands_of(squares, scalars.MULTIPLY) == [x, x] and number and number > 0):
        return None
    centred = operands_of(x, scalars.SUBTRACT)
    centres = bool(centred) and _mean_of(centred[1]) is centred[0]
    x = centred[0] if centres else x
    # A fused sum and norm has that sum in float32, and hands it on as halves.
    while x.dtype != HALF and (rounded := [own for own in readers[x] if is_conversion(own)]):
        x = rounded[0]
    origins = y.producer.origins if y.producer else ()
    return _Norm(x, Standardise(centres, number), scale, shift, origins) if x.dtype == HALF else None


def _with_row(x: Value, op: scalars.ScalarOp) -> tuple[Value, np.ndarray | None]:
    """Takes off an operation with one finite constant for each column."""
    parts = with_constant(x, op)
    if not parts or parts[1].size != x.shape[-1] or parts[1].shape[-1:] != x.shape[-1:]:
        return x, None
    row = parts[1].array().reshape(-1).astype(FLOAT)
    return (parts[0], interned(row)) if np.isfinite(row).all() else (x, None)


def _mean_of(x: Value) -> Value | None:
    parts = with_constant(x, scalars.DIVIDE)
    terms = parts and terms_of(parts[0], Combiner.SUM)
    return terms if parts and terms and number_in(parts[1]) == terms.shape[-1] else None


def _unit_of(scale: np.ndarray) -> float:
    """Returns a power of two near the scale's usual size, which is left out so that weights keep all their digits."""
    return 2.0 ** (math.frexp(float(np.median(np.abs(scale))))[1] - 1)


def _can_be_scaled(weights: np.ndarray, scale: np.ndarray | None) -> bool:
    """Scaled weights must not overflow, nor be so small that most of them would lose digits."""
    if scale is None:
        return True
    largest = float((weights.view(np.uint16) & 0x7FFF).max().view(HALF))
    return bool(largest >= 2**-10 and largest * np.abs(scale).max() / _unit_of(scale) < np.finfo(HALF).max)


def _scaled(weights: np.ndarray, scale: np.ndarray | None) -> tuple[Value, float]:
    if scale is None:
        return constant(weights), 1
    product = np.multiply(weights, (scale / _unit_of(scale))[:, None], out=np.empty_like(weights), casting="same_kind")
    return constant(product), _unit_of(scale)
