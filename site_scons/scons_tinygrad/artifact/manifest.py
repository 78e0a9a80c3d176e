"""`X.pkl.json`: everything known about an artifact, readable without running anything."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Error
from . import publish
from .files import plain_name, read_versioned, sha256_json, write_json
from .fingerprint import Fingerprint

FORMAT = 1
REBUILD = "Run scons, or copy the artifact again."


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str = ""
    index_limit: int | None = None  # the model uses the values to index a table with this many rows


@dataclass(frozen=True)
class Piece:
    name: str
    size: int
    sha256: str


@dataclass(frozen=True)
class Source:
    path: str  # from the artifact's folder
    sha256: str
    external_data: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Target:
    device: str
    arch: str
    cpu_features: tuple[str, ...] = ()


@dataclass(frozen=True)
class Manifest:
    kind: str
    name: str
    key: str
    profile: str
    flags: dict[str, str]
    target: Target
    tinygrad: Fingerprint
    compiler: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    file: Piece
    chunks: tuple[Piece, ...] = ()
    index: str | None = None  # the file that lists the chunks
    source: Source | None = None
    checkpoint: str | None = None
    slices: dict[str, list[int | None]] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    warp: dict[str, Any] | None = None
    stats: dict[str, int] = field(default_factory=dict)
    verification: dict[str, Any] = field(default_factory=dict)
    kernels: tuple[dict[str, Any], ...] = ()
    vectors: tuple[dict[str, Any], ...] = ()

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return self.chunks or (self.file,)

    def document(self) -> dict[str, Any]:
        body = {"format": FORMAT, **asdict(self)}
        return {**body, "checksum": sha256_json(body)}

    def write(self, artifact: Path) -> None:
        write_json(path_of(artifact), self.document())


def path_of(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + ".json")


def artifact_of(path: Path) -> Path:
    """Users name an artifact by its pickle, its index or its manifest."""
    return path.with_suffix("") if path.suffix in (".json", ".parts", ".chunkmanifest") else path


def read(artifact: Path) -> Manifest:
    path = publish.locate(artifact, path_of(artifact).name)
    body = read_versioned(path, "manifest", FORMAT, REBUILD)
    if body.pop("checksum", None) != sha256_json(body):
        raise Error(f"{path}: the manifest is damaged or was edited (its checksum differs). {REBUILD}")
    del body["format"]
    try:
        manifest = _from_body(body)
    except (KeyError, TypeError) as error:
        raise Error(f"{path}: this is not a valid manifest ({error}). {REBUILD}") from None
    for name in (*(piece.name for piece in manifest.pieces), manifest.index or "no index"):
        if not plain_name(name):
            raise Error(f"{path}: the file name {name!r} leaves the artifact's folder. {REBUILD}")
    return manifest


def _from_body(body: dict[str, Any]) -> Manifest:
    def tensors(key: str) -> tuple[TensorSpec, ...]:
        return tuple(TensorSpec(**{**item, "shape": tuple(item["shape"])}) for item in body[key])

    nested: dict[str, Any] = {
        "target": Target(**{**body["target"], "cpu_features": tuple(body["target"]["cpu_features"])}),
        "tinygrad": Fingerprint(**body["tinygrad"]),
        "inputs": tensors("inputs"),
        "outputs": tensors("outputs"),
        "file": Piece(**body["file"]),
        "chunks": tuple(Piece(**item) for item in body["chunks"]),
        "source": body["source"] and Source(**body["source"]),
        "kernels": tuple(body["kernels"]),
        "vectors": tuple(body["vectors"]),
    }
    return Manifest(**{**body, **nested})
