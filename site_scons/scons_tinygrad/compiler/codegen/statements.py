"""A kernel's body as a tree of statements, and the printer that makes C of it.

The words in capitals that it prints are macros, which each target's prelude defines.
"""

import enum
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .expr import Expr, ExprLike

AUTO = "__auto_type"  # the type of a variable that has its initial value's


class Declare(NamedTuple):
    kind: str
    name: str
    value: ExprLike | None = None
    shape: tuple[int, ...] = ()  # of an array


class DeclareShared(NamedTuple):
    """Names a GPU block's shared memory as an array. All such arrays start at the same address."""

    kind: str
    name: str
    shape: tuple[int, ...]


class Assign(NamedTuple):
    target: Expr
    operator: str  # "=", "+=" and so on
    value: ExprLike


class Evaluate(NamedTuple):
    call: ExprLike


class Jump(enum.Enum):
    RETURN = "return"
    CONTINUE = "continue"
    BREAK = "break"


class Block(NamedTuple):
    body: list["Statement"]


class If(NamedTuple):
    condition: ExprLike
    body: list["Statement"]


class For(NamedTuple):
    variables: Sequence[Declare]  # all of one type
    condition: Expr
    step: Assign
    body: list["Statement"]
    unroll: int | None = None  # None leaves it to clang
    may_vectorise: bool = True


class Each(NamedTuple):
    """A loop that is unrolled in full, so that the arrays which it indexes can live in registers."""

    name: str
    iterations: int
    body: list["Statement"]


class Barrier(NamedTuple):
    """Waits for all the threads of a GPU's block."""


class Shuffle(NamedTuple):
    """Declares `name` as the value in the warp lane whose number differs from this one's by the bits of the mask."""

    name: str
    value: Expr
    mask: ExprLike


class MatrixStep(NamedTuple):
    """Has a warp add the product of 16 m rows and 8 n columns to its sums."""

    m: int
    n: int
    sums: Expr
    left: Expr
    right: Expr


Nested = Block | If | For | Each
Cooperative = Barrier | Shuffle | MatrixStep  # a thread cannot run these without others
Statement = Declare | DeclareShared | Assign | Evaluate | Jump | Nested | Cooperative


def cooperates(body: Iterable[Statement]) -> bool:
    """Returns whether any statement, however deep, makes threads wait for each other."""
    return any(cooperates(item.body) if isinstance(item, Nested) else isinstance(item, Cooperative) for item in body)


def printed(body: Iterable[Statement], indent: str = "    ") -> str:
    """Returns the C for the statements, with a newline after each."""
    lines = []
    for statement in body:
        if printer := _PRINTERS.get(type(statement)):
            lines.append(f"{indent}{printer(statement)};\n")
        else:
            assert isinstance(statement, Nested)
            opening = _opening(statement, indent)
            lines.append(f"{indent}{opening}{{\n{printed(statement.body, indent + '    ')}{indent}}}\n")
    return "".join(lines)


def _declaration(statement: Declare) -> str:
    kind, name, value, shape = statement
    declared = f"{kind}{name}" if kind[-1] == "*" else f"{kind} {name}"
    declared += _sides(shape) if shape else ""
    return declared if value is None else f"{declared} = {value!s}"


# The statements of one line, by their class.
_PRINTERS: dict[type, Callable[[Any], str]] = {
    Declare: _declaration,
    DeclareShared: lambda array: f"{array.kind} (*{array.name}){_sides(array.shape[1:])} = SHARED",
    Assign: lambda assign: f"{assign.target!s} {assign.operator} {assign.value!s}",
    Evaluate: lambda evaluate: str(evaluate.call),
    Jump: lambda jump: jump.value,
    Barrier: lambda _: "BARRIER()",
    Shuffle: lambda shuffle: f"{AUTO} {shuffle.name} = SHUFFLE({shuffle.value}, {shuffle.mask})",
    MatrixStep: lambda step: f"MATRIX_STEP({', '.join(map(str, step))})",
}


def _sides(shape: Sequence[int]) -> str:
    return "".join([f"[{size}]" for size in shape])


def _opening(statement: Nested, indent: str) -> str:
    if isinstance(statement, For):
        variables, condition, step = statement.variables, statement.condition, _PRINTERS[Assign](statement.step)
        start = [*map(_declaration, variables[:1]), *(f"{other.name} = {other.value}" for other in variables[1:])]
        return f"{_pragma(statement, indent)}for ({', '.join(start)}; {condition!s}; {step}) "
    if isinstance(statement, Each):
        return f"EACH({statement.name}, {statement.iterations}) "
    return f"if ({statement.condition!s}) " if isinstance(statement, If) else ""


def _pragma(loop: For, indent: str) -> str:
    if not loop.may_vectorise:
        return f"#pragma clang loop vectorize(disable) unroll_count({loop.unroll or 1})\n{indent}"
    return f"#pragma unroll {loop.unroll}\n{indent}" if loop.unroll else ""
