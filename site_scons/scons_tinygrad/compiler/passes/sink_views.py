"""Moves a Transpose or a Reshape that follows a product behind the arithmetic after it, which can then fuse."""

import numpy as np

from ..ir import tensors
from ..ir.graph import Elementwise, Graph, Primitive, Value
from ..ir.primitives import Conv, MatMul, Reduce, Reshape, Transpose


def sink_views(graph: Graph) -> Graph:
    readers, exported = graph.readers(), set(graph.outputs.values())
    open_ended: set[Value] = set()  # a product, or what has followed one so far with no other reader

    def only_feeds_arithmetic(value: Value) -> bool:
        return value not in exported and all(reader.made_by(Elementwise) for reader in readers[value])

    def starts_a_row(value: Value) -> bool:
        """It had better fuse with the reduction. A norm of halves begins by widening them."""
        primitives = (reader.producer and reader.producer.primitive for reader in readers[value])
        is_reduced = any(isinstance(item, Reduce) and value.rank - 1 in item.axes for item in primitives)
        return is_reduced and len(readers[value]) > 1

    def moved(value: Value, operands: list[Value]) -> Value:
        assert value.producer is not None
        primitive, pairs = value.producer.primitive, zip(value.operands, operands)
        if isinstance(primitive, Elementwise) and not starts_a_row(value):
            leaders = [new for old, new in pairs if new in open_ended and only_feeds_arithmetic(old)]
            leader = max((new for new in leaders if new.shape == value.shape), key=_age, default=None)
            result = _beneath(primitive, operands, leader) if leader else primitive(*operands)
            is_open = leader is not None
        else:
            result = primitive(*operands)
            follows = value.made_by((Reshape, Transpose)) and operands[0] in open_ended
            is_open = value.made_by((Conv, MatMul)) or (follows and len(readers[value.operands[0]]) == 1)
        if is_open:
            open_ended.add(result)
        return result

    return graph.rewritten(moved)


def _age(value: Value) -> int:
    return value.producer.age if value.producer else 0


def _beneath(arithmetic: Primitive, operands: list[Value], leader: Value) -> Value:
    """The same result, computed before the views that made the leader."""
    view = leader.producer and leader.producer.primitive
    if isinstance(view, Transpose):
        sources = [_untransposed(operand, view) for operand in operands]
    elif isinstance(view, Reshape) and all(operand.size in (1, leader.size) for operand in operands):
        sources = [tensors.reshape(item, leader.operands[0].shape if item.size > 1 else ()) for item in operands]
    else:
        return arithmetic(*operands)
    return view(_beneath(arithmetic, sources, leader.operands[0]))


def _untransposed(x: Value, transpose: Transpose) -> Value:
    if x.producer and x.producer.primitive == transpose:
        return x.operands[0]
    if not x.rank:
        return x
    lined_up = tensors.reshape(x, (*[1] * (len(transpose.axes) - x.rank), *x.shape))
    return tensors.transpose(lined_up, np.argsort(transpose.axes).tolist())
