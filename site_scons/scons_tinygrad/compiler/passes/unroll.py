"""Rewrites loops for a back end that has none, or that cannot test a condition."""

from dataclasses import replace

from ...errors import NodesRefused
from ..ir import loops, tensors
from ..ir.graph import Graph, Value
from ..ir.primitives import Take

MAX_ITERATIONS = 1024
_WAS_RUNNING = {loops.RUNNING: "was running"}


def run_every_iteration(graph: Graph) -> Graph:
    """Replaces each loop that has a condition with one whose iterations after the end change nothing."""

    def counted(value: Value, operands: list[Value]) -> Value | None:
        if not (loop := loops.loop_of(value)):
            return None
        assert value.producer is not None
        body = run_every_iteration(loop.body)
        if loop.has_condition:
            is_running, outputs = body.inputs[loops.RUNNING], dict(body.outputs)
            for name in (name for name in loop.carried if name != loops.ITERATION):
                outputs[name] = is_running.select(outputs[name], body.inputs[name])
            sides = ({_WAS_RUNNING.get(name, name): x for name, x in side.items()} for side in (body.inputs, outputs))
            body = Graph(*sides)
        new = replace(loop, body=body)
        if new.iterations > MAX_ITERATIONS and (loop.has_condition or new.iterations > loop.iterations):
            raise NodesRefused(
                f"node {value.producer.origins[0]!r} ends where the data says, and this profile runs every iteration "
                f"that a loop may take, up to {MAX_ITERATIONS}. Export the loop with such a count.",
                value.producer.origins,
            )
        return new(*operands)

    def renamed(value: Value, operands: list[Value]) -> Value | None:
        result = value.producer and value.producer.primitive
        if isinstance(result, loops.Result):
            return loops.Result(_WAS_RUNNING.get(result.name, result.name))(*operands)
        return counted(value, operands)

    return graph.rewritten(renamed) if loops.loops_in(graph) else graph


def unroll_loops(graph: Graph) -> Graph:
    return _unrolled(run_every_iteration(graph))


def _unrolled(graph: Graph) -> Graph:
    results: dict[Value, dict[str, Value]] = {}

    def written_out(value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        primitive = value.producer.primitive
        if isinstance(primitive, loops.Result):
            return results[value.operands[0]][primitive.name]
        if isinstance(primitive, loops.Loop):
            if primitive.iterations > MAX_ITERATIONS:
                raise NodesRefused(
                    f"node {value.producer.origins[0]!r} takes {primitive.iterations} iterations, and with tinygrad's "
                    f"kernels the limit is {MAX_ITERATIONS}.",
                    value.producer.origins,
                )
            results[value] = _iterations(primitive, operands)
        return None

    return graph.rewritten(written_out) if loops.loops_in(graph) else graph


def _iterations(loop: loops.Loop, operands: list[Value]) -> dict[str, Value]:
    body, known, iterations = _unrolled(loop.body), dict(zip(loop.body.inputs, operands)), []
    names = {value: name for name, value in body.inputs.items()}
    for _ in range(loop.count):
        iterations.append(
            body.rewritten(_as_slices, lambda leaf: known[names[leaf]] if leaf in names else leaf).outputs
        )
        known.update(iterations[-1])
    return known | {name: loops.stack([iteration[name] for iteration in iterations]) for name in loop.stacked}


def _as_slices(value: Value, operands: list[Value]) -> Value | None:
    """The iteration's number is now a constant."""
    take = value.producer and value.producer.primitive
    return tensors.take(operands[0], dict(zip(take.axes, operands[1:]))) if isinstance(take, Take) else None
