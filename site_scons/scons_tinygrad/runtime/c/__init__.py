"""The one C runtime, which a pickle holds as machine code and a library compiles with its public functions."""

import re
from pathlib import Path

FOLDER = Path(__file__).parent


def source_of(name: str) -> str:
    """Returns a file with the files that it includes in place, as the compiler and its cache take one text."""
    text = (FOLDER / name).read_text(encoding="utf-8")
    return re.sub(r'(?m)^#include "(.*)"\n', lambda included: source_of(included[1]), text)


def embedded_source(device_file: str, *definitions: str) -> str:
    """Returns the runtime of a pickle. `device_file` is cpu.c or cuda.c."""
    files = "freestanding.h", "program.c", "device.h", device_file, "model.c", "embedded.c"
    return "".join([*(f"#define {name}\n" for name in definitions), *map(source_of, files)])
