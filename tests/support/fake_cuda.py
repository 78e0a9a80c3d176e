"""This machine's NVIDIA GPU or, if it has none, a fake driver that runs each kernel's own source on the host."""

import ctypes
import functools
import os
import subprocess
import sys
from pathlib import Path

from scons_tinygrad.host import toolchain

from . import devices, needs

SOURCES = needs.ROOT / "site_scons/scons_tinygrad/backends/gpu"
# Stands before clang. Beside each kernel's PTX it builds a library for the host, and names that in the PTX.
_WRAPPER = """#!{python} -IS
import hashlib, os, pathlib, subprocess, sys
command = [*{clang!r}, *sys.argv[1:]]
if not any("nvptx" in word for word in command):
    os.execv(command[0], command)
source = sys.stdin.read()
ptx = subprocess.run(command, input=source, text=True, stdout=subprocess.PIPE, check=True).stdout
name = hashlib.md5(source.encode()).hexdigest()
for_the_host = source
for names in (("nvidia.h", "host.h"), ("nvidia_staging.h", "host_staging.h")):
    for_the_host = for_the_host.replace(*(pathlib.Path({sources!r}, own).read_text() for own in names))
flags = "-x c - -O1 -march=native -w -fwrapv -fno-strict-aliasing -fno-math-errno -ffreestanding -fPIC -shared"
command = [{linking!r}, *flags.split(), "-nostdlib", "-o", f"{folder}/{{name}}.so"]
subprocess.run(command, input=for_the_host, text=True, check=True)
print(ptx, f".global .u8 built_for_the_host_{{name}};", sep="\\n")
"""


def is_real():
    return bool(toolchain.output_of("nvidia-smi", "--list-gpus"))


@functools.cache
def variables():
    """For a build with the `cuda` profile, and for a process that loads what it built."""
    if is_real():
        return {}
    linking, folder = needs.program("clang-19"), Path(os.environ["TINYGRAD_LOCK_DIR"], "cuda")
    folder.mkdir()
    flags = ["-shared", "-fPIC", "-O1", "-w", f'-DFOLDER="{folder}"', "-Wl,-soname,libcuda.so.1"]
    subprocess.run([linking, *flags, Path(__file__).with_suffix(".c"), "-o", folder / "libcuda.so.1"], check=True)
    wrapper = folder / "clang"
    wrapper.write_text(
        _WRAPPER.format(
            python=sys.executable,
            clang=toolchain.find_clang(None),
            sources=str(SOURCES),
            linking=linking,
            folder=folder,
        )
    )
    wrapper.chmod(0o755)
    return {"LD_LIBRARY_PATH": folder, "TINYGRAD_CC": wrapper}


def count_of(name):
    """One of the fake driver's counters, in a process that uses it."""
    return ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), name).value


def arch():
    capability = toolchain.output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader") or "9.0"
    return f"sm_{capability.split()[0].replace('.', '')}"


def run(project, code):
    """A script that can open the GPU, and import `support`."""
    return devices.run(project, code, env=variables() | {"PYTHONPATH": os.environ.get("PYTHONPATH")})
