"""Checks what a build file passes to a builder."""

import os
import re
import reprlib
from collections import Counter
from collections.abc import Mapping
from typing import Any

import SCons.Node.FS

from ..errors import Error, choices, whole_number
from ..formats import deadline as deadlines
from ..formats import images as image_formats
from ..formats import onnx_cut, parts
from .settings import MAX_BYTES, value_of

BUDGETS = ("kernels", "image_reads", "memory_bytes")
OF_A_DEADLINE = ("p99_ms", "rate_hz")
PRECISIONS, WEIGHTS = ("fp16", "int8"), ("int8", "int4")
MAX_CAPACITY = 1 << 24
MAX_LISTED_SIZES, MAX_RANGED_SIZE = 64, 1 << 24
MAX_DIMENSION = (1 << 31) - 1


def mapping(name: str, value: Any, example: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise Error(f"{name} is {value!r}. Give a dict such as {example}.")
    return value


def shapes(value: Any) -> dict[str, tuple[int, ...]]:
    """A side that varies gets its largest size."""
    return {
        name: tuple(own if isinstance(own, int) else own[-1] for own in sides) for name, sides in _sides(value).items()
    }


def size_lists(value: Any) -> dict[str, tuple[tuple[int, ...], ...]]:
    """A side with one fixed size has an empty list."""
    lists = {
        name: tuple(own if isinstance(own, tuple) else () for own in sides) for name, sides in _sides(value).items()
    }
    return lists if any(map(any, lists.values())) else {}


def size_ranges(value: Any) -> dict[str, tuple[tuple[int, ...], ...]]:
    """A side with a range has its least size, its largest and its step, and any other has nothing."""
    return {
        name: tuple((own[0], own[-1], own.step) if isinstance(own, range) else () for own in sides)
        for name, sides in _sides(value).items()
        if any(isinstance(own, range) for own in sides)
    }


def _sides(value: Any) -> dict[str, list[int | tuple[int, ...] | range]]:
    def side(name: str, given: Any) -> int | tuple[int, ...] | range:
        if not isinstance(given, list | tuple | range):
            return whole_number(f"a size of {name!r}", given, 0, MAX_DIMENSION)
        if isinstance(given, range) and given[1:]:
            for end in (given[0], given[-1]):
                whole_number(f"a size in the range of {name!r}", end, 0, MAX_RANGED_SIZE)
            return given if given.step > 0 else given[::-1]
        if not 0 < len(given[: MAX_LISTED_SIZES + 1]) <= MAX_LISTED_SIZES:
            raise Error(f"a side of {name!r} is {reprlib.repr(given)}. List 1 to {MAX_LISTED_SIZES} sizes for it.")
        return tuple(sorted({whole_number(f"a listed size of {name!r}", own, 1, MAX_DIMENSION) for own in given}))

    checked = {}
    for name, shape in sorted(mapping("shapes", {} if value is None else value, "{'input': (1, 3, 160, 160)}").items()):
        if not isinstance(shape, tuple | list):
            raise Error(f"the shape of {name!r} is {shape!r}. Give a tuple of sizes.")
        checked[name] = [side(name, given) for given in shape]
    return checked


def entries(value: Any) -> Mapping[str, Any]:
    if not mapping("entries", value, "{'see': 'encoder.onnx', 'act': 'denoiser.onnx'}"):
        raise Error("entries is empty. Name a model for each entry.")
    for name in (name for name in value if not re.fullmatch(r"[a-z][a-z0-9_]{0,39}", name)):
        raise Error(f"{name!r} cannot name an entry. Use up to 40 small letters, digits and _, with a letter first.")
    return value


def outputs(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, tuple | list) and names and all(isinstance(name, str) and name for name in names)):
        raise Error(f"outputs is {value!r}. Give a list of tensors' names, such as ['scores'].")
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise Error(f"outputs names {name!r} twice. Name it once.")
    return tuple(names)


def constants(value: Any) -> dict[str, Any]:
    given = mapping("constants", {} if value is None else value, "{'sr': 16000}")
    return {name: _constant(name, given[name]) for name in sorted(given)}


def _constant(name: str, value: Any) -> Any:
    def as_lists(item: Any) -> Any:
        """numpy's arrays and numbers, too."""
        item = item.tolist() if hasattr(item, "tolist") else item
        return list(map(as_lists, item)) if isinstance(item, tuple | list) else item

    too_large = (
        f"the constant {name!r} has over {onnx_cut.MAX_ELEMENTS} elements. Export the model with it as a weight."
    )
    if getattr(value, "size", 0) > onnx_cut.MAX_ELEMENTS:
        raise Error(too_large)
    try:
        elements = onnx_cut.flattened(numbers := as_lists(value))[1]
    except (ValueError, RecursionError):
        elements = [None]
    if not all(isinstance(number, int | float) for number in elements):
        raise Error(
            f"the constant {name!r} is {reprlib.repr(value)}. Give a number, an array, or lists of equal lengths."
        )
    if len(elements) > onnx_cut.MAX_ELEMENTS:
        raise Error(too_large)
    return numbers


def capacity(value: Any) -> int | None:
    return None if value is None else whole_number("capacity", value, 1, MAX_CAPACITY)


def images(value: Any) -> dict[str, image_formats.Image]:
    example, found = "{'camera': (1280, 720), 'format': 'nv12'}", {}
    for name, given in sorted(mapping("images", {} if value is None else value, f"{{'input': {example}}}").items()):
        settings = mapping(f"image {name!r}", given, f"{example}, under the input's name")
        try:
            found[name] = image_formats.checked(settings)
        except Error as error:
            raise Error(f"image {name!r}: {error}") from None
    return found


def state(value: Any) -> dict[str, str] | None:
    if value is None:
        return None
    return {
        name: str(output) for name, output in sorted(mapping("state", value, "{'input name': 'output name'}").items())
    }


def budget(value: Any) -> dict[str, int]:
    limits = mapping("budget", {} if value is None else value, "{'kernels': 120}")
    for name in limits.keys() - {*BUDGETS, *OF_A_DEADLINE}:
        raise Error(f"unknown budget {name!r}. {choices(name, [*BUDGETS, *OF_A_DEADLINE])}")
    return {name: whole_number(f"the {name} budget", limits[name], 0, MAX_BYTES) for name in BUDGETS if name in limits}


def deadline(limits: Mapping[str, Any] | None) -> deadlines.Deadline | None:
    """Takes a value that `budget` has accepted."""
    if not (limits and limits.keys() & OF_A_DEADLINE):
        return None
    if "p99_ms" not in limits:
        raise Error("the budget has a rate_hz, which only says how its deadline is timed. Give p99_ms too.")
    rate_hz = deadlines.rate("the budget's rate_hz", limits["rate_hz"]) if "rate_hz" in limits else None
    return deadlines.Deadline(deadlines.milliseconds("the p99_ms budget", limits["p99_ms"]), rate_hz)


def tolerance(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < 1:
        raise Error(f"{name} is {value!r}. Give a number from 0 to below 1, such as 1e-3.")
    return float(value)


def tolerances(value: Any) -> float | dict[str, float] | None:
    if not isinstance(value, Mapping):
        return None if value is None else tolerance("tolerance", value)
    by_output = mapping("tolerance", value, "{'scores': 1e-3}")
    return {name: tolerance(f"the tolerance of {name!r}", number) for name, number in sorted(by_output.items())}


def precision(value: Any) -> str | None:
    if value is not None and value not in PRECISIONS:
        raise Error(f"precision is {value!r}. Give 'fp16' or 'int8', or leave it out to compute as the model declares.")
    return value


def weights(value: Any) -> str | None:
    if value is not None and value not in WEIGHTS:
        raise Error(f"weights is {value!r}. Give 'int8' or 'int4', or leave it out to keep them as they are.")
    return value


def max_error(value: Any) -> float | dict[str, float] | None:
    def share(name: str, number: Any) -> float:
        if isinstance(number, bool) or not isinstance(number, int | float) or not 0 <= number <= 1:
            raise Error(f"{name} is {number!r}. Give a share from 0 to 1, such as 0.02 for 2%.")
        return float(number)

    if not isinstance(value, Mapping):
        return None if value is None else share("max_error", value)
    by_output = mapping("max_error", value, "{'scores': 0.02}")
    return {name: share(f"the max_error of {name!r}", number) for name, number in sorted(by_output.items())}


def chunk_bytes(env: Any, value: Any) -> int:
    if value is not None:
        return whole_number("chunk_bytes", value, 1, MAX_BYTES)
    value = value_of(env, "TG_CHUNK_BYTES")
    return parts.DEFAULT_CHUNK_BYTES if value is None else whole_number("TG_CHUNK_BYTES", value, 1, MAX_BYTES)


def chunk_style(value: Any) -> str:
    if value not in parts.STYLES:
        raise Error(f"unknown chunk_style {value!r}. {choices(value, parts.STYLES)}")
    return value


def file_node(env: Any, value: Any) -> Any:
    """A name is taken as it is if such a file exists, so a $ in it stays a $."""
    values = env.Flatten([value])
    if len(values) != 1 or not (hasattr(values[0], "abspath") or isinstance(values[0], str | os.PathLike)):
        raise Error(f"{[str(item) for item in values]} is not one file. Call the builder once for each.")
    if hasattr(values[0], "abspath"):
        return values[0].disambiguate() if values[0].has_builder() else env.fs.File(values[0].abspath)
    text = os.fspath(values[0])
    if (
        "$" in text
        and not isinstance(values[0], os.PathLike)
        and not os.path.exists(env.fs.File(text).srcnode().abspath)
    ):
        text = env.subst(text)
    if "\n" in text or not os.path.basename(text):
        raise Error(f"{text!r} is not a file name that can be used. Rename it.")
    return env.fs.File(text)


def file_or_folder_node(env: Any, value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and (text := os.fspath(value)):
        # Looking it up as an entry leaves it open which of the two it is.
        entry = env.fs.Entry(env.subst(text) if "$" in text and not os.path.exists(text) else text)
        if text.endswith("/") or os.path.isdir(entry.abspath) or os.path.isdir(_source_path(entry)):
            return env.fs.Dir(entry.abspath)
        value = entry if isinstance(entry, SCons.Node.FS.Dir) else value
    nodes = env.Flatten([value])
    return nodes[0] if len(nodes) == 1 and isinstance(nodes[0], SCons.Node.FS.Dir) else file_node(env, value)


def _source_path(entry: Any) -> str:
    return os.path.join(entry.dir.srcnode().abspath, entry.name)


def folder_node(env: Any, value: Any) -> Any:
    if not (hasattr(value, "abspath") or isinstance(value, str | os.PathLike)):
        raise Error(f"the folder is {value!r}. Name the one that holds the ONNX files.")
    path = value.abspath if hasattr(value, "abspath") else os.fspath(value)
    if os.path.isfile(env.fs.Entry(path).srcnode().abspath):
        raise Error(f"{value} is a file. Name the folder that holds the ONNX files.")
    return env.fs.Dir(path)


def prefix(value: Any) -> Any:
    if not (hasattr(value, "abspath") or (isinstance(value, str | os.PathLike) and value)):
        raise Error(f"install is {value!r}. Name the folder that is to hold lib/ and include/.")
    return value


def built_nodes(env: Any, value: Any) -> list[Any]:
    """What builders returned, or the names of their artifacts."""
    nodes = []
    for item in env.Flatten([value]):
        if hasattr(item, "attributes"):
            nodes.append(item)
            continue
        named = file_node(env, item)
        # A split model has no node of its own name, and `null` writes only a report.
        candidates = (named.dir.File(f"./{named.name}{suffix}") for suffix in ("", ".json", ".report.json"))
        built = next((node for node in candidates if hasattr(node.attributes, "tinygrad_task")), None)
        if built is None:
            raise Error(f"none of our builders has been asked for {item}. Declare it first, or pass what one returned.")
        nodes.append(built)
    return nodes
