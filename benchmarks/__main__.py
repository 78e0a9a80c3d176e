"""Runs us beside the baselines, and prints the tables of docs/benchmarks.md.

Usage: python -m benchmarks [SUITE]...
The suites are cpu, peers, int8, int8_policy, peaks, arm64, bump, release, operators, library, sizes, speech, policies,
large, scale, nodes, adreno, opencl, cross and qcom.
It needs ../shared, cc, libLLVM, llvm-mca 17 or later, nginx and an OpenCL driver.
"""

import sys
import tempfile
from pathlib import Path

from scons_tinygrad.host import cores, cpu

from . import (
    adreno,
    arm64,
    bump,
    cross,
    cross_qcom,
    int8,
    large,
    library,
    nodes,
    opencl,
    operators,
    peaks,
    peers,
    policies,
    release,
    scale,
    sizes,
    speech,
)
from . import cpu as cpu_suite
from .int8 import policy as int8_policy

SUITES = {
    "cpu": cpu_suite,
    "peers": peers,
    "int8": int8,
    "int8_policy": int8_policy,
    "peaks": peaks,
    "arm64": arm64,
    "bump": bump,
    "release": release,
    "operators": operators,
    "library": library,
    "sizes": sizes,
    "speech": speech,
    "policies": policies,
    "large": large,
    "scale": scale,
    "nodes": nodes,
    "adreno": adreno,
    "opencl": opencl,
    "cross": cross,
    "qcom": cross_qcom,
}

if not set(sys.argv[1:]) <= SUITES.keys():
    sys.exit(__doc__)
print(f"{cores.count()} cores of {cpu.name()}, Python {sys.version.split()[0]}")
for name in sys.argv[1:] or SUITES:
    with tempfile.TemporaryDirectory() as work:
        SUITES[name].run(Path(work))
