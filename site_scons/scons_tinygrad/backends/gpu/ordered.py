"""Kernels whose results depend on an order: scattering, and running totals. All take matrices."""

from ...compiler.codegen.c_text import element_type
from ...compiler.codegen.expr import Call, Expr, Name, all_of, any_of, cast, minimum
from ...compiler.codegen.statements import Assign, Jump
from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import DOUBLE, INT32, UINT64
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .addresses import at
from .gpu import Gpu
from .kernel import LANE
from .ranking import rank
from .scalar_text import widened

_FEW_UPDATES = 16  # that one thread may apply one after another
_CHUNK, _MOST_CHUNKS = 512, 2048


def scatter(output: View, indices: View, updates: View, combiner: Combiner | None, gpu: Gpu) -> list[KernelCall]:
    """Updates rows of the output in place. One thread applies all the updates of an element, in their order."""
    kernel, (rows, columns), count = gpu.new_kernel(), output.shape, indices.size
    row, column, update = Name("row"), Name("column"), Name("update")
    new = kernel.element(updates, at(update, column))
    if combiner:
        new = Call(kernel.combining(combiner, output.dtype), kernel.element(output, at(row, column)), new)
    if count <= _FEW_UPDATES:
        item, blocks = kernel.one_item_each(columns)
        kernel.let(column, item)
        kernel.await_operands()
        with kernel.unrolled(update, count, 1):
            kernel.let(row, kernel.element(indices, at(update)), "i64")
            with kernel.when(all_of(row >= 0, row < rows)):
                kernel.put(output, at(row, column), new)
        return [kernel.finish(label("scatter", count, columns), blocks, 0)]
    # Sorted by their rows, the updates of one row are neighbours.
    order, (item, blocks) = View.new((count,), INT32), kernel.one_item_each(updates.size)

    def row_at(place: Expr) -> Expr:
        return kernel.element(indices, at(kernel.element(order, at(place))))

    place = kernel.let("place", item // columns)
    kernel.let(column, item % columns)
    kernel.await_operands()
    kernel.let(row, row_at(place), "i64")
    kernel.jump_if(any_of(row < 0, row >= rows), Jump.RETURN)
    # The thread of a row's first update combines them all. Without a combiner, only the last update counts.
    has_neighbour, neighbour = (place > 0, place - 1) if combiner else (place + 1 < count, place + 1)
    kernel.jump_if(all_of(has_neighbour, row_at(neighbour).equals(row)), Jump.RETURN)
    with kernel.loop_while(all_of(place < count, row_at(place).equals(row)), Assign(place, "+=", 1)):
        kernel.let(update, kernel.element(order, at(place)))
        kernel.put(output, at(row, column), new)
    return [
        *rank(order.with_axis(0), indices.with_axis(0), gpu),
        kernel.finish(label("scatter", count, columns), blocks, 0),
    ]


def accumulate(output: View, source: View, combiner: Combiner, gpu: Gpu) -> list[KernelCall]:
    """Gives each warp a chunk of a row. If there are several, a first launch finds each one's total."""
    rows, columns = output.shape
    chunk = min(columns, max(_CHUNK, ceiling(columns, _MOST_CHUNKS)))
    floats = DOUBLE if gpu.widens_long_sums else widened(output.dtype)
    # A float64 does not drift, and unsigned integers wrap.
    totals = View.new((rows, ceiling(columns, chunk)), floats if output.dtype.kind == "f" else UINT64)
    targets = [totals, output] if totals.shape[1] > 1 else [output]
    return [_over_chunks(target, source, totals, chunk, combiner, gpu) for target in targets]


def _over_chunks(output: View, source: View, totals: View, length: int, combiner: Combiner, gpu: Gpu) -> KernelCall:
    """Gives each warp lane a share of a chunk, which it starts from the total of all that comes before."""
    kernel, (rows, columns), chunks = gpu.new_kernel(), source.shape, totals.shape[1]
    running, operator = element_type(totals.dtype), "+=" if combiner is Combiner.SUM else "*="
    warp, share = kernel.warp, ceiling(length, kernel.warp)
    item, blocks = kernel.one_item_each(totals.size * warp)
    row, chunk = kernel.let("row", item // (warp * chunks)), kernel.let("chunk", item // warp % chunks)
    first = kernel.let("first", chunk * length + LANE * share)
    end = kernel.let("end", minimum(first + share, minimum((chunk + 1) * length, columns)))
    together, so_far = (kernel.let(name, int(combiner.start(totals.dtype)), running) for name in ("together", "so_far"))
    kernel.await_operands()
    with kernel.loop("column", start=first, stop=end) as column:
        term = cast(running, kernel.element(source, at(row, column)))
        kernel.update(together, operator, term)
    if output is not totals and chunks > 1:
        with kernel.loop("earlier", start=LANE, stop=chunk, step=warp) as earlier:
            kernel.update(so_far, operator, kernel.element(totals, at(row, earlier)))
        if warp > 1:
            with kernel.each_mask() as mask:
                kernel.update(so_far, operator, kernel.shuffle("others", so_far, mask))
    if warp > 1:
        with kernel.each_mask() as mask:
            others = kernel.shuffle("others", together, mask)
            with kernel.when(LANE & mask):
                kernel.update(so_far, operator, others)
            kernel.update(together, operator, others)
    if output is totals:
        with kernel.when(LANE.equals(0)):
            kernel.put(totals, at(row, chunk), together)
    else:
        with kernel.loop(column, start=first, stop=end):
            kernel.update(so_far, operator, term)
            kernel.put(output, at(row, column), so_far)
    return kernel.finish(label(f"running_{combiner.value}", rows, output.shape[1]), blocks, source.size)
