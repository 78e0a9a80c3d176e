"""The formula of a fused node, with those of its operands inside it as far as that pays."""

from ...compiler.ir.expression import Entry
from ...compiler.ir.graph import Value
from ...compiler.ir.primitives import Fused
from ...compiler.passes.fuse import MAX_COST, MAX_OPERANDS
from ...compiler.plan.formula import Formula
from .layout import CHEAP, GpuLayout


def formula_of(layout: GpuLayout, result: Value) -> Formula:
    """Returns a formula whose views have the result's shape."""
    fused = result.producer and result.producer.primitive
    assert isinstance(fused, Fused)
    parts = [Formula.reading(None, fused.head.result(*result.operands[: fused.head_operands])[1])] if fused.head else []
    tables = {step.table for step in fused.expression.steps() if isinstance(step, Entry)}
    spare_work, spare_views = MAX_COST - fused.expression.cost, MAX_OPERANDS - len(result.operands)

    def has_room(formula: Formula) -> bool:
        is_repeated = operand.size < result.size or fused.expression.totals
        fits = formula.work <= spare_work and len(formula.views) - 1 <= spare_views
        return fits and (formula.work <= CHEAP or not is_repeated)

    for operand in result.operands[fused.head_operands :]:
        if len(parts) in tables:
            parts.append(Formula.reading(layout.view(operand), operand.dtype))
            continue
        formula = layout.formula(operand, if_only=has_room)
        spare_work, spare_views = spare_work - formula.work, spare_views - len(formula.views) + 1
        parts.append(formula.arranged(lambda view: view.broadcast(result.shape)))
    return Formula.of(fused.expression, parts)
