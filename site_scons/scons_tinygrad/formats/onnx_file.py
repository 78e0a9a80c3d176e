"""Finds an ONNX model's bytes and side files without the onnx package, which is too slow to import in every build."""

import hashlib
import mmap
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from ..errors import Error
from . import parts, pinned
from .manifest import Source

# For each protobuf message, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}
_GRAPH_FIELD, _EXTERNAL_DATA_FIELD = 7, 13
MAX_BYTES = 2 << 30  # protobuf's own limit; larger models keep their weights in external data


def chunk_manifest(path: Path) -> Path:
    return path.with_name(path.name + ".chunkmanifest")


def exists(path: Path) -> bool:
    return path.exists() or chunk_manifest(path).exists()


def pieces(path: Path) -> list[Path]:
    """The file itself, or else the chunks that its `.chunkmanifest` counts."""
    if path.is_file():
        return [path]
    index = chunk_manifest(path)
    if not index.is_file():
        cause = "a link to a file that is missing" if path.is_symlink() else "no such file"
        raise Error(f"{path}: {cause}. Put the model there, or mend the path in the build file.")
    with index.open(encoding="utf-8-sig", errors="replace") as file:
        count = file.read(64).strip()
    if not (count.isascii() and count.isdigit() and 1 <= int(count) <= parts.MAX_CHUNKS):
        raise Error(f"{index}: it should hold a chunk count from 1 to {parts.MAX_CHUNKS}. Check it out again.")
    chunks = [path.with_name(name) for name in parts.chunk_names(path.name, int(count), "chunkmanifest")]
    for chunk in chunks:
        if not chunk.is_file():
            raise Error(f"{chunk}: this chunk of {path.name} is missing. Check it out again.")
    return chunks


def read(path: Path) -> bytes:
    return b"".join(piece.read_bytes() for piece in pieces(path))


def external_path(path: Path, location: str) -> Path:
    """External data lies beside the model or, for a link, beside its target."""
    if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
        raise Error(f"{path}: its external data {location!r} is outside its folder. Export the model again.")
    for folder in (path.resolve().parent, path.parent):
        if (folder / location).is_file():
            parts.refuse_lfs_pointer(folder / location)
            return folder / location
    raise Error(f"{path}: its external data file {location!r} is missing. Put it beside the model.")


class ModelFile:
    """Gives only bytes that have the hashes in the job's key, however the files change while a job runs."""

    def __init__(self, path: Path, source: Source | None = None) -> None:
        self.path, self._source = path, source
        self._external: dict[str, bytes] = {}

    def read(self) -> bytes:
        return pinned.checked(self.path, read(self.path), self._source.sha256 if self._source else None)

    def external(self, location: str) -> bytes:
        if location not in self._external:
            path = external_path(self.path, location)
            sha256 = self._source.external_data[location] if self._source else None
            self._external[location] = pinned.checked(path, path.read_bytes(), sha256)
        return self._external[location]


class Scan(TypedDict):
    sha256: str
    graph: str  # the hash of the graph without its weights
    external_data: list[str]  # file names


def scan(path: Path) -> Scan:
    files = pieces(path)
    for file in files:
        parts.refuse_lfs_pointer(file)
    size = sum(file.stat().st_size for file in files)
    if size == 0:
        raise Error(f"{path}: the file is empty. Export or download the model again.")
    if size > MAX_BYTES:
        raise Error(f"{path}: an ONNX file holds at most 2 GiB. Export the model with external data.")
    with parts.joined(files) as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    with files[0].open("rb") as first:
        data = mmap.mmap(first.fileno(), 0, access=mmap.ACCESS_READ) if len(files) == 1 else read(path)
    graph, locations = hashlib.sha256(), set[str]()
    try:
        if _GRAPH_FIELD not in [number for number, _ in _fields(memoryview(data))]:
            raise ValueError("no graph")
        _walk(memoryview(data), "model", graph, locations)
    except (ValueError, IndexError, RecursionError):
        raise Error(f"{path}: truncated, or not an ONNX model. Export or download the model again.") from None
    return {"sha256": digest, "graph": graph.hexdigest(), "external_data": sorted(locations)}


def _walk(message: memoryview, kind: str, graph: Any, locations: set[str]) -> None:
    for number, value in _fields(message):
        if kind == "tensor":
            entry = dict(_fields(value)) if number == _EXTERNAL_DATA_FIELD else {}
            if entry.get(1) == b"location":
                locations.add(str(entry.get(2, b""), "utf-8"))
            elif number == 1:
                graph.update(value)
        elif number in _CHILDREN[kind]:
            _walk(value, _CHILDREN[kind][number], graph, locations)
        elif kind != "model":
            graph.update(value)


def _fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    position = 0
    while position < len(message):
        tag, start = _varint(message, position)
        if tag & 7 == 0:
            position = _varint(message, start)[1]
        elif tag & 7 == 2:
            length, start = _varint(message, start)
            position = start + length
        else:
            position = start + {1: 8, 5: 4}.get(tag & 7, len(message) + 1)
        if position > len(message) or tag >> 3 == 0:
            raise ValueError("not protobuf")
        yield tag >> 3, message[start:position]


def _varint(message: memoryview, position: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (message[position + index] & 0x7F) << 7 * index
        if message[position + index] < 0x80:
            return value, position + index + 1
    raise ValueError("not protobuf")
