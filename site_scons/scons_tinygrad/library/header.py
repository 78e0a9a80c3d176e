"""A library's header, from its manifest."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from string import Template

from ..errors import Error
from ..formats.artifact import Device
from ..formats.manifest import GENERATOR, Manifest
from .names import Entry, Member, Namer, Names, in_comment, of_library

_C_TYPES = {"bool": "bool", "float32": "float", "float64": "double"}
_STRUCTS = """\
typedef struct ${x}_${stem}inputs {
$inputs
} ${x}_${stem}inputs;

typedef struct ${x}_${stem}outputs {
$outputs
} ${x}_${stem}outputs;"""
_A_STEP = "int ${x}_$function(${x}_model *model, const ${x}_${stem}inputs *inputs, const ${x}_${stem}outputs *outputs);"
_FOR_A_CPU = """\
/* Pins the calling thread to cores[0], and the model's own threads to the next ones in turn. Linux only. */
int ${x}_pin(${x}_model *model, const int *cores, int count);"""
_FOR_A_GPU = """\
/* Puts all later work on this CUstream or cudaStream_t. If every pointer of a step is then on the GPU, and none is
 * of managed memory, the step returns as soon as it is queued. Otherwise it waits for the results. */
int ${x}_set_stream(${x}_model *model, void *stream);"""
_FOR_OPENCL = """\
/* Opens it on the caller's cl_command_queue, which must run in order. If every pointer of a step is then to a shared
 * buffer, the step returns as soon as it is queued. Otherwise it waits for the results. */
${x}_model *${x}_open_on(void *queue);

/* Gives the pointer that stands for a cl_mem of that queue's context in this instance's structs, or NULL on failure.
 * It cannot be read through, but an offset may be added to it. An input at a buffer's start is read in place. */
void *${x}_share_buffer(${x}_model *model, void *buffer);

/* The same for a DMA-BUF that the caller keeps open and mapped. If the driver cannot import it, this gives `mapped`. */
void *${x}_share_dma_buf(${x}_model *model, int descriptor, void *mapped, size_t bytes);"""
_FOR_A_STATE = """\
/* What the next step starts from. Each points to the caller's memory, or is NULL to be left out.$growing */
typedef struct ${x}_state {
$members
} ${x}_state;

int ${x}_get_state(${x}_model *model, const ${x}_state *state);
int ${x}_set_state(${x}_model *model, const ${x}_state *state);"""
_FOR_RANDOM_OPERATORS = """\
/* Starts the random numbers of this seed, as each later reset does too. It is 0 until then. Gives 0 on success. */
int ${x}_seed(${x}_model *model, uint64_t seed);"""
_GROWING = """
 * State that grows lies as in its largest shape. The member named for its dimension says how much of it counts."""
_FOR_A_FILE_OF_WEIGHTS = """\
/* The weights are in a file, whose name is the library's with .weights added. ${x}_open looks for it beside the shared
 * library or the program that holds this model. This function takes its path instead. */
${x}_model *${x}_open_with(const char *weights_path, int threads);"""
_OF_EVERY_LIBRARY = ("open", "self_test", "reset", "close", "error")
# For each device: its own functions, where a step's pointers may lead, and what opening does.
_BY_DEVICE: dict[str, tuple[str, str, str]] = {
    Device.CPU: (_FOR_A_CPU, "the caller's memory", "0 threads is up to four; a small model uses one"),
    Device.CUDA: (
        _FOR_A_GPU,
        "the caller's memory, on the host or on the GPU",
        "It uses this thread's CUDA context, or else the first GPU's, runs the test vectors, and ignores `threads`",
    ),
    Device.CL: (
        _FOR_OPENCL,
        "the caller's memory or a shared buffer",
        "It takes the first fit GPU, runs the test vectors there, and ignores `threads`",
    ),
}


def text_of(manifest: Manifest) -> str:
    (names, seal), (of_device, memory, threads) = of_library(manifest), _BY_DEVICE[manifest.target.device]
    x, variants, constants = names.prefix, manifest.variants, list[str]()
    for entry in names.entries:
        constants += [_constants(f"{x}_{entry.stem}", "Input", member) for member in entry.inputs]
        constants += [_constants(f"{x}_{entry.stem}", "Output", member) for member in entry.outputs]
        constants.append(_slices(f"{x}_{entry.stem}", variants[entry.variants[-1]]))
    constants += [_constants(f"{x}_", "State", member) for member in names.state]
    steps = [Template(_A_STEP).substitute(x=x, function=own.function, stem=own.stem) for own in names.entries]
    functions = [Template(of_device).substitute(x=x), *_shape_functions(names)]
    if names.state:
        functions.append(
            Template(_FOR_A_STATE).substitute(
                x=x, members=_members(names.state, ""), growing=_GROWING * any(own.spec.varying for own in names.state)
            )
        )
    if any(member.spec.name == GENERATOR for member in names.state):
        functions.append(Template(_FOR_RANDOM_OPERATORS).substitute(x=x))
    declared = [f"{x}_{name}" for name in _OF_EVERY_LIBRARY]
    if manifest.weights:
        functions.append(Template(_FOR_A_FILE_OF_WEIGHTS).substitute(x=x))
    declared += re.findall(r"^\w+ \*?(\w+)\(", "\n".join([*steps, *functions]), re.MULTILINE)
    files = dict.fromkeys(PurePath(own.source.path).name for own in variants if own.source)
    text = Template(Path(__file__).with_name("header.h").read_text(encoding="utf-8")).substitute(
        x=x,
        first=names.entries[0].function,
        link_names="\n".join(f"#define {name} {name}_{seal}" for name in declared),
        guard=f"{x}_{seal}".upper(),
        source=" and ".join(map(in_comment, files)),
        constants="\n\n".join(filter(None, constants)),
        memory=memory,
        structs="\n\n".join(_structs(x, entry) for entry in names.entries),
        steps="\n".join(steps),
        threads=threads,
        reset="Sets the state to zeros." if names.state else "Does nothing, as this model has no state.",
        functions="\n\n".join(functions),
    )
    defined = Counter(re.findall(r"^(?:#define|typedef struct) (\w+)", text, re.MULTILINE))
    for name in (name for name, count in defined.items() if count > 1):
        raise Error(f"two things in its header would be called {name}. Give an entry another name.")
    return text


def _structs(x: str, entry: Entry) -> str:
    sides = (f"    int64_t {own.identifier}; /* {own.sizes.strip('[]').replace(',', ' or')} */" for own in entry.sides)
    inputs = "\n".join([_members(entry.inputs, "const "), *sides])
    return Template(_STRUCTS).substitute(x=x, stem=entry.stem, inputs=inputs, outputs=_members(entry.outputs, ""))


def _macro(stem: str, identifier: str, key: str) -> str:
    return f"{stem}{identifier}_{key}".upper()


def _members(members: Sequence[Member], qualifier: str) -> str:
    def declaration(member: Member) -> str:
        return f"{qualifier}{_C_TYPES.get(member.spec.dtype, f'{member.spec.dtype}_t')} *{member.identifier};"

    def remark(member: Member) -> str:
        specs = [member.spec] if member.spec.varying else member.specs
        shapes = dict.fromkeys(f"{'up to ' * bool(spec.lengths or spec.varying)}{list(spec.shape)}" for spec in specs)
        return member.spec.image.title if member.spec.image else " or ".join(shapes)

    width = max(map(len, map(declaration, members)), default=0)
    lines = (f"    {declaration(member):{width}} /* {remark(member)} */" for member in members)
    return "\n".join(lines) or "    char unused; /* C has no empty struct */"


def _constants(stem: str, side: str, member: Member) -> str:
    spec, numbers = member.spec, dict[str, object](SIZE=member.spec.size)
    about = f"{side} {in_comment(spec.name)}: "
    if image := spec.image:
        about += f"a frame's bytes. The model sees them as COLUMNS by ROWS, by {image.fit}."
        numbers |= {"WIDTH": image.frame.width, "HEIGHT": image.frame.height, "STRIDE": image.frame.stride}
        numbers |= {"UV_OFFSET": image.frame.uv_offset} if image.format == "nv12" else {}
        if image.cameras > 1:
            about += "\n * It holds one for each of CAMERAS, and each starts FRAME_SIZE after the last."
            numbers |= {"CAMERAS": image.cameras, "FRAME_SIZE": image.frame.size}
        numbers |= {"COLUMNS": image.width, "ROWS": image.height}
        if image.to_camera:
            about += "\n * The 3x3 matrix, by rows, takes (x, y, 1) from there back to the frame."
            entries = (f"{float(entry)}f" for row in image.to_camera for entry in row)
            numbers["TO_CAMERA"] = f"{{{', '.join(entries)}}}"
    else:
        varies = len({own.shape for own in member.specs}) > 1 or bool(spec.varying)
        about += f"its elements, and its sides{', at its largest' * varies}."
        numbers |= {f"DIM{axis}": size for axis, size in enumerate(spec.shape)}
    if spec.index_limit is not None:
        about += f" Each indexes a table of {spec.index_limit} rows."
    lines = (f"#define {_macro(stem, member.identifier, key)} {number}" for key, number in numbers.items())
    return "\n".join([f"/* {about} */", *lines])


def _slices(stem: str, manifest: Manifest) -> str:
    first, namer, lines = manifest.outputs[0], Namer(), []
    for name, bounds in manifest.slices.items():
        part, identifier = range((first.shape or (1,))[-1])[slice(*bounds)], namer(name, "slice")
        numbers = {"START": part.start, "STOP": part.stop} | ({"STEP": part.step} if part.step != 1 else {})
        lines += [f"#define {_macro(stem, identifier, key)} {number}" for key, number in numbers.items()]
    return "\n".join([f"/* The slices of {in_comment(first.name)}, along its last side. */", *lines]) if lines else ""


def _shape_functions(names: Names) -> Iterator[str]:
    for entry in names.entries:
        for member in (member for member in entry.outputs if member.has_shape_function):
            x, name, shape = names.prefix, member.identifier, list(member.spec.shape)
            room = "the shape that its struct gives for the step's sizes" if entry.sides else shape
            from_data = [
                axis
                for axis, own in enumerate(member.spec.lengths)
                if own is not None and axis not in member.spec.varying
            ]
            if member.spec.varying:
                room = f"a shape that has these sides, but its largest along the axes {from_data}"
            layout = f" Its elements lie as in {room}, with zeros after them." * bool(from_data)
            if any(len(spec.shape) < member.rank for spec in member.specs):
                layout += " Where it has fewer, they come after sides of 1."
            yield (
                f"/* The sides of {name} in the last step.{layout} */\n"
                f"void {x}_{entry.stem}{name}_shape(const {x}_model *model, int64_t shape[{member.rank}]);"
            )
