"""This machine: its architecture, its GPUs, and its memory. Nothing here opens a device."""

import contextlib
import os
import platform
import sys
from pathlib import Path

from ..formats.artifact import Device
from ..profiles import Profile
from . import cpu, toolchain

ROOT = Path("/")
_ASK_THE_DRIVER = """
import ctypes
driver, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
assert not driver.cuInit(0) and not driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0)
print(f"{major.value}.{minor.value}")
"""


def architecture() -> str:
    if sys.platform == "darwin":
        return "Darwin"
    if platform.machine() == "aarch64":
        for marker, name in (("AGNOS", "comma_arm64"), ("TICI", "larch64")):
            if (ROOT / marker).is_file():
                return name
    return platform.machine()


def default_profile(arch: str) -> tuple[str, str | None]:
    """The profile, and a line to print if that is not the usual one."""
    if arch in ("larch64", "comma_arm64"):
        return "qcom", None
    if arch == "Darwin":
        return "cpu", None
    if toolchain.find_llvm():
        return "cpu-llvm", None
    return "cpu", f"no libLLVM {toolchain.OLDEST_LLVM} or later was found, so the profile is cpu (clang)."


def has_nvidia_gpu() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any((ROOT / sign).exists() for sign in ("dev/nvidiactl", "etc/nv_tegra_release"))


def _contents(pattern: str) -> list[str]:
    found = []
    for path in sorted(ROOT.glob(pattern)):
        with contextlib.suppress(OSError):
            found.append(path.read_text(errors="replace").strip())
    return found


def _nvidia_gpus() -> str:
    return toolchain.output_of("nvidia-smi", "--query-gpu=name,compute_cap,driver_version", "--format=csv,noheader")


def nvidia_generation() -> int | None:
    """Returns that of the GPU which the driver would open, such as 87 for sm_87, or None if there is none."""
    listed = {line.split(",")[-2].strip() for line in _nvidia_gpus().splitlines() if line.count(",") >= 2}
    # An older Jetson has no nvidia-smi, and which of several kinds comes first is for the driver to say.
    found = listed.pop() if len(listed) == 1 else ""
    if not found.replace(".", "").isdigit():
        found = toolchain.output_of(sys.executable, "-I", "-S", "-c", _ASK_THE_DRIVER)
    return int(found.replace(".", "")) if found else None


def identity(profile: Profile) -> object:
    """The hardware and drivers behind a native profile."""
    if profile.device == Device.CPU:
        return cpu.identity()
    if profile.device == Device.CUDA:
        libraries = {
            path.resolve().name
            for folder in (*toolchain.library_folders(), ROOT / "usr/local/cuda/lib64")
            for path in folder.glob("libnvrtc.so*")
        }
        return [
            _nvidia_gpus(),
            sorted(libraries),
            _contents("etc/nv_tegra_release"),
            os.environ.get("CUDA_VISIBLE_DEVICES"),
        ]
    if profile.device == Device.QCOM:
        return _contents("sys/class/kgsl/*/gpu_model") + _contents("VERSION")
    if profile.interface == "USB":
        return "USB"  # which GPU sits behind the bridge is known only once it is open, and checked at load
    drivers = _contents("etc/OpenCL/vendors/*.icd") + _contents("sys/class/drm/card?/device/device")
    named = map(os.environ.get, ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES", "OPENCL_PATH"))
    return [cpu.identity(), platform.mac_ver()[0], drivers, *named]


def available_memory() -> int:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [int(text) for text in _contents("sys/fs/cgroup/memory.max") if text.isdigit()]
    free = [
        int(line.split()[1]) << 10
        for text in _contents("proc/meminfo")
        for line in text.splitlines()
        if line.startswith("MemAvailable")
    ]
    return min([*limits, *(free or [total * 3 // 4])])
