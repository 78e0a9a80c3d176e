"""LSTM, GRU and RNN."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..ir import functions, loops, tensors
from ..ir.dtypes import FLOAT, Unsupported
from ..ir.graph import Value
from . import unary
from .quantization import centred, dequantize, dynamic_quantize
from .registry import MICROSOFT, operator

Activation = Callable[[Value], Value]


@dataclass(frozen=True)
class _Direction:
    """What a cell needs besides its state. The gates lie side by side along the last axis."""

    number: int
    recurrence: Value
    bias: Value
    activations: Sequence[Activation]
    clip: float | None

    def gates(self, x: Value, first: int, count: int = 1) -> Value:
        hidden = self.recurrence.shape[0]
        return tensors.cut(x, -1, first * hidden, (first + count) * hidden)

    def recurrent(self, state: Value, first: int, count: int) -> Value:
        return tensors.matmul(state, self.gates(self.recurrence, first, count)) + self.gates(self.bias, first, count)

    def activate(self, which: int, x: Value) -> Value:
        return self.activations[which](functions.clamp(x, -self.clip, self.clip) if self.clip else x)


Cell = Callable[..., list[Value]]  # of a direction, one step's projected input, and the state


def _activations(names: Sequence[str], parameters: dict[str, list[float]]) -> list[Activation]:
    found: list[Activation] = []
    for name in names:
        if name.lower() not in unary.ACTIVATIONS:
            raise Unsupported(f"has the activation {name!r}")
        function, taken = unary.ACTIVATIONS[name.lower()]
        found.append(functools.partial(function, **{key: parameters[key].pop(0) for key in taken if parameters[key]}))
    return found


def _layer(
    cell: Cell,
    usual_activations: Sequence[str],
    inputs: tuple[Value, Value, Value, Value | None, Value | None],
    initial: Sequence[Value | None],
    *,
    direction: str,
    hidden_size: int = 0,
    layout: int = 0,
    clip: float | None = None,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
) -> list[Value]:
    """The whole sequence, then each last state."""
    x, weights, recurrence, bias, lengths = inputs
    if layout:
        x, initial = tensors.move_axis(x, 0, 1), [state and tensors.move_axis(state, 0, 1) for state in initial]
    (steps, batch, _), (ways, width, hidden) = x.shape, recurrence.shape
    if hidden_size not in (0, hidden) or ways != 1 + (direction == "bidirectional"):
        raise ValueError("its weights do not suit its hidden_size and its direction")
    if not steps:
        raise Unsupported("has no steps")
    parameters, each = {"alpha": list(activation_alpha), "beta": list(activation_beta)}, len(usual_activations)
    chosen = _activations(activations or [*usual_activations] * ways, parameters)
    runs = []
    for way in range(ways):
        biases = tensors.at(bias or tensors.full((ways, 2 * width), 0, x.dtype), 0, way)
        inner, outer = (tensors.transpose(tensors.at(matrices, 0, way), (1, 0)) for matrices in (recurrence, weights))
        own = _Direction(way, inner, tensors.cut(biases, 0, width), chosen[way * each :], clip)
        projected = tensors.matmul(x, outer) + tensors.cut(biases, 0, 0, width)
        state = [tensors.at(given or tensors.full((ways, batch, hidden), 0, x.dtype), 0, way) for given in initial]
        runs.append(
            _run(functools.partial(cell, own), projected, state, lengths, backward=way == 1 or direction == "reverse")
        )
    sequence, *finals = (tensors.concat(parts, -3) for parts in zip(*runs))
    if layout:
        return [tensors.move_axis(sequence, 2, 0), *(tensors.move_axis(final, 1, 0) for final in finals)]
    return [sequence, *finals]


def _run(cell: Cell, projected: Value, state: list[Value], lengths: Value | None, *, backward: bool) -> list[Value]:
    steps, lengths = projected.shape[0], lengths and tensors.reshape(lengths, (-1, 1))

    def step(iteration: Value, old: list[Value]) -> tuple[list[Value], list[Value]]:
        time = steps - 1 - iteration if backward else iteration
        new = cell(loops.row_at(projected, time), *old)
        if lengths is None:
            return new, new[:1]
        is_running = lengths > time.convert(lengths.dtype)
        return [is_running.select(*pair) for pair in zip(new, old)], [is_running.select(new[0], 0)]

    state, (sequence,) = loops.repeat(steps, state, step)
    if lengths is not None:
        # As in onnxruntime, an empty sequence ends in zeros.
        state = [(lengths > 0).select(final, 0) for final in state]
    whole = tensors.reshape(tensors.cut(sequence, 0, step=-1 if backward else 1), (steps, 1, *sequence.shape[1:]))
    return [whole, *(tensors.reshape(final, (1, *final.shape)) for final in state)]


@operator("RNN", in_float32=True)
def rnn(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    def cell(own: _Direction, projected: Value, hidden: Value) -> list[Value]:
        return [own.activate(0, own.recurrent(hidden, 0, 1) + projected)]

    return _layer(cell, ["Tanh"], (x, weights, recurrence, bias, lengths), [initial], **attributes)


@operator("GRU", in_float32=True)
def gru(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    def cell(own: _Direction, projected: Value, hidden: Value) -> list[Value]:
        both = own.activate(0, own.recurrent(hidden, 0, 2) + own.gates(projected, 0, 2))
        update, reset = own.gates(both, 0), own.gates(both, 1)
        remembered = own.recurrent(hidden, 2, 1) * reset if linear_before_reset else own.recurrent(reset * hidden, 2, 1)
        candidate = own.activate(1, remembered + own.gates(projected, 2))
        return [(1 - update) * candidate + update * hidden]

    return _layer(cell, ["Sigmoid", "Tanh"], (x, weights, recurrence, bias, lengths), [initial], **attributes)


@operator("LSTM", in_float32=True)
def lstm(*inputs: Any, **attributes: Any) -> list[Value]:
    return _lstm(lambda hidden: hidden, *inputs, **attributes)


@operator("DynamicQuantizeLSTM", domains=(MICROSOFT,))
def dynamic_lstm(
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None,
    lengths: Value | None,
    initial: Value | None,
    initial_memory: Value | None,
    peepholes: Value | None,
    *settings: Value,
    direction: str = "forward",
    input_forget: int = 0,
    **attributes: Any,
) -> list[Value]:
    """As onnxruntime on one thread, which quantises the whole input at once, and each step's whole state."""
    if lengths:
        raise Unsupported("has sequence lengths")

    def rounded(real: Value) -> Value:
        return dequantize(*dynamic_quantize(real))

    def restored(steps: Value, *own: Value) -> Value:
        scale, zero = (tensors.reshape(setting, (steps.shape[0], 1, -1)) for setting in own)
        return tensors.move_axis(centred(steps, zero).convert(FLOAT) * scale, 1, 2)

    matrices = restored(weights, *settings[:2]), restored(recurrence, *settings[2:])
    inputs = rounded(x), *matrices, bias, None, initial, initial_memory, peepholes
    return _lstm(rounded, *inputs, direction=direction, input_forget=input_forget, **attributes)


def _lstm(
    before_product: Callable[[Value], Value],
    x: Value,
    weights: Value,
    recurrence: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    initial: Value | None = None,
    initial_memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    input_forget: int,
    **attributes: Any,
) -> list[Value]:
    def cell(own: _Direction, projected: Value, hidden: Value, memory: Value) -> list[Value]:
        sums = own.recurrent(before_product(hidden), 0, 4) + projected

        def gate(which: int, seen: Value) -> Value:
            """ONNX orders the gates input, output, forget."""
            summed = own.gates(sums, which)
            return own.activate(
                0, summed + own.gates(tensors.at(peepholes, 0, own.number), which) * seen if peepholes else summed
            )

        admit = gate(0, memory)
        memory = (1 - admit if input_forget else gate(2, memory)) * memory + admit * own.activate(1, own.gates(sums, 3))
        return [gate(1, memory) * own.activations[2](memory), memory]

    inputs = x, weights, recurrence, bias, lengths
    return _layer(cell, ["Sigmoid", "Tanh", "Tanh"], inputs, [initial, initial_memory], **attributes)
