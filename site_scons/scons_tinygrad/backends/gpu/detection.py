"""The kernels of NonMaxSuppression and RoiAlign."""

from pathlib import Path

from ...compiler.codegen import c_text
from ...compiler.codegen import regions as shared
from ...compiler.ir.detection import PoolRegions
from ...compiler.ir.dtypes import UINT64
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .addresses import at
from .gpu import WARP
from .kernel import PLAIN_THREADS, Kernel

_MOST_THREADS, _BOXES_FOR_A_THREAD = 512, 16


def suppress(output: View, boxes: View, scores: View, most_overlap: View, threshold: View) -> KernelCall:
    """A block has a class, and each thread a list of candidates. A round keeps the best, and thins every list."""
    (rows, most), (_, classes, count) = output.shape, scores.shape
    warps = min(ceiling(count, _BOXES_FOR_A_THREAD * WARP), _MOST_THREADS // WARP)
    kernel = Kernel(warps * WARP, c_text.with_sizes(Path(__file__).with_name("suppress.h"), {}))
    lists = View.new((rows, ceiling(count, kernel.threads), kernel.threads), UINT64)

    def entry(place: str) -> str:
        return kernel.element(lists, at("BLOCK", place, "THREAD"), written=True)

    def box(merit: str) -> str:
        ends = (kernel.element(boxes, at("batch", f"box_of({merit})", str(end))) for end in range(4))
        return f"(Box){{{', '.join(ends)}}}"

    kernel.share("bests", UINT64, (2, warps))
    kernel.add(f"int batch = BLOCK / {classes}, listed = 0, kept = 0;", "u64 best = 0;", "AWAIT_OPERANDS();")
    kernel.add(f"f32 most_overlap = *{kernel.pointer(most_overlap)}, threshold = *{kernel.pointer(threshold)};")
    with kernel.block(f"for (int box = THREAD; box < {count}; box += THREADS)"):
        kernel.add(
            f"f32 score = {kernel.element(scores, at('batch', f'BLOCK % {classes}', 'box'))};",
            f"if (score > threshold) best = better(best, {entry('listed')} = merit_of(score, box)), listed++;",
        )
    with kernel.block(f"for (; kept < {most}; kept++)"):
        kernel.add(
            f"for (int mask = 1; mask < {WARP}; mask *= 2) best = better(best, SHUFFLE(best, mask));",
            "if (LANE == 0) bests[kept % 2][WARP] = best;",
            "BARRIER();",
            "u64 winner = 0;",
            f"EACH(warp, {warps}) winner = better(winner, bests[kept % 2][warp]);",
            "if (!winner) break;",
            f"if (THREAD == 0) {kernel.element(output, at('BLOCK', 'kept'), written=True)} = box_of(winner);",
            f"Box chosen = {box('winner')};",
            "int left = best = 0;",
        )
        with kernel.block("for (int place = 0; place < listed; place++)"):
            kernel.add(
                f"u64 merit = {entry('place')};",
                f"if (merit == winner || overlaps(chosen, {box('merit')}, most_overlap)) continue;",
                f"best = better(best, {entry('left')} = merit), left++;",
            )
        kernel.add("listed = left;")
    empty = kernel.element(output, at("BLOCK", "place"), written=True)
    kernel.add(f"for (int place = kept + THREAD; place < {most}; place += THREADS) {empty} = -1;")
    return kernel.finish(label("suppress", rows, count, most), rows, scores.size)


def pool_regions(pool: PoolRegions, output: View, image: View, regions: View, batches: View) -> KernelCall:
    """`output` is a whole storage."""
    kernel, channels = Kernel(PLAIN_THREADS, shared.header(pool, image, 1)), image.shape[3]
    pointers = kernel.pointer(output, written=True), *map(kernel.pointer, (image, regions, batches))
    blocks = kernel.one_item_each(output.size)
    kernel.add(f"int bin = item / {channels}, channel = item % {channels};", "AWAIT_OPERANDS();")
    kernel.add(*shared.lines(pool, image, regions, batches, pointers))
    return kernel.finish(label("regions", *output.shape), blocks, shared.flops(pool, output))
