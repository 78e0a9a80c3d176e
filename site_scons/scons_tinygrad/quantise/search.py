"""Finds the layers to keep in a higher precision, so that the error is within its limits.

Each layer's cost is measured alone, on some calibration frames. Those costs put the layers in order, with the most
error for the least work first. Then the held-back frames decide how far down that list the layers must be raised.
"""

import itertools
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

_LEAST_SHARE = 0.01  # of the work. With less in a lower precision, the build has not done what was asked
_LAYERS_NAMED, _GUESSES = 3, 4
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

    def load_of(errors: Mapping[str, float]) -> float:
        return max((errors[name] / (limit or _SMALLEST_LIMIT)) ** 2 for name, limit in goal.limits.items())

    def load_after(steps: int) -> float:
        events.send(progress=f"measuring the error with {len(set(order[:steps]))} layers in a higher precision")
        return load_of(errors_with(choice_after(steps)))

    def choice_after(steps: int) -> Choice:
        return np.bincount(order[:steps], minlength=len(layers)).tolist()

    events.send(progress="measuring the error")
    if load_of(of_all := errors_with(lowest := [0] * len(layers))) <= 1:
        return lowest, []
    costs = _costs(layers, open_probe())
    order, predicted = _order_of_raising(layers, costs, goal)
    enough = _fewest_steps(load_after, predicted, load_of(of_all))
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


def _fewest_steps(load_after: Callable[[int], float], predicted: np.ndarray, first_load: float) -> int:
    """Returns a number of steps whose load was measured to be at most 1, or else all of them.

    A measurement is slow, so the first few are made where the `predicted` loads, scaled to the last one, reach 1.
    """
    too_few, enough, steps, load = 0, len(predicted) - 1, 0, first_load
    for attempt in itertools.count():
        if enough - too_few <= 1:
            break
        if attempt < _GUESSES and load and predicted[steps]:
            guess = int(np.argmax(predicted * load <= predicted[steps]))
            steps = min(max(guess, too_few + 1), enough - 1)
        else:
            steps = (too_few + enough) // 2
        too_few, enough = (too_few, steps) if (load := load_after(steps)) <= 1 else (steps, enough)
    return enough


def _costs(layers: Sequence[Layer], probe: Gauge) -> list[list[dict[str, float]]]:
    """Returns the errors that each form of each layer causes alone."""
    found = []
    for number, layer in enumerate(layers):
        events.now_and_then(f"measuring what layer {number + 1} of {len(layers)} costs")
        found.append([relative_error.errors_of(probe.sums(form.replacements)) for form in layer.forms])
    return found


def _order_of_raising(
    layers: Sequence[Layer], costs: Sequence[Sequence[Mapping[str, float]]], goal: Goal
) -> tuple[list[int], np.ndarray]:
    """Lists a layer once for each of its forms, and predicts the worst output's load after each number of steps.

    A load is the square of an error over its limit, and those of independent errors add up.
    """

    def loads_of(errors: Mapping[str, float]) -> list[float]:
        # One layer seldom changes an integer on so few frames, but it does move the floats before that.
        worst = {name: max(errors[own] for own in (name, *goal.proxies.get(name, ()))) for name in goal.limits}
        return [(worst[name] / (limit or _SMALLEST_LIMIT)) ** 2 for name, limit in goal.limits.items()]

    loads = [np.array([*map(loads_of, own), [0] * len(goal.limits)]) for own in costs]
    times = [layer.work * np.array([*(_TIMES[form.precision] for form in layer.forms), 1]) for layer in layers]
    choice, order, predicted = [0] * len(layers), list[int](), list[float]()
    while raisable := [place for place, layer in enumerate(layers) if choice[place] < len(layer.forms)]:
        # The further an output still is over its limit, the more it counts.
        totals = np.sum([own[place] for own, place in zip(loads, choice)], 0)
        predicted.append(totals.max())
        gains = [
            (loads[place][choice[place]] - loads[place][choice[place] + 1])
            @ totals
            / (times[place][choice[place] + 1] - times[place][choice[place]])
            for place in raisable
        ]
        order.append(raisable[int(np.argmax(gains))])
        choice[order[-1]] += 1
    return order, np.array([*predicted, 0])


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
