"""The tuning record that users commit: BEAM results and Adreno workgroup sizes.

{"format": 1, "artifacts": {artifact name: {"DEVICE:arch": {kernel id: {"beam", "opts", "workgroup"}}}}}
"""

from pathlib import Path
from typing import Any

from ..errors import Error
from .files import locked, read_versioned, write_json

FORMAT = 1
_REMEDY = "Restore it from version control, or delete it and tune again."


def target_key(device: str, arch: str) -> str:
    return f"{device}:{arch.partition(',')[0]}"


def read(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    artifacts: Any = read_versioned(path, "tuning record", FORMAT, _REMEDY).get("artifacts")
    try:
        records = (kernels for targets in artifacts.values() for kernels in targets.values())
        for entry in (entry for kernels in records for entry in kernels.values()):
            workgroup = entry.get("workgroup", [1, 1, 1])
            if len(workgroup) != 3 or not all(isinstance(size, int) and size > 0 for size in workgroup):
                raise ValueError(f"workgroup {workgroup}")
            if not isinstance(entry.get("beam", 0), int) or any(len(opt) != 3 for opt in entry.get("opts", ())):
                raise ValueError(f"entry {entry}")
    except (AttributeError, TypeError, ValueError) as error:
        raise Error(f"{path}: this is not a valid tuning record ({error}). {_REMEDY}") from None
    return dict(artifacts or {})


def merge(path: Path, artifact_name: str, target: str, kernels: dict[str, Any]) -> None:
    """Record an artifact's kernels. Entries for kernels that it no longer has are dropped."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.parent):
        artifacts = read(path)
        known = artifacts.setdefault(artifact_name, {}).get(target, {})
        merged = {kernel: {**known.get(kernel, {}), **kernels[kernel]} for kernel in sorted(kernels)}
        artifacts[artifact_name][target] = {kernel: entry for kernel, entry in merged.items() if entry}
        write_json(path, {"format": FORMAT, "artifacts": dict(sorted(artifacts.items()))})
