"""Reads an Adreno image's padding from beyond its edge, where every pixel is zero, in place of a branch.

tinygrad does so where an index leaves the image by itself. Elsewhere its branch takes a dozen cycles for each read.
"""

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, UOp


def without_branches(instructions: UOp) -> UOp | None:
    """Returns a kernel's list of instructions with no conditional reads of images, or None if it has none."""
    if (first := next(filter(_reads_padding, instructions.src), None)) is None:
        return None
    # Since 18 August 2026 a lowered constant is a cast of one that has no type.
    is_cast = any(uop.op is Ops.CAST and uop.src[0].op is Ops.CONST for uop in instructions.src)
    outside = UOp(Ops.CAST, dtypes.int, (UOp.const(-1),), dtypes.int) if is_cast else first.src[0].src[2].const_like(-1)
    listed, copies = list(outside.toposort()), dict[UOp, UOp]()
    for uop in instructions.src:
        copy = uop.replace(src=tuple(copies.get(source, source) for source in uop.src))
        if _reads_padding(uop):
            place, _, gate = copy.src
            image, row, column = place.src
            # The tag keeps it this load's own. An equal one may be inside a loop that has ended.
            column = UOp(Ops.WHERE, dtypes.int, (gate, column, outside), tag=len(listed))
            copy = copy.replace(src=(place.replace(src=(image, row, column)),))
            listed += [column, copy.src[0]]
        copies[uop] = copy
        listed.append(copy)
    return instructions.replace(src=tuple(dict.fromkeys(listed)))


def _reads_padding(uop: UOp) -> bool:
    """A conditional load has a place, a value for when it is skipped, and a gate. Only an image has two coordinates."""
    if uop.op is not Ops.LOAD or len(uop.src) != 3 or uop.src[0].op is not Ops.INDEX or len(uop.src[0].src) != 3:
        return False
    return uop.src[1].vmin == uop.src[1].vmax == 0
