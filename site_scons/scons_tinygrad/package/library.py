"""A Program as the C that runtime/library reads, and the two files of bytes that this includes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ..backends.cpu.linking import laid_out
from ..compiler.plan.memory import aligned
from ..errors import Error
from ..formats.manifest import CHECKS, LENGTHS, Interface, TensorSpec, Trouble
from ..host import cpu
from ..library.names import Names, ports_of, string_literal
from ..program import Program, Role
from ..runtime import native as runtime
from . import native

MAX_WEIGHT_BYTES = 7 << 28  # a program's code must reach all its constants with 32 bits
WEIGHTS_FILE = "weights"
_MOST_THREADS = 256
_NONE = "NONE"


@dataclass(frozen=True)
class Code:
    """The kernels, for one engine."""

    engine: str  # a file of runtime/library
    data: bytes
    is_executable: bool
    definitions: str
    extra: str = ""  # the public function that only this engine has


def array(declaration: str, items: Iterable[object]) -> str:
    return f"static const {declaration} = {{{', '.join(map(str, items))}}};\n"


def record(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def _defined(**numbers: object) -> str:
    return "".join(f"#define {name} {number}\n" for name, number in numbers.items())


def _public_in_turn(name: str, parameters: str, work: str) -> str:
    return f"PUBLIC(int, {name}, (Model *model, {parameters}), IN_TURN(model, {work}))"


def for_a_cpu(program: Program, objects: Mapping[str, bytes], features: Sequence[str], *, is_macos: bool) -> Code:
    code, offsets = laid_out(map(objects.__getitem__, native.kernel_sources(program)))
    needs = (record(string_literal(name), *place) for name, *place in cpu.places_of(features, is_macos=is_macos))
    threads = runtime.useful_threads([launch.grid[0] for launch in program.launches])
    definitions = array("long kernel_offsets[]", offsets) + array("Feature features[]", [*needs, "{0}"])
    pin = _public_in_turn("pin", "const int *cores, int count", "pin_threads(&model->engine, cores, count)")
    return Code("cpu.c", code, True, definitions + _defined(USEFUL_THREADS=threads), pin)


def for_a_gpu(
    program: Program, ptx: Mapping[str, bytes], machine_code: Mapping[bytes, bytes], generation: int, *, overlaps: bool
) -> Code:
    data = bytearray()

    def added(piece: bytes) -> int:
        start = len(data)
        data.extend(piece.ljust(aligned(len(piece) + 1), b"\0"))
        return start

    launches, kernels = {launch.source: launch for launch in program.launches}, []
    for source in native.kernel_sources(program):
        text, launch = ptx[source], launches[source]
        places = added(text), added(machine_code[text]) if text in machine_code else _NONE
        kernels.append(record(string_literal(launch.name), *places, launch.threads))
    definitions = array("GpuKernel gpu_kernels[]", kernels) + _defined(GENERATION=generation, OVERLAPS=int(overlaps))
    set_stream = _public_in_turn("set_stream", "void *stream", "change_stream(&model->engine, stream)")
    return Code("cuda.c", bytes(data), False, definitions, set_stream)


def for_an_emulator(program: Program, objects: Mapping[str, bytes]) -> Code:
    code, offsets = laid_out(map(objects.__getitem__, native.kernel_sources(program)))
    return Code("emulated.c", code, True, array("long kernel_offsets[]", offsets))


def write_weights(program: Program, folder: Path) -> None:
    buffer = next((buffer for buffer in program.buffers if buffer.role is Role.CONSTANT), None)
    if buffer and buffer.size > MAX_WEIGHT_BYTES:
        raise Error(
            f"its weights take over {MAX_WEIGHT_BYTES / 2**30} GiB, which no linker can reach. Use TinygradModel."
        )
    (folder / WEIGHTS_FILE).write_bytes(buffer.contents() if buffer and buffer.fill else b"")


def source_of(program: Program, names: Names, seal: str, title: str, target: str, code: Code, code_file: str) -> str:
    """It includes vectors.h, which is written once the reference has run."""
    interface = program.interface
    inputs, outputs = ports_of(interface)
    assert [*program.inputs, *program.outputs] == [*inputs, *outputs]
    sizes = {role: sum(buffer.size for buffer in program.buffers if buffer.role is role) for role in Role}
    checks = (record(string_literal(own.complaint), int(own.trouble == Trouble.CAPACITY)) for own in interface.checks)
    parts = [
        _defined(MODEL_NAME=string_literal(title[-100:]), TARGET=string_literal(target), MOST_THREADS=_MOST_THREADS),
        _defined(IS_ARCHIVE=int(title.endswith(".a"))),
        f"#define PLAIN(name) {names.prefix}_##name",
        f"#define SEALED(name) {names.prefix}_##name##_{seal}",
        '#include "library.h"',
        _defined(
            INPUT_COUNT=len(inputs),
            STATE_COUNT=len(names.state),
            SCRATCH_BYTES=f"{sizes[Role.SCRATCH]}L",
            WEIGHT_BYTES=f"{sizes[Role.CONSTANT]}L",
            LENGTH_COUNT=sum(spec.size for spec in interface.outputs if spec.name == LENGTHS),
            LENGTHS_PORT=outputs.get(LENGTHS, 0),
            CHECK_COUNT=len(interface.checks),
            CHECKS_PORT=outputs.get(CHECKS, 0),
        ),
        array("Port ports[]", _ports(interface, names)),
        array("Check checks[]", [*checks, "{0}"]),
        array("long table[]", native.table_of(program).tolist()),
        code.definitions,
        f'INCLUDE_BYTES(weights, "{WEIGHTS_FILE}", READ_ONLY)',
        f'INCLUDE_BYTES(code, "{code_file}", {"EXECUTABLE" if code.is_executable else "READ_ONLY"})',
        *(f'#include "{file}"' for file in ("vectors.h", code.engine, "model.c", "self_test.c")),
        code.extra,
        *(_shape_function(member.identifier, member.spec) for member in names.outputs if member.spec.lengths),
    ]
    return "\n".join(parts) + "\n"


def _ports(interface: Interface, names: Names) -> Iterable[str]:
    own, outputs = interface.without_empty(), ports_of(interface)[1]
    for side, specs, members in (("input", own.inputs, names.inputs), ("output", own.outputs, names.outputs)):
        places = {member.spec.name: place for place, member in enumerate(members)}
        for spec in specs:
            yield record(
                string_literal(f"{side} {spec.name[:100]!r}"),
                f"OF_{spec.dtype}",
                spec.size,
                spec.size * np.dtype(spec.dtype).itemsize,
                places.get(spec.name, _NONE),
                outputs[own.state[spec.name]] if side == "input" and spec.name in own.state else _NONE,
                _NONE if spec.index_limit is None else spec.index_limit,
            )


def _shape_function(identifier: str, spec: TensorSpec) -> str:
    sizes = (size if place is None else f"model->lengths[{place}]" for size, place in zip(spec.shape, spec.lengths))
    work = ", ".join(f"shape[{axis}] = {size}" for axis, size in enumerate(sizes))
    return f"PUBLIC(void, {identifier}_shape, (const Model *model, int64_t *shape), (void)({work}))"
