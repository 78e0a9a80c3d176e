"""Finds the values in which equal inputs must give equal bits, because the model later compares them exactly.

A test for peaks, `heat == max_pool(heat)`, is true all over a flat area only if no pixel there is rounded its own way.
A rank, such as an ArgMax or a TopK, is not counted: among values that are equal but for rounding, any may come first.
"""

import numpy as np

from ..ir import formulas, scalars
from ..ir.combiner import Combiner
from ..ir.graph import Elementwise, Graph, Value
from ..ir.loops import loop_of
from ..ir.primitives import Pad, Pool, Reduce, Reshape, Slice, Transpose

_COMPARISONS = (scalars.LESS, scalars.LESS_OR_EQUAL, scalars.NOT_EQUAL)
_NEARLY_ZERO = 1e-4  # a margin that the transform's rounding could exceed


def compared_exactly(graph: Graph) -> set[Value]:
    """All that such a comparison is computed from. A loop counts as one value, with all that is inside it."""
    readers, found = graph.readers(), _tests_for_peaks(graph)
    for value in reversed(graph.computed()):
        loop = loop_of(value)
        if value in found or _is_exact_comparison(value, readers[value]) or (loop and compared_exactly(loop.body)):
            found.update([value, *value.operands])
    return found


def _tests_for_peaks(graph: Graph) -> set[Value]:
    """Returns the values in which each pixel's largest neighbour meets another tensor, or goes to the caller.

    Some exporters write such a test in arithmetic alone, as `floor(heat / max_pool(heat))`.
    """
    pooled, found = set[Value](), set[Value]()
    for value in graph.computed():
        primitive = value.producer and value.producer.primitive
        varying = {operand for operand in value.operands if operand.data is None}
        if isinstance(primitive, Pool):
            if primitive.combiner is Combiner.MAXIMUM and set(primitive.window.strides) == {1}:
                pooled.add(value)
        elif varying & pooled and isinstance(primitive, Elementwise | Pad | Reshape | Slice | Transpose):
            (pooled if varying <= pooled else found).add(value)
    return found | pooled.intersection(graph.outputs.values())


def _is_exact_comparison(value: Value, readers: list[Value]) -> bool:
    if not any(map(value.made_by, _COMPARISONS)) or value.operands[0].dtype.kind != "f" or value.size == 1:
        return False
    varying = {operand for operand in value.operands if operand.data is None}
    constants = [operand.data for operand in value.operands if operand.data is not None]
    if constants:  # a threshold, unless it is the zero of a difference
        is_of_two = _is_difference(*varying) and np.abs(constants[0]).max() < _NEARLY_ZERO
    else:
        is_of_two = len(varying) == 2 and not any(map(_is_best_of_a_rank, varying))
    return is_of_two and not (readers and all(_takes_the_larger_or_smaller(own, value) for own in readers))


def _is_difference(x: Value) -> bool:
    x = x.operands[0] if x.made_by(formulas.absolute) else x
    return x.made_by(scalars.SUBTRACT) and all(operand.data is None for operand in x.operands)


def _is_best_of_a_rank(x: Value) -> bool:
    primitive = x.producer and x.producer.primitive
    return isinstance(primitive, Reduce) and primitive.may_drop_nan


def _takes_the_larger_or_smaller(reader: Value, comparison: Value) -> bool:
    """As a Relu or a Max does, whose result does not jump at a tie."""
    return reader.made_by(scalars.SELECT) and all(
        own in comparison.operands or _equals_one_of(own, comparison.operands) for own in reader.operands[1:]
    )


def _equals_one_of(x: Value, others: tuple[Value, ...]) -> bool:
    return x.data is not None and any(own.data is not None and np.array_equal(x.data, own.data) for own in others)
