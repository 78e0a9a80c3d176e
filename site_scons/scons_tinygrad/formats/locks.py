"""Locks between processes. The kernel releases each when its holders die.

Only our own files are ever locked. A user's folder may be locked by the user, as in `flock . scons`.
"""

import contextlib
import contextvars
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

# Of what is waited for, and for how many seconds so far. It may raise an exception to end the wait.
OnWait = Callable[[str, float], None]

_SECONDS_BETWEEN_CALLS = 0.05
_on_wait: contextvars.ContextVar[OnWait | None] = contextvars.ContextVar("on_wait", default=None)


@contextlib.contextmanager
def reporting_waits(on_wait: OnWait) -> Iterator[None]:
    """While this thread waits for anything inside the block, it keeps calling `on_wait`."""
    token = _on_wait.set(on_wait)
    try:
        yield
    finally:
        _on_wait.reset(token)


def wait_for(what: str, is_ready: Callable[[float], object]) -> None:
    """Calls `is_ready` until it is true. Each call should block for about the seconds that it is given."""
    on_wait, started = _on_wait.get(), time.monotonic()
    while not is_ready(_SECONDS_BETWEEN_CALLS):
        if on_wait:
            on_wait(what, time.monotonic() - started)


def open_lock(path: Path) -> int:
    """Linux refuses O_CREAT on another user's file in /tmp, so an existing lock is opened without it."""
    try:
        return os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        path.parent.mkdir(parents=True, exist_ok=True)
        return os.open(path, os.O_RDONLY | os.O_CREAT, 0o666)


def _acquire(descriptor: int, operation: int, what: str) -> None:
    with contextlib.suppress(BlockingIOError):
        return fcntl.flock(descriptor, operation | fcntl.LOCK_NB)
    if not _on_wait.get():
        return fcntl.flock(descriptor, operation)
    # Only a signal ends a blocking flock, and none reaches a job's thread. Polling would lose to those who do block.
    # So another thread blocks, on a copy of the descriptor, and the lock goes with that copy if we have given up.
    copy, is_done = os.dup(descriptor), threading.Event()

    def block() -> None:
        with contextlib.suppress(OSError):  # the last call below meets it again
            fcntl.flock(copy, operation)
        os.close(copy)
        is_done.set()

    threading.Thread(target=block, daemon=True).start()
    wait_for(what, is_done.wait)
    fcntl.flock(descriptor, operation | fcntl.LOCK_NB)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False


@contextlib.contextmanager
def locked(path: Path, holder: str = "another process", *, shared: bool = False) -> Iterator[int]:
    """Holds a lock file, which is made if it is missing. A holder may remove it."""
    while True:
        descriptor = open_lock(path)
        try:
            _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, f"{holder}, which holds {path}")
            if _is_at(descriptor, path):
                yield descriptor
                return
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def editing(path: Path) -> Iterator[None]:
    """Keeps others from changing a file, which need not exist yet, by a lock beside it that leaves no trace."""
    lock = path.with_name(f".{path.name}.lock")
    with locked(lock):
        try:
            yield
        finally:
            lock.unlink(missing_ok=True)


@contextlib.contextmanager
def holding_file(locate: Callable[[], Path], holder: str, *, shared: bool) -> Iterator[None]:
    """Locks a file that a holder may move or replace, if it exists. That needs no right to write."""
    while True:
        path = locate()
        try:
            descriptor = os.open(path, os.O_RDONLY)
        except OSError:
            if locate() != path:
                continue
            break
        try:
            _acquire(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, f"{holder}, which holds {path}")
            if _is_at(descriptor, locate()):
                yield
                return
        finally:
            os.close(descriptor)
    yield
