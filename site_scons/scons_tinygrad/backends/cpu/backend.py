"""The CPU back end as a job sees it."""

from collections.abc import Sequence
from dataclasses import replace

from ...formats.artifact import Device
from ...formats.manifest import Target
from ...host import cpu
from ...job import Job
from ...library import targets
from ...program import Program
from ...program.file import Kernels
from ..base import Optimised
from ..tools import host_clang
from . import compile_variants
from .clang import Clang
from .linking import kernel_code


class Backend:
    writes_its_own_kernels = True

    def __init__(self, job: Job) -> None:
        self._profile, self._host_clang = job.tools.profile, host_clang(job)
        self._clang = replace(self._host_clang, arch=self._profile.arch) if self._profile.cross else self._host_clang
        self.caches = [self._clang.workshop.cache]

    def target(self) -> Target:
        if self._profile.cross:
            return Target(Device.CPU, self._profile.arch, self._clang.machine.features)
        return Target(Device.CPU, f"{cpu.machine()},{cpu.name()}", cpu.features())

    def plan(self, variants: Sequence[Optimised]) -> Program:
        graphs, interfaces, _ = zip(*variants)
        return compile_variants(
            graphs, interfaces, replace(self._clang.machine, may_use_winograd=self._profile.winograd)
        )

    def compile(self, program: Program) -> Kernels:
        return replace(_compiled(program, self._clang), cpu_features=self._clang.machine.features)

    def emulate(self, program: Program) -> Kernels | None:
        machine, platform = self._clang.machine, self._profile.platform or targets.this_platform()
        runs_here = machine.name == cpu.machine() and set(machine.features) <= set(cpu.features())
        if not self._profile.cross or (runs_here and platform == targets.this_platform()):
            return None
        return _compiled(program, self._host_clang)

    def tune(self, variants: Sequence[Optimised]) -> None:
        """These kernels have nothing to tune."""


def _compiled(program: Program, clang: Clang) -> Kernels:
    return Kernels(kernel_code(list(clang.objects(list(program.sources)).values())), Device.CPU)
