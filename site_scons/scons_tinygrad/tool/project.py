"""What the jobs of one scons run share."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..cache import folder as cache_folder
from ..formats import fingerprint
from ..formats.files import sha256_json
from ..formats.locks import locked
from ..formats.pinned import Stamp, stamp_of
from .digests import Digests

PACKAGE = Path(__file__).parent.parent
_FOLDER = "build/tinygrad"
_COMPILING = ("cpu/clang.py", "gpu/compilers.py", "compiling.py", "../compiler/codegen/types.h")
_SHAPES_NO_ARTIFACT = ("tool", "cli", "__pycache__")


class Project:
    def __init__(self, top: Path, *, writes: bool, cleans: bool, silent: bool, is_interactive: bool) -> None:
        self.top, self.folder, self.silent = top, top / _FOLDER, silent
        self.digests = Digests(self.folder / "digests.json")
        self.started = time.time()
        self.cache_limits: dict[Path, int] = {}  # of the caches that grew
        self.has_report, self.is_interactive = False, is_interactive
        self.tools: dict[str, Any] = {}  # that recipes have found
        self._code_stamps: dict[str, Stamp] = {}
        self._said: set[str] = set()
        self._output = threading.Lock()
        if cleans:
            atexit.register(self._remove_empty_folders)
        elif writes:
            atexit.register(self._finish)

    @property
    def hashes_all(self) -> Path:
        """This file exists once a tinygrad has imported one that the digest would leave out."""
        return self.folder / "hash-all-of-tinygrad"

    def hide_from_git(self) -> None:
        """Moves the files that are no products to where `git add -f .` does not take them, as a release script's does.

        That ignores every .gitignore, but no git adds a path with `.git` in it. The folder is no repository.
        """
        if self.folder.name != ".git":
            self.folder /= ".git"
            self.digests = Digests(self.folder / "digests.json")

    def forget(self) -> None:
        """Between two builds of one `scons --interactive`, tinygrad or a compiler may have changed."""
        self.tools, self._code_stamps = {}, {}
        self.tinygrad_files.cache_clear()

    def say(self, line: str) -> None:
        if not self.silent:
            with self._output:
                print(f"{line}\n", end="", flush=True)  # one write, or SCons's own lines land inside it

    def say_once(self, line: str, topic: str | None = None) -> None:
        with self._output:
            if (topic or line) not in self._said:
                self._said.add(topic or line)
                print(f"scons-tinygrad: {line}", file=sys.stderr if topic else sys.stdout, flush=True)

    def relative(self, path: Path | str) -> str:
        return "." if str(path) == str(self.top) else str(path).removeprefix(os.path.join(self.top, ""))

    @functools.cache  # noqa: B019 - a project lives as long as the process
    def tinygrad_files(self, package: Path, scope: str) -> dict[str, str]:
        return fingerprint.file_hashes(package, scope, self._hash_code)

    @functools.cached_property
    def own_code(self) -> str:
        hashes: dict[str, str] = {}
        for folder, subfolders, names in os.walk(PACKAGE):
            subfolders[:] = [name for name in subfolders if name not in _SHAPES_NO_ARTIFACT]
            files = (
                f"{folder}/{name}" for name in names if name.endswith((".py", ".c", ".cl", ".h")) and name[0] != "."
            )
            hashes |= {file.removeprefix(f"{PACKAGE}/"): self._hash_code(file) for file in files}
        return sha256_json(hashes)

    @functools.cached_property
    def compiling_code(self) -> str:
        """What stands between the text of one of our kernels and its machine code."""
        folder = PACKAGE / "backends"
        headers = [
            f"gpu/{name}" for name in sorted(os.listdir(folder / "gpu")) if name.endswith(".h") and name[0] != "."
        ]
        return sha256_json([self._hash_code(f"{folder}/{name}") for name in (*_COMPILING, *headers)])

    def _hash_code(self, file: str) -> str:
        """There are hundreds, and pathlib would take longer than all else in a build with nothing to do."""
        stamp = stamp_of(file)
        self._code_stamps.setdefault(file, stamp)
        return self.digests.under(stamp, file) or self.digests.of(file)

    def touched_code(self) -> Path | None:
        """A file of ours or tinygrad's that was written after it was hashed, even if it has since been put back."""
        stamps = self._code_stamps.copy().items()
        return next((Path(file) for file, stamp in stamps if not os.path.exists(file) or stamp_of(file) != stamp), None)

    def _finish(self) -> None:
        self.digests.save()
        for folder, size in self.cache_limits.items():
            cache_folder.prune(folder, size)

    def _remove_empty_folders(self) -> None:
        ours = self.top / _FOLDER
        for folder in (*(folder for folder, _, _ in os.walk(ours, topdown=False)), str(ours.parent)):
            with contextlib.suppress(OSError):
                os.rmdir(folder)


def _in_turn(folder: Path, write: Callable[[], None]) -> None:
    """Two runs that wait for one target end together, and would both rename SCons's one temporary file."""
    with locked(folder) if folder.is_dir() else contextlib.nullcontext():
        write()


@functools.cache
def _of_top(top: str) -> Project:
    import SCons.SConsign
    from SCons.Script import GetOption

    writes = not (GetOption("no_exec") or GetOption("question") or GetOption("help"))
    project = Project(
        Path(top),
        writes=writes,
        cleans=bool(writes and GetOption("clean")),
        silent=bool(GetOption("silent")),
        is_interactive=bool(GetOption("interactive")),
    )
    SCons.SConsign.write = functools.partial(_in_turn, project.folder, SCons.SConsign.write)
    return project


def of(env: Any) -> Project:
    return _of_top(env.fs.Top.abspath)
