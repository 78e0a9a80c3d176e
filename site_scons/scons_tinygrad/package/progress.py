"""Says how far the writing of a Program's weights has come, which for a large model takes a minute or more."""

from collections.abc import Iterator

from .. import events

_RUN_BYTES = 64 << 20


def reported_runs(weights: memoryview) -> Iterator[memoryview]:
    """Yields all the weights in order, a run at a time."""
    for start in range(0, weights.nbytes, _RUN_BYTES):
        events.now_and_then(f"writing the weights, {start >> 20} of {weights.nbytes >> 20} MiB")
        yield weights[start : start + _RUN_BYTES]
