"""`X.pkl.json`: everything known about an artifact, readable without running anything."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from ..errors import Error
from . import publish
from .artifact import REBUILD, Dimension, Extras, Source, Variant, manifest_path
from .deadline import Deadline
from .files import plain_name, read_versioned, sha256_file, sha256_json, write_json
from .fingerprint import Fingerprint
from .images import Image
from .onnx_cut import Cut
from .precision import Halves, halves_on
from .quantisation import Quantisation
from .verification import Vector, Verification
from .words import Word

Item = TypeVar("Item")

FORMAT = 2
# Two more outputs of the pickle, if the model needs them. The loader reads them, and shows its caller neither.
LENGTHS, CHECKS = "scons-tinygrad/lengths", "scons-tinygrad/checks"
# The state of a model's random operators, which is its seed and the count of its calls, and the output that feeds it.
GENERATOR, NEXT_GENERATOR = "scons-tinygrad/generator", "scons-tinygrad/next_generator"
# An input that the loader fills, with the size of each dimension that a call chooses.
SIZES = "scons-tinygrad/sizes"
MAX_ITERATIONS = 1 << 16  # of a loop, with those of the loops inside it


def counter_of(dimension: str) -> tuple[str, str]:
    """Returns the names of the state that holds the size of a dimension that grows, and of the output that feeds it."""
    return f"scons-tinygrad/size of {dimension}", f"scons-tinygrad/next size of {dimension}"


@dataclass(frozen=True)
class TensorSpec:
    name: str
    shape: tuple[int, ...]
    dtype: str
    device: str = ""
    index_limit: int | None = None  # the model uses the values to index a table with this many rows
    # If the data decides some of its sizes, `shape` is the most. For each axis, the place of its size in LENGTHS.
    lengths: tuple[int | None, ...] = ()
    image: Image | None = None  # if it is a camera's frame, what the model is given in its place
    # The axes whose sizes follow from the call's dimensions. The caller's array has no padding along these.
    varying: tuple[int, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Trouble(Word):
    CAPACITY = "capacity"  # it finds more rows than there is room for
    LENGTH = "length"  # the data asks it for a length that there is no room for
    SHAPE = "shape"  # the data gives it a size other than the one that it was built for
    INDEX = "index"  # the data gives it an index beyond its tensor
    ITERATIONS = "iterations"  # it is a loop, and has not ended by its bound
    FULL = "full"  # it is state that grows, and has no room for what the call adds
    SIDE = "side"  # it is an input, and is not as long as the state


@dataclass(frozen=True)
class Check:
    """An element of CHECKS, which is true if a node's result is not the model's."""

    name: str  # of the node, or of the state or the input that is at fault
    trouble: str
    capacity: int | None = None

    @property
    def complaint(self) -> str:
        if self.trouble == Trouble.CAPACITY:
            return f"node {self.name!r} finds more than {self.capacity} rows. Build the model with a larger `capacity`."
        if self.trouble == Trouble.LENGTH:
            return f"node {self.name!r} gets a length over {self.capacity}. Build the model with a larger `capacity`."
        if self.trouble == Trouble.FULL:
            return (
                f"state {self.name!r} is full: this call would take it past its size of {self.capacity}. "
                "Reset the model, or give it a longer range in `shapes`."
            )
        if self.trouble == Trouble.SIDE:
            return (
                f"input {self.name!r} is not as long as the state that it describes. "
                "Make it cover all the calls since the last reset, and this one too if that adds to the state."
            )
        if self.trouble == Trouble.ITERATIONS:
            return (
                f"node {self.name!r} has not ended after {self.capacity} iterations. "
                "Check its inputs, or export the loop with a count."
            )
        if self.trouble == Trouble.INDEX:
            return (
                f"node {self.name!r} is given an index beyond its tensor. "
                "Check the inputs that it is computed from or, if a cache is full, reset the state."
            )
        return f"these inputs give node {self.name!r} a size that it cannot have. Check the offsets and counts in them."


@dataclass(frozen=True)
class Interface:
    """An artifact as its callers see it."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    state: Mapping[str, str]  # an input, and the output that feeds it
    checks: tuple[Check, ...] = ()
    variant: Variant = field(default_factory=Variant)

    @property
    def state_inputs(self) -> dict[str, str]:
        """Returns its inputs that are state, each with the output that feeds it here or in another entry."""
        return {**self.state, **self.variant.reads}

    @property
    def feeds(self) -> dict[str, str]:
        """Returns the state that it writes, whichever entries read it, each with its own output."""
        return {**self.state, **self.variant.writes}

    @property
    def images(self) -> dict[str, Image]:
        return {spec.name: spec.image for spec in self.inputs if spec.image}

    @property
    def checks_only_indices(self) -> bool:
        """Then its pickle keeps CHECKS out of what it returns, which has the same form as with no checks."""
        return bool(self.checks) and all(check.trouble == Trouble.INDEX for check in self.checks)

    def without_empty(self) -> "Interface":
        """As its pickle has it. tinygrad has no buffers of no size."""
        inputs, outputs = (tuple(spec for spec in side if spec.size) for side in (self.inputs, self.outputs))
        state = {spec.name: self.state[spec.name] for spec in inputs if spec.name in self.state}
        reads = {spec.name: self.variant.reads[spec.name] for spec in inputs if spec.name in self.variant.reads}
        names = {spec.name for spec in outputs}
        writes = {name: output for name, output in self.variant.writes.items() if output in names}
        return Interface(inputs, outputs, state, self.checks, replace(self.variant, reads=reads, writes=writes))


@dataclass(frozen=True)
class KernelRecord:
    name: str
    id: str | None = None  # in the tuning record
    nodes: tuple[str, ...] = ()  # of the ONNX model, which it came from
    flops: int = 0
    traffic: int = 0  # the bytes of its operands
    loop: tuple[int, ...] = ()  # if it ends a loop's body: how many kernels that has, and how many times it runs
    has_condition: bool = False  # that loop may end sooner


@dataclass(frozen=True)
class Layer:
    """Where a tensor of the ONNX model lies when a kernel has just run for the last time."""

    name: str
    kernel: int
    operand: int
    shift: int  # from the start of that operand. Like the strides, it counts elements
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    addend: int = 0  # of quantised levels that are stored without their zero point, or with the other sign


def run_order(loops: Sequence[Sequence[int]]) -> list[int]:
    """The kernels' numbers, as they run. It is given each one's `loop`."""
    order, starts = list[int](), []
    for number, loop in enumerate(loops):
        starts.append(len(order))
        order.append(number)
        if loop:
            order += order[starts[number + 1 - loop[0]] :] * (loop[1] - 1)
    return order


def first_runs(kernels: Sequence[KernelRecord], launches: Sequence[Item]) -> list[Item]:
    """One for each kernel, of the launches of a pickle that has its loops written out."""
    if not any(kernel.loop for kernel in kernels):
        return list(launches)
    firsts: dict[int, Item] = {}
    for number, launch in zip(run_order([kernel.loop for kernel in kernels]), launches):
        firsts.setdefault(number, launch)
    return list(firsts.values())


@dataclass(frozen=True)
class Piece:
    name: str
    size: int
    sha256: str

    @staticmethod
    def of(path: Path) -> "Piece":
        return Piece(path.name, path.stat().st_size, sha256_file(path))


@dataclass(frozen=True)
class Target:
    device: str
    arch: str
    cpu_features: tuple[str, ...] = ()
    platform: str = ""  # of a library, such as arm64-linux


@dataclass(frozen=True)
class Manifest:
    kind: str
    name: str
    key: str
    profile: str
    flags: dict[str, str]
    target: Target
    tinygrad: Fingerprint | None  # a Program needs none, in a pickle or a library
    compiler: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    file: Piece
    chunks: tuple[Piece, ...] = ()
    index: str | None = None  # the file that lists the chunks
    weights: Piece | None = None  # of a library that does not hold them
    source: Source | None = None
    checkpoint: str | None = None
    slices: dict[str, list[int | None]] = field(default_factory=dict)
    state: dict[str, str] = field(default_factory=dict)
    warp: dict[str, Any] | None = None
    stats: dict[str, int] = field(default_factory=dict)
    verification: Verification = field(default_factory=Verification)
    kernels: tuple[KernelRecord, ...] = ()
    program: tuple[int, int] | None = None  # the place and the size of a Program's file in the pickle
    extras: Extras | None = None  # of a TinyJit. Format 1 does not say
    has_tinygrads_container: bool = False  # the checkout of tinygrad wrote the file, and only that can read it
    precision: str | None = None  # as the build file asked
    quantisation: Quantisation = field(default_factory=Quantisation)
    deadline: Deadline | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # the ONNX model's properties
    # The build file's `outputs`, `constants` and `capacity`:
    chosen_outputs: tuple[str, ...] = ()
    constants: dict[str, Any] = field(default_factory=dict)
    capacity: int | None = None
    pinned_shapes: dict[str, list[int]] = field(default_factory=dict)  # those of the constants that `shapes` gave
    checks: tuple[Check, ...] = ()
    layers: tuple[Layer, ...] = ()  # in the order of the graph
    role: str | None = None  # for one of openpilot's daemons. It decides what holds the JIT, and how that is called
    warps: dict[str, dict[str, Any]] = field(default_factory=dict)  # the manifests of those in the file, by camera
    vectors: tuple[Vector, ...] = ()
    variant: Variant = field(default_factory=Variant)  # that all the above describes
    others: tuple["Manifest", ...] = ()  # the further variants. What they say of the file is not kept up to date

    @property
    def variants(self) -> list["Manifest"]:
        if not self.others:
            return [self]
        of_the_file = {key: getattr(self, key) for key in ("file", "chunks", "index", "weights", "program", "profile")}
        return [replace(own, others=(), **of_the_file) for own in (self, *self.others)]

    @staticmethod
    def joined(variants: Sequence["Manifest"]) -> "Manifest":
        return replace(variants[0], others=tuple(variants[1:]))

    @property
    def interface(self) -> Interface:
        return Interface(self.inputs, self.outputs, self.state, self.checks, self.variant)

    @property
    def halves(self) -> Halves:
        return halves_on(self.target.device, self.flags, self.precision, has_own_kernels=self.tinygrad is None)

    @property
    def cut(self) -> Cut:
        shapes = {name: tuple(shape) for name, shape in self.pinned_shapes.items()}
        return Cut(tuple(self.chosen_outputs), self.constants, shapes, self.capacity, self.interface.images)

    @property
    def pieces(self) -> tuple[Piece, ...]:
        return (self.file, self.weights) if self.weights else self.chunks or (self.file,)

    def of_warp(self, camera: str) -> "Manifest":
        return _from_body(self.warps[camera])

    @property
    def is_called_by_keyword(self) -> bool:
        return self.warp is None or self.warp.get("form") is not None

    def document(self) -> dict[str, Any]:
        return {"format": FORMAT, **_encoded(self)}

    def write(self, artifact: Path) -> None:
        _write(artifact, self.document())


def _write(artifact: Path, body: dict[str, Any]) -> None:
    write_json(manifest_path(artifact), {**body, "checksum": sha256_json(body)})


@functools.cache
def _keys_of(kind: Any) -> list[str]:
    return [item.name for item in fields(kind)]


def _encoded(value: Any) -> Any:
    if isinstance(value, str | int):
        return value
    if is_dataclass(value):
        return {key: _encoded(getattr(value, key)) for key in _keys_of(value.__class__)}
    return tuple(map(_encoded, value)) if isinstance(value, tuple) and value and is_dataclass(value[0]) else value


def buffer_numbers(key: str) -> range:
    """Each TinyJit numbers its buffers from a place of its own, far from any that a process counts up to."""
    first = (int(key[:9], 16) + 1 << 24) + (1 << 60)
    return range(first, first + (1 << 24))


def _checked_body(path: Path) -> dict[str, Any]:
    body = read_versioned(path, "manifest", FORMAT, REBUILD)
    if body.pop("checksum", None) != sha256_json(body):
        raise Error(f"{path}: the manifest is damaged or was edited (its checksum differs). {REBUILD}")
    return body


def note_checked_on_target(artifact: Path) -> None:
    """All else stays as it is, with its format and any keys that we do not know."""
    body = _checked_body(manifest_path(artifact))
    for variant in (body, *body.get("others", ())):
        variant["verification"]["checked_on_target"] = True
    _write(artifact, body)


def read(artifact: Path) -> Manifest:
    body = _checked_body(path := publish.locate(artifact, manifest_path(artifact).name))
    try:
        manifest = _from_body(body)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise Error(f"{path}: this is not a valid manifest ({error}). {REBUILD}") from None
    for name in (*(piece.name for piece in manifest.pieces), manifest.index or "no index"):
        if not plain_name(name):
            raise Error(f"{path}: the file name {name!r} leaves the artifact's folder. {REBUILD}")
    return manifest


def _decoded(kind: Any, stored: dict[str, Any], /, **converted: Any) -> Any:
    known = _keys_of(kind)
    return kind(**{key: value for key, value in stored.items() if key in known} | converted)


def _with_image(spec: dict[str, Any]) -> dict[str, Any]:
    return spec | {"image": Image.from_record(spec["image"])} if spec.get("image") else spec


def _from_body(body: dict[str, Any]) -> Manifest:
    def records(kind: Any, items: Sequence[dict[str, Any]]) -> tuple[Any, ...]:
        return tuple(
            _decoded(kind, {key: tuple(value) if isinstance(value, list) else value for key, value in item.items()})
            for item in items
        )

    return _decoded(
        Manifest,
        body,
        target=_decoded(Target, body["target"], cpu_features=tuple(body["target"]["cpu_features"])),
        tinygrad=body["tinygrad"] and _decoded(Fingerprint, body["tinygrad"]),
        inputs=records(TensorSpec, [_with_image(item) for item in body["inputs"]]),
        outputs=records(TensorSpec, body["outputs"]),
        file=_decoded(Piece, body["file"]),
        chunks=records(Piece, body["chunks"]),
        weights=body.get("weights") and _decoded(Piece, body["weights"]),
        source=body["source"] and _decoded(Source, body["source"]),
        kernels=records(KernelRecord, body["kernels"]),
        checks=records(Check, body.get("checks", ())),
        layers=records(Layer, body.get("layers", ())),
        vectors=tuple(body["vectors"]),
        chosen_outputs=tuple(body.get("chosen_outputs", ())),
        program=body.get("program") and tuple(body["program"]),
        deadline=body.get("deadline") and _decoded(Deadline, body["deadline"]),
        extras=body.get("extras") and Extras(body["extras"]),
        variant=_variant_from(body.get("variant", {})),
        others=tuple(map(_from_body, body.get("others", ()))),
    )


def _variant_from(stored: dict[str, Any]) -> Variant:
    sizes, hidden = tuple(map(tuple, stored.get("sizes", ()))), tuple(stored.get("hidden", ()))
    dimensions = tuple(
        _decoded(Dimension, own, **{key: tuple(map(tuple, own[key])) for key in ("sides", "next_size")})
        for own in stored.get("dimensions", ())
    )
    in_place = tuple(stored.get("in_place", ()))
    return _decoded(Variant, stored, sizes=sizes, hidden=hidden, dimensions=dimensions, in_place=in_place)
