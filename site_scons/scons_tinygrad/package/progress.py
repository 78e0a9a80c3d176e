"""Says how far the writing of a Program's weights has come, which for a large model takes a minute or more."""

from collections.abc import Iterator

from .. import events
from ..program import Program, Role

_LONGEST_RUN = 64 << 20


def reported_weights(program: Program, activity: str = "writing") -> Iterator[memoryview]:
    """Yields the Program's `weight_runs`, with the long ones cut up."""
    done, total = 0, program.bytes_of(Role.CONSTANT)
    for run in program.weight_runs():
        for start in range(0, run.nbytes, _LONGEST_RUN):
            events.now_and_then(f"{activity} the weights, {(done + start) >> 20} of {total >> 20} MiB")
            yield run[start : start + _LONGEST_RUN]
        done += run.nbytes
