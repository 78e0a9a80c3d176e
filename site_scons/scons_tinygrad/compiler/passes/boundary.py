"""Gives a graph the inputs and outputs that its callers see: float32 for halves, and nothing for what is empty."""

from ..ir.dtypes import FLOAT, HALF
from ..ir.graph import Graph, Value, coming_from
from ..ir.primitives import Append


def set_boundary(graph: Graph) -> Graph:
    inputs = {name: Value(value.shape, FLOAT) if value.dtype == HALF else value for name, value in graph.inputs.items()}
    narrowed = {}
    for name, value in graph.inputs.items():
        with coming_from([name]):
            narrowed[value] = inputs[name].convert(value.dtype)
    outputs, appended = {}, dict[Value, Value]()

    def appending_to_floats(value: Value, operands: list[Value]) -> Value | None:
        """A cache of halves is stored in float32 too, and is narrowed only where it is read."""
        if not (value.made_by(Append) and value.producer and value.dtype == HALF and value.operands[0] in narrowed):
            return None
        wide = value.producer.primitive(operands[0].operands[0], operands[1].convert(FLOAT), *operands[2:])
        appended[narrow := wide.convert(HALF)] = wide
        return narrow

    for name, value in graph.rewritten(appending_to_floats, lambda leaf: narrowed.get(leaf, leaf)).outputs.items():
        with coming_from([name]):
            outputs[name] = appended.get(value, value.convert(FLOAT) if value.dtype == HALF else value)
    return Graph(*({name: value for name, value in side.items() if value.size} for side in (inputs, outputs)))
