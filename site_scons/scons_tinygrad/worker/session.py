"""Sets tinygrad up for a job: the device or its stand-in, the kernel cache, and the compiler."""

import os
import time
from typing import Any

from ..adapter import capture, devices, host_llvm, lowering, probe
from ..cache.kernels import KernelCache
from ..errors import Error
from ..formats import fingerprint, tuning
from ..formats.manifest import Device, Kind, Target
from ..job import Job
from ..openpilot import roles
from . import events
from .compilers import FIRST_OPTIMISED_GPU, Compilers, generation_of

USB_LINK_SECONDS = 20
# AMD's GPUs that our kernels are for, in pairs of compute units. A pair does about the work of a multiprocessor.
AMD_SIZES = {
    "gfx1100": 48,
    "gfx1101": 30,
    "gfx1102": 16,
    "gfx1103": 6,
    "gfx1150": 8,
    "gfx1151": 20,
    "gfx1200": 16,
    "gfx1201": 32,
}
close = devices.close_all


class Session(Compilers):
    def __init__(self, job: Job, twins: dict[bytes, Any] | None = None) -> None:
        super().__init__(job)
        setup = job.setup
        self.cache = KernelCache(setup.kernel_cache, setup.kernel_salt)
        self.twins = twins or {}
        self.emulating_cores, is_recent = 1, not fingerprint.is_before_july(setup.tinygrad_folder)
        if (self.profile.cross or setup.beam) and not is_recent:
            raise Error(
                f"{'a cross-build' if self.profile.cross else 'tuning'} needs a tinygrad of July 2026 or later, "
                f"and this is {setup.tinygrad}. Install tinygrad==0.14.0."
            )
        role = roles.named(job.request.role)
        if role and role.call is not roles.Call.RETURNS and capture.IS_LEGACY:
            raise Error(f"contract {role.contract} needs a later tinygrad than {setup.tinygrad}. Use openpilot's own.")
        self.arch = self._stand_in(job) if self.profile.cross else self._open(setup.flags)
        has_internals = self.device == Device.CPU or (is_recent and self.device in (Device.CUDA, Device.AMD))
        self.may_optimize = self.profile.optimize is not False and has_internals and self._has_our_kernels()
        self.optimizes = self.may_optimize and self.profile.optimize is True
        self.missing = ["the C kernels"] * (self.profile.optimize is True and not has_internals)
        self.missing += ["the kernel cache and tuning"] * (not self.optimizes and not is_recent)
        self.tuning_target = tuning.target_key(self.device, self.arch)
        self.lowering = lowering.Lowering(
            self.cache,
            setup.tuning.get(self.tuning_target, {}),
            self.borrow_cores,
            events.progress,
            stands_in=self.profile.cross,
            twins=self.twins if self.checks_on_host else None,
            scope=self.arch,
        )
        if is_recent and setup.lowers:
            self.lowering.install()

    @property
    def emulates(self) -> bool:
        from ..adapter.emulation import Emulation

        return any(isinstance(twin, Emulation) for twin in self.twins.values())

    def _has_our_kernels(self) -> bool:
        if self.device == Device.CUDA:
            return generation_of(self.arch) >= FIRST_OPTIMISED_GPU
        return self.device != Device.AMD or self.arch in AMD_SIZES

    def _stand_in(self, job: Job) -> str:
        from ..adapter import stand_in

        stand_in.install(
            self.device,
            self.twins if self.checks_on_host else None,
            lambda: self.emulating_cores,
            portable=job.request.kind is Kind.THNEED,
        )
        if job.request.warp_device not in (None, Device.CPU):
            stand_in.install(str(job.request.warp_device), None, lambda: 1)
        return self.profile.arch

    def _open(self, flags: dict[str, str]) -> str:
        if self.profile.interface == "USB":
            self._wait_for_link()
        if (self.device, self.profile.renderer) == (Device.CPU, "LLVM"):
            host_llvm.keep_to_reported_features()
        with devices.sparing_the_renderer(self.device):
            device = devices.open_device(self.device, flags)
        return self.host_arch if self.device == Device.CPU else devices.generation(device)

    def _wait_for_link(self) -> None:
        """A process gets one try: tinygrad keeps the GPU's lock after a failure, and then refuses itself."""
        deadline = time.monotonic() + USB_LINK_SECONDS
        while True:
            try:
                probe.generation(self.device, os.environ)
                return
            except Error as error:
                if time.monotonic() >= deadline:
                    events.send(link_is_down=True)
                    raise Error(f"{error}, after {USB_LINK_SECONDS} s. Check the GPU's power and cable.") from None
                events.send(progress="waiting for the USB GPU's link")
                time.sleep(0.5)

    def target(self) -> Target:
        return self.cpu_target() if self.device == Device.CPU else Target(self.device, self.arch)
