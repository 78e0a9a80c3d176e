"""Runs one worker, by argument list and with an allow-listed environment, and follows what it says."""

import contextlib
import json
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ..errors import Error
from ..formats.events import WorkerEvent
from ..host import toolchain
from ..job import EVENT_PREFIX, Job
from .action import check_interrupt
from .project import PACKAGE, Project
from .task import PROGRESS_SECONDS

# These say where things are. Any other variable, such as a stray BEAM or IMAGE, could shape an artifact unseen.
_PASSED_ON = (
    *("PATH", "HOME", "TMPDIR", "XDG_CACHE_HOME", "LANG", "LC_ALL", "LC_CTYPE", "PYTHONHOME", "PYTHONUSERBASE"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "CUDA_PATH", "OCL_ICD_VENDORS", "POCL_CACHE_DIR"),
    *("OCL_ICD_FILENAMES", "OPENCL_PATH"),
)


def environment(job: Job) -> dict[str, str]:
    variables = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    variables |= {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1", "OPENBLAS_NUM_THREADS": "1"}
    variables["DEV"] = "CPU"  # until a profile says otherwise: with none, importing tinygrad probes every GPU
    if job.toolset and job.toolset.kernel_cache:
        variables["TINYGRAD_CACHE"] = str(job.toolset.kernel_cache)  # where the runtime keeps OpenCL's binaries
    packages = [PACKAGE]
    if setup := job.tinygrad_setup:
        packages.insert(0, setup.tinygrad_folder)
        # tinygrad's own cache is keyed on neither its sources nor the compiler.
        variables |= {"CACHELEVEL": "0", "CACHEDB": str(job.scratch / "cache.db"), "PARALLEL": "0", "TRACEMETA": "0"}
        if setup.beam:
            # Stop at gains below the timer's noise, and keep helpers, which are slow to start.
            variables |= {"BEAM_MIN_PROGRESS": "0.5", "BEAM_MAX_TASKS_PER_CHILD": "256", "BEAM_UOPS_MAX": "1500"}
        if setup.clang:
            variables["CC"] = str(toolchain.clang_script(setup.clang, job.scratch))
        if llvm := toolchain.find_llvm():
            variables["LLVM_PATH"] = str(llvm)
        variables |= setup.flags
    # Python finds an installed package itself. Putting its folder first would hide a checkout of the other.
    folders = [str(package.parent) for package in packages if not toolchain.is_installed(package)]
    return variables | {"PYTHONPATH": os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))}


def run(
    project: Project, job: Job, log: Path, held: Sequence[int], on_event: Callable[[WorkerEvent], None]
) -> WorkerEvent:
    """Returns the worker's events, merged. It shares the locks in `held`, so that none is free while it lives."""
    description = job.scratch / "job"
    description.write_bytes(pickle.dumps(job))
    worker = subprocess.Popen(
        [sys.executable, "-P", "-m", f"{PACKAGE.name}.worker", str(description)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=environment(job),
        pass_fds=held,
        start_new_session=True,
    )
    with worker:
        try:
            events = _follow(project, job, worker, log, on_event)
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)
    if events.get("error") or worker.returncode:
        ending = (
            f"was killed by {signal.Signals(-worker.returncode).name}"
            if worker.returncode < 0
            else f"ended with status {worker.returncode}"
        )
        raise Error(f"{events.get('error') or f'the worker {ending}. Run scons again.'} Log: {project.relative(log)}")
    return events


def _follow(
    project: Project, job: Job, worker: subprocess.Popen[bytes], log: Path, on_event: Callable[[WorkerEvent], None]
) -> WorkerEvent:
    lines: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()

    def read() -> None:
        for line in worker.stdout or ():
            lines.put(line)
        lines.put(None)

    def reap() -> None:
        """Children that outlive the worker would hold its output open."""
        worker.wait()
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(worker.pid, signal.SIGKILL)

    for target in (read, reap):
        threading.Thread(target=target, daemon=True).start()
    events: WorkerEvent = {}
    started = reported = time.monotonic()
    with log.open("w", encoding="utf-8", errors="backslashreplace") as file:
        print(f"{job.request.name}: {job.tinygrad_setup.flags if job.tinygrad_setup else job.request.kind}", file=file)
        while True:
            check_interrupt()
            if (now := time.monotonic()) - reported >= PROGRESS_SECONDS:
                project.say(f"  {job.request.name}: {events.get('progress', 'starting')}, {now - started:.0f} s")
                reported = now
            try:
                line = lines.get(timeout=0.2)
            except queue.Empty:
                continue
            if line is None:
                worker.wait()
                return events
            text = line.decode(errors="replace").rstrip()
            if text.startswith(EVENT_PREFIX):
                event: WorkerEvent = json.loads(text.removeprefix(EVENT_PREFIX))
                events |= event
                if "phase" in event:
                    events["progress"] = event["phase"]
                on_event(event)
                text = f"{time.monotonic() - started:6.2f} s  {text.removeprefix(EVENT_PREFIX)[:400]}"
            if text:
                print(text, file=file, flush=True)
