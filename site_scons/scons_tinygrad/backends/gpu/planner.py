"""Gives each node of a fused graph its kernel, or a view or a formula that needs none."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ...compiler.ir import primitives
from ...compiler.ir.detection import PoolRegions, Suppress
from ...compiler.ir.encoded import Decoded
from ...compiler.ir.graph import Graph, Value
from ...compiler.ir.layers import Standardise
from ...compiler.ir.loops import Loop, Result
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import starts_in
from ...compiler.plan.looping import plan_loop
from ...compiler.plan.panels import Panels, unpacked_whole
from ...compiler.plan.views import View
from . import detection, heads, maps, ordered, ranking
from .formulas import formula_of
from .gpu import Gpu
from .layout import CHEAP, GpuLayout
from .rows import rows
from .standardising import plan_standardise


def plan(graph: Graph, gpu: Gpu, inputs: Mapping[str, View] | None = None, in_place: Sequence[str] = ()) -> GpuLayout:
    """If the graph is a loop's body, `inputs` says where its inputs are, and `plan_loop` flushes the layout."""
    layout = GpuLayout(graph, gpu, inputs, in_place)
    for value in graph.computed():
        assert value.producer is not None
        layout.origins, primitive = value.producer.origins, value.producer.primitive
        _PLANS[type(primitive)](layout, primitive, value, *value.operands)
    for name, value in graph.outputs.items():
        layout.origins = value.producer.origins if value.producer else (name,)
        layout.move(value, layout.outputs[name].needing(layout.extents(value)))
    if inputs is None:
        layout.flush()
    return layout


def _fused(layout: GpuLayout, fused: primitives.Fused, result: Value, *operands: Value) -> None:
    formula = formula_of(layout, result)
    if fused.head:
        heads.PLANS[type(fused.head)](layout, fused.head, result, formula, *operands[: fused.head_operands])
    elif formula.expression.totals:
        output = layout.place(result, formula.order_for(result.shape))
        layout.add(*rows(output, formula, result.shape, layout.gpu, layout.depth(result)))
    else:
        layout.defer(result, formula)


def _reshape(layout: GpuLayout, _: primitives.Reshape, result: Value, x: Value) -> None:
    formula = layout.formula(x)
    if all(view.reshape(result.shape) for view in formula.operands):
        layout.defer(result, formula.arranged(lambda view: view.regroup(result.shape)))
    else:
        layout.views[result] = layout.reshaped(formula, x.shape, result).needing({})


def _transpose(layout: GpuLayout, transpose: primitives.Transpose, result: Value, x: Value) -> None:
    layout.defer(result, layout.formula(x).arranged(lambda view: view.permute(transpose.axes)))


def _broadcast(layout: GpuLayout, _: primitives.Broadcast, result: Value, x: Value) -> None:
    formula = layout.formula(x, if_only=lambda formula: formula.work <= CHEAP)
    layout.defer(result, formula.arranged(lambda view: view.broadcast(result.shape)))


def _slice(layout: GpuLayout, cut: primitives.Slice, result: Value, x: Value) -> None:
    places = cut.places
    layout.defer(
        result, layout.formula(x).arranged(lambda view: view.narrow(cut.axis, places.start, len(places), places.step))
    )


def _take(layout: GpuLayout, take: primitives.Take, result: Value, x: Value, *lists: Value) -> None:
    def suits(formula: Formula) -> bool:
        is_cheap = formula.work <= CHEAP or result.size <= x.size
        return is_cheap and all(view.can_take(axis) for view in formula.operands for axis in take.axes)

    def taken(view: View) -> View:
        for axis, indices in zip(take.axes, lists):
            view = view.take(axis, layout.view(indices))
        return view

    layout.defer(result, layout.formula(x, if_only=suits).arranged(taken))


def _concat(layout: GpuLayout, _: primitives.Concat, result: Value, *parts: Value) -> None:
    largest = max(parts, key=lambda part: part.size)
    layout.place(result, layout.peek(largest).order_for(largest.shape))
    for part, start in zip(parts, starts_in(result)):
        layout.move(part, layout.needed_share_of(result, start, part))


def _append(layout: GpuLayout, append: primitives.Append, result: Value, _: Value, part: Value, *sizes: Value) -> None:
    layout.views[result], (start, count) = layout.appended(result), map(layout.unpacked, sizes)
    formula = layout.formula(part, if_only=lambda own: own.operands)
    appending = maps.appending(layout.views[result], formula, append.axis, start, count)
    if layout.views[result].storage.is_input:
        layout.plan(appending)
    else:  # it writes over a copy, which another map must have finished
        layout.add(maps.map_elements([appending], layout.gpu))


def _scatter(
    layout: GpuLayout, scatter: primitives.Scatter, result: Value, data: Value, indices: Value, updates: Value
) -> None:
    output = layout.place(result, (0, 1))
    layout.move(data, output)
    layout.add(*ordered.scatter(output, layout.view(indices), layout.view(updates), scatter.combiner, layout.gpu))


def _accumulate(layout: GpuLayout, accumulate: primitives.Accumulate, result: Value, x: Value) -> None:
    layout.add(*ordered.accumulate(layout.place(result, (0, 1)), layout.view(x), accumulate.combiner, layout.gpu))


def _rank(layout: GpuLayout, _: primitives.Rank, result: Value, x: Value) -> None:
    layout.add(*ranking.rank(layout.place(result, (0, 1)), layout.view(x), layout.gpu))


def _suppress(layout: GpuLayout, _: Suppress, result: Value, *operands: Value) -> None:
    output, (boxes, scores, most_overlap, threshold) = layout.place(result, (0, 1)), map(layout.view, operands)
    layout.add(detection.suppress(output, boxes, scores, most_overlap, threshold, layout.gpu))


def _pool_regions(layout: GpuLayout, pool: PoolRegions, result: Value, *operands: Value) -> None:
    layout.views[result] = View.new(result.shape, result.dtype)
    image, regions, batches = map(layout.unpacked, operands)
    layout.add(detection.pool_regions(pool, layout.views[result], image, regions, batches, layout.gpu))


def _decoded(layout: GpuLayout, decoded: Decoded, result: Value, _: Value) -> None:
    layout.views[result] = unpacked_whole(Panels.only_one(decoded.matrix), layout.write)


def _loop(layout: GpuLayout, loop: Loop, whole: Value, *operands: Value) -> None:
    layout.results[whole] = plan_loop(layout, loop, operands, lambda body, given: plan(body, layout.gpu, given))


def _result(layout: GpuLayout, which: Result, result: Value, whole: Value) -> None:
    layout.views[result] = layout.results[whole][which.name]


_PLANS: dict[Any, Callable[..., None]] = {
    primitives.Fused: _fused,
    primitives.Reshape: _reshape,
    primitives.Transpose: _transpose,
    primitives.Broadcast: _broadcast,
    primitives.Slice: _slice,
    primitives.Concat: _concat,
    primitives.Append: _append,
    primitives.Take: _take,
    primitives.Scatter: _scatter,
    primitives.Accumulate: _accumulate,
    primitives.Rank: _rank,
    Standardise: plan_standardise,
    Decoded: _decoded,
    Suppress: _suppress,
    PoolRegions: _pool_regions,
    Loop: _loop,
    Result: _result,
}
