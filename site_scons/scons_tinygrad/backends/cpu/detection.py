"""The kernels of NonMaxSuppression and RoiAlign. Each result is a whole storage."""

from pathlib import Path

from ...compiler.codegen import regions as shared
from ...compiler.ir.detection import PoolRegions
from ...compiler.ir.dtypes import UINT64
from ...compiler.plan.calls import KernelCall, label
from ...compiler.plan.views import View
from .clang import Machine
from .kernel import Kernel, tasks_for
from .maps import WORK_PER_ELEMENT


def suppress(output: View, boxes: View, scores: View, *settings: View, machine: Machine) -> KernelCall:
    """`scores` run along the boxes."""
    kernel, (rows, most), (_, classes, count) = Kernel(machine.lanes), output.shape, scores.shape
    work = scores.size * WORK_PER_ELEMENT
    room = View.new((tasks_for(rows, work), count + 3 * (most + machine.lanes)), UINT64)  # a heap, and what is kept
    sizes = {"COUNT": count, "MOST": most, "BOX_STRIDE": boxes.strides[1], "END_STRIDE": boxes.strides[2]}
    kernel.include(Path(__file__).with_name("suppress.h"), **sizes)
    arguments = [
        f"{kernel.pointer(output, written=True)} + row * {most}",
        f"{kernel.pointer(boxes)} + batch * {boxes.strides[0]}",
        f"{kernel.pointer(scores)} + batch * {scores.strides[0]} + class * {scores.strides[1]}",
        *(f"*{kernel.pointer(setting)}" for setting in settings),
        f"{kernel.pointer(room, written=True)} + task * {room.shape[1]}",
    ]
    tasks = kernel.loop_over_tasks("row", rows, work)
    kernel.add(f"long batch = row / {classes}, class = row % {classes};", f"suppress({', '.join(arguments)});")
    return kernel.finish(label("suppress", rows, count, most), tasks, scores.size)


def pool_regions(pool: PoolRegions, output: View, image: View, regions: View, batches: View) -> KernelCall:
    """`image` runs along its channels."""
    channels, flops = image.shape[3], shared.flops(pool, output)
    kernel = Kernel(1, included=shared.header(pool, image, channels))
    pointers = kernel.pointer(output, written=True), *map(kernel.pointer, (image, regions, batches))
    tasks = kernel.loop_over_tasks("bin", output.size // channels, flops)
    kernel.add("int channel = 0;", *shared.lines(pool, image, regions, batches, pointers))
    return kernel.finish(label("regions", *output.shape), tasks, flops)
