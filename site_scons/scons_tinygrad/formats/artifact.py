"""The little of a manifest that a build with nothing to do needs, which has no time to import the rest."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

REBUILD = "Run scons, or copy the artifact again."


class Kind(enum.StrEnum):
    LIBRARY = "library"
    METADATA = "metadata"
    MODEL = "model"
    THNEED = "thneed"
    WARP = "warp"


class Device(enum.StrEnum):
    """Those of tinygrad's devices that we treat in ways of their own. A profile may name any other."""

    AMD = "AMD"
    CL = "CL"
    CPU = "CPU"
    CUDA = "CUDA"
    NPY = "NPY"
    QCOM = "QCOM"


class Extras(enum.StrEnum):
    """How much of tinygrad's internals built a TinyJit, from the most to none."""

    ALL = "all"
    ARITHMETIC = "arithmetic"  # only our mends to how it computes
    NONE = "none"


@dataclass(frozen=True)
class Source:
    path: str  # from the artifact's folder
    sha256: str
    external_data: dict[str, str] = field(default_factory=dict)


def manifest_path(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + ".json")


def artifact_of(path: Path) -> Path:
    """Users name an artifact by its pickle, its index or its manifest."""
    return path.with_suffix("") if path.suffix in (".json", ".parts", ".chunkmanifest") else path
