"""Elementwise operators as C, fused into whichever kernel produces their input."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ..graph.ir import Graph, Node
from .kernel import Kernel
from .views import View, offset_of

# The C for each operator over its inputs {0}, {1}..., and the defaults of its attributes.
EXPRESSIONS: dict[str, tuple[str, dict[str, float]]] = {
    "Add": ("{0} + {1}", {}),
    "Sub": ("{0} - {1}", {}),
    "Mul": ("{0} * {1}", {}),
    "Div": ("{0} / {1}", {}),
    "Neg": ("-{0}", {}),
    "Abs": ("absolute({0})", {}),
    "Reciprocal": ("1 / {0}", {}),
    "Sqrt": ("square_root({0})", {}),
    "Exp": ("exponential({0})", {}),
    "Erf": ("error_function({0})", {}),
    "Tanh": ("hyperbolic_tangent({0})", {}),
    "Sigmoid": ("sigmoid({0})", {}),
    "Softsign": ("{0} / (1 + absolute({0}))", {}),
    "Relu": ("at_least({0}, 0)", {}),
    "Max": ("larger({0}, {1})", {}),
    "Min": ("smaller({0}, {1})", {}),
    "Clip": ("at_most(at_least({0}, {1}), {2})", {}),
    "LeakyRelu": ("choose({0} < 0, {0} * {alpha}, {0})", {"alpha": 0.01}),
    "PRelu": ("choose({0} < 0, {0} * {1}, {0})", {}),
    "Elu": ("choose({0} < 0, {alpha} * (exponential({0}) - 1), {0})", {"alpha": 1.0}),
    "HardSigmoid": ("at_most(at_least({0} * {alpha} + {beta}, 0), 1)", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("{0} * at_most(at_least({0} * (1.0f / 6) + 0.5f, 0), 1)", {}),
    "Gelu": ("0.5f * {0} * (1 + error_function({0} * 0.70710678f))", {}),
    "TanhGelu": ("{0} * sigmoid({0} * (1.59576912f + 0.07135481f * {0} * {0}))", {}),
    "Where": ("choose({0} != 0, {1}, {2})", {}),
    "Cast": ("{0}", {}),
}
_COSTLY = ("exponential", "error_function", "tangent", "sigmoid", "square_root")
_COSTLY_WORK = 12


def literal(value: float) -> str:
    if not math.isfinite(value):
        return '__builtin_nanf("")' if math.isnan(value) else f"({'-' if value < 0 else ''}__builtin_inff())"
    return f"({float(np.float32(value)).hex()}f)"


@dataclass
class Formula:
    """Computes `result` from the producer's value, `value`, and from operands that have the output's shape."""

    operands: list[View] = field(default_factory=list)
    statements: list[str] = field(default_factory=list)
    result: str = "value"

    @staticmethod
    def of(graph: Graph, nodes: Sequence[Node], produced: str | None, view_of: Callable[[str], View]) -> "Formula":
        formula, variables = Formula(), {produced: "value"}
        for node in nodes:
            for name in node.inputs:
                if name not in variables:
                    variables[name] = f"x{len(formula.operands)}"
                    formula.operands.append(view_of(name).broadcast(graph.shape(node.output)))
            template, defaults = EXPRESSIONS[node.op]
            settings = {key: literal(node.attributes.get(key, default)) for key, default in defaults.items()}
            formula.result = variables[node.output] = f"t{len(formula.statements)}"
            formula.statements.append(
                f"vec {formula.result} = {template.format(*(variables[name] for name in node.inputs), **settings)};"
            )
        return formula

    @property
    def work(self) -> int:
        """Roughly, in vector operations per vector."""
        return sum(_COSTLY_WORK if any(name in statement for name in _COSTLY) else 1 for statement in self.statements)

    def arranged(self, arrange: Callable[[View], View]) -> "Formula":
        return Formula([arrange(view) for view in self.operands], self.statements, self.result)


class Epilogue:
    """Applies a formula and stores the result. The views' last axis is the columns, and the others are the rows."""

    def __init__(self, kernel: Kernel, output: View, formula: Formula) -> None:
        self.kernel, self.formula = kernel, formula
        self.views = [(view, kernel.pointer(view)) for view in (output, *formula.operands)]

    def code(self, value: str, row: str, *inner: str) -> str:
        """`inner` indexes the last axes, from the columns outward; `row` is a flat index over the rest."""
        addresses = []
        for view, pointer in self.views:
            outer = offset_of(row, view.shape[: -len(inner)], view.strides[: -len(inner)])
            addresses.append(
                " + ".join(
                    [pointer, outer, *(f"({index}) * {stride}" for index, stride in zip(inner, view.strides[::-1]))]
                )
            )
        output = self.views[0][0]
        if not self.formula.statements and self.formula.operands:
            ((source, _),) = self.views[1:]
            widen = source.dtype != output.dtype
            return self.kernel.store(
                output,
                addresses[0],
                output.strides[-1],
                self.kernel.load(source, addresses[1], source.strides[-1], widen=widen),
            )
        loads = [
            f"vec x{index} = {self.kernel.load(view, addresses[index + 1], view.strides[-1])};"
            for index, view in enumerate(self.formula.operands)
        ]
        store = self.kernel.store(output, addresses[0], output.strides[-1], self.formula.result)
        return " ".join([f"{{ vec value = {value};", *loads, *self.formula.statements, store, "}"])
