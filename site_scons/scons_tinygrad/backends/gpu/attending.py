"""Plans attention."""

from ...compiler.ir.dtypes import FLOAT
from ...compiler.ir.extents import Extent
from ...compiler.ir.graph import Value
from ...compiler.ir.layers import Attention
from ...compiler.plan.formula import Formula
from .attention import Attending, attention
from .layout import GpuLayout
from .matrices import Matrix
from .operands import is_cheap
from .results import Results

_WORTH_A_COPY = 256  # queries, each block of which would otherwise gather the same keys


def plan_attention(layout: GpuLayout, head: Attention, result: Value, formula: Formula, *operands: Value) -> None:
    (queries, keys, values, others), stack_axes = head.sorted_out(operands), operands[1].rank - 2
    length = Extent.of(layout.view(others[-1])) if head.has_length else None
    others, count = others[: len(others) - head.has_length], sum(part.shape[-2] for part in keys)
    results, shape = Results(layout.place_rows(result), formula, stack_axes), (*result.shape[:-1], count)

    def lines_of(x: Value) -> Matrix:
        def arranged(source: Formula) -> Matrix:
            whole = source.arranged(lambda view: view.broadcast((*shape[:stack_axes], *x.shape[stack_axes:])))
            return Matrix(whole, (stack_axes, x.rank - 1 - stack_axes, 1))

        found = arranged(layout.formula(x, if_only=is_cheap))
        # To copy a cache would take as long as all its room.
        if found.is_plain or x is queries or length or results.sizes[1] < _WORTH_A_COPY or x.shape[-1] % 8:
            return found
        layout.move(x, copy := layout.new_view(x))
        return arranged(Formula.reading(copy, x.dtype))

    matrices = lines_of(queries), [*map(lines_of, keys)], [*map(lines_of, values)]
    given = (layout.formula(x, if_only=is_cheap).arranged(lambda view: view.broadcast(shape)) for x in others)
    scoring = Formula.of(head.scoring, [Formula.reading(None, FLOAT), *given])
    layout.add(attention(Attending(results, *matrices, scoring, length, head.zeroes_nans), layout.gpu))
