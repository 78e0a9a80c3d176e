"""Kernels in which each step follows from the last: scattering, running totals, and ranking. All take matrices."""

from pathlib import Path

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import (
    Call,
    Expr,
    address_of,
    any_of,
    cast,
)
from ...compiler.codegen.statements import Jump
from ...compiler.ir import dtypes
from ...compiler.ir.dtypes import DOUBLE, UINT64
from ...compiler.ir.expression import Operand
from ...compiler.ir.extents import Extent
from ...compiler.ir.primitives import Combiner
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View
from .clang import Machine
from .kernel import TASK, Kernel, lanes_for, tasks_for
from .maps import WORK_PER_ELEMENT
from .reduce import define_combine


def _element(pointer: Expr, view: View, row: Expr, column: Expr) -> Expr:
    return pointer[row * view.strides[0] + column * view.strides[1]]


def scatter(output: View, indices: View, updates: View, combiner: Combiner | None) -> KernelCall:
    """Updates rows of the output in place. Tasks share out the columns, so an element's updates keep their order."""
    kernel, (rows, columns), blocks = Kernel(1), output.shape, max(output.shape[1] // 64, 1)
    target, named, source = kernel.pointer(output, written=True), kernel.pointer(indices), kernel.pointer(updates)
    work = updates.size * WORK_PER_ELEMENT
    with kernel.split_into_tasks("block", blocks, work) as block, kernel.loop("update", indices.size) as update:
        row = kernel.let("row", named[update * indices.strides[0]])
        kernel.jump_if(any_of(row < 0, row >= rows), Jump.CONTINUE)
        with kernel.loop("column", start=block * columns // blocks, stop=(block + 1) * columns // blocks) as column:
            old, new = _element(target, output, row, column), _element(source, updates, update, column)
            if combiner:
                both = (
                    kernel.load(view, address_of(at), 1, output.dtype) for view, at in ((output, old), (updates, new))
                )
                combined = Call(define_combine(kernel, combiner, Operand(output.dtype, 0)), *both)
                new = c_text.to_memory(combined, output.dtype)[0]
            kernel.assign(old, new)
    return kernel.finish(label("scatter", *updates.shape), 0)


def accumulate(output: View, source: View, combiner: Combiner) -> KernelCall:
    kernel, (rows, columns) = Kernel(1), output.shape
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    # A float64 does not drift, and unsigned integers wrap where signed ones would be undefined.
    running = c_text.element_type(DOUBLE) if output.dtype.kind == "f" else "u64"
    down, (_, needed) = kernel.sides(output)
    with kernel.split_among("row", [down], output.size * WORK_PER_ELEMENT) as row:
        so_far = kernel.let("so_far", int(combiner.start(output.dtype)), running)
        with kernel.loop("column", needed) as column:
            term = cast(running, _element(origin, source, row, column))
            kernel.update(so_far, "+=" if combiner is Combiner.SUM else "*=", term)
            kernel.assign(_element(target, output, row, column), so_far)
    return kernel.finish(label(f"running_{combiner.value}", rows, columns), output.size)


def rank(output: View, source: View, machine: Machine, length: Extent | None) -> KernelCall:
    """Lists the columns of each row in sorted order. The output is a whole storage, and the rows are contiguous.

    The columns past `length` are known to rank last, in their own order.
    """
    (rows, count), columns, is_wide = output.shape, source.shape[1], source.dtype.itemsize == 8
    kernel, work = Kernel(lanes_for(columns, machine.lanes)), 2 * source.size * WORK_PER_ELEMENT
    # Two lists of pairs for each task. They are of words, since a wide pair may not be aligned to its size.
    lists = View.new((tasks_for(rows, work), 2 * (columns + 1) * (1 + is_wide)), UINT64)
    kernel.include(
        Path(__file__).with_name("rank.h"),
        KEY=c_text.element_type(source.dtype),
        LOWEST=c_text.number(dtypes.extremes(source.dtype)[0], source.dtype),
        IS_WIDE=int(is_wide),
        COUNT=count,
    )
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    room = kernel.pointer(lists, written=True)
    with kernel.split_into_tasks("row", rows, work) as row:
        pairs = kernel.let("lists", cast("Pair *", room + TASK * lists.shape[1]), "Pair *")
        kernel.call(
            "rank", target + row * count, origin + row * source.strides[0], kernel.needed(length, columns), pairs
        )
    return kernel.finish(label("rank", rows, columns, count), source.size)
