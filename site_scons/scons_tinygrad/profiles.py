"""The flag tables, as data, and their spelling for each generation of tinygrad."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from .errors import Error, choices, whole_number
from .families import FAMILIES, GENERIC
from .formats.artifact import Device


@dataclass(frozen=True)
class Profile:
    name: str
    device: str
    renderer: str = ""
    interface: str = ""
    arch: str = ""  # empty: whatever this machine has
    cross: bool = False
    compile_only: bool = False
    exclusive: bool = False  # the GPU admits one job at a time
    images: bool = False
    optimize: bool | None = False  # our C kernels in place of tinygrad's. None: where tuning found them faster
    multiprocessors: int = 0  # of a GPU. 0: this machine's, or what is usual for the generation
    workgroup: int = 0  # the most work items that an OpenCL kernel may need together. 0: what is usual for the family
    threads: int = 4  # the slices that tinygrad cuts its own CPU kernels into
    platform: str = ""  # that a cross-built library is for. Empty: Linux, on the usual machine for its arch
    winograd: bool = True  # for a CPU's large 3x3 convolutions
    hash_all_of_tinygrad: bool = False
    flags: Mapping[str, str] = field(default_factory=dict)

    @property
    def names_a_family(self) -> bool:
        """Returns whether it is for a family of OpenCL GPUs, which only our own kernels are."""
        return self.device == Device.CL and self.optimize is True and bool(self.arch)

    @property
    def needs_clang(self) -> bool:
        """A cross-build is checked through host builds of its kernels."""
        return self.device == Device.CPU or self.optimize is not False or (self.cross and not self.compile_only)


_ADRENO = {"FLOAT16": "1", "NOLOCALS": "1", "JIT_BATCH_SIZE": "0"}
_ONE_GRAPH = {"JIT_BATCH_SIZE": "0"}
# Without this suffix tinygrad silently renders no images.
_IMAGE_PITCH = "IMAGE_PITCH_ALIGNMENT=64"

BUILT_IN = {
    profile.name: profile
    for profile in (
        Profile("cpu", "CPU", optimize=True),
        Profile("cpu-llvm", "CPU", "LLVM", optimize=True),
        Profile("qcom", "QCOM", exclusive=True, images=True, optimize=None, flags=_ADRENO),
        Profile("usbgpu", "AMD", "LLVM", "USB", exclusive=True, optimize=None),
        Profile("cuda", "CUDA", exclusive=True, optimize=True, flags=_ONE_GRAPH),
        Profile("metal", "METAL", exclusive=True),
        Profile("opencl", "CL", exclusive=True, optimize=True),
        Profile("null", "CL", arch="cl_khr_fp16", cross=True, compile_only=True, images=True, flags=_ADRENO),
        Profile("cross-arm64", "CPU", arch="arm64,generic", cross=True, optimize=True),
        Profile("cross-cuda", "CUDA", "PTX", arch="sm_87", cross=True, optimize=True, flags=_ONE_GRAPH),
        Profile("cross-amd", "AMD", "LLVM", "USB", arch="gfx1200", cross=True, optimize=None),
        Profile("cross-qcom", "QCOM", "IR3", arch="a630", cross=True, images=True, optimize=None, flags=_ADRENO),
        Profile("cross-opencl", "CL", arch=GENERIC.name, cross=True, optimize=True),
    )
}
# A thneed is for any device, whichever one verifies it.
THNEED = Profile("thneed", "CL", arch=GENERIC.name, exclusive=True, optimize=True)

_ARCH_FORMS = {
    "CPU": (r"(x86_64|arm64),(?!native)[\w.-]+(,-?[\w.]+)*", "arm64,cortex-a76 or x86_64,x86-64-v3"),
    "CUDA": (r"sm_\d{2,3}", "sm_87 or sm_90"),
    "AMD": (r"gfx[0-9a-f]{3,4}", "gfx1100 or gfx1201"),
    "QCOM": (r"a630", "a630"),
}
# These share a chip with the CPU, so they are never behind a USB bridge. Linux's own driver, KFD, reaches them.
_INTEGRATED_AMD = re.compile(r"gfx1103|gfx115\d")
PLATFORMS = ("x86_64-linux", "arm64-linux", "x86_64-macos", "arm64-macos")
_SETTABLE = {item.name: item for item in fields(Profile) if item.name != "name"}


def resolve(name: str, derived: Mapping[str, Mapping[str, Any]], _children: tuple[str, ...] = ()) -> Profile:
    """Find a built-in or derived profile. `cross-cuda:sm_90` picks a generation; `null:PROFILE` only compiles."""
    if name in derived and name not in _children:
        settings = dict(derived[name])
        if "base" not in settings:
            raise Error(f"profile {name!r} has no 'base'. Name the profile that it derives from.")
        return _derive(resolve(settings.pop("base"), derived, (*_children, name)), name, settings)
    if name in BUILT_IN:
        return BUILT_IN[name]
    base, _, variant = str(name).partition(":")
    if not variant:
        raise Error(f"unknown profile {name!r}. {choices(name, [*BUILT_IN, *derived])}")
    if base == "null":
        return _derive(resolve(variant, derived, _children), name, {"compile_only": True})
    parent = resolve(base, derived, _children)
    machine = parent.arch.partition(",")[0]
    # A command line joins profiles with commas, so there a CPU's features follow plus signs, as they do for clang.
    arch = f"{machine},{variant.replace('+', ',')}" if parent.device == Device.CPU else variant
    return _derive(parent, name, {"arch": arch})


def _derive(base: Profile, name: str, settings: dict[str, Any]) -> Profile:
    for key, value in settings.items():
        if key not in _SETTABLE:
            raise Error(f"profile {name!r} has an unknown setting {key!r}. {choices(key, _SETTABLE)}")
        expected = {"flags": Mapping, "optimize": bool}.get(key) or type(getattr(base, key))
        if not isinstance(value, expected):
            raise Error(f"profile {name!r}: {key} is {value!r}. Give a {expected.__name__}.")
    flags = {key: str(int(v) if isinstance(v, bool) else v) for key, v in settings.get("flags", {}).items()}
    if "DEV" in flags:
        raise Error(f"profile {name!r} sets the flag DEV. Set device, renderer, interface and arch instead.")
    profile = replace(base, **{**settings, "name": name, "flags": {**base.flags, **flags}})
    whole_number(f"profile {name!r}: threads", profile.threads, 1, 256)
    whole_number(f"profile {name!r}: multiprocessors", profile.multiprocessors, 0, 4096)
    whole_number(f"profile {name!r}: workgroup", profile.workgroup, 0, 256)
    if base.names_a_family and not profile.optimize:
        raise Error(f"profile {name!r}: tinygrad's OpenCL kernels are built on the device. Start from opencl.")
    if profile.names_a_family and profile.arch not in FAMILIES:
        raise Error(f"profile {name!r}: unknown family {profile.arch!r}. {choices(profile.arch, FAMILIES)}")
    if profile.device == Device.CPU and profile.arch:
        profile = replace(profile, cross=True)
    if profile.interface == "USB" and _INTEGRATED_AMD.fullmatch(profile.arch):
        if "interface" in settings:
            raise Error(f"profile {name!r}: {profile.arch} is an integrated GPU, never on USB. Leave interface out.")
        profile = replace(profile, interface="KFD")
    if (
        (profile.arch and not profile.names_a_family) or profile.platform or profile.compile_only
    ) and not profile.cross:
        raise Error(f"profile {name!r}: {base.name} builds for this machine only. Start from a cross- profile.")
    if profile.platform and profile.platform not in PLATFORMS:
        raise Error(f"profile {name!r}: unknown platform {profile.platform!r}. {choices(profile.platform, PLATFORMS)}")
    pattern, example = _ARCH_FORMS.get(profile.device, (".+", "the target's generation"))
    if profile.cross and not re.fullmatch(pattern, profile.arch):
        raise Error(f"profile {name!r}: arch is {profile.arch!r}. Write it like {example}.")
    return profile


def spell(profile: Profile, *, legacy: bool, for_model: bool) -> dict[str, str]:
    """The environment flags that select a profile. `legacy` is tinygrad 0.12, which rejects the later spelling."""
    images = profile.images and for_model
    flags = {"IMAGE": ("2" if legacy else "1") if images else "0"}
    if legacy:
        flags["DEV"] = profile.device
        if profile.renderer:
            flags[f"{profile.device}_{profile.renderer}"] = "1"
        if profile.interface:
            flags |= {f"{profile.device}_IFACE": profile.interface, "NOLOCALS": "0"}
        if profile.device == Device.CPU:
            flags["THREADS"] = "0"
    else:
        arch = f"{profile.arch},{_IMAGE_PITCH}" if images and profile.cross else profile.arch
        target = f"{profile.device}:{profile.renderer}:{arch}".rstrip(":")
        flags["DEV"] = f"{profile.interface}+{target}" if profile.interface else target
        if images:
            flags["OPENPILOT_HACKS"] = "1"
        if profile.interface == "USB":
            flags |= {"FLOAT16": "1", "JIT_BATCH_SIZE": "0", "GMMU": "0"}
        if profile.device == Device.CPU:
            flags["NUM_CPU_THREADS"] = str(profile.threads)
    return dict(sorted({**flags, **profile.flags}.items()))
