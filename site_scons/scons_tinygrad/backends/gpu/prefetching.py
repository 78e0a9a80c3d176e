"""Has a product bring its weights into the GPU's cache while the kernel before it still runs."""

from ...compiler.codegen.expr import Expr, all_of, minimum
from ...compiler.plan.calls import ceiling
from .fragments import MMA, layout_for
from .gpu import Gpu
from .kernel import THREAD, Kernel
from .product import Product
from .results import BATCH, FIRST_COLUMN, FIRST_ROW
from .weights import Weights

_CACHE_SHARE = 150_000  # bytes for each multiprocessor, which is about 0.4 of an H100's cache


def prefetch(kernel: Kernel, product: Product, gpu: Gpu, columns: int, first_step: Expr | int, steps: int) -> None:
    """The block has `columns` of each right operand, and these steps of MMA's depth. A thread takes eight columns."""
    step_depth, itemsize = layout_for(product.dtype).step_depth, product.dtype.itemsize
    all_steps, width, step_size = ceiling(product.left.sizes[2], step_depth), product.sizes[2], MMA.groups * step_depth
    size = product.sizes[0] * width * len(product.rights) * all_steps * step_depth * itemsize
    if not gpu.overlaps or size > _CACHE_SHARE * gpu.multiprocessors:
        return
    with kernel.block():
        column = kernel.let("column", FIRST_COLUMN + THREAD * MMA.groups, "unsigned")
        count = kernel.let("count", minimum(steps, all_steps - kernel.let("first_step", first_step)))
        with kernel.when(all_of(FIRST_ROW.equals(0), THREAD < columns // MMA.groups, column < width, count > 0)):
            for own in product.rights:
                if own.are_packed and isinstance(own.source, Weights):
                    packed = own.source.in_panels()
                    panel = BATCH * packed.shape[1] + own.at(column) // MMA.groups
                    start = kernel.pointer(packed) + (panel * all_steps + first_step) * f"{step_size}l"
                    kernel.call("FETCH_TO_CACHE", start, count * (step_size * itemsize))
