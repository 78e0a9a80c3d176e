"""Lists of tensors, whose lengths are known at build time."""

import itertools
from collections.abc import Sequence

import numpy as np

from ..ir import integers, ragged, tensors
from ..ir.dtypes import INT64, NeedsFixedLength, NotConstant
from ..ir.graph import Value, constant
from ..ir.ragged import Tensor, TensorList
from .indexing import gather
from .ragged.shapes import joined, with_axis
from .registry import operator

MAX_ITEMS = 1 << 14


def stacked(items: Sequence[Tensor], axis: int) -> Tensor:
    return joined([with_axis(item, axis) for item in items], axis)


def _place(position: int | list[int], count: int, *, may_be_the_end: bool = False) -> int:
    place = int(np.ravel(position)[0])
    if not -count <= place < count + may_be_the_end:
        raise ValueError(f"it has no position {place} among {count}")
    return place + count * (place < 0)


@operator("SequenceEmpty")
def empty() -> TensorList:
    return TensorList(())


@operator("SequenceConstruct", takes_ragged=True)
def of_tensors(*items: Tensor) -> TensorList:
    return TensorList(items)


@operator("SequenceLength")
def length(sequence: TensorList) -> Value:
    return constant(len(sequence.items), INT64)


@operator("SequenceInsert", fixed=["position"], takes_ragged=True)
def insert(sequence: TensorList, item: Tensor, position: int | None = None) -> TensorList:
    items = sequence.items
    place = len(items) if position is None else _place(position, len(items), may_be_the_end=True)
    return TensorList((*items[:place], item, *items[place:]))


@operator("SequenceErase", fixed=["position"])
def erase(sequence: TensorList, position: int = -1) -> TensorList:
    place = _place(position, len(sequence.items))
    return TensorList(sequence.items[:place] + sequence.items[place + 1 :])


@operator("SequenceAt")
def item_at(sequence: TensorList, position: Value) -> Tensor:
    """The position may come from data, or from a loop's iteration, if all the items have one shape."""
    items, place = sequence.items, integers.simplified(tensors.reshape(position, ()))
    if place.data is not None:
        return items[_place(place.data.item(), len(items))]
    if len({item.shape for item in items}) != 1 or not isinstance(whole := stacked(items, 0), Value):
        raise NotConstant(position)
    return gather(whole, place, axis=0)


@operator("SplitToSequence", fixed=["split"], takes_ragged=True)
def split(x: Tensor, split: int | list[int] | None = None, *, axis: int, keepdims: int) -> TensorList:
    whole = ragged.as_ragged(x)
    axis = tensors.axis_of(whole.padded, axis)
    size = whole.shape[axis]
    if isinstance(split, list) and sum(split) != size:
        raise ValueError(f"its parts do not add up to {size}")
    ends = (
        list(itertools.accumulate(split, initial=0)) if isinstance(split, list) else [*range(0, size, split or 1), size]
    )
    if axis in whole.lengths or len(ends) > MAX_ITEMS:
        raise NeedsFixedLength(f"makes a number of tensors that depends on the data, or is over {MAX_ITEMS}")
    if split is None and not keepdims:
        lengths = {other - (other > axis): length for other, length in whole.lengths.items()}
        return TensorList(tuple(ragged.of(tensors.at(whole.padded, axis, place), lengths) for place in range(size)))
    parts = (tensors.cut(whole.padded, axis, start, end) for start, end in itertools.pairwise(ends))
    return TensorList(tuple(ragged.of(part, whole.lengths) for part in parts))


@operator("ConcatFromSequence")
def concat(sequence: TensorList, *, axis: int, new_axis: int) -> Tensor:
    return (stacked if new_axis else joined)(sequence.items, axis)
