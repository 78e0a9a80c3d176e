"""Puts a BuildTask into SCons's graph."""

import errno
import functools
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import SCons.Action
import SCons.Errors
import SCons.Script

from ..errors import Error
from ..formats import locks, publish
from .task import PROGRESS_SECONDS, BuildTask

_SILENT_WAIT_SECONDS = 2


def check_interrupt() -> None:
    """SCons only notes a Ctrl-C and waits for its jobs, and our workers are outside the terminal's process group."""
    handler = signal.getsignal(signal.SIGINT)
    jobs = next(
        (value for value in getattr(handler, "__defaults__", None) or () if hasattr(value, "were_interrupted")), None
    )
    if jobs is not None and jobs.were_interrupted():
        raise Error("interrupted. The last good artifact is kept.")


class _WaitReport:
    """Says what a task waits for, soon after the wait begins and then as often as progress, and ends it on a signal."""

    def __init__(self, task: BuildTask) -> None:
        self._task = task
        self._due: dict[str, float] = {}

    def __call__(self, what: str, seconds: float) -> None:
        check_interrupt()
        if seconds >= self._due.get(what, _SILENT_WAIT_SECONDS):
            self._due[what], project = seconds + PROGRESS_SECONDS, self._task.project
            project.say(f"  {self._task.name}: waiting for {what.replace(f'{project.top}/', '')}, {seconds:.0f} s")


class _TaskAction(SCons.Action.FunctionAction):
    def __init__(self) -> None:
        super().__init__(_execute, {"strfunction": _dry_run_line})

    def get_presig(self, target: Any, source: Any, env: Any, executor: Any = None) -> bytes:
        """The task's record decides. A function's own signature would change with each Python."""
        return b"scons-tinygrad"


def _execute(target: list[Any], source: list[Any], env: Any) -> Any:
    task: BuildTask = target[0].attributes.tinygrad_task
    try:
        with locks.reporting_waits(_WaitReport(task)):
            task.run()
        return 0
    except Error as error:
        message = str(error).replace(f"{task.project.top}/", "")
        if (
            task.sources
            and task.verb in ("compile", "describe")
            and not any(source.name in message.partition(": ")[0] for source in task.sources)
        ):
            message = f"{task.sources[0]}: {message}"
    except OSError as error:
        remedy = "Free some space" if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) else "Mend that"
        message = (
            f"{task.project.relative(error.filename or task.artifact)}: {error.strerror}. {remedy}, "
            "and run scons again."
        )
    return SCons.Errors.BuildError(node=target[0], errstr=message, status=2)


def _dry_run_line(target: list[Any], source: list[Any], env: Any) -> str | None:
    """A real run prints its line later, when it knows whether it compiles."""
    if SCons.Action.execute_actions:
        return None
    task: BuildTask = target[0].attributes.tinygrad_task
    try:
        reason = task.reason()
    except (Error, OSError) as error:
        reason = "its source is not built yet" if any(node.has_builder() for node in source) else str(error)
    return reason and task.line(task.verb, reason)


@functools.cache
def _private_environment() -> Any:
    """One for all our targets, so that the user's Decider is left alone."""
    env = SCons.Script.Environment(tools=[])
    env.Decider(lambda *_: False)
    return env


@functools.cache
def _decision_node(name: str) -> Any:
    node = _private_environment().Value(name)
    node.Decider(lambda dependency, target, *_: target.attributes.tinygrad_task.is_stale())
    return node


@functools.cache
def _builder() -> Any:
    return SCons.Script.Builder(action=_TaskAction())


def declare(
    task: BuildTask, targets: Sequence[Path], sources: Sequence[Any], *, uses_tinygrad: bool, uses_gpu: bool = False
) -> list[Any]:
    env = _private_environment()
    nodes = [env.fs.File(str(path)) for path in targets]
    if nodes[0].has_builder():
        raise Error(f"{task.label} is declared twice. Give one of them another target.")
    task.targets, task.sources = _builder()(env, nodes, list(sources)), list(sources)
    for node in nodes:
        node.attributes.tinygrad_task = task
    env.Depends(nodes, _decision_node("tinygrad" if uses_tinygrad else "scons-tinygrad"))
    env.Precious(nodes)
    env.NoCache(nodes)
    if uses_gpu:
        # Jobs that wait on a side effect hold none of the -j slots. The flock covers other processes.
        env.SideEffect(env.fs.File(str(task.project.folder / "gpu")), nodes[0])
    if SCons.Script.GetOption("clean"):
        leftovers = [
            task.folder,
            task.project.digests.path,
            task.project.hashes_all,
            *publish.split_files(task.artifact),
            *publish.unfinished(task.artifact),
        ]
        env.Clean(nodes, [env.fs.Entry(str(path)) for path in leftovers])
    return task.targets
