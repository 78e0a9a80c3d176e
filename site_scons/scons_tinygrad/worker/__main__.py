"""Runs a job's phases, each in a process of its own.

This process only imports. Its children start from it with no device, buffer or kernel, so the one that verifies has
never seen the trace, a crash in either is reported by name, and a GPU that admits one process is free for the next.
The reference needs no device, and runs beside the others.
"""

import contextlib
import importlib.util
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from ..formats import fingerprint
from ..host import toolchain
from ..job import REFERENCE_BESIDE_BYTES, Job
from . import events, fallback, phases


def main() -> int:
    job: Job = pickle.loads(Path(sys.argv[1]).read_bytes())
    threading.Thread(target=_die_with_scons, daemon=True).start()
    if job.tinygrad_setup:
        _drop_stale_bytecode(job)
    if job.toolset:
        phases.preload_for_all(job)
    status = _run(job)
    if status == phases.WINOGRAD_FAILED:
        status = _run(job := fallback.without_winograd(job))
    if status == phases.UNFORESEEN and (plainer := fallback.after_failure(job, _run)):
        return _run(plainer)
    return status


def _run(job: Job) -> int:
    processes = multiprocessing.get_context(phases.start_method())
    waiting = {
        phase: processes.Process(target=phases.run, args=(phase, job))  # type: ignore[attr-defined]
        for phase in phases.of(job)
    }
    overlaps = "reference" in waiting and job.source_bytes <= REFERENCE_BESIDE_BYTES
    for phase in ["kernels"] * ("kernels" in waiting) + ["reference"] * overlaps:
        waiting[phase].start()
    if job.tinygrad_setup:
        phases.preload_tinygrad(job)
    for phase, process in waiting.items():
        events.send(phase=phase)
        if process.pid is None:
            process.start()
        if overlaps and phase == "reference" and job.tinygrad_setup:
            waiting["verify"].start()  # it loads the artifact, and then waits for the plan
        process.join()
        if process.exitcode < 0:
            name = signal.Signals(-process.exitcode).name
            remedy = "If memory ran out, lower -j." if name == "SIGKILL" else phases.remedy_for(phase)
            events.send(error=f"the {phase} process was killed by {name}. {remedy}")
        if process.exitcode:
            for other in processes.active_children():
                other.kill()
            # The kernels phase has no tinygrad, so asking less of that would only hide the fault.
            return 1 if phase == "kernels" else max(process.exitcode, 0) or phases.UNFORESEEN
    return 0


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
