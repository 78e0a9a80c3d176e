"""Writes a Program with its machine code as one run of bytes, which runtime/binding.py reads.

It starts with eight bytes that name the format, a little-endian int64 length, and that much JSON. The sections follow
at the next multiple of 64. The JSON gives each one's distance from there and its size, so it can be read without
running anything. The weights come last, and are stored as the kernels read them, so that they can be mapped.
"""

import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..formats.artifact import Device
from ..formats.ports import ports_among
from . import Program, Role
from .call_form import CallForm
from .description import description_of, words

MAGIC, FORMAT = b"STGPROG\0", 1
ALIGNMENT = 64


@dataclass(frozen=True)
class Kernels:
    """A Program's kernels, compiled, in the form that one of the runtime's devices reads."""

    data: bytes
    device: str  # CPU, CUDA or CL
    cpu_features: tuple[str, ...] = ()  # that they may use
    emulates: bool = False  # they are a GPU's, built to run on this machine's CPU

    @property
    def are_executable(self) -> bool:
        return self.device == Device.CPU


@dataclass(frozen=True)
class RuntimeCode:
    """The C runtime for one kind of machine. The numbers are distances from the start of the code."""

    code: bytes
    variables: tuple[int, int]  # the start and the end of memory that must be writable, and zeros
    exports: dict[str, int]
    imports: dict[str, int]  # where to write the address of each of the C library's functions


def all_but_the_weights(
    program: Program, kernels: Kernels, runtimes: Mapping[str, RuntimeCode], forms: Sequence[CallForm] = ()
) -> bytes:
    """`runtimes` are by machine, and `forms` by variant. The result's length is a multiple of ALIGNMENT."""
    sections, interfaces = bytearray(), [own.interface for own in program.variants]
    ports = ports_among(interfaces)

    def added(data: bytes) -> list[int]:
        start = len(sections)
        sections.extend(data + bytes(-len(data) % ALIGNMENT))
        return [start, len(data)]

    header: dict[str, Any] = {
        "format": FORMAT,
        "variants": [
            {
                "label": own.variant.label,
                "call_form": form,
                "inputs": numbers.inputs,
                "outputs": numbers.outputs,
                "has_ranges": bool(own.variant.dimensions),
            }
            for own, form, numbers in zip(interfaces, forms, ports)
        ],
        "port_count": 1 + max(ports[-1].outputs.values()),
        "description": added(description_of(program)),
        # A GPU's kernels are mostly text.
        "kernels": added(kernels.data if kernels.are_executable else zlib.compress(kernels.data)),
        "runs_on_a_gpu": not kernels.are_executable,
        "device": kernels.device,
        "runtimes": {machine: vars(own) | {"code": added(own.code)} for machine, own in runtimes.items()},
    }
    text = json.dumps(header | {"weights": [len(sections), program.bytes_of(Role.CONSTANT)]}).encode()
    text += b" " * (-(len(MAGIC) + 8 + len(text)) % ALIGNMENT)
    return MAGIC + words(len(text)) + text + sections
