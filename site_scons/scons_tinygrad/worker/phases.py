"""Runs a job's phases, each in a process of its own, and translates their failures into one line.

The process that starts them only imports. So the one that verifies has never seen the trace, a crash in any is reported
by name, and a GPU that admits one process is free for the next. The reference runs beside the others.
"""

import contextlib
import enum
import errno
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import sys
import traceback
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, TypeGuard

from .. import events
from ..errors import DeviceError, Error, LinkIsDown, first_line
from ..formats import fingerprint
from ..formats.artifact import Kind
from ..job import REFERENCE_BESIDE_BYTES, Job
from .board import Board, PipedBoard, ServedBoard, Topic


class Status(enum.Enum):
    DONE = enum.auto()
    REFUSED = enum.auto()  # for a cause that the user can mend
    UNFORESEEN = enum.auto()
    MACHINE_FAULT = enum.auto()  # such as a missing device or a full disk, for which no tinygrad is to blame
    LINK_IS_DOWN = enum.auto()
    WINOGRAD_FAILED = enum.auto()
    IMPORTS_UNHASHED_FILES = enum.auto()


class Outcome(NamedTuple):
    status: Status
    message: str = ""


class WinogradFailed(Exception):
    """An artifact that uses Winograd's transform fails its verification, perhaps only because that rounds more."""


def of(job: Job) -> list[str]:
    if job.request.kind is Kind.METADATA:
        return ["metadata"]
    if job.only_times:
        return ["deadline"]
    first = ["quantise"] * job.request.measures_error
    if job.tools.beam or job.tools.profile.compile_only:
        return [*first, "compile"]
    return [
        *first,
        "compile",
        "reference",
        *(["library.link", "library.verify"] if job.request.kind is Kind.LIBRARY else ["verify"]),
    ]


def preload(*modules: str) -> None:
    """What several phases need is imported once, before they fork. A phase reports what fails here."""
    gc.disable()
    with contextlib.suppress(Exception):
        for module in modules:
            importlib.import_module(module, __package__)
    gc.freeze()


def run_all(job: Job) -> Outcome:
    if not job.only_times:
        job.output.unlink(missing_ok=True)
    phases, running = of(job), _Running(job)
    overlaps = "reference" in phases and job.source_bytes <= REFERENCE_BESIDE_BYTES
    try:
        for phase in phases:
            if phase == "compile" and overlaps:
                running.start("reference")
            if phase == "compile" and job.tinygrad_setup:
                preload("tinygrad", "..backends.tinygrad.session")
            events.send(phase=phase.removeprefix("library."))
            running.start(phase)
            if phase == "reference" and overlaps and "verify" in phases:
                running.start("verify")  # it loads the artifact, and then waits for the plan
            if (outcome := running.serve_until_end_of(phase)).status is not Status.DONE:
                return outcome
        return Outcome(Status.DONE)
    finally:
        running.kill()


class _Running:
    def __init__(self, job: Job) -> None:
        self._job, self._board = job, ServedBoard()
        self._processes: dict[str, Any] = {}
        self._pipes: dict[Connection, str] = {}
        self._failures: dict[str, Outcome] = {}

    def start(self, phase: str) -> None:
        if phase not in self._processes:
            # Apple's frameworks do not survive a fork.
            context: Any = multiprocessing.get_context("spawn" if sys.platform == "darwin" else "fork")
            ours, theirs = context.Pipe()
            self._processes[phase] = context.Process(target=_run_in_child, args=(phase, self._job, theirs))
            self._processes[phase].start()
            self._pipes[ours] = phase
            theirs.close()

    def serve_until_end_of(self, phase: str) -> Outcome:
        """A phase's helpers may hold its pipe open, so its process is watched too."""
        process = self._processes[phase]
        while pipes := [
            end for end in multiprocessing.connection.wait([*self._pipes, process.sentinel]) if end in self._pipes
        ]:
            for pipe in pipes:
                self._serve(pipe)
        process.join()
        if process.exitcode < 0:
            name = signal.Signals(-process.exitcode).name
            cause, remedy = f"the {phase} process was killed by {name}.", _remedy_for(self._job, phase)
            if name in ("SIGKILL", "SIGTERM"):
                return Outcome(Status.MACHINE_FAULT, f"{cause} If memory ran out, lower -j.")
            return Outcome(Status.UNFORESEEN, f"{cause} {remedy}")
        ended = Outcome(
            Status.UNFORESEEN, f"the {phase} process ended with status {process.exitcode}. Run scons again."
        )
        return self._failures.get(phase, ended if process.exitcode else Outcome(Status.DONE))

    def _serve(self, pipe: Any) -> None:
        try:
            self._board.serve(pipe)
        except (EOFError, OSError):
            del self._pipes[pipe]
        if self._board.has(Topic.FAILURE):
            self._failures[self._pipes[pipe]] = pickle.loads(self._board.posted.pop(Topic.FAILURE))

    def kill(self) -> None:
        for process in self._processes.values():
            process.kill()
            process.join()


def _run_in_child(phase: str, job: Job, pipe: Connection) -> None:
    gc.enable()
    gc.set_threshold(50_000)  # lowering makes millions of small objects, and few cycles
    board = PipedBoard(pipe)
    if (outcome := run(phase, job, board)).status is not Status.DONE:
        board.post(Topic.FAILURE, outcome)
    _close_devices()


def run(phase: str, job: Job, board: Board) -> Outcome:
    """Runs one phase in this process."""
    try:
        importlib.import_module(f".{phase}", __package__).run(job, board)
    except WinogradFailed as failure:
        print(failure, flush=True)
        return Outcome(Status.WINOGRAD_FAILED)
    except Exception as error:
        traceback.print_exc()
        kinds = {
            LinkIsDown: Status.LINK_IS_DOWN,
            (DeviceError, MemoryError): Status.MACHINE_FAULT,
            (Error, OSError): Status.REFUSED,
        }
        status = next((status for kind, status in kinds.items() if isinstance(error, kind)), Status.UNFORESEEN)  # type: ignore[arg-type]
        return Outcome(Status.MACHINE_FAULT if _is_a_full_disk(error) else status, _explain(error, job, phase))
    return _check_imports(job) if job.tinygrad_setup else Outcome(Status.DONE)


def _close_devices() -> None:
    """tinygrad does this at exit, which a forked process skips."""
    devices = getattr(sys.modules.get("tinygrad"), "Device", None)
    for name in list(getattr(devices, "_opened_devices", ())):
        with contextlib.suppress(Exception):
            devices[name].finalize()  # type: ignore[index]


def _is_a_full_disk(error: Exception) -> TypeGuard[OSError]:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _explain(error: Exception, job: Job, phase: str) -> str:
    if isinstance(error, Error):
        return str(error)
    if _is_a_full_disk(error):
        return f"{error.strerror}. Free some space, and run scons again."
    if isinstance(error, MemoryError):
        return "out of memory. Lower -j, or build on a larger machine."
    if isinstance(error, ModuleNotFoundError) and "." not in str(error.name):
        return f"the Python package {error.name} is not installed. Install it."
    name = phase.removeprefix("library.")
    return f"the {name} phase failed with {type(error).__name__}: {first_line(error)}. {_remedy_for(job, phase)}"


def _remedy_for(job: Job, phase: str) -> str:
    if phase == "quantise":
        return "Leave out `precision`, `weights` and `max_error`."
    if job.tinygrad_setup:
        return "Try another tinygrad or profile."
    return "Try another profile." if job.request.kind is Kind.LIBRARY else "Try TINYGRAD_OPTIMIZE=0."


def _check_imports(job: Job) -> Outcome:
    """A file outside the digest could change without a rebuild."""
    folder = os.path.realpath(job.setup.tinygrad_folder)
    hashed = set(fingerprint.source_files(job.setup.tinygrad_folder, job.setup.tinygrad.scope))
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "tinygrad" and (file := getattr(module, "__file__", None)):
            package, *inside = file.rsplit(os.sep, name.count(".") + file.endswith("__init__.py"))
            if name == "tinygrad" and os.path.realpath(package) != folder:
                return Outcome(
                    Status.MACHINE_FAULT,
                    f"Python imports tinygrad from {package}, not from {folder}. Uninstall that one.",
                )
            if (relative := "/".join(inside)) not in hashed and job.setup.tinygrad.scope != fingerprint.EVERYTHING:
                return Outcome(
                    Status.IMPORTS_UNHASHED_FILES, f"this tinygrad imports {relative}, which the digest leaves out."
                )
    return Outcome(Status.DONE)
