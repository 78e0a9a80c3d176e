"""A Program as the C of a library: the runtime, its public functions, and the files of bytes that it includes."""

import itertools
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..formats.artifact import weights_path
from ..formats.manifest import GENERATOR, LENGTHS, Manifest
from ..formats.ports import ports_among
from ..host import cpu
from ..job import Job
from ..library.names import Entry, of_library, string_literal
from ..program import Program, Role
from ..program.description import description_of
from ..program.file import Kernels
from ..runtime import c
from . import weights_file
from .progress import reported_weights

OWN, TWIN = "own", "twin"  # the stems of their files. A twin has kernels for this machine


def array(declaration: str, items: Iterable[object]) -> str:
    return f"static const {declaration} = {{{', '.join(map(str, items))}}};\n"


def record(*fields: object) -> str:
    return f"{{{', '.join(map(str, fields))}}}"


def write_sources(job: Job, manifest: Manifest, program: Program, kernels: Kernels, twin: Kernels | None) -> Manifest:
    """Returns the manifest, with any file of weights. The C includes vectors.h, which awaits the reference."""
    (names, _), ports = of_library(manifest), ports_among([own.interface for own in manifest.variants])
    members = {
        numbers[member.spec.name]: place
        for entry in names.entries
        for variant in entry.variants
        for numbers, struct in ((ports[variant].inputs, entry.inputs), (ports[variant].outputs, entry.outputs))
        for place, member in enumerate(struct)
        if member.spec.name in numbers
    }
    (folder := job.library_folder).mkdir(exist_ok=True)
    if (weight_bytes := program.bytes_of(Role.CONSTANT)) > job.request.embedded_bytes:
        piece, checksum = weights_file.write(weights_path(job.output), program)
        facts = {
            "WEIGHTS_FILE": string_literal(os.fsencode(piece.name)),
            "WEIGHT_BYTES": f"{weight_bytes}L",
            "WEIGHTS_CHECKSUM": f"{checksum}UL",
        }
        manifest = replace(manifest, weights=piece)
        of_weights = "\n".join(f"#define {name} {value}" for name, value in facts.items())
    else:
        with (folder / "weights").open("wb") as file:
            file.writelines(reported_weights(program))
        of_weights = 'INCLUDE_BYTES(weights, "weights", READ_ONLY)'
    (folder / "description").write_bytes(description_of(program, members))
    for stem, own in {OWN: kernels, TWIN: twin}.items():
        if own:
            (folder / stem).write_bytes(own.data)
            (folder / f"{stem}.c").write_text(_source_of(manifest, own, stem, of_weights), encoding="utf-8")
    return manifest


def _source_of(manifest: Manifest, kernels: Kernels, kernels_file: str, of_weights: str) -> str:
    title, (names, seal), variants = manifest.file.name, of_library(manifest), manifest.variants
    ports = ports_among([own.interface for own in variants])
    features = cpu.places_of(kernels.cpu_features, is_macos="macos" in manifest.target.platform)
    definitions = {
        "MODEL_NAME": string_literal(title[-100:]),
        "TARGET": string_literal(manifest.target.arch),
        "IS_ARCHIVE": int(title.endswith(".a")),
        "PLAIN(name)": f"{names.prefix}_##name",
        "SEALED(name)": f"{names.prefix}_##name##_{seal}",
        "PORT_COUNT": 1 + max(ports[-1].outputs.values()),
        "ENTRY_COUNT": len(names.entries),
        "STATE_COUNT": len(names.state),
        "GENERATOR_PORT": ports[0].state.get(GENERATOR, "NONE"),
        "LENGTH_COUNT": max((spec.size for own in variants for spec in own.outputs if spec.name == LENGTHS), default=0),
    } | ({"EMULATES": ""} if kernels.emulates else {})
    files = "vectors.h", *c.core_files(kernels.device), "weights_file.c", "library.c", "self_test.c"
    parts = [
        *(f"#define {name} {value}" for name, value in definitions.items()),
        '#include "library.h"',
        array("Feature features[]", [*(record(string_literal(name), *place) for name, *place in features), "{0}"]),
        'INCLUDE_BYTES(description, "description", READ_ONLY)',
        of_weights,
        f'INCLUDE_BYTES(kernels, "{kernels_file}", {"EXECUTABLE" if kernels.are_executable else "READ_ONLY"})',
        array("Entry entries[]", map(_entry_record, names.entries)),
        *(f'#include "{file}"' for file in files),
        *(line for number, entry in enumerate(names.entries) for line in _functions_of(number, entry)),
    ]
    return "\n".join(parts) + "\n"


def _entry_record(entry: Entry) -> str:
    sides = (record(*map(string_literal, (own.identifier, own.sizes, own.if_too_large))) for own in entry.sides)
    spans = (
        record(span[0], span[-1], span.step)
        for variant in zip(*(side.spans for side in entry.sides))
        for span in variant
    )
    counts = len(entry.variants), len(entry.inputs), len(entry.sides), sum(side.has_range for side in entry.sides)
    arrays = f"(const Side[]){record(*sides, '{0}')}", f"(const Span[]){record(*spans, '{0}')}"
    return record(entry.variants.start, *counts, *arrays)


def _functions_of(number: int, entry: Entry) -> Iterator[str]:
    yield f"ENTRY({entry.function}, {number})"
    for member in (member for member in entry.outputs if member.has_shape_function):
        sides = list[int]()
        for spec in member.specs:
            pairs = itertools.zip_longest(spec.shape, spec.lengths)
            sides += [1] * (member.rank - len(spec.shape))
            sides += [size if place is None else -1 - place for size, place in pairs]
        work = f"copy_shape(it, {number}, (const int64_t[]){record(*sides)}, {member.rank}, shape)"
        yield f"PUBLIC(void, {entry.stem}{member.identifier}_shape, (const Instance *it, int64_t *shape), {work})"
