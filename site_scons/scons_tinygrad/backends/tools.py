"""Our own compilers, as a job's toolset names them."""

from collections.abc import Iterable
from functools import partial

from .. import events
from ..cache.kernels import KernelCache
from ..host import cores, cpu
from ..job import Job
from ..program.file import RuntimeCode
from ..runtime import c
from .compiling import Workshop
from .cpu import linking
from .cpu.clang import Clang

_OLDEST = {"x86_64": "x86_64,x86-64", "arm64": "arm64,generic"}


def host_clang(job: Job) -> Clang:
    """Its `workshop` compiles through the kernel cache, on the cores that are free."""
    cache = KernelCache(job.tools.kernel_cache, job.tools.own_kernel_salt)
    workshop = Workshop(cache, partial(cores.borrow, job.lock_folder), events.progress)
    return Clang(job.tools.clang, f"{cpu.machine()},native", workshop)


def runtimes_for(job: Job, device: str, machines: Iterable[str], *, emulates: bool = False) -> dict[str, RuntimeCode]:
    """Returns the C runtime for a device, as machine code for each machine."""
    source, found = c.embedded_source(device, emulates=emulates), {}
    for machine in machines:
        clang = Clang(job.tools.clang, _OLDEST[machine], host_clang(job).workshop)
        found[machine] = linking.runtime_code(clang.objects([source], "-O1")[source], machine)
    return found
