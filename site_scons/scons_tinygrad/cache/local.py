"""Finished artifacts, kept inside SCons's CacheDir. SCons's own entries are never checked, so we keep ours apart."""

import contextlib
from collections.abc import Mapping
from pathlib import Path

from ..formats.artifact import OPTIONAL_ROLE
from ..formats.files import copy_hashing, read_state, replacing, sha256_json, write_json
from . import folder as cache_folder

FORMAT = 1


def fetch(folder: Path, key: str, files: Mapping[str, Path]) -> bool:
    """Raises ValueError for a damaged entry, which the next `store` replaces."""
    entry = folder / "ac" / key
    if not entry.exists():
        return False
    document = read_state(entry)
    if document.get("checksum") != sha256_json([FORMAT, key, document.get("files")]):
        raise ValueError("its entry is damaged")
    for role, destination in files.items():
        if role == OPTIONAL_ROLE and role not in document["files"]:
            continue
        size, digest = document["files"][role]
        blob = folder / "cas" / digest
        try:
            source = blob.open("rb")
        except OSError:
            return False  # pruned
        with source, destination.open("wb") as file:
            if copy_hashing(source, file, size + 1) != (size, digest):
                raise ValueError("its content is damaged")
        cache_folder.touch(blob)
    cache_folder.touch(entry)
    return True


def store(folder: Path, key: str, files: Mapping[str, Path], digests: Mapping[str, str]) -> None:
    with contextlib.suppress(OSError):
        listing = {}
        for role, path in files.items():
            with path.open("rb") as source, replacing(folder / "cas" / digests[role]) as file:
                listing[role] = list(copy_hashing(source, file, path.stat().st_size))
        write_json(
            folder / "ac" / key, {"format": FORMAT, "files": listing, "checksum": sha256_json([FORMAT, key, listing])}
        )
