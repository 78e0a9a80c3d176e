"""LSTM, GRU and RNN, unrolled over their sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ...errors import Error, choices
from .ir import Node

if TYPE_CHECKING:
    from .importer import Importer

MAX_STEPS = 1024
_DEFAULT_ACTIVATIONS = {"LSTM": ("Sigmoid", "Tanh", "Tanh"), "GRU": ("Sigmoid", "Tanh"), "RNN": ("Tanh",)}
_GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
# The parameters that each activation takes from the node's lists.
_PARAMETERS = {
    **dict.fromkeys(("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus"), ()),
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
}


def unroll(importer: Importer, node: Node) -> list[str]:
    graph, emit = importer.graph, importer.emit
    batch_first = node.attributes.get("layout", 0)
    inputs = [node.input(index) for index in range(8)]
    for index in (0, 5, 6):
        if batch_first and inputs[index]:
            inputs[index] = emit("Transpose", inputs[index], perm=(1, 0, 2))
    steps = graph.shape(inputs[0])[0]
    if not 1 <= steps <= MAX_STEPS:
        raise Error(
            f"{node} has {steps} steps, and the limit is {MAX_STEPS}. Feed shorter pieces, and carry the state."
        )
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        node.attributes.get("direction", "forward")
    ]
    activations = _activations(node, len(backward))
    each = len(activations) // len(backward)
    runs = [
        _Direction(importer, node, inputs, index, activations[index * each : (index + 1) * each]).run(reverse)
        for index, reverse in enumerate(backward)
    ]
    sequence = emit("Concat", *(run[0] for run in runs), axis=1)
    finals = [emit("Concat", *(run[index] for run in runs), axis=0) for index in range(1, len(runs[0]))]
    if batch_first:
        return [
            emit("Transpose", sequence, perm=(2, 0, 1, 3)),
            *(emit("Transpose", final, perm=(1, 0, 2)) for final in finals),
        ]
    return [sequence, *finals]


def _activations(node: Node, directions: int) -> list[tuple[str, dict[str, float]]]:
    known = {name.lower(): name for name in _PARAMETERS}
    values = {key: list(node.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")}
    found = []
    for name in node.attributes.get("activations", _DEFAULT_ACTIVATIONS[node.op] * directions):
        if name.lower() not in known:
            raise Error(f"{node} has the unsupported activation {name!r}. {choices(name, _PARAMETERS)}")
        op = known[name.lower()]
        found.append((op, {key: values[key].pop(0) for key in _PARAMETERS[op] if values[key]}))
    return found


@dataclass
class _Direction:
    importer: Importer
    node: Node
    inputs: list[str]
    index: int
    activations: list[tuple[str, dict[str, float]]]

    def __post_init__(self) -> None:
        self.graph, self.emit = self.importer.graph, self.importer.emit
        self.steps, self.batch, _ = self.graph.shape(self.inputs[0])
        self.hidden = self.graph.shape(self.inputs[2])[2]
        self.dtype = self.graph.types[self.inputs[0]].dtype

    def run(self, reverse: bool) -> list[str]:
        """The whole sequence, then each final state."""
        emit, node, gates = self.emit, self.node, _GATES[self.node.op]
        bias = self._own(3, 2 * gates * self.hidden)
        projected = emit("MatMul", self.inputs[0], emit("Transpose", self._own(1)))
        projected = emit("Add", projected, self._gates(bias, 0, gates))
        recurrence, recurrent_bias = emit("Transpose", self._own(2)), self._gates(bias, gates, 2 * gates)
        state = [self._own(index, self.batch, self.hidden) for index in ((5, 6) if node.op == "LSTM" else (5,))]
        cells: dict[str, Callable[..., list[str]]] = {"LSTM": self._lstm, "GRU": self._gru, "RNN": self._rnn}
        sequence = [""] * self.steps
        for step in reversed(range(self.steps)) if reverse else range(self.steps):
            new_state = cells[node.op](self._at(projected, step), recurrence, recurrent_bias, *state)
            output = new_state[0]
            if self.inputs[4]:
                running = self._is_running(step)
                new_state = [emit("Where", running, new, old) for new, old in zip(new_state, state)]
                output = emit("Where", running, output, self._number(0))
            state, sequence[step] = new_state, self.importer.reshape(output, 1, 1, self.batch, self.hidden)
        if self.inputs[4]:
            # As in onnxruntime, an empty sequence ends in zeros.
            state = [emit("Where", self._is_running(0), final, self._number(0)) for final in state]
        return [
            emit("Concat", *sequence, axis=0),
            *(self.importer.reshape(final, 1, self.batch, self.hidden) for final in state),
        ]

    def _is_running(self, step: int) -> str:
        return self.emit(
            "Greater", self.importer.reshape(self.inputs[4], self.batch, 1), self.graph.constant(np.int32(step))
        )

    def _rnn(self, projected: str, recurrence: str, bias: str, hidden: str) -> list[str]:
        return [self._activate(0, self.emit("Add", self._affine(hidden, recurrence, bias), projected))]

    def _gru(self, projected: str, recurrence: str, bias: str, hidden: str) -> list[str]:
        emit, gates = self.emit, self._gates
        both = self._affine(hidden, gates(recurrence, 0, 2), gates(bias, 0, 2))
        both = self._activate(0, emit("Add", both, gates(projected, 0, 2)))
        update, reset = gates(both, 0, 1), gates(both, 1, 2)
        if self.node.attributes.get("linear_before_reset", 0):
            candidate = emit("Mul", self._affine(hidden, gates(recurrence, 2, 3), gates(bias, 2, 3)), reset)
        else:
            candidate = self._affine(emit("Mul", reset, hidden), gates(recurrence, 2, 3), gates(bias, 2, 3))
        candidate = self._activate(1, emit("Add", candidate, gates(projected, 2, 3)))
        return [emit("Add", emit("Mul", emit("Sub", self._number(1), update), candidate), emit("Mul", update, hidden))]

    def _lstm(self, projected: str, recurrence: str, bias: str, hidden: str, cell: str) -> list[str]:
        emit = self.emit
        total = emit("Add", self._affine(hidden, recurrence, bias), projected)

        def gate(index: int, seen: str) -> str:
            """ONNX orders the gates input, output, forget."""
            value = self._gates(total, index, index + 1)
            if self.inputs[7]:
                value = emit("Add", value, emit("Mul", self._gates(self._own(7), index, index + 1), seen))
            return self._activate(0, value)

        admit = gate(0, cell)
        keep = emit("Sub", self._number(1), admit) if self.node.attributes.get("input_forget", 0) else gate(2, cell)
        cell = emit("Add", emit("Mul", keep, cell), emit("Mul", admit, self._activate(1, self._gates(total, 3, 4))))
        op, parameters = self.activations[2]
        return [emit("Mul", gate(1, cell), emit(op, cell, **parameters)), cell]

    def _affine(self, value: str, weights: str, bias: str) -> str:
        return self.emit("Add", self.emit("MatMul", value, weights), bias)

    def _activate(self, index: int, value: str) -> str:
        if limit := self.node.attributes.get("clip"):
            value = self.emit("Clip", value, self._number(-limit), self._number(limit))
        op, parameters = self.activations[index]
        return self.emit(op, value, **parameters)

    def _own(self, index: int, *shape_of_zeros: int) -> str:
        """This direction's part of an input."""
        name = self.inputs[index]
        return self._at(name, self.index) if name else self.graph.constant(np.zeros(shape_of_zeros, self.dtype))

    def _at(self, name: str, index: int) -> str:
        return self.emit("Gather", name, self.graph.constant(np.int64(index)), axis=0)

    def _gates(self, name: str, first: int, end: int) -> str:
        if name in self.graph.constants:
            return self.graph.constant(self.graph.constants[name][..., first * self.hidden : end * self.hidden])
        integers = self.importer.integers
        return self.emit("Slice", name, integers(first * self.hidden), integers(end * self.hidden), integers(-1))

    def _number(self, value: float) -> str:
        return self.graph.constant(np.array(value, self.dtype))
