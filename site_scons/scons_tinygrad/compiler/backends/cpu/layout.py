"""Where each value of a graph lives, and the list of kernel calls so far."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ...ir.graph import Graph, Value
from ...ir.primitives import Concat, Reshape
from .clang import Machine
from .formula import Formula
from .kernel import KernelCall
from .maps import map_elements
from .views import View


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class Layout:
    def __init__(self, graph: Graph, machine: Machine) -> None:
        self.machine = machine
        self.calls: list[KernelCall] = []
        self.origins: tuple[str, ...] = ()  # of the node that is being planned
        self.inputs = {name: View.new(value.shape, value.dtype) for name, value in graph.inputs.items()}
        self.outputs = {name: View.new(value.shape, value.dtype) for name, value in graph.outputs.items()}
        self.views = {value: self.inputs[name] for name, value in graph.inputs.items()}
        # Where a value will have to end up, so that its kernel can write it there at once.
        self._homes = {value: self.outputs[name] for name, value in graph.outputs.items()}
        self._shares: dict[Value, tuple[Value, int]] = {}
        for value in reversed(graph.computed()):
            if value.made_by(Concat):
                self._shares |= {part: (value, start) for part, start in zip(value.operands, starts_in(value))}
            elif value.made_by(Reshape) and value in self._homes:
                self._homes.setdefault(value.operands[0], self._homes[value].regroup(value.operands[0].shape))

    def add(self, call: KernelCall) -> None:
        self.calls.append(replace(call, origins=self.origins))

    def weights(self, value: Value) -> np.ndarray:
        assert value.data is not None
        return value.data if value.data.dtype == np.float16 and self.machine.reads_half else value.array()

    def view(self, value: Value) -> View:
        if value not in self.views:
            self.views[value] = View.of(self.weights(value))
        return self.views[value]

    def place(self, value: Value, order: Sequence[int]) -> View:
        """The view that a value is to be written to. Its innermost axis is that of `order`."""
        chain = [value]  # each is a part of the next
        while chain[-1] not in self._homes and chain[-1] not in self.views and chain[-1] in self._shares:
            chain.append(self._shares[chain[-1]][0])
        for item in reversed(chain):
            if item not in self.views:
                home = self._homes.get(item) or (
                    self.share_of(*self._shares[item], item) if item in self._shares else None
                )
                inner = [axis for axis in order if item.shape[axis] > 1][-1:]
                suits = home and all(map(home.runs_along, inner))
                self.views[item] = home if home and suits else View.new(item.shape, item.dtype, order)
        return self.views[value]

    def share_of(self, whole: Value, start: int, part: Value) -> View:
        axis = whole.producer.primitive.axis  # type: ignore[union-attr]
        return self.views[whole].narrow(axis, start, part.shape[axis])

    def copy(self, source: View, target: View) -> View:
        if not source.is_same_memory(target):
            self.add(map_elements(target, Formula.reading(source, target.dtype), self.machine))
        return target

    def unpacked(self, value: Value, inner_axis: int | None = None) -> View:
        """Stored in its own type and, if one is named, running along an axis."""
        source = self.view(value)
        if source.dtype == value.dtype and (inner_axis is None or source.runs_along(inner_axis)):
            return source
        order = sorted(source.order, key=lambda axis: inner_axis is not None and axis == inner_axis % value.rank)
        return self.copy(source, View.new(value.shape, value.dtype, order))


def starts_in(whole: Value) -> list[int]:
    axis = whole.producer.primitive.axis  # type: ignore[union-attr]
    return list(itertools.accumulate((part.shape[axis] for part in whole.operands), initial=0))
