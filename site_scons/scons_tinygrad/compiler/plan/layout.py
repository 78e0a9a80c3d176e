"""Where each value of a graph lives, and the list of kernel calls so far."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ... import events
from ..ir.extents import Extent, Extents
from ..ir.graph import Graph, Value
from ..ir.primitives import Concat, Reshape
from .calls import KernelCall
from .formula import Formula
from .views import View


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class Layout:
    def __init__(self, graph: Graph, inputs: Mapping[str, View] | None = None, in_place: Sequence[str] = ()) -> None:
        """If the graph is a loop's body, `inputs` says where its inputs are.

        The outputs that are `in_place` share the memory of the input that they append to.
        """
        self.graph = graph
        self.calls: list[KernelCall] = []
        self.origins: tuple[str, ...] = ()  # of the node that is being planned
        self.inputs = inputs or {name: View.new(value.shape, value.dtype) for name, value in graph.inputs.items()}
        for view in () if inputs else self.inputs.values():
            view.storage.is_input = True
        self.outputs = {name: View.new(value.shape, value.dtype) for name, value in graph.outputs.items()}
        self.views = {value: self.inputs[name] for name, value in graph.inputs.items()}
        self.outputs |= {name: self.views[graph.outputs[name].operands[0]] for name in in_place}
        # Where a value will have to end up, so that its kernel can write it there at once.
        self._homes = {value: self.outputs[name] for name, value in graph.outputs.items()}
        self.results: dict[Value, dict[str, View]] = {}  # of each loop
        self._shares: dict[Value, tuple[Value, int]] = {}
        for value in reversed(graph.computed()):
            if value.made_by(Concat):
                self._shares |= {part: (value, start) for part, start in zip(value.operands, starts_in(value))}
            elif value.made_by(Reshape) and value in self._homes:
                self._homes.setdefault(value.operands[0], self._homes[value].regroup(value.operands[0].shape))

    def add(self, *calls: KernelCall) -> None:
        for view in (view for call in calls for view in call.operands):
            view.storage.intern()  # now, so that a weight which is packed for each of its uses is held only once
        self.calls += [replace(call, origins=self.origins) for call in calls]
        events.now_and_then(f"planning the kernels, {len(self.calls)} so far")

    def add_loop(self, calls: Sequence[KernelCall]) -> None:
        self.calls += calls

    def write(self, target: View, formula: Formula) -> None:
        """Has a kernel compute each element of the target."""
        raise NotImplementedError

    def flush(self) -> None:
        """Adds the calls for all that has been held back. It comes once, when nothing more will be planned."""

    def put_row(self, rows: View, number: View, row: View) -> None:
        """Copies a matrix of one row into `rows`, at the index that `number` holds."""
        raise NotImplementedError

    def weights(self, value: Value) -> np.ndarray:
        return value.stored()

    def product_weights(self, value: Value) -> np.ndarray:
        """Returns a constant for a tiled product, which widens small floats too."""
        assert value.data is not None
        return self.weights(value) if value.small_type is None else value.data

    def view(self, value: Value) -> View:
        if value not in self.views:
            self.views[value] = View.of(self.weights(value))
        return self.views[value]

    def extents(self, value: Value) -> Extents:
        """Returns how much of a value is needed, in terms of where the lengths are."""
        need = self.graph.needs.get(value)
        return need.with_lengths(self.view).extents if need else {}

    def depth(self, value: Value) -> Extent | None:
        need = self.graph.needs.get(value)
        return need.with_lengths(self.view).depth if need else None

    def new_view(self, value: Value, order: Sequence[int] | None = None) -> View:
        """Returns new memory for a kernel to write a value to, or a copy of it."""
        return View.new(value.shape, value.dtype, order).needing(self.extents(value))

    def appended(self, value: Value) -> View:
        """Returns the memory that an Append writes into, which holds its cache."""
        cache = self.view(value.operands[0])
        return cache if cache.storage.is_input else self.copy(cache, View.new(value.shape, value.dtype))

    def place(self, value: Value, order: Sequence[int]) -> View:
        """Returns the view that a value is to be written to, by a kernel that would like the axes in this order."""
        chain = [value]  # each is a part of the next
        while chain[-1] not in self._homes and chain[-1] not in self.views and chain[-1] in self._shares:
            chain.append(self._shares[chain[-1]][0])
        for item in reversed(chain):
            if item not in self.views:
                home = self._homes.get(item) or (
                    self.share_of(*self._shares[item], item) if item in self._shares else None
                )
                inner = [axis for axis in order if item.shape[axis] > 1][-1:]
                suits = home and self._suits(home, item, inner)
                self.views[item] = home if home and suits else View.new(item.shape, item.dtype, order)
        return self.views[value].needing(self.extents(value))

    def is_returned(self, value: Value) -> bool:
        return value in self._homes

    def _suits(self, home: View, value: Value, inner_axes: list[int]) -> bool:
        return all(map(home.runs_along, inner_axes))

    def share_of(self, whole: Value, start: int, part: Value) -> View:
        axis = whole.producer.primitive.axis  # type: ignore[union-attr]
        return self.views[whole].narrow(axis, start, part.shape[axis])

    def needed_share_of(self, whole: Value, start: int, part: Value) -> View:
        axis = whole.producer.primitive.axis  # type: ignore[union-attr]
        extents = {own: x.shifted(-start) if own == axis else x for own, x in self.extents(whole).items()}
        return self.share_of(whole, start, part).needing(extents)

    def copy(self, source: View, target: View) -> View:
        if not source.is_same_memory(target):
            self.write(target, Formula.reading(source, target.dtype))
        return target

    def reshaped(self, source: Formula, shape: tuple[int, ...], result: Value) -> View:
        """Reshapes by copying. The innermost axis stays innermost, which is fast and keeps channels last."""
        innermost = source.order_for(shape)[-1]
        orders = [sorted(range(result.rank), key=lambda axis: axis == inner) for inner in reversed(range(result.rank))]
        for order in orders:
            unshaped = View.new(result.shape, result.dtype, order).reshape(shape)
            if unshaped and unshaped.runs_along(innermost):
                break
        else:
            order = orders[0]
        output = self.place(result, order)
        if not output.reshape(shape):
            output = self.new_view(result, order)
        target = output.regroup(shape)
        self.write(target.needing({**self.extents(result.operands[0]), **target.extents}), source)
        return output


def starts_in(whole: Value) -> list[int]:
    axis = whole.producer.primitive.axis  # type: ignore[union-attr]
    return list(itertools.accumulate((part.shape[axis] for part in whole.operands), initial=0))
