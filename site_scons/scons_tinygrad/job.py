"""What the SCons side hands a worker process."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from .formats import quantisation
from .formats.artifact import Source
from .formats.model_file import ModelFile
from .formats.pinned import Pin
from .formats.precision import Halves, halves_on
from .request import Request, Setup, Toolset

REFERENCE_BESIDE_BYTES = 128 << 20  # a larger model's reference waits for the compile, and so for its memory
EVENT_PREFIX = "@scons-tinygrad "  # starts a line of JSON among the worker's output


@dataclass(frozen=True)
class Evidence:
    """Where a failed verification leaves what shows the fault."""

    folder: Path
    label: str


@dataclass(frozen=True)
class KeptPlan:
    """Where a target keeps what its reference gave, for a rebuild that only tinygrad causes."""

    folder: Path
    key: str


@dataclass(frozen=True)
class Job:
    request: Request
    key: str
    sources: dict[str, tuple[Source, dict[str, Pin]]]  # of the request's models, each with its pins
    output: Path  # in a scratch folder that the job owns
    lock_folder: Path
    toolset: Toolset | None = None  # a job that only describes a model needs none
    hashes: dict[str, str] = field(default_factory=dict)  # of the request's `inputs` and `known_good`, as in the key
    source_bytes: int = 0
    evidence: Evidence | None = None
    is_reported: bool = False
    kept_plan: KeptPlan | None = None
    failed_with_winograd: bool = False
    dump_folder: Path | None = None
    only_times: bool = False  # `output` is then a finished artifact, to be held to its deadline

    @property
    def source(self) -> Source | None:
        return self.sources[self.request.variant.entry][0] if self.sources else None

    @property
    def pins(self) -> dict[str, Pin]:
        """Returns those of the model and its external data."""
        return self.sources[self.request.variant.entry][1] if self.sources else {}

    @property
    def float_model(self) -> ModelFile:
        assert self.request.onnx is not None
        return ModelFile(self.request.onnx, self.pins)

    @property
    def quantised_model(self) -> Path:
        return self.scratch / quantisation.FOLDER / quantisation.file_name(self.request.variant.entry)

    @property
    def model(self) -> ModelFile:
        """Returns the one that is compiled and verified."""
        return ModelFile(self.quantised_model) if self.request.quantises else self.float_model

    @property
    def scratch(self) -> Path:
        return self.output.parent

    @property
    def tools(self) -> Toolset:
        assert self.toolset is not None
        return self.toolset

    @property
    def halves(self) -> Halves:
        has_own_kernels = self.tinygrad_setup is None
        return halves_on(self.tools.device, self.tools.flags, self.request.precision, has_own_kernels)

    @property
    def tinygrad_setup(self) -> Setup | None:
        return self.toolset if isinstance(self.toolset, Setup) else None

    @property
    def library_folder(self) -> Path:
        return self.scratch / "library"

    def without_winograd(self) -> "Job":
        direct = replace(self.tools, profile=replace(self.tools.profile, winograd=False))
        return replace(self, toolset=direct, failed_with_winograd=True)

    @property
    def setup(self) -> Setup:
        assert self.tinygrad_setup is not None
        return self.tinygrad_setup
