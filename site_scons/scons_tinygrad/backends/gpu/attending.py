"""Finds and plans attention: a product, a function of its rows, and a product with that."""

from typing import NamedTuple

from ...compiler.ir.dtypes import HALF
from ...compiler.ir.expression import Entry
from ...compiler.ir.extents import Need
from ...compiler.ir.graph import Value
from ...compiler.ir.primitives import Fused, MatMul
from .attention import MOST_KEYS, attention
from .formulas import formula_of
from .layout import GpuLayout
from .operands import columns_of, rows_of
from .results import Results

_WIDEST_VALUES = 256  # a block has 64 of their columns, and computes all its scores itself


class Attention(NamedTuple):
    scores: Value
    weights: Value
    result: Value


def _fused(value: Value) -> Fused | None:
    primitive = value.producer and value.producer.primitive
    return primitive if isinstance(primitive, Fused) else None


def _is_product_of_halves(value: Value) -> bool:
    fused = _fused(value)
    return fused is not None and isinstance(fused.head, MatMul) and value.operands[0].dtype == HALF


def find(layout: GpuLayout, result: Value) -> Attention | None:
    if layout.gpu.is_amd:  # the kernel is written for NVIDIA's fragment layout
        return None
    if not _is_product_of_halves(result) or result.shape[-1] > _WIDEST_VALUES:
        return None
    weights, *others = result.operands
    fused = _fused(weights)
    if not fused or not layout.is_private(weights) or weights in others or weights.shape[:-1] != result.shape[:-1]:
        return None
    is_of_rows = {total.axes for total in fused.expression.totals} == {(weights.rank - 1,)}
    if (
        not is_of_rows
        or weights.shape[-1] > MOST_KEYS
        or any(isinstance(step, Entry) for step in fused.expression.steps())
    ):
        return None
    for scores in weights.operands:
        # What ends one attention cannot start another.
        if _is_product_of_halves(scores) and layout.is_private(scores) and scores.shape == weights.shape:
            # The kernel's sums have fixed lengths.
            has_depth = any(layout.graph.needs.get(value, Need()).depth for value in (scores, weights, result))
            return None if has_depth or find(layout, scores) else Attention(scores, weights, result)
    return None


def plan(layout: GpuLayout, found: Attention) -> None:
    nodes, stacks = (found.scores, found.weights, found.result), found.result.shape[:-2]
    layout.origins = tuple(dict.fromkeys(name for value in nodes if value.producer for name in value.producer.origins))
    weighing = formula_of(layout, found.weights, {found.scores: formula_of(layout, found.scores)})
    queries, keys = (
        rows_of(layout, found.scores.operands[0], stacks),
        columns_of(layout, found.scores.operands[1], stacks),
    )
    values, formula = columns_of(layout, found.result.operands[1], stacks), formula_of(layout, found.result)
    results = Results(layout.place_rows(found.result), formula, len(stacks))
    layout.add(attention(results, queries, keys, weighing, values))
