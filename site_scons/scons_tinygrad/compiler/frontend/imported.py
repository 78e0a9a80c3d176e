"""A model as a Graph. What the data decides of its outputs, their lengths and its checks, is in two more of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace

from ...errors import Error
from ...formats.artifact import Dimension
from ...formats.images import Image
from ...formats.manifest import CHECKS, LENGTHS, Check, Trouble
from ..ir import integers, ragged, tensors
from ..ir.checks import Checks
from ..ir.combiner import Combiner
from ..ir.dtypes import UINT8
from ..ir.graph import Graph, Value, coming_from
from ..ir.primitives import Append
from ..ir.ragged import Ragged, Tensor, TensorList

_LARGEST_SETTING = 64  # elements. A larger input of floats or bytes is data, which nobody wants to be constant


def how_to_pin(sizes: Iterable[Value], inputs: Mapping[str, Value]) -> str:
    """Returns the remedy that makes these values constants, or nothing if they depend on more than a few settings."""
    sources = Graph({}, {str(place): size for place, size in enumerate(sizes)}).sources()
    pinned = [name for name, value in inputs.items() if value in sources]
    is_data = any(x.size > _LARGEST_SETTING and (x.dtype.kind == "f" or x.dtype == UINT8) for x in sources)
    if is_data or not 0 < len(sources) == len(pinned) < len(inputs):
        return ""
    return f"Pin that with constants={{{', '.join(f'{name!r}: ...' for name in pinned)}}}."


def usual_state(inputs: Collection[str], outputs: Collection[str]) -> dict[str, str]:
    """The inputs that outputs feed, unless the build file names others."""
    return {name: f"next_{name}" for name in inputs if f"next_{name}" in outputs}


def _follows(length: Value, sizes: Mapping[str, Value]) -> bool:
    """Returns whether a length depends on the sizes of the dimensions alone."""
    return bool(sizes) and Graph({}, {"": length}).sources() <= set(sizes.values())


def _with_one_for_each_capacity(checks: Checks) -> Checks:
    """The caches of all a decoder's layers fill up together, and the first stands for the rest.

    These checks come before the others, which may fail too as a result.
    """
    firsts: dict[int | None, Check] = {}
    full = [(firsts.setdefault(own.capacity, own), fails) for own, fails in checks if own.trouble == Trouble.FULL]
    sides = [(own, fails) for own, fails in checks if own.trouble == Trouble.SIDE]
    return [*full, *sides, *((own, fails) for own, fails in checks if own.trouble not in (Trouble.FULL, Trouble.SIDE))]


@dataclass(frozen=True)
class Imported:
    graph: Graph
    index_limits: Mapping[str, int] = field(default_factory=dict)  # the length that an input of indices indexes
    lengths: Mapping[str, tuple[int | None, ...]] = field(default_factory=dict)  # as a TensorSpec has them
    checks: tuple[Check, ...] = ()
    images: Mapping[str, Image] = field(default_factory=dict)
    varying: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the outputs, as a TensorSpec has them
    dimensions: tuple[Dimension, ...] = ()
    in_bfloat16: frozenset[str] = frozenset()  # the ONNX nodes that the model declares so

    def how_to_fix_sizes(self) -> str:
        """With ranges it returns nothing, since no constant can stand for the size of a dimension."""
        sizes = [self.graph.outputs[name] for name in (LENGTHS, CHECKS) if name in self.graph.outputs]
        return "" if self.dimensions else how_to_pin(sizes, self.graph.inputs)

    @staticmethod
    def of(
        inputs: dict[str, Value],
        results: Mapping[str, Tensor | TensorList],
        checks: Checks,
        index_limits: Mapping[str, int],
        sizes: Mapping[str, Value],
    ) -> Imported:
        """`sizes` are the inputs that hold the sizes of the dimensions."""
        outputs, lengths, varying, places = {}, {}, {}, dict[Value, int]()
        firsts: dict[integers.Integer, Value] = {}

        def place_of(length: Value) -> int:
            first = firsts.setdefault(integers.one(length), length) if sizes else length
            return places.setdefault(first, len(places))

        for name, result in results.items():
            if isinstance(result, TensorList):
                raise Error(f"output {name!r} is a sequence. Name the tensors that it holds with outputs=[...].")
            whole = ragged.as_ragged(result)
            varying[name] = tuple(sorted(axis for axis, own in whole.lengths.items() if _follows(own, sizes)))
            with coming_from([name]):
                filled = Ragged(whole.filled(0, whole.lengths.keys() - {*varying[name]}), whole.lengths)
                outputs[name] = filled.padded if filled.padded.made_by(Append) else filled.marked(varying[name])
            if isinstance(result, Ragged) and result.padded.size:
                outputs[name].tensors[name] = 0
                own = {axis: place_of(length) for axis, length in result.lengths.items()}
                lengths[name] = tuple(map(own.get, range(result.rank)))
        failures: dict[Check, Value] = {}
        for check, fails in _with_one_for_each_capacity(checks):
            with coming_from([check.name]):
                failures[check] = failures[check] | fails if check in failures else fails
        for name, values in ((LENGTHS, list(places)), (CHECKS, list(failures.values()))):
            if values:
                with coming_from([name]):
                    outputs[name] = ragged.list_of(values)
        return Imported(Graph(inputs, outputs), index_limits, lengths, tuple(failures), varying=varying)

    def failing_with_nans(self, state: Mapping[str, str]) -> Imported:
        """For a caller who reads no checks. If one fails, the state stays as it was, and every other float is NaN."""
        outputs, kept = dict(self.graph.outputs), {output: name for name, output in state.items()}
        with coming_from([CHECKS]):
            fails = tensors.reshape(tensors.reduce(outputs.pop(CHECKS), Combiner.MAXIMUM, [0]), ())
            shown = [name for name, value in outputs.items() if value.dtype.kind == "f" and name not in kept]
            outputs |= {name: fails.select(math.nan, outputs[name]) for name in shown}
            for output, name in kept.items():
                outputs[output] = fails.select(self.graph.inputs[name].convert(outputs[output].dtype), outputs[output])
        if not shown:
            raise Error(
                f"node {self.checks[0].name!r} may be given an index beyond its tensor, and no output is a float that "
                "could show it as NaN. Clip that index in the model, or add such an output."
            )
        return replace(self, graph=Graph(self.graph.inputs, outputs), checks=())
