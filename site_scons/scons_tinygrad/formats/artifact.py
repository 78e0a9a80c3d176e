"""The little of a manifest that a build with nothing to do needs, which has no time to import the rest."""

from dataclasses import dataclass, field
from pathlib import Path

from .words import Word

REBUILD = "Run scons, or copy the artifact again."
MAX_EMBEDDED_BYTES = 7 << 28  # of a library's weights. A program's code must reach all its constants with 32 bits
OPTIONAL_ROLE = "weights"  # the one of an artifact's files that an entry in a cache may lack


class Kind(Word):
    LIBRARY = "library"
    METADATA = "metadata"
    MODEL = "model"
    THNEED = "thneed"
    WARP = "warp"


class Device(Word):
    """Those of tinygrad's devices that we treat in ways of their own. A profile may name any other."""

    AMD = "AMD"
    CL = "CL"
    CPU = "CPU"
    CUDA = "CUDA"
    NPY = "NPY"
    QCOM = "QCOM"


class Extras(Word):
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
class Dimension:
    """A size that may be any from `low` to `high`. Either each call chooses it, or it belongs to state that grows."""

    name: str
    low: int
    high: int
    sides: tuple[tuple[str, int], ...]  # the inputs that have it, each with its axis
    step: int = 1
    grows: bool = False
    follows: str = ""  # a dimension that grows, whose size a call must give for this one
    is_after_call: bool = False  # that is the size which the call leaves, and not the one which it finds
    # If it grows, its size after a call: a sum of multiples of dimensions, where "" stands for 1. It may be unknown.
    next_size: tuple[tuple[str, int], ...] = ()

    @property
    def sizes(self) -> range:
        return range(self.low, self.high + 1, self.step)


@dataclass(frozen=True)
class Variant:
    """Tells apart the graphs of an artifact, which has one for each entry and each combination of listed sizes."""

    entry: str = ""
    sizes: tuple[tuple[str, int, int], ...] = ()  # an input, an axis of it that has a list, and its size here
    # State that it shares with other entries. Each is an input, with the output that feeds it:
    reads: dict[str, str] = field(default_factory=dict)  # its own inputs, which other entries feed
    writes: dict[str, str] = field(default_factory=dict)  # other entries' inputs, which it feeds
    hidden: tuple[str, ...] = ()  # the outputs that are only state, and so not among a call's results
    dimensions: tuple[Dimension, ...] = ()
    in_place: tuple[str, ...] = ()  # the outputs that only append to the state that they feed, and so share its memory

    @property
    def chosen(self) -> list[Dimension]:
        """Returns the dimensions whose sizes a call chooses."""
        return [dimension for dimension in self.dimensions if not dimension.grows]

    @property
    def spans(self) -> dict[tuple[str, int], range]:
        """Returns the sizes that it takes for each side by which a call chooses it. Ranges come after lists."""
        listed = {(name, axis): range(size, size + 1) for name, axis, size in self.sizes}
        return listed | {own.sides[0]: own.sizes for own in self.chosen}

    @property
    def growing(self) -> list[Dimension]:
        return [dimension for dimension in self.dimensions if dimension.grows]

    @property
    def label(self) -> str:
        """Returns a name such as `see`, `2x128`, `see:2` or `2-256`. It is empty for an artifact with one graph."""
        sizes = [str(size) for *_, size in self.sizes]
        sizes += [
            f"{own.low}-{own.high}" if own.low < own.high else str(own.low) for own in self.chosen if not own.follows
        ]
        return ":".join(filter(None, [self.entry, "x".join(sizes)]))


def manifest_path(artifact: Path) -> Path:
    return artifact.with_name(artifact.name + ".json")


def weights_path(library: Path) -> Path:
    """Returns where a library's weights lie, if they are too large to be inside it."""
    return library.with_name(library.name + ".weights")


def artifact_of(path: Path) -> Path:
    """Users name an artifact by its pickle, its index or its manifest."""
    return path.with_suffix("") if path.suffix in (".json", ".parts", ".chunkmanifest") else path
