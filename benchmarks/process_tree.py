"""Measures a command together with all the processes that it starts, on Linux."""

import contextlib
import os
import resource
import threading
from dataclasses import dataclass
from pathlib import Path

_SAMPLE_SECONDS = 0.1


@dataclass
class Usage:
    cpu_seconds: float = 0
    peak_bytes: int = 0  # resident in all of them at once. Pages that they share count for each


def _mapped_and_resident_pages(process):
    return [int(count) for count in Path(f"/proc/{process}/statm").read_text().split()[:2]]


def _resident_bytes_below(process):
    total = 0
    with contextlib.suppress(OSError):  # it may end at any moment
        for listing in list(Path(f"/proc/{process}/task").glob("*/children")):
            for child in listing.read_text().split():
                mapped, resident = _mapped_and_resident_pages(child)
                # Until it starts its program, a child runs in its parent's memory, and shows all that as its own.
                if mapped != _mapped_and_resident_pages(process)[0]:
                    total += resident * resource.getpagesize()
                total += _resident_bytes_below(child)
    return total


@contextlib.contextmanager
def measuring():
    """Yields the usage of this process's descendants, which is complete once the block has ended."""
    usage, ended, before = Usage(), threading.Event(), os.times()

    def sample():
        while not ended.wait(_SAMPLE_SECONDS):
            usage.peak_bytes = max(usage.peak_bytes, _resident_bytes_below(os.getpid()))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield usage
    finally:
        ended.set()
        after = os.times()
        usage.cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
