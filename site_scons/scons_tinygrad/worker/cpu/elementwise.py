"""Kernels that are bound by memory: maps, reductions, padding and table look-ups."""

import math
from collections.abc import Mapping, Sequence

from .clang import Machine
from .formula import Epilogue, Formula, literal
from .kernel import Kernel, Step, ceiling, label, lanes_for
from .views import View, offset_of

_WORK_PER_ELEMENT = 8  # moving an element takes as long as this many multiply-adds
_MAX_RUN = 4096


def _inner_axes(views: Sequence[View]) -> int:
    """How many of the last axes are one evenly spaced run in every view."""
    shape = views[0].shape
    return max(
        count
        for count in range(1, len(shape) + 1)
        if all(view.reshape((*shape[:-count], math.prod(shape[-count:]))) for view in views)
    )


def map_elements(output: View, formula: Formula, machine: Machine) -> Step:
    """A formula with no statements copies its one operand."""
    order = output.order
    views = [
        view.permute(order).split((1, *(output.shape[axis] for axis in order))) for view in (output, *formula.operands)
    ]
    count = _inner_axes(views)
    columns = math.prod(views[0].shape[-count:])
    output, *operands = (view.split((*view.shape[:-count], columns)) for view in views)
    is_byte_copy = not formula.statements and output.dtype.itemsize == 1 and operands[0].runs_along(-1)
    kernel = Kernel(lanes_for(columns, machine.lanes * (4 if is_byte_copy else 1)))
    epilogue = Epilogue(kernel, output, Formula(operands, formula.statements, formula.result))
    vectors, runs = ceiling(columns, kernel.lanes), ceiling(columns, _MAX_RUN)
    tasks = kernel.loop_over_tasks(
        "item", output.size // columns * runs, output.size * (_WORK_PER_ELEMENT + formula.work)
    )
    kernel.add(
        "#pragma unroll 1",
        f"for (long vector = item % {runs} * {vectors} / {runs}; "
        f"vector < (item % {runs} + 1) * {vectors} / {runs}; vector++) {{",
        epilogue.code("0", f"item / {runs}", f"MIN(vector * {kernel.lanes}, {columns - kernel.lanes})"),
    )
    return kernel.finish(
        label("map" if formula.statements else "copy", output.size // columns, columns),
        tasks,
        output.size * formula.work,
    )


def reduce(kind: str, output: View, source: View, axes: Sequence[int], formula: Formula, machine: Machine) -> Step:
    """`kind` is sum or max. The output and the formula keep the reduced axes, with one element."""
    kept = [axis for axis in source.order if axis not in axes]
    reduced = [axis for axis in source.order if axis in axes]
    sizes, strides = ([values[axis] for axis in reduced] for values in (source.shape, source.strides))
    across = bool(kept) and kept[-1] == source.order[-1]
    shape = [source.shape[axis] for axis in kept] + [1] * (not across)

    def arrange(view: View) -> View:
        return view.permute([*reduced, *kept]).split(shape)

    output, formula = arrange(output), formula.arranged(arrange)
    run = 1 if across or not sizes else sizes.pop()
    kernel = Kernel(lanes_for(shape[-1] if across else run, machine.lanes))
    start, combine = (literal(-math.inf), "larger({}, {})") if kind == "max" else ("0", "{} + {}")
    # Along a run the vector's lanes are combined at the end, and every lane then holds the result.
    epilogue = Epilogue(
        kernel, output if across else _repeated(output), formula if across else formula.arranged(_repeated)
    )
    pointer, stride = kernel.pointer(source), source.strides[source.order[-1]] if source.shape else 1
    outer = kept[:-1] if across else kept
    vectors = ceiling(shape[-1], kernel.lanes) if across else 1
    tasks = kernel.loop_over_tasks("item", math.prod(shape[:-1]) * vectors, source.size * _WORK_PER_ELEMENT)
    kernel.add(
        f"long row = item / {vectors}, column = MIN(item % {vectors} * {kernel.lanes}, "
        f"{max(shape[-1] - kernel.lanes, 0)});",
        f"__auto_type from = {pointer} + {offset_of('row', shape[:-1], [source.strides[axis] for axis in outer])} "
        f"+ column * {stride};",
        f"vec total = {start};",
        f"for (long outer = 0; outer < {math.prod(sizes)}; outer++) {{",
        f"__auto_type line = from + {offset_of('outer', sizes, strides[: len(sizes)])};",
    )
    if across:
        kernel.add(f"total = {combine.format('total', kernel.load(source, 'line', stride))};", "}")
    else:
        whole, rest = divmod(run, kernel.lanes)
        each = kernel.load(source, f"line + i * {kernel.lanes * stride}", stride)
        kernel.add("#pragma unroll 4", f"for (long i = 0; i < {whole}; i++) total = {combine.format('total', each)};")
        if rest:
            fresh = ", ".join("-1" if lane >= kernel.lanes - rest else "0" for lane in range(kernel.lanes))
            tail = (
                f"choose((ivec){{{fresh}}}, {kernel.load(source, f'line + {(run - kernel.lanes) * stride}', stride)}, "
                f"{start})"
            )
            kernel.add(f"total = {combine.format('total', tail)};")
        kernel.add("}")
        for bit in range(kernel.lanes.bit_length() - 1):
            partners = ", ".join(str(lane ^ 1 << bit) for lane in range(kernel.lanes))
            kernel.add(f"total = {combine.format('total', f'__builtin_shufflevector(total, total, {partners})')};")
    kernel.add(epilogue.code("total", "row", "column"))
    return kernel.finish(label(kind, output.size, source.size // output.size), tasks, source.size)


def _repeated(view: View) -> View:
    return View(view.storage, view.shape, (*view.strides[:-1], 0), view.offset)


def pad(output: View, source: View, before: Sequence[int], value: float) -> Step:
    """`output` is a whole storage."""
    order = output.order
    output, source, before = output.permute(order), source.permute(order), [before[axis] for axis in order]
    while (
        len(before) > 1
        and output.shape[-1] == source.shape[-1]
        and (joined := source.reshape((*source.shape[:-2], math.prod(source.shape[-2:]))))
    ):
        before = [*before[:-2], before[-2] * source.shape[-1]]
        source, output = joined, output.split((*output.shape[:-2], math.prod(output.shape[-2:])))
    kernel = Kernel(1)
    target, origin = kernel.pointer(output), kernel.pointer(source)
    width, left, inner = output.shape[-1], before[-1], source.shape[-1]
    tasks = kernel.loop_over_tasks("row", output.size // width, output.size * _WORK_PER_ELEMENT)
    kernel.add(f"__auto_type to = {target} + row * {width};", "long from = 0, inside = 1;")
    for axis, size in enumerate(output.shape[:-1]):
        kernel.add(
            f"long i{axis} = row / {math.prod(output.shape[axis + 1 : -1])} % {size} - {before[axis]};",
            f"inside &= i{axis} >= 0 && i{axis} < {source.shape[axis]}, from += i{axis} * {source.strides[axis]};",
        )
    kernel.add(
        f"for (long i = 0; i < (inside ? {left} : {left + inner}); i++) to[i] = {literal(value)};",
        f"if (inside) for (long i = 0; i < {inner}; i++) to[{left} + i] = {origin}[from + i * {source.strides[-1]}];",
        f"for (long i = {left + inner}; i < {width}; i++) to[i] = {literal(value)};",
    )
    return kernel.finish(label("pad", output.size // width, width), tasks, 0)


def take(output: View, source: View, tables: Mapping[int, View]) -> Step:
    """Along each axis that has a table, output[..., i, ...] = source[..., table[i], ...]. A bad index gives NaN."""
    kernel = Kernel(1)
    target, origin = kernel.pointer(output), kernel.pointer(source)
    *outer, last = output.order
    sizes = [output.shape[axis] for axis in outer]
    tasks = kernel.loop_over_tasks("row", math.prod(sizes), output.size * _WORK_PER_ELEMENT)

    def locate(axis: int, index: str) -> str:
        if axis not in tables:
            return f"from += ({index}) * {source.strides[axis]};"
        size, table = source.shape[axis], tables[axis]
        return (
            f"{{ long at = {kernel.pointer(table)}[({index}) * {table.strides[0]}]; at += at < 0 ? {size} : 0;"
            f" valid &= at >= 0 && at < {size}; from += at * {source.strides[axis]}; }}"
        )

    kernel.add(
        f"__auto_type to = {target} + {offset_of('row', sizes, [output.strides[axis] for axis in outer])};",
        "long from = 0, valid = 1;",
    )
    kernel.add(
        *(
            locate(axis, f"row / {math.prod(sizes[position + 1 :])} % {sizes[position]}")
            for position, axis in enumerate(outer)
        )
    )
    kernel.add(
        "const long row_start = from, row_valid = valid;",
        f"for (long i = 0; i < {output.shape[last]}; i++) {{",
        "from = row_start, valid = row_valid;",
        locate(last, "i"),
        f"to[i * {output.strides[last]}] = valid ? (float){origin}[from] : {literal(math.nan)};",
    )
    return kernel.finish(label("take", math.prod(sizes), output.shape[last]), tasks, 0)
