"""The one register-blocked kernel behind MatMul, Gemm, and dense, pointwise and grouped convolution."""

import math
from pathlib import Path

import numpy as np

from ...compiler.codegen import c_text
from ...compiler.ir.dtypes import FLOAT
from ...compiler.passes.integer_products import Dot
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.formula import Formula
from ...compiler.plan.views import View, merged, offset_of
from .clang import Machine
from .epilogue import Epilogue
from .kernel import Kernel
from .tiling import Tile, choose_tile, count_blocks, in_stretches

_STREAMED_BYTES = 256 << 10
_STREAMED_FOR_ONE_ROW = 1 << 20  # it does little but load, so fetching what is in the cache would halve its speed
_PREFETCH_BYTES = 2048


def pack(weights: np.ndarray, tile: Tile) -> np.ndarray:
    """(batch, depth, columns) to (batch, panel, depth, tile columns), the order in which the kernel reads them."""
    columns = weights.shape[-1]
    starts = (min(start, columns - tile.columns) for start in range(0, columns, tile.columns))
    return np.stack([weights[..., start : start + tile.columns] for start in starts], axis=-3)


def _in_groups(weights: np.ndarray, run: int, group: int) -> np.ndarray:
    """Bytes of (batch, depth, columns), with `group` of the depth in each element.

    The depth comes in runs. A run's last group steps back, and has zeros for what the one before it covered.
    """
    runs, whole = weights.reshape(len(weights), -1, run, weights.shape[-1]), run - run % group
    if whole < run:
        spare = np.zeros_like(runs[:, :, : -run % group])
        runs = np.concatenate([runs[:, :, :whole], spare, runs[:, :, whole:]], axis=2)
    groups = runs.reshape(len(weights), -1, group, weights.shape[-1]).swapaxes(2, 3)
    return np.ascontiguousarray(groups).view(f"<i{group}")[..., 0]


class _Floats:
    """What a kernel's inner loop does."""

    group, vector = 1, "vec"

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel

    def weights(self, right: View, address: str) -> str:
        return self._kernel.load(right, address, 1, FLOAT)

    def add(self, total: str, row: str, weights: str) -> str:
        return f"{total} += {row}[k] * {weights};"


class _Integers(_Floats):
    vector = "vi32"

    def __init__(self, kernel: Kernel, dot: Dot) -> None:
        self.group, step = dot.group, c_text.element_type(dot.dtype)
        kernel.include(Path(__file__).with_name("dot.h"), GROUP=dot.group, Step=step, IS_SIGNED=int(step[0] == "i"))

    def weights(self, right: View, address: str) -> str:
        return f"weights_at({address})"

    def add(self, total: str, row: str, weights: str) -> str:
        return f"{total} = dot({total}, steps_at({row} + k), {weights});"


def gemm(
    kind: str, output: View, left: View, right: View | np.ndarray, batch_axes: int, formula: Formula, machine: Machine
) -> KernelCall:
    """output[batch..., rows..., column] = the sum over depth... of left[batch..., rows..., depth...] * right.

    `right` is weights of shape (batch, depth, columns), or a view (batch..., depth, columns) that runs along columns.
    If `left` holds integers, they are those of the machine's `dot`, and run along their last axis.
    """
    product = _Product(output, left, batch_axes, formula, machine)
    product.take(right)
    tasks = product.open_strips()
    product.add_up()
    product.finish_tile()
    name = label(kind + "_int8" * (left.dtype != FLOAT), product.batches * product.rows, product.columns, product.depth)
    return product.kernel.finish(name, tasks, 2 * output.size * product.depth)


class _Product:
    """An item is a block of rows by a panel of columns. A strip is one tile of it."""

    def __init__(self, output: View, left: View, batch_axes: int, formula: Formula, machine: Machine) -> None:
        self.left, self.formula, self.outer_axes = left, formula, (outer := len(output.shape) - 1)
        self.batches, self.rows = math.prod(output.shape[:batch_axes]), math.prod(output.shape[batch_axes:-1])
        self.columns, self.depth = output.shape[-1], math.prod(left.shape[outer:])
        line, self.row_stride = (merged(left.shape[batch_axes:outer], left.strides[batch_axes:outer]) or [(1, 0)])[-1]
        self.loops = merged(left.shape[outer:], left.strides[outer:]) or [(1, 0)]
        self.tile = tile = choose_tile(self.rows, line, self.columns, machine)
        self.strips, self.panels = tile.strips(self.rows), ceiling(self.columns, tile.columns)
        self.sums = [f"sum{row}_{vector}" for row in range(tile.rows) for vector in range(tile.vectors)]
        self.kernel = Kernel(tile.lanes)
        self.terms = _Floats(self.kernel) if left.dtype == FLOAT else _Integers(self.kernel, machine.dot)
        self.epilogue = Epilogue(self.kernel, output, formula)

    def take(self, right: View | np.ndarray) -> None:
        """The size of the right operand decides the blocks and the stretches."""
        tile, group, steps = self.tile, self.terms.group, self.depth
        if isinstance(right, np.ndarray):
            grouped = _in_groups(right, self.loops[-1][0], group) if group > 1 else right
            self.right, steps, self.right_step = View.of(pack(grouped, tile)), grouped.shape[1], tile.columns
            self.right_start = f"(batch * {self.panels} + panel) * {steps * tile.columns}"
            fewest = _STREAMED_BYTES if self.rows > 1 else _STREAMED_FOR_ONE_ROW
            self.is_streamed = self.right.storage.nbytes >= fewest
        else:
            self.right, self.right_step, self.is_streamed = right, right.strides[-2], False
            self.right_start = f"{offset_of('batch', right.shape[:-2], right.strides[:-2])} + column"
        self.step_bytes = tile.columns * self.right.dtype.itemsize
        row_bytes = self.left.dtype.itemsize * min(self.depth, _distinct(self.left) // (self.batches * self.rows) + 1)
        weight_bytes = self.panels * steps * self.step_bytes
        self.blocks = count_blocks(tile, self.strips, row_bytes, weight_bytes, self.batches * self.panels)
        self.block_strips, self.stretches = ceiling(self.strips, self.blocks), list[tuple[int, int]]()
        if self.block_strips > 1:
            self.stretches, self.loops = in_stretches(self.loops, self.step_bytes, group, self.block_strips * tile.rows)
        self.stretch_count = math.prod(size for size, _ in self.stretches)
        self.stretch_steps = steps // self.stretch_count

    def open_strips(self) -> int:
        """Returns the number of tasks. Inside, `b` and each row's `a` point at the start of a stretch."""
        kernel, tile, blocks, panels, left = self.kernel, self.tile, self.blocks, self.panels, self.left
        each = self.depth // self.terms.group * (4 if self.rows == 1 else 1) + self.formula.work + 4
        work, in_a_line = self.batches * self.rows * self.columns * each, ceiling(tile.line, tile.rows)
        tasks = kernel.loop_over_tasks("item", self.batches * blocks * panels, work)
        stretch = offset_of("stretch", [size for size, _ in self.stretches], [apart for _, apart in self.stretches])
        kernel.add(
            f"long batch = item / {blocks * panels}, block = item / {panels} % {blocks}, panel = item % {panels};",
            f"long column = MIN(panel * {tile.columns}, {self.columns - tile.columns});",
            f"long first = block * {self.strips} / {blocks}, last = (block + 1) * {self.strips} / {blocks};",
            f"{self.terms.vector} waiting[{self.block_strips}][{len(self.sums)}];" * bool(self.stretches),
            "#pragma unroll 1",
            f"for (long stretch = 0; stretch < {self.stretch_count}; stretch++)",
            "for (long strip = first; strip < last; strip++) {",
            f"long row = batch * {self.rows} + (unsigned)strip / {in_a_line} * {tile.line};",
            f"row += MIN((unsigned)strip % {in_a_line} * {tile.rows}, {tile.line - tile.rows});",
            f"__auto_type a = {kernel.pointer(left)} + {stretch};",
            f"__auto_type b = {kernel.pointer(self.right)} + {self.right_start};",
            f"b += stretch * {self.stretch_steps * self.right_step};",
        )
        for row in range(tile.rows):
            start = offset_of(f"row + {row}", left.shape[: self.outer_axes], left.strides[: self.outer_axes])
            pointer = f"a0 + {row * self.row_stride}" if row and tile.is_even else f"a + {start}"
            kernel.add(f"__auto_type a{row} = {pointer};")
        return tasks

    def add_up(self) -> None:
        kernel, tile, terms = self.kernel, self.tile, self.terms
        waiting = {name: f"waiting[strip - first][{place}]" for place, name in enumerate(self.sums) if self.stretches}
        kernel.add(*(f"{terms.vector} {name} = 0;" for name in self.sums))
        kernel.add(*(f"if (stretch) {name} = {kept};" for name, kept in waiting.items()))
        # The strips of a block share the fetching of the next weights, so that memory and arithmetic overlap.
        advance = ceiling(self.step_bytes, self.strips // self.blocks)
        lead = f"{self.stretch_steps * self.step_bytes} + (strip - first) * {self.stretch_steps * advance}"
        kernel.add(f"const char *ahead = (const char *)b + {lead if self.block_strips > 1 else _PREFETCH_BYTES};")
        _open_depth(kernel, self.loops, terms.group)
        if self.is_streamed:
            kernel.add(*(f"__builtin_prefetch(ahead + {start}, 0, 2);" for start in range(0, advance, 64)))
            kernel.add(f"ahead += {advance};")
        for vector, start in enumerate(tile.starts):
            kernel.add(f"{terms.vector} b{vector} = {terms.weights(self.right, f'b + {start}')};")
        for row in range(tile.rows):
            kernel.add(*(terms.add(f"sum{row}_{vector}", f"a{row}", f"b{vector}") for vector in range(tile.vectors)))
        # Else clang shares loads among several steps, and spills sums to make room for them.
        kernel.add('__asm__ volatile("" ::: "memory");')
        kernel.add(f"b += {self.right_step};", "}" * len(self.loops))
        if waiting:
            kernel.add(f"if (stretch < {self.stretch_count - 1}) {{")
            kernel.add(*(f"{kept} = {name};" for name, kept in waiting.items()), "continue;", "}")

    def finish_tile(self) -> None:
        """A long formula loops over the rows, which keeps the code, and so the compile, short."""
        tile, kind = self.tile, self.terms.vector
        self.kernel.add(
            f"{kind} sums[] = {{{', '.join(self.sums)}}};",
            f"#pragma unroll {tile.rows if self.formula.work <= 4 else 1}",
            f"for (long i = 0; i < {tile.rows}; i++) {{",
        )
        for vector, start in enumerate(tile.starts):
            value = f"sums[i * {tile.vectors} + {vector}]"
            self.kernel.add(self.epilogue.code(value, "row + i", f"column + {start}", vector=kind))


def _open_depth(kernel: Kernel, loops: list[tuple[int, int]], group: int) -> None:
    """Inside its loops, `k` is the offset in a row of the left operand."""
    *outer, (run, stride) = loops
    assert group == 1 or (stride == 1 and run >= group)
    for level, (size, _) in enumerate(outer):
        kernel.add("#pragma unroll 1", f"for (long k{level} = 0; k{level} < {size}; k{level}++) {{")
    count, place = ceiling(run, group), f"step * {group * stride}"
    offsets = [f"k{level} * {apart}" for level, (_, apart) in enumerate(outer)]
    kernel.add(
        f"#pragma unroll {count if count <= 3 else 2}",
        f"for (long step = 0; step < {count}; step++) {{",
        f"long k = {' + '.join([*offsets, f'MIN({place}, {run - group})' if run % group else place])};",
    )


def _distinct(view: View) -> int:
    """The elements that a view spans: a convolution's windows overlap."""
    return sum((size - 1) * abs(stride) for size, stride in zip(view.shape, view.strides)) + 1
