"""Gives each node of a fused graph its kernel, or a view that needs none."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...compiler.ir import primitives
from ...compiler.ir.detection import PoolRegions, Suppress
from ...compiler.ir.encoded import Decoded
from ...compiler.ir.extents import Extent
from ...compiler.ir.graph import Graph, Value
from ...compiler.ir.loops import Loop, Result
from ...compiler.ir.pictures import Fitted
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import starts_in
from ...compiler.plan.looping import plan_loop
from ...compiler.plan.panels import Panels, unpacked_whole
from ...compiler.plan.views import View
from . import camera, detection, heads, moves, serial
from .clang import Machine
from .layout import CpuLayout
from .rows import rows

_SHORTEST_VECTOR = 8
_MOST_POINTERS = 32  # of one kernel. More would not stay in registers


def plan(
    graph: Graph, machine: Machine, inputs: Mapping[str, View] | None = None, in_place: Sequence[str] = ()
) -> CpuLayout:
    layout = CpuLayout(graph, machine, inputs, in_place)
    for value in graph.computed():
        assert value.producer is not None
        layout.origins, primitive = value.producer.origins, value.producer.primitive
        if isinstance(primitive, Loop):
            layout.results[value] = plan_loop(
                layout, primitive, value.operands, lambda body, given: plan(body, machine, given)
            )
        else:
            layout.views[value] = _PLANS[type(primitive)](layout, primitive, value, *value.operands).needing({})
    for name, value in graph.outputs.items():
        layout.origins = value.producer.origins if value.producer else (name,)
        layout.copy(layout.view(value), layout.outputs[name].needing(layout.extents(value)))
    return layout


def _fused(layout: CpuLayout, fused: primitives.Fused, result: Value, *operands: Value) -> View:
    views: list[View | None] = [None] if fused.head else []
    formula = Formula(fused.expression, (*views, *map(layout.view, operands[fused.head_operands :])))
    formula = formula.arranged(lambda view: view.broadcast(result.shape))
    if fused.head:
        return heads.PLANS[type(fused.head)](layout, fused.head, result, formula, *operands[: fused.head_operands])
    output = layout.place(result, order := formula.order_for(result.shape))
    if formula.expression.totals:
        order = sorted(order, key=lambda axis: result.shape[axis] > 1)
        layout.add(rows(output, formula, order, layout.machine, layout.depth(result)))
    else:
        layout.write(output, _without_repeated_gathers(layout, formula, operands, result, output.order))
    return output


def _without_repeated_gathers(
    layout: CpuLayout, formula: Formula, operands: Sequence[Value], result: Value, order: Sequence[int]
) -> Formula:
    """Transposes, once, an operand that is broadcast and lies across the vectors, as a rotation's angles often do."""
    if not order or result.shape[inner := order[-1]] < _SHORTEST_VECTOR:
        return formula
    views = list(formula.views)
    for place, (x, view) in enumerate(zip(operands, formula.views)):
        is_across = view and place not in formula.tables and not view.picks and view.strides[inner] > 1
        if is_across and 2 * x.size <= result.size:
            views[place] = layout.unpacked(x, inner - result.rank).broadcast(result.shape)
    return replace(formula, views=tuple(views))


def _reshape(layout: CpuLayout, _: primitives.Reshape, result: Value, x: Value) -> View:
    source = layout.view(x)
    return source.reshape(result.shape) or layout.reshaped(Formula.reading(source, x.dtype), x.shape, result)


def _slice(layout: CpuLayout, cut: primitives.Slice, _: Value, x: Value) -> View:
    return layout.view(x).narrow(cut.axis, cut.places.start, len(cut.places), cut.places.step)


def _concat(layout: CpuLayout, _: primitives.Concat, result: Value, *parts: Value) -> View:
    output = layout.place(result, max(map(layout.view, parts), key=lambda view: view.size).order)
    for part, start in zip(parts, starts_in(result)):
        layout.copy(layout.view(part), layout.needed_share_of(result, start, part))
    return output


def _pad(layout: CpuLayout, pad: primitives.Pad, result: Value, x: Value) -> View:
    output = layout.new_view(result, layout.view(x).order)
    layout.add(moves.pad(output, layout.view(x), pad.before, pad.fill))
    return output


def _append(layout: CpuLayout, append: primitives.Append, result: Value, _: Value, part: Value, *sizes: Value) -> View:
    cache, (start, count) = layout.appended(result), (Extent.of(layout.view(size)) for size in sizes)
    layout.add(moves.append(cache, layout.unpacked(part), append.axis, start, count))
    return cache


def _is_read_in_place(layout: CpuLayout, result: Value) -> bool:
    """Returns whether only one expression reads the result, and has room among its operands for the index lists."""
    reader, *others = layout.readers[result] or [result]
    fused = reader.producer and reader.producer.primitive
    pointers = sum(len(operand.operands) if operand.made_by(primitives.Take) else 1 for operand in reader.operands)
    is_private = not others and result not in layout.graph.outputs.values()
    return isinstance(fused, primitives.Fused) and not fused.head and is_private and pointers < _MOST_POINTERS


def _take(layout: CpuLayout, take: primitives.Take, result: Value, x: Value, *lists: Value) -> View:
    inner = 1 if x.rank == 2 else layout.view(x).order[-1]  # a matrix is worth transposing, to make its rows contiguous
    if any(map(layout.is_returned, layout.readers[result])) and result.size > x.size and x.rank - 1 not in take.axes:
        inner = x.rank - 1  # it has to be transposed for the caller, and is smaller now
    if inner not in take.axes and x.shape[inner] >= _SHORTEST_VECTOR and _is_read_in_place(layout, result):
        picked = layout.unpacked(x, inner)
        for axis, indices in zip(take.axes, lists):
            picked = picked.take(axis, layout.view(indices))
        return picked
    source = layout.view(x)
    output = layout.place(result, source.order)
    layout.add(moves.take(output, source, dict(zip(take.axes, map(layout.view, lists)))))
    return output


def _scatter(
    layout: CpuLayout, scatter: primitives.Scatter, result: Value, data: Value, indices: Value, updates: Value
) -> View:
    output = layout.copy(layout.view(data), layout.place(result, (0, 1)))
    layout.add(serial.scatter(output, layout.view(indices), layout.view(updates), scatter.combiner))
    return output


def _accumulate(layout: CpuLayout, accumulate: primitives.Accumulate, result: Value, rows: Value) -> View:
    output = layout.place(result, (0, 1))
    layout.add(serial.accumulate(output, layout.view(rows), accumulate.combiner))
    return output


def _rank(layout: CpuLayout, _: primitives.Rank, result: Value, rows: Value) -> View:
    output = View.new(result.shape, result.dtype)
    layout.add(serial.rank(output, layout.unpacked(rows, -1), layout.machine, layout.depth(result)))
    return output


def _suppress(layout: CpuLayout, _: Suppress, result: Value, boxes: Value, scores: Value, *settings: Value) -> View:
    output = View.new(result.shape, result.dtype)
    operands = layout.unpacked(boxes), layout.unpacked(scores, -1), *map(layout.unpacked, settings)
    layout.add(detection.suppress(output, *operands, machine=layout.machine))
    return output


def _pool_regions(
    layout: CpuLayout, pool: PoolRegions, result: Value, image: Value, regions: Value, batches: Value
) -> View:
    output = View.new(result.shape, result.dtype)
    layout.add(
        detection.pool_regions(pool, output, layout.unpacked(image, -1), layout.unpacked(regions), layout.view(batches))
    )
    return output


def _fitted(layout: CpuLayout, fitted: Fitted, result: Value, frame: Value) -> View:
    output = layout.place(result, (0, 1, 2))
    layout.add(camera.fit(fitted, output, layout.view(frame), layout.machine))
    return output


def _decoded(layout: CpuLayout, decoded: Decoded, *_: Value) -> View:
    return unpacked_whole(Panels.only_one(decoded.matrix, reads_half=layout.machine.reads_half), layout.write)


_PLANS: dict[Any, Callable[..., View]] = {
    primitives.Fused: _fused,
    primitives.Reshape: _reshape,
    primitives.Transpose: lambda layout, transpose, _, x: layout.view(x).permute(transpose.axes),
    primitives.Broadcast: lambda layout, _, result, x: layout.view(x).broadcast(result.shape),
    primitives.Slice: _slice,
    primitives.Concat: _concat,
    primitives.Append: _append,
    primitives.Pad: _pad,
    primitives.Take: _take,
    primitives.Scatter: _scatter,
    primitives.Accumulate: _accumulate,
    primitives.Rank: _rank,
    Decoded: _decoded,
    Fitted: _fitted,
    Suppress: _suppress,
    PoolRegions: _pool_regions,
    Result: lambda layout, result, _, whole: layout.results[whole][result.name],
}
