"""Mends a selection between a half and a pixel of an image of halves.

tinygrad reads such a pixel as a float, leaves the other branch a half, and then refuses its own kernel.
"""

import functools

from tinygrad import codegen, dtypes
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat


def _in_floats(selection: UOp) -> UOp | None:
    condition, *branches = selection.src
    if {branch.dtype for branch in branches} != {dtypes.half, dtypes.float}:
        return None
    return condition.where(*(branch.cast(dtypes.float) for branch in branches))


@functools.cache
def select_among_floats() -> None:
    if hasattr(codegen, "pm_cast_float_alu"):
        codegen.pm_cast_float_alu += PatternMatcher([(UPat(Ops.WHERE, name="selection"), _in_floats)])
