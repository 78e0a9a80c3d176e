"""Hashing and durable writes."""

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, BinaryIO

from ..errors import Error

BLOCK_BYTES = 256 << 10
MAX_JSON_BYTES = 64 << 20


def sha256_file(path: Path | str) -> str:
    with open(path, "rb", buffering=0) as file:
        return sha256_stream(file)


def sha256_stream(stream: IO[bytes]) -> str:
    digest = hashlib.sha256()  # Python 3.10 has no `file_digest`
    while block := stream.read(BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


def sha256_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def copy_hashing(source: IO[bytes], destination: IO[bytes], limit: int) -> tuple[int, str]:
    """Copy at most `limit` bytes. Returns their count and SHA-256."""
    digest, size = hashlib.sha256(), 0
    while block := source.read(min(BLOCK_BYTES, limit - size)):
        destination.write(block)
        digest.update(block)
        size += len(block)
    return size, digest.hexdigest()


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{os.urandom(4).hex()}.tmp")
    try:
        with temporary.open("wb") as file:
            yield file
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: object) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_state(path: Path) -> dict[str, Any]:
    """Bookkeeping of ours, whose loss costs only time."""
    try:
        state = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return state if isinstance(state, dict) else {}


def read_versioned(path: Path, what: str, version: int, remedy: str) -> dict[str, Any]:
    """One of our JSON formats."""
    try:
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ValueError(f"it is over {MAX_JSON_BYTES >> 20} MiB")
        document = json.loads(path.read_bytes())
        found = document["format"]
        if type(found) is not int:
            raise ValueError(f"its format is {found!r}, not a whole number")
    except OSError as error:
        raise Error(f"{path}: cannot read the {what} ({error.strerror}). {remedy}") from None
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise Error(f"{path}: this is not a valid {what} ({error}). {remedy}") from None
    if not 1 <= found <= version:
        raise Error(
            f"{path}: the {what} has format {found!r}, and this scons-tinygrad reads up to format {version}. "
            "Upgrade scons-tinygrad."
        )
    return document


def plain_name(name: object) -> bool:
    """Whether a name stays inside the folder that it is joined to."""
    return isinstance(name, str) and name not in ("", ".", "..") and not {"/", "\0"} & set(name)
