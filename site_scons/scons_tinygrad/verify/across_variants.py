"""Checks that state passes from each variant of an artifact to the others that read it."""

from collections.abc import Sequence

import numpy as np

from ..errors import Error
from ..formats import sizes as sizing
from ..formats.manifest import Interface
from . import compare
from .cases import Runnable
from .samples import Arrays, Sample

_ROUNDS, _FIRST_SEED = 2, 700
_SHARE = 0.02  # of the way up each range, so that state which grows has room for all the calls


def check(models: Sequence[Runnable], interfaces: Sequence[Interface]) -> None:
    """Calls them all in order, twice. They must give the same bits whether they carry the state or are given it."""
    if len(models) < 2 or not any(interface.state_inputs for interface in interfaces):
        return
    calls: list[tuple[Runnable, Interface, Arrays, Arrays]] = []
    state: Arrays = {}
    for number, (model, interface) in enumerate([*zip(models, interfaces)] * _ROUNDS):
        specs = (spec for spec in sizing.inputs_at(interface, {}) if spec.name in interface.state_inputs)
        given = {spec.name: state.get(spec.name, np.zeros(spec.shape, spec.dtype)) for spec in specs}
        of_state = sizing.of_shapes(interface, {name: array.shape for name, array in given.items()})
        if (sizes := sizing.chosen(interface, _SHARE, of_state)) is not None:
            sample = Sample(_FIRST_SEED + 2 * number, sizes=tuple(sizes.items()))
            inputs = {
                name: own for name, own in sample.for_call(interface, has_state=False).items() if name not in given
            }
            calls.append((model, interface, inputs, outputs := model(inputs | given)))
            state |= {name: outputs[output] for name, output in interface.feeds.items()}
    models[0].reset()
    for model, interface, inputs, outputs in calls:
        for name, carried in model(inputs).items():
            if carried.shape != outputs[name].shape or compare.distance(carried, outputs[name]).any():
                raise Error(
                    f"verification failed: output {name!r} of {interface.variant.label} does not follow the state "
                    "that earlier calls left. The last good artifact is kept. Try another profile."
                )
    models[0].reset()
