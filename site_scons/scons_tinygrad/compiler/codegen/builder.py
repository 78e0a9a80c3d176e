"""Builds a kernel's statements in order. A `with` in the writer becomes a pair of braces in the kernel."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from .expr import Call, Expr, ExprLike, Name
from .statements import Assign, Block, Declare, Each, Evaluate, For, If, Jump, Nested, Statement

T = TypeVar("T")


class Inside(Generic[T]):
    """While it is entered, new statements go into the body of a nested one. It gives a loop's variable."""

    def __init__(self, open_bodies: list[list[Statement]], statement: Nested, variable: T) -> None:
        self._open_bodies, self._statement, self._variable = open_bodies, statement, variable

    def __enter__(self) -> T:
        self._open_bodies[-1].append(self._statement)
        self._open_bodies.append(self._statement.body)
        return self._variable

    def __exit__(self, *_: object) -> None:
        self._open_bodies.pop()


class Builder:
    def __init__(self, index_type: str) -> None:
        self.index_type = index_type
        self.body: list[Statement] = []
        self._open_bodies = [self.body]

    def add(self, statement: Statement) -> None:
        self._open_bodies[-1].append(statement)

    def let(self, name: str | Name, value: ExprLike | None, kind: str | None = None) -> Name:
        """Declares a variable, which is an index unless another type is given."""
        variable = Name(name) if isinstance(name, str) else name
        self.add(Declare(kind or self.index_type, variable.text, value))
        return variable

    def array(self, kind: str, name: str, *shape: int, value: Expr | None = None) -> Name:
        self.add(Declare(kind, name, value, shape))
        return Name(name)

    def assign(self, target: Expr, value: ExprLike) -> None:
        self.add(Assign(target, "=", value))

    def update(self, target: Expr, operator: str, value: ExprLike) -> None:
        self.add(Assign(target, operator, value))

    def call(self, function: str, *arguments: ExprLike) -> None:
        self.add(Evaluate(Call(function, *arguments)))

    def jump_if(self, condition: Expr, jump: Jump) -> None:
        self.add(If(condition, [jump]))

    def block(self) -> Inside[None]:
        return Inside(self._open_bodies, Block([]), None)

    def when(self, condition: ExprLike) -> Inside[None]:
        return Inside(self._open_bodies, If(condition, []), None)

    def each(self, name: str | Name, count: int) -> Inside[Name]:
        """Opens a loop that is unrolled in full."""
        return Inside(self._open_bodies, Each(str(name), count, []), Name(str(name)))

    def loop(
        self,
        name: str | Name,
        stop: ExprLike,
        *,
        start: ExprLike = 0,
        step: ExprLike = 1,
        unroll: int | None = None,
        may_vectorise: bool = True,
        kind: str | None = None,
    ) -> Inside[Name]:
        """Opens a loop that counts upwards. Its bounds need not be known until the kernel runs."""
        index, variables = Name(str(name)), [Declare(kind or self.index_type, str(name), start)]
        loop = For(variables, index < stop, Assign(index, "+=", step), [], unroll, may_vectorise)
        return Inside(self._open_bodies, loop, index)

    def loop_while(self, condition: Expr, step: Assign, starts: Sequence[tuple[Name, ExprLike]] = ()) -> Inside[Expr]:
        """Opens any other loop, which declares the indices in `starts`. It gives the variable that it steps."""
        variables = [Declare(self.index_type, name.text, start) for name, start in starts]
        return Inside(self._open_bodies, For(variables, condition, step, []), step.target)
