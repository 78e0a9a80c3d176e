"""Finds an ONNX model's bytes and side files without the onnx package, which is too slow to import in every build."""

import hashlib
import mmap
from pathlib import Path, PurePosixPath
from typing import Any, TypedDict

from ..errors import Error
from . import parts, protobuf
from .files import sha256_stream
from .pinned import Files

# For each protobuf message, the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse"},
}
GRAPH_FIELD, INITIALIZER_FIELD, EXTERNAL_DATA_FIELD = 7, 5, 13
_LARGEST_PLAIN_NODE = 1024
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


def external_path(path: Path, location: str) -> Path:
    """External data lies beside the model or, for a link, beside its target."""
    if PurePosixPath(location).is_absolute() or ".." in PurePosixPath(location).parts:
        raise Error(f"{path}: its external data {location!r} is outside its folder. Export the model again.")
    for folder in (path.resolve().parent, path.parent):
        if (folder / location).is_file():
            parts.refuse_lfs_pointer(folder / location)
            return folder / location
    raise Error(f"{path}: its external data file {location!r} is missing. Put it beside the model.")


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
        digest = sha256_stream(stream)
    with files[0].open("rb") as first:
        data = mmap.mmap(first.fileno(), 0, access=mmap.ACCESS_READ) if len(files) == 1 else Files(path, files, None)
    graph, locations, whole = hashlib.sha256(), set[str](), slice(0, size)
    try:
        if GRAPH_FIELD not in [field.number for field in protobuf.fields(data, whole)]:
            raise ValueError("no graph")
        _walk(data, whole, "model", graph, locations)
    except (ValueError, RecursionError):
        raise Error(f"{path}: truncated, or not an ONNX model. Export or download the model again.") from None
    return {"sha256": digest, "graph": graph.hexdigest(), "external_data": sorted(locations)}


def _walk(data: protobuf.Bytes, message: slice, kind: str, graph: Any, locations: set[str]) -> None:
    for number, value, _ in protobuf.fields(data, message):
        if kind == "tensor":
            inner = protobuf.fields(data, value) if number == EXTERNAL_DATA_FIELD else ()
            entry = {field.number: data[field.value] for field in inner}
            if entry.get(1) == b"location":
                locations.add(str(entry.get(2, b""), "utf-8"))
            elif number == 1:
                graph.update(data[value])
        elif number in _CHILDREN[kind] and not _is_plain_node(data, value, _CHILDREN[kind][number]):
            _walk(data, value, _CHILDREN[kind][number], graph, locations)
        elif kind != "model":
            graph.update(data[value])


def _is_plain_node(data: protobuf.Bytes, message: slice, kind: str) -> bool:
    """Most hold neither weights nor the name of a file, and can be hashed whole."""
    is_small = kind == "node" and message.stop - message.start < _LARGEST_PLAIN_NODE
    return is_small and not any(word in data[message] for word in (b"Constant", b"location"))
