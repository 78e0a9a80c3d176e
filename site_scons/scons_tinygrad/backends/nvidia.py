"""The GPU back end for NVIDIA's GPUs, as a job sees it."""

from collections.abc import Iterator, Sequence

from .. import events
from ..errors import DeviceError
from ..formats import tuning
from ..formats.artifact import Device
from ..formats.manifest import Target
from ..job import Job
from ..program import Launch, Program
from ..program.description import block, words
from ..program.file import Kernels
from ..runtime.cuda import driver
from . import timing, tools
from .base import Optimised
from .choice import FIRST_NVIDIA_GENERATION
from .cpu.linking import kernel_code
from .gpu import compile_variants, tile_search
from .gpu.compilers import Compilers, emulating_objects, heavy_sources
from .gpu.gpu import Gpu, usual_size


class Backend:
    writes_its_own_kernels = True

    def __init__(self, job: Job) -> None:
        self._job, self._profile, self._host_clang = job, job.tools.profile, tools.host_clang(job)
        self.caches, self._arch = [self._host_clang.workshop.cache], self._profile.arch or driver.arch()
        if (generation := int(self._arch.removeprefix("sm_"))) < FIRST_NVIDIA_GENERATION:
            raise DeviceError(
                f"a library needs sm_{FIRST_NVIDIA_GENERATION} or later, and this is for {self._arch}. "
                "Use TinygradModel."
            )
        self._tuning_target = tuning.target_key(Device.CUDA, self._arch)
        self._record = job.tools.tuning.get(self._tuning_target, {})
        size = self._profile.multiprocessors or (
            usual_size(generation) if self._profile.cross else driver.multiprocessors()
        )
        self._gpu = Gpu(generation, size, tile_search.as_tuned(self._record))

    def target(self) -> Target:
        return Target(Device.CUDA, self._arch)

    def plan(self, variants: Sequence[Optimised]) -> Program:
        graphs, interfaces, _ = zip(*variants)
        program = compile_variants(graphs, interfaces, self._gpu)
        tile_search.note_unused(self._job, self._record, {"tile"}, (own.tuning_id for own in program.every_launch))
        return program

    def compile(self, program: Program) -> Kernels:
        """runtime/c/cuda.c reads the result."""
        toolset = self._job.tools
        compilers = Compilers(toolset.clang, self._gpu, self._host_clang.workshop)
        ptx = compilers.ptx(program.sources)
        machine_code = compilers.machine_code(toolset.ptxas, ptx.values()) if toolset.ptxas else {}
        records = (
            words(launch.threads, launch.shared_bytes)
            + block(launch.name)
            + block(ptx[source])
            + block(machine_code.get(ptx[source], b""))
            for source, launch in program.sources.items()
        )
        return Kernels(b"".join([words(self._gpu.generation, self._gpu.overlaps), *records]), Device.CUDA)

    def emulate(self, program: Program) -> Kernels | None:
        if not self._profile.cross:
            return None
        objects = emulating_objects(program.sources, self._gpu, self._host_clang, heavy_sources(program))
        return Kernels(kernel_code(list(objects.values())), Device.CPU, emulates=True)

    def tune(self, variants: Sequence[Optimised]) -> None:
        found = tile_search.best_tiles(variants, self._gpu, self._record, self._job.tools.beam, self._seconds)
        events.send(tuning={"target": self._tuning_target, "kernels": found})

    def _seconds(self, whole: Program, launches: Sequence[Launch]) -> Iterator[float]:
        """Times some of a program's launches, on zeros."""
        program = whole.with_only(launches)
        return timing.seconds_of_launches(self._job, program, self.compile(program))
