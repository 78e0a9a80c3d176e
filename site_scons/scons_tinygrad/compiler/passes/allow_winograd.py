"""Marks the convolutions in which the rounding of Winograd's transform does no harm.

Its errors follow the values nearby, and differ from place to place in a square. So a sum that would be whole comes out
with noise, and equal inputs get unequal results. That is lost in a trained layer's own rounding, but not where a mask
is counted, a result with no bias is normalised, or two results are compared. The kernel itself sees to inputs that are
far from the size of their neighbours.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ..ir import scalars
from ..ir.dtypes import FLOAT
from ..ir.graph import Graph, Shape, Value
from ..ir.primitives import Conv
from .ties import compared_exactly

_MOST_HANDMADE_VALUES, _MOST_IN_A_HANDMADE_FILTER = 32, 10


def _is_trained(weights: np.ndarray) -> bool:
    """A filter of zeros is exact either way."""
    filters = np.sort(weights.reshape(len(weights), -1).astype(FLOAT, copy=False))
    values = np.count_nonzero(filters[:, 1:] != filters[:, :-1], axis=1) + 1
    is_handmade = (values <= _MOST_IN_A_HANDMADE_FILTER) & filters.any(axis=1)
    return values.max() > _MOST_HANDMADE_VALUES and not is_handmade.any()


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
            or value.operands[1].small_type is not None  # the transformed weights would be float32
            or (weights := value.operands[1].data) is None
        ):
            return None
        is_allowed = is_worthwhile(conv, weights.shape, value.shape) and has_bias(value) and _is_trained(weights)
        return replace(conv, allows_winograd=True) if is_allowed else None

    exact = compared_exactly(graph)
    found = {value: conv for value in graph.computed() if value not in exact and (conv := marked(value))}
    return (
        graph.rewritten(lambda value, operands: found[value](*operands) if value in found else None) if found else graph
    )
