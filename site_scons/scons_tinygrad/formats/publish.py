"""Replaces an artifact's files as one step, although there are several and their names are fixed.

The new set is written to `.X.writing/`. Renaming that folder to `.X.ready/` commits it; its files then move into place.
A reader that looks in `.X.ready/` first sees the whole old set or the whole new one, wherever the writer was killed.

The manifest is also the lock. Readers share it, and a writer holds the old one and the new one while the files move.
"""

import contextlib
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from .artifact import weights_path
from .files import sync
from .locks import holding_file


def _ready(artifact: Path) -> Path:
    return artifact.with_name(f".{artifact.name}.ready")


def _writing(artifact: Path) -> Path:
    return artifact.with_name(f".{artifact.name}.writing")


def locate(artifact: Path, name: str) -> Path:
    """Where one of the artifact's files is now. Call it inside `reading`."""
    committed = _ready(artifact) / name
    return committed if committed.exists() else artifact.with_name(name)


def _manifest_name(artifact: Path) -> str:
    return f"{artifact.name}.json"


def reading(artifact: Path) -> contextlib.AbstractContextManager[None]:
    return holding_file(lambda: locate(artifact, _manifest_name(artifact)), "a build", shared=True)


def changing(artifact: Path) -> contextlib.AbstractContextManager[None]:
    return holding_file(lambda: locate(artifact, _manifest_name(artifact)), "a program that loads it", shared=False)


def split_files(artifact: Path) -> list[Path]:
    """The indexes and chunks on disk, of either style."""
    pattern = re.compile(re.escape(artifact.name) + r"\.(data-\d+-of-\d+|chunk\d+of\d+|parts|chunkmanifest)")
    if not artifact.parent.is_dir():
        return []
    return sorted(path for path in artifact.parent.iterdir() if pattern.fullmatch(path.name))


def unfinished(artifact: Path) -> list[Path]:
    return [folder for folder in (_writing(artifact), _ready(artifact)) if folder.exists()]


@contextlib.contextmanager
def publishing(artifact: Path) -> Iterator[Path]:
    """Yields a folder. What the caller puts there becomes the artifact."""
    writing = _writing(artifact)
    shutil.rmtree(writing, ignore_errors=True)
    writing.mkdir(parents=True)
    try:
        yield writing
        written = list(writing.iterdir())
        for path in (*written, writing):
            sync(path)
        with changing(artifact), holding_file(lambda: writing / _manifest_name(artifact), "a build", shared=False):
            _move_into_place(artifact)
            writing.rename(_ready(artifact))
            sync(artifact.parent)
            _move_into_place(artifact)
            # An unsplit pickle from another tool would be loaded in place of our parts.
            for old in (*split_files(artifact), artifact, weights_path(artifact)):
                if writing / old.name not in written:
                    old.unlink(missing_ok=True)
    finally:
        shutil.rmtree(writing, ignore_errors=True)


def _move_into_place(artifact: Path) -> None:
    ready = _ready(artifact)
    if ready.is_dir():
        for path in sorted(ready.iterdir()):
            path.replace(artifact.with_name(path.name))
        ready.rmdir()
