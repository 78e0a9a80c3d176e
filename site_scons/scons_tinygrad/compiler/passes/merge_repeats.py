"""Computes once what the graph computes several times, as the steps of a loop do that an exporter has unrolled."""

from collections.abc import Hashable

import numpy as np

from ..ir.graph import Graph, Value
from ..ir.interning import interned
from ..ir.primitives import Pad

_SMALLEST_WEIGHTS = 256  # elements. Equal biases stay apart, so that kernels do not change with their values


def merge_repeats(graph: Graph) -> Graph:
    nodes: dict[Hashable, Value] = {}
    weights: dict[Hashable, Value] = {}
    contents: dict[Value, np.ndarray] = {}

    def identity(value: Value) -> Hashable:
        if value.data is None:
            return value
        if value not in contents:
            contents[value] = interned(value.data)
        return id(contents[value]), value.dtype, value.is_literal, id(value.levels)

    def first_of_its_kind(leaf: Value) -> Value:
        is_large = leaf.data is not None and leaf.size >= _SMALLEST_WEIGHTS
        return weights.setdefault(identity(leaf), leaf) if is_large else leaf

    def merged(value: Value, operands: list[Value]) -> Value:
        assert value.producer is not None
        primitive = value.producer.primitive
        # The fills 0.0 and -0.0 are equal to Python.
        key = (repr(primitive) if isinstance(primitive, Pad) else primitive, *map(identity, operands))
        if key not in nodes:
            nodes[key] = primitive(*operands)
        return nodes[key]

    return graph.rewritten(merged, first_of_its_kind)
