"""Runs artifacts on this machine's OpenCL driver, as it is or as other_opencl.c changes it."""

import functools
import subprocess
import tempfile
import textwrap
from pathlib import Path

from . import devices, needs

_START = "import pathlib, numpy as np, scons_tinygrad\nfrom support import graphs\n"
MATCHES = "graphs.assert_matches(scons_tinygrad.load('m_tinygrad.pkl'), 'm.onnx')"


def headers():
    return needs.present(Path("/usr/include/CL/cl_ext.h").exists(), "OpenCL's headers")


@functools.cache
def _other_driver():
    headers()
    library, source = Path(tempfile.mkdtemp(), "libother.so"), Path(__file__).with_name("other_opencl.c")
    linking = "-Wl,--no-as-needed,-Bsymbolic", "-l:libOpenCL.so.1"
    subprocess.run([needs.program("gcc"), "-shared", "-fPIC", "-w", source, *linking, "-o", library], check=True)
    return library


def other(**settings):
    """Returns the variables for a driver with these settings, which are other_opencl.c's in small letters."""
    needs.opencl()
    return {"OPENCL_PATH": _other_driver()} | {f"OTHER_{name.upper()}": value for name, value in settings.items()}


def run(project, code, env=None):
    needs.opencl()
    return devices.run(project, _START + textwrap.dedent(code), env=env)


def refusal(project, env, artifact="m_tinygrad.pkl"):
    """Returns the message with which `load` refuses an artifact."""
    return project.command("bench", artifact, env=env, status=1)
