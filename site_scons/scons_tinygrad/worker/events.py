"""What the worker tells the SCons side. Anything else that it prints goes to the job's log."""

import json
from typing import Unpack

from ..formats.events import WorkerEvent
from ..job import EVENT_PREFIX


def send(**event: Unpack[WorkerEvent]) -> None:
    print(f"\n{EVENT_PREFIX}{json.dumps(event)}", flush=True)


def progress(done: int, total: int) -> None:
    send(progress=f"kernel {done} of {total}")
