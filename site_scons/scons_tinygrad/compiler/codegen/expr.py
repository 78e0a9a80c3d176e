"""A kernel's indices, addresses and conditions, as trees that Python's operators build and `str` prints as C.

The operators mean what they mean in C, with `//` for its division. Nothing is simplified but `+ 0`. The order of a
sum decides its width, and even a `/ 1` can change which branches clang keeps, and so the machine code.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ..plan.views import merged

_LEVELS = ("?", "||", "&&", "|", "&", "== !=", "< <= > >=", "+ -", "* / %")  # from the loosest to the tightest
_PRECEDENCE = {operator: level for level, operators in enumerate(_LEVELS) for operator in operators.split()}
_PREFIX, _POSTFIX = len(_LEVELS), len(_LEVELS) + 1


class Expr:
    precedence = _POSTFIX
    __iter__ = None  # else Python would iterate through __getitem__, for ever

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is only known when the kernel runs")

    def __add__(self, other: ExprLike) -> Expr:
        return self if other == 0 else Binary(self, "+", other)

    def __radd__(self, other: int) -> Expr:
        return self if other == 0 else Binary(other, "+", self)

    def __sub__(self, other: ExprLike) -> Expr:
        return Binary(self, "-", other)

    def __rsub__(self, other: int) -> Expr:
        return Binary(other, "-", self)

    def __mul__(self, other: ExprLike) -> Expr:
        return Binary(self, "*", other)

    def __rmul__(self, other: int) -> Expr:
        return Binary(other, "*", self)

    def __floordiv__(self, other: ExprLike) -> Expr:
        return Binary(self, "/", other)

    def __rfloordiv__(self, other: int) -> Expr:
        return Binary(other, "/", self)

    def __mod__(self, other: ExprLike) -> Expr:
        return Binary(self, "%", other)

    def __and__(self, other: ExprLike) -> Expr:
        return Binary(self, "&", other)

    def __or__(self, other: ExprLike) -> Expr:
        return Binary(self, "|", other)

    def __lt__(self, other: ExprLike) -> Expr:
        return Binary(self, "<", other)

    def __le__(self, other: ExprLike) -> Expr:
        return Binary(self, "<=", other)

    def __gt__(self, other: ExprLike) -> Expr:
        return Binary(self, ">", other)

    def __ge__(self, other: ExprLike) -> Expr:
        return Binary(self, ">=", other)

    def equals(self, other: ExprLike) -> Expr:
        return Binary(self, "==", other)

    def differs(self, other: ExprLike) -> Expr:
        return Binary(self, "!=", other)

    def __getitem__(self, index: ExprLike) -> Expr:
        return Subscript(self, index)


# A string is C that binds as tightly as a cast does, or more so: a name, a literal or a call.
ExprLike = Expr | int | str
Size = Expr | int  # it is an Expr if only a call can tell


def _printed(operand: ExprLike, least: int) -> str:
    """Puts parentheses around an operand whose precedence is below `least`."""
    return f"({operand!s})" if isinstance(operand, Expr) and operand.precedence < least else str(operand)


class Name(Expr):
    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


class Binary(Expr):
    def __init__(self, left: ExprLike, operator: str, right: ExprLike) -> None:
        self.left, self.operator, self.right, self.precedence = left, operator, right, _PRECEDENCE[operator]

    def __str__(self) -> str:
        left, right = self.left, self.right  # without `_printed`, whose calls would be much of a kernel's time
        if isinstance(left, Expr) and left.precedence < self.precedence:
            left = f"({left!s})"
        if isinstance(right, Expr) and right.precedence <= self.precedence:
            right = f"({right!s})"
        return f"{left!s} {self.operator} {right!s}"


class Prefix(Expr):
    """A cast, or one of `*`, `&` and `!`."""

    precedence = _PREFIX

    def __init__(self, operator: str, operand: ExprLike) -> None:
        self.operator, self.operand = operator, operand

    def __str__(self) -> str:
        return self.operator + _printed(self.operand, _PREFIX)


class Subscript(Expr):
    def __init__(self, array: Expr, index: ExprLike) -> None:
        self.array, self.index = array, index

    def __str__(self) -> str:
        return f"{_printed(self.array, _POSTFIX)}[{self.index!s}]"


class Member(Expr):
    def __init__(self, struct: Expr, field: str) -> None:
        self.struct, self.field = struct, field

    def __str__(self) -> str:
        return f"{_printed(self.struct, _POSTFIX)}.{self.field}"


class Call(Expr):
    """A call of a function, or of one of the prelude's macros."""

    def __init__(self, function: str, *arguments: ExprLike) -> None:
        self.function, self.arguments = function, arguments

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.arguments))})"


class Initialiser(Expr):
    def __init__(self, *items: ExprLike) -> None:
        self.items = items

    def __str__(self) -> str:
        return f"{{{', '.join(map(str, self.items))}}}"


class Conditional(Expr):
    precedence = _PRECEDENCE["?"]

    def __init__(self, condition: Expr, if_true: ExprLike, if_false: ExprLike) -> None:
        self.condition, self.if_true, self.if_false = condition, if_true, if_false

    def __str__(self) -> str:
        return f"{_printed(self.condition, self.precedence + 1)} ? {self.if_true!s} : {self.if_false!s}"


def cast(kind: str, operand: ExprLike) -> Expr:
    return Prefix(f"({kind})", operand)


def pointee(address: Expr) -> Expr:
    return Prefix("*", address)


def address_of(element: Expr) -> Expr:
    return Prefix("&", element)


def negation(condition: Expr) -> Expr:
    return Prefix("!", condition)


def minimum(first: ExprLike, second: ExprLike) -> Expr:
    return Call("MIN", first, second)


def maximum(first: ExprLike, second: ExprLike) -> Expr:
    return Call("MAX", first, second)


def rounded_up(count: Size, each: int) -> Size:
    """Returns how many parts of `each` cover a count that is not negative."""
    return count if each == 1 else (count + (each - 1)) // each


def product_of(*factors: Size) -> Size:
    known = math.prod(factor for factor in factors if isinstance(factor, int))
    varying = [factor for factor in factors if isinstance(factor, Expr)]
    if not varying:
        return known
    return joined("*", *varying) * known if known != 1 else joined("*", *varying)


def joined(operator: str, first: Expr, *others: Expr) -> Expr:
    for other in others:
        first = Binary(first, operator, other)
    return first


def all_of(*conditions: Expr) -> Expr:
    return joined("&&", *conditions)


def any_of(*conditions: Expr) -> Expr:
    return joined("||", *conditions)


def sum_of(*terms: Expr | int) -> Expr:
    """Adds from left to right, so that it prints with no parentheses."""
    total = sum(terms)
    return total if isinstance(total, Expr) else Name(str(total))


def offset_terms(index: ExprLike, shape: Sequence[int], strides: Sequence[int], integer: str = "long") -> list[Expr]:
    """Returns the terms, of type `integer`, that add up to the offset of the element with a flat index."""
    terms, inner, size_of_all = [], 1, math.prod(shape)
    for size, stride in reversed(merged(shape, strides)):
        if stride:
            # Unsigned division by a constant takes fewer instructions than signed.
            along = cast("unsigned", index) // inner if inner > 1 else cast("unsigned", index)
            along = along if inner * size == size_of_all else along % size
            term = cast(integer, index if size == size_of_all else along)
            terms.append(term if stride == 1 else term * stride)
        inner *= size
    return terms
