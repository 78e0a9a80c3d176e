"""The kernel that combines terms along axes. With a product for its term, it multiplies matrices of any type."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.ir.dtypes import DOUBLE, FLOAT
from ...compiler.ir.expression import Operand
from ...compiler.ir.primitives import Combiner
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View, offset_of
from .clang import Machine
from .epilogue import Epilogue, Reader
from .kernel import Kernel, lanes_for
from .maps import WORK_PER_ELEMENT, inner_axes

_STRETCH = 128  # additions in float32, after which the sum so far moves to a float64


def define_combine(kernel: Kernel, combiner: Combiner, first: Operand, name: str = "combine") -> str:
    vector = c_text.vector_type(first.dtype)
    return kernel.functions.define(
        name, [f"{vector} x0", f"{vector} x1"], combiner.of_two(first, Operand(first.dtype, 1))
    )


class Sweep:
    """A kernel that goes over rows of terms. Its vectors run along `order[-1]`: across several rows, or along one.

    The views that it arranges are (rows..., lines..., columns). The lines are reduced, and so may the columns be.
    """

    def __init__(self, views: Sequence[View], axes: Sequence[int], order: Sequence[int], machine: Machine) -> None:
        self.kept, self.reduced = ([axis for axis in order if (axis in axes) == wanted] for wanted in (False, True))
        self.across = order[-1] in self.kept
        self._outer = len(self.kept) - self.across
        self._order = [*self.kept[: self._outer], *self.reduced, *self.kept[self._outer :]]
        ordered = [view.permute(self._order) for view in views]
        joined = 1 if self.across else min(inner_axes(ordered), len(self.reduced))
        self.shape = (*ordered[0].shape[:-joined], math.prod(ordered[0].shape[-joined:]))
        self.lines, self.columns = math.prod(self.shape[self._outer : -1]), self.shape[-1]
        self.kernel = Kernel(lanes_for(self.columns, machine.lanes))
        # The whole vectors of a line, and the columns left for one that steps back.
        self.whole, self.rest = (1, 0) if self.across else divmod(self.columns, self.kernel.lanes)

    def arranged(self, view: View) -> View:
        return view.permute(self._order).regroup(self.shape)

    def open_rows(self, work_per_term: int) -> int:
        """Returns the number of tasks."""
        lanes = self.kernel.lanes
        vectors = ceiling(self.columns, lanes) if self.across else 1
        items = math.prod(self.shape[: self._outer]) * vectors
        tasks = self.kernel.loop_over_tasks("item", items, math.prod(self.shape) * work_per_term)
        self.kernel.add(
            f"long row = item / {vectors};",
            f"long column = MIN(item % {vectors} * {lanes}, {(self.columns - lanes) * self.across});",
        )
        return tasks

    def position(self, vector: str) -> Callable[[View], str]:
        """Of a vector of the line, by its number."""
        lanes, outer = self.kernel.lanes, self._outer
        start = str(self.columns - lanes) if vector == str(self.whole) else f"{vector} * {lanes}"

        def offset_in(view: View) -> str:
            row = offset_of("row", view.shape[:outer], view.strides[:outer])
            line = offset_of("line", view.shape[outer:-1], view.strides[outer:-1])
            return f"{row} + {line} + ({'column' if self.across else start}) * {view.strides[-1]}"

        return offset_in

    def combine(self, total: str, combiner: Combiner, dtype: np.dtype, term: Callable[[str], str]) -> None:
        """Declares `total`. `term` is given a vector's number. Along a row, all the lanes end with the result."""
        kernel, lines, whole = self.kernel, self.lines, self.whole
        combine = define_combine(kernel, combiner, Operand(dtype, 0), f"combine_{total}")
        vector, start = c_text.vector_type(dtype), c_text.splat(combiner.start(dtype), dtype)
        in_stretches = combiner is Combiner.SUM and dtype == FLOAT and lines * whole > _STRETCH
        carry = f"earlier += CONVERT(vf64, {total}), {total} = 0;" if in_stretches else ""
        each = max(_STRETCH // whole, 1)
        kernel.add(
            f"{vector} {total} = {start};",
            "{",
            f"{c_text.vector_type(DOUBLE)} earlier = 0;",
            f"for (long first = 0; first < {lines}; first += {each}) {{",
            f"for (long line = first; line < MIN(first + {each}, {lines}); line++) {{",
        )
        if self.across:
            kernel.add(f"{total} = {combine}({total}, {term('0')});")
        else:
            kernel.add(
                f"for (long start = 0; start < {whole}; start += {_STRETCH}) {{",
                "#pragma unroll 4",
                f"for (long i = start; i < MIN(start + {_STRETCH}, {whole}); i++)",
                f"    {total} = {combine}({total}, {term('i')});",
                carry if whole > _STRETCH else "",
                "}",
            )
        if self.rest:
            fresh = ", ".join("-1" if lane >= kernel.lanes - self.rest else "0" for lane in range(kernel.lanes))
            kernel.add(
                f"const mask is_fresh = {{{fresh}}};",
                f"{vector} overlapping = {term(str(whole))};",
                f"{total} = {combine}({total}, {c_text.select(dtype, 'is_fresh', 'overlapping', start)});",
            )
        kernel.add("}", carry, "}", f"{total} = CONVERT(vf32, earlier);" if in_stretches else "", "}")
        for bit in range(0 if self.across else kernel.lanes.bit_length() - 1):
            partners = ", ".join(str(lane ^ 1 << bit) for lane in range(kernel.lanes))
            kernel.add(f"{total} = {combine}({total}, __builtin_shufflevector({total}, {total}, {partners}));")


def reduce(
    combiner: Combiner,
    output: View,
    terms: Formula,
    axes: Sequence[int],
    order: Sequence[int],
    formula: Formula,
    machine: Machine,
) -> KernelCall:
    """The output and the formula keep the reduced axes, with one element."""
    sweep, dtype = Sweep(terms.operands, axes, order, machine), terms.expression.dtype
    rows = [terms.operands[0].shape[axis] for axis in sweep.kept] + [1] * (not sweep.across)

    def arrange(view: View) -> View:
        flat = view.permute([*sweep.reduced, *sweep.kept]).regroup(rows)
        return flat if sweep.across else View(flat.storage, flat.shape, (*flat.strides[:-1], 0), flat.offset)

    kernel, size = sweep.kernel, math.prod(sweep.shape)
    epilogue = Epilogue(kernel, arrange(output), formula.arranged(arrange))
    reader = Reader(kernel, "term", terms.arranged(sweep.arranged))
    tasks = sweep.open_rows(WORK_PER_ELEMENT)
    sweep.combine("total", combiner, dtype, lambda vector: reader.call(sweep.position(vector)))
    kernel.add(epilogue.code("total", "row", "column", vector=c_text.vector_type(dtype)))
    return kernel.finish(label(combiner.value, output.size, size // output.size), tasks, size)
