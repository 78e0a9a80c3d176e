"""Sets tinygrad up for a job: the device or its stand-in and, where its internals may be used, the kernel cache."""

import contextlib
import functools
import os
import time
from typing import Any

from ... import events
from ...cache.kernels import KernelCache
from ...errors import Error, LinkIsDown
from ...formats import tuning
from ...formats.artifact import Device, Extras
from ...formats.manifest import Target
from ...host import cores, cpu, device_probe
from ...job import Job
from ...runtime import tinygrad_devices
from .emulated import Emulated

USB_LINK_SECONDS = 20


class Session:
    def __init__(self, job: Job, twins: dict[Any, Any] | None = None) -> None:
        """`twins` are the kernels for this machine that the compile phase of a cross-build made."""
        setup, profile = job.setup, job.setup.profile
        self._job, self.device, self.emulating_cores = job, profile.device, 1
        self.cache = KernelCache(setup.kernel_cache, setup.kernel_salt)
        self.twins = (twins or {}) if profile.cross and not profile.compile_only else None
        self.arch = self._stand_in() if profile.cross else self._open()
        self.tuning_target = tuning.target_key(self.device, self.arch)
        self.tuning = setup.tuning.get(self.tuning_target, {})
        if setup.extras is Extras.ALL:
            from ...adapter.lowering import Lowering

            borrow = functools.partial(cores.borrow, job.lock_folder)
            self.lowering = Lowering(
                self.cache, self.tuning, borrow, events.progress, profile.cross, self.twins, self.arch
            )
            self.lowering.install()

    def target(self) -> Target:
        if self.device != Device.CPU:
            return Target(self.device, self.arch)
        if self._job.tools.profile.cross:
            from ..cpu.backend import Backend

            return Backend(self._job).target()
        return Target(self.device, f"{cpu.machine()},{cpu.name()}", cpu.features())

    def _stand_in(self) -> str:
        from ...adapter import stand_in

        request = self._job.request
        stand_in.install(self.device, None if self.twins is None else self._twin_of)
        if request.warp_device not in (None, Device.CPU):
            stand_in.install(str(request.warp_device))
        return self._job.tools.profile.arch

    def _twin_of(self, name: str, code: bytes) -> Any:
        """The twins of our own kernels go by their code, and those of tinygrad's by their name too."""
        from ...adapter.stand_in import Twin

        twins = self.twins or {}
        if code in twins:
            return Emulated(twins[code], lambda: self.emulating_cores)
        return Twin(*twins[name, code])

    def _open(self) -> str:
        setup, profile = self._job.setup, self._job.tools.profile
        if profile.interface == "USB":
            self._wait_for_link()
        if (self.device, profile.renderer, cpu.machine()) == (Device.CPU, "LLVM", "arm64"):
            with contextlib.suppress(ImportError):  # of a tinygrad that has moved its bindings
                from ...adapter import host_llvm

                host_llvm.keep_to_reported_features()
        device = tinygrad_devices.open_device(self.device, setup.flags, has_internals=setup.extras is Extras.ALL)
        return f"{cpu.machine()},native" if self.device == Device.CPU else tinygrad_devices.generation(device)

    def _wait_for_link(self) -> None:
        """A process gets one try: tinygrad keeps the GPU's lock after a failure, and then refuses itself."""
        deadline = time.monotonic() + USB_LINK_SECONDS
        while True:
            try:
                device_probe.generation(self.device, os.environ)
                return
            except Error as error:
                if time.monotonic() >= deadline:
                    raise LinkIsDown(f"{error}, after {USB_LINK_SECONDS} s. Check the GPU's power and cable.") from None
                events.send(progress="waiting for the USB GPU's link")
                time.sleep(0.5)
