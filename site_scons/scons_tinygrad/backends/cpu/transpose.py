"""Copies between layouts that run along different axes, a square of elements at a time, turned in registers."""

from ...compiler.codegen import c_text
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View, offset_of
from .clang import Machine
from .kernel import Kernel, lanes_for
from .maps import WORK_PER_ELEMENT

_SMALLEST_SQUARE, _LARGEST_SQUARE = 4, 8
# The rows and the columns of the output that are filled together, so that the source's cache lines are used whole.
_BAND, _STRIPE = 64, 256


def _joined(output: View, source: View) -> tuple[View, View]:
    """In the output's order, with the axes merged that are neighbours in both."""
    output, source = output.permute(output.order), source.permute(output.order)
    for axis in reversed(range(1, len(output.shape))):
        shape = (*output.shape[: axis - 1], output.shape[axis - 1] * output.shape[axis], *output.shape[axis + 1 :])
        if (merged := output.reshape(shape)) and (alike := source.reshape(shape)):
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
    items = output.size // (rows * columns) * bands * stripes
    tasks = kernel.loop_over_tasks("item", items, output.size * WORK_PER_ELEMENT)
    from_matrix, to_matrix = (offset_of("matrix", outer, view.strides[:-2]) for view in (source, output))
    kernel.add(
        f"long matrix = item / {bands * stripes}, band = item / {stripes} % {bands}, stripe = item % {stripes};",
        f"long bottom = band == {bands - 1} ? {rows} : (band + 1) * {_BAND};",
        f"long right = stripe == {stripes - 1} ? {columns} : (stripe + 1) * {_STRIPE};",
        f"for (long left = stripe * {_STRIPE}; left < right; left += {side})",
        "#pragma unroll 1",
        f"for (long top = band * {_BAND}; top < bottom; top += {side}) {{",
        f"long row = MIN(top, bottom - {side}), column = MIN(left, right - {side});",
        f"__auto_type from = {origin} + {from_matrix} + row + column * {source.strides[-1]};",
        f"__auto_type to = {target} + {to_matrix} + row * {output.strides[-2]} + column;",
    )
    for line in range(side):
        loaded = kernel.load_as_stored(source, f"from + {line * source.strides[-1]}", 1)
        kernel.add(f"{vector} line0_{line} = {loaded};")
    # Dealing each line of the first half together with its partner in the second, log2(side) times, turns the square.
    rounds, half = side.bit_length() - 1, side // 2
    for turn in range(rounds):
        for line in range(side):
            lanes = ", ".join(str(line % 2 * half + lane // 2 + lane % 2 * side) for lane in range(side))
            pair = f"line{turn}_{line // 2}, line{turn}_{line // 2 + half}"
            kernel.add(f"{vector} line{turn + 1}_{line} = __builtin_shufflevector({pair}, {lanes});")
    for line in range(side):
        kernel.add(kernel.store(output, f"to + {line * output.strides[-2]}", 1, f"line{rounds}_{line}"))
    return kernel.finish(label("transpose", output.size // columns, columns), tasks, 0)
