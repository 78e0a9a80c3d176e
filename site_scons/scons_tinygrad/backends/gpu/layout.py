"""The layout of a graph on a GPU, where a launch costs more than most arithmetic.

So a value that is only an expression is not computed until it must be: a kernel that reads it may take its formula.
Kernels are written last, when steps that can share a launch have been merged.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ... import events
from ...compiler.ir.dtypes import FLOAT, FLOATS_OF_16_BITS
from ...compiler.ir.expression import Operand
from ...compiler.ir.graph import Graph, Value
from ...compiler.ir.primitives import Concat, Reshape, Slice, Take, Transpose
from ...compiler.ir.scalars import apply
from ...compiler.plan.calls import KernelCall
from ...compiler.plan.formula import Formula
from ...compiler.plan.layout import Layout
from ...compiler.plan.views import View
from .gpu import Gpu
from .maps import Map
from .merging import merged_steps
from .ordered import scatter
from .scalar_text import AS_STORED
from .steps import Step, Work, calls_of, joined_origins

CHEAP = 8  # the work of a formula that may be computed several times over


class GpuLayout(Layout):
    def __init__(
        self, graph: Graph, gpu: Gpu, inputs: Mapping[str, View] | None = None, in_place: Sequence[str] = ()
    ) -> None:
        super().__init__(graph, inputs, in_place)
        self.gpu, self.readers, self._exported = gpu, graph.readers(), set(graph.roots)
        self._deferred: dict[Value, tuple[Formula, tuple[str, ...]]] = {}
        self._steps: list[Step] = []
        self.folded_norms: set[Value] = set()  # which the products that read them compute
        self._stored: dict[Hashable, View] = {}

    def is_private(self, value: Value) -> bool:
        return len(self.readers[value]) + (value in self._exported) == 1

    def place_rows(self, value: Value) -> View:
        """Places a product's result. One that is only transposed, as attention's heads are, is laid out for that."""
        last = value
        while self.readers[last] and self.is_private(last) and (last := self.readers[last][0]).made_by(Reshape):
            pass
        if last is not value and last.producer and isinstance(transpose := last.producer.primitive, Transpose):
            wanted = View.new(last.operands[0].shape, value.dtype, transpose.axes).reshape(value.shape)
            if wanted and transpose.axes[-1] == last.rank - 1:
                return self.place(value, wanted.order if last.operands[0] is not value else transpose.axes)
        return self.place(value, range(value.rank))

    def defer(self, value: Value, formula: Formula) -> None:
        if formula.only_reads and not formula.operands[0].picks and formula.operands[0].dtype == value.dtype:
            self.views[value] = formula.operands[0]
            return
        if value.dtype in FLOATS_OF_16_BITS and not formula.only_reads and self._uses(value) > 1:
            # One use may store it and another take its formula. They must agree, as in `x == MaxPool(x)`.
            formula = replace(formula, expression=apply(AS_STORED, formula.expression))
        self._deferred[value] = formula, self.origins
        in_parts = formula.work <= CHEAP and all(reader.made_by((Slice, Take)) for reader in self.readers[value])
        if not (self.is_private(value) or in_parts or formula.only_reads or _only_widens(formula)):
            self.view(value)

    def _uses(self, value: Value) -> int:
        """Counts a value's uses. A fused node may use it twice: in its head and in its expression."""
        return sum(operand is value for reader in self.readers[value] for operand in reader.operands)

    def peek(self, value: Value) -> Formula:
        return self._deferred[value][0] if value in self._deferred else Formula.reading(self.view(value), value.dtype)

    def formula(self, value: Value, *, if_only: Callable[[Formula], object] = bool) -> Formula:
        """Returns a value's formula for the current node to inline. One that `if_only` rejects is computed first."""
        if value in self._deferred and not if_only(self.peek(value)):
            self.view(value)
        if value in self._deferred:
            self.origins = joined_origins([self._deferred[value][1], self.origins])
        return self.peek(value)

    def view(self, value: Value, order: Iterable[int] | None = None) -> View:
        """Returns where a value is in memory. A deferred one is computed now, with its axes in `order`."""
        if value in self._deferred:
            reader, (formula, self.origins) = self.origins, self._deferred.pop(value)
            self.write(self.place(value, list(order or formula.order_for(value.shape))), formula)
            self.origins = reader
        return super().view(value)

    def unpacked(self, value: Value) -> View:
        """Returns a view that stores the value in its own type."""
        view = self.view(value)
        return view if view.dtype == value.dtype else self.copy(view, self.new_view(value))

    def move(self, value: Value, target: View) -> None:
        formula = self.formula(value)
        if not (formula.only_reads and formula.operands[0].is_same_memory(target)):
            self.write(target, formula)

    def stored(self, key: Hashable, arrange: Callable[[], np.ndarray]) -> View:
        """Stores weights once for each key, so that the steps of a recurrent network share a copy."""
        if key not in self._stored:
            self._stored[key] = View.of(np.ascontiguousarray(arrange()))
        return self._stored[key]

    def plan(self, *work: Work) -> None:
        self._steps.append(Step(work, self.origins))
        for storage in self._steps[-1].read:
            storage.intern()  # now, so that a weight which is packed for each of its uses is held only once

    def write(self, target: View, formula: Formula) -> None:
        self.plan(Map(target, formula))

    def add(self, *calls: KernelCall) -> None:
        for call in calls:
            self.plan(replace(call, origins=self.origins))

    def add_loop(self, calls: Sequence[KernelCall]) -> None:
        self.plan(*calls)

    def put_row(self, rows: View, number: View, row: View) -> None:
        self.add(*scatter(rows, number, row, None, self.gpu))

    def flush(self) -> None:
        kept = {view.storage for view in (*self.inputs.values(), *self.outputs.values())}
        steps = merged_steps(self._steps, kept) if self.gpu.is_nvidia else self._steps
        for call in calls_of(steps, self.gpu):
            for view in call.operands:
                view.storage.intern()
            self.calls.append(call)
            events.now_and_then(f"planning the kernels, {len(self.calls)} so far")
        self._steps = []

    def _suits(self, home: View, value: Value, inner_axes: list[int]) -> bool:
        """Scattered stores to an output cost less than a launch that would only put them in order."""
        is_final = any(home.storage is output.storage for output in self.outputs.values())
        only_moves = all(reader.made_by((Concat, Reshape, Transpose)) for reader in self.readers[value])
        return (is_final and only_moves) or super()._suits(home, value, inner_axes)


def _only_widens(formula: Formula) -> bool:
    steps = formula.expression.steps()
    is_widening = len(steps) == 2 and steps[0].dtype in FLOATS_OF_16_BITS and steps[1].dtype == FLOAT
    return is_widening and isinstance(steps[0], Operand) and not formula.operands[0].picks
