"""Leaves no Pad: one before a convolution widens its margins, and any other becomes a choice that needs no kernel."""

from dataclasses import replace

import numpy as np

from ..ir import tensors
from ..ir.graph import Graph, Value, constant
from ..ir.levels import is_byte
from ..ir.primitives import Conv, Pad


def dissolve_pads(graph: Graph) -> Graph:
    return graph.rewritten(_into_margins).rewritten(_as_choice)


def _into_margins(value: Value, operands: list[Value]) -> Value | None:
    conv, pad = (item.producer and item.producer.primitive for item in (value, operands[0]))
    if not (isinstance(conv, Conv) and isinstance(pad, Pad)) or any(pad.before[:2] + pad.after[:2]):
        return None
    if conv.widens and is_byte(operands[0].dtype) and not any(conv.window.before + conv.window.after):
        conv = replace(conv, fill=int(pad.fill))
    if pad.fill != conv.fill:
        return None
    before, after = (
        tuple(np.add(own, more[2:]).tolist())
        for own, more in ((conv.window.before, pad.before), (conv.window.after, pad.after))
    )
    return replace(conv, window=replace(conv.window, before=before, after=after))(operands[0].operands[0], operands[1])


def _as_choice(value: Value, operands: list[Value]) -> Value | None:
    if not isinstance(pad := value.producer and value.producer.primitive, Pad):
        return None
    (x,) = operands
    places = {axis: np.arange(size) - pad.before[axis] for axis, size in enumerate(value.shape) if size > x.shape[axis]}
    padded = tensors.take(x, places)
    for axis, along in places.items():
        is_inside = tensors.along(constant((along >= 0) & (along < x.shape[axis])), axis, x.rank)
        padded = is_inside.select(padded, pad.fill)
    return padded
