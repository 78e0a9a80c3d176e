"""Keeps a quantised model's tensors as bytes.

Whatever is computed from one tensor of bytes and some numbers has 256 possible values. Knowing them, a chain from bytes
to bytes becomes one look-up, and a move of dequantised floats becomes a move of the bytes.
"""

from dataclasses import dataclass, replace

import numpy as np

from ..ir import scalars, tensors
from ..ir.combiner import Combiner
from ..ir.dtypes import FLOAT, INT32, UINT8
from ..ir.graph import Elementwise, Graph, Primitive, Value, constant
from ..ir.levels import is_byte
from ..ir.primitives import Concat, Pad, Pool, Reshape, Slice, Take, Transpose

_SIGN = 0x80


@dataclass(frozen=True)
class _Table:
    values: np.ndarray  # by the bits of the source's byte
    cost: int = 0  # of computing them instead


def _domain(dtype: np.dtype) -> np.ndarray:
    return np.arange(256, dtype=UINT8).view(dtype)


def _as_line(source: Value, values: np.ndarray) -> tuple[int, np.float32 | None] | None:
    """The zero and the scale for which the values are (source - zero) * scale. Integers have no scale."""
    numbers = _domain(source.dtype).astype(np.int64)
    if values.dtype.kind in "iu":
        zeros = numbers - values.astype(np.int64)
        return (int(zeros[0]), None) if (zeros == zeros[0]).all() and abs(zeros[0]) < 1 << 30 else None
    if values.dtype != FLOAT or np.count_nonzero(values == 0) != 1:
        return None
    steps = (numbers - (zero := int(numbers[values == 0][0]))).astype(FLOAT)
    scale = (values * steps)[np.abs(steps) == 1][0]
    return (zero, scale) if 0 < scale < np.inf and (steps * scale).tobytes() == values.tobytes() else None


class _Tabulator:
    def __init__(self, wanted: np.dtype | None, cost_of_look_up: int) -> None:
        self._wanted, self._cost_of_look_up = wanted, cost_of_look_up
        self._tables: dict[Value, dict[Value, _Table]] = {}  # for each source, from the earliest on

    def _tables_of(self, value: Value) -> dict[Value, _Table]:
        if value not in self._tables and is_byte(value.dtype) and value.data is None:
            self._tables[value] = {value: _Table(_domain(value.dtype))}
        return self._tables.get(value, {})

    def rule(self, value: Value, operands: list[Value]) -> Value | None:
        assert value.producer is not None
        primitive = value.producer.primitive
        if isinstance(primitive, Elementwise):
            return self._named(self._elementwise(primitive, operands), value)
        is_largest = isinstance(primitive, Pool) and primitive.combiner is Combiner.MAXIMUM
        if is_largest or isinstance(primitive, Reshape | Transpose | Slice | Take | Pad):
            return self._moved(primitive, *operands)
        return None

    def _named(self, result: Value, old: Value) -> Value:
        """Bytes that are stored with the other sign still show the ONNX tensor, for verification to read."""
        for source, table in self._tables_of(result).items() if old.tensors and is_byte(old.dtype) else ():
            if line := _as_line(source, table.values):
                source.standing_for(old, less=-line[0])
        return result

    def _on_line(self, source: Value, zero: int, scale: np.float32 | None, dtype: np.dtype) -> Value:
        """In the one form that `integer_products` knows."""

        def applied(steps: Value) -> Value:
            if steps.dtype == dtype and not zero:
                return steps
            centred = steps.convert(INT32) - constant(zero, INT32) if zero else steps.convert(INT32)
            return centred.convert(dtype) if scale is None else centred.convert(dtype) * constant(scale)

        result, values = applied(source), applied(constant(_domain(source.dtype))).array()
        earlier = {
            own: replace(table, values=values[table.values.view(UINT8)])
            for own, table in self._tables_of(source).items()
        }
        self._tables[result] = earlier
        return result

    def _moved(self, primitive: Primitive, x: Value, *lists: Value) -> Value | None:
        source, table = next(reversed(self._tables_of(x).items()), (x, None))
        if table is None or source is x or not (line := _as_line(source, table.values)):
            return None
        if isinstance(primitive, Pad):
            fills = _domain(source.dtype)[table.values == primitive.fill]
            if not fills.size:
                return None
            primitive = replace(primitive, fill=int(fills[0]))
        return self._on_line(primitive(source, *lists), *line, x.dtype)

    def _elementwise(self, primitive: Elementwise, operands: list[Value]) -> Value:
        plain, varying = primitive(*operands), [operand for operand in operands if operand.data is None]
        has_numbers_only = all(own.size == 1 for own in operands if own.data is not None)
        if varying and has_numbers_only and all(own.shape == plain.shape for own in varying):
            if self._is_joined(whole := varying[0]) and set(varying) == {whole}:
                parts = ([part if own is whole else own for own in operands] for part in whole.operands)
                return whole.with_operands([self._elementwise(primitive, own) for own in parts])
            if tables := self._tables_after(primitive, operands, varying):
                return self._from_tables(plain, tables)
        if plain.made_by(scalars.CONVERT) and self._has_other_sign(plain) and operands[0].dtype == INT32:
            assert self._wanted is not None
            return self._flipped((operands[0] ^ _SIGN).convert(self._wanted), plain.dtype)
        return plain

    def _is_joined(self, value: Value) -> bool:
        return value.made_by(Concat) and not is_byte(value.dtype) and all(map(self._tables_of, value.operands))

    def _has_other_sign(self, value: Value) -> bool:
        return self._wanted is not None and is_byte(value.dtype) and value.dtype != self._wanted

    def _flipped(self, source: Value, dtype: np.dtype) -> Value:
        return self._on_line(source, _SIGN if source.dtype == UINT8 else -_SIGN, None, dtype)

    def _tables_after(self, primitive: Elementwise, operands: list[Value], varying: list[Value]) -> dict[Value, _Table]:
        def table(source: Value) -> _Table:
            arrays = (
                own.array().ravel() if own.data is not None else self._tables[own][source].values for own in operands
            )
            cost = sum(self._tables[own][source].cost for own in set(varying)) + primitive.op.cost
            return _Table(np.asarray(primitive.evaluate(*arrays)), cost)

        shared = (own for own in self._tables_of(varying[0]) if all(own in self._tables_of(other) for other in varying))
        return {source: table(source) for source in list(shared)[-2:]}

    def _from_tables(self, plain: Value, tables: dict[Value, _Table]) -> Value:
        source, table = next(reversed(tables.items()))
        if line := _as_line(source, table.values):
            return self._on_line(source, *line, plain.dtype)
        if not is_byte(plain.dtype):
            self._tables[plain] = tables
            return plain
        flip = _SIGN * self._has_other_sign(plain)
        dtype = self._wanted if flip and self._wanted else plain.dtype
        stored = {
            own: _Table((earlier.values.view(UINT8) ^ flip).view(dtype), table.cost) for own, earlier in tables.items()
        }
        if table.cost > self._cost_of_look_up:
            result = tensors.look_up(constant(stored[source].values), source.bitcast(UINT8).convert(INT32))
        else:
            result = (plain.bitcast(UINT8) ^ flip).bitcast(dtype) if flip else plain
        self._tables[result] = stored | {result: _Table(_domain(dtype))}
        return self._flipped(result, plain.dtype) if flip else result


def tabulate(graph: Graph, wanted: np.dtype | None, cost_of_look_up: int) -> Graph:
    """`wanted` is the kind of byte that the products read, if they mind."""
    return graph.rewritten(_Tabulator(wanted, cost_of_look_up).rule)
