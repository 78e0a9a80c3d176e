"""One reproducible tar archive per target, and its atomic installation.

The first member, `bundle.json`, lists the size and hash of every file. The second is its signature, or empty.
"""

import hashlib
import io
import json
import os
import shutil
import tarfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import IO, Any, TypedDict

from ..errors import Error
from . import pinned, signing
from .files import MAX_JSON_BYTES, copy_hashing, plain_name, replacing, sha256_file, sync
from .locks import editing

FORMAT = 1
_LISTING, _SIGNATURE = "bundle.json", "bundle.sig"
_REMEDY = "Copy or build the bundle again. The installed set is unchanged."


class _Entry(TypedDict):
    size: int
    sha256: str


class _Hashing:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.digest = file, hashlib.sha256()

    def read(self, size: int) -> bytes:
        block = self.file.read(size)
        self.digest.update(block)
        return block


def write(
    path: Path, files: Mapping[str, Path], signing_key: Path | None, hash_file: Callable[[Path], str] = sha256_file
) -> None:
    entries = {name: _Entry(size=file.stat().st_size, sha256=hash_file(file)) for name, file in sorted(files.items())}
    listing = json.dumps({"format": FORMAT, "files": entries}, indent=1).encode()
    signature = signing.sign(signing_key, listing) if signing_key else b""
    with replacing(path) as stream, tarfile.open(fileobj=stream, mode="w") as archive:

        def add(name: str, size: int, content: Any) -> None:
            member = tarfile.TarInfo(name)  # no owner and no time, so that the bytes are the same anywhere
            member.size = size
            archive.addfile(member, content)

        add(_LISTING, len(listing), io.BytesIO(listing))
        add(_SIGNATURE, len(signature), io.BytesIO(signature))
        for name, entry in entries.items():
            with files[name].open("rb") as file:
                add(name, os.fstat(file.fileno()).st_size, content := _Hashing(file))
            if content.digest.hexdigest() != entry["sha256"]:
                raise pinned.changed(files[name])


def install(path: Path, folder: Path, trusted_key: Path | None, check: Callable[[Path], None] = lambda _: None) -> Path:
    """Unpack into `folder/releases/`, then switch the link `folder/current` with one rename.

    `check` is given the unpacked files first, and may refuse them.
    """
    releases, current = folder / "releases", folder / "current"
    releases.mkdir(parents=True, exist_ok=True)
    with editing(current):
        unpacking, link = releases / ".unpacking", folder / ".next"
        shutil.rmtree(unpacking, ignore_errors=True)
        try:
            identity = _unpack(path, unpacking, trusted_key)
            check(unpacking)
            previous = current.resolve().name
            # A fresh folder even for the same bundle: installing again must mend a damaged release.
            release = releases / (identity if identity != previous else f"{identity}-again")
            shutil.rmtree(release, ignore_errors=True)
            unpacking.rename(release)
        finally:
            shutil.rmtree(unpacking, ignore_errors=True)
        sync(releases)
        link.unlink(missing_ok=True)
        link.symlink_to(release.relative_to(folder))
        link.replace(current)
        sync(folder)
        # The previous release stays, for the processes that still run from it.
        for old in releases.iterdir():
            if old.name not in (release.name, previous):
                shutil.rmtree(old, ignore_errors=True)
    return current


def _unpack(path: Path, folder: Path, trusted_key: Path | None) -> str:
    try:
        with tarfile.open(path, "r:") as archive:
            listing = _next_member(archive, _LISTING).read(MAX_JSON_BYTES)
            signature = _next_member(archive, _SIGNATURE).read(1024)
            if trusted_key and not signing.is_signed(trusted_key, listing, signature):
                raise Error(f"{path}: unsigned, altered, or not signed for {trusted_key}. {_REMEDY}")
            document = json.loads(listing)
            if document["format"] != FORMAT:
                raise Error(f"{path}: bundle format {document['format']!r} is not {FORMAT}. Upgrade scons-tinygrad.")
            folder.mkdir()
            for name, entry in document["files"].items():
                if not all(plain_name(part) for part in name.split("/")):
                    raise ValueError(f"{name!r} leaves the folder")
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                with (folder / name).open("wb") as file:
                    if copy_hashing(_next_member(archive, name), file, entry["size"])[1] != entry["sha256"]:
                        raise ValueError(f"{name} differs from its hash")
    except (tarfile.TarError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise Error(f"{path}: the bundle is damaged ({error}). {_REMEDY}") from None
    (folder / _LISTING).write_bytes(listing)
    for written in (*folder.rglob("*"), folder):
        sync(written)
    return hashlib.sha256(listing).hexdigest()[:16]


def _next_member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    member = archive.next()
    content = archive.extractfile(member) if member and member.name == name and member.isfile() else None
    if content is None:
        raise ValueError(f"{name} is missing")
    return content
