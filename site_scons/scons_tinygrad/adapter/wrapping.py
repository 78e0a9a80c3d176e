"""A JIT that runs another's kernels between copies, so that it takes and gives its tensors in another way.

The copies out come last, so their targets may be the memory of inputs.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tinygrad import Tensor, helpers
from tinygrad.engine import jit as jits
from tinygrad.uop.ops import Ops, UOp

from . import capture, launches, tensors


def wrapped(
    inner: Any,
    own: Mapping[str, Tensor],
    given: Mapping[str, Tensor],
    buffers: Sequence[Tensor],
    moves: Sequence[tuple[Tensor, Tensor]],
    returned: Any,
) -> Any:
    """`own` are the inner JIT's arguments, and `given` the new one's, which may be of other types and devices.

    `buffers` are further arguments, in a dict. `moves` are (one of the arguments, a result of the inner JIT).
    """
    arguments, taken = [*given.values(), *buffers], list(own.values())
    differing = [
        slot for slot, (a, b) in enumerate(zip(arguments, taken)) if (a.dtype, a.device) != (b.dtype, b.device)
    ]

    def traced(function: Callable[[], Any]) -> Any:
        return capture.capture(lambda *_: function(), arguments, list(given), {})

    def copy_in() -> list[Tensor]:
        moved = ((arguments[slot].to(taken[slot].device), taken[slot]) for slot in differing)
        return [tensors.own_copy(tensor.cast(like.dtype), like.device) for tensor, like in moved]

    def copy_out() -> Any:
        Tensor.realize(*(target.assign(result.cast(target.dtype)) for target, result in moves))
        return returned

    calls = _calls_of(inner)
    if differing:
        first = traced(copy_in)
        held = {slot: tensor.uop.base for slot, tensor in zip(differing, first.captured.ret)}
        calls = [*_calls_of(first), *(_reading(call, held) for call in calls)]
    for _, result in moves:
        _ = result.uop.base.buffer  # until June 2026, a JIT takes one that has no Buffer for scratch memory
    outer = traced(copy_out)
    linear = UOp(Ops.LINEAR, src=(*calls, *_calls_of(outer)))
    if helpers.JIT < 2:
        linear = jits.graph_split_rewrite(linear, max_batch_size=helpers.JIT_BATCH_SIZE.value)
    outer.captured = dataclasses.replace(outer.captured, **{capture.linear_field(outer): linear})
    outer.extras = {"inner": inner}
    return outer


def _calls_of(jit: Any) -> list[UOp]:
    return list(launches.calls_in(getattr(jit.captured, capture.linear_field(jit))))


def _reading(call: UOp, held: Mapping[int, UOp]) -> UOp:
    """With these buffers in place of the JIT's arguments at their slots."""

    def redirected(argument: UOp) -> UOp:
        parameters = (uop for uop in argument.toposort() if uop.op is Ops.PARAM)
        slots = {uop: getattr(uop.arg, "slot", uop.arg) for uop in parameters}
        return argument.substitute({uop: held[slot] for uop, slot in slots.items() if slot in held})

    return call.replace(src=(call.src[0], *map(redirected, call.src[1:])))
