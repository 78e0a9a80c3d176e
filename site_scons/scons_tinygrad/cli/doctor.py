"""`doctor`: what this machine has, and what each profile still needs."""

from __future__ import annotations

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from .. import families, profiles
from ..backends import choice
from ..errors import Error, require_python_for_building
from ..formats import fingerprint
from ..formats.artifact import Device, Kind
from ..host import cpu, machine, opencl_device, toolchain
from ..host import device_probe as probe
from ..profiles import Profile
from . import text, trials
from .trials import Readiness

if TYPE_CHECKING:  # Python 3.10 lacks it
    from typing import NotRequired

_DRIVERS = {
    "CUDA": "Install NVIDIA's driver.",
    "METAL": "It needs macOS.",
    "QCOM": "It needs an Adreno 630; elsewhere use cross-qcom.",
    "AMD": "Check the GPU's power and cable.",
}


class Result(TypedDict):
    """None is for what was not found."""

    tinygrad: str
    clang: str | None
    llvm: str | None
    numpy: str | None
    onnx: str | None
    onnxruntime: str | None
    tinymesa: str | None
    pyopencl: str | None
    profiles: dict[str, Readiness]
    builds: NotRequired[dict[str, Readiness]]
    failures: NotRequired[list[str]]


def run(options: argparse.Namespace) -> Result:
    require_python_for_building()  # or it would advise installing tools that this Python cannot build with
    root, named_clang = options.tinygrad or os.environ.get("TINYGRAD_ROOT"), os.environ.get("TINYGRAD_CC")
    if options.tinygrad and not (options.tinygrad / "tinygrad/__init__.py").is_file():
        raise Error(f"{options.tinygrad}: it holds no tinygrad. Name a checkout, the folder that has tinygrad/ in it.")
    package = toolchain.find_tinygrad(Path(root).absolute() if root else None, Path.cwd())
    clang, llvm = toolchain.find_clang(named_clang), toolchain.find_llvm()

    def check(profile: Profile) -> Readiness:
        try:
            uses_tinygrad = choice.chosen(profile, Kind.MODEL).needs_tinygrad
            toolchain.require(profile, named_clang)
            return {
                "ok": True,
                "detail": profile.arch
                if profile.cross
                else cpu.name()
                if profile.device == Device.CPU
                else _probe(profile, package if uses_tinygrad else None),
            }
        except Error as error:
            return {"ok": False, "detail": str(error)}

    with ThreadPoolExecutor() as pool:
        checked = dict(zip(profiles.BUILT_IN, pool.map(check, profiles.BUILT_IN.values())))
    result: Result = {
        "tinygrad": f"{fingerprint.version_of(package)} in {package}",
        "clang": toolchain.output_of(*clang, "--version").partition("\n")[0] if clang else None,
        "llvm": str(llvm) if llvm else None,
        "numpy": toolchain.package_version("numpy"),
        "onnx": toolchain.package_version("onnx"),
        "onnxruntime": toolchain.package_version("onnxruntime"),
        "tinymesa": toolchain.package_version("tinymesa"),
        "pyopencl": toolchain.package_version("pyopencl"),
        "profiles": checked,
    }
    if options.tinygrad:
        result["builds"] = trials.run(package.parent, [name for name, found in checked.items() if found["ok"]])
        failed = [name for name, trial in result["builds"].items() if not trial["ok"]]
        result["failures"] = [f"{root}: it does not build {', '.join(failed)}."] * bool(failed)
    return result


def _probe(profile: Profile, package: Path | None) -> str:
    """With no tinygrad, it asks the driver."""
    if package is None and profile.device == Device.CL:
        device = opencl_device.describe()
        return f"{device.name}, as the family {families.family_of(device.name).name}"
    if package is None:
        if generation := machine.nvidia_generation():
            return f"sm_{generation}"
        raise Error(f"no NVIDIA GPU answers. {_DRIVERS[profile.device]}")
    flags = profiles.spell(profile, legacy=fingerprint.has_legacy_flags(package), for_model=False)
    path = os.pathsep.join([str(package.parent), str(Path(__file__).parents[2])])
    try:
        return probe.generation(profile.device, {**os.environ, **flags, "PYTHONPATH": path})
    except Error as error:
        raise Error(f"{error}. {_DRIVERS[profile.device]}") from None


def show(result: Result) -> None:
    text.table((name, value or "not found") for name, value in result.items() if not isinstance(value, dict | list))
    print()
    text.table((name, "ready" if found["ok"] else "no", found["detail"]) for name, found in result["profiles"].items())
    if builds := result.get("builds"):
        print()
        text.table((name, "builds" if found["ok"] else "FAILS", found["detail"]) for name, found in builds.items())
