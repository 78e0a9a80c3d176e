"""Recurrent layers on any number of steps and sequences. They run all the steps that they have room for."""

from typing import Any

from ...ir import checks, ragged, tensors
from ...ir.dtypes import INT32
from ...ir.ragged import Tensor, as_ragged
from ..registry import ragged_rule
from . import Plain
from .elements import refuse_lengths


@ragged_rule("GRU", "LSTM", "RNN")
def recurrent_layer(plain: Plain, x: Tensor, *others: Tensor | None, layout: int = 0) -> list[Tensor]:
    whole, time, batch = as_ragged(x), layout, 1 - layout
    given: list[Any] = [*others, *[None] * (4 - len(others))]
    refuse_lengths(x, [2])
    for place, other in ((place, other) for place, other in enumerate(given) if other):
        # The sequences' lengths and the initial states have one item for each sequence.
        axis = {3: 0, 4: batch, 5: batch}.get(place)
        refuse_lengths(other, [own for own in range(other.rank) if own != axis])
        if axis is not None:
            checks.fail_if(as_ragged(other).size_along(axis).differs(whole.size_along(batch)))
            given[place] = as_ragged(other).with_room(axis, x.shape[batch]).filled(0)
    steps = whole.size_along(time).convert(INT32)
    if given[3]:
        checks.fail_unless_in_range(given[3] <= steps)
    elif time in whole.lengths:
        given[3] = tensors.broadcast(steps, [x.shape[batch]])
    every, *finals = plain(whole.padded, *given)
    of_every = {time: whole.size_along(time), 0 if layout else 2: whole.size_along(batch)}
    return [ragged.of(every, of_every), *(ragged.of(own, {batch: whole.size_along(batch)}) for own in finals)]
