"""What each kernel of a step costs, beside the most that the machine can do."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ..formats.artifact import Device
from ..formats.events import KernelCost
from ..formats.manifest import KernelRecord, Manifest, run_order
from ..formats.precision import Precision
from .engine import Engine, KernelTime

# Operations of one multiprocessor in one cycle. Those of tensor cores are by generation, for its fastest part.
_FLOAT_OPERATIONS = 256
_HALF_OPERATIONS = {"sm_87": 2048, "sm_89": 1024, "sm_90": 4096, "sm_100": 8192, "sm_120": 1024}
_MATRIX_SIDE, _COPIED_BYTES, _TRIES = 384, 48 << 20, 4


@dataclass(frozen=True)
class Peaks:
    """In a second. Zero is unknown."""

    flops: float = 0
    traffic: float = 0


def peaks_for(manifest: Manifest | None) -> Peaks:
    if manifest and manifest.target.device == Device.CPU:
        return _of_one_core()
    if manifest and manifest.target.device == Device.CUDA and manifest.stats.get("c_kernels"):
        return _of_nvidia(manifest)
    return Peaks()


def _of_one_core() -> Peaks:
    """As numpy reaches them, in a process that keeps its BLAS to one thread."""

    def fastest(work: Callable[[], object]) -> float:
        spans = []
        for _ in range(_TRIES):
            start = time.perf_counter()
            work()
            spans.append(time.perf_counter() - start)
        return min(spans)

    left, right, product = np.ones((3, _MATRIX_SIDE, _MATRIX_SIDE), np.float32)
    source, target = np.ones((2, _COPIED_BYTES), np.uint8)
    return Peaks(
        2 * _MATRIX_SIDE**3 / fastest(lambda: np.matmul(left, right, product)),
        2 * _COPIED_BYTES / fastest(lambda: np.copyto(target, source)),
    )


def _of_nvidia(manifest: Manifest) -> Peaks:
    from .cuda import bandwidth, driver

    precisions = {Precision(own) for own in manifest.verification.get("precision", {}).values()}
    operations = _HALF_OPERATIONS.get(manifest.target.arch, 0) * (2 if Precision.INT8 in precisions else 1)
    if precisions <= {Precision.FP32}:
        operations = _FLOAT_OPERATIONS if precisions else 0  # a build with no reference records none
    cycles = driver.attribute(driver.KILOHERTZ) * 1e3 * driver.multiprocessors()
    return Peaks(operations * cycles, bandwidth.peak())


def of_a_step(
    engine: Engine, manifest: Manifest | None, peaks: Peaks, rounds: int, typical: Callable[[Sequence[float]], float]
) -> list[KernelCost]:
    timed = list(zip(*(engine.kernel_times() for _ in range(rounds))))
    records = manifest.kernels if manifest and len(manifest.kernels) == len(timed) else [KernelRecord("")] * len(timed)
    runs = Counter(run_order([() if record.has_condition else record.loop for record in records]))
    seconds = [typical([kernel.seconds for kernel in repeats]) for repeats in timed]
    total = sum(each * runs[number] for number, each in enumerate(seconds))

    def cost(kernel: KernelTime, record: KernelRecord, each: float, count: int) -> KernelCost:
        flops, traffic = (amount / each if each else 0 for amount in (kernel.flops, record.traffic))
        return {
            "name": kernel.name,
            "nodes": list(record.nodes),
            "global_size": kernel.global_size,
            "local_size": kernel.local_size,
            "runs": count,
            "ms": each * count * 1e3,
            "share": each * count / total if total else 0,
            "gflops": flops / 1e9 or None,
            "gigabytes_per_second": traffic / 1e9 or None,
            "share_of_arithmetic": flops / peaks.flops if flops and peaks.flops else None,
            "share_of_bandwidth": traffic / peaks.traffic if traffic and peaks.traffic else None,
        }

    return [cost(timed[number][0], record, seconds[number], runs[number]) for number, record in enumerate(records)]
