"""Tracks where each value of a graph lives on a CPU, and adds the kernels that copy it to another layout."""

from collections.abc import Mapping, Sequence

import numpy as np

from ...compiler.ir.dtypes import Number
from ...compiler.ir.graph import Graph, Value
from ...compiler.ir.primitives import Window
from ...compiler.plan.calls import ceiling
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import Layout, channels_last
from ...compiler.plan.views import View
from .clang import Machine
from .maps import map_elements
from .moves import pad
from .packing import CpuPacking
from .serial import scatter
from .transpose import is_transposition, transpose


class CpuLayout(Layout):
    def __init__(
        self, graph: Graph, machine: Machine, inputs: Mapping[str, View] | None = None, in_place: Sequence[str] = ()
    ) -> None:
        super().__init__(graph, inputs, in_place)
        self.machine, self.readers = machine, graph.readers()
        self._unpacked: dict[tuple[object, ...], View] = {}
        self._padded: dict[tuple[Value, Number], tuple[View, Window]] = {}

    def weights(self, value: Value) -> np.ndarray:
        return CpuPacking(self.machine).stored(value)

    def write(self, target: View, formula: Formula) -> None:
        source = formula.views[0] if formula.only_reads else None
        if source and is_transposition(target, source):
            self.add(transpose(target, source, self.machine))
        else:
            self.add(map_elements(target, formula, self.machine))

    def put_row(self, rows: View, number: View, row: View) -> None:
        self.add(scatter(rows, number, row, None))

    def unpacked(self, value: Value, inner_axis: int | None = None) -> View:
        """Returns a view that stores the value in its own type, contiguous along `inner_axis` if that is given."""
        source = self.view(value)
        if source.dtype == value.dtype and (inner_axis is None or source.runs_along(inner_axis)):
            return source
        order = sorted(source.order, key=lambda axis: inner_axis is not None and axis == inner_axis % value.rank)
        if (key := (value, *order)) not in self._unpacked:
            self._unpacked[key] = self.copy(source, self.new_view(value, order)).needing({})
        return self._unpacked[key]

    def in_whole_vectors(self, value: Value, lanes: int) -> View:
        """Returns a view whose last axis is either broadcast, or contiguous with room for a whole last vector."""
        source, extents = self.view(value), self.extents(value)
        length = source.shape[-1]
        if length == 1 or not source.strides[-1] or (source.runs_along(-1) and length % lanes == 0):
            return source
        if (key := (source, lanes, *extents.items())) not in self._unpacked:  # the layers of a model share one mask
            roomy = View.new((*source.shape[:-1], ceiling(length, lanes) * lanes), value.dtype)
            target = roomy.narrow(value.rank - 1, 0, length).needing(extents)
            self._unpacked[key] = self.copy(source, target).needing({})
        return self._unpacked[key]

    def with_margins(self, image: Value, window: Window, fill: Number, order: Sequence[int] = ()) -> View:
        """Returns the image inside the window's margins. An earlier copy serves if its margins are wide enough."""
        sides = list(map(sum, zip(image.shape[2:], window.before, window.after)))
        pixels, made_for = self._padded.get((image, fill), (None, window))
        if not pixels or np.less(made_for.before + made_for.after, window.before + window.after).any():
            source = self.view(image)
            order = order or (channels_last(image.rank) if source.runs_along(1) else range(image.rank))
            pixels, made_for = View.new((*image.shape[:2], *sides), image.dtype, order), window
            before = (0, 0, *window.before)
            extents = {axis: extent.shifted(before[axis]) for axis, extent in self.extents(image).items()}
            self.add(pad(pixels.needing(extents), source, before, fill))
            self._padded[image, fill] = pixels, window
        for axis, (made, wanted, side) in enumerate(zip(made_for.before, window.before, sides), start=2):
            pixels = pixels.narrow(axis, made - wanted, side)
        return pixels
