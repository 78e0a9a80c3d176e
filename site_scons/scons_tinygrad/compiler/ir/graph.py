"""A graph of values. A value is an object that knows the node that made it, so no name can collide with another."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from . import dtypes, levels
from .dtypes import Number
from .extents import Need
from .levels import Levels
from .scalars import Arithmetic, ScalarOp

Shape = tuple[int, ...]
MAX_ELEMENTS = (1 << 31) - 1

_origins: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("origins", default=())
_ages = itertools.count()


class Primitive:
    """What a node does. ONNX's operators are all defined in these few, and a back end has a kernel for each."""

    def result(self, *operands: Any, **_: Any) -> tuple[Shape, np.dtype]:
        """For the Values that this primitive names as its operands. Raises ValueError if they do not suit it."""
        raise NotImplementedError

    def evaluate(self, *operands: Any, **_: Any) -> np.ndarray:
        """The same, for arrays. It defines the primitive, and folds constants."""
        raise NotImplementedError

    # Its result holds its first operand's elements unchanged, so weights that are stored narrower can stay so.
    only_moves = False
    folds = True  # on constants

    def levels_of(self, *operands: Value) -> Levels | None:
        """Returns the folded result's integers, zero point and scale, or None."""
        if not (self.only_moves and operands[0].levels):
            return None
        return operands[0].levels.moved(lambda part: self.evaluate(part, *(other.data for other in operands[1:])))

    def __call__(self, *operands: Value) -> Value:
        """A new node's result or, if that can be known now, a constant."""
        shape, dtype = self.result(*operands)
        if math.prod(shape) > MAX_ELEMENTS or min(shape, default=0) < 0:
            raise ValueError(f"its shape would be {shape}")
        if 0 in shape:
            return constant(np.zeros(shape, dtype))
        if self.folds and all(operand.data is not None for operand in operands):
            arrays = [operand.data if self.only_moves else operand.array() for operand in operands]
            is_literal = all(operand.is_literal for operand in operands) and shape == ()
            data = np.asarray(self.evaluate(*arrays))
            return Value(shape, dtype, data, is_literal=is_literal, levels=self.levels_of(*operands))
        for operand in operands if self.folds else ():
            dtypes.require(operand.dtype)
        return Value(shape, dtype, producer=Node(self, operands, _origins.get(), next(_ages)))


@dataclass(frozen=True, eq=False)
class Node:
    primitive: Primitive
    operands: tuple[Value, ...] = field(repr=False)
    origins: tuple[str, ...]  # the ONNX nodes that it came from
    age: int  # a node is made after its operands, so this sorts a graph


@dataclass(eq=False)
class Value(Arithmetic):
    """An input, a constant, or the result of a node."""

    shape: Shape
    dtype: np.dtype
    data: np.ndarray | None = field(default=None, repr=False)  # of a constant, perhaps stored in another type
    producer: Node | None = None
    is_literal: bool = False  # a number in an operator's definition. Unlike a weight, it may be written into a kernel
    # The ONNX model's tensors that it holds, within their lengths. Each name has the number to add to get that tensor.
    tensors: dict[str, int] = field(default_factory=dict)
    levels: Levels | None = field(default=None, repr=False)  # of a constant that was made of bytes

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def stored(self) -> np.ndarray:
        """A constant as kernels read it. They widen what is narrower than its type."""
        assert self.data is not None
        return self.data if self.data.itemsize < self.dtype.itemsize and self.small_type is None else self.array()

    @property
    def small_type(self) -> np.dtype | None:
        """Returns the type of a constant of bfloat16 or 8-bit floats. Products and gathers read those as stored."""
        return self.data.dtype if self.data is not None and self.data.dtype in dtypes.SMALL_FLOATS else None

    def array(self) -> np.ndarray:
        assert self.data is not None
        with np.errstate(over="ignore"):
            return self.data.astype(self.dtype, copy=False)

    def made_by(self, kind: Any) -> bool:
        """By a class of primitive, or by a scalar operation."""
        primitive = self.producer and self.producer.primitive
        if isinstance(kind, ScalarOp):
            return isinstance(primitive, Elementwise) and primitive.op is kind
        return isinstance(primitive, kind)

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.producer.operands if self.producer else ()

    def with_operands(self, operands: Sequence[Value]) -> Value:
        assert self.producer is not None
        with coming_from(self.producer.origins):
            return self.producer.primitive(*operands)

    def standing_for(self, old: Value, less: int = 0) -> Value:
        """It takes on the names of a value that it equals, or is less than by a whole number."""
        for name, addend in old.tensors.items():
            self.tensors.setdefault(name, addend + less)
        return self

    @classmethod
    def combine(cls, op: ScalarOp, operands: Sequence[Value], dtype: np.dtype) -> Value:
        return Elementwise(op, dtype)(*operands)

    @classmethod
    def literal(cls, number: Number, dtype: np.dtype) -> Value:
        """A float keeps all its digits, in case its type is widened."""
        return Value((), dtype, np.array(number, np.float64 if dtype.kind == "f" else dtype), is_literal=True)

    def convert(self, dtype: np.dtype) -> Value:
        holds_all = dtype in (dtypes.BFLOAT, dtypes.FLOAT) or (
            dtype == dtypes.HALF and self.small_type != dtypes.BFLOAT
        )
        if self.small_type is not None and holds_all:
            return self if dtype == self.dtype else Value(self.shape, dtype, self.data)
        if self.data is not None and (self.dtype, dtype) == (dtypes.HALF, dtypes.FLOAT) and not self.is_literal:
            return Value(self.shape, dtype, self.array())  # whoever reads the weights widens them
        return super().convert(dtype)


def constant(array: Any, dtype: Any = None) -> Value:
    data = np.asarray(array, dtype)
    return Value(data.shape, dtypes.FLOAT if data.dtype in dtypes.SMALL_FLOATS else data.dtype, data)


@dataclass(frozen=True)
class Elementwise(Primitive):
    """With numpy's broadcasting."""

    op: ScalarOp
    dtype: np.dtype

    def result(self, *operands: Value) -> tuple[Shape, np.dtype]:
        shapes = {operand.shape for operand in operands} - {()}
        return (shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)), self.dtype

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return self.op.on_arrays(operands, self.dtype)

    def levels_of(self, *operands: Value) -> Levels | None:
        if not any(operand.levels or levels.is_byte(operand.dtype) for operand in operands):
            return None
        return levels.after(self.op, self.dtype, [own.array() for own in operands], [own.levels for own in operands])


@contextlib.contextmanager
def coming_from(origins: Iterable[str]) -> Iterator[None]:
    """Marks the nodes that are made inside."""
    token = _origins.set(tuple(dict.fromkeys(origins)))
    try:
        yield
    finally:
        _origins.reset(token)


def current_origins() -> tuple[str, ...]:
    return _origins.get()


Rule = Callable[[Value, list[Value]], Value | None]


@dataclass(frozen=True)
class Graph:
    """Its nodes are whatever its outputs need. It never changes: a pass makes another."""

    inputs: dict[str, Value]
    outputs: dict[str, Value]
    needs: dict[Value, Need] = field(default_factory=dict, kw_only=True)  # only `skip_padding` and `fuse` give any

    @property
    def roots(self) -> list[Value]:
        """Returns what must be stored whether or not a node reads it."""
        return [*self.outputs.values(), *(length for need in self.needs.values() for length in need.lengths)]

    def computed(self) -> list[Value]:
        """Returns the nodes' results, each after its operands."""
        return list(self._computed)

    @functools.cached_property
    def _computed(self) -> list[Value]:
        seen, waiting = set(), self.roots
        while waiting:
            value = waiting.pop()
            if value.producer and value not in seen:
                seen.add(value)
                waiting += value.operands
        return sorted(seen, key=lambda value: value.producer.age)  # type: ignore[union-attr]

    def sources(self) -> set[Value]:
        """What the outputs are computed from, besides constants."""
        read = [*self.outputs.values(), *(operand for value in self.computed() for operand in value.operands)]
        return {value for value in read if value.data is None and not value.producer}

    def readers(self) -> defaultdict[Value, list[Value]]:
        """For each value, the results of the nodes that read it."""
        found = defaultdict(list)
        for value in self.computed():
            for operand in dict.fromkeys(value.operands):
                found[operand].append(value)
        return found

    def rewritten(self, rule: Rule, leaves: Callable[[Value], Value] = lambda leaf: leaf) -> Graph:
        """Makes each node again. `rule` gets its result and its new operands, and may return another result."""
        assert not self.needs
        new: dict[Value, Value] = {}

        def renewed(value: Value) -> Value:
            if value not in new:
                new[value] = leaves(value)
            return new[value]

        for value in self.computed():
            assert value.producer is not None
            operands = [renewed(operand) for operand in value.operands]
            with coming_from(value.producer.origins):
                new[value] = (rule(value, operands) or value.producer.primitive(*operands)).standing_for(value)
        inputs, outputs = (
            {name: renewed(value) for name, value in side.items()} for side in (self.inputs, self.outputs)
        )
        return replace(self, inputs=inputs, outputs=outputs)
