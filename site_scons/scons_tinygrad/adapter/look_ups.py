"""Keeps an Adreno's look-up kernels, such as a warp's, to a few elements a thread.

tinygrad gives a thread up to 48 elements, as it would in a matrix product. Look-ups share nothing, so that only takes
registers. A core then holds 2 waves in place of 10, and has little to run while it waits for scattered reads.
"""

from typing import Any

from tinygrad.uop.ops import Ops, UOp


def narrower_tile(program: UOp) -> tuple[Any, ...] | None:
    """Returns tinygrad's options for a kernel of look-ups, less its later upcasts. None leaves a kernel as it is."""
    options, instructions = program.src[0].arg.applied_opts, program.src[1].src
    # An upcast by 0 takes a whole short axis, which lets tinygrad fold a Concat's selections away.
    kept = (*options[:1], *(option for option in options[1:] if option.op.name != "UPCAST" or not option.arg))
    if len(kept) == len(options) or any(option.op.name not in ("UPCAST", "NOLOCALS") for option in options):
        return None
    if any(uop.op is Ops.RANGE for uop in instructions) or not _looks_up(instructions):
        return None
    return kept


def _looks_up(instructions: tuple[UOp, ...]) -> bool:
    """Whether a load's address depends on another load."""
    from_memory: set[UOp] = set()
    for uop in instructions:
        if uop.op is Ops.LOAD and uop.src[0] in from_memory:
            return True
        if uop.op is Ops.LOAD or from_memory.intersection(uop.src):
            from_memory.add(uop)
    return False
