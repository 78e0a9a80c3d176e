"""Kernels whose results depend on an order: scattering, running totals, and ranking. All take matrices."""

from ...ir.combiner import Combiner
from ..shared.calls import KernelCall, ceiling, label
from ..shared.views import View
from .addresses import Run
from .gpu import WARP
from .kernel import PLAIN_THREADS, Kernel

_SCATTERING_THREADS = 1024


def _at(*indices: str) -> Run:
    return Run(indices, (1,) * len(indices))


def scatter(output: View, indices: View, updates: View, combiner: Combiner | None) -> KernelCall:
    """`output` holds the data already. Each element belongs to one thread, which applies its updates in order."""
    kernel, (rows, columns) = Kernel(PLAIN_THREADS), output.shape
    owners = min(rows, indices.size, ceiling(_SCATTERING_THREADS, columns))
    blocks = kernel.one_item_each(owners * columns)
    kernel.add(f"int owner = item / {columns}, column = item % {columns};", "AWAIT_OPERANDS();")
    with kernel.loop("update", indices.size, 4):
        old, new = (
            kernel.element(output, _at("row", "column"), written=True),
            kernel.element(updates, _at("update", "column")),
        )
        kernel.add(
            f"i64 row = {kernel.element(indices, _at('update'))};",
            f"if (row >= 0 && row < {rows} && (int)row % {owners} == owner)",
            f"    {old} = {f'{kernel.combining(combiner, output.dtype)}({old}, {new})' if combiner else new};",
        )
    return kernel.finish(label("scatter", *updates.shape), blocks, 0)


def accumulate(output: View, source: View, combiner: Combiner) -> KernelCall:
    """A warp has a row, and each lane a stretch of it, which starts from the total of those before."""
    kernel, (rows, columns), at = Kernel(PLAIN_THREADS), output.shape, _at("row", "column")
    blocks, stretch = kernel.one_item_each(rows * WARP), ceiling(columns, WARP)
    # A float64 does not drift, and unsigned integers wrap.
    running, update = "f64" if output.dtype.kind == "f" else "u64", "+=" if combiner is Combiner.SUM else "*="
    start, term = combiner.start(output.dtype), f"({running}){kernel.element(source, at)}"
    each = f"for (int column = LANE * {stretch}; column < MIN((LANE + 1) * {stretch}, {columns}); column++)"
    kernel.add(f"int row = item / {WARP};", f"{running} together = {start}, so_far = {start};", "AWAIT_OPERANDS();")
    kernel.add(f"{each} together {update} {term};")
    with kernel.block(f"for (int mask = 1; mask < {WARP}; mask *= 2)"):
        kernel.add(
            f"{running} others = SHUFFLE(together, mask);",
            f"if (LANE & mask) so_far {update} others;",
            f"together {update} others;",
        )
    kernel.add(f"{each} {kernel.element(output, at, written=True)} = so_far {update} {term};")
    return kernel.finish(label(f"running_{combiner.value}", rows, columns), blocks, output.size)


def rank(output: View, source: View) -> KernelCall:
    """Each element counts those that come before it, until they are too many for it to be wanted."""
    kernel, (rows, wanted), columns = Kernel(PLAIN_THREADS), output.shape, source.shape[1]
    blocks = kernel.one_item_each(source.size)
    kernel.add(
        f"int row = item / {columns}, place = item % {columns}, before = 0;",
        "AWAIT_OPERANDS();",
        f"__auto_type own = {kernel.element(source, _at('row', 'place'))};",
    )
    with kernel.block(f"for (int first = 0; first < {columns} && before < {wanted}; first += 16) EACH(next, 16)"):
        kernel.add(
            "int other = first + next;",
            f"__auto_type key = {kernel.element(source, _at('row', f'MIN(other, {columns - 1})'))};",
            f"before += other < {columns} & (key < own | key == own & other < place);",
        )
    kernel.add(f"if (before < {wanted}) {kernel.element(output, _at('row', 'before'), written=True)} = place;")
    return kernel.finish(label("rank", rows, columns, wanted), blocks, source.size)
