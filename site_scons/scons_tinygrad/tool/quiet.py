"""Lets one job have the machine to itself while it times a deadline, among all the builds that share a lock folder.

Every job at work holds a shared lock on one file, the room. A job that wants to be alone holds it exclusively. Since
the kernel would let a stream of newcomers overtake that job, it first locks a second file, the door, which each
newcomer must pass.
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from ..formats.locks import locked

_TIMING = "a job that times a deadline"


class Presence:
    """One job's place in the room. It takes every other lock of the machine's only while it is inside."""

    def __init__(self, lock_folder: Path) -> None:
        self._door, self._room = (lock_folder / f"scons-tinygrad-{name}.lock" for name in ("door", "room"))
        self._inside = contextlib.ExitStack()

    def __enter__(self) -> "Presence":
        with locked(self._door, _TIMING):
            self._join_the_others()
        return self

    def _join_the_others(self) -> None:
        self._inside.enter_context(locked(self._room, _TIMING, shared=True))

    def __exit__(self, *_: object) -> None:
        self._inside.close()

    @contextlib.contextmanager
    def alone(self) -> Iterator[int]:
        """Waits until the other jobs have ended, and keeps new ones out. Yields the room's descriptor."""
        self._inside.close()
        with locked(self._door, _TIMING):
            with locked(self._room, "another job") as descriptor:
                yield descriptor
            # It still holds the door, or it would wait for every other deadline before it could publish its artifact.
            self._join_the_others()
