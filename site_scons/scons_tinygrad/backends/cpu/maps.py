"""The kernel for an expression on its own, which is also the one that copies."""

import math
from collections.abc import Sequence
from pathlib import Path

from ...compiler.codegen.expr import (
    cast,
    minimum,
    rounded_up,
    sum_of,
)
from ...compiler.codegen.statements import AUTO
from ...compiler.ir.dtypes import INT32
from ...compiler.ir.expression import Entry
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, Reader, position_of, within
from .kernel import Kernel, lanes_for

WORK_PER_ELEMENT = 8  # moving an element takes as long as this many multiply-adds
_MAX_RUN, _LISTED_PLACES = 4096, 512
_BEYOND_THE_CACHE, _PIECE_BYTES = 8 << 20, 1 << 20


def inner_axes(views: Sequence[View]) -> int:
    """Returns how many of the last axes form one evenly spaced run in every view, with no padding inside."""
    shape = views[0].shape
    return max(
        count
        for count in range(1, len(shape) + 1 - max(views[0].extents, default=0))
        if all(view.reshape((*shape[:-count], math.prod(shape[-count:]))) for view in views)
    )


def map_elements(output: View, formula: Formula, machine: Machine) -> KernelCall:
    order = output.order

    def in_memory_order(view: View) -> View:
        return view.permute(order).regroup((1, *(view.shape[axis] for axis in order)))

    output, formula = in_memory_order(output), formula.arranged(in_memory_order)
    count = inner_axes([output, *formula.operands])
    columns = math.prod(output.shape[-count:])

    def as_runs(view: View) -> View:
        return view.regroup((*view.shape[:-count], columns))

    output, formula, is_copy = as_runs(output), formula.arranged(as_runs), not formula.expression.parts
    if is_copy and machine.name == "x86_64" and columns == output.size and _is_one_long_run(output, formula):
        return _long_copy(output, formula.operands[0])
    if isinstance(formula.expression, Entry) and _fetches_bytes(output, formula.expression, formula):
        return _fetch_bytes(output, formula.expression, formula, machine)
    is_byte_copy = is_copy and output.dtype.itemsize == 1 and all(view.runs_along(-1) for view in formula.operands)
    kernel = Kernel(lanes_for(columns, machine.lanes * (4 if is_byte_copy else 1)))
    epilogue = Epilogue(kernel, output, formula)
    (*rows, (_, needed)), runs = kernel.sides(output), ceiling(columns, _MAX_RUN)
    vectors, needed_runs = rounded_up(needed, kernel.lanes), rounded_up(needed, _MAX_RUN)
    work = output.size * (WORK_PER_ELEMENT + formula.work)
    with kernel.split_among("item", [*rows, (runs, needed_runs if runs > 1 else 1)], work) as item:
        row, run = kernel.let("row", item // runs), kernel.let("run", item % runs)
        first, last = (place * vectors // (needed_runs if runs > 1 else 1) for place in (run, run + 1))
        with kernel.loop("vector", start=first, stop=last, unroll=1) as vector:
            column = kernel.let("column", minimum(vector * kernel.lanes, columns - kernel.lanes))
            epilogue.store(position_of(row, column))
    name = label("copy" if is_copy else "map", output.size // columns, columns)
    return kernel.finish(name, output.size * formula.work)


def _is_one_long_run(output: View, formula: Formula) -> bool:
    if output.extents or not formula.only_reads or output.size * output.dtype.itemsize < _BEYOND_THE_CACHE:
        return False
    views = output, *formula.operands
    is_plain = all(view.runs_along(-1) and not view.picks for view in views)
    return is_plain and {view.dtype for view in views} == {formula.expression.dtype}


def _long_copy(output: View, source: View) -> KernelCall:
    kernel, size = Kernel(1), output.size * output.dtype.itemsize
    kernel.include(Path(__file__).with_name("stream.h"))
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    with kernel.split_into_tasks("piece", ceiling(size, _PIECE_BYTES), output.size * WORK_PER_ELEMENT) as piece:
        start = kernel.let("start", piece * _PIECE_BYTES)
        count = kernel.let("count", minimum(size - start, _PIECE_BYTES))
        kernel.call("stream", cast("char *", target) + start, cast("const char *", origin) + start, count)
    return kernel.finish(label("copy", 1, output.size), 0)


def _fetches_bytes(output: View, entry: Entry, formula: Formula) -> bool:
    """Returns whether the formula only gathers bytes, as an image warp does. A table of 256 has a faster way."""
    table = formula.views[entry.table]
    assert table is not None
    is_plain = table.dtype == entry.dtype == output.dtype and output.dtype.itemsize == 1 and output.runs_along(-1)
    return is_plain and not output.extents and entry.index.dtype == INT32 and table.size > 256


def _fetch_bytes(output: View, entry: Entry, formula: Formula, machine: Machine) -> KernelCall:
    """Computes the indices in vectors, and then moves each byte alone, which beats inserting it into a vector."""
    table, columns = formula.views[entry.table], output.shape[-1]
    assert table is not None
    kernel, runs = Kernel(lanes_for(columns, machine.lanes)), ceiling(columns, _LISTED_PLACES)
    target, origin = kernel.pointer(output, written=True), kernel.pointer(table)
    places = Reader(kernel, "places_of", Formula(entry.index, formula.views).pruned())
    length, work = ceiling(columns, runs), output.size * (WORK_PER_ELEMENT + formula.work)
    with kernel.split_into_tasks("item", output.size // columns * runs, work) as item:
        row, run = kernel.let("row", item // runs), kernel.let("run", item % runs)
        first = kernel.let("first", run * columns // runs)
        count = kernel.let("count", (run + 1) * columns // runs - first)
        listed = kernel.array("i32", "listed", length)
        with kernel.loop("start", count, step=kernel.lanes, unroll=1) as start:
            at = kernel.let("at", minimum(start, count - kernel.lanes))
            place = kernel.let("place", places.call(position_of(row, first + at)), "vi32")
            kernel.call("STORE", "i32", listed + at, within(table, place, INT32))
        to = kernel.let("to", sum_of(target, *position_of(row, first)(output)), AUTO)
        with kernel.loop("at", count, unroll=8, may_vectorise=False) as at:
            kernel.assign(to[at], origin[listed[at] * f"{table.strides[0]}L"])
    return kernel.finish(label("map", output.size // columns, columns), output.size * formula.work)
