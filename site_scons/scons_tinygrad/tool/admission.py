"""What a job waits for before it starts: the GPU, memory, and a core."""

import contextlib
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ..formats.locks import locked, wait_for
from ..host import cores, machine
from ..job import REFERENCE_BESIDE_BYTES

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

            def fits() -> bool:
                return not self._used or self._used + size <= (limit or self._available)

            wait_for(
                f"{size >> 20} MiB of memory that other jobs hold", lambda most: self._changed.wait_for(fits, most)
            )
            self._used += size
        try:
            yield
        finally:
            with self._changed:
                self._used -= size
                self._changed.notify_all()


memory = _Memory()


def gpu(lock_folder: Path) -> contextlib.AbstractContextManager[int]:
    """One lock for the whole machine."""
    return locked(lock_folder / "scons-tinygrad-gpu.lock", "another job on the GPU")


@contextlib.contextmanager
def core(lock_folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:

        def has_core(_seconds: float) -> bool:
            if stack.enter_context(cores.borrow(lock_folder, 1)):
                return True
            stack.close()
            time.sleep(_POLL_SECONDS)
            return False

        wait_for(f"a core that no job holds in {lock_folder}", has_core)
        yield
