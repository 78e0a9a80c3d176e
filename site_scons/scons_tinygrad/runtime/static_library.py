"""Links a static library into a shared one, which Python can open."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ..errors import Error
from ..host import toolchain


def link(archive: Path, shared: Path) -> None:
    """A robot may have its own compiler and no ziglang, and a build machine the reverse."""
    zig, own = toolchain.package_folder("ziglang"), shutil.which("cc")
    if not (own or zig):
        raise Error("a static library must be linked to run, and there is no `cc`. Install gcc, or use shared=True.")
    compiler = [own] if own else [str(zig and zig / "zig"), "cc", "-rtlib=none"]
    before, after = ("-all_load", "-S") if sys.platform == "darwin" else ("--whole-archive", "--no-whole-archive")
    members = f"-Wl,{before}", str(archive.absolute()), f"-Wl,{after}"
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(shared.parent))
    command = [*compiler, "-shared", *members, "-pthread", "-ldl", "-o", str(shared)]
    result = subprocess.run(command, env=os.environ | caches, capture_output=True, text=True, errors="replace")
    if result.returncode:
        cause = result.stderr.strip().partition("\n")[0][-200:]
        raise Error(f"this machine cannot link it ({cause}). Build it for this machine.")
