"""Gives a graph the inputs and outputs that its callers see: float32 for halves, and nothing for what is empty."""

from ..ir.dtypes import FLOAT, HALF
from ..ir.graph import Graph, Value, coming_from


def set_boundary(graph: Graph) -> Graph:
    inputs = {name: Value(value.shape, FLOAT) if value.dtype == HALF else value for name, value in graph.inputs.items()}
    narrowed = {}
    for name, value in graph.inputs.items():
        with coming_from([name]):
            narrowed[value] = inputs[name].convert(value.dtype)
    outputs = {}
    for name, value in graph.rewritten(lambda *_: None, lambda leaf: narrowed.get(leaf, leaf)).outputs.items():
        with coming_from([name]):
            outputs[name] = value.convert(FLOAT) if value.dtype == HALF else value
    return Graph(*({name: value for name, value in side.items() if value.size} for side in (inputs, outputs)))
