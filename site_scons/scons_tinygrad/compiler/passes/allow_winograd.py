"""Marks the convolutions in which the rounding of Winograd's transform does no harm.

Its errors follow the largest value nearby, so a sum that would be exactly zero or whole comes out as noise. That is
lost in a trained layer's own rounding, but not where a mask is counted, or a result with no bias is normalised.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..ir import scalars
from ..ir.dtypes import FLOAT
from ..ir.graph import Graph, Shape, Value
from ..ir.primitives import Conv

_WEIGHTS_SEEN, _MOST_HANDMADE_VALUES = 4096, 32


def allow_winograd(graph: Graph, is_worthwhile: Callable[[Conv, Shape, Shape], bool]) -> Graph:
    readers, exported = graph.readers(), set(graph.outputs.values())

    def has_bias(sums: Value) -> bool:
        """Of every filter, perhaps after a scale."""
        if sums in exported or len(readers[sums]) != 1:
            return False
        (reader,) = readers[sums]
        constants = [operand.data for operand in reader.operands if operand.data is not None]
        adds = reader.made_by(scalars.ADD) or reader.made_by(scalars.SUBTRACT)
        if not (constants and (adds or reader.made_by(scalars.MULTIPLY))):
            return False
        return (adds and bool(constants[0].all())) or has_bias(reader)

    def marked(value: Value) -> Conv | None:
        conv = value.producer and value.producer.primitive
        if (
            not isinstance(conv, Conv)
            or value.operands[0].dtype != FLOAT
            or (weights := value.operands[1].data) is None
        ):
            return None
        if not (is_worthwhile(conv, weights.shape, value.shape) and has_bias(value)):
            return None
        is_trained = len(np.unique(weights.flat[:_WEIGHTS_SEEN])) > _MOST_HANDMADE_VALUES
        return replace(conv, allows_winograd=True) if is_trained else None

    found = {value: conv for value in graph.computed() if (conv := marked(value))}
    return (
        graph.rewritten(lambda value, operands: found[value](*operands) if value in found else None) if found else graph
    )
