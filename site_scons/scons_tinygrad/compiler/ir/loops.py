"""A graph that runs up to a known number of times. A back end writes its kernels once."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...formats.manifest import MAX_ITERATIONS
from . import checks, integers, interpreter, tensors
from .dtypes import BOOL, INT32, Unsupported
from .graph import Graph, Primitive, Shape, Value, constant

_WORTH_A_LOOP = 9  # iterations. Fewer are written out, which saves copying what they carry
ITERATION, RUNNING = "iteration", "running"

# Takes the iteration's number and the carried values. Returns the next carried values, and a row of each stack.
Step = Callable[[Value, list[Value]], tuple[list[Value], list[Value]]]


@dataclass(frozen=True, eq=False)
class Loop(Primitive):
    """Its operands are the body's inputs, in order, and its results are read by `Result`.

    An output of the body with an input's name is carried to the next iteration, as ITERATION is. Any other is stacked.
    If it has the input RUNNING, it ends before the first iteration at which that is false. The rows that it then leaves
    out of a stack may hold anything.
    """

    body: Graph
    count: int

    folds = False

    def result(self, *operands: Value) -> tuple[Shape, np.dtype]:
        if [(x.shape, x.dtype) for x in operands] != [(x.shape, x.dtype) for x in self.body.inputs.values()]:
            raise ValueError("its body takes other values")
        return (), np.dtype(object)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        known = dict(zip(self.body.inputs, operands))
        rows = {name: self.body.outputs[name] for name in self.stacked}
        stacks = {name: np.zeros((self.count, *row.shape), row.dtype) for name, row in rows.items()}
        for number in range(self.count):
            if not known.get(RUNNING, True):
                break
            known |= interpreter.interpret(self.body, known)
            for name, rows_so_far in stacks.items():
                rows_so_far[number] = known[name]
        return np.array(known | stacks, object)

    @property
    def has_condition(self) -> bool:
        return RUNNING in self.body.inputs

    @property
    def carried(self) -> list[str]:
        return [name for name in self.body.outputs if name in self.body.inputs]

    @property
    def stacked(self) -> list[str]:
        return [name for name in self.body.outputs if name not in self.body.inputs]

    @property
    def iterations(self) -> int:
        """Counts those of the loops inside it too. The runtime counts those of a loop with a condition."""
        own = 1 if self.has_condition else self.count
        return own * max((loop.iterations for loop in loops_in(self.body)), default=1)


@dataclass(frozen=True)
class Result(Primitive):
    name: str

    folds = False

    def result(self, whole: Value) -> tuple[Shape, np.dtype]:
        loop = loop_of(whole)
        assert loop is not None
        last = loop.body.outputs[self.name]
        return (last.shape if self.name in loop.body.inputs else (loop.count, *last.shape)), last.dtype

    def evaluate(self, results: np.ndarray) -> np.ndarray:
        return results.item()[self.name]


def loop_of(value: Value) -> Loop | None:
    primitive = value.producer and value.producer.primitive
    return primitive if isinstance(primitive, Loop) else None


def loops_in(graph: Graph) -> list[Loop]:
    return [loop for value in graph.computed() if (loop := loop_of(value))]


def in_loops_too(apply: Callable[[Graph], Graph], graph: Graph) -> Graph:
    """For a pass that keeps the types of a graph's inputs and outputs."""

    def with_new_body(value: Value, operands: list[Value]) -> Value | None:
        loop = loop_of(value)
        return replace(loop, body=in_loops_too(apply, loop.body))(*operands) if loop else None

    return apply(graph.rewritten(with_new_body) if loops_in(graph) else graph)


def stand_ins(count: int, initial: Sequence[Value]) -> tuple[Value, list[Value]]:
    """Returns placeholders for the iteration's number and the carried values, with which a body is traced."""
    iteration = integers.promise(Value((), INT32), 0, count - 1)
    return iteration, [Value(x.shape, x.dtype) if x.size else x for x in initial]


def stack(rows: Sequence[Value]) -> Value:
    return tensors.concat([tensors.reshape(row, (1, *row.shape)) for row in rows], 0)


def row_at(rows: Value, iteration: Value) -> Value:
    return tensors.reshape(tensors.take(rows, {0: tensors.flatten(iteration)}), rows.shape[1:])


def repeat(
    count: int, initial: Sequence[Value], step: Step, *, has_condition: bool = False
) -> tuple[list[Value], list[Value]]:
    """Returns the final carried values, and the stacks. A step keeps the shapes and types of what it carries.

    With `has_condition`, the first carried value says whether another iteration follows.
    """
    if count < _WORTH_A_LOOP and not has_condition:
        carried, iterations = list(initial), []
        for number in range(count):
            carried, rows = step(constant(number, INT32), carried)
            iterations.append(rows)
        return carried, [stack(rows) for rows in zip(*iterations)]
    iteration, given = stand_ins(max(count, 2), initial)
    with checks.collecting() as inner:
        carried, rows = step(iteration, given)
    has_failed = [Value((), BOOL) for _ in inner]
    finals, stacks = _looped(
        count,
        [constant(0, INT32), *initial, *[constant(False)] * len(inner)],
        [iteration, *given, *has_failed],
        [iteration + 1, *carried, *(before | fails for before, (_, fails) in zip(has_failed, inner))],
        rows,
        [ITERATION, RUNNING] if has_condition else [ITERATION],
    )
    checks.add((which, fails) for (which, _), fails in zip(inner, finals[1 + len(given) :]))
    return finals[1 : 1 + len(given)], stacks


def _looped(
    count: int, initial: list[Value], given: list[Value], carried: list[Value], rows: list[Value], named: list[str]
) -> tuple[list[Value], list[Value]]:
    """`named` names the first carried values. What the body computes from outer values alone stays outside it."""
    carried_names = [*named, *(f"carried {place}" for place in range(len(named), len(given)))]
    row_names = [f"row {place}" for place in range(len(rows))]
    outputs = {name: x for name, x in zip([*carried_names, *row_names], [*carried, *rows]) if x.size}
    inside: dict[Value, Value] = {x: x for x in given}
    outer: dict[Value, Value] = {}

    def within(x: Value) -> Value:
        if x in inside or x.data is not None:
            return inside.get(x, x)
        return outer.setdefault(x, Value(x.shape, x.dtype))

    for value in Graph({}, outputs).computed():
        if any(operand in inside for operand in value.operands):
            inside[value] = value.with_operands([within(operand) for operand in value.operands])
    outputs = {name: within(x) for name, x in outputs.items()}
    inputs = {name: x for name, x in zip(carried_names, given) if x.size}
    loop = Loop(Graph(inputs | {f"outer {place}": x for place, x in enumerate(outer.values())}, outputs), count)
    if loop.iterations > MAX_ITERATIONS:
        raise Unsupported(f"takes {loop.iterations} iterations, and the limit is {MAX_ITERATIONS}")
    operands = [*(x for x in initial if x.size), *outer]
    known = loop.evaluate(*(x.array() for x in operands)).item() if all(x.data is not None for x in operands) else None
    whole = loop(*operands)

    def result(name: str, shape: Shape, dtype: np.dtype) -> Value:
        if not math.prod(shape):
            return constant(np.zeros(shape, dtype))
        return constant(known[name]) if known else Result(name)(whole)

    finals = [result(name, x.shape, x.dtype) for name, x in zip(carried_names, given)]
    return finals, [result(name, (count, *x.shape), x.dtype) for name, x in zip(row_names, rows)]


def computed_in_loops_too(graph: Graph) -> Iterator[Value]:
    for value in graph.computed():
        yield from computed_in_loops_too(loop.body) if (loop := loop_of(value)) else [value]
