"""Tensors some of whose sizes vary from call to call. Only the importer has them: a Graph holds their padded values."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ...formats.manifest import Trouble
from . import checks, functions, integers, primitives, tensors
from .dtypes import INT32, INT64, NotConstant, Number
from .graph import Shape, Value, constant

LONGEST = 1 << 28
_has_ranges = contextvars.ContextVar("has_ranges", default=False)


@contextlib.contextmanager
def with_ranges() -> Iterator[None]:
    """For a model with ranges of sizes, whose graph marks its padding so that a back end can skip the work on it."""
    token = _has_ranges.set(True)
    try:
        yield
    finally:
        _has_ranges.reset(token)


def has_ranges() -> bool:
    return _has_ranges.get()


def index_type() -> np.dtype:
    """With ranges, whole layers compute their elements' places, and int32 is much the faster."""
    return INT32 if has_ranges() else INT64


@dataclass(frozen=True, eq=False)
class Ragged:
    padded: Value  # past a length it may hold anything
    lengths: Mapping[int, Value]  # by axis. Each is one int64, from 0 to the padded size unless a check fails

    @property
    def shape(self) -> Shape:
        return self.padded.shape

    @property
    def dtype(self) -> np.dtype:
        return self.padded.dtype

    @property
    def rank(self) -> int:
        return self.padded.rank

    def size_along(self, axis: int) -> Value:
        return self.lengths[axis] if axis in self.lengths else Value.literal(self.shape[axis], INT64)

    def filled(self, number: Number, axes: Iterable[int] | None = None) -> Value:
        """With a number past the lengths of these axes, or of all."""
        x = self.padded
        for axis in self.lengths if axes is None else sorted(self.lengths.keys() & set(axes)):
            x = (tensors.count_up(x.shape, axis, index_type()) < self.lengths[axis].convert(index_type())).select(
                x, number
            )
        return x

    def marked(self, axes: Iterable[int] | None = None) -> Value:
        """Returns the padded value for a reader that needs none of the padding along these axes, or along any."""
        x = self.padded
        for axis in self.lengths if axes is None else sorted(self.lengths.keys() & set(axes)):
            x = primitives.Within(axis)(x, self.lengths[axis]) if has_ranges() and x.producer else x
        return x

    def with_room(self, axis: int, size: int) -> Ragged:
        """For a length that is known to fit."""
        after = [size - own if other == axis else 0 for other, own in enumerate(self.shape)]
        return Ragged(tensors.pad(self.padded, [0] * self.rank, after, 0), self.lengths)


@dataclass(frozen=True, eq=False)
class Cache(Ragged):
    """State that grows along one axis. The first part that is joined to it is written into the state's own memory."""

    name: str
    appended: list[Value] = field(default_factory=list)

    def takes(self, part: Tensor, axis: int) -> bool:
        is_alike = as_ragged(part).lengths.keys() <= self.lengths.keys() == {axis % self.rank}
        return is_alike and not self.appended and part.shape[axis] > 0

    def followed_by(self, part: Tensor) -> Ragged:
        ((axis, start),), new = self.lengths.items(), as_ragged(part)
        length = integers.simplified(start + new.size_along(axis))
        checks.fail_for(self.name, length > self.shape[axis], Trouble.FULL, self.shape[axis])
        self.appended.append(primitives.Append(axis)(self.padded, new.marked(), start, new.size_along(axis)))
        return Ragged(self.appended[0], {axis: length})


Tensor = Value | Ragged


@dataclass(frozen=True, eq=False)
class TensorList:
    """ONNX's sequence. Its length is known at build time."""

    items: tuple[Tensor, ...]


def as_ragged(x: Tensor) -> Ragged:
    return x if isinstance(x, Ragged) else Ragged(x, {})


def of(padded: Value, lengths: Mapping[int, Value]) -> Tensor:
    """A plain value, if all the lengths turn out to be known."""
    left = {}
    for axis, length in lengths.items():
        most = min(max(integers.one(length).high, 0), padded.shape[axis])
        padded = tensors.cut(padded, axis, 0, most)
        if most and is_of_dimensions(length):  # its formula is worth more than a closer bound
            left[axis] = integers.simplified(tensors.reshape(length, ()))
        elif most and integers.one(length).exact is None:
            left[axis] = integers.promise(tensors.reshape(length, ()), 0, most)
    return Ragged(padded, left) if left else padded


def is_of_dimensions(length: Value) -> bool:
    """Returns whether a length is a sum of multiples of dimensions. It exceeds its room only where a check fails."""
    return integers.one(length).is_of_dimensions and integers.one(length).low >= 0


def sizes_in(shape: Value) -> list[Value]:
    """Each element of a list of sizes, as a constant where it can be known."""
    flat = tensors.flatten(shape).convert(INT64)
    return [integers.simplified(tensors.at(flat, 0, place)) for place in range(flat.size)]


def most_of(size: Value) -> int:
    """The room that a size needs. It must follow from other sizes, for a number from the data could be any."""
    if not -LONGEST <= integers.one(size).low <= integers.one(size).high <= LONGEST:
        raise NotConstant(size)
    return max(integers.one(size).high, 0)


def within_capacity(size: Value, capacity: int | None, setting: Value) -> Value:
    """Bounds a size that nothing else does, and fails a call in which it is larger. It comes from the `setting`."""
    if integers.one(size).high <= LONGEST:
        return size
    if capacity is None:
        raise NotConstant(setting, "takes a length from the model's inputs", "Give the longest as `capacity`.")
    checks.fail_if(size > capacity, Trouble.LENGTH, capacity)
    return functions.clamp(size, -1, capacity)


def list_of(sizes: Sequence[Value]) -> Value:
    return tensors.concat([tensors.flatten(size) for size in sizes], 0) if sizes else constant([], INT64)


def matched(parts: Sequence[Ragged], axes: Sequence[int]) -> list[Ragged]:
    """Each part has an axis that must be as long as the others'. They get the same room, and the same length."""
    pairs = list(zip(parts, axes))
    known = [part.shape[axis] for part, axis in pairs if axis not in part.lengths]
    if len(known) == len(pairs):
        return list(parts)
    room = known[0] if known else min(part.shape[axis] for part, axis in pairs)
    length = (
        Value.literal(room, INT64) if known else next(p.lengths[axis] for p, axis in pairs if p.shape[axis] == room)
    )

    def alike(part: Ragged, axis: int) -> Ragged:
        if axis not in part.lengths:
            return part
        checks.fail_if(part.lengths[axis].differs(length))
        others = {other: own for other, own in part.lengths.items() if other != axis}
        return Ragged(part.with_room(axis, room).padded, others if known else {**others, axis: length})

    return [alike(part, axis) for part, axis in pairs]


def _with_single(length: Value, single: Value, *, is_spanned: bool) -> Value:
    if length.data is not None:
        return length if is_spanned else single
    return length if integers.are_same(length, single) else single.equals(0).select(0, length)


def broadcast_together(operands: Sequence[Ragged], skipped: int = 0) -> tuple[list[Value], dict[int, Value]]:
    """Their padded values, and the lengths of the result, whose axes count from -1. The last few may be left out."""
    parts, lengths = list(operands), {}
    for back in range(skipped + 1, max(part.rank for part in parts) + 1):
        having = [place for place, part in enumerate(parts) if part.rank >= back]
        spanning = [at for at in having if parts[at].shape[-back] != 1]
        found = matched([parts[at] for at in spanning], [parts[at].rank - back for at in spanning])
        for place, part in zip(spanning, found):
            parts[place] = part
        length = found[0].size_along(found[0].rank - back) if found else Value.literal(1, INT64)
        for single in (parts[at].lengths.get(parts[at].rank - back) for at in having if at not in spanning):
            if single is not None:  # of one element, which spreads, or of none
                checks.fail_if(single.equals(0) & (length > 1))
                length = _with_single(length, single, is_spanned=bool(found))
        if length.data is None:
            lengths[-back] = length
    return [part.padded for part in parts], lengths
