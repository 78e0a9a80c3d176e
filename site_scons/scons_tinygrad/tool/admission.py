"""What a job waits for before it starts: the GPU, memory, and a core."""

import contextlib
import fcntl
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..formats.files import open_lock
from ..host import cores, machine
from ..job import REFERENCE_BESIDE_BYTES
from .action import check_interrupt

_BASE_BYTES = 300 << 20
_BYTES_PER_MODEL_BYTE = 6  # floats take under half of this, but bytes and halves are widened on the way
_REFERENCE_BYTES_PER_MODEL_BYTE = 3
_POLL_SECONDS = 0.01


def memory_needed(source_bytes: int) -> int:
    reference = _REFERENCE_BYTES_PER_MODEL_BYTE * source_bytes if source_bytes <= REFERENCE_BESIDE_BYTES else 0
    return _BASE_BYTES + _BYTES_PER_MODEL_BYTE * source_bytes + reference


class _Memory:
    """A job that is larger than the whole budget runs alone."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._used = self._available = 0

    @contextlib.contextmanager
    def reserved(self, size: int, limit: int | None) -> Iterator[None]:
        with self._changed:
            if not self._used:
                self._available = machine.available_memory()
            self._changed.wait_for(lambda: not self._used or self._used + size <= (limit or self._available))
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


memory = _Memory()


@contextlib.contextmanager
def gpu(lock_folder: Path) -> Iterator[int]:
    """One lock for the whole machine. The kernel releases it when its holders die."""
    descriptor = open_lock(lock_folder / "scons-tinygrad-gpu.lock")
    try:
        while True:
            check_interrupt()
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                time.sleep(_POLL_SECONDS)
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def core(lock_folder: Path) -> Iterator[None]:
    while True:
        check_interrupt()
        with cores.borrow(lock_folder, 1) as held:
            if held:
                yield
                return
        time.sleep(_POLL_SECONDS)
