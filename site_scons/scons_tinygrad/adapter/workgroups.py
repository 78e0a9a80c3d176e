"""Chooses an Adreno kernel's workgroup where no device can time one.

A workgroup runs as whole waves, so one of 2 threads leaves 62 lanes idle. If no good size divides a launch, the launch
is rounded up, and the kernel gets a check that stops the surplus threads.
"""

import math
from collections.abc import Iterator, Sequence

from tinygrad import dtypes
from tinygrad.uop.ops import Ops, UOp

WAVE = 64  # threads, as tinygrad's runtime sets an Adreno up
SAFE_WORKGROUP = 128  # every Adreno 630 kernel admits this many threads, however many registers it uses
_WORTH_A_CHECK = 0.75  # of the waves that the best even size takes


def dividing(items: Sequence[int], limit: int) -> Iterator[tuple[int, ...]]:
    """Yields the workgroups of up to `limit` threads that divide a launch evenly."""
    if not items:
        yield ()
        return
    for size in range(1, min(items[0], limit) + 1):
        if items[0] % size == 0:
            yield from ((size, *rest) for rest in dividing(items[1:], limit // size))


def groups_of(items: Sequence[int], workgroup: Sequence[int]) -> tuple[int, ...]:
    return tuple(-(-count // size) for count, size in zip(items, workgroup))


def divides(workgroup: Sequence[int], items: Sequence[int]) -> bool:
    return not any(count % size for count, size in zip(items, workgroup))


def best_for(items: Sequence[int], *, may_round_up: bool) -> tuple[int, ...]:
    """Returns the workgroup with which the launch takes the fewest waves, and of those the largest and widest."""

    def waves(workgroup: tuple[int, ...]) -> int:
        return math.prod(groups_of(items, workgroup)) * -(-math.prod(workgroup) // WAVE)

    def best(candidates: Iterator[tuple[int, ...]]) -> tuple[int, ...]:
        return max(candidates, key=lambda workgroup: (-waves(workgroup), math.prod(workgroup), workgroup))

    even = best(dividing(items, SAFE_WORKGROUP))
    # A side of one thread has no index in the kernel, so it cannot be checked, and stays as it is.
    uneven = best(dividing([SAFE_WORKGROUP if count > 1 else 1 for count in items], SAFE_WORKGROUP))
    return uneven if may_round_up and waves(uneven) <= _WORTH_A_CHECK * waves(even) else even


def stopping_surplus_threads(instructions: UOp) -> UOp:
    """Returns a kernel's list of instructions inside a check that each of the thread's indices is within its range."""
    indices = [uop for uop in instructions.src if uop.op is Ops.SPECIAL]
    tests = [UOp(Ops.CMPLT, dtypes.bool, (index, index.src[0])) for index in indices]
    checks = [UOp(Ops.IF, dtypes.void, (test,)) for test in tests]
    ends = [UOp(Ops.ENDIF, dtypes.void, (check,)) for check in reversed(checks)]
    # The kernel may compare an index with its range itself, and no instruction may be listed twice.
    first = dict.fromkeys(uop for test in tests for uop in test.toposort())
    *body, sink = (uop for uop in instructions.src if uop not in first)
    return instructions.replace(src=(*first, *checks, *body, *ends, sink))
