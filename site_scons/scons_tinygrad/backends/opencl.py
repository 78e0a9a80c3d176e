"""The GPU back end for any OpenCL device, as a job sees it. The device's own driver compiles the kernels at load."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .. import events, families
from ..compiler.ir.graph import Graph
from ..compiler.ir.loops import in_loops_too
from ..compiler.passes.halves import narrow_products
from ..errors import NodesRefused
from ..families import Family
from ..formats import tuning
from ..formats.artifact import Device, Kind
from ..formats.manifest import Target
from ..formats.precision import Halves
from ..host import opencl_device
from ..job import Job
from ..profiles import Profile
from ..program import Launch, Program
from ..program.file import Kernels
from . import timing, tools
from .base import Optimised
from .cpu.linking import kernel_code
from .gpu import compile_variants, tile_search
from .gpu.compilers import emulating_objects, heavy_sources
from .gpu.opencl import sources
from .gpu.opencl.gpu import OpenClGpu


class Backend:
    writes_its_own_kernels = True

    def __init__(self, job: Job) -> None:
        self._job, self._profile, self._host_clang = job, job.tools.profile, tools.host_clang(job)
        self.caches, self._family = [self._host_clang.workshop.cache], _family_for(self._profile)
        arch = "a630" if self._profile.device == Device.QCOM else self._family.name
        self._tuning_target = tuning.target_key(self._profile.device, arch)
        self._record = job.tools.tuning.get(self._tuning_target, {})

    def target(self) -> Target:
        return Target(Device.CL, self._family.name)

    def plan(self, variants: Sequence[Optimised]) -> Program:
        program = self.planned_with(variants, self._record)
        tile_search.note_unused(self._job, self._record, {"tile"}, (own.tuning_id for own in program.every_launch))
        return program

    def planned_with(self, variants: Sequence[Optimised], record: Mapping[str, Any]) -> Program:
        graphs, interfaces, _ = zip(*self._narrowed(variants))
        program = compile_variants(graphs, interfaces, self._gpu(record))
        if not self._family.has_doubles and (wide := [*filter(sources.uses_doubles, program.every_launch)]):
            raise NodesRefused(
                f"node {wide[0].origins[-1]!r} computes in float64, which {self._family.name.title()} GPUs lack. "
                "Export the model in float32.",
                wide[0].origins,
            )
        return program

    def compile(self, program: Program) -> Kernels:
        return Kernels(sources.encoded(program), Device.CL)

    def emulate(self, program: Program) -> Kernels | None:
        if not self._profile.cross:
            return None
        objects = emulating_objects(program.sources, self._gpu({}), self._host_clang, heavy_sources(program))
        return Kernels(kernel_code(list(objects.values())), Device.CPU, emulates=True)

    def tune(self, variants: Sequence[Optimised]) -> None:
        events.send(tuning={"target": self._tuning_target, "kernels": self.best_tiles(variants, self._record)})

    def best_tiles(self, variants: Sequence[Optimised], record: Mapping[str, Any]) -> dict[str, Any]:
        width = self._job.tools.beam
        return tile_search.best_tiles(self._narrowed(variants), self._gpu(record), record, width, self._seconds)

    def _seconds(self, whole: Program, launches: Sequence[Launch]) -> Iterator[float]:
        program = whole.with_only(launches)
        return timing.seconds_of_launches(self._job, program, self.compile(program))

    def _gpu(self, record: Mapping[str, Any]) -> OpenClGpu:
        family, is_for_a_thneed = self._family, self._job.request.kind is Kind.THNEED
        prefers = tile_search.as_tuned(record)
        return OpenClGpu(0, family.multiprocessors, prefers, family=family, is_for_a_thneed=is_for_a_thneed)

    def _narrowed(self, variants: Sequence[Optimised]) -> Sequence[Optimised]:
        """`qcom` has products read halves. The common passes leave that to tinygrad's images."""

        def narrowed(graph: Graph) -> Graph:
            return in_loops_too(narrow_products, graph) if self._job.halves is Halves.IN_PRODUCTS else graph

        return [own._replace(graph=narrowed(own.graph)) for own in variants]


def _family_for(profile: Profile) -> Family:
    """`qcom` does not ask the device, so that its cross-builds ship the kernels that were timed."""
    family = families.ADRENO if profile.device == Device.QCOM else families.FAMILIES.get(profile.arch, families.GENERIC)
    if not profile.cross and profile.device == Device.CL:
        device = opencl_device.describe()
        if not profile.arch:
            family = families.family_of(device.name)._replace(multiprocessors=device.multiprocessors)
        family = family._replace(workgroup=min(family.workgroup, device.workgroup))
    workgroup = 1 << (profile.workgroup or family.workgroup).bit_length() - 1
    return family._replace(multiprocessors=profile.multiprocessors or family.multiprocessors, workgroup=workgroup)
