"""Reading a source as it was when its hash went into a job's key.

Hashing the file again afterwards is not enough: it may have been replaced and put back in between.
"""

import hashlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ..errors import Error

ITSELF = ""  # the location of the weights that are left in the model's own file

Stamp = list[int]
_READ_AHEAD_BYTES = 16 << 10  # a parser asks for a few bytes at a time


class Pin(NamedTuple):
    sha256: str
    stamps: list[Stamp] | None  # that its files had then. None if they were too new to show a further edit


def stamp_of(file: Path | str | int) -> Stamp:
    """No program can set the change time, so an edit that restores the size and date is seen too."""
    status = os.stat(file)
    return [status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino]


class Files:
    """Files that are sliced as one. Unless their stamps vouch for them, they are read whole and hashed."""

    def __init__(self, name: Path, files: Sequence[Path], pin: Pin | None) -> None:
        self._name, self._files, self._pin = name, files, pin
        self._stamps, self._whole = [stamp_of(file) for file in files], b""
        self._sizes = [size for _, _, size, _ in self._stamps]
        self.size = sum(self._sizes)
        self._ahead_start, self._ahead = 0, b""
        if pin and pin.stamps != self._stamps:
            self._read_whole()

    def __getitem__(self, span: slice) -> bytes:
        if span.stop - span.start > _READ_AHEAD_BYTES:
            return self._read(span)
        if not self._ahead_start <= span.start <= span.stop <= self._ahead_start + len(self._ahead):
            self._ahead_start, self._ahead = span.start, self._read(slice(span.start, span.start + _READ_AHEAD_BYTES))
        return self._ahead[span.start - self._ahead_start : span.stop - self._ahead_start]

    def _read(self, span: slice) -> bytes:
        found, first = [], 0
        for path, stamp, size in () if self._whole else zip(self._files, self._stamps, self._sizes):
            start, stop = max(span.start - first, 0), min(span.stop - first, size)
            first += size
            if start < stop:
                with path.open("rb") as file:
                    file.seek(start)
                    found.append(file.read(stop - start))
                    if self._pin and stamp_of(file.fileno()) != stamp:
                        self._read_whole()
                        break
        return self._whole[span] if self._whole else b"".join(found)

    def _read_whole(self) -> None:
        data = b"".join(file.read_bytes() for file in self._files)
        self._whole, self.size = checked(self._name, data, self._pin.sha256 if self._pin else None), len(data)


def checked(path: Path, data: bytes, sha256: str | None) -> bytes:
    if sha256 is not None and hashlib.sha256(data).hexdigest() != sha256:
        raise changed(path)
    return data


def changed(path: Path) -> Error:
    return Error(f"{path} changed during the compile. Run scons again.")
