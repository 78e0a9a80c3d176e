"""One lock file per core, shared by all builds on the machine, so that jobs and their helpers never oversubscribe."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from ..formats.locks import open_lock


def count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def borrow(lock_folder: Path, wanted: int) -> Iterator[int]:
    """Hold up to `wanted` idle cores, without waiting. Yields how many were free."""
    held = 0
    with contextlib.ExitStack() as stack:
        for core in range(count()):
            if held >= wanted:
                break
            descriptor = open_lock(lock_folder / f"scons-tinygrad-core-{core}.lock")
            stack.callback(os.close, descriptor)
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # Unlock outright: a forked helper may still hold a copy of the descriptor.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
                held += 1
        yield held
