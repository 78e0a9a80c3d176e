"""The kernel that combines terms along axes. With a product for its term, it multiplies matrices of any type."""

import math
from collections.abc import Sequence

from ...ir.dtypes import DOUBLE, FLOAT
from ...ir.expression import Operand
from ...ir.primitives import Combiner
from ..shared import c_text
from ..shared.calls import KernelCall, ceiling, label
from ..shared.formula import Formula
from ..shared.views import View, offset_of
from .clang import Machine
from .epilogue import Epilogue, Reader
from .kernel import Kernel, lanes_for
from .maps import WORK_PER_ELEMENT, inner_axes

_STRETCH = 128  # additions in float32, after which the sum so far moves to a float64


def define_combine(kernel: Kernel, combiner: Combiner, first: Operand) -> None:
    vector = c_text.vector_type(first.dtype)
    kernel.functions.define(
        "combine", [f"{vector} x0", f"{vector} x1"], combiner.of_two(first, Operand(first.dtype, 1))
    )


def reduce(
    combiner: Combiner,
    output: View,
    terms: Formula,
    axes: Sequence[int],
    order: Sequence[int],
    formula: Formula,
    machine: Machine,
) -> KernelCall:
    """The output and the formula keep the reduced axes, with one element. Vectors run along `order[-1]`."""
    kept, reduced = ([axis for axis in order if (axis in axes) == wanted] for wanted in (False, True))
    full_shape, across = terms.operands[0].shape, order[-1] in kept
    rows = [full_shape[axis] for axis in kept] + [1] * (not across)
    # The terms become (rows..., reduced..., columns), where the columns are kept or reduced.
    outer = kept[:-1] if across else kept
    terms = terms.arranged(lambda view: view.permute([*outer, *reduced, *kept[len(outer) :]]))
    if not across:
        count = min(inner_axes(terms.operands), len(reduced))
        terms = terms.arranged(lambda view: view.regroup((*view.shape[:-count], math.prod(view.shape[-count:]))))
    *_, columns = shape = terms.operands[0].shape
    lines = math.prod(shape[len(outer) : -1])

    def arrange(view: View) -> View:
        """Along a run, the lanes are combined at the end, and all then hold the result."""
        flat = view.permute([*reduced, *kept]).regroup(rows)
        return flat if across else View(flat.storage, flat.shape, (*flat.strides[:-1], 0), flat.offset)

    kernel, dtype = Kernel(lanes_for(columns, machine.lanes)), terms.expression.dtype
    epilogue, reader = Epilogue(kernel, arrange(output), formula.arranged(arrange)), Reader(kernel, "term", terms)
    define_combine(kernel, combiner, Operand(dtype, 0))
    vector, start = c_text.vector_type(dtype), c_text.splat(combiner.start(dtype), dtype)

    def term(column: str) -> str:
        def offset_in(view: View) -> str:
            row = offset_of("row", view.shape[: len(outer)], view.strides[: len(outer)])
            line = offset_of("line", view.shape[len(outer) : -1], view.strides[len(outer) : -1])
            return f"{row} + {line} + ({column}) * {view.strides[-1]}"

        return reader.call(offset_in)

    whole, rest = (1, 0) if across else divmod(columns, kernel.lanes)
    in_stretches = combiner is Combiner.SUM and dtype == FLOAT and lines * whole > _STRETCH
    carry = "earlier += CONVERT(vf64, total), total = 0;" if in_stretches else ""
    vectors, size = ceiling(columns, kernel.lanes) if across else 1, math.prod(shape)
    tasks = kernel.loop_over_tasks("item", math.prod(rows[:-1]) * vectors, size * WORK_PER_ELEMENT)
    kernel.add(
        f"long row = item / {vectors};",
        f"long column = MIN(item % {vectors} * {kernel.lanes}, {max(rows[-1] - kernel.lanes, 0)});",
        f"{vector} total = {start};",
        f"{c_text.vector_type(DOUBLE)} earlier = 0;",
    )
    each = max(_STRETCH // whole, 1)
    kernel.add(
        f"for (long first = 0; first < {lines}; first += {each}) {{",
        f"for (long line = first; line < MIN(first + {each}, {lines}); line++) {{",
    )
    if across:
        kernel.add(f"total = combine(total, {term('column')});")
    else:
        kernel.add(
            f"for (long start = 0; start < {whole}; start += {_STRETCH}) {{",
            "#pragma unroll 4",
            f"for (long i = start; i < MIN(start + {_STRETCH}, {whole}); i++)",
            f"    total = combine(total, {term(f'i * {kernel.lanes}')});",
            carry if whole > _STRETCH else "",
            "}",
        )
    if rest:
        fresh = ", ".join("-1" if lane >= kernel.lanes - rest else "0" for lane in range(kernel.lanes))
        kernel.add(
            f"const mask is_fresh = {{{fresh}}};",
            f"{vector} overlapping = {term(str(columns - kernel.lanes))};",
            f"total = combine(total, {c_text.select(dtype, 'is_fresh', 'overlapping', start)});",
        )
    kernel.add("}", carry, "}", "total = CONVERT(vf32, earlier);" if in_stretches else "")
    for bit in range(0 if across else kernel.lanes.bit_length() - 1):
        partners = ", ".join(str(lane ^ 1 << bit) for lane in range(kernel.lanes))
        kernel.add(f"total = combine(total, __builtin_shufflevector(total, total, {partners}));")
    kernel.add(epilogue.code("total", "row", "column", vector=vector))
    return kernel.finish(label(combiner.value, output.size, size // output.size), tasks, size)
