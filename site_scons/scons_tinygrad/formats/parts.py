"""Splitting a pickle into chunks, and reading it back as one stream, in constant memory.

`X.pkl.parts` holds the whole pickle's SHA-256, then one chunk name a line. `X.pkl.chunkmanifest`, openpilot's other
style, holds only the count.
"""

from __future__ import annotations

import contextlib
import io
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import Error
from . import publish
from .artifact import REBUILD
from .files import copy_hashing, sha256_file
from .pinned import Stamp, stamp_of

if TYPE_CHECKING:
    from .manifest import Manifest

DEFAULT_CHUNK_BYTES = 45 << 20
MAX_CHUNKS = 9999
_CHUNKS_AT_ONCE = 4
STYLES = ("parts", "chunkmanifest")


def chunk_names(name: str, count: int, style: str) -> list[str]:
    pattern = "{}.data-{:04d}-of-{:04d}" if style == "parts" else "{}.chunk{:02d}of{:02d}"
    return [pattern.format(name, number, count) for number in range(1, count + 1)]


def _index_lines(manifest: Manifest) -> list[str]:
    if str(manifest.index).endswith(".parts"):
        return [manifest.file.sha256, *(chunk.name for chunk in manifest.chunks)]
    return [str(len(manifest.chunks))]


def split(whole: Path, manifest: Manifest, artifact: Path, chunk_bytes: int, style: str) -> Manifest:
    count = -(-manifest.file.size // chunk_bytes)
    if count > MAX_CHUNKS:
        raise Error(
            f"{artifact}: chunks of {chunk_bytes} bytes would make {count} files, and the limit is {MAX_CHUNKS}. "
            "Raise chunk_bytes or TG_CHUNK_BYTES."
        )
    # A build with nothing to do has no time to import these.
    from concurrent.futures import ThreadPoolExecutor

    from .manifest import Piece

    def cut(number: int, name: str) -> Piece:
        if count == 1:
            shutil.copyfile(whole, folder / name)
            return replace(manifest.file, name=name)
        with whole.open("rb") as source, (folder / name).open("wb") as chunk:
            source.seek(number * chunk_bytes)
            return Piece(name, *copy_hashing(source, chunk, chunk_bytes))

    with publish.publishing(artifact) as folder, ThreadPoolExecutor(_CHUNKS_AT_ONCE) as pool:
        chunks = list(pool.map(cut, range(count), chunk_names(artifact.name, count, style)))
        index = f"{artifact.name}.{style}"
        manifest = replace(manifest, chunks=tuple(chunks), index=index)
        ending = "\n" if style == "parts" else ""
        (folder / index).write_text("\n".join(_index_lines(manifest)) + ending, "utf-8", "surrogateescape")
        manifest.write(folder / artifact.name)
    return manifest


def checked_paths(artifact: Path, manifest: Manifest) -> list[Path]:
    """The files that make up the artifact, each checked against its hash."""
    paths = [publish.locate(artifact, piece.name) for piece in manifest.pieces]
    try:
        if manifest.index:
            index = publish.locate(artifact, manifest.index)
            with index.open(encoding="utf-8-sig", errors="surrogateescape") as file:
                if file.read(MAX_CHUNKS * 300).rstrip().split("\n") != _index_lines(manifest):
                    raise Error(f"{index}: the index does not list the chunks in the manifest. {REBUILD}")
        for path, piece in zip(paths, manifest.pieces):
            if (size := path.stat().st_size) != piece.size:
                raise Error(f"{path}: {_lfs_hint(path)}damaged: it has {size} bytes, not {piece.size}. {REBUILD}")
            if sha256_file(path) != piece.sha256:
                raise Error(f"{path}: damaged: its SHA-256 differs from the manifest's. {REBUILD}")
    except OSError as error:
        raise Error(f"{error.filename}: {error.strerror}. {REBUILD}") from None
    return paths


@contextlib.contextmanager
def checked_throughout(artifact: Path, manifest: Manifest) -> Iterator[list[Path]]:
    """Yields `checked_paths`, and checks them again at the end if one may have been written to since it was hashed."""
    before = _stamps(artifact, manifest)
    yield checked_paths(artifact, manifest)
    if _stamps(artifact, manifest) != before:
        checked_paths(artifact, manifest)


def _stamps(artifact: Path, manifest: Manifest) -> list[Stamp] | None:
    try:
        return [stamp_of(publish.locate(artifact, piece.name)) for piece in manifest.pieces]
    except OSError:
        return None


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return b"version https://git-lfs" in file.read(32)


def refuse_lfs_pointer(path: Path) -> None:
    if _is_lfs_pointer(path):
        raise Error(f"{path}: this is a Git LFS pointer, not the data. Run `git lfs pull`.")


def _lfs_hint(path: Path) -> str:
    return "a Git LFS pointer (run `git lfs pull`), so " if _is_lfs_pointer(path) else ""


class _Concatenation(io.RawIOBase):
    def __init__(self, paths: Sequence[Path]) -> None:
        self._waiting = list(reversed(paths))
        self._current: Any = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not (count := self._current.readinto(buffer)) and self._waiting:
            self._current.close()
            self._current = self._waiting.pop().open("rb", buffering=0)
        return count

    def close(self) -> None:
        self._current.close()
        super().close()


def joined(paths: Sequence[Path]) -> io.BufferedReader:
    return io.BufferedReader(_Concatenation(paths))


def read_into(memory: memoryview, paths: Sequence[Path], start: int) -> None:
    """Fills it from that many bytes into the joined files."""
    for path in paths:
        with path.open("rb") as file:
            size = file.seek(0, io.SEEK_END)
            file.seek(min(start, size))
            memory, start = memory[file.readinto(memory) :], max(start - size, 0)
