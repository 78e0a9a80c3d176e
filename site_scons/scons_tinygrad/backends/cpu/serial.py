"""Kernels in which each step follows from the last: scattering, running totals, and ranking. All take matrices."""

from pathlib import Path

from ...compiler.codegen import c_text
from ...compiler.ir import dtypes
from ...compiler.ir.dtypes import DOUBLE, UINT64
from ...compiler.ir.expression import Operand
from ...compiler.ir.primitives import Combiner
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View
from .clang import Machine
from .kernel import Kernel, lanes_for, tasks_for
from .maps import WORK_PER_ELEMENT
from .reduce import define_combine


def _element(pointer: str, view: View, row: str, column: str) -> str:
    return f"{pointer}[{row} * {view.strides[0]} + {column} * {view.strides[1]}]"


def scatter(output: View, indices: View, updates: View, combiner: Combiner | None) -> KernelCall:
    """`output` holds the data already. Tasks share out the columns, so the updates of an element keep their order."""
    kernel, (rows, columns) = Kernel(1), output.shape
    target, named, source = kernel.pointer(output, written=True), kernel.pointer(indices), kernel.pointer(updates)
    old, new = _element(target, output, "row", "column"), _element(source, updates, "update", "column")
    if combiner:
        define_combine(kernel, combiner, Operand(output.dtype, 0))
        old_lane, new_lane = (
            kernel.load(view, f"&{text}", 1, output.dtype) for view, text in ((output, old), (updates, new))
        )
        new = f"({c_text.to_memory(f'combine({old_lane}, {new_lane})', output.dtype)})[0]"
    blocks = max(columns // 64, 1)
    tasks = kernel.loop_over_tasks("block", blocks, updates.size * WORK_PER_ELEMENT)
    kernel.add(
        f"for (long update = 0; update < {indices.size}; update++) {{",
        f"long row = {named}[update * {indices.strides[0]}];",
        f"if (row < 0 || row >= {rows}) continue;",
        f"for (long column = block * {columns} / {blocks}; column < (block + 1) * {columns} / {blocks}; column++)",
        f"    {old} = {new};",
    )
    return kernel.finish(label("scatter", *updates.shape), tasks, 0)


def accumulate(output: View, source: View, combiner: Combiner) -> KernelCall:
    kernel, (rows, columns) = Kernel(1), output.shape
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    # A float64 does not drift, and unsigned integers wrap where signed ones would be undefined.
    running = c_text.element_type(DOUBLE) if output.dtype.kind == "f" else "u64"
    tasks = kernel.loop_over_tasks("row", rows, output.size * WORK_PER_ELEMENT)
    kernel.add(
        f"{running} so_far = {combiner.start(output.dtype)};",
        f"for (long column = 0; column < {columns}; column++) {{",
        f"so_far {'+' if combiner is Combiner.SUM else '*'}= ({running}){_element(origin, source, 'row', 'column')};",
        f"{_element(target, output, 'row', 'column')} = so_far;",
    )
    return kernel.finish(label(f"running_{combiner.value}", rows, columns), tasks, output.size)


def rank(output: View, source: View, machine: Machine) -> KernelCall:
    """`output` is a whole storage, and `source` runs along its rows."""
    (rows, count), columns, is_wide = output.shape, source.shape[1], source.dtype.itemsize == 8
    kernel, work = Kernel(lanes_for(columns, machine.lanes)), 2 * source.size * WORK_PER_ELEMENT
    # Two lists of pairs for each task. They are of words, since a wide pair may not be aligned to its size.
    lists = View.new((tasks_for(rows, work), 2 * (columns + 1) * (1 + is_wide)), UINT64)
    kernel.include(
        Path(__file__).with_name("rank.h"),
        KEY=c_text.element_type(source.dtype),
        LOWEST=c_text.number(dtypes.extremes(source.dtype)[0], source.dtype),
        IS_WIDE=int(is_wide),
        COLUMNS=columns,
        COUNT=count,
    )
    target, origin, room = (
        kernel.pointer(output, written=True),
        kernel.pointer(source),
        kernel.pointer(lists, written=True),
    )
    tasks = kernel.loop_over_tasks("row", rows, work)
    kernel.add(
        f"Pair *lists = (Pair *)({room} + task * {lists.shape[1]});",
        f"rank({target} + row * {count}, {origin} + row * {source.strides[0]}, lists);",
    )
    return kernel.finish(label("rank", rows, columns, count), tasks, source.size)
