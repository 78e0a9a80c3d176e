"""What the worker tells the SCons side. Anything else that it prints goes to the job's log."""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Unpack

from .formats.events import WorkerEvent
from .job import EVENT_PREFIX

_MUTED = "SCONS_TINYGRAD_MUTED"  # in the environment, which the phases inherit however they start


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


def progress(done: int, total: int) -> None:
    send(progress=f"kernel {done} of {total}")
