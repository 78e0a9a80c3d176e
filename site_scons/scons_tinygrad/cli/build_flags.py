"""The builders' arguments as flags, for the `build` command and for CMake. The builders themselves check the values."""

import argparse
import ast
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import Error

MAX_VALUE_LENGTH = 1 << 20


class Flag(NamedTuple):
    form: str  # how a value is written. One with = in it gives a dict, and may be repeated
    help: str


FLAGS = {
    "profile": Flag("PROFILE", "what to build for, such as cuda or cross-arm64; or a dict that derives a profile"),
    "shapes": Flag("INPUT=SIZES", "such as images=1,3,480,640 or 'tokens=1,range(1,257)'"),
    "state": Flag("INPUT=OUTPUT", "an input that an output feeds on the next call, or a pattern with *"),
    "entries": Flag("NAME=MODEL", "one of several models in the artifact"),
    "outputs": Flag("TENSOR", "a tensor to return in place of the model's own outputs; may be repeated"),
    "constants": Flag("INPUT=VALUE", "an input that is fixed at build time"),
    "capacity": Flag("ROWS", "the most rows of a result whose length depends on the data"),
    "images": Flag("INPUT=DICT", "such as \"images={'camera': (1280, 720), 'format': 'nv12'}\""),
    "precision": Flag("TYPE", "fp16, or int8, which calibrates on --inputs"),
    "weights": Flag("TYPE", "int8 or int4, to quantise only the weights"),
    "max_error": Flag("[OUTPUT=]SHARE", "the most error from the float model"),
    "inputs": Flag("[ENTRY=]PATH", "real inputs: an .npz file, or a folder of those or of pictures"),
    "tolerance": Flag("[OUTPUT=]SHARE", "replaces the limits of verification"),
    "known_good": Flag("[ENTRY=]FILE", "saved outputs that the artifact must match"),
    "known_good_tolerance": Flag("SHARE", "how closely it must match them"),
    "budget": Flag("NAME=LIMIT", "such as p99_ms=20"),
    "chunk_bytes": Flag("BYTES", "the size of a pickle's parts"),
    "chunk_style": Flag("STYLE", "parts or chunkmanifest"),
    "embedded_bytes": Flag("BYTES", "the most weights that a library holds; more go in a file beside it"),
    "install": Flag("PREFIX", "also install a library, with files for CMake and pkg-config"),
}
OF_PICKLES, OF_LIBRARIES = ("chunk_bytes", "chunk_style"), ("embedded_bytes", "install")
_AS_IN_PYTHON = "Write it as in Python, with quotes around the strings in a dict."
_REMEDIES = {
    "budget": "Write each limit on its own, as a number with no unit, such as p99_ms=20.",
    **dict.fromkeys(("max_error", "tolerance", "known_good_tolerance"), "Write a number, such as 0.02 for 2%."),
    **dict.fromkeys(("capacity", "chunk_bytes", "embedded_bytes"), "Write a whole number, with no unit."),
}


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_to(parser: argparse.ArgumentParser) -> None:
    for name, flag in FLAGS.items():
        parser.add_argument(flag_of(name), action="append", metavar=flag.form, help=flag.help)


def keywords_of(given: dict[str, list[str]], folder: Path, spell: Callable[[str], str] = flag_of) -> dict[str, Any]:
    """Returns a builder's arguments. Paths start from `folder`, and `spell` names an argument in a message."""
    keywords = {}
    for name, texts in given.items():
        try:
            keywords[name] = _argument(name, texts, folder, has_entries="entries" in given)
        except Error as error:
            raise Error(f"{spell(name)}: {error}") from None
    return keywords


def path_in(folder: Path, text: str) -> Path:
    """A shell leaves the ~ of `see=~/x.onnx` alone."""
    return folder / (Path(text).expanduser() if text.startswith("~/") else text)


def _argument(name: str, texts: Sequence[str], folder: Path, *, has_entries: bool) -> Any:
    if name == "outputs":
        return list(texts)
    is_path = name in ("entries", "inputs", "known_good", "install")

    def value_of(text: str) -> Any:
        if is_path:
            return path_in(folder, text)
        if name in ("state", "precision", "weights", "chunk_style") or (name == "profile" and text[:1] != "{"):
            return text
        return _sizes(text) if name == "shapes" else _literal(text, _REMEDIES.get(name, _AS_IN_PYTHON))

    form = FLAGS[name].form
    if "=" in form and not is_path and len(texts) == 1 and texts[0].startswith("{"):
        return _literal(texts[0], _AS_IN_PYTHON)
    is_optionally_named = form.startswith("[") and (has_entries if is_path else any("=" in text for text in texts))
    if "=" not in form or (form.startswith("[") and not is_optionally_named):
        if len(texts) > 1:
            raise Error(f"it takes one value, and has {', '.join(map(repr, texts))}. Give one.")
        return value_of(texts[0])
    by_name = {}
    for text in texts:
        key, equals, value = text.partition("=")
        if not (key.strip() and equals and value.strip()):
            raise Error(f"{text!r} has no name and value. Write {form.replace('[', '').replace(']', '')}.")
        if key.strip() in by_name:
            raise Error(f"it names {key.strip()!r} twice. Name it once.")
        by_name[key.strip()] = value_of(value.strip())
    return by_name


def _sizes(text: str) -> Any:
    if re.fullmatch(r"\d+(x\d+)+", text, re.ASCII):
        return tuple(text.split("x"))
    sizes = _literal(text, "Write each size as a number, a list or a range, as in 1,3,[240,480],range(1,641).")
    return sizes if isinstance(sizes, tuple | list) else (sizes,)


def _literal(text: str, remedy: str) -> Any:
    """Reads a value as a build file would write it, and runs nothing."""

    def value_of(node: ast.expr) -> Any:
        match node:
            case ast.Call(func=ast.Name(id="range"), keywords=[]):
                return range(*map(value_of, node.args))
            case ast.Tuple() | ast.List():
                return (tuple if isinstance(node, ast.Tuple) else list)(map(value_of, node.elts))
            case ast.Dict() if None not in node.keys:
                return {value_of(key): value_of(value) for key, value in zip(node.keys, node.values) if key}
            case ast.Name(id="true" | "false"):  # as JSON writes them
                return node.id == "true"
        return ast.literal_eval(node)

    try:
        if len(text) <= MAX_VALUE_LENGTH:
            return value_of(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        pass
    raise Error(f"cannot read {text[:80]!r}. {remedy}")
