"""The kernel for an expression on its own, which is also the one that copies."""

import math
from collections.abc import Sequence
from pathlib import Path

from ...compiler.ir.dtypes import INT32
from ...compiler.ir.expression import Entry
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View
from .clang import Machine
from .epilogue import Epilogue, Reader, position, within
from .kernel import Kernel, lanes_for

WORK_PER_ELEMENT = 8  # moving an element takes as long as this many multiply-adds
_MAX_RUN, _LISTED_PLACES = 4096, 512
_BEYOND_THE_CACHE, _PIECE_BYTES = 8 << 20, 1 << 20


def inner_axes(views: Sequence[View]) -> int:
    """How many of the last axes are one evenly spaced run in every view."""
    shape = views[0].shape
    return max(
        count
        for count in range(1, len(shape) + 1)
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
    vectors, runs = ceiling(columns, kernel.lanes), ceiling(columns, _MAX_RUN)
    tasks = kernel.loop_over_tasks(
        "item", output.size // columns * runs, output.size * (WORK_PER_ELEMENT + formula.work)
    )
    kernel.add(
        f"long row = item / {runs}, run = item % {runs};",
        "#pragma unroll 1",
        f"for (long vector = run * {vectors} / {runs}; vector < (run + 1) * {vectors} / {runs}; vector++) {{",
        f"long column = MIN(vector * {kernel.lanes}, {columns - kernel.lanes});",
        epilogue.code("", "row", "column"),
    )
    return kernel.finish(
        label("copy" if is_copy else "map", output.size // columns, columns), tasks, output.size * formula.work
    )


def _is_one_long_run(output: View, formula: Formula) -> bool:
    if not formula.only_reads or output.size * output.dtype.itemsize < _BEYOND_THE_CACHE:
        return False
    views = output, *formula.operands
    is_plain = all(view.runs_along(-1) and not view.picks for view in views)
    return is_plain and {view.dtype for view in views} == {formula.expression.dtype}


def _long_copy(output: View, source: View) -> KernelCall:
    kernel, size = Kernel(1), output.size * output.dtype.itemsize
    kernel.include(Path(__file__).with_name("stream.h"))
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    tasks = kernel.loop_over_tasks("piece", ceiling(size, _PIECE_BYTES), output.size * WORK_PER_ELEMENT)
    kernel.add(
        f"long start = piece * {_PIECE_BYTES}, count = MIN({size} - start, {_PIECE_BYTES});",
        f"stream((char *){target} + start, (const char *){origin} + start, count);",
    )
    return kernel.finish(label("copy", 1, output.size), tasks, 0)


def _fetches_bytes(output: View, entry: Entry, formula: Formula) -> bool:
    """As a warp does. A table of 256 has a faster way."""
    table = formula.views[entry.table]
    assert table is not None
    is_plain = table.dtype == entry.dtype == output.dtype and output.dtype.itemsize == 1 and output.runs_along(-1)
    return is_plain and entry.index.dtype == INT32 and table.size > 256


def _fetch_bytes(output: View, entry: Entry, formula: Formula, machine: Machine) -> KernelCall:
    """Lists the places in vectors, and then moves each byte alone, which is faster than through a vector's lanes."""
    table, columns = formula.views[entry.table], output.shape[-1]
    assert table is not None
    kernel, runs = Kernel(lanes_for(columns, machine.lanes)), ceiling(columns, _LISTED_PLACES)
    target, origin = kernel.pointer(output, written=True), kernel.pointer(table)
    places = Reader(kernel, "places_of", Formula(entry.index, formula.views).pruned())
    length, work = ceiling(columns, runs), output.size * (WORK_PER_ELEMENT + formula.work)
    tasks = kernel.loop_over_tasks("item", output.size // columns * runs, work)
    kernel.add(
        f"long row = item / {runs}, run = item % {runs};",
        f"long first = run * {columns} / {runs}, count = (run + 1) * {columns} / {runs} - first;",
        f"i32 listed[{length}];",
        "#pragma unroll 1",
        f"for (long start = 0; start < count; start += {kernel.lanes}) {{",
        f"long at = MIN(start, count - {kernel.lanes});",
        f"vi32 place = {places.call(position('row', ['first + at']))};",
        f"STORE(i32, listed + at, {within(table, 'place', INT32)});",
        "}",
        f"__auto_type to = {target} + {position('row', ['first'])(output)};",
        "#pragma clang loop vectorize(disable) unroll_count(8)",
        f"for (long at = 0; at < count; at++) to[at] = {origin}[listed[at] * {table.strides[0]}L];",
    )
    return kernel.finish(label("map", output.size // columns, columns), tasks, output.size * formula.work)
