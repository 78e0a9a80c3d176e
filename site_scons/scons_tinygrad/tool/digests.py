"""File hashes, remembered between runs by each file's status, as git's index does."""

import contextlib
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..formats import onnx_file
from ..formats.files import read_state, sha256_file, sha256_json, write_json
from ..formats.pinned import Stamp, stamp_of

_FORMAT = 2  # it changes with what a scan gives
_CLOCK_TICK_NS = 20_000_000
_COARSE_TICK_NS = 2_000_000_000


class Digests:
    def __init__(self, path: Path) -> None:
        self.path = path
        stored = read_state(path)
        # A damaged hash would look like any other, and would end up in an artifact's key.
        self._known = stored if stored.pop("checksum", None) == sha256_json([_FORMAT, stored]) else {}
        self._hashed: set[str] = set()  # in this run

    def of(self, file: Path | str) -> str:
        return self._remembered(str(file), [file], lambda: sha256_file(file))

    def under(self, stamp: Stamp, file: str) -> str | None:
        """Returns the hash that is remembered for a file with this status."""
        entry = self._known.get(file)
        return entry[1] if entry and entry[0] == [stamp] else None

    def of_model(self, path: Path) -> onnx_file.Scan:
        return self._remembered(f"onnx:{path}", onnx_file.pieces(path), lambda: onnx_file.scan(path))

    def note(self, file: Path, sha256: str) -> None:
        """Of a file that was hashed as it was made, just now."""
        self._remembered(str(file), [file], lambda: sha256)

    def stamps_behind(self, file: Path, found: str | onnx_file.Scan) -> list[Stamp] | None:
        """Under which `of` or `of_model` gave that."""
        entry = self._known.get(str(file) if isinstance(found, str) else f"onnx:{file}")
        return entry[0] if entry and entry[1] == found else None

    def forget(self, model: Path, *, even_of_this_run: bool) -> None:
        """With its external data. A write through a memory map that is still open may leave a file's status alone."""
        side_files = (onnx_file.external_path(model, name) for name in self.of_model(model)["external_data"])
        for key in (f"onnx:{model}", *map(str, side_files)):
            if even_of_this_run or key not in self._hashed:
                self._known.pop(key, None)

    def _remembered(self, key: str, files: Sequence[Path | str], compute: Callable[[], Any]) -> Any:
        stamp = [stamp_of(file) for file in files]
        entry = self._known.get(key)
        if isinstance(entry, list) and len(entry) == 2 and entry[0] == stamp:
            return entry[1]
        # A second edit within the same tick of the file system's clock would keep the stamp.
        changed = max(change_time for change_time, *_ in stamp)
        wait = changed + (_CLOCK_TICK_NS if changed % 10**7 else _COARSE_TICK_NS) - time.time_ns()
        if wait > _CLOCK_TICK_NS:
            return compute()
        if wait > 0:
            time.sleep(wait / 1e9)
        value = compute()
        self._known[key] = [stamp, value]
        self._hashed.add(key)
        return value

    def save(self) -> None:
        if self._hashed:
            kept = {
                key: entry
                for key, entry in self._known.copy().items()
                if key.startswith("onnx:") or os.path.exists(key)
            }
            with contextlib.suppress(OSError):
                write_json(self.path, kept | {"checksum": sha256_json([_FORMAT, kept])})
