"""openpilot's .thneed format: a native uint32 length, that much latin-1 JSON, then the weights and device binaries."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypedDict

from ..errors import Error
from .files import MAX_JSON_BYTES
from .parts import refuse_lfs_pointer

if TYPE_CHECKING:  # Python 3.10 lacks it
    from typing import NotRequired

NULL = "\0" * 8
IMAGE_TYPES = ("image2d_t", "image1d_t")
MAX_OBJECT_BYTES = 4 << 30
MAX_TOTAL_BYTES = 16 << 30
MAX_IMAGE_SIDE = 1 << 27
MAX_WORK_ITEMS = 1 << 32
MAX_WORKGROUP_SIDE = 1 << 16
MAX_LOCAL_BYTES = 1 << 20
_LENGTH = struct.Struct("=I")


class MemoryObject(TypedDict):
    id: str
    arg_type: str
    size: int
    needs_load: bool
    # Of an image:
    width: NotRequired[int]
    height: NotRequired[int]
    row_pitch: NotRequired[int]
    float32: NotRequired[bool]
    buffer_id: NotRequired[str]  # of the buffer that it lies over


class Kernel(TypedDict):
    name: str
    work_dim: int
    global_work_size: list[int]
    local_work_size: NotRequired[list[int] | None]
    num_args: int
    args: list[str]  # each an object's id, a number's bytes, or nothing for local memory
    args_size: list[int]


class Port(TypedDict):
    """An input or an output."""

    name: str
    buffer_id: str
    size: int
    # Ours, which readers that know only the format ignore:
    shape: NotRequired[Sequence[int]]
    dtype: NotRequired[str]
    index_limit: NotRequired[int | None]


@dataclass(frozen=True)
class Recording:
    """A checked file. Its dictionaries keep any keys that we do not know."""

    programs: dict[str, str]
    objects: list[MemoryObject]
    kernels: list[Kernel]
    inputs: list[Port]  # in ONNX order
    outputs: list[Port]
    weights: dict[str, memoryview]
    binaries: dict[str, memoryview]


def object_id(number: int) -> str:
    return struct.pack("<Q", number).decode("latin-1")


def local_size(kernel: Kernel) -> tuple[int, ...] | None:
    """None leaves it to the driver, which writers record as all ones or all zeros. Local memory fixes it."""
    sizes = tuple((kernel.get("local_work_size") or ())[: kernel["work_dim"]])
    is_free = all(size == 1 for size in sizes) or all(size == 0 for size in sizes)
    return None if is_free and "" not in kernel["args"] else sizes


def write(path: Path, recording: Recording) -> None:
    header = {
        "programs": recording.programs,
        "objects": recording.objects,
        "binaries": [{"name": name, "length": len(data)} for name, data in recording.binaries.items()],
        "kernels": recording.kernels,
        "inputs": recording.inputs[::-1],
        "outputs": recording.outputs,
    }
    text = json.dumps(header).encode("latin-1")
    with path.open("wb") as file:
        file.write(_LENGTH.pack(len(text)) + text)
        file.writelines(recording.weights[item["id"]] for item in recording.objects if item["needs_load"])
        file.writelines(recording.binaries.values())


def read(path: Path) -> Recording:
    try:
        refuse_lfs_pointer(path)
        size = path.stat().st_size
        with path.open("rb") as file:
            _require(size >= _LENGTH.size, "it is truncated")
            (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
            _number(length, "the header's length", 2, min(MAX_JSON_BYTES, size - _LENGTH.size))
            header = json.loads(file.read(length).decode("latin-1"), strict=False)
            objects = _checked_objects(header["objects"])
            weights = {item["id"]: item["size"] for item in objects.values() if item["needs_load"]}
            binaries = {item["name"]: item["length"] for item in header.get("binaries", [])}
            needed = sum(_number(n, "a length", 1, MAX_OBJECT_BYTES) for n in (*weights.values(), *binaries.values()))
            _require(needed <= size - file.tell(), f"it is truncated: {size - file.tell()} of {needed} data bytes")
            programs = header.get("programs", {})
            _require(all(isinstance(source, str) for source in programs.values()), "a program is not text")
            for kernel in header["kernels"]:
                _check_kernel(kernel, {*programs, *binaries}, objects)
            _require(bool(header["kernels"]), "it has no kernels")
            return Recording(
                programs,
                list(objects.values()),
                header["kernels"],
                _ports(header, "inputs", "zero_pad_image_float", 1, objects),
                _ports(header, "outputs", "image2d_to_buffer_float", 2, objects),
                {name: memoryview(file.read(count)) for name, count in weights.items()},
                {name: memoryview(file.read(count)) for name, count in binaries.items()},
            )
    except OSError as error:
        raise Error(f"{path}: {error.strerror}. Check the path.") from None
    except (ValueError, KeyError, IndexError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise Error(f"{path}: not a valid thneed: {cause}. Export or copy it again.") from None


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise ValueError(complaint)


def _number(value: Any, what: str, lowest: int, highest: int) -> int:
    _require(type(value) is int and lowest <= value <= highest, f"{what} is {value!r}, outside {lowest} to {highest}")
    return value


def _checked_objects(items: list[MemoryObject]) -> dict[str, MemoryObject]:
    objects: dict[str, MemoryObject] = {}
    for item in items:
        _require(len(item["id"].encode("latin-1")) == 8 and item["id"] not in objects, f"bad object id {item['id']!r}")
        _require(
            item["arg_type"] in IMAGE_TYPES or item["arg_type"].endswith("*"),
            f"unknown object type {item['arg_type']!r}",
        )
        _number(item["size"], "an object's size", 1, MAX_OBJECT_BYTES)
        _require(item["needs_load"] in (False, True), "needs_load is not true or false")
        if item["arg_type"] in IMAGE_TYPES:
            width = _number(item["width"], "an image's width", 1, MAX_IMAGE_SIDE)
            height = (
                _number(item["height"], "an image's height", 1, MAX_IMAGE_SIDE)
                if item["arg_type"] == "image2d_t"
                else 1
            )
            pitch = _number(item.get("row_pitch", 0), "an image's row pitch", 0, MAX_OBJECT_BYTES)
            _number(max(pitch, width * 8) * height, "an image's size", 1, MAX_OBJECT_BYTES)
        objects[item["id"]] = item
    for item in items:
        if (backing := item.get("buffer_id", NULL)) != NULL:
            _require(
                backing in objects and objects[backing]["arg_type"] not in IMAGE_TYPES, f"unknown object {backing!r}"
            )
    _number(sum(item["size"] for item in items), "the size of all objects", 0, MAX_TOTAL_BYTES)
    return objects


def _check_kernel(kernel: Kernel, programs: set[str], objects: dict[str, MemoryObject]) -> None:
    name = kernel["name"]
    _require(name in programs, f"kernel {name!r} has no source or binary")
    dimensions = _number(kernel["work_dim"], f"{name}'s work_dim", 1, 3)
    work, sizes = 1, local_size(kernel)
    _require(sizes is None or len(sizes) == dimensions, f"{name}'s local size lacks a dimension")
    for axis in range(dimensions):
        work *= _number(kernel["global_work_size"][axis], f"{name}'s global size", 1, MAX_WORK_ITEMS)
        if sizes is not None:
            _number(sizes[axis], f"{name}'s local size", 1, MAX_WORKGROUP_SIDE)
    _number(work, f"{name}'s work", 1, MAX_WORK_ITEMS)
    _require(kernel["num_args"] == len(kernel["args"]) == len(kernel["args_size"]), f"{name}'s argument counts differ")
    for argument, size in zip(kernel["args"], kernel["args_size"]):
        length = len(argument.encode("latin-1"))
        _require(length in (0, 2, 4, 8), f"{name} has an argument of {length} bytes")
        if length == 0:
            _number(size, f"{name}'s local memory", 1, MAX_LOCAL_BYTES)
        _require(length != 8 or argument == NULL or argument in objects, f"{name} uses the unknown object {argument!r}")


def _ports(
    header: dict[str, Any], key: str, marker: str, position: int, objects: dict[str, MemoryObject]
) -> list[Port]:
    """Old files list no inputs or outputs: they are arguments of the launches that convert them."""
    ports = header.get(key) or []
    if key == "inputs":
        ports = ports[::-1]
    if not ports:
        buffers = dict.fromkeys(kernel["args"][position] for kernel in header["kernels"] if kernel["name"] == marker)
        ports = [{"buffer_id": buffer} for buffer in buffers]
    checked: list[Port] = []
    for number, port in enumerate(ports):
        _require(port["buffer_id"] in objects, f"its {key} name the unknown object {port['buffer_id']!r}")
        available = objects[port["buffer_id"]]["size"]
        size = _number(port.get("size", available), f"the size of one of its {key}", 1, available)
        checked.append(port | {"name": str(port.get("name", f"{key[:-1]}{number}")), "size": size})
    _require(bool(checked) or key == "inputs", "it has no outputs")
    return checked
