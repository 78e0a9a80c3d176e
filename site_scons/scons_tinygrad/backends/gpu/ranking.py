"""Ranks a row by sorting short spans of it into lists, and merging those. A list keeps only as many as are wanted.

No thread waits for another: each has one element, and finds its place by counting those that come before it.
"""

from dataclasses import dataclass

from ...compiler.ir.dtypes import INT32
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .addresses import at
from .kernel import PLAIN_THREADS, Kernel

_FIRST_SPAN, _LONGEST_SINGLE_SPAN, _WAYS = 128, 512, 8


@dataclass(frozen=True)
class _Lists:
    """(row, list, rank). The last of them needs no keys."""

    keys: View | None
    places: View
    span: int  # of the columns that each is from

    @staticmethod
    def of(output: View, source: View, span: int) -> "_Lists":
        (rows, wanted), columns = output.shape, source.shape[1]
        if span >= columns:
            return _Lists(None, output.with_axis(1), span)
        shape = rows, ceiling(columns, span), min(wanted, span)
        return _Lists(View.new(shape, source.dtype), View.new(shape, INT32), span)

    def put(self, kernel: Kernel, number: str) -> None:
        with kernel.block(f"if (before < {self.places.shape[2]})"):
            for view, value in ((self.keys, "own"), (self.places, "place")):
                if view:
                    kernel.add(f"{kernel.element(view, at('row', number, 'before'), written=True)} = {value};")


def rank(output: View, source: View) -> list[KernelCall]:
    columns = source.shape[1]
    lists = _Lists.of(output, source, columns if columns <= _LONGEST_SINGLE_SPAN else _FIRST_SPAN)
    calls = [_sort_spans(lists, source)]
    while lists.keys:
        lists, shorter = _Lists.of(output, source, lists.span * _WAYS), lists
        calls.append(_merge(lists, shorter, columns))
    return calls


def _sort_spans(lists: _Lists, source: View) -> KernelCall:
    kernel, (rows, columns), span, wanted = Kernel(PLAIN_THREADS), source.shape, lists.span, lists.places.shape[2]
    blocks = kernel.one_item_each(source.size)
    kernel.add(
        f"int row = item / {columns}, place = item % {columns}, before = 0;",
        f"int list = place / {span}, end = MIN((list + 1) * {span}, {columns});",
        "AWAIT_OPERANDS();",
        f"__auto_type own = {kernel.element(source, at('row', 'place'))};",
    )
    with kernel.block(f"for (int first = list * {span}; first < end && before < {wanted}; first += 16) EACH(next, 16)"):
        kernel.add(
            "int other = first + next;",
            f"__auto_type key = {kernel.element(source, at('row', 'MIN(other, end - 1)'))};",
            "before += other < end & (key < own | key == own & other < place);",
        )
    lists.put(kernel, "list")
    return kernel.finish(label("rank", rows, columns, wanted), blocks, source.size * span)


def _merge(merged: _Lists, lists: _Lists, columns: int) -> KernelCall:
    """An element searches the other lists of its group, all at once. It loses a tie with those of an earlier list."""
    assert lists.keys is not None
    kernel, (rows, count, room) = Kernel(PLAIN_THREADS), lists.places.shape
    blocks, ways = kernel.one_item_each(lists.places.size), min(_WAYS, count)
    kernel.add(
        f"#define LENGTH(list) MIN({room}, {columns} - (i64)(list) * {lists.span})",
        f"int row = item / {count * room}, list = item / {room} % {count}, rank = item % {room};",
        "if (rank >= LENGTH(list)) return;",
        "AWAIT_OPERANDS();",
        f"__auto_type own = {kernel.element(lists.keys, at('row', 'list', 'rank'))};",
        f"int place = {kernel.element(lists.places, at('row', 'list', 'rank'))}, passed[{ways}], before = rank;",
        f"EACH(way, {ways}) passed[way] = 0;",
    )
    with kernel.block(f"for (int step = {1 << room.bit_length() - 1}; step; step /= 2) EACH(way, {ways})"):
        kernel.add(
            f"int other = list / {_WAYS} * {_WAYS} + way, last = passed[way] + step - 1;",
            "flag is_there = other != list & last < LENGTH(other);",
            f"__auto_type key = {kernel.element(lists.keys, at('row', 'other', 'last'), 'is_there')};",
            "passed[way] += is_there & (key < own | key == own & other < list) ? step : 0;",
        )
    kernel.add(f"EACH(way, {ways}) before += passed[way];")
    merged.put(kernel, f"list / {_WAYS}")
    return kernel.finish(label("merge", rows, count, room), blocks, lists.places.size * ways * room.bit_length())
