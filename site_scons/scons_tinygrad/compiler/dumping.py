"""Prints graphs, and on request writes the graph after each pass and each kernel's source to a folder.

Graphs go to `00_imported.txt`, `01_set_boundary.txt` and so on, in the order in which the passes ran. A back end
lowers a loop's body before the graph around it, so its passes then appear once for each.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from .ir.expression import Call, Entry, Expression, Literal, Operand, Total
from .ir.graph import Elementwise, Graph, Value
from .ir.loops import Loop
from .ir.primitives import Fused

if TYPE_CHECKING:
    from ..program import Program

_MOST_SHOWN = 4  # elements of a constant
_folder: Path | None = None
_numbers = itertools.count()


def start(folder: Path) -> None:
    """Turns dumping on for this process. Files of an earlier dump are overwritten, but not removed."""
    global _folder, _numbers
    folder.mkdir(parents=True, exist_ok=True)
    _folder, _numbers = folder, itertools.count()


def graph(name: str, dumped: Graph) -> None:
    if _folder:
        (_folder / f"{next(_numbers):02}_{name}.txt").write_text(text_of(dumped), encoding="utf-8")


def kernels(program: Program) -> None:
    """Writes each kernel's source to a file that is numbered by its place among the program's kernels."""
    if _folder:
        (_folder / "kernels").mkdir(exist_ok=True)
        for number, launch in enumerate(launch for own in program.variants for launch in own.kernels):
            name = re.sub(r"\W", "_", launch.name, flags=re.ASCII)[:100]
            (_folder / "kernels" / f"{number:03}_{name}.c").write_text(launch.source or "", encoding="utf-8")


def text_of(shown: Graph) -> str:
    """Returns a line for each input, node and output. Loop bodies and fused expressions are indented."""
    return "".join(f"{line}\n" for line in _lines(shown, itertools.count()))


def _lines(shown: Graph, numbers: Iterator[int]) -> Iterator[str]:
    computed = shown.computed()
    names = {value: f"%{next(numbers)}" for value in (*shown.inputs.values(), *computed)}

    def name_of(value: Value) -> str:
        return names.get(value) or _constant(value)

    for name, value in shown.inputs.items():
        yield f"{names[value]}: {_type(value)} = input {name!r}"
    for value in computed:
        assert value.producer is not None
        primitive, operands = value.producer.primitive, list(map(name_of, value.operands))
        origins = f"  # {', '.join(value.producer.origins)}" if value.producer.origins else ""
        if isinstance(primitive, Loop):
            yield f"{names[value]} = Loop({', '.join(operands)}, count={primitive.count}){origins}"
            yield from (f"    {line}" for line in _lines(primitive.body, numbers))
        elif isinstance(primitive, Fused):
            yield f"{names[value]}: {_type(value)} = Fused{origins}"
            yield from (f"    {line}" for line in _steps(primitive, operands))
        else:
            yield f"{names[value]}: {_type(value)} = {_applied(primitive, operands)}{origins}"
    for name, value in shown.outputs.items():
        yield f"output {name!r} = {name_of(value)}"


def _type(value: Value) -> str:
    return f"{value.dtype}{list(value.shape)}"


def _constant(value: Value) -> str:
    if value.data is None or value.size > _MOST_SHOWN:
        stored = value.dtype if value.data is None else value.data.dtype
        return f"<{_type(value)}{f' stored as {stored}' if stored.itemsize < value.dtype.itemsize else ''}>"
    numbers = " ".join(map(str, value.array().flat))
    return numbers if value.is_literal else f"<{_type(value)} {numbers}>"


def _applied(primitive: object, operands: list[str]) -> str:
    """Prints a primitive as a call, with those of its fields that differ from their defaults."""
    if isinstance(primitive, Elementwise):
        return f"{primitive.op.name}({', '.join(operands)})"
    fields = dataclasses.fields(primitive) if dataclasses.is_dataclass(primitive) else ()
    settings = ((field, getattr(primitive, field.name)) for field in fields)
    given = (f"{field.name}={_setting(own)}" for field, own in settings if own is not field.default)
    return f"{type(primitive).__name__}({', '.join([*operands, *given])})"


def _setting(setting: object) -> str:
    if isinstance(setting, np.ndarray):
        return f"<{setting.dtype}{list(setting.shape)}>"
    return str(setting.value) if isinstance(setting, enum.Enum) else repr(setting)


def _steps(fused: Fused, operands: list[str]) -> list[str]:
    lines: list[str] = []

    def named(text: str) -> str:
        lines.append(f"t{len(lines)} = {text}")
        return f"t{len(lines) - 1}"

    def visit(step: Expression, parts: list[str]) -> str:
        if isinstance(step, Operand):
            return operands[step.place]
        if isinstance(step, Literal):
            return str(step.number)
        if isinstance(step, Entry):
            return named(f"{operands[step.table]}[{parts[0]}]")
        if isinstance(step, Total):
            return named(f"{step.combiner.value}({parts[0]}, axes={step.axes})")
        assert isinstance(step, Call)
        return named(f"{step.op.name}({', '.join(parts)})")

    if fused.head:
        operands = [named(_applied(fused.head, operands[: fused.head_operands])), *operands[fused.head_operands :]]
    result = fused.expression.fold(visit)
    return lines or [result]
