"""Brings a Program's file out of an artifact's chunks into memory, by mapping them where that is possible."""

import hashlib
import mmap
import os
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import Error
from ..formats import parts
from ..formats.manifest import Manifest, Piece
from ..program.file import ALIGNMENT
from .binding import ProgramFile, aligned_bytes, map_memory

WORTH_MAPPING = 4 << 20  # bytes. A smaller model's step is too quick to pay for a look at its files
_MOST_MAPPED_CHUNKS = 128  # each keeps a file descriptor
_MAP_FIXED = 0x10


class _Stamp(NamedTuple):
    written: int
    size: int
    changed: int  # which no program can set, as `cp -p` sets the time of writing
    names: int

    def shows_a_write_since(self, old: "_Stamp") -> bool:
        """Replacing a file takes a name from it, which counts as a change, and is too common to hash it for."""
        is_changed = self.changed != old.changed and self.names >= old.names
        return is_changed or (self.written, self.size) != (old.written, old.size)


class MappedChunks:
    """Their pages are the system's cache of the files, which every process shares.

    A build, an install and git replace a file by renaming, which leaves this one as it was. `cp` writes into it.
    """

    def __init__(self, paths: Sequence[Path], pieces: Sequence[Piece]) -> None:
        self._pieces, self._descriptors = pieces, list[int]()
        weakref.finalize(self, _close_all, self._descriptors)
        reserved = mmap.mmap(-1, sum(piece.size for piece in pieces), mmap.MAP_PRIVATE, mmap.PROT_READ)
        self.memory = np.frombuffer(reserved, np.uint8)
        address, flags = self.memory.ctypes.data, mmap.MAP_PRIVATE | _MAP_FIXED | getattr(mmap, "MAP_POPULATE", 0)
        for path, piece in zip(paths, pieces):
            self._descriptors.append(os.open(path, os.O_RDONLY))
            map_memory(address, piece.size, mmap.PROT_READ, flags, self._descriptors[-1])
            address += piece.size
        self._stamps = self._current_stamps()

    def _current_stamps(self) -> list[tuple[int, int, int, int]]:
        statuses = map(os.fstat, self._descriptors)
        return [(status.st_mtime_ns, status.st_size, status.st_ctime_ns, status.st_nlink) for status in statuses]

    def check(self) -> None:
        """Raises an Error if a file has been written to, unless it holds the same bytes as before."""
        if (stamps := self._current_stamps()) == self._stamps:
            return
        for descriptor, piece, old, new in zip(self._descriptors, self._pieces, self._stamps, stamps):
            if _Stamp(*new).shows_a_write_since(_Stamp(*old)) and _hash_of(descriptor) != piece.sha256:
                raise Error(
                    f"{piece.name} was written to while the model was loaded. "
                    "Load it again, and replace such a file with `mv` or `install`, not with `cp`."
                )
        self._stamps = stamps


def _hash_of(descriptor: int) -> str:
    digest, offset = hashlib.sha256(), 0
    while data := os.pread(descriptor, 1 << 20, offset):
        digest.update(data)
        offset += len(data)
    return digest.hexdigest()


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def program_in(
    paths: Sequence[Path], pieces: Sequence[Piece], manifest: Manifest
) -> tuple[ProgramFile, MappedChunks | None]:
    """`manifest` is that of the Program, which may share its chunks with others."""
    assert manifest.program is not None
    start, size = manifest.program
    fill_their_pages = not any(piece.size % mmap.PAGESIZE for piece in pieces[:-1])
    if size >= WORTH_MAPPING and fill_their_pages and start % ALIGNMENT == 0 and len(pieces) <= _MOST_MAPPED_CHUNKS:
        chunks = MappedChunks(paths, pieces)
        return ProgramFile(chunks.memory[start : start + size]), chunks
    memory = aligned_bytes(size)
    parts.read_into(memory.data, paths, start)
    return ProgramFile(memory), None
