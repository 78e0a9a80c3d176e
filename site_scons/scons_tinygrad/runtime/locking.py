"""Who may run when, between threads, and across a fork. Locks are taken in the order in which they appear here."""

import os
import threading
import weakref
from typing import Any

from ..errors import Error

LOADING = threading.RLock()
# tinygrad's devices, queues and kernel arguments belong to the whole process, and nothing guards them.
TINYGRAD: Any = threading.RLock()
_own_locks: weakref.WeakSet[Any] = weakref.WeakSet()
_held_for_fork: list[Any] = []
_opened_by: dict[str, int] = {}


def own_lock() -> Any:
    """For a model that runs without tinygrad, and so beside the others."""
    lock = threading.Lock()
    with LOADING:
        _own_locks.add(lock)
    return lock


def holds_tinygrad() -> bool:
    return TINYGRAD._is_owned()


def note_open(device: str) -> None:
    _opened_by.setdefault(device, os.getpid())


def refuse_inherited(device: str, label: object) -> None:
    """A child shares the driver's queues with its parent and lacks its threads, so it would hang or be wrong."""
    if _opened_by.get(device, process := os.getpid()) != process:
        raise Error(
            f"{label}: this process was forked after its parent opened the {device} device, which does not survive "
            "a fork. Fork before the first load, or start processes with 'spawn'."
        )


def _wait_for_all() -> None:
    """A child must not start from half a call or half a load, nor with a lock whose holder it lacks."""
    for lock in (LOADING, TINYGRAD):
        lock.acquire()
        _held_for_fork.append(lock)
    for lock in list(_own_locks):
        lock.acquire()
        _held_for_fork.append(lock)


def _release_all() -> None:
    held = _held_for_fork[::-1]
    _held_for_fork.clear()
    for lock in held:
        lock.release()


os.register_at_fork(before=_wait_for_all, after_in_parent=_release_all, after_in_child=_release_all)
