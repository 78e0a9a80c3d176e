"""Kernels in which each step follows from the last: scattering, running totals, and ranking. All take matrices."""

from ...ir.dtypes import DOUBLE
from ...ir.expression import Operand
from ...ir.primitives import Combiner
from ..shared import c_text
from ..shared.calls import KernelCall, label
from ..shared.views import View
from .kernel import Kernel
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


def rank(output: View, source: View) -> KernelCall:
    """Keeps the best so far in a heap with the worst on top, and sorts that at the end. `output` is a whole storage."""
    kernel, (rows, count), columns = Kernel(1), output.shape, source.shape[1]
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    tasks = kernel.loop_over_tasks("row", rows, 4 * source.size * WORK_PER_ELEMENT)
    kernel.add(
        f"i64 *heap = {target} + row * {count};",
        f"#define KEY(place) {_element(origin, source, 'row', '(place)')}",
        "#define IS_AFTER(a, b) (KEY(a) > KEY(b) || (KEY(a) == KEY(b) && (a) > (b)))",
        "#define SINK(place, from, size) { \\",
        "    long sinking = place, hole = from; \\",
        "    for (long child; (child = 2 * hole + 1) < (size); hole = child) { \\",
        "        child += child + 1 < (size) && IS_AFTER(heap[child + 1], heap[child]); \\",
        "        if (!IS_AFTER(heap[child], sinking)) break; \\",
        "        heap[hole] = heap[child]; \\",
        "    } \\",
        "    heap[hole] = sinking; \\",
        "}",
        f"for (long place = {count - 1}; place >= 0; place--) SINK(place, place, {count})",
        f"for (long place = {count}; place < {columns}; place++)",
        f"    if (KEY(place) < KEY(heap[0])) SINK(place, 0, {count})",
        f"for (long size = {count - 1}; size > 0; size--) {{",
        "long last = heap[size];",
        "heap[size] = heap[0];",
        "SINK(last, 0, size)",
    )
    return kernel.finish(label("rank", rows, columns, count), tasks, source.size)
