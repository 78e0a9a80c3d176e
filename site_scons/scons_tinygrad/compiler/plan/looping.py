"""Plans a loop: its body's calls once, then those that store an iteration's rows and hand on what it carries."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ..ir.graph import Graph, Value
from ..ir.loops import ITERATION, RUNNING, Loop
from .layout import Layout
from .views import View


def plan_loop(
    layout: Layout, loop: Loop, operands: Sequence[Value], plan: Callable[[Graph, Mapping[str, View]], Layout]
) -> dict[str, View]:
    """Adds a loop's calls to the layout, and returns the views of its results by name."""
    given = {name: layout.view(operand) for name, operand in zip(loop.body.inputs, operands)}
    for name in loop.carried:
        given[name] = layout.copy(given[name], View.new(given[name].shape, loop.body.inputs[name].dtype))
    body = plan(loop.body, given)
    body.origins, stacks = layout.origins, {}
    for name in loop.stacked:
        row = body.outputs[name]
        if loop.count == 1:
            stacks[name] = row.with_axis(0)
            continue
        stacks[name] = View.new((loop.count, *row.shape), row.dtype)
        body.put_row(
            stacks[name].regroup((loop.count, row.size)), given[ITERATION].regroup((1,)), row.regroup((1, row.size))
        )
    for name in loop.carried:
        body.copy(body.outputs[name], given[name])
    body.flush()
    last = replace(body.calls[-1], loop=(len(body.calls), loop.count), condition=given.get(RUNNING))
    layout.add_loop([*body.calls[:-1], last])
    return given | stacks
