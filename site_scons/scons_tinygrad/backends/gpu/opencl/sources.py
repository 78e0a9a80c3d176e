"""A Program's kernels as the text that an OpenCL driver compiles, and as the words that runtime/c/opencl.c reads."""

import hashlib
import re
from pathlib import Path

from ....program import Launch, Program, Role
from ....program.description import block, words
from ..kernel import PRELUDE_GOES_HERE
from .kernel import PIXEL

PRELUDE = re.sub(r" *//.*", "", Path(__file__).with_name("prelude.cl").read_text(encoding="utf-8"))


def after_the_prelude(launch: Launch) -> str:
    return (launch.source or "").replace(PRELUDE_GOES_HERE, "")


def uses_doubles(launch: Launch) -> bool:
    return bool(re.search(r"\bf64\b", launch.source or ""))


def encoded(program: Program) -> bytes:
    kernels, launches = program.sources.values(), program.every_launch
    texts = [after_the_prelude(launch) for launch in kernels]
    widest_image = max(
        (
            len(place.buffer.part_at(place.offset)) // (PIXEL * argument.element_bytes)
            for launch in launches
            for place, argument in zip(launch.operands, launch.arguments)
            if argument.is_image
        ),
        default=0,
    )
    together = max((launch.threads for launch in kernels if launch.needs_its_workgroup), default=1)
    parts = [
        block(hashlib.sha256("\0".join([PRELUDE, *texts]).encode()).hexdigest()),
        block(PRELUDE),
        words(any(map(uses_doubles, kernels)), together, widest_image),
    ]
    for role in (Role.CONSTANT, Role.SCRATCH):
        starts = [start for buffer in program.buffers if buffer.role is role for start in buffer.parts]
        parts.append(words(len(starts), len(starts), *starts))
    for launch, text in zip(kernels, texts):
        arguments = [number for argument in launch.arguments for number in argument]
        parts += [words(launch.threads, launch.needs_its_workgroup), block(launch.name), block(text)]
        parts.append(words(len(arguments), *arguments))
    return b"".join(parts)
