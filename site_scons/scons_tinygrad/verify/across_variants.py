"""Checks that state passes from each variant of an artifact to the others that read it."""

from collections.abc import Sequence

import numpy as np

from ..errors import Error
from ..formats.manifest import Interface
from . import compare
from .cases import Runnable
from .samples import Arrays, Sample

_ROUNDS, _FIRST_SEED = 2, 700


def check(models: Sequence[Runnable], interfaces: Sequence[Interface]) -> None:
    """Calls them all in order, twice. They must give the same bits whether they carry the state or are given it."""
    if len(models) < 2 or not any(interface.state_inputs for interface in interfaces):
        return
    calls = [*zip(models, interfaces)] * _ROUNDS
    given = [
        Sample(_FIRST_SEED + 2 * number).inputs([spec for spec in own.inputs if spec.name not in own.state_inputs])
        for number, (_, own) in enumerate(calls)
    ]
    models[0].reset()
    carrying = [model(inputs) for (model, _), inputs in zip(calls, given)]
    state: Arrays = {}
    for (model, interface), inputs, carried in zip(calls, given, carrying):
        specs = (spec for spec in interface.inputs if spec.name in interface.state_inputs)
        outputs = model(inputs | {spec.name: state.get(spec.name, np.zeros(spec.shape, spec.dtype)) for spec in specs})
        for name in (name for name, array in outputs.items() if compare.distance(array, carried[name]).any()):
            raise Error(
                f"verification failed: output {name!r} of {interface.variant.label} does not follow the state that "
                "earlier calls left. The last good artifact is kept. Try another profile."
            )
        state |= {name: outputs[output] for name, output in interface.feeds.items()}
    models[0].reset()
