"""Kernels whose results depend on an order: scattering, and running totals. All take matrices."""

from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import DOUBLE, INT32, UINT64
from ...compiler.plan.calls import KernelCall, ceiling, label
from ...compiler.plan.views import View
from .addresses import at
from .gpu import WARP
from .kernel import PLAIN_THREADS, Kernel
from .ranking import rank

_FEW_UPDATES = 16  # that one thread may take in turn
_STRETCH, _MOST_STRETCHES = 512, 2048


def scatter(output: View, indices: View, updates: View, combiner: Combiner | None) -> list[KernelCall]:
    """`output` holds the data already. One thread applies all the updates of an element, in their order."""
    kernel, (rows, columns), count = Kernel(PLAIN_THREADS), output.shape, indices.size
    old, new = (
        kernel.element(output, at("row", "column"), written=True),
        kernel.element(updates, at("update", "column")),
    )
    apply = f"{old} = {f'{kernel.combining(combiner, output.dtype)}({old}, {new})' if combiner else new};"
    if count <= _FEW_UPDATES:
        blocks = kernel.one_item_each(columns)
        kernel.add("int column = item;", "AWAIT_OPERANDS();")
        with kernel.loop("update", count, 1):
            kernel.add(f"i64 row = {kernel.element(indices, at('update'))};", f"if (row >= 0 && row < {rows}) {apply}")
        return [kernel.finish(label("scatter", count, columns), blocks, 0)]
    # Sorted by their rows, the updates of one row are neighbours.
    order, blocks = View.new((count,), INT32), kernel.one_item_each(updates.size)

    def row_at(place: str) -> str:
        return kernel.element(indices, at(kernel.element(order, at(place))))

    kernel.add(f"int place = item / {columns}, column = item % {columns};", "AWAIT_OPERANDS();")
    kernel.add(f"i64 row = {row_at('place')};", f"if (row < 0 || row >= {rows}) return;")
    if combiner:
        kernel.add(f"if (place > 0 && {row_at('place - 1')} == row) return;")
    else:
        kernel.add(f"if (place + 1 < {count} && {row_at('place + 1')} == row) return;")
    with kernel.block(f"for (; place < {count} && {row_at('place')} == row; place++)"):
        kernel.add(f"int update = {kernel.element(order, at('place'))};", apply)
    return [*rank(order.with_axis(0), indices.with_axis(0)), kernel.finish(label("scatter", count, columns), blocks, 0)]


def accumulate(output: View, source: View, combiner: Combiner) -> list[KernelCall]:
    """A warp has a stretch of a row. If there are several, a first launch finds each one's total."""
    rows, columns = output.shape
    stretch = min(columns, max(_STRETCH, ceiling(columns, _MOST_STRETCHES)))
    # A float64 does not drift, and unsigned integers wrap.
    totals = View.new((rows, ceiling(columns, stretch)), DOUBLE if output.dtype.kind == "f" else UINT64)
    targets = [totals, output] if totals.shape[1] > 1 else [output]
    return [_over_stretches(target, source, totals, stretch, combiner) for target in targets]


def _over_stretches(output: View, source: View, totals: View, stretch: int, combiner: Combiner) -> KernelCall:
    """Each lane has a share of the stretch, which starts from the total of all before it."""
    kernel, (rows, columns), stretches, share = (
        Kernel(PLAIN_THREADS),
        source.shape,
        totals.shape[1],
        ceiling(stretch, WARP),
    )
    running, update = "f64" if totals.dtype == DOUBLE else "u64", "+=" if combiner is Combiner.SUM else "*="
    start, term = combiner.start(totals.dtype), f"({running}){kernel.element(source, at('row', 'column'))}"
    each, across = "for (int column = first; column < end; column++)", f"for (int mask = 1; mask < {WARP}; mask *= 2)"
    blocks = kernel.one_item_each(totals.size * WARP)
    kernel.add(
        f"int row = item / {WARP * stretches}, stretch = item / {WARP} % {stretches};",
        f"int first = stretch * {stretch} + LANE * {share};",
        f"int end = MIN(first + {share}, MIN((stretch + 1) * {stretch}, {columns}));",
        f"{running} together = {start}, so_far = {start};",
        "AWAIT_OPERANDS();",
        f"{each} together {update} {term};",
    )
    if output is not totals and stretches > 1:
        earlier = kernel.element(totals, at("row", "earlier"))
        kernel.add(
            f"for (int earlier = LANE; earlier < stretch; earlier += {WARP}) so_far {update} {earlier};",
            f"{across} so_far {update} SHUFFLE(so_far, mask);",
        )
    with kernel.block(across):
        kernel.add(
            f"{running} others = SHUFFLE(together, mask);",
            f"if (LANE & mask) so_far {update} others;",
            f"together {update} others;",
        )
    if output is totals:
        kernel.add(f"if (LANE == 0) {kernel.element(totals, at('row', 'stretch'), written=True)} = together;")
    else:
        kernel.add(f"{each} {kernel.element(output, at('row', 'column'), written=True)} = so_far {update} {term};")
    return kernel.finish(label(f"running_{combiner.value}", rows, output.shape[1]), blocks, source.size)
