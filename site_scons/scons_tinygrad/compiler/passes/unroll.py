"""Writes each loop out, for a back end that has none."""

from ...errors import NodesRefused
from ..ir import loops, tensors
from ..ir.graph import Graph, Value
from ..ir.primitives import Take

MAX_ITERATIONS = 1024


def unroll_loops(graph: Graph) -> Graph:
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
    body, known, iterations = unroll_loops(loop.body), dict(zip(loop.body.inputs, operands)), []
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
