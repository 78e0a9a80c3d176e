"""Folds a scale for each channel, such as a batch norm's, into the convolution before it."""

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from ..ir import scalars, tensors
from ..ir.dtypes import DOUBLE, FLOAT, HALF
from ..ir.graph import Graph, Value, coming_from
from ..ir.interning import interned
from ..ir.primitives import Conv


def fold_scales(graph: Graph) -> Graph:
    """(x * W + b) * s + c becomes x * (W s) + (b s + c). Weights that are stored in 16 or 8 bits stay so.

    So do weights whose uses have different scales, as the unrolled steps of a denoiser do, or each would need a copy.
    """
    originals: dict[Value, Value] = {}
    folded, copies = _folded(graph, originals, kept=()), defaultdict[Value, set[int]](set)
    for weights in (value.operands[1] for value in folded.computed() if _has_foldable_weights(value)):
        copies[originals.get(weights, weights)].add(id(weights.data))
    kept = {weights for weights, own in copies.items() if len(own) > 1}
    return _folded(graph, {}, kept) if kept else folded


def _folded(graph: Graph, originals: dict[Value, Value], kept: Collection[Value]) -> Graph:
    """`originals` is filled with the weights that each scaled copy was made from."""
    readers, exported = graph.readers(), set(graph.outputs.values())

    def is_private(value: Value) -> bool:
        return len(readers[value]) == 1 and value not in exported

    def folded(value: Value, operands: list[Value]) -> Value | None:
        is_scale = value.made_by(scalars.MULTIPLY)
        if not (is_scale or value.made_by(scalars.ADD)) or not (split := _with_constant(value, operands)):
            return None
        (x, number), old = split, next(operand for operand in value.operands if operand.data is None)
        conv, bias = (x.made_by(scalars.ADD) and _with_constant(x, x.operands)) or (x, None)
        # What was folded before this is private already. Only the first link of a chain needs a look at its own.
        is_chain_private = is_private(old) and all(
            is_private(part) for part in old.operands if bias and part.data is None
        )
        if not (is_chain_private and _has_foldable_weights(conv) and (is_scale or bias)) or conv.operands[1] in kept:
            return None
        assert value.producer and conv.producer and x.producer
        with coming_from(conv.producer.origins + x.producer.origins + value.producer.origins):
            if not is_scale:
                return conv + (number + bias)  # type: ignore[operator]
            image, weights = conv.operands
            copy = weights * tensors.along(number, 0, weights.rank)
            copy.data = interned(copy.array())
            originals[copy] = originals.get(weights, weights)
            scaled = conv.producer.primitive(image, copy)
            return scaled + bias * number if bias else scaled

    return graph.rewritten(folded)


def _with_constant(result: Value, operands: list[Value] | tuple[Value, ...]) -> tuple[Value, Value] | None:
    """The operand that varies, and the other, if that is finite and has one number for each channel or for all."""
    x, number = sorted(operands, key=lambda operand: operand.data is not None)
    if number.data is None or x.shape != result.shape or x.rank < 3 or x.dtype.kind != "f":
        return None
    lined_up = (1,) * (x.rank - number.rank) + number.shape
    return (x, number) if number.size == lined_up[1] and np.isfinite(number.data).all() else None


def _has_foldable_weights(value: Value) -> bool:
    stored = value.operands[1].data if value.made_by(Conv) else None
    return stored is not None and stored.dtype in (FLOAT, DOUBLE) and value.dtype != HALF
