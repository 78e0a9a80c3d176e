"""Gives each tensor of a stage a layout, and each fused group a kernel."""

import math
from collections.abc import Sequence

import numpy as np

from ..graph.ir import Graph, Node
from . import elementwise, geometry, stages
from .clang import Machine
from .formula import Formula
from .gemm import gemm
from .kernel import Step
from .stages import Group, Stage
from .views import View
from .window import Window, slide

FLOAT = np.dtype(np.float32)


def plan(graph: Graph, stage: Stage, machine: Machine) -> list[Step]:
    return _Planner(graph, stage, machine).steps


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


class _Planner:
    def __init__(self, graph: Graph, stage: Stage, machine: Machine) -> None:
        self.graph, self.machine = graph, machine
        self.steps: list[Step] = []
        self.views = {name: View.new(graph.shape(name), self.dtype(name), external=name) for name in stage.inputs}
        # Where a tensor will have to end up, so that its kernel can write it there at once.
        self.homes = {name: View.new(graph.shape(name), self.dtype(name), external=name) for name in stage.outputs}
        self.joins = {name: node for node in stage.nodes if node.op == "Concat" for name in node.inputs}
        for group in stages.fuse(graph, stage):
            self._plan_group(group)
        for name in stage.outputs:
            self.copy(self.views[name], self.homes[name])

    def dtype(self, name: str) -> np.dtype:
        return FLOAT if self.graph.types[name].dtype == np.float16 else self.graph.types[name].dtype

    def weights(self, name: str) -> np.ndarray:
        array = self.graph.constants[name]
        return array if self.machine.reads_half else array.astype(self.dtype(name), copy=False)

    def view(self, name: str) -> View:
        if name not in self.views:
            self.views[name] = View.of(self.weights(name))
        return self.views[name]

    def place(self, name: str, order: Sequence[int]) -> View:
        """The view that a tensor is written to. Its innermost axis is that of `order`."""
        shape = self.graph.shape(name)
        home = self.homes.get(name)
        if home is None and (join := self.joins.get(name)):
            home = self._share_of(join, join.inputs.index(name), order)
        inner = [axis for axis in order if shape[axis] > 1][-1:]
        self.views[name] = (
            home if home and all(map(home.runs_along, inner)) else View.new(shape, self.dtype(name), order)
        )
        return self.views[name]

    def _share_of(self, join: Node, index: int, order: Sequence[int]) -> View:
        whole = self.views.get(join.output) or self.place(join.output, order)
        axis = join.attributes["axis"]
        sizes = [self.graph.shape(name)[axis] for name in join.inputs]
        return whole.narrow(axis, sum(sizes[:index]), sizes[index])

    def copy(self, source: View, target: View) -> View:
        if source != target:
            self.steps.append(elementwise.map_elements(target, Formula([source]), self.machine))
        return target

    def reshaped(self, source: View, shape: Sequence[int]) -> View:
        return source.reshape(shape) or self.copy(
            source, View.new(source.shape, FLOAT if source.dtype == np.float16 else source.dtype)
        ).split(shape)

    def as_floats(self, source: View, inner_axis: int | None = None) -> View:
        if source.dtype == FLOAT and (inner_axis is None or source.runs_along(inner_axis)):
            return source
        order = sorted(source.order, key=lambda axis: inner_axis is not None and axis == inner_axis % len(source.shape))
        return self.copy(source, View.new(source.shape, FLOAT, order))

    def _plan_group(self, group: Group) -> None:
        head = group.head
        if head and head.op not in stages.PRODUCERS:
            method = "reshape" if head.op in stages.RESHAPES else head.op.lower()
            getattr(self, f"_{method}")(head, self.view(head.inputs[0]))
            return
        formula = Formula.of(self.graph, group.tail, head.output if head else None, self.view)
        if head:
            method = "pool" if head.op.endswith("Pool") else head.op.lower()
            getattr(self, f"_{method}")(head, group.output, formula)
        else:
            widest = max(
                formula.operands,
                key=lambda view: (
                    math.prod(size for size, stride in zip(view.shape, view.strides) if stride),
                    view.storage.data is None,
                ),
            )
            order = (
                widest.order
                if all(stride or size == 1 for size, stride in zip(widest.shape, widest.strides))
                else range(len(widest.shape))
            )
            self.steps.append(elementwise.map_elements(self.place(group.output, order), formula, self.machine))

    def _conv(self, node: Node, result: str, formula: Formula) -> None:
        image, weights, window = (
            self.view(node.inputs[0]),
            self.weights(node.inputs[1]),
            geometry.window_of(self.graph, node),
        )
        groups, rank = node.attributes.get("group", 1), weights.ndim
        output = self.place(result, _channels_last(rank))
        batch, channels, *extent = output.shape
        if weights.shape[1] == 1 and groups > 1 and rank <= 4:
            if channels > groups:
                repeated = image.split((batch, groups, 1, *image.shape[2:])).broadcast(
                    (batch, groups, channels // groups, *image.shape[2:])
                )
                spread = View.new((batch, channels, *image.shape[2:]), FLOAT, _channels_last(rank))
                self.copy(repeated, spread.split(repeated.shape))
                image = spread
            self._slide("depthwise", output, image, window, np.moveaxis(weights[:, 0], 0, -1), formula)
            return
        if any(window.before) or any(window.after):
            shape = (*image.shape[:2], *map(sum, zip(image.shape[2:], window.before, window.after)))
            padded = View.new(
                shape, FLOAT, sorted(_channels_last(rank) if image.runs_along(1) else range(rank), key=bool)
            )
            self.steps.append(elementwise.pad(padded, image, (0, 0, *window.before), 0))
            image = padded
        image, (_, channel_stride, *strides) = (floats := self.as_floats(image)), floats.strides
        # The depth axes are the channels of a group and the window's taps, walked in the order of the image's memory.
        depth = [
            (weights.shape[1], channel_stride),
            *((size, stride * gap) for size, stride, gap in zip(window.size, strides, window.dilations)),
        ]
        order = sorted(range(len(depth)), key=lambda axis: -abs(depth[axis][1]))
        left = View(
            image.storage,
            (groups, batch, *extent, *(depth[axis][0] for axis in order)),
            (
                channel_stride * weights.shape[1],
                image.strides[0],
                *(stride * step for stride, step in zip(strides, window.strides)),
                *(depth[axis][1] for axis in order),
            ),
            image.offset,
        )
        right = (
            weights.reshape(groups, -1, *weights.shape[1:])
            .transpose(0, *(axis + 2 for axis in order), 1)
            .reshape(groups, -1, channels // groups)
        )

        def arrange(view: View) -> View:
            return view.split((batch, groups, channels // groups, *extent)).permute([1, 0, *range(3, rank + 1), 2])

        self.steps.append(gemm("conv", arrange(output), left, right, 1, formula.arranged(arrange), self.machine))

    def _pool(self, node: Node, result: str, formula: Formula) -> None:
        window = geometry.window_of(self.graph, node)
        output = self.place(result, _channels_last(len(window.size) + 2))
        if node.op == "AveragePool":
            divisors = geometry.average_divisors(self.graph, node, window)
            scale = View.of(1 / (divisors.ravel()[:1] if np.ptp(divisors) == 0 else divisors)).broadcast(output.shape)
            formula = Formula(
                [*formula.operands, scale], [f"value *= x{len(formula.operands)};", *formula.statements], formula.result
            )
        self._slide("max" if node.op == "MaxPool" else "sum", output, self.view(node.inputs[0]), window, None, formula)

    def _slide(
        self, kind: str, output: View, image: View, window: Window, weights: np.ndarray | None, formula: Formula
    ) -> None:
        if len(window.size) == 1:
            window = Window(
                (1, *window.size), (1, *window.strides), (1, *window.dilations), (0, *window.before), (0, *window.after)
            )

        def arrange(view: View) -> View:
            return view.split((*view.shape[:2], *(1, *view.shape[2:])[-2:])).permute(_channels_last(4))

        image = arrange(self.as_floats(image, 1))
        self.steps.append(slide(kind, arrange(output), image, window, weights, formula.arranged(arrange), self.machine))

    def _matmul(self, node: Node, result: str, formula: Formula) -> None:
        left, right_shape = self.as_floats(self.view(node.inputs[0])), self.graph.shape(node.inputs[1])
        left = left if len(left.shape) > 1 else left.split((1, *left.shape))
        right_shape = right_shape if len(right_shape) > 1 else (*right_shape, 1)
        batch = np.broadcast_shapes(left.shape[:-2], right_shape[:-2])
        output = self.place(result, range(len(self.graph.shape(result))))
        right: View | np.ndarray
        if node.inputs[1] in self.graph.constants and math.prod(right_shape[:-2]) == 1:
            right, batch_axes = self.weights(node.inputs[1]).reshape(1, *right_shape[-2:]), 0
        else:
            right, batch_axes = (
                self.as_floats(self.view(node.inputs[1]).split(right_shape), -1).broadcast((*batch, *right_shape[-2:])),
                len(batch),
            )

        def arrange(view: View) -> View:
            return view.split((*batch, left.shape[-2], right_shape[-1]))

        left = left.broadcast((*batch, *left.shape[-2:]))
        self.steps.append(
            gemm("matmul", arrange(output), left, right, batch_axes, formula.arranged(arrange), self.machine)
        )

    def _reduce(self, node: Node, result: str, formula: Formula) -> None:
        source, settings = self.view(node.inputs[0]), node.attributes
        self.steps.append(
            elementwise.reduce(
                settings["kind"], self.place(result, source.order), source, settings["axes"], formula, self.machine
            )
        )

    def _reshape(self, node: Node, source: View) -> None:
        self.views[node.output] = self.reshaped(source, self.graph.shape(node.output))

    def _transpose(self, node: Node, source: View) -> None:
        self.views[node.output] = source.permute(node.attributes.get("perm", range(len(source.shape))[::-1]))

    def _expand(self, node: Node, source: View) -> None:
        self.views[node.output] = source.broadcast(self.graph.shape(node.output))

    def _slice(self, node: Node, source: View) -> None:
        for axis, start, step in geometry.slicing(self.graph, node):
            count = self.graph.shape(node.output)[axis]
            source = source.narrow(axis, start, count, step if count > 1 else 1)
        self.views[node.output] = source

    def _split(self, node: Node, source: View) -> None:
        axis, start = node.attributes.get("axis", 0), 0
        for name in node.outputs:
            self.views[name] = source.narrow(axis, start, self.graph.shape(name)[axis])
            start += self.graph.shape(name)[axis]

    def _concat(self, node: Node, _: View) -> None:
        order = max(map(self.view, node.inputs), key=lambda view: view.size).order
        for index, name in enumerate(node.inputs):
            self.copy(self.view(name), self._share_of(node, index, order))

    def _pad(self, node: Node, source: View) -> None:
        padding = geometry.padding(self.graph, node)
        assert padding is not None
        self.views[node.output] = View.new(self.graph.shape(node.output), FLOAT, source.order)
        self.steps.append(elementwise.pad(self.views[node.output], source, *padding))

    def _gather(self, node: Node, source: View) -> None:
        axis, shape = node.attributes.get("axis", 0) % len(source.shape), self.graph.shape(node.output)
        indices = self.graph.constants.get(node.inputs[1])
        if indices is not None and indices.size == 1:
            self.views[node.output] = source.narrow(axis, range(source.shape[axis])[indices.item()], 1).split(shape)
            return
        table = self.reshaped(self.view(node.inputs[1]), (self.graph.types[node.inputs[1]].size,))
        self.views[node.output] = self._take(source, {axis: table}, range(len(source.shape))).split(shape)

    def _take(self, source: View, tables: dict[int, View], order: Sequence[int]) -> View:
        output = View.new(
            [tables[axis].size if axis in tables else size for axis, size in enumerate(source.shape)], FLOAT, order
        )
        self.steps.append(elementwise.take(output, source, tables))
        return output

    def _resize(self, node: Node, source: View) -> None:
        places = geometry.resize_tables(self.graph, node) or {}
        if node.attributes.get("mode", "nearest") == "nearest":
            source = self._take(
                source, {axis: View.of(place.astype(np.int32)) for axis, place in places.items()}, source.order
            )
            places = {}
        for axis, place in places.items():
            low, high = (
                self._take(source, {axis: View.of(rounded(place).astype(np.int32))}, source.order)
                for rounded in (np.floor, np.ceil)
            )
            share = View.of((place % 1).astype(FLOAT).reshape(-1, *[1] * (len(source.shape) - axis - 1))).broadcast(
                low.shape
            )
            source = View.new(low.shape, FLOAT, low.order)
            self.steps.append(
                elementwise.map_elements(
                    source, Formula([low, high, share], ["value = x0 + (x1 - x0) * x2;"]), self.machine
                )
            )
        self.views[node.output] = source
