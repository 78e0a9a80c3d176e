"""Computes at build time what a loop's body computes from the iteration's number alone, such as a time embedding."""

from dataclasses import replace

import numpy as np

from ..ir import loops
from ..ir.graph import Graph, Value, constant
from ..ir.interpreter import interpret
from ..ir.primitives import Conv, MatMul

_SMALL_TABLES = 1 << 16  # elements. Larger ones must take no more room than the weights that they replace


def precompute_iterations(graph: Graph) -> Graph:
    def with_tables(value: Value, operands: list[Value]) -> Value | None:
        if not (loop := loops.loop_of(value)):
            return None
        return replace(loop, body=_tabulated(loop, dict(zip(loop.body.inputs, operands))))(*operands)

    return graph.rewritten(with_tables) if loops.loops_in(graph) else graph


def _tabulated(loop: loops.Loop, given: dict[str, Value]) -> Graph:
    body, counters = loop.body, _counters(loop, given)
    known, costly = {body.inputs[name] for name in counters}, set[Value]()
    for value in body.computed():
        if (
            value.producer
            and value.producer.primitive.folds
            and all(x in known or _is_constant(x) for x in value.operands)
        ):
            known.add(value)
            if value.made_by((Conv, MatMul)) or not costly.isdisjoint(value.operands):
                costly.add(value)
    readers, exported = body.readers(), set(body.outputs.values())
    ends = [x for x in body.computed() if x in costly and (x in exported or not known.issuperset(readers[x]))]
    weights = {operand for value in costly for operand in value.operands if _is_constant(operand)}
    if not ends or loop.count * sum(x.size for x in ends) > max(sum(x.size for x in weights), _SMALL_TABLES):
        return body
    outputs = {name: body.outputs[name] for name in counters} | {str(place): x for place, x in enumerate(ends)}
    step, iterations = Graph({name: body.inputs[name] for name in counters}, outputs), list[dict[str, np.ndarray]]()
    for _ in range(loop.count):
        iterations.append(interpret(step, iterations[-1] if iterations else {n: given[n].array() for n in counters}))
    tables = {x: constant(np.stack([own[str(place)] for own in iterations])) for place, x in enumerate(ends)}
    number = body.inputs[loops.ITERATION]
    return body.rewritten(lambda value, _: loops.row_at(tables[value], number) if value in tables else None)


def _is_constant(value: Value) -> bool:
    return value.data is not None


def _counters(loop: loops.Loop, given: dict[str, Value]) -> set[str]:
    """Returns the carried values that start as constants and follow only from each other, as a denoiser's time does."""
    body, names = loop.body, {name for name in loop.carried if _is_constant(given[name])}
    sources = {name: Graph({}, {name: body.outputs[name]}).sources() for name in names}
    while strays := {name for name in names if not sources[name] <= {body.inputs[own] for own in names}}:
        names -= strays
    return names
