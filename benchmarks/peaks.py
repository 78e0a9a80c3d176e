"""The arithmetic and the memory bandwidth of one core, from loops in C that do nothing else. It needs `cc`."""

import ctypes
import re
import statistics
import subprocess
import time
from pathlib import Path

import numpy as np

from .harness import table

_PRODUCT = re.compile(r"matmul|conv|attention|depthwise|winograd_\d")


class Peaks:
    def __init__(self, work):
        flags, library = ("-O2", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"), work / "peaks.so"
        subprocess.run(["cc", *flags, Path(__file__).with_suffix(".c"), "-o", library], check=True)
        self._library = ctypes.CDLL(str(library))

    def per_second(self, name, *arguments):
        """Returns None where the CPU lacks the instruction."""
        if not (function := getattr(self._library, name, None)):
            return None
        function.restype, rates = ctypes.c_double, []
        for _ in range(5):
            start = time.perf_counter()
            rates.append(function(*arguments) / (time.perf_counter() - start))
        return statistics.median(rates)


def operations_in(kernels):
    """Counts those of the products, as the kernels compute them: Winograd's transform leaves fewer."""
    return sum(kernel.flops for kernel in kernels if _PRODUCT.match(kernel.name))


def run(work):
    peaks, memory = Peaks(work), np.ones(512 << 20, np.uint8)
    rates = {
        "fp32, GFLOP/s": peaks.per_second("floats"),
        "int8 with AVX-512 VNNI, GOP/s": peaks.per_second("bytes"),
        "Reading 512 MiB, GB/s": peaks.per_second(
            "reading", ctypes.c_void_p(memory.ctypes.data), ctypes.c_long(memory.size)
        ),
    }
    table("One core", ["Work", "Peak"], [[title, rate and rate / 1e9] for title, rate in rates.items()])
