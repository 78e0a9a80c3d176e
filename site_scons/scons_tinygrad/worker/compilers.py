"""Our own compilers, as a job's toolset names them. A phase that only loads an artifact imports none."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

from ..cache.kernels import KernelCache
from ..formats.manifest import Device, Target
from ..host import cores, cpu
from ..job import Job
from . import events

if TYPE_CHECKING:
    from ..backends.compiling import Workshop
    from ..backends.cpu.clang import Clang, Machine

FIRST_OPTIMISED_GPU = 87


def generation_of(arch: str) -> int:
    return int(arch.removeprefix("sm_"))


class Compilers:
    def __init__(self, job: Job) -> None:
        tools = self._tools = job.tools
        self.profile, self.device = tools.profile, tools.profile.device
        self.checks_on_host = self.profile.cross and not self.profile.compile_only
        self.borrow_cores = functools.partial(cores.borrow, job.lock_folder)
        self.own_cache = KernelCache(tools.kernel_cache, tools.own_kernel_salt)
        self.host_arch = f"{cpu.machine()},native"

    @functools.cached_property
    def workshop(self) -> Workshop:
        from ..backends.compiling import Workshop

        return Workshop(self.own_cache, self.borrow_cores, events.progress)

    @functools.cached_property
    def host_clang(self) -> Clang:
        from ..backends.cpu.clang import Clang

        return Clang(self._tools.clang, self.host_arch, self.workshop)

    @functools.cached_property
    def clang(self) -> Clang:
        is_for_another_cpu = self.device == Device.CPU and self.profile.cross
        return replace(self.host_clang, arch=self.profile.arch) if is_for_another_cpu else self.host_clang

    @property
    def machine(self) -> Machine:
        return replace(self.clang.machine, may_use_winograd=self.profile.winograd)

    def cpu_target(self) -> Target:
        if self.profile.cross:
            return Target("CPU", self.profile.arch, self.clang.machine.features)
        return Target("CPU", f"{cpu.machine()},{cpu.name()}", cpu.features())
