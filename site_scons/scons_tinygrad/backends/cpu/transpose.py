"""Copies between layouts that run along different axes, by transposing squares of elements in registers."""

from ...compiler.codegen import c_text
from ...compiler.codegen.expr import Call, Conditional, Expr, Name, maximum, minimum, offset_terms, sum_of
from ...compiler.codegen.statements import AUTO
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .clang import Machine
from .kernel import Kernel, lanes_for
from .maps import WORK_PER_ELEMENT

_SMALLEST_SQUARE, _LARGEST_SQUARE = 4, 8
# The rows and the columns of the output that are filled together, so that the source's cache lines are used whole.
_BAND, _STRIPE = 64, 256


def _joined(output: View, source: View) -> tuple[View, View]:
    """Returns both views in the output's memory order, after merging the axes that are adjacent in both."""
    output, source = output.permute(output.order), source.permute(output.order)
    for axis in reversed(range(1, len(output.shape))):
        shape = (*output.shape[: axis - 1], output.shape[axis - 1] * output.shape[axis], *output.shape[axis + 1 :])
        if axis not in output.extents and (merged := output.reshape(shape)) and (alike := source.reshape(shape)):
            output, source = merged, alike
    return output, source


def is_transposition(output: View, source: View) -> bool:
    if source.picks or source.dtype != output.dtype or len(output.shape) < 2:
        return False
    output, source = _joined(output, source)
    across = source.order[-1]
    runs = output.strides[-1] == source.strides[across] == 1 and across != len(output.shape) - 1
    return runs and min(output.shape[-1], output.shape[across]) >= _SMALLEST_SQUARE


def transpose(output: View, source: View, machine: Machine) -> KernelCall:
    output, source = _joined(output, source)
    last, across = len(output.shape) - 1, source.order[-1]
    axes = [*(axis for axis in range(last) if axis != across), across, last]
    output, source = output.permute(axes), source.permute(axes)
    *outer, rows, columns = output.shape
    side = lanes_for(min(rows, columns), min(machine.lanes, _LARGEST_SQUARE))
    kernel, vector = Kernel(side), f"v{c_text.element_type(output.dtype)}"
    target, origin = kernel.pointer(output, written=True), kernel.pointer(source)
    bands, stripes = ceiling(rows - rows % side, _BAND), ceiling(columns - columns % side, _STRIPE)
    *matrices, (_, height), (_, width) = kernel.sides(output)
    height, width = (maximum(size, side) if isinstance(size, Expr) else size for size in (height, width))
    last_band, last_stripe = ((size - side) // each for size, each in ((height, _BAND), (width, _STRIPE)))
    sides = [*matrices, (bands, last_band + 1), (stripes, last_stripe + 1)]
    with kernel.split_among("item", sides, output.size * WORK_PER_ELEMENT) as item:
        matrix = kernel.let("matrix", item // (bands * stripes))
        band, stripe = kernel.let("band", item // stripes % bands), kernel.let("stripe", item % stripes)
        bottom = kernel.let("bottom", Conditional(band.equals(last_band), height, (band + 1) * _BAND))
        right = kernel.let("right", Conditional(stripe.equals(last_stripe), width, (stripe + 1) * _STRIPE))
        with (
            kernel.loop("left", start=stripe * _STRIPE, stop=right, step=side) as left,
            kernel.loop("top", start=band * _BAND, stop=bottom, step=side, unroll=1) as top,
        ):
            row = kernel.let("row", minimum(top, bottom - side))
            column = kernel.let("column", minimum(left, right - side))
            from_matrix, to_matrix = (offset_terms(matrix, outer, view.strides[:-2]) for view in (source, output))
            start = kernel.let("from", sum_of(origin, *from_matrix, row, column * source.strides[-1]), AUTO)
            to = kernel.let("to", sum_of(target, *to_matrix, row * output.strides[-2], column), AUTO)
            loads = [kernel.load_as_stored(source, start + line * source.strides[-1], 1) for line in range(side)]
            for line, transposed in enumerate(_transposed(kernel, loads, vector)):
                kernel.store(output, to + line * output.strides[-2], 1, transposed)
    return kernel.finish(label("transpose", output.size // columns, columns), 0)


def _transposed(kernel: Kernel, loads: list[Expr], vector: str) -> list[Name]:
    """Transposes a square by interleaving each line of its first half with one of its second, log2(side) times."""
    side, half = len(loads), len(loads) // 2
    lines = [kernel.let(f"line0_{line}", load, vector) for line, load in enumerate(loads)]
    for stage in range(1, side.bit_length()):
        before, lines = lines, []
        for line in range(side):
            lanes = (line % 2 * half + lane // 2 + lane % 2 * side for lane in range(side))
            interleaved = Call("__builtin_shufflevector", before[line // 2], before[line // 2 + half], *lanes)
            lines.append(kernel.let(f"line{stage}_{line}", interleaved, vector))
    return lines
