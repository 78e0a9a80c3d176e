"""The one place where a back end is chosen. The SCons side asks too, so this imports none until it is opened."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from ..formats.artifact import Device, Kind
from ..formats.words import Word
from ..host import machine
from ..profiles import Profile

if TYPE_CHECKING:
    from ..job import Job
    from .base import Backend

FIRST_NVIDIA_GENERATION = 87  # that our kernels are for


class BackendName(Word):
    """Each is a module of this package, with a class `Backend`."""

    CPU = "cpu.backend"
    NVIDIA = "nvidia"
    AMD = "amd"  # our kernels or tinygrad's, as tuning found, in a TinyJit either way
    OPENCL = "opencl"
    QCOM = "qcom"  # tinygrad's kernels, until tuning has found that ours for OpenCL are faster
    TINYGRAD = "tinygrad.backend"

    @property
    def needs_tinygrad(self) -> bool:
        return self in (BackendName.AMD, BackendName.QCOM, BackendName.TINYGRAD)


def chosen(profile: Profile, kind: Kind) -> BackendName:
    if profile.device == Device.AMD and profile.optimize is not False:
        return BackendName.AMD
    if profile.device in (Device.CL, Device.QCOM) and profile.optimize is not False:
        return BackendName.OPENCL if profile.optimize else BackendName.QCOM
    if profile.device == Device.CPU and profile.optimize:
        return BackendName.CPU
    if profile.device == Device.CUDA and profile.optimize:
        # With no GPU to ask, or for a library, the back end says what is wrong.
        generation = int(profile.arch.removeprefix("sm_")) if profile.cross else machine.nvidia_generation()
        if kind is Kind.LIBRARY or generation is None or generation >= FIRST_NVIDIA_GENERATION:
            return BackendName.NVIDIA
    return BackendName.TINYGRAD


def opened(job: Job) -> Backend:
    return importlib.import_module(f"{__package__}.{job.tools.backend}").Backend(job)
