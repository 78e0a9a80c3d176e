"""Finds tinygrad, the compilers, the libraries and the USB GPU on this machine, without importing any of them."""

import contextlib
import functools
import glob
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Collection
from pathlib import Path

from ..errors import Error
from ..formats.artifact import Device
from ..profiles import Profile
from . import cpu

USB_GPU_IDS = ("add1:0001", "3801:0001")
USB_DEVICES = Path("/sys/bus/usb/devices")
# Older releases reject the pointer types in tinygrad's IR, or lack its AMD intrinsics.
OLDEST_LLVM = 18
NEWEST_LLVM_FOR_AMD = 22  # 23 crashes on tinygrad's AMD kernels
_ENDS_BYTES = 1 << 16
LLVM_REMEDY = "Install it (apt install libllvm19, or brew install llvm@21), or name it in LLVM_PATH."
_REPLACE_NATIVE = """for word; do
    shift
    if [ "$word" = -mcpu=native ]; then set -- "$@" {}; else set -- "$@" "$word"; fi
done
"""


@functools.cache
def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


@functools.cache
def package_version(name: str) -> str | None:
    """Read from the folder name, because importlib.metadata alone would add a sixth to a no-op build."""
    folder = package_folder(name)
    return installed_version(folder) if folder else None


def installed_version(package: Path) -> str | None:
    records = sorted(package.parent.glob(f"{package.name}-*.dist-info"))
    return records[-1].stem.partition("-")[2] if records else None


def is_installed(package: Path) -> bool:
    return str(package.parent) in (*site.getsitepackages(), site.getusersitepackages())


def find_tinygrad(explicit: Path | None, project: Path) -> Path:
    """The folder of the tinygrad package: the explicit root, else a filled tinygrad_repo/, else the installed one."""
    checkout = (explicit or project / "tinygrad_repo") / "tinygrad"
    if (checkout / "__init__.py").is_file():
        return checkout
    if explicit:
        command = shlex.join(["git", "submodule", "update", "--init", os.path.relpath(explicit, project)])
        raise Error(f"TINYGRAD_ROOT is {explicit}, which holds no tinygrad. If it is a submodule, run: {command}")
    installed = package_folder("tinygrad")
    if installed is None:
        raise Error("tinygrad is not installed. Run `pip install tinygrad`, or set TINYGRAD_ROOT.")
    return installed


def find_clang(named: str | None) -> list[str]:
    """The command that runs clang; empty if there is none. A compiler that was named is never replaced."""
    if named:
        words = [named] if shutil.which(named) else shlex.split(named)
        program = shutil.which(words[0])
        return [os.path.abspath(program), *words[1:]] if program else []
    zig = package_folder("ziglang")
    return [str(zig / "zig"), "clang"] if zig else []


def find_ptxas(profile: Profile) -> Path | None:
    """NVIDIA's assembler, from the `cuda` extra, if the profile has a use for it."""
    spec = importlib.util.find_spec("nvidia") if profile.device == Device.CUDA and profile.optimize else None
    found = (Path(folder, "cuda_nvcc/bin/ptxas") for folder in (spec and spec.submodule_search_locations) or ())
    return next((path for path in found if path.is_file()), None)


def ptxas_version(ptxas: Path) -> str | None:
    return installed_version(ptxas.parents[3] / "nvidia_cuda_nvcc_cu12")


def clang_script(command: list[str], folder: Path) -> Path:
    """tinygrad takes one executable in CC, and zig's clang is a subcommand.

    On arm64 the script also keeps tinygrad's `-mcpu=native` to the features that the kernel reports.
    """
    script = folder / "cc"
    rewriting = _REPLACE_NATIVE.format(shlex.join(cpu.native_arm64_flags())) if cpu.machine() == "arm64" else ""
    script.write_bytes(os.fsencode(f'#!/bin/sh\n{rewriting}exec {shlex.join(command)} "$@"\n'))
    script.chmod(0o755)
    return script


@functools.cache
def output_of(*command: str) -> str:
    """What a probe prints; empty if this machine lacks it."""
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=20, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""


@functools.cache
def find_llvm() -> Path | None:
    """The newest libLLVM that suits every profile, else the newest. tinygrad would take the first that it meets."""
    if named := os.environ.get("LLVM_PATH"):
        return Path(named).resolve() if Path(named).is_file() else None
    if sys.platform == "darwin":
        found = [path for root in ("/opt/homebrew", "/usr/local") for path in Path(root).glob(_BREW_LLVM)]
    else:
        found = [
            Path(path) for folder in library_folders() for path in glob.glob(f"{glob.escape(str(folder))}/libLLVM*.so*")
        ]
    versions = {}
    for path in (path.resolve() for path in found if path.is_file()):
        if (version := _version_in_name(path)) >= OLDEST_LLVM:
            versions[version] = path
    return versions[max(versions, key=lambda version: (version <= NEWEST_LLVM_FOR_AMD, version))] if versions else None


_BREW_LLVM = "opt/llvm*/lib/libLLVM.dylib"
_ASK_LLVM = """
import ctypes, sys
major = ctypes.c_uint()
ctypes.CDLL(sys.argv[1]).LLVMGetVersion(ctypes.byref(major), None, None)
print(major.value)
"""


def _version_in_name(llvm: Path) -> int:
    match = re.search(r"libLLVM(?:-|\.so\.)(\d+)", llvm.name) or re.search(r"/llvm[@/](\d+)", str(llvm))
    return int(match[1]) if match else 0


def llvm_version(llvm: Path) -> int:
    """0 if unknown. A file in LLVM_PATH can have any name, so then the library itself is asked."""
    return _version_in_name(llvm) or int(output_of(sys.executable, "-I", "-c", _ASK_LLVM, str(llvm)) or 0)


def identity_of(library: Path) -> str:
    """libLLVM takes half a second to hash. Its start has the linker's id for it, and its end the sections' sizes."""
    with library.open("rb") as file:
        start, size = file.read(_ENDS_BYTES), file.seek(0, os.SEEK_END)
        file.seek(max(size - _ENDS_BYTES, 0))
        return hashlib.sha256(b"%d %b %b" % (size, start, file.read())).hexdigest()


def library_folders() -> list[Path]:
    named = [folder for folder in os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep) if folder]
    usual = [f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/lib64", "/usr/lib", "/usr/local/lib"]
    return [Path(folder) for folder in (*named, *usual)]


def has_usb_gpu(ids: Collection[str] = USB_GPU_IDS, product: re.Pattern[str] | None = None) -> bool:
    def fact(device: Path, name: str) -> str:
        return (device / name).read_text(errors="replace").strip()

    for device in USB_DEVICES.glob("*"):
        with contextlib.suppress(OSError):
            has_id = f"{fact(device, 'idVendor')}:{fact(device, 'idProduct')}" in ids
            if has_id and (product is None or product.fullmatch(fact(device, "product"))):
                return True
    return False


def require(profile: Profile, named_clang: str | None, *, uses_tinygrad: bool = True) -> None:
    """Only a job that really compiles asks for these, so a robot without them can still fetch."""
    if profile.needs_clang and not find_clang(named_clang):
        if named_clang:
            raise Error(f"TINYGRAD_CC is {named_clang!r}, which is not a program here. Mend or unset it.")
        raise Error("there is no C compiler. Run `pip install ziglang`, or name a clang in TINYGRAD_CC.")
    if profile.interface == "USB" and not profile.cross and not has_usb_gpu():
        raise Error(
            f"profile {profile.name} needs a USB GPU ({' or '.join(USB_GPU_IDS)}). Plug it in, or use cross-amd."
        )
    if profile.renderer == "LLVM" and uses_tinygrad:
        _require_llvm(profile)
    if profile.renderer == "IR3" and not package_version("tinymesa"):
        raise Error(f"profile {profile.name} needs tinymesa. Run `pip install 'scons-tinygrad[qcom]'`.")


def _require_llvm(profile: Profile) -> None:
    is_amd, llvm = profile.device == Device.AMD, find_llvm()
    versions = f"{OLDEST_LLVM} to {NEWEST_LLVM_FOR_AMD}" if is_amd else f"{OLDEST_LLVM} or later"
    if not llvm:
        raise Error(f"profile {profile.name} needs libLLVM {versions}. {LLVM_REMEDY}")
    if is_amd and (version := llvm_version(llvm)) > NEWEST_LLVM_FOR_AMD:
        raise Error(
            f"{llvm} is libLLVM {version}, which crashes on AMD kernels. "
            f"Profile {profile.name} needs libLLVM {versions}. {LLVM_REMEDY}"
        )


def import_from_checkout(project: Path) -> None:
    """Makes a command import the tinygrad that a build in `project` would use."""
    root = Path(project, os.environ.get("TINYGRAD_ROOT", "").removeprefix("#") or "tinygrad_repo").absolute()
    if (root / "tinygrad" / "__init__.py").is_file():
        sys.path.insert(0, str(root))
