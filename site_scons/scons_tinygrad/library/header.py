"""A library's header, from its manifest."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from string import Template

from ..formats.artifact import Device
from ..formats.manifest import Manifest, TensorSpec
from .names import Member, Namer, Names, in_comment

_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
_FOR_A_CPU = """\
/* Pins the calling thread to cores[0], and the model's own threads to the next ones in turn. Linux only. */
int ${x}_pin(${x}_model *model, const int *cores, int count);"""
_FOR_A_GPU = """\
/* Puts all later work on this CUstream or cudaStream_t. If every pointer of a step is then on the GPU, and none is
 * of managed memory, the step returns as soon as it is queued. Otherwise it waits for the results. */
int ${x}_set_stream(${x}_model *model, void *stream);"""
_FOR_A_STATE = """\
/* What the next step starts from. Each points to the caller's memory, or is NULL to be left out. */
typedef struct ${x}_state {
$members
} ${x}_state;

int ${x}_get_state(${x}_model *model, const ${x}_state *state);
int ${x}_set_state(${x}_model *model, const ${x}_state *state);"""
_OF_EVERY_LIBRARY = ("open", "run", "self_test", "reset", "close", "error")
_CPU_THREADS = "0 threads is up to four; a small model uses one"
_GPU_THREADS = "It uses this thread's CUDA context, or else the first GPU's, and ignores `threads`"


def text_of(manifest: Manifest) -> str:
    names, is_cpu = Names(manifest.name, manifest.interface), manifest.target.device == Device.CPU
    constants = [_constants(names, member) for member in (*names.inputs, *names.outputs, *names.state)]
    functions = [Template(_FOR_A_CPU if is_cpu else _FOR_A_GPU).substitute(x=names.prefix), *_shape_functions(names)]
    if names.state:
        functions.append(Template(_FOR_A_STATE).substitute(x=names.prefix, members=_members(names.state, "")))
    declared = [f"{names.prefix}_{name}" for name in _OF_EVERY_LIBRARY]
    declared += re.findall(r"^(?:int|void) (\w+)\(", "\n".join(functions), re.MULTILINE)
    seal = names.seal(manifest.slices)
    return Template(Path(__file__).with_name("header.h").read_text(encoding="utf-8")).substitute(
        x=names.prefix,
        link_names="\n".join(f"#define {name} {name}_{seal}" for name in declared),
        guard=_macro(names, seal),
        source=in_comment(PurePath(manifest.source.path if manifest.source else "").name),
        constants="\n\n".join(filter(None, [*constants, _slices(names, manifest)])),
        memory="the caller's memory" if is_cpu else "the caller's memory, on the host or on the GPU",
        inputs=_members(names.inputs, "const "),
        outputs=_members(names.outputs, ""),
        threads=_CPU_THREADS if is_cpu else _GPU_THREADS,
        reset="Sets the state to zeros." if names.state else "Does nothing, as this model has no state.",
        functions="\n\n".join(functions),
    )


def _macro(names: Names, *words: str) -> str:
    return "_".join([names.prefix, *words]).upper()


def _members(members: Sequence[Member], qualifier: str) -> str:
    def declaration(member: Member) -> str:
        return f"{qualifier}{_C_TYPES.get(member.spec.dtype, f'{member.spec.dtype}_t')} *{member.identifier};"

    def remark(spec: TensorSpec) -> str:
        return spec.image.title if spec.image else f"{'up to ' * bool(spec.lengths)}{list(spec.shape)}"

    width = max(map(len, map(declaration, members)), default=0)
    lines = (f"    {declaration(member):{width}} /* {remark(member.spec)} */" for member in members)
    return "\n".join(lines) or "    char unused; /* C has no empty struct */"


def _constants(names: Names, member: Member) -> str:
    spec, numbers = member.spec, dict[str, object](SIZE=member.spec.size)
    side = "Input" if member in names.inputs else "Output" if member in names.outputs else "State"
    about = f"{side} {in_comment(spec.name)}: "
    if image := spec.image:
        about += f"a frame's bytes. The model sees them as COLUMNS by ROWS, by {image.fit}."
        numbers |= {"WIDTH": image.frame.width, "HEIGHT": image.frame.height, "STRIDE": image.frame.stride}
        numbers |= {"UV_OFFSET": image.frame.uv_offset} if image.format == "nv12" else {}
        numbers |= {"COLUMNS": image.width, "ROWS": image.height}
        if image.to_camera:
            about += "\n * The 3x3 matrix, by rows, takes (x, y, 1) from there back to the frame."
            entries = (f"{float(entry)}f" for row in image.to_camera for entry in row)
            numbers["TO_CAMERA"] = f"{{{', '.join(entries)}}}"
    else:
        about += "its elements, and its sides."
        numbers |= {f"DIM{axis}": size for axis, size in enumerate(spec.shape)}
    if spec.index_limit is not None:
        about += f" Each indexes a table of {spec.index_limit} rows."
    lines = (f"#define {_macro(names, member.identifier, key)} {number}" for key, number in numbers.items())
    return "\n".join([f"/* {about} */", *lines])


def _slices(names: Names, manifest: Manifest) -> str:
    first, namer, lines = manifest.outputs[0], Namer(), []
    for name, bounds in manifest.slices.items():
        part, identifier = range((first.shape or (1,))[-1])[slice(*bounds)], namer(name, "slice")
        numbers = {"START": part.start, "STOP": part.stop} | ({"STEP": part.step} if part.step != 1 else {})
        lines += [f"#define {_macro(names, identifier, key)} {number}" for key, number in numbers.items()]
    return "\n".join([f"/* The slices of {in_comment(first.name)}, along its last side. */", *lines]) if lines else ""


def _shape_functions(names: Names) -> Iterator[str]:
    for member in (member for member in names.outputs if member.spec.lengths):
        x, name, shape = names.prefix, member.identifier, list(member.spec.shape)
        yield (
            f"/* The sides of {name} in the last step. Its elements lie as in {shape}, with zeros after them. */\n"
            f"void {x}_{name}_shape(const {x}_model *model, int64_t shape[{len(shape)}]);"
        )
