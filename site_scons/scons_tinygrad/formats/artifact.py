"""The little of a manifest that a build with nothing to do needs, which has no time to import the rest."""

import enum
from dataclasses import dataclass, field
from pathlib import Path

REBUILD = "Run scons, or copy the artifact again."
MAX_EMBEDDED_BYTES = 7 << 28  # of a library's weights. A program's code must reach all its constants with 32 bits
OPTIONAL_ROLE = "weights"  # the one of an artifact's files that an entry in a cache may lack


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


@dataclass(frozen=True)
class Variant:
    """Tells apart the graphs of an artifact, which has one for each entry and each combination of listed sizes."""

    entry: str = ""
    sizes: tuple[tuple[str, int, int], ...] = ()  # an input, an axis of it that has a list, and its size here
    # State that it shares with other entries. Each is an input, with the output that feeds it:
    reads: dict[str, str] = field(default_factory=dict)  # its own inputs, which other entries feed
    writes: dict[str, str] = field(default_factory=dict)  # other entries' inputs, which it feeds
    hidden: tuple[str, ...] = ()  # the outputs that are only state, and so not among a call's results

    @property
    def label(self) -> str:
        """Returns a name such as `see`, `2x128` or `see:2`. It is empty for an artifact with neither."""
        return ":".join(filter(None, [self.entry, "x".join(str(size) for *_, size in self.sizes)]))


def manifest_path(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + ".json")


def weights_path(library: Path) -> Path:
    """Returns where a library's weights lie, if they are too large to be inside it."""
    return library.with_name(library.name + ".weights")


def artifact_of(path: Path) -> Path:
    """Users name an artifact by its pickle, its index or its manifest."""
    return path.with_suffix("") if path.suffix in (".json", ".parts", ".chunkmanifest") else path
