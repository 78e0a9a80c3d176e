"""Plans a norm whose scale and shift have been folded into the weights of the products that read it."""

from ...compiler.ir.combiner import Combiner
from ...compiler.ir.dtypes import FLOAT, HALF
from ...compiler.ir.expression import Expression, Operand, Total
from ...compiler.ir.functions import square_root
from ...compiler.ir.graph import Value
from ...compiler.ir.layers import Standardise
from ...compiler.ir.primitives import Fused, MatMul
from ...compiler.plan.formula import Formula
from .layout import GpuLayout
from .matrices import Matrix
from .rows import rows

# Of the products, on each multiprocessor. With more, blocks that each find the same statistics cost more than a launch.
_MOST_MULTIPLY_ADDS = 8_000_000


def plan_standardise(layout: GpuLayout, norm: Standardise, result: Value, x: Value) -> None:
    source = Formula.reading(layout.view(x, range(x.rank)), HALF)
    work = sum(reader.size for reader in layout.readers[result]) * x.shape[-1]
    if (
        work <= _MOST_MULTIPLY_ADDS * layout.gpu.multiprocessors
        and all(_multiplies_by_weights(reader, result) for reader in layout.readers[result])
        and Matrix(source, (0, x.rank - 1, 1)).is_plain
    ):
        layout.folded_norms.add(result)
        return

    def mean(term: Expression) -> Expression:
        return Total(FLOAT, Combiner.SUM, (x.rank - 1,), term) / x.shape[-1]

    wide: Expression = Operand(HALF, 0).convert(FLOAT)
    centred = wide - mean(wide) if norm.centres else wide
    standardised = centred * (1 / square_root(mean(centred * centred) + norm.epsilon))
    formula = Formula(standardised.convert(HALF), source.views)
    layout.add(*rows(layout.place(result, range(x.rank)), formula, x.shape, layout.gpu))


def _multiplies_by_weights(reader: Value, x: Value) -> bool:
    fused = reader.producer and reader.producer.primitive
    return isinstance(fused, Fused) and isinstance(fused.head, MatMul) and x not in reader.operands[1:]
