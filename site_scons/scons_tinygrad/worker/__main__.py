"""Runs one job for the SCons side, and tries it again without what is to blame for a failure."""

import contextlib
import importlib.util
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from .. import events
from ..formats import fingerprint
from ..host import toolchain
from ..job import Job
from . import phases
from .phases import Outcome, Status


def main() -> int:
    job: Job = pickle.loads(Path(sys.argv[1]).read_bytes())
    threading.Thread(target=_die_with_scons, daemon=True).start()
    if job.toolset and not job.only_times:
        phases.preload("..verify.plan", *["onnx"] * bool(job.request.onnx))
    status, message = _run(job)
    if status is not Status.DONE:
        events.send(
            error=message, link_is_down=status is Status.LINK_IS_DOWN, hash_all=status is Status.IMPORTS_UNHASHED_FILES
        )
    return int(status is not Status.DONE)


def _run(job: Job) -> Outcome:
    if job.tinygrad_setup and not job.only_times:
        from . import extras

        _drop_stale_bytecode(job)
        return extras.run_with_what_works(job)
    outcome = phases.run_all(job)
    return phases.run_all(job.without_winograd()) if outcome.status is Status.WINOGRAD_FAILED else outcome


def _die_with_scons() -> None:
    """SCons holds the other end of standard input, which closes however SCons ends."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _drop_stale_bytecode(job: Job) -> None:
    """Python takes an edit within one second that keeps a file's size for no edit."""
    folder = job.setup.tinygrad_folder
    if toolchain.is_installed(folder):
        return
    for name in fingerprint.source_files(folder, job.setup.tinygrad.scope):
        cached = Path(importlib.util.cache_from_source(str(folder / name)))
        with contextlib.suppress(OSError):
            if (folder / name).stat().st_ctime_ns >= cached.stat().st_mtime_ns:
                cached.unlink()


if __name__ == "__main__":
    status = main()
    os._exit(status)  # tearing tinygrad down takes a tenth of a second
