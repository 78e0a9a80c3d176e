"""Walks a graph, making a Tensor of each value."""

from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...compiler import pipeline
from ...compiler.ir import primitives
from ...compiler.ir.dtypes import DOUBLE, HALF
from ...compiler.ir.graph import Elementwise, Graph, Value
from ...compiler.ir.primitives import Combiner
from ...compiler.passes.halves import round_natively
from ...compiler.passes.pictures import spell_out_pictures
from ...compiler.passes.regions import spell_out_detection
from ...compiler.passes.unroll import unroll_loops
from ...errors import Error, NodesRefused, first_line
from ...formats.artifact import Device
from ...runtime.tensor_bridge import bridge
from . import clamps, division, documented, elements, error_function, jumps, structures

Upload = Callable[[np.ndarray, str], Any]  # makes a Tensor on a device

# tinygrad would make one kernel of any chain of cheap operations, in a time that grows faster than the chain.
_LONGEST_CHAIN = 192
# Unless it unrolls a Concat's axis, tinygrad computes every part for each element of the whole, and then selects one.
_LONGEST_UNROLLED_AXIS, _LONGEST_JOINED_LOOK_UP = 7, 16
_LOOKING_UP = (primitives.Take, primitives.LookUp)
_ENDING_A_CHAIN = (primitives.Conv, primitives.MatMul, primitives.Reduce, primitives.Pool)


@dataclass(frozen=True)
class _Chain:
    """What tinygrad will compute inside the kernel that reads a value."""

    length: int = 0
    repeats: bool = False  # some elements
    looks_up: bool = False  # at places that depend on the inputs


def _extended(value: Value, chains: list[_Chain]) -> _Chain:
    primitive = value.producer and value.producer.primitive
    cost = primitive.op.cost if isinstance(primitive, Elementwise) else 1
    joins_twins = isinstance(primitive, primitives.Concat) and len(set(value.operands)) < len(value.operands)
    repeats = joins_twins or isinstance(primitive, primitives.Broadcast) or any(chain.repeats for chain in chains)
    looks_up = value.made_by(_LOOKING_UP) and any(places.data is None for places in value.operands[1:])
    looks_up = looks_up or any(chain.looks_up for chain in chains)
    return _Chain(max(chain.length for chain in chains) + cost, repeats, looks_up)


def _parts_computed_throughout(value: Value) -> tuple[Value, ...]:
    primitive = value.producer and value.producer.primitive
    is_long_join = isinstance(primitive, primitives.Concat) and value.shape[primitive.axis] > _LONGEST_UNROLLED_AXIS
    return value.operands if is_long_join else ()


def _adds_or_multiplies(value: Value) -> bool:
    primitive = value.producer and value.producer.primitive
    return isinstance(primitive, primitives.Reduce | primitives.Pool) and primitive.combiner in (
        Combiner.SUM,
        Combiner.PRODUCT,
    )


def _phases_of_transposed_convs(computed: list[Value]) -> set[Value]:
    """Unless they are stored, tinygrad computes every part of their Concat for each of its elements."""
    origins = {value.producer.origins for value in computed if value.producer and value.made_by(primitives.Conv)}
    joined = (value for value in computed if value.producer and value.producer.origins in origins)
    return {part for value in joined if value.made_by(primitives.Concat) for part in value.operands}


class Writer:
    def __init__(self, graph: Graph, device: str, *, stores_halves: bool, has_doubles: bool, upload: Upload) -> None:
        graph = pipeline.run([spell_out_pictures, unroll_loops, spell_out_detection, round_natively], graph)
        self._graph, self._device, self._stores_halves, self._upload = graph, device, stores_halves, upload
        self._computed = graph.computed()
        self._substitutes = dict.fromkeys(division.needing_exactness(graph), division.exact_quotient)
        if device == Device.QCOM:
            self._substitutes |= dict.fromkeys(error_function.added_to_a_constant(graph), error_function.by_exponential)
        self._stored = jumps.before_jumps(graph) | _phases_of_transposed_convs(self._computed)
        if not has_doubles:
            for value in (
                value for value in self._computed if DOUBLE in [item.dtype for item in (value, *value.operands)]
            ):
                raise NodesRefused(
                    f"node {_origin(value)} computes in float64, which the {device} device lacks. "
                    "Export the model in float32.",
                    value.producer.origins if value.producer else (),
                )
        # The weights go to the device before the trace, so that copying them is no part of it.
        leaves = [*(operand for value in self._computed for operand in value.operands), *graph.outputs.values()]
        self._weights = {leaf: self._uploaded(leaf) for leaf in dict.fromkeys(leaves) if leaf.data is not None}

    @property
    def flags(self) -> dict[str, int]:
        """tinygrad indexes by a sum over the table, and one that it has split no longer folds into one load."""
        tables = (value.operands[0] for value in self._computed if value.made_by(_LOOKING_UP))
        return {"SPLIT_REDUCEOP": 0} if any(max(table.shape) > structures.LONGEST_UNSPLIT for table in tables) else {}

    def _uploaded(self, value: Value) -> Any:
        assert value.data is not None
        stored = value.array() if value.data.dtype == HALF and not self._stores_halves else value.stored()
        distinct = np.asarray(stored[tuple(slice(None if stride else 1) for stride in stored.strides)])
        if distinct.size == 1:
            return documented.number(distinct.item(), value.dtype, self._device).reshape(distinct.shape)
        return self._upload(distinct, self._device)

    def readers_of_weights(self) -> list[tuple[Any, tuple[str, ...]]]:
        """Returns each Tensor of weights with the ONNX nodes that read it."""
        readers = self._graph.readers()
        return [
            (tensor, tuple(name for reader in readers[value] if reader.producer for name in reader.producer.origins))
            for value, tensor in self._weights.items()
        ]

    def results(self, inputs: dict[str, Any]) -> dict[str, Any]:
        made = self._made(inputs)
        return {name: made[value] for name, value in self._graph.outputs.items()}

    def layers(self, inputs: dict[str, Any]) -> dict[str, np.ndarray]:
        """Computes, there and then, the ONNX tensors at which a kernel would end anyway."""
        ends = {operand for value in self._computed if value.made_by(_ENDING_A_CHAIN) for operand in value.operands}
        kept = {value for value in (*ends, *self._graph.outputs.values()) if value.tensors and value.producer}
        made = self._made(inputs, kept)
        return {next(iter(value.tensors)): bridge().to_numpy(made[value]) for value in kept}

    def _made(self, inputs: dict[str, Any], realised: Collection[Value] = ()) -> dict[Value, Any]:
        made = {self._graph.inputs[name]: tensor for name, tensor in inputs.items()}
        made |= {
            value: tensor.cast(documented.dtype_for(value.dtype)).expand(value.shape)
            for value, tensor in self._weights.items()
        }
        chains: defaultdict[Value, _Chain] = defaultdict(_Chain)
        for value in self._computed:
            for part in _parts_computed_throughout(value):
                if chains[part].looks_up and chains[part].length > _LONGEST_JOINED_LOOK_UP:
                    made[part], chains[part] = made[part].contiguous(), _Chain()
            chain, operands = (
                _extended(value, [chains[operand] for operand in value.operands]),
                [made[item] for item in value.operands],
            )
            if chain.repeats and _adds_or_multiplies(value):
                operands = [operands[0].contiguous()]  # tinygrad can count repeated terms too often
            try:
                made[value] = self._written(value, operands)
            except Exception as error:
                raise Error(
                    f"tinygrad cannot run node {_origin(value)}: {first_line(error)}. Try another tinygrad or profile."
                ) from error
            if value in realised:
                made[value] = documented.own_copy(made[value], self._device).realize()
            elif chain.length >= _LONGEST_CHAIN or value in self._stored:
                made[value] = made[value].contiguous()
            elif not value.made_by(_ENDING_A_CHAIN):
                chains[value] = chain
        return made

    def _written(self, value: Value, operands: list[Any]) -> Any:
        assert value.producer is not None
        primitive = value.producer.primitive
        if clamps.ends_a_clamp(value):
            return elements.at_most(operands[2], operands[1])
        if isinstance(primitive, Elementwise):
            given = [operand.dtype for operand in value.operands]
            op = self._substitutes.get(value, primitive.op)
            return elements.apply(op, operands, given, value.dtype, self._device)
        if not isinstance(primitive, primitives.Take):
            return structures.WRITERS[type(primitive)](primitive, *operands)
        x = operands[0]
        for axis, indices, tensor in zip(primitive.axes, value.operands[1:], operands[1:]):
            as_views = None if indices.data is None else structures.take_known(x, axis, indices.data)
            x = structures.take(x, axis, tensor) if as_views is None else as_views
        return x


def _origin(value: Value) -> str:
    return ", ".join(map(repr, value.producer.origins if value.producer else ()))
