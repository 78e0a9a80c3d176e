"""Finds the layers to keep in a higher precision, so that the error is within its limits.

Each layer's cost is measured alone, on a few calibration frames. Those costs put the layers in order, with the most
error for the least work first. Then the held-back frames decide how far down that list the layers must be raised.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .. import events
from ..errors import Error
from ..formats import quantisation
from ..formats.quantisation import KeptLayer
from ..verify import relative_error
from .calibration import Layer
from .measuring import Gauge
from .rewriting import Replacement

_LEAST_SHARE = 0.1  # of the work. With less in a lower precision, the build has not done what was asked
_LAYERS_NAMED = 3
_SMALLEST_LIMIT = 1e-6
# A layer's time in each precision, beside its time in floats. Only the order of the layers follows from these.
_TIMES = {"int4 weights": 0.16, "int8 weights": 0.26, "int8": 0.3, "fp16": 0.3}

Choice = list[int]  # for each layer, the place of its form. One past the last is the model's own precision


@dataclass(frozen=True)
class Goal:
    limits: Mapping[str, float]
    aim: float  # the share of a limit that the stand-in may use, since the artifact rounds a little differently
    proxies: Mapping[str, Sequence[str]]  # for an integer output, the floats that it is decided from


def replacements_of(layers: Sequence[Layer], choice: Choice) -> dict[str, Replacement]:
    forms = (layer.forms[place] for layer, place in zip(layers, choice) if place < len(layer.forms))
    return {result: replacement for form in forms for result, replacement in form.replacements.items()}


def search(
    layers: Sequence[Layer], goal: Goal, held_back: Gauge, open_probe: Callable[[], Gauge]
) -> tuple[Choice, list[KeptLayer]]:
    def errors_with(choice: Choice) -> dict[str, float]:
        """Adds a standard error, so that the limit is likely to hold on other frames too."""
        frames = held_back.sums(replacements_of(layers, choice))
        errors, doubts = relative_error.errors_of(frames), relative_error.standard_errors_of(frames)
        return {name: (errors[name] + doubts[name]) / goal.aim for name in goal.limits}

    def holds(errors: Mapping[str, float]) -> bool:
        return all(errors[name] <= limit for name, limit in goal.limits.items())

    events.send(progress="measuring the error")
    if holds(of_all := errors_with(lowest := [0] * len(layers))):
        return lowest, []
    costs = _costs(layers, open_probe())
    order = _order_of_raising(layers, costs, goal)

    def choice_after(steps: int) -> Choice:
        return np.bincount(order[:steps], minlength=len(layers)).tolist()

    too_few, enough = 0, len(order)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        events.send(progress=f"measuring the error with {len(set(order[:middle]))} layers in a higher precision")
        too_few, enough = (too_few, middle) if holds(errors_with(choice_after(middle))) else (middle, enough)
    choice, whole = choice_after(enough), sum(layer.work for layer in layers)
    kept = [
        _kept(layers[place], choice[place], {name: costs[place][0][name] for name in goal.limits}, whole)
        for place in dict.fromkeys(order[:enough])
    ]
    kept.sort(
        key=lambda own: -max(own["errors"][name] / (limit or _SMALLEST_LIMIT) for name, limit in goal.limits.items())
    )
    if sum(layer.work for layer, place in zip(layers, choice) if place < len(layer.forms)) < _LEAST_SHARE * whole:
        raise _cannot_hold(kept, of_all, goal.limits)
    return choice, kept


def _costs(layers: Sequence[Layer], probe: Gauge) -> list[list[dict[str, float]]]:
    """Returns the errors that each form of each layer causes alone."""
    found = []
    for number, layer in enumerate(layers):
        events.now_and_then(f"measuring what layer {number + 1} of {len(layers)} costs")
        found.append([relative_error.errors_of(probe.sums(form.replacements)) for form in layer.forms])
    return found


def _order_of_raising(layers: Sequence[Layer], costs: Sequence[Sequence[Mapping[str, float]]], goal: Goal) -> list[int]:
    """Lists a layer once for each of its forms. Independent errors add in their squares."""

    def loads_of(errors: Mapping[str, float]) -> list[float]:
        # One layer seldom changes an integer on so few frames, but it does move the floats before that.
        worst = {name: max(errors[own] for own in (name, *goal.proxies.get(name, ()))) for name in goal.limits}
        return [(worst[name] / (limit or _SMALLEST_LIMIT)) ** 2 for name, limit in goal.limits.items()]

    loads = [np.array([*map(loads_of, own), [0] * len(goal.limits)]) for own in costs]
    times = [layer.work * np.array([*(_TIMES[form.precision] for form in layer.forms), 1]) for layer in layers]
    choice, order = [0] * len(layers), list[int]()
    while raisable := [place for place, layer in enumerate(layers) if choice[place] < len(layer.forms)]:
        # The further an output still is over its limit, the more it counts.
        totals = np.sum([own[place] for own, place in zip(loads, choice)], 0)
        gains = [
            (loads[place][choice[place]] - loads[place][choice[place] + 1])
            @ totals
            / (times[place][choice[place] + 1] - times[place][choice[place]])
            for place in raisable
        ]
        order.append(raisable[int(np.argmax(gains))])
        choice[order[-1]] += 1
    return order


def _kept(layer: Layer, place: int, errors: Mapping[str, float], whole: float) -> KeptLayer:
    return {
        "nodes": layer.nodes,
        "precision": layer.forms[place].precision if place < len(layer.forms) else "float",
        "share": float(f"{layer.work / whole:.4g}"),
        "errors": {name: float(f"{error:.3g}") for name, error in errors.items()},
    }


def _cannot_hold(kept: Sequence[KeptLayer], of_all: Mapping[str, float], limits: Mapping[str, float]) -> Error:
    output = max(limits, key=lambda name: of_all[name] / (limits[name] or _SMALLEST_LIMIT))
    named = "; ".join(
        f"{quantisation.title_of(own['nodes'])} ({own['errors'][output]:.2g})" for own in kept[:_LAYERS_NAMED]
    )
    # Two digits could round it down, to a limit that does not hold either.
    enough = float(f"{1.06 * max(of_all.values()):.2g}")
    remedy = (
        f"With max_error={enough:g} none need stay. Raise it" if enough <= 1 else "Cut the output off with `outputs`"
    )
    return Error(
        f"output {output!r} is within its max_error of {limits[output]:g} only if nearly every layer stays in float. "
        f"These cost the most: {named}. {remedy}, or build the model in float."
    )
