"""`profile`: each kernel's ONNX nodes, its time, and how much of the machine it uses."""

import argparse
import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import TypedDict

from ..errors import Error
from ..formats.events import KernelCost, shares_of_machine, title_of
from ..formats.files import write_json
from ..runtime import costs
from . import text
from .opened import Opened, refuse_library, runs_of


class Result(TypedDict):
    kernels: list[KernelCost]
    total_ms: float
    peak_gflops: float | None
    peak_gigabytes_per_second: float | None


def run(options: argparse.Namespace) -> Result:
    runs, opened = runs_of(options), Opened(options.artifact, options)
    refuse_library(opened.path, opened.manifest)
    if opened.manifest and not opened.manifest.kernels:
        raise Error(f"{opened.path}: the tinygrad that built it does not show its kernels. Try `bench`.")
    peaks = costs.peaks_for(opened.manifest)
    opened.model._padded()(opened.sample(1))
    kernels = costs.of_a_step(opened.engine, opened.manifest, peaks, runs, statistics.median)
    if options.trace:
        spans = [kernel["ms"] * 1e3 for kernel in kernels]
        events = [
            {"name": title_of(kernel), "ph": "X", "pid": 1, "tid": 1, "ts": start, "dur": span, "args": kernel}
            for kernel, start, span in zip(kernels, itertools.accumulate(spans, initial=0.0), spans)
        ]
        write_json(options.trace, {"traceEvents": events})
    return {
        "kernels": kernels,
        "total_ms": sum(kernel["ms"] for kernel in kernels),
        "peak_gflops": peaks.flops / 1e9 or None,
        "peak_gigabytes_per_second": peaks.traffic / 1e9 or None,
    }


def _grouped(kernels: Sequence[KernelCost]) -> list[KernelCost]:
    """Joins the kernels of one name and size, such as those of a network's equal layers. The slowest come first."""
    groups = defaultdict[str, list[KernelCost]](list)
    for kernel in kernels:
        groups[f"{kernel['name']} {kernel['global_size']} {kernel['local_size']}"].append(kernel)
    return sorted(map(_joined, groups.values()), key=lambda kernel: -kernel["ms"])


def _joined(kernels: Sequence[KernelCost]) -> KernelCost:
    """It has the nodes of the first, and rates that are averaged over the time of them all."""
    whole = kernels[0].copy()
    whole["runs"], whole["share"] = sum(own["runs"] for own in kernels), sum(own["share"] for own in kernels)
    whole["ms"] = sum(own["ms"] for own in kernels)
    for rate in ("gflops", "gigabytes_per_second", "share_of_arithmetic", "share_of_bandwidth"):
        whole[rate] = sum((own[rate] or 0) * own["ms"] for own in kernels) / (whole["ms"] or 1) or None
    return whole


def show(result: Result) -> None:
    def sizes(values: Sequence[int] | None) -> str:
        return "x".join(map(str, values or "-"))

    def rate(value: float | None) -> str:
        return f"{value:.1f}" if value else ""

    rows = [
        (
            title_of(kernel) if kernel["nodes"] else "",
            kernel["name"] + f" x{kernel['runs']}" * (kernel["runs"] > 1),
            *map(sizes, (kernel["global_size"], kernel["local_size"])),
            f"{kernel['ms']:.3f}",
            f"{kernel['share']:.1%}",
            *map(rate, (kernel["gflops"], kernel["gigabytes_per_second"])),
            *shares_of_machine(kernel),
        )
        for kernel in _grouped(result["kernels"])
    ]
    peaks = [rate(result["peak_gflops"]), rate(result["peak_gigabytes_per_second"])]
    text.table(
        [
            ("nodes", "kernel", "global", "local", "ms", "share", "GFLOP/s", "GB/s", "arithmetic", "bandwidth"),
            *rows,
            ("total", "", "", "", f"{result['total_ms']:.3f}"),
            *[("the machine's peak", *[""] * 5, *peaks)] * any(peaks),
        ]
    )
