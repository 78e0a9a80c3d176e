"""Gives each node of a fused graph its kernel, or a view that needs none."""

import math
from collections.abc import Callable
from typing import Any

from ...ir import primitives
from ...ir.graph import Graph, Value
from . import heads, moves, serial
from .clang import Machine
from .formula import Formula
from .layout import Layout, starts_in
from .maps import map_elements
from .views import View


def plan(graph: Graph, machine: Machine) -> Layout:
    layout = Layout(graph, machine)
    for value in graph.computed():
        assert value.producer is not None
        layout.origins, primitive = value.producer.origins, value.producer.primitive
        layout.views[value] = _PLANS[type(primitive)](layout, primitive, value, *value.operands)
    for name, value in graph.outputs.items():
        layout.origins = value.producer.origins if value.producer else (name,)
        layout.copy(layout.view(value), layout.outputs[name])
    return layout


def _fused(layout: Layout, fused: primitives.Fused, result: Value, *operands: Value) -> View:
    views: list[View | None] = [None] if fused.head else []
    formula = Formula(fused.expression, (*views, *map(layout.view, operands[fused.head_operands :])))
    formula = formula.arranged(lambda view: view.broadcast(result.shape))
    if fused.head:
        return heads.PLANS[type(fused.head)](layout, fused.head, result, formula, *operands[: fused.head_operands])

    def distinct(view: View) -> int:
        return math.prod(size for size, stride in zip(view.shape, view.strides) if stride)

    # The result is laid out like an operand that fills it, if there is one.
    full = [view for view in formula.operands if distinct(view) == result.size]
    output = layout.place(
        result, max(full, key=lambda view: view.storage.data is None).order if full else range(result.rank)
    )
    layout.add(map_elements(output, formula, layout.machine))
    return output


def _reshape(layout: Layout, _: primitives.Reshape, result: Value, x: Value) -> View:
    source = layout.view(x)
    if view := source.reshape(result.shape):
        return view
    # The elements must move. Keeping the innermost axis innermost makes that fast, and keeps an image channels-last.
    orders = [sorted(range(result.rank), key=lambda axis: axis == inner) for inner in reversed(range(result.rank))]
    for order in orders:
        unshaped = View.new(result.shape, result.dtype, order).reshape(x.shape)
        if unshaped and unshaped.runs_along(source.order[-1]):
            break
    else:
        order = orders[0]
    output = layout.place(result, order)
    if not output.reshape(x.shape):
        output = View.new(result.shape, result.dtype, order)
    layout.copy(source, output.regroup(x.shape))
    return output


def _slice(layout: Layout, cut: primitives.Slice, _: Value, x: Value) -> View:
    return layout.view(x).narrow(cut.axis, cut.places.start, len(cut.places), cut.places.step)


def _concat(layout: Layout, _: primitives.Concat, result: Value, *parts: Value) -> View:
    output = layout.place(result, max(map(layout.view, parts), key=lambda view: view.size).order)
    for part, start in zip(parts, starts_in(result)):
        layout.copy(layout.view(part), layout.share_of(result, start, part))
    return output


def _pad(layout: Layout, pad: primitives.Pad, result: Value, x: Value) -> View:
    output = View.new(result.shape, result.dtype, layout.view(x).order)
    layout.add(moves.pad(output, layout.view(x), pad.before, pad.fill))
    return output


def _take(layout: Layout, take: primitives.Take, result: Value, x: Value, *lists: Value) -> View:
    source = layout.view(x)
    output = layout.place(result, source.order)
    layout.add(moves.take(output, source, dict(zip(take.axes, map(layout.view, lists)))))
    return output


def _scatter(
    layout: Layout, scatter: primitives.Scatter, result: Value, data: Value, indices: Value, updates: Value
) -> View:
    output = layout.copy(layout.view(data), layout.place(result, (0, 1)))
    layout.add(serial.scatter(output, layout.view(indices), layout.view(updates), scatter.combiner))
    return output


def _accumulate(layout: Layout, accumulate: primitives.Accumulate, result: Value, rows: Value) -> View:
    output = layout.place(result, (0, 1))
    layout.add(serial.accumulate(output, layout.view(rows), accumulate.combiner))
    return output


def _rank(layout: Layout, _: primitives.Rank, result: Value, rows: Value) -> View:
    output = View.new(result.shape, result.dtype)
    layout.add(serial.rank(output, layout.view(rows)))
    return output


_PLANS: dict[Any, Callable[..., View]] = {
    primitives.Fused: _fused,
    primitives.Reshape: _reshape,
    primitives.Transpose: lambda layout, transpose, _, x: layout.view(x).permute(transpose.axes),
    primitives.Broadcast: lambda layout, _, result, x: layout.view(x).broadcast(result.shape),
    primitives.Slice: _slice,
    primitives.Concat: _concat,
    primitives.Pad: _pad,
    primitives.Take: _take,
    primitives.Scatter: _scatter,
    primitives.Accumulate: _accumulate,
    primitives.Rank: _rank,
}
