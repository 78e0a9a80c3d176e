"""Has a product find the mean and the deviation of its left operand's rows, so that a norm needs no launch.

The product multiplies the rows as they are, and its formula then corrects the sums.
"""

import numpy as np

from ...compiler.codegen.expr import Call, Conditional, Expr, address_of, cast, maximum
from ...compiler.ir.dtypes import FLOAT, HALF
from ...compiler.ir.expression import Operand
from ...compiler.ir.layers import Standardise
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .addresses import VECTOR_LANE
from .fragments import FRAGMENT
from .kernel import LANE, Kernel
from .matrices import MatrixReader
from .reader import Produced, in_registers
from .results import DOWN, NOTES, PartialSums

_MEAN, _FACTOR = in_registers(), in_registers()
_SQUARES, _SUM, _ORIGIN = range(3)  # a row's notes


def standardised_sums(norm: Standardise, weights: np.ndarray, shape: tuple[int, ...]) -> Formula:
    """Returns what the sums would be if the rows had been standardised. The weights are (depth, column)."""
    sums, factor, mean, column_sum = (Operand(FLOAT, place) for place in range(4))
    if not norm.centres:
        return Formula(sums * factor, (None, _FACTOR.broadcast(shape)))
    assert weights.dtype == HALF
    views = _FACTOR, _MEAN, View.of(weights.sum(0, np.float64).astype(FLOAT))
    return Formula((sums - mean * column_sum) * factor, (None, *(view.broadcast(shape) for view in views)))


class RowStatistics:
    """Declares a thread's part of the sums over some rows.

    Elements are measured from their row's first, so that a large mean does not swamp the variance.
    """

    def __init__(self, kernel: Kernel, norm: Standardise, rows: int) -> None:
        self._kernel, self._centres = kernel, norm.centres
        self._notes = kernel.filled("f32", "statistics", rows, NOTES, value=0)

    def start(self, row: Expr, reader: MatrixReader, line: Expr) -> None:
        if self._centres:
            reader.along_depth(address_of(self._notes[row][_ORIGIN]), 1, line, 0)

    def add(self, row: Expr, fragment: Expr, is_inside: Expr) -> None:
        kernel, notes = self._kernel, self._notes[row]
        halves = kernel.let("halves", cast("Halves", fragment), "Halves")
        origin = kernel.let("origin", Conditional(is_inside, notes[_ORIGIN], 0), "f32")  # the others are zeros
        with kernel.each_lane(FRAGMENT) as lane:
            element = cast("f32", halves[lane])
            element = kernel.let("element", element - origin if self._centres else element, "f32")
            kernel.update(notes[_SQUARES], "+=", element * element)
            if self._centres:
                kernel.update(notes[_SUM], "+=", element)

    def put(self, row: Expr, sharers: int, partial: PartialSums, part: Expr | int, down: Expr) -> None:
        """Adds up the parts of `sharers` neighbouring lanes, and stores them after a row of sums."""
        kernel, notes = self._kernel, self._notes[row]
        for mask in (1 << bit for bit in range(sharers.bit_length() - 1)):
            with kernel.each("note", 1 + self._centres) as note:
                kernel.update(notes[note], "+=", kernel.shuffle("other", notes[note], mask))
        with kernel.when((LANE % sharers).equals(0) & (down < partial.rows)):
            address = address_of(partial.array[part][down][partial.columns])
            kernel.call("STORE", "f32", NOTES, address, notes[VECTOR_LANE])


def finished_statistics(partial: PartialSums, norm: Standardise, depth: int) -> Produced:
    kernel, share = partial.kernel, f"(f32){1 / depth!r}"
    notes = partial.total("notes", partial.columns, NOTES)
    distance = kernel.let("distance", notes[_SUM] * share, "f32")
    variance = kernel.let("variance", notes[_SQUARES] * share - distance * distance, "f32")
    # MAX passes on a NaN that comes second.
    factor = kernel.let("factor", Call("reciprocal_root", maximum(0, variance) + f"(f32){norm.epsilon!r}"), "f32")
    if norm.centres:  # a row of equal numbers leaves only the rounding of its sums, which the factor would magnify
        kernel.assign(factor, Conditional(notes[_SQUARES].equals(0), 0, factor))
    origin = partial.array[0][DOWN][partial.columns + _ORIGIN]  # each part has the same
    return {_FACTOR.storage: factor, _MEAN.storage: kernel.let("mean", origin + distance, "f32")}
