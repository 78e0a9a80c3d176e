"""A build task that decides for itself whether it is current, from a record of its recipe and of the files it wrote."""

import contextlib
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple, NotRequired, TypedDict, cast

from ..errors import Error
from ..formats import publish
from ..formats.events import Measurements
from ..formats.files import read_state, write_json
from ..formats.locks import locked
from . import settings
from .project import Project
from .quiet import Presence

PROGRESS_SECONDS = 10
Origin = Literal["compiled", "local", "remote"]


class BuildEvent(Measurements, total=False):
    """A task's last run, for the report. The floats are times, in seconds since the epoch."""

    run: float  # when that scons started
    start: float
    end: float
    reason: str
    origin: Origin
    admitted: float
    released: float
    gpu_locked: float
    gpu_unlocked: float


class Record(TypedDict):
    recipe: dict[str, Any]
    files: dict[str, str]  # hashes by name
    event: NotRequired[BuildEvent]


class Built(NamedTuple):
    files: list[Path]
    recipe: dict[str, Any] | None = None  # if not the one that the task has afterwards


class Skipped(Exception):
    """A task has no files now, and that is no failure."""


class BuildTask:
    """SCons checks neither a target's content nor files that were not declared, and chunks are both."""

    verb = ""
    record_name = ""
    command_string = ""  # the construction variable that replaces the printed line
    presence: Presence  # while it builds

    def __init__(self, project: Project, env: Any, artifact: Path, folder: Path) -> None:
        self.project, self.env, self.artifact, self.folder = project, env, artifact, folder
        self.label = project.relative(artifact)
        self._lock_folder = settings.read(env).lock_folder  # now, since a relative path starts at the SConscript
        self.event: BuildEvent = {}
        self._is_stale: bool | None = None
        self.targets: list[Any] = []
        self.sources: list[Any] = []
        self.made_from: list[BuildTask] = []  # whose files are only kept for this task
        self.name = self.label  # its path in the project, the same in every variant

    def tinygrad_folder(self) -> Path | None:
        """Of the tinygrad that its files need."""
        return self.made_from[0].tinygrad_folder() if self.made_from else None

    def recipe_parts(self) -> dict[str, Any]:
        raise NotImplementedError

    def explain(self, record: Record) -> str:
        raise NotImplementedError

    def build(self, reason: str) -> Built:
        raise NotImplementedError

    def record(self) -> Record | None:
        record = read_state(self.folder / self.record_name)
        return cast(Record, record) if all(isinstance(record.get(key), dict) for key in ("recipe", "files")) else None

    def reason(self) -> str | None:
        """Why it must run; None if it is current."""
        record, parts = self.record(), self.recipe_parts()
        if record is None:
            return "first build"
        if record["recipe"] != parts:
            return self.explain(record)
        for name, digest in record["files"].items():
            try:
                if self.project.digests.of(self.artifact.with_name(name)) != digest:
                    return f"{name} was changed or damaged"
            except OSError:
                return f"{name} is missing"
        return "the last build was interrupted" if publish.unfinished(self.artifact) else None

    def forget(self) -> None:
        """What it has learnt of the files."""
        self._is_stale = None
        self.project.forget()

    def is_stale(self) -> bool:
        """SCons asks twice for each target, and only once the sources are built."""
        if self.project.is_interactive:
            self.forget()
        if self._is_stale is None:
            try:
                with self.showing_progress("hashing its files"):
                    self._is_stale = self.reason() is not None
            except (Error, OSError):
                self._is_stale = True  # `run` meets the same fault, and can report it
        return self._is_stale

    def run(self) -> None:
        if self.project.is_interactive:
            self.forget()
        self.folder.mkdir(parents=True, exist_ok=True)
        # Another scons may be on the same target. It has done the work by the time that this lock is ours.
        with locked(self.folder / "lock", "another scons"):
            if reason := self.reason():
                self.event = {"run": self.project.started, "start": time.time(), "reason": reason}
                try:
                    with Presence(self._lock_folder) as self.presence:
                        write_json(self.folder / self.record_name, self._record_of(self.build(reason)))
                except Skipped:
                    (self.folder / self.record_name).unlink(missing_ok=True)

    def _record_of(self, built: Built) -> Record:
        files = {path.name: self.project.digests.of(path) for path in built.files}
        self.event["end"] = time.time()
        return Record(recipe=built.recipe or self.recipe_parts(), files=files, event=self.event)

    def announce(self, verb: str, reason: str) -> None:
        self.project.say(self.line(verb, reason))

    def line(self, verb: str, reason: str) -> str:
        if self.env.get(self.command_string):
            return self.env.subst(f"${self.command_string}", target=self.targets, source=self.sources)
        return f"{verb} {self.label}: {reason}"

    @contextlib.contextmanager
    def showing_progress(self, activity: str) -> Iterator[None]:
        """Prints a line now and then while this process hashes or copies files, which may have many gigabytes."""
        ended, started = threading.Event(), time.monotonic()

        def report() -> None:
            while not ended.wait(PROGRESS_SECONDS):
                self.project.say(f"  {self.name}: {activity}, {time.monotonic() - started:.0f} s")

        threading.Thread(target=report, daemon=True).start()
        try:
            yield
        finally:
            ended.set()

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        folder = self.folder / "scratch"
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
