"""Spells out a gather from small weights as one from their bits, and the arithmetic that widens what it found."""

import functools
from collections.abc import Callable

import numpy as np

from ..ir import functions, small_floats, tensors
from ..ir.dtypes import INT32, SMALL_FLOATS, UINT8
from ..ir.encoded import EncodedMatrix, EncodedTake
from ..ir.graph import Graph, Value, constant
from ..ir.loops import in_loops_too
from ..ir.primitives import LookUp, Take
from ..plan.panels import Panels


def gather_small_weights(graph: Graph, panels_of: Callable[[EncodedMatrix], Panels]) -> Graph:
    """An encoded table is read from the panels that a product would have, so a tied embedding is stored once."""
    arrays_of = functools.cache(lambda matrix: panels_of(matrix).arrays())

    def spelled_out(value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        primitive = value.producer.primitive
        if isinstance(primitive, EncodedTake):
            return _lines(panels_of(primitive.matrix), arrays_of(primitive.matrix), operands[0])
        if (table := _small_table(value)) is None:
            return None
        bits = primitive(constant(small_floats.as_stored(table)), *operands[1:])
        return small_floats.widened(bits, table.dtype).convert(value.dtype)

    def in_one(own: Graph) -> Graph:
        has_any = any(value.made_by(EncodedTake) or _small_table(value) is not None for value in own.computed())
        return own.rewritten(spelled_out) if has_any else own

    return in_loops_too(in_one, graph)


def _small_table(value: Value) -> np.ndarray | None:
    table = value.operands[0].data if value.made_by((Take, LookUp)) else None
    return table if table is not None and table.dtype in SMALL_FLOATS else None


def _lines(panels: Panels, arrays: list[np.ndarray], indices: Value) -> Value:
    encoding, depths = panels.matrix.encoding, np.arange(panels.matrix.depth)
    line = tensors.along(functions.clamp(indices, 0, panels.matrix.lines - 1).convert(INT32), 0, 2)
    panel = line / panels.width
    in_panel = line - functions.at_most(panel * panels.width, panels.last_start)

    def found(array: np.ndarray, lines_apart: int, offsets: np.ndarray) -> Value:
        start = panel * array[0].size + (in_panel * lines_apart if lines_apart > 1 else in_panel)
        return tensors.look_up(constant(array), start + constant(offsets, INT32))

    settings = (
        small_floats.widened(found(array, 1, depths // encoding.block * panels.width), dtype)
        for array, dtype in zip(arrays[1:], panels.setting_types)
    )
    lines_apart, offsets, shifts = panels.code_places()
    codes = found(arrays[0], lines_apart, offsets)
    if codes.dtype == UINT8:
        return encoding.decoded(codes, constant(shifts, INT32), *settings)
    return encoding.decoded((codes >> constant(shifts, codes.dtype)).convert(UINT8), 0, *settings)
