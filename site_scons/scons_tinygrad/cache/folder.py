"""Where the local caches live, and keeping them to a size."""

import contextlib
import os
import sys
from pathlib import Path

DEFAULT_BYTES = 4 << 30
ROOT = Path("/")


def user_cache_folder() -> Path | None:
    if named := os.environ.get("XDG_CACHE_HOME"):
        return Path(named) / "scons-tinygrad"
    if (ROOT / "AGNOS").is_file() or (ROOT / "TICI").is_file():
        return ROOT / "data/scons-tinygrad-cache"  # the home folder there is 100 MB of memory
    if home := os.environ.get("HOME"):
        return Path(home) / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "scons-tinygrad"
    return None


def entries(folder: Path) -> list[tuple[float, int, Path]]:
    """(last use, size, path), oldest first. Only names of ours count, in case the folder is shared."""
    found = []
    for subfolder in ("ac", "cas", "kernels", "opencl"):
        for path in (folder / subfolder).glob("*"):
            with contextlib.suppress(OSError):
                if len(path.name.lstrip(".").partition(".")[0]) == 64:
                    status = path.stat()
                    found.append((status.st_mtime, status.st_size, path))
    return sorted(found)


def prune(folder: Path, limit: int) -> None:
    """Remove the least recently used files until the rest fit."""
    files = entries(folder)
    total = sum(size for _, size, _ in files)
    for _, size, path in files:
        if total <= limit:
            return
        with contextlib.suppress(OSError):
            path.unlink()
            total -= size


def touch(path: Path) -> None:
    with contextlib.suppress(OSError):
        os.utime(path)
