"""Gives a model's inputs the lengths that a call chooses, and leads state that grows from one call to the next."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import onnx

from ...errors import Error
from ...formats.artifact import Dimension, Variant
from ...formats.manifest import SIZES, Trouble, counter_of
from ...formats.onnx_order import reads
from ..ir import checks, functions, integers, ragged, tensors
from ..ir.dtypes import INT64
from ..ir.graph import Value, coming_from
from ..ir.ragged import Cache, Ragged, Tensor, TensorList


class Ranges:
    """The dimensions of one variant. `inputs` are those that they add to the graph."""

    def __init__(self, variant: Variant, state: Mapping[str, str]) -> None:
        self.variant, self._feeds = variant, {**state, **variant.writes}
        self.inputs = {SIZES: Value((len(variant.chosen),), INT64)} if variant.chosen else {}
        self._sizes: dict[str, Value] = {}

    def given(self, inputs: Mapping[str, Value], graph: onnx.GraphProto) -> dict[str, Tensor]:
        """Returns the inputs that have a dimension, as the model's nodes see them."""
        lengths: dict[str, dict[int, Value]] = {}
        for dimension in self.variant.dimensions:
            for name, axis in (side for side in dimension.sides if side[0] in inputs):
                lengths.setdefault(name, {})[axis] = self._size_of(dimension)
        found = {name: ragged.of(inputs[name], own) for name, own in lengths.items()}
        for name in _appended_to(graph, self._feeds):
            if isinstance(whole := found.get(name), Ragged):
                found[name] = Cache(whole.padded, whole.lengths, name)
        return found

    def _size_of(self, dimension: Dimension) -> Value:
        if dimension.name not in self._sizes:
            with coming_from([dimension.sides[0][0]]):
                self._sizes[dimension.name] = self._read_size(dimension)
        return self._sizes[dimension.name]

    def _read_size(self, dimension: Dimension) -> Value:
        name, low, high = dimension.name, dimension.low, dimension.high
        if dimension.grows:  # a caller may have set the state to anything
            stored = tensors.reshape(self.inputs.setdefault(counter_of(name)[0], Value((1,), INT64)), ())
            size = functions.clamp(stored, 0, high)
            checks.fail_for(dimension.sides[0][0], size.differs(stored), Trouble.FULL, high)
            return integers.of_dimension(size, name, 0, high)
        if low == high:
            return Value.literal(low, INT64)
        given = tensors.at(self.inputs[SIZES], 0, self.variant.chosen.index(dimension))
        return integers.of_dimension(functions.clamp(given, low, high), name, low, high)

    def finished(self, results: Mapping[str, Tensor | TensorList]) -> dict[str, Tensor | TensorList]:
        """Returns the results with the state's room for those that feed it, and with its new sizes."""
        results, after, dimensions = dict(results), dict(self._sizes), []
        for dimension in self.variant.dimensions:
            if dimension.grows and any(name in self._feeds for name, _ in dimension.sides):
                after[dimension.name] = size = self._fitted(dimension, results)
                results[counter_of(dimension.name)[1]] = tensors.flatten(size)
                known = integers.one(size)
                dimension = replace(dimension, next_size=known.by_name * (known.is_of_dimensions or not known.terms))
            dimensions.append(dimension)
        for dimension in (own for own in dimensions if own.follows):
            wanted = (after if dimension.is_after_call else self._sizes)[dimension.follows]
            with coming_from([name := dimension.sides[0][0]]):
                checks.fail_for(name, self._sizes[dimension.name].differs(wanted), Trouble.SIDE)
        self.variant = replace(self.variant, dimensions=tuple(dimensions))
        return results

    def _fitted(self, dimension: Dimension, results: dict[str, Tensor | TensorList]) -> Value:
        """Gives the outputs that feed a dimension's state the room of that state, and returns their size."""
        sizes = []
        for name, axis in dimension.sides:
            if name not in self._feeds:
                raise Error(
                    f"it sets only some of the state that has dimension {dimension.name!r}, and not {name!r}. "
                    "Export it with an output for each, or give that state's dimension a name of its own."
                )
            output = self._feeds[name]
            if isinstance(result := results[output], TensorList) or result.rank <= axis:
                raise Error(f"output {output!r} cannot feed input {name!r}, whose axis {axis} it lacks. Check `state`.")
            whole = ragged.as_ragged(result)
            sizes.append(size := whole.size_along(axis))
            if integers.one(size).low > dimension.high:
                raise Error(f"output {output!r} never fits state {name!r}. Give that a longer range in `shapes`.")
            with coming_from([output]):
                if not (sizes[:-1] and integers.are_same(size, sizes[0])):
                    checks.fail_for(name, size > dimension.high, Trouble.FULL, dimension.high)
                    checks.fail_if(size.differs(sizes[0]))
                results[output] = Ragged(whole.with_room(axis, dimension.high).padded, {**whole.lengths, axis: size})
        return sizes[0]


def _appended_to(graph: onnx.GraphProto, feeds: Mapping[str, str]) -> Collection[str]:
    """Returns the state that is read by the very node that makes its next value, as a cache's Concat does.

    Other state may be joined to something and then cut, and so must not be held to its room in between.
    """
    makers = {name: node for node in graph.node for name in node.output}

    def source_of(name: str) -> str:
        while name in makers and makers[name].op_type == "Identity":
            name = makers[name].input[0]
        return name

    made = {name: makers.get(source_of(output)) for name, output in feeds.items()}
    return [name for name, node in made.items() if node and name in map(source_of, reads(node))]
