"""Ranks a row by sorting short spans of it into lists, and merging those. A list keeps only as many as are wanted.

No thread waits for another: each has one element, and finds its place by counting those that come before it.
"""

from typing import NamedTuple

from ...compiler.codegen.expr import (
    Conditional,
    Expr,
    Name,
    all_of,
    cast,
    minimum,
)
from ...compiler.codegen.statements import (
    Assign,
    Jump,
)
from ...compiler.ir.dtypes import INT32
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .addresses import at
from .gpu import Gpu
from .kernel import Kernel

_FIRST_SPAN, _LONGEST_SINGLE_SPAN, _WAYS = 128, 512, 8


class _Lists(NamedTuple):
    """Holds sorted lists, in views of shape (row, list, rank). The final list of a row needs no keys."""

    keys: View | None
    places: View
    span: int  # how many columns each list covers

    @staticmethod
    def of(output: View, source: View, span: int) -> "_Lists":
        (rows, wanted), columns = output.shape, source.shape[1]
        if span >= columns:
            return _Lists(None, output.with_axis(1), span)
        shape = rows, ceiling(columns, span), min(wanted, span)
        return _Lists(View.new(shape, source.dtype), View.new(shape, INT32), span)

    def put(self, kernel: Kernel, row: Expr, number: Expr, rank: Expr, key: Expr, place: Expr) -> None:
        """Stores an element at its rank in a list, if the list is long enough."""
        with kernel.when(rank < self.places.shape[2]):
            for view, value in ((self.keys, key), (self.places, place)):
                if view:
                    kernel.put(view, at(row, number, rank), value)


def rank(output: View, source: View, gpu: Gpu) -> list[KernelCall]:
    columns = source.shape[1]
    lists = _Lists.of(output, source, columns if columns <= _LONGEST_SINGLE_SPAN else _FIRST_SPAN)
    calls = [_sort_spans(lists, source, gpu)]
    while lists.keys:
        lists, shorter = _Lists.of(output, source, lists.span * _WAYS), lists
        calls.append(_merge(lists, shorter, columns, gpu))
    return calls


def _sort_spans(lists: _Lists, source: View, gpu: Gpu) -> KernelCall:
    kernel, (rows, columns), span, wanted = gpu.new_kernel(), source.shape, lists.span, lists.places.shape[2]
    (item, blocks), kind = kernel.one_item_each(source.size), kernel.register_type(source.dtype)
    row, place = kernel.let("row", item // columns), kernel.let("place", item % columns)
    before, number = kernel.let("before", 0), kernel.let("list", place // span)
    end, first = kernel.let("end", minimum((number + 1) * span, columns)), Name("first")
    kernel.await_operands()
    own = kernel.let("own", kernel.element(source, at(row, place)), kind)
    with (
        kernel.loop_while(all_of(first < end, before < wanted), Assign(first, "+=", 16), [(first, number * span)]),
        kernel.each("next", 16) as further,
    ):
        other = kernel.let("other", first + further)
        key = kernel.let("key", kernel.element(source, at(row, minimum(other, end - 1))), kind)
        kernel.update(before, "+=", (other < end) & _comes_first(key, own, other < place))
    lists.put(kernel, row, number, before, own, place)
    return kernel.finish(label("rank", rows, columns, wanted), blocks, source.size * span)


def _comes_first(key: Expr, own: Expr, wins_a_tie: Expr) -> Expr:
    return (key < own) | key.equals(own) & wins_a_tie


def _merge(merged: _Lists, lists: _Lists, columns: int, gpu: Gpu) -> KernelCall:
    """Has each element bisect all the other lists of its group at once. An earlier list wins a tie."""
    assert lists.keys is not None
    kernel, (rows, count, room) = gpu.new_kernel(), lists.places.shape
    (item, blocks), ways, step = kernel.one_item_each(lists.places.size), min(_WAYS, count), Name("step")
    kind = kernel.register_type(lists.keys.dtype)

    def length_of(number: Expr) -> Expr:
        return minimum(room, columns - cast("i64", number) * lists.span)

    row, number = kernel.let("row", item // (count * room)), kernel.let("list", item // room % count)
    rank = kernel.let("rank", item % room)
    kernel.jump_if(rank >= length_of(number), Jump.RETURN)
    kernel.await_operands()
    own = kernel.let("own", kernel.element(lists.keys, at(row, number, rank)), kind)
    place = kernel.let("place", kernel.element(lists.places, at(row, number, rank)))
    before = kernel.let("before", rank)
    passed = kernel.filled("int", "passed", ways, value=0)
    with (
        kernel.loop_while(step, Assign(step, "/=", 2), [(step, 1 << room.bit_length() - 1)]),
        kernel.each("way", ways) as way,
    ):
        other, last = kernel.let("other", number // _WAYS * _WAYS + way), kernel.let("last", passed[way] + step - 1)
        is_there = kernel.let("is_there", other.differs(number) & (last < length_of(other)), "flag")
        key = kernel.let("key", kernel.element(lists.keys, at(row, other, last), is_there), kind)
        kernel.update(passed[way], "+=", Conditional(is_there & _comes_first(key, own, other < number), step, 0))
    with kernel.each("way", ways) as way:
        kernel.update(before, "+=", passed[way])
    merged.put(kernel, row, number // _WAYS, before, own, place)
    return kernel.finish(label("merge", rows, count, room), blocks, lists.places.size * ways * room.bit_length())
