"""The kernels of NonMaxSuppression and RoiAlign. Each result is a whole storage."""

from pathlib import Path

from ...compiler.codegen import regions as shared
from ...compiler.codegen.expr import (
    pointee,
)
from ...compiler.ir.detection import PoolRegions
from ...compiler.ir.dtypes import UINT64
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View
from .clang import Machine
from .kernel import TASK, Kernel, tasks_for
from .maps import WORK_PER_ELEMENT


def suppress(output: View, boxes: View, scores: View, *settings: View, machine: Machine) -> KernelCall:
    """Selects the boxes of each class, whose scores must be contiguous."""
    kernel, (rows, most), (_, classes, count) = Kernel(machine.lanes), output.shape, scores.shape
    work = scores.size * WORK_PER_ELEMENT
    room = View.new((tasks_for(rows, work), count + 3 * (most + machine.lanes)), UINT64)  # a heap, and what is kept
    sizes = {"COUNT": count, "MOST": most, "BOX_STRIDE": boxes.strides[1], "END_STRIDE": boxes.strides[2]}
    kernel.include(Path(__file__).with_name("suppress.h"), **sizes)
    with kernel.split_into_tasks("row", rows, work) as row:
        batch, category = kernel.let("batch", row // classes), kernel.let("class", row % classes)
        kernel.call(
            "suppress",
            kernel.pointer(output, written=True) + row * most,
            kernel.pointer(boxes) + batch * boxes.strides[0],
            kernel.pointer(scores) + batch * scores.strides[0] + category * scores.strides[1],
            *(pointee(kernel.pointer(setting)) for setting in settings),
            kernel.pointer(room, written=True) + TASK * room.shape[1],
        )
    return kernel.finish(label("suppress", rows, count, most), scores.size)


def pool_regions(pool: PoolRegions, output: View, image: View, regions: View, batches: View) -> KernelCall:
    """Pools all the channels of a bin at once, so the image's channels must be contiguous."""
    channels, flops, operands = image.shape[3], shared.flops(pool, output), (image, regions, batches)
    kernel = Kernel(1, shared.header(pool, image, channels))
    pointers = kernel.pointer(output, written=True), *map(kernel.pointer, operands)
    with kernel.split_into_tasks("bin", output.size // channels, flops) as bin:
        shared.pool_bin(kernel, pool, operands, pointers, bin, kernel.let("channel", 0, "int"))
    return kernel.finish(label("regions", *output.shape), flops)
