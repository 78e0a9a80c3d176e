"""`workgroups`: times workgroup sizes on the target. It launches the built kernels, so it needs no compiler."""

import argparse
import math
from typing import Any, TypedDict

from ..adapter import workgroups
from ..adapter.launches import Launch
from ..errors import Error
from ..formats import manifest as manifests
from ..formats import tuning
from .opened import Opened

MAX_CANDIDATES = 48
_REPEATS = 3


class Result(TypedDict):
    record: str
    kernels: int
    before_ms: float
    after_ms: float


def run(options: argparse.Namespace) -> Result:
    opened = Opened(options.artifact, options)
    manifest = opened.manifest
    if (
        not manifest
        or manifest.kind == "thneed"
        or manifest.flags.get("NOLOCALS") != "1"
        or not all(kernel.id for kernel in manifest.kernels)
    ):
        raise Error(
            f"{opened.path}: its kernels fix their own workgroups. This is for qcom and cross-qcom, with tinygrad 0.14."
        )
    tuning.read(options.record)
    opened.model._padded()(opened.sample(1))
    launches = [launch for launch in opened.engine.launches if launch.program is not None]  # type: ignore[attr-defined]
    best: dict[str | None, tuple[float, float, tuple[int, ...] | None]] = {}
    for launch, kernel in zip(launches, manifest.kernels):
        if kernel.id not in best:
            best[kernel.id] = _search(launch)
    # A kernel that is not named would be dropped from the record, so those of the other variants are.
    entries: dict[str, Any] = {
        own.id: {} for each in manifests.read(opened.path).variants for own in each.kernels if own.id
    }
    entries |= {name: {"workgroup": list(size)} if size else {} for name, (_, _, size) in best.items() if name}
    tuning.merge(
        options.record, manifest.name, tuning.target_key(manifest.target.device, manifest.target.arch), entries
    )
    results = [best[kernel.id] for kernel in manifest.kernels]
    before, after = 1e3 * sum(result[0] for result in results), 1e3 * sum(result[1] for result in results)
    return {"record": str(options.record), "kernels": len(best), "before_ms": before, "after_ms": after}


def _search(launch: Launch) -> tuple[float, float, tuple[int, ...] | None]:
    def seconds(size: tuple[int, ...] | None) -> float:
        return min(launch.seconds(size) for _ in range(_REPEATS))

    before = seconds(None)
    if not launch.takes_any_workgroup:
        return before, before, None
    limit = getattr(launch.runtime(), "max_threads", 256)
    sizes = sorted(workgroups.dividing(launch.work_items, limit), key=lambda size: -math.prod(size))
    # Small workgroups leave the GPU idle, so the sample is spread over the larger half.
    sizes = sizes[: max(len(sizes) // 2, MAX_CANDIDATES)]
    after, size = min((seconds(size), size) for size in sizes[:: -(-len(sizes) // MAX_CANDIDATES)])
    return before, min(before, after), size if after <= before else launch.local_size


def show(result: Result) -> None:
    print(
        f"{result['kernels']} kernels: {result['before_ms']:.2f} ms -> {result['after_ms']:.2f} ms. "
        f"Commit {result['record']}, and build again."
    )
