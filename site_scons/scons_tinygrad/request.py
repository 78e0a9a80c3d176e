"""What a build file asks for, and the tools that it is built with."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any

from .errors import Error, choices
from .formats.artifact import MAX_EMBEDDED_BYTES, Device, Extras, Kind, Variant
from .formats.deadline import Deadline
from .formats.fingerprint import Fingerprint
from .formats.images import Image
from .formats.onnx_cut import Cut
from .formats.precision import Precision
from .formats.quantisation import DEFAULT_MAX_ERROR
from .formats.warp import Warp
from .profiles import Profile


@dataclass(frozen=True)
class Request:
    """A builder's arguments, checked."""

    kind: Kind
    name: str  # the target's path in the project, the same in every checkout and variant
    onnx: Path | None = None
    warp: Warp | None = None
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)
    state: dict[str, str] | None = None  # input to the output that feeds it; None finds `next_X`
    tolerance: float | dict[str, float] | None = None  # for every output, or by name
    inputs: Path | None = None  # a file or a folder
    known_good: Path | None = None
    known_good_tolerance: float = 1e-2
    budget: dict[str, int] = field(default_factory=dict)
    deadline: Deadline | None = None
    precision: str | None = None
    weights: str | None = None
    max_error: float | dict[str, float] | None = None  # for every output, or by name
    outputs: tuple[str, ...] = ()  # none are the model's own
    constants: dict[str, Any] = field(default_factory=dict)
    capacity: int | None = None
    images: dict[str, Image] = field(default_factory=dict)
    embedded_bytes: int = MAX_EMBEDDED_BYTES  # the most weights that a library holds. More go in a file beside it
    role: str | None = None  # for one of openpilot's daemons
    warp_device: str | None = None  # from which that daemon gives the frames, if not the model's own
    # For each input in `shapes`, the sizes that are listed for each of its sides. `shapes` has the largest.
    size_lists: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)
    size_ranges: dict[str, tuple[tuple[int, ...], ...]] = field(default_factory=dict)  # likewise: ends, step
    entries: dict[str, Path] = field(default_factory=dict)  # `onnx` is then the first one's model
    entry_files: dict[str, Path] = field(default_factory=dict)  # by "inputs/ENTRY" or "known_good/ENTRY"
    variant: Variant = field(default_factory=Variant)  # once the worker has split the job

    @property
    def models(self) -> dict[str, Path]:
        return self.entries or ({"": self.onnx} if self.onnx else {})

    @property
    def sample_files(self) -> dict[str, Path]:
        own = {"inputs": self.inputs, "known_good": self.known_good}
        return {key: path for key, path in own.items() if path} | self.entry_files

    @property
    def needs_splitting(self) -> bool:
        """Returns whether it has entries, sizes that vary or patterns, which only the models' own names can resolve."""
        has_lists = any(sizes for sides in self.size_lists.values() for sizes in sides)
        return bool(self.entries or self.size_ranges) or has_lists or any("*" in name for name in self.state or ())

    @property
    def cut(self) -> Cut:
        from .openpilot import roles

        cut = Cut(self.outputs, self.constants, self.shapes, self.capacity, self.images)
        return roles.fitted(cut, roles.named(self.role))

    @property
    def by_keyword(self) -> bool:
        return self.warp is None or self.warp.form is not None

    @property
    def quantises(self) -> bool:
        return self.precision == Precision.INT8 or self.weights is not None

    @property
    def measures_error(self) -> bool:
        return self.quantises or self.max_error is not None

    def error_limits(self, outputs: Sequence[str]) -> dict[str, float]:
        """Seeded inputs say too little of real ones for a limit on them to be the default."""
        default = dict.fromkeys(outputs, DEFAULT_MAX_ERROR) if self.quantises and self.inputs else {}
        if not isinstance(self.max_error, dict):
            return default if self.max_error is None else dict.fromkeys(outputs, self.max_error)
        for name in self.max_error.keys() - set(outputs):
            raise Error(f"max_error names {name!r}, which is not an output. {choices(name, outputs)}")
        return default | self.max_error

    def tolerances(self, outputs: Sequence[str]) -> dict[str, float]:
        if not isinstance(self.tolerance, dict):
            return {} if self.tolerance is None else dict.fromkeys(outputs, self.tolerance)
        for name in self.tolerance.keys() - set(outputs):
            raise Error(f"tolerance names {name!r}, which is not an output. {choices(name, outputs)}")
        return self.tolerance


@dataclass(frozen=True)
class Toolset:
    """The target and the compilers that a job runs with."""

    profile: Profile
    backend: str  # a BackendName
    flags: dict[str, str]  # tinygrad's
    clang: list[str]
    compiler: str
    kernel_cache: Path | None
    own_kernel_salt: str
    tuning: dict[str, Any]
    ptxas: Path | None = None
    beam: int = 0  # above zero, the job only searches
    model_id: str = ""  # the whole model's name in the tuning record. New weights keep it

    @property
    def device(self) -> str:
        """Returns what runs the kernels. `qcom` reaches its GPU through OpenCL if they are our own."""
        return Device.CL if self.backend == "opencl" else self.profile.device


@dataclass(frozen=True)
class Setup(Toolset):
    """The toolset of a back end that needs tinygrad."""

    _: KW_ONLY
    tinygrad_folder: Path
    tinygrad: Fingerprint
    kernel_salt: str  # all that shapes a kernel of tinygrad's besides its own text
    extras: Extras = Extras.ALL
    container_writer: Path | None = (
        None  # the checkout's own, if it has one and the artifact is for September's daemons
    )
