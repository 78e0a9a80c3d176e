"""Which profiles a library can be built with, and for what system."""

import sys
from dataclasses import replace

from ..errors import Error
from ..families import FAMILIES
from ..formats.artifact import Device
from ..host import cpu
from ..profiles import Profile

# These share a chip with an arm64 CPU: Jetson Orin, Jetson Thor by its names in CUDA 12 and 13, and DGX Spark.
_BESIDE_ARM64 = ("sm_87", "sm_101", "sm_110", "sm_121")


def this_platform() -> str:
    return f"{cpu.machine()}-{'macos' if sys.platform == 'darwin' else 'linux'}"


def for_a_library(profile: Profile) -> Profile:
    """With its platform. Every kernel is our own, so nothing counts that only tinygrad would read."""
    if profile.device not in (Device.CPU, Device.CUDA, Device.CL) or profile.compile_only:
        raise Error(
            f"profile {profile.name} builds no library. "
            "Use cpu, cross-arm64, cuda, cross-cuda, opencl, cross-opencl or one derived from them, "
            "or else TinygradModel."
        )
    is_cpu = profile.device == Device.CPU
    machine = profile.arch.partition(",")[0] if is_cpu else "arm64" if profile.arch in _BESIDE_ARM64 else "x86_64"
    machine = FAMILIES[profile.arch].machine if profile.arch in FAMILIES else machine
    platform = profile.platform or (f"{machine}-linux" if profile.cross else this_platform())
    if profile.platform and not (platform.startswith(machine) if is_cpu else platform.endswith("linux")):
        raise Error(f"profile {profile.name}: {platform} cannot run code for {profile.arch}. Mend its platform.")
    return replace(profile, platform=platform, optimize=True, renderer="", flags={})


def suffix_of(profile: Profile, *, shared: bool) -> str:
    return ".a" if not shared else ".dylib" if profile.platform.endswith("macos") else ".so"
