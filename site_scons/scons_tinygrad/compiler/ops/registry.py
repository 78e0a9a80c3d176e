"""How an operator is defined.

A definition is a function of the node's inputs, in order, and of its attributes, by name. It returns the results.
So its shapes, its types and its value on constants all follow from the primitives that it calls.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
MICROSOFT, MACHINE_LEARNING = "com.microsoft", "ai.onnx.ml"


@dataclass(frozen=True)
class Definition:
    name: str
    domain: str
    family: str
    since: int  # the first opset that it serves
    function: Callable[..., Any]
    fixed: tuple[str, ...]  # the inputs that must be known at build time. It gets them as Python numbers or lists
    in_float32: bool  # halves are widened for it, and its results narrowed again
    takes_ragged: bool

    @property
    def ragged_rule(self) -> Callable[..., Any] | None:
        return _RAGGED_RULES.get(self.name) or _RAGGED_RULES.get(self.family)

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    def is_fixed(self, place: int) -> bool:
        return place < len(self.parameters) and self.parameters[place] in self.fixed


DEFINITIONS: defaultdict[tuple[str, str], list[Definition]] = defaultdict(list)
_RAGGED_RULES: dict[str, Callable[..., Any]] = {}


def operator(
    *names: str,
    domains: Sequence[str] = ("",),
    since: int = 1,
    fixed: Sequence[str] = (),
    in_float32: bool = False,
    takes_ragged: bool = False,
) -> Callable[[F], F]:
    """A definition may have the parameters `outputs`, for their count, `opset`, and `capacity`."""

    family = sys._getframe(1).f_globals["__name__"].rpartition(".")[2]

    def register(function: F) -> F:
        for key in ((domain, name) for domain in domains for name in names):
            definition = Definition(key[1], key[0], family, since, function, tuple(fixed), in_float32, takes_ragged)
            DEFINITIONS[key].append(definition)
        return function

    return register


def ragged_rule(*names: str) -> Callable[[F], F]:
    """For operators, or whole families, when an input is Ragged or a fixed one is not known.

    A rule gets a function that calls the definition, then the inputs, then those attributes that it names.
    """

    def register(function: F) -> F:
        _RAGGED_RULES.update(dict.fromkeys(names, function))
        return function

    return register


def find(domain: str, name: str, opset: int) -> Definition | None:
    serving = [definition for definition in DEFINITIONS.get((domain, name), ()) if definition.since <= opset]
    return max(serving, key=lambda definition: definition.since, default=None)
