"""The kernels of NonMaxSuppression and RoiAlign."""

from pathlib import Path

from ...compiler.codegen import c_text
from ...compiler.codegen import regions as shared
from ...compiler.codegen.expr import (
    Call,
    Expr,
    Initialiser,
    any_of,
    cast,
    negation,
)
from ...compiler.codegen.statements import (
    Assign,
    Jump,
)
from ...compiler.ir.detection import PoolRegions
from ...compiler.ir.dtypes import UINT64
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .addresses import at
from .gpu import Gpu
from .kernel import BLOCK, LANE, THREAD, THREADS, WARP, WARP_NUMBER

_BOXES_FOR_A_THREAD, _MOST_UNROLLED = 16, 16


def suppress(output: View, boxes: View, scores: View, most_overlap: View, threshold: View, gpu: Gpu) -> KernelCall:
    """Gives each block a class, and each thread a list of candidates. An iteration keeps one and thins the rest."""
    (rows, most), (_, classes, count) = output.shape, scores.shape
    threads = min(ceiling(count, _BOXES_FOR_A_THREAD * WARP) * WARP, gpu.most_threads)
    kernel = gpu.new_kernel(threads, c_text.with_sizes(Path(__file__).with_name("suppress.h"), {}))
    lists, warps = View.new((rows, ceiling(count, threads), threads), UINT64), threads // kernel.warp

    def box_with(merit: Expr) -> Expr:
        ends = (kernel.element(boxes, at(batch, Call("box_of", merit), end)) for end in range(4))
        return cast("Box", Initialiser(*ends))

    def append(length: Expr, merit: Expr) -> None:
        kernel.put(lists, at(BLOCK, length, THREAD), merit)
        kernel.assign(best, Call("better", best, merit))
        kernel.update(length, "+=", 1)

    bests = kernel.shared_array("bests", UINT64, 2, warps)
    batch, listed, kept = kernel.let("batch", BLOCK // classes), kernel.let("listed", 0), kernel.let("kept", 0)
    best = kernel.let("best", 0, "u64")
    kernel.await_operands()
    overlap = kernel.let("most_overlap", kernel.read(kernel.pointer(most_overlap), most_overlap.dtype), "f32")
    least_score = kernel.let("threshold", kernel.read(kernel.pointer(threshold), threshold.dtype), "f32")
    with kernel.loop("box", start=THREAD, stop=count, step=THREADS) as box:
        score = kernel.let("score", kernel.element(scores, at(batch, BLOCK % classes, box)), "f32")
        with kernel.when(score > least_score):
            append(listed, kernel.let("merit", Call("merit_of", score, box), "u64"))
    with kernel.loop_while(kept < most, Assign(kept, "+=", 1)):
        if kernel.warp > 1:
            with kernel.each_mask() as mask:
                kernel.assign(best, Call("better", best, kernel.shuffle("other", best, mask)))
        with kernel.when(LANE.equals(0)):
            kernel.assign(bests[kept % 2][WARP_NUMBER], best)
        kernel.barrier()
        winner = kernel.let("winner", 0, "u64")
        with kernel.unrolled("warp", warps, _MOST_UNROLLED) as warp:
            kernel.assign(winner, Call("better", winner, bests[kept % 2][warp]))
        kernel.jump_if(negation(winner), Jump.BREAK)
        with kernel.when(THREAD.equals(0)):
            kernel.put(output, at(BLOCK, kept), Call("box_of", winner))
        chosen, left = kernel.let("chosen", box_with(winner), "Box"), kernel.let("left", 0)
        kernel.assign(best, 0)
        with kernel.loop("place", listed) as place:
            merit = kernel.let("merit", kernel.element(lists, at(BLOCK, place, THREAD)), "u64")
            kernel.jump_if(
                any_of(merit.equals(winner), Call("overlaps", chosen, box_with(merit), overlap)), Jump.CONTINUE
            )
            append(left, merit)
        kernel.assign(listed, left)
    with kernel.loop("place", start=kept + THREAD, stop=most, step=THREADS) as place:
        kernel.put(output, at(BLOCK, place), -1)
    return kernel.finish(label("suppress", rows, count, most), rows, scores.size)


def pool_regions(pool: PoolRegions, output: View, image: View, regions: View, batches: View, gpu: Gpu) -> KernelCall:
    """Gives each thread one channel of one bin. The output is a whole storage."""
    kernel, channels = gpu.new_kernel(included=shared.header(pool, image, 1)), image.shape[3]
    pointers = kernel.pointer(output, written=True), *map(kernel.pointer, (image, regions, batches))
    item, blocks = kernel.one_item_each(output.size)
    bin, channel = kernel.let("bin", item // channels), kernel.let("channel", item % channels)
    kernel.await_operands()
    shared.pool_bin(kernel, pool, (image, regions, batches), pointers, bin, channel)
    return kernel.finish(label("regions", *output.shape), blocks, shared.flops(pool, output))
