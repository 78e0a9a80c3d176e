"""Writes a Program as a pickle, which `pickle.loads` opens with any tinygrad and none of this package.

The pickle holds the Program's file whole, where `load` finds it without unpickling, and the text of a few of our
modules, which make of it an object that is called like a TinyJit.
"""

import itertools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..openpilot import containers
from ..openpilot.containers import Container
from ..program import Program, Role
from .progress import reported_weights

_EMBEDDED = ("adapter/open_cpu.py", "runtime/binding.py", "runtime/tensor_bridge.py", "runtime/program_jit.py")
_PLACEHOLDER = b"\0the Program's file\0"


class _Opening:
    def __reduce__(self) -> tuple[Any, ...]:
        package = Path(__file__).parents[1]
        text = "\n".join((package / name).read_text(encoding="utf-8") for name in _EMBEDDED)
        given = {"text": re.sub(r"(?m)^from \..*\n", "", text), "data": _PLACEHOLDER}
        return eval, ("exec(text, scope := {'__name__': 'scons_tinygrad_program'}) or scope['unpickled'](data)", given)


def write(
    path: Path, start: bytes, program: Program, described: Callable[[Any], Any], container: Container
) -> tuple[int, int]:
    """Returns the place and the size of the Program's file, which is `start` and then the weights.

    `described` puts the JIT into whatever the pickle holds.
    """
    before, _, after = containers.pushing(described(_Opening())).partition(containers.pushing(_PLACEHOLDER)[2:])
    data, size = itertools.chain([start], reported_weights(program)), len(start) + program.bytes_of(Role.CONSTANT)
    return containers.write_around(path, container, before, data, size, after), size
