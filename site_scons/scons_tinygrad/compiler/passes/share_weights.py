"""Lets every use of a weight read one packed copy of it.

A back end packs a product's weights in panels, whose best width depends on the product's number of rows. If uses
differ in that, one width is chosen for them all. A table that is also a product's weights, as a tied embedding is, is
read from those panels. The planner stores equal arrays once, so a use that this pass misses only costs room.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Protocol

import numpy as np

from ..ir import tensors
from ..ir.dtypes import INT32, is_float
from ..ir.graph import Graph, Value, constant
from ..ir.interning import interned
from ..ir.loops import computed_in_loops_too, in_loops_too
from ..ir.primitives import Conv, MatMul, Take

_SMALLEST_SHARED = 4096  # elements


class Use(NamedTuple):
    """The sizes of a product, and the type of its operands."""

    stacks: int
    rows: int
    columns: int
    depth: int
    dtype: np.dtype


class Packing(Protocol):
    """How a back end lays out the weights of a product."""

    def panel_width(self, uses: Sequence[Use]) -> int:
        """Returns the width that costs these uses the least."""

    def packed(self, weights: np.ndarray, dtype: np.dtype, width: int) -> np.ndarray:
        """Lays out a (depth, columns) matrix as a product of operands of `dtype` reads it. It only moves elements."""

    def stored(self, weights: Value) -> np.ndarray:
        """Returns a constant in the type in which kernels read it."""


def share_weights(graphs: Sequence[Graph], packing: Packing) -> list[Graph]:
    """The graphs are an artifact's variants, which share their weights too."""
    values = [value for graph in graphs for value in computed_in_loops_too(graph)]
    arrays = {value: array for value in values if (array := weights_of(value)) is not None}
    uses, needing_a_width = defaultdict[int, list[Use]](list), set[int]()
    for value, array in arrays.items():
        if not value.made_by(Take):
            uses[id(array)].append(_use_of(value))
        # Equal matrix products pack alike anyway. Convolutions may not, if their images are laid out differently.
        if value.made_by(Take) or len(uses[id(array)] if value.made_by(Conv) else set(uses[id(array)])) > 1:
            needing_a_width.add(id(array))
    widths = {key: packing.panel_width([*dict.fromkeys(own)]) for key, own in uses.items() if key in needing_a_width}

    def sharing(value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        array, primitive = weights_of(value), value.producer.primitive
        if id(array) not in widths:
            return None
        if isinstance(primitive, Conv | MatMul):
            return replace(primitive, panel_width=widths[id(array)])(*operands)
        assert isinstance(primitive, Take)
        return _from_panels(primitive, operands[0], operands[1], packing, uses[id(array)][0].dtype, widths[id(array)])

    return [in_loops_too(lambda own: own.rewritten(sharing), graph) if widths else graph for graph in graphs]


def weights_of(value: Value) -> np.ndarray | None:
    """Returns the interned constant that a node reads. A matrix comes with the axis that a table is indexed by last."""
    primitive = value.producer and value.producer.primitive
    if not isinstance(primitive, Conv | MatMul | Take):
        return None
    weights = value.operands[0 if isinstance(primitive, Take) else 1]
    if weights.data is None or weights.size < _SMALLEST_SHARED or not is_float(weights.dtype):
        return None
    if isinstance(primitive, Take):
        is_table = weights.rank == 2 and len(primitive.axes) == 1
        return interned(np.moveaxis(weights.data, primitive.axes[0], -1)) if is_table else None
    if isinstance(primitive, Conv):
        return interned(weights.data)
    return interned(weights.data.reshape(weights.shape[-2:])) if math.prod(weights.shape[:-2]) == 1 else None


def _use_of(product: Value) -> Use:
    assert product.producer is not None
    primitive, weights = product.producer.primitive, product.operands[1]
    stacks, filters = (primitive.groups, weights.shape[0]) if isinstance(primitive, Conv) else (1, weights.shape[-1])
    return Use(stacks, product.size // filters, filters // stacks, weights.size // filters, weights.dtype)


def _from_panels(take: Take, table: Value, indices: Value, packing: Packing, dtype: np.dtype, width: int) -> Value:
    """An element's place in the panels is the sum of a term for its column and a term for its depth."""
    assert table.data is not None
    matrix = np.moveaxis(packing.stored(table) if table.small_type is None else table.data, take.axes[0], -1)
    marks = np.zeros(matrix.shape, INT32)
    marks[:, 0], marks[0] = -np.arange(len(marks)), 1 + np.arange(marks.shape[1])
    marks = packing.packed(marks, dtype, width).ravel()
    places = np.flatnonzero(marks)
    found, first_places = np.unique(marks[places], return_index=True)  # panels may overlap
    column_starts, later_depths = places[first_places][found > 0], places[first_places][found < 0][::-1]
    starts = tensors.take(constant(column_starts, INT32), {0: indices})
    offsets = constant([0, *(later_depths - column_starts[0])], INT32)
    panels = interned(np.ascontiguousarray(packing.packed(matrix, dtype, width)).reshape(-1))
    rows = tensors.look_up(Value(panels.shape, table.dtype, panels), tensors.along(starts, 0, 2) + offsets)
    return tensors.move_axis(rows, 0, take.axes[0])
