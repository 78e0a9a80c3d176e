"""Compiles and links a library's C with zig, which has every platform's headers."""

import os
import subprocess
from pathlib import Path

from ...errors import Error
from ...host import toolchain
from ...runtime import c

# The oldest systems that a library runs on.
_TRIPLES = {
    "x86_64-linux": "x86_64-linux-gnu.2.17",
    "arm64-linux": "aarch64-linux-gnu.2.17",
    "x86_64-macos": "x86_64-macos.11.0",
    "arm64-macos": "aarch64-macos.11.0",
}
# zig takes seconds to build its own helper routines, so none may be needed.
_PLAIN = ("-g0", "-fno-sanitize=all", "-fno-stack-protector", "-fno-stack-check", "-mcpu=baseline")


class Linker:
    """Its files are named from its folder, so that no path gets into them."""

    def __init__(self, folder: Path, platform: str) -> None:
        self._folder, self._is_macos = folder, platform.endswith("macos")
        self._cc = ["cc", "-target", _TRIPLES[platform], *_PLAIN]
        self._atomics = ["-mno-outline-atomics"] * platform.startswith("arm64")

    def compile(self, name: str) -> str:
        flags = "-O2", "-fPIC", "-fvisibility=hidden", "-fno-ident", "-w", *self._atomics
        self._zig(*self._cc, *flags, f"-I{c.FOLDER}", "-c", f"{name}.c", "-o", f"{name}.o")
        return f"{name}.o"

    def archive(self, compiled: str, output: Path) -> None:
        self._zig("ar", f"--format={'darwin' if self._is_macos else 'gnu'}", "rcsD", "archive.a", compiled)
        (self._folder / "archive.a").replace(output)

    def link(self, compiled: str, output: Path) -> None:
        named = ("-install_name", f"@rpath/{output.name}") if self._is_macos else ("-soname", output.name, "-z", "defs")
        options = (word for option in named for word in ("-Xlinker", option))
        self._zig(*self._cc, "-shared", "-rtlib=none", "-O2", "-s", *options, compiled, "-o", "linked")
        (self._folder / "linked").replace(output)

    def _zig(self, *arguments: str) -> None:
        zig = toolchain.package_folder("ziglang")
        if zig is None:
            raise Error("a library is linked by zig, which is not installed. Run `pip install ziglang`.")
        caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), "cache")
        result = subprocess.run(
            [zig / "zig", *arguments], cwd=self._folder, env=os.environ | caches, capture_output=True
        )
        if result.returncode:
            print(messages := result.stderr.decode(errors="replace"))
            cause = next((line for line in messages.splitlines() if "error" in line), f"status {result.returncode}")
            raise Error(f"zig {arguments[0]} fails: {cause}. Check the free space, or upgrade ziglang.")
