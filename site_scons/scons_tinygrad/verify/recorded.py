"""Users' real inputs and known-good outputs, as .npz files.

Inputs: one array per input name; an extra leading axis holds several samples.
Known-good: `format`, then `N/input/NAME` and `N/output/NAME` for each sample N.
"""

import io
import re
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import Error, choices, first_line
from ..formats import pinned
from ..formats import sizes as sizing
from ..formats.files import replacing
from ..formats.images import Image
from ..formats.manifest import CHECKS, LENGTHS, Interface, TensorSpec
from ..formats.parts import refuse_lfs_pointer
from . import padding
from .samples import Arrays

FORMAT = 1
MAX_BYTES = 4 << 30
_SAMPLE = re.compile(r"(\d+)/(?:input|output)/")


def _arrays(path: Path, sha256: str | None, remedy: str) -> Arrays:
    try:
        refuse_lfs_pointer(path)
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                raise ValueError(f"it holds over {MAX_BYTES >> 30} GiB")
        with np.load(io.BytesIO(pinned.checked(path, path.read_bytes(), sha256)), allow_pickle=False) as stored:
            return {name: np.asarray(array) for name, array in stored.items()}
    except (
        OSError,
        ValueError,
        EOFError,
        MemoryError,
        RuntimeError,
        SyntaxError,
        tokenize.TokenError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise Error(f"{path}: cannot read it as .npz ({first_line(error)}). {remedy}") from None


def _converted(path: Path, spec: TensorSpec, array: np.ndarray) -> np.ndarray:
    """numpy's defaults are float64 and int64, so users' files often hold those."""
    if array.dtype.kind in "biuf":
        with np.errstate(invalid="ignore"):
            converted = array.astype(spec.dtype)
        if converted.dtype.kind == "f" or (converted == array).all():
            return converted
    raise Error(f"{path}: {spec.name!r} holds {array.dtype} values that are not {spec.dtype}. Save it as {spec.dtype}.")


def _flat_frames(image: Image, frames: np.ndarray) -> np.ndarray:
    is_known = frames.shape in image.input_shapes or frames.shape[1:] in image.input_shapes
    return frames.reshape(-1, image.size) if is_known else frames


def arrays_of_inputs(path: Path, sha256: str | None) -> Arrays:
    return _arrays(path, sha256, "Save the inputs with numpy.savez.")


def samples_of(path: Path, arrays: Arrays, specs: Sequence[TensorSpec], state: Mapping[str, str]) -> list[Arrays]:
    for name in arrays.keys() - {spec.name for spec in specs}:
        raise Error(f"{path}: the model has no input {name!r}. {choices(name, [spec.name for spec in specs])}")
    stacks = {}
    for spec in specs:
        empty = [0 if axis in spec.varying else size for axis, size in enumerate(spec.shape)]
        array = arrays.get(spec.name, np.zeros(empty) if spec.name in state else None)
        if array is not None and spec.varying and array.ndim - len(spec.shape) in (0, 1):
            sides = array.shape[-len(spec.shape) :]
            spec = replace(
                spec, shape=tuple(sides[axis] if axis in spec.varying else own for axis, own in enumerate(spec.shape))
            )
        if spec.image and array is not None:
            array = _flat_frames(spec.image, array)
        if array is None or spec.shape not in (array.shape, array.shape[1:]) or (spec.size and not array.size):
            found = "is missing" if array is None else f"has shape {array.shape}"
            raise Error(f"{path}: input {spec.name!r} {found}. Save it with shape {spec.shape}, or a stack of those.")
        stacks[spec.name] = _converted(path, spec, array).reshape(-1 if spec.size else 1, *spec.shape)
    count = max(map(len, stacks.values()))
    if any(len(stack) not in (1, count) for stack in stacks.values()):
        raise Error(f"{path}: the inputs hold different numbers of samples. Save {count} of each.")
    return [{name: stack[number % len(stack), ...] for name, stack in stacks.items()} for number in range(count)]


def check_ranges(path: Path, interface: Interface, samples: Sequence[Arrays]) -> None:
    try:
        for inputs in samples:
            sizing.of_shapes(interface, {name: array.shape for name, array in inputs.items()})
    except Error as error:
        raise Error(f"{path}: {error}") from None


def write_inputs(path: Path, arrays: Arrays) -> None:
    """numpy.savez takes an input named `file` for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, array)


def read_known_good(
    path: Path, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec], sha256: str | None = None
) -> list[tuple[Arrays, Arrays]]:
    remedy = "Save it again with `scons-tinygrad known-good`."
    arrays = _arrays(path, sha256, remedy)
    if "format" not in arrays:
        raise Error(f"{path}: this is not a known-good file. {remedy}")
    if arrays["format"].tolist() != FORMAT:
        raise Error(f"{path}: known-good format {arrays['format']} is not {FORMAT}. Upgrade scons-tinygrad.")

    def side(prefix: str, specs: Sequence[TensorSpec]) -> Arrays:
        for spec in specs:
            if prefix + spec.name not in arrays or not padding.fits(arrays[prefix + spec.name], spec):
                raise Error(
                    f"{path}: it holds no {spec.name!r} of shape {spec.shape}, so the model has changed. {remedy}"
                )
        return {spec.name: _converted(path, spec, arrays[prefix + spec.name]) for spec in specs}

    count = max(1, len({match[1] for name in arrays if (match := _SAMPLE.match(name))}))
    shown = [spec for spec in outputs if spec.name not in (LENGTHS, CHECKS)]
    return [
        (side(f"{number}/input/", inputs), padding.padded(side(f"{number}/output/", shown), outputs))
        for number in range(count)
    ]


def write_known_good(path: Path, cases: Sequence[tuple[Arrays, Arrays]]) -> None:
    """Keys that a later release added are kept."""
    stored = _arrays(path, None, "Delete it, or name another file.") if path.exists() else {}
    arrays = {name: array for name, array in stored.items() if not _SAMPLE.match(name)} | {"format": np.array(FORMAT)}
    for number, case in enumerate(cases):
        for side, values in zip(("input", "output"), case):
            arrays |= {f"{number}/{side}/{name}": array for name, array in values.items()}
    with replacing(path) as file:
        np.savez_compressed(file, **arrays)  # type: ignore[arg-type]
