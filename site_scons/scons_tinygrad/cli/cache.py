"""`cache`: counts and sizes, and pruning."""

from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from ..cache import counters
from ..cache import folder as cache_folder
from ..errors import Error
from . import text

if TYPE_CHECKING:  # Python 3.10 lacks it
    from typing import NotRequired


class Usage(TypedDict):
    hits: int
    misses: int
    folder: NotRequired[str]
    bytes: NotRequired[int]
    uploads: NotRequired[int]


Result = dict[str, Usage]


def run(options: argparse.Namespace) -> Result:
    named = os.environ.get("TINYGRAD_CACHE")
    own = Path(named).expanduser() if named else cache_folder.user_cache_folder()
    if options.cache_dir and not options.cache_dir.is_dir():
        raise Error(f"{options.cache_dir}: no such folder. Name the one given to CacheDir.")
    folders = {"kernel": own, "local": options.cache_dir and options.cache_dir / "tinygrad", "remote": None}
    limit = None if options.prune is None else _bytes(options.prune)
    counts = counters.read(own) if own else {}
    result: Result = {}
    for name, folder in folders.items():
        result[name] = {"hits": counts.get(f"{name}_hits", 0), "misses": counts.get(f"{name}_misses", 0)}
        if folder:
            if limit is not None:
                cache_folder.prune(folder, limit)
            result[name] |= {"folder": str(folder), "bytes": sum(size for _, size, _ in cache_folder.entries(folder))}
    result["remote"]["uploads"] = counts.get("remote_uploads", 0)
    return result


def _bytes(size: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) *(?:([KMGT])I?)?B?", size.strip().upper())
    if not match:
        raise Error(f"--prune is {size!r}. Give a size such as 0, 500M or 2G.")
    return int(float(match[1]) * 1024 ** " KMGT".index(match[2] or " "))


def show(result: Result) -> None:
    labels = {"kernel": "kernels", "local": "CacheDir", "remote": "remote"}
    rows = [
        (
            labels[name],
            found["hits"],
            found["misses"],
            text.size(found["bytes"]) if "bytes" in found else "",
            found.get("folder"),
        )
        for name, found in result.items()
    ]
    text.table([("cache", "hits", "misses", "size", "folder"), *rows])
    print(f"{result['remote']['uploads']} uploads")
