"""The tuning record that users commit: BEAM results, Adreno workgroup sizes, and the tiles of our GPU kernels.

{"format": 1, "artifacts": {artifact name: {"DEVICE:arch": {kernel id: {"beam", "opts", "workgroup", "tile"}}}}}

On AMD and Adreno, an entry for the whole model says in "optimize" whether our kernels were faster than tinygrad's.

Anything else, at any level, is a later release's: it is not read, and it is kept.
"""

from pathlib import Path
from typing import Any

from ..errors import Error
from .files import read_versioned, write_json
from .locks import editing

FORMAT = 1
_ENTRY_KEYS = ("beam", "opts", "workgroup", "tile", "optimize")
_REMEDY = "Restore it from version control, or delete it and tune again."


def target_key(device: str, arch: str) -> str:
    return f"{device}:{arch.partition(',')[0]}"


def read(path: Path) -> dict[str, Any]:
    """The entries by artifact, target and kernel."""
    artifacts: dict[str, Any] = {}
    for name, targets in _tables(_document(path)["artifacts"]).items():
        for target, kernels in _tables(targets).items():
            if ":" in target:
                entries = {kernel: _known(entry) for kernel, entry in kernels.items()}
                artifacts.setdefault(name, {})[target] = {kernel: entry for kernel, entry in entries.items() if entry}
                for entry in entries.values():
                    _check(path, entry)
    return artifacts


def merge(path: Path, artifact_name: str, target: str, kernels: dict[str, Any]) -> None:
    """Record an artifact's kernels. Entries for kernels that it no longer has are dropped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with editing(path):
        read(path)  # a damaged record is refused, not built upon
        document = _document(path)
        targets = _tables(document["artifacts"]).get(artifact_name, {})
        stored = _tables(targets).get(target, {})
        merged = {key: value for key, value in stored.items() if not _known(value)}
        entries = _tables(stored)
        for kernel, found in kernels.items():
            if entry := entries.get(kernel, {}) | found:
                merged[kernel] = entry
        artifacts = document["artifacts"] | {artifact_name: targets | {target: dict(sorted(merged.items()))}}
        write_json(path, document | {"artifacts": dict(sorted(artifacts.items()))})


def _document(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {"format": FORMAT, "artifacts": {}}
    document = read_versioned(path, "tuning record", FORMAT, _REMEDY)
    if not isinstance(document.get("artifacts"), dict):
        raise Error(f"{path}: this is not a valid tuning record (it has no table of artifacts). {_REMEDY}")
    return document


def _tables(level: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {key: value for key, value in level.items() if isinstance(value, dict)}


def _known(entry: Any) -> dict[str, Any]:
    return {key: entry[key] for key in _ENTRY_KEYS if key in entry} if isinstance(entry, dict) else {}


def _check(path: Path, entry: dict[str, Any]) -> None:
    try:
        workgroup = entry.get("workgroup", [1, 1, 1])
        if len(workgroup) != 3 or not all(isinstance(size, int) and size > 0 for size in workgroup):
            raise ValueError(f"workgroup {workgroup}")
        if not isinstance(entry.get("beam", 0), int) or any(len(opt) != 3 for opt in entry.get("opts", ())):
            raise ValueError(f"entry {entry}")
        if not all(isinstance(number, int) for number in entry.get("tile", ())):
            raise ValueError(f"tile {entry['tile']}")
        if not isinstance(entry.get("optimize", False), bool):
            raise ValueError(f"optimize {entry['optimize']!r}")
    except (TypeError, ValueError) as error:
        raise Error(f"{path}: this is not a valid tuning record ({error}). {_REMEDY}") from None
