"""Counts what a pickle's Adreno kernels issue, from Mesa's machine code. No device is needed.

An issue slot is one cycle of one thread: an instruction that repeats, or is followed by idle cycles, takes several.
A loop counts once for each iteration, and both sides of a branch count. Waves are the groups of threads that a shader
core can hold at once, which a kernel's registers limit; with more of them it hides more of the memory's latency.

Usage: python -m benchmarks.adreno_instructions PICKLE, which prints a JSON list of its launches.
"""

import contextlib
import io
import json
import math
import pickle
import re
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from tinygrad.runtime.support.compiler_mesa import IR3Compiler, disas_adreno
from tinygrad.uop.ops import Ops

from scons_tinygrad.adapter import launches, stand_in
from scons_tinygrad.formats import manifest, parts


@dataclass
class Kernel:
    name: str
    threads: int
    workgroup: int
    slots: int  # of all its threads
    waves: int
    image_reads: int  # of all its threads


def instructions_in(code):
    """Up to the one that ends the kernel. The disassembler prints a label in place of the first one that it marks."""
    with contextlib.redirect_stdout(io.StringIO()) as listing:
        disas_adreno(code)
    numbered = re.findall(r"^(\d{4,}) \[\w+\] +(.*[^:\s])\s*$", listing.getvalue(), re.M)
    by_place = {int(place): text for place, text in numbered}
    end = max(place for place, text in by_place.items() if re.search(r"\bend\b", text))
    return [by_place.get(place, "nop") for place in range(end + 1)]


def executions_of(instructions, iterations):
    """How often a thread runs each instruction. `iterations` has the count of each loop that tinygrad wrote."""
    ends = {}
    for place, text in enumerate(instructions):
        if jump := re.search(r"\b(?:br|braa|brao|jump)\b.*#(?:l(\d+)|(-\d+))", text):
            target = int(jump[1]) if jump[1] else place + int(jump[2])
            if target <= place:
                ends[target] = place
    iterations, counts = list(iterations), [1] * len(instructions)
    while len(iterations) > len(ends):
        iterations.remove(min(iterations))  # Mesa unrolls the shortest
    for (start, end), times in zip(sorted(ends.items()), iterations, strict=True):
        counts[start : end + 1] = [count * times for count in counts[start : end + 1]]
    return counts


def slots_of(instruction):
    return 1 + sum(map(int, re.findall(r"\((?:rpt|nop)(\d)\)", instruction)))


def kernel_of(program):
    lowered, binary = (next(part for part in program.src if part.op is op) for op in (Ops.LINEAR, Ops.BINARY))
    variant, _, _, code = IR3Compiler.unpack_lib(binary.arg)
    instructions = instructions_in(code)
    counts = executions_of(instructions, (int(uop.vmax) + 1 for uop in lowered.src if uop.op is Ops.RANGE))
    workgroup = math.prod(program.arg.local_size or ())
    threads = round(math.prod(program.arg.global_size) * workgroup)
    return Kernel(
        program.arg.function_name,
        threads,
        workgroup,
        threads * sum(count * slots_of(text) for count, text in zip(counts, instructions)),
        variant.info.max_waves,
        threads * sum(count for count, text in zip(counts, instructions) if "isam" in text),
    )


def kernels_in(path):
    """Of one of our artifacts, or of a plain pickle."""
    pieces = [path] if not Path(f"{path}.json").exists() else parts.checked_paths(path, manifest.read(path))
    jit = pickle.loads(b"".join(piece.read_bytes() for piece in pieces))
    programs = (call.src[0] for call in launches.calls_in(jit.captured.linear))
    return [kernel_of(program) for program in programs if program.op is Ops.PROGRAM]


if __name__ == "__main__":
    stand_in.install("QCOM")
    print(json.dumps([asdict(kernel) for kernel in kernels_in(Path(sys.argv[1]))]))
