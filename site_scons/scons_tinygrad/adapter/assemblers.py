"""Keeps NaN and rounding where tinygrad writes PTX or Mesa's NIR, and no C compiler does that for it."""

from typing import Any

from tinygrad import dtypes
from tinygrad.uop.ops import GroupOp, Ops, PatternMatcher, UOp, UPat

from .float_algebra import is_dot_product

_KEEP_SPECIAL_VALUES = 0x1FF  # Mesa's flags for signed zero, infinity and NaN, at each of three widths


def _number(uop: UOp) -> float | None:
    return uop.vmin if uop.vmin == uop.vmax else None


def _as_selection(maximum: UOp) -> UOp | None:
    """tinygrad makes a maximum of a Relu's selection, and the instruction for that drops a NaN."""
    first, second = maximum.src
    return None if _number(first) is None and _number(second) is None else (first < second).where(second, first)


def _may_fuse(uop: UOp) -> bool:
    """Whether it can be half of a multiply-add, and is no product that Mesa would simplify."""
    if uop.op is Ops.ADD:
        # Mesa makes a chain of multiply-adds of a running sum and a dot product. A load has nothing to cancel.
        accumulates = uop.src[0].op is Ops.LOAD and is_dot_product(uop.src[1])
        return accumulates or any(term.op is Ops.MUL and _may_fuse(term) for term in uop.src)
    if uop.op is not Ops.MUL:
        return False
    numbers = {_number(factor) for factor in uop.src} - {None}
    return not numbers or not (numbers & {0, -1} or any(factor.op is Ops.MUL for factor in uop.src))


def _mark_exact(ctx: Any, operation: UOp) -> None:
    """Mesa treats what is not so marked as real arithmetic, and fuses nothing that is."""
    is_exact = dtypes.is_float(operation.src[-1].dtype) and not _may_fuse(operation)
    ctx.b.exact, ctx.b.fp_fast_math = is_exact, _KEEP_SPECIAL_VALUES * is_exact


_SELECTIONS = PatternMatcher([(UPat(Ops.MAX, dtypes.floats, name="maximum"), _as_selection)])
_MARKS = PatternMatcher([(UPat(GroupOp.ALU, name="operation"), _mark_exact)])


def keep_floats_in(renderer: Any) -> None:
    if Ops.MAX not in renderer.code_for_op or hasattr(renderer, "keeps_floats"):
        return
    renderer.keeps_floats = True
    renderer.extra_matcher = _SELECTIONS + (renderer.extra_matcher or PatternMatcher([]))
    if hasattr(renderer, "nir_options"):
        renderer.def_rewrite = _MARKS + renderer.def_rewrite
