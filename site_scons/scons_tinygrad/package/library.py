"""A Program as the C of a library: the runtime, its public functions, and the files of bytes that it includes."""

from collections.abc import Iterable
from pathlib import Path

from ..errors import Error
from ..formats.manifest import LENGTHS, Manifest, TensorSpec
from ..host import cpu
from ..library.names import Names, ports_of, string_literal
from ..program import Program, Role
from ..program.description import description_of, title_of
from ..program.file import Kernels
from ..runtime import c

MAX_WEIGHT_BYTES = 7 << 28  # a program's code must reach all its constants with 32 bits
OWN, TWIN = "own", "twin"  # the stems of their files. A twin has kernels for this machine


def array(declaration: str, items: Iterable[object]) -> str:
    return f"static const {declaration} = {{{', '.join(map(str, items))}}};\n"


def record(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def write_sources(folder: Path, manifest: Manifest, program: Program, kernels: Kernels, twin: Kernels | None) -> None:
    """The C includes vectors.h, which is written once the reference has run."""
    if program.bytes_of(Role.CONSTANT) > MAX_WEIGHT_BYTES:
        raise Error(
            f"its weights take over {MAX_WEIGHT_BYTES / 2**30} GiB, which no linker can reach. Use TinygradModel."
        )
    names = Names(manifest.name, manifest.interface)
    members = {
        title_of(side, member.spec.name): place
        for side, struct in (("input", names.inputs), ("output", names.outputs))
        for place, member in enumerate(struct)
    }
    folder.mkdir(exist_ok=True)
    (folder / "weights").write_bytes(program.weights())
    (folder / "description").write_bytes(description_of(program, members))
    for stem, own in {OWN: kernels, TWIN: twin}.items():
        if own:
            (folder / stem).write_bytes(own.data)
            (folder / f"{stem}.c").write_text(_source_of(manifest, names, own, stem), encoding="utf-8")


def _source_of(manifest: Manifest, names: Names, kernels: Kernels, kernels_file: str) -> str:
    title, (inputs, outputs) = manifest.file.name, ports_of(manifest.interface)
    features = cpu.places_of(kernels.cpu_features, is_macos="macos" in manifest.target.platform)
    definitions = {
        "MODEL_NAME": string_literal(title[-100:]),
        "TARGET": string_literal(manifest.target.arch),
        "IS_ARCHIVE": int(title.endswith(".a")),
        "PLAIN(name)": f"{names.prefix}_##name",
        "SEALED(name)": f"{names.prefix}_##name##_{names.seal(manifest.slices)}",
        "PORT_COUNT": len(inputs) + len(outputs),
        "STATE_COUNT": len(names.state),
        "LENGTH_COUNT": sum(spec.size for spec in manifest.outputs if spec.name == LENGTHS),
        "LENGTHS_PORT": outputs.get(LENGTHS, 0),
    } | ({"EMULATES": ""} if kernels.emulates else {})
    files = "vectors.h", *c.core_files(kernels.device), "library.c", "self_test.c"
    parts = [
        *(f"#define {name} {value}" for name, value in definitions.items()),
        '#include "library.h"',
        array("Feature features[]", [*(record(string_literal(name), *place) for name, *place in features), "{0}"]),
        'INCLUDE_BYTES(description, "description", READ_ONLY)',
        'INCLUDE_BYTES(weights, "weights", READ_ONLY)',
        f'INCLUDE_BYTES(kernels, "{kernels_file}", {"EXECUTABLE" if kernels.are_executable else "READ_ONLY"})',
        *(f'#include "{file}"' for file in files),
        *(_shape_function(member.identifier, member.spec) for member in names.outputs if member.spec.lengths),
    ]
    return "\n".join(parts) + "\n"


def _shape_function(identifier: str, spec: TensorSpec) -> str:
    sizes = (size if place is None else f"it->lengths[{place}]" for size, place in zip(spec.shape, spec.lengths))
    work = ", ".join(f"shape[{axis}] = {size}" for axis, size in enumerate(sizes))
    return f"PUBLIC(void, {identifier}_shape, (const Instance *it, int64_t *shape), (void)({work}))"
