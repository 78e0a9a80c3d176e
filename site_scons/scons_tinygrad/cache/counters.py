"""Hit and miss counts of a cache folder. Failing to keep them never fails a build."""

import contextlib
from collections import Counter
from pathlib import Path

from ..formats.files import read_state, write_json
from ..formats.locks import editing


def read(folder: Path) -> Counter[str]:
    return Counter({name: count for name, count in read_state(folder / "counters.json").items() if type(count) is int})


def add(folder: Path | None, **counts: int) -> None:
    if folder is None or not any(counts.values()):
        return
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with editing(folder / "counters.json"):
            write_json(folder / "counters.json", read(folder) + Counter(counts))
