"""Keeps tinygrad from simplifying floats as if they were real numbers.

Its rules make 0 of `x - x` and `x * 0`, join the constants of `(x + c) - c`, and move terms across a comparison. All of
that is right for integers, and its addresses depend on it, so the rules are withheld from floats only.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from tinygrad import dtypes
from tinygrad.codegen.simplify import pm_reduce_load_collapse
from tinygrad.renderer.cstyle import CStyleLanguage
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat
from tinygrad.uop.symbolic import sym

_ARITHMETIC = frozenset({Ops.ADD, Ops.MUL, Ops.RECIPROCAL})
_WATCHED = _ARITHMETIC | {Ops.CMPLT, Ops.CMPNE, Ops.REDUCE}


def _operands(pattern: UPat) -> list[UPat]:
    """In every order that it accepts. A pattern for any number of like operands has no tuple."""
    return [operand for order in pattern.src or () if isinstance(order, tuple) for operand in order]


def _ops(pattern: UPat) -> set[Ops]:
    return {op for choice in _operands(pattern) for op in _ops(choice)} if pattern.is_any else set(pattern.op or ())


def _is_algebra(pattern: UPat) -> bool:
    """Not the rules that fold constants, selections and vectors, which change no result."""
    ops, operands = _ops(pattern), _operands(pattern)
    inner = {op for operand in operands for op in _ops(operand)}
    if ops == {Ops.REDUCE}:
        return Ops.MUL in inner  # takes a factor out of a sum, which can then overflow
    if ops <= {Ops.CMPLT, Ops.CMPNE}:
        return bool(inner & _ARITHMETIC)
    has_variable = any(not _ops(operand) for operand in operands)
    return ops <= _ARITHMETIC and (bool(inner & _ARITHMETIC) or (has_variable and Ops.WHERE not in inner))


_ALGEBRA = frozenset(pattern for pattern, _ in (sym + pm_reduce_load_collapse).patterns if _is_algebra(pattern))
_X = UPat.var("x")
_EXACT = [(pattern, lambda x: x) for pattern in (_X + 0, _X * 1, _X * -1 * -1)]


@functools.cache
def _for_floats(rules: PatternMatcher) -> PatternMatcher:
    kept = [rule for rule in rules.patterns if rule[0] not in _ALGEBRA]
    return rules if len(kept) == len(rules.patterns) else PatternMatcher(kept + _EXACT)


def is_dot_product(uop: UOp) -> bool:
    if uop.op is Ops.ADD:
        return all(map(is_dot_product, uop.src))
    return uop.op is Ops.MUL and all(factor.vmin != factor.vmax for factor in uop.src)


def _needs_brackets(uop: UOp) -> bool:
    """tinygrad's C drops those of `a + (b + c)`. A dot product may go in any order, and is faster without."""
    if uop.op not in (Ops.ADD, Ops.MUL) or uop.src[1].op is not uop.op:
        return False
    return uop.op is Ops.MUL or not is_dot_product(uop.src[1])


@contextlib.contextmanager
def _bracketed(renderer: Any, uop: UOp) -> Iterator[None]:
    """Gives its text a second pair, of which one is left."""
    text = renderer.r[uop]
    renderer.r[uop] = f"({text})"
    yield
    renderer.r[uop] = text


@functools.cache
def keep_float_arithmetic() -> None:
    rewrite = PatternMatcher.rewrite

    def rewrite_with_care(rules: PatternMatcher, uop: UOp, ctx: Any = None) -> Any:
        if uop.op in _WATCHED and any(dtypes.is_float(operand.dtype) for operand in uop.src):
            if isinstance(ctx, CStyleLanguage) and rules is ctx.string_rewrite and _needs_brackets(uop):
                with _bracketed(ctx, uop.src[1]):
                    return rewrite(rules, uop, ctx)
            rules = _for_floats(rules)
        return rewrite(rules, uop, ctx)

    PatternMatcher.rewrite = rewrite_with_care
