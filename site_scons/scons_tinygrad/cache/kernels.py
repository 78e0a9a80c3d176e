"""Compiled kernels, kept between builds. A file is its own SHA-256 and then its data, so damage reads as a miss."""

import contextlib
import hashlib
from pathlib import Path

from ..formats.files import replacing
from . import folder as cache_folder

_HASH_BYTES = 32


class KernelCache:
    def __init__(self, folder: Path | None, salt: str) -> None:
        self.folder, self.salt = folder, salt
        self.hits = self.misses = 0

    def _name(self, key: str) -> str:
        return hashlib.sha256(f"{self.salt}\0{key}".encode()).hexdigest()

    def _seal(self, key: str, data: bytes) -> bytes:
        return hashlib.sha256(self._name(key).encode() + data).digest()

    def get(self, key: str) -> bytes | None:
        if self.folder:
            path = self.folder / "kernels" / self._name(key)
            with contextlib.suppress(OSError):
                stored = path.read_bytes()
                if stored[:_HASH_BYTES] == self._seal(key, stored[_HASH_BYTES:]):
                    cache_folder.touch(path)
                    self.hits += 1
                    return stored[_HASH_BYTES:]
        return None

    def put(self, key: str, data: bytes) -> None:
        self.misses += 1
        if self.folder:
            with contextlib.suppress(OSError), replacing(self.folder / "kernels" / self._name(key)) as file:
                file.write(self._seal(key, data) + data)
