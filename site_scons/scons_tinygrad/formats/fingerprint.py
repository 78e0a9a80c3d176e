"""One digest of the tinygrad sources that a device can use. Version strings are no guide: pickles break within days."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from .files import sha256_file, sha256_json

EVERYTHING = "ALL"

# Files are left out by name, so that anything new in tinygrad counts until someone decides otherwise.
_NEVER_USED = (
    r"viz/ llm/ apps/ runtime/ops_(dsp|webgpu|tinyfs)\. "
    r"runtime/autogen/(qcom_dsp|webgpu|avcodec|libclang|ggml_common)\."
)
_USED_ONLY_BY = {
    "AMD": r"runtime/ops_(amd|hip)\. renderer/amd/ runtime/support/(am/|amd\.|compiler_amd\.) "
    r"runtime/autogen/(am/|amd|comgr|hip\.|hsa\.|kfd\.|rocprof\.|sqtt\.)",
    "NV": r"runtime/ops_nv\. runtime/support/nv/ runtime/autogen/nv[_./]",
    "CUDA": r"runtime/(ops_|graph/|autogen/|support/compiler_)cuda\. runtime/autogen/(nvrtc|nvjitlink)\.",
    "QCOM": r"runtime/(ops_|support/compiler_|autogen/llvm_)qcom\. runtime/autogen/kgsl\.",
    "METAL": r"runtime/(ops_|graph/|autogen/)metal\.",
    "CL QCOM": r"runtime/ops_cl\. runtime/autogen/opencl\.",  # tinygrad 0.12 compiles for QCOM through OpenCL
}


@dataclass(frozen=True)
class Fingerprint:
    version: str
    digest: str
    scope: str  # the device whose files were hashed, or EVERYTHING

    def __str__(self) -> str:
        return f"tinygrad {self.version} ({self.digest[:12]})"


def source_files(package: Path, scope: str) -> list[str]:
    unused = [_NEVER_USED, *(names for devices, names in _USED_ONLY_BY.items() if scope not in devices.split())]
    left_out = re.compile("(?!)" if scope == EVERYTHING else "|".join(" ".join(unused).split()))
    found = []
    for folder, subfolders, names in os.walk(package, followlinks=True):
        prefix = f"{folder}/"[len(str(package)) + 1 :]
        subfolders[:] = [
            name for name in subfolders if name != "__pycache__" and not left_out.match(f"{prefix}{name}/")
        ]
        # Editors' lock and backup files cannot be imported.
        found += [prefix + name for name in names if name.endswith(".py") and name[:-3].isidentifier()]
    return sorted(name for name in found if not left_out.match(name))


def file_hashes(package: Path, scope: str, hash_file: Callable[[str], str] = sha256_file) -> dict[str, str]:
    return {name: hash_file(f"{package}/{name}") for name in source_files(package, scope)}


def of(package: Path, scope: str, hashes: dict[str, str] | None = None) -> Fingerprint:
    return Fingerprint(version_of(package), sha256_json(hashes or file_hashes(package, scope)), scope)


def version_of(package: Path) -> str:
    """For people to read; nothing is decided by it."""
    for record in package.parent.glob("tinygrad-*.dist-info"):
        return record.stem.partition("-")[2]
    project = package.parent / "pyproject.toml"
    match = re.search(rb'^version = "(.*)"', project.read_bytes(), re.MULTILINE) if project.is_file() else None
    return match[1].decode() if match else "unversioned"


def openpilot_helpers_of(package: Path) -> Path:
    """Since September 2026 a checkout of tinygrad has the writer and the reader of openpilot's container."""
    return package.parent / "examples/openpilot/helpers.py"


def has_legacy_flags(package: Path) -> bool:
    """Up to 0.12, DEV named only a device. Only the signs of an old tinygrad can be known, so those are looked for."""
    helpers = package / "helpers.py"
    text = helpers.read_bytes() if helpers.is_file() else b""
    return b'"CPU_LLVM"' in text and b"class Target" not in text


def is_before_july(package: Path) -> bool:
    """Until July 2026 its programs named their device, and the adapter does not know those."""
    operations = package / "uop" / "__init__.py"
    return operations.is_file() and b" DEVICE = auto()" in operations.read_bytes()
