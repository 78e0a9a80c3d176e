"""What the worker tells the SCons side. Anything else that it prints goes to the job's log."""

import contextlib
import json
import os
import time
from collections.abc import Iterator
from typing import Unpack

from .formats.events import WorkerEvent
from .job import EVENT_PREFIX

_MUTED = "SCONS_TINYGRAD_MUTED"  # in the environment, which the phases inherit however they start
_last_report = time.monotonic()


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Events then only reach the log."""
    os.environ[_MUTED] = "1"
    try:
        yield
    finally:
        del os.environ[_MUTED]


def send(**event: Unpack[WorkerEvent]) -> None:
    print(f"\n{'' if _MUTED in os.environ else EVENT_PREFIX}{json.dumps(event)}", flush=True)


def now_and_then(progress: str) -> None:
    """Reports at most once a second, for work that has thousands of steps, which would flood the log."""
    global _last_report
    if time.monotonic() - _last_report >= 1:
        _last_report = time.monotonic()
        send(progress=progress)


def progress(done: int, total: int) -> None:
    send(progress=f"kernel {done} of {total}")
