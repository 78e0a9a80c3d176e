"""`doctor`: what this machine has, and what each profile still needs."""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .. import profiles, toolchain
from ..artifact import cpu, fingerprint
from ..errors import Error
from ..profiles import Profile
from . import text

_PROBE = """
import os, sys
from scons_tinygrad.adapter import devices
try:
    print(devices.generation(devices.open_device(sys.argv[1], os.environ)))
except Exception as error:
    sys.exit(str(error).partition(". Run")[0])
"""
_PROBE_SECONDS = 30
_DRIVERS = {
    "CUDA": "Install NVIDIA's driver and nvrtc.",
    "CL": "Install an OpenCL driver, such as pocl-opencl-icd.",
    "METAL": "It needs macOS.",
    "QCOM": "It needs an Adreno 630; elsewhere use cross-qcom.",
    "AMD": "Check the GPU's power and cable.",
}


def run(options: argparse.Namespace) -> dict[str, Any]:
    root, named_clang = os.environ.get("TINYGRAD_ROOT"), os.environ.get("TINYGRAD_CC")
    package = toolchain.find_tinygrad(Path(root).absolute() if root else None, Path.cwd())
    clang, llvm = toolchain.find_clang(named_clang), toolchain.find_llvm()

    def check(profile: Profile) -> dict[str, Any]:
        try:
            toolchain.require(profile, named_clang)
            if profile.cross and b"def lower_and_compile" not in (package / "engine" / "realize.py").read_bytes():
                raise Error("a cross-build needs tinygrad 0.14. Install tinygrad==0.14.0.")
            return {
                "ok": True,
                "detail": profile.arch
                if profile.cross
                else cpu.name()
                if profile.device == "CPU"
                else _probe(profile, package),
            }
        except Error as error:
            return {"ok": False, "detail": str(error)}

    with ThreadPoolExecutor() as pool:
        checked = dict(zip(profiles.BUILT_IN, pool.map(check, profiles.BUILT_IN.values())))
    return {
        "tinygrad": f"{fingerprint.version_of(package)} in {package}",
        "clang": toolchain.output_of(*clang, "--version").partition("\n")[0] if clang else None,
        "llvm": llvm and str(llvm),
        **{name: toolchain.package_version(name) for name in ("numpy", "onnx", "onnxruntime", "tinymesa", "pyopencl")},
        "profiles": checked,
    }


def _probe(profile: Profile, package: Path) -> str:
    """In a process of its own: a broken driver can crash or hang."""
    flags = profiles.spell(profile, legacy=fingerprint.has_legacy_flags(package), for_model=False)
    path = os.pathsep.join([str(package.parent), str(Path(__file__).parents[2])])
    try:
        result = subprocess.run(
            [sys.executable, "-c", _PROBE, profile.device],
            env={**os.environ, **flags, "PYTHONPATH": path},
            capture_output=True,
            text=True,
            timeout=_PROBE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        raise Error(f"the {profile.device} device does not answer. {_DRIVERS[profile.device]}") from None
    if result.returncode:
        raise Error(
            f"{result.stderr.splitlines()[-1] if result.stderr else 'its driver crashed'}. {_DRIVERS[profile.device]}"
        )
    return result.stdout.strip()


def show(result: dict[str, Any]) -> None:
    text.table((name, value or "not found") for name, value in result.items() if name != "profiles")
    print()
    text.table((name, "ready" if found["ok"] else "no", found["detail"]) for name, found in result["profiles"].items())
