"""The one C runtime, which a pickle holds as machine code and a library compiles with its public functions."""

import re
from pathlib import Path

FOLDER = Path(__file__).parent
_DEVICES = {"CPU": "cpu.c", "CUDA": "cuda.c", "CL": "opencl.c"}


def source_of(name: str) -> str:
    """Returns a file with the files that it includes in place, as the compiler and its cache take one text."""
    text = (FOLDER / name).read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.*)"\n', lambda included: source_of(included[1]), text)


def core_files(device: str) -> list[str]:
    """Returns what a pickle and a library have in common, in order."""
    return ["program.c", "device.h", _DEVICES[device], "model.c"]


def embedded_source(device: str, *, emulates: bool) -> str:
    """Returns the runtime of a pickle."""
    files = "freestanding.h", *core_files(device), "embedded.c"
    return "#define EMULATES\n" * emulates + "".join(map(source_of, files))
