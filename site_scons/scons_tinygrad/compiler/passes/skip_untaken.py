"""Makes a branch of the work that only one side of a selection needs, so that a call can skip it.

The importer writes an If as both its branches and a selection between their results. A branch here is a loop of one
iteration with a condition. When it is skipped its results hold anything, and the selection drops them.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..ir import loops, primitives, scalars, tensors
from ..ir.encoded import EncodedMatMul
from ..ir.graph import Graph, Value, coming_from

_WORTH_SKIPPING = 1 << 14  # elements. A test takes about as long as so many cheap ones
_CHEAP = (primitives.Broadcast, primitives.Reshape, primitives.Slice, primitives.Transpose)


class _Guard(NamedTuple):
    """A value with this guard is needed only if the condition is `wanted`."""

    condition: Value
    wanted: bool


def skip_untaken(graph: Graph) -> Graph:
    if loops.loops_in(graph):
        graph = graph.rewritten(_within_loops)
    if not (guards := _guards_worth_testing(graph)):
        return graph
    new: dict[Value, Value] = {}
    readers = graph.readers()
    for guard, members in _in_groups(graph, guards):
        if guard:
            inside = set(members)
            results = [value for value in members if not inside.issuperset(readers[value])]
            new |= zip(results, _branch(guard, members, results, new))
        else:
            for value in members:
                new[value] = value.with_operands([new.get(x, x) for x in value.operands]).standing_for(value)
    return Graph(graph.inputs, {name: new.get(value, value) for name, value in graph.outputs.items()})


def _within_loops(value: Value, operands: list[Value]) -> Value | None:
    loop = loops.loop_of(value)
    return replace(loop, body=skip_untaken(loop.body))(*operands) if loop else None


def _age(value: Value) -> int:
    return value.producer.age if value.producer else -1


def _guard_of_side(selection: Value, place: int) -> tuple[_Guard, ...]:
    condition, wanted = selection.operands[0], place == 1
    if not (place and selection.made_by(scalars.SELECT) and condition.size == 1 and condition.data is None):
        return ()
    while condition.made_by(scalars.NOT):
        condition, wanted = condition.operands[0], not wanted
    return (_Guard(condition, wanted),)


def _guards_worth_testing(graph: Graph) -> dict[Value, _Guard]:
    """Returns each value's outermost guard that all its uses share. Those inside it are found in the branch's body."""
    nests: dict[Value, tuple[_Guard, ...]] = dict.fromkeys(graph.outputs.values(), ())
    for value in reversed(graph.computed()):
        for place, operand in enumerate(value.operands):
            # A condition that is older than a node can be tested before it.
            nest = tuple(
                own for own in nests[value] + _guard_of_side(value, place) if _age(own.condition) < _age(operand)
            )
            nests[operand] = tuple(own for own in nests.get(operand, nest) if own in nest)
    guards, work = dict[Value, _Guard](), defaultdict[_Guard, int](int)
    for value in graph.computed():
        if nest := nests[value.operands[0] if value.made_by(loops.Result) else value]:
            guards[value] = nest[0]
            work[nest[0]] += _work(value)
    return {value: guard for value, guard in guards.items() if work[guard] >= _WORTH_SKIPPING}


def _work(value: Value) -> int:
    """Estimates it by the elements that a node reads and writes."""
    if loops.loop_of(value):
        return _WORTH_SKIPPING
    if value.made_by((primitives.LookUp, primitives.Take)):  # it reads no more of its table than it writes
        return 2 * value.size
    if value.made_by(EncodedMatMul):
        return value.size * value.operands[0].shape[-1]
    return 0 if value.made_by(_CHEAP) else value.size + sum(operand.size for operand in value.operands)


def _in_groups(graph: Graph, guards: dict[Value, _Guard]) -> list[tuple[_Guard | None, list[Value]]]:
    """Returns the values in groups with one guard, in an order in which the groups can run.

    A value's stage counts the branches that must have ended before it. So two Ifs on one condition stay apart if the
    second needs the first one's result.
    """
    stages: dict[Value, int] = {}
    groups: dict[tuple[int, _Guard | None], list[Value]] = defaultdict(list)
    for value in graph.computed():
        guard = guards.get(value)
        needed = (*value.operands, guard.condition) if guard else value.operands
        stages[value] = max(stages.get(x, 0) + (guards.get(x, guard) != guard) for x in needed)
        groups[stages[value], guard].append(value)
    return [(guard, groups[stage, guard]) for stage, guard in sorted(groups, key=lambda key: (key[0], bool(key[1])))]


def _branch(guard: _Guard, members: Sequence[Value], results: Sequence[Value], new: dict[Value, Value]) -> list[Value]:
    inside: dict[Value, Value] = {}
    outer: dict[Value, Value] = {}

    def within(x: Value) -> Value:
        return inside.get(x, x) if x in inside or x.data is not None else outer.setdefault(x, Value(x.shape, x.dtype))

    for value in members:
        inside[value] = value.with_operands([within(operand) for operand in value.operands])
    assert results[-1].producer is not None
    with coming_from(results[-1].producer.origins):
        condition = tensors.reshape(new.get(guard.condition, guard.condition), ())
        inputs = {loops.RUNNING: Value((), condition.dtype)} | {f"outer {n}": x for n, x in enumerate(outer.values())}
        body = skip_untaken(Graph(inputs, {f"result {place}": inside[x] for place, x in enumerate(results)}))
        whole = loops.Loop(body, 1)(condition if guard.wanted else ~condition, *(new.get(x, x) for x in outer))
        return [tensors.reshape(loops.Result(name)(whole), x.shape) for name, x in zip(body.outputs, results)]
