"""Decides when an artifact is checked layer by layer as well, and what follows from that."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ..formats.manifest import LENGTHS, Interface
from ..formats.precision import Halves, Precision
from . import cases, compare
from .cases import Case, Inside, Judge, Mismatch, Origin, Runnable
from .compare import Finding
from .plan import Plan
from .samples import Arrays, Kind

if TYPE_CHECKING:
    from .reference.skeleton import Skeleton
    from .stepwise import Result, Stepwise

_MUCH_FURTHER = 3
_BEYOND_ROUNDING = 2.0**-9  # a share of a tensor's largest value: four roundings to half precision


class WrongLayer(Mismatch):
    def __init__(self, case: Case, tensor: str, complaint: str, stored: Arrays) -> None:
        super().__init__(case, f"tensor {tensor!r} {complaint}", tensor)
        self.stored = stored


class Review(Judge):
    """Outputs with a tolerance of the user's are held to that alone.

    In fp16 and int8 the limits of the outputs are wide, so one case is always checked layer by layer. A case is also
    checked so if it fails only in outputs that follow a step, such as a TopK. It then passes if every layer does.
    """

    def __init__(
        self,
        plan: Plan,
        model: Runnable,
        interface: Interface,
        look_inside: Callable[[Arrays], Inside],
        read_model: Callable[[], Skeleton],
        halves: Halves,
        with_tolerance: Collection[str],
    ) -> None:
        super().__init__(model.slices)
        self._plan, self._model, self._interface, self._halves = plan, model, interface, halves
        self._look_inside, self._read_model = look_inside, functools.cache(read_model)
        self._excusable = plan.after_steps - set(with_tolerance)
        coarse = (name for name, precision in plan.precisions.items() if precision is not Precision.FP32)
        self._coarse = [name for name in coarse if name not in with_tolerance]
        self.layers_checked = 0
        self.tipped: dict[str, Arrays] = {}  # by a case's title, the outputs that passed only layer by layer

    def findings(self, case: Case, actual: Arrays) -> dict[str, Finding]:
        excusable = self._excusable if case.origin is not Origin.KNOWN_GOOD else ()
        may_tip = [
            name for name in case.expected if name in excusable and compare.fits(actual[name], case.expected[name])
        ]
        firm = replace(case, expected={name: own for name, own in case.expected.items() if name not in may_tip})
        findings = super().findings(firm, actual)
        findings |= {name: compare.measured(actual[name], case.expected[name]) for name in may_tip}
        strays = [name for name in case.expected if findings[name].share_of_limit > 1]
        if strays:
            share = self._excused(case, actual, strays)
            findings |= {name: replace(findings[name], share_of_limit=share) for name in strays}
            self.tipped[case.title] = {name: actual[name] for name in strays}
        return {name: findings[name] for name in case.expected}

    def _excused(self, case: Case, actual: Arrays, strays: Sequence[str]) -> float:
        """Returns the largest share of its limit that any layer before these outputs uses, or raises the mismatch."""
        results, _ = self._layer_by_layer(case, actual, strays)
        if not results or any(result.complaint for result in results.values()):
            super().findings(case, actual)  # which raises what is wrong from end to end
        return max(result.finding.share_of_limit for result in results.values())

    def examine(self, passed: Sequence[tuple[Case, Arrays]]) -> None:
        planned = [(case, actual) for case, actual in passed if any(case is own for own in self._plan.cases)]
        if not (planned and self._coarse):
            return
        case, actual = min(planned, key=lambda pair: _unlikeness(pair[0]))
        results, stored = self._layer_by_layer(case, actual, self._coarse)
        for name, result in results.items():
            if result.complaint:
                raise WrongLayer(case, name, result.complaint, stored)
        self.layers_checked = len(results)

    def _layer_by_layer(self, case: Case, actual: Arrays, outputs: Sequence[str]) -> tuple[dict[str, Result], Arrays]:
        """Returns each layer's result and the artifact's tensors, or nothing if the reference cannot run on those."""
        from . import locating
        from .reference import engines
        from .stepwise import Stepwise, without_padding

        assert self._plan.reference is not None
        skeleton, engine = replace(self._read_model(), images=self._interface.images), self._plan.reference
        inputs = cases.whole_inputs(self._model, self._plan.cases, case, self._interface)
        inside = self._look_inside(inputs)
        precision = max((self._plan.precisions[name] for name in outputs), key=list(Precision).index)

        def checked(guessed: Arrays) -> tuple[dict[str, Result], Stepwise]:
            stepwise = Stepwise(skeleton, self._halves, engine, inputs, inside.tensors | guessed | actual, precision)
            return self._results(stepwise, actual, outputs), stepwise

        try:
            if self._interface.variant.dimensions:
                inside = Inside(without_padding(skeleton, engine, inputs, inside.tensors))
            guessed = locating.located(skeleton, engine, inputs, inside.unnamed) if inside.unnamed else {}
            results, stepwise = _without_wrong_guesses(checked, guessed)
        except engines.Unavailable:
            return {}, {}
        return results, stepwise.stored

    def _results(self, stepwise: Stepwise, actual: Arrays, outputs: Sequence[str]) -> dict[str, Result]:
        specs = self._interface.outputs
        needed = [*outputs, *(spec.name for spec in specs if spec.lengths and LENGTHS in outputs)]
        inner = stepwise.cuts_before(needed)
        last = stepwise.of_outputs(actual, specs)
        results = stepwise.of_tensors(inner - last.keys())
        return results | {name: result for name, result in last.items() if name in needed or name in inner}

    def for_vectors(self, checked: Sequence[Case], *, on_target: bool) -> list[Case]:
        """Where a step tipped, the target can only be asked to repeat itself, and only if it ran the check."""

        def amended(case: Case, tipped: Mapping[str, np.ndarray]) -> Case:
            expected = {name: bounds for name, bounds in case.expected.items() if name not in tipped}
            for name, output in tipped.items() if on_target else ():
                expected[name] = [replace(bound, values=bound.taken_from(output)) for bound in case.expected[name]]
            return replace(case, expected=expected)

        found = (amended(case, self.tipped.get(case.title, {})) for case in checked)
        return [case for case in found if case.expected]


def _without_wrong_guesses(
    checked: Callable[[Arrays], tuple[dict[str, Result], Stepwise]], guessed: Arrays
) -> tuple[dict[str, Result], Stepwise]:
    """A buffer that differs from the tensor that it was taken for may be faulty, or may hold some other tensor.

    It counts as faulty only if the next layer has plainly read it: that layer is right when it starts from the buffer,
    and much further off when it does not.
    """
    results, stepwise = checked(guessed)
    while doubted := guessed.keys() & (wrong := [name for name, result in results.items() if result.complaint]):
        unread = doubted.intersection(stepwise.read_by(wrong))
        guessed = {name: array for name, array in guessed.items() if name not in (unread or doubted)}
        without, other = checked(guessed)
        errors = [(own.finding.error, results[name].finding.error) for name, own in without.items()]
        if not unread and any(error > max(_MUCH_FURTHER * before, _BEYOND_ROUNDING) for error, before in errors):
            break
        results, stepwise = without, other
    return results, stepwise


def _unlikeness(case: Case) -> int:
    """The more a case is like what the model was made for, the more of its units it wakes."""
    if case.origin is Origin.USER:
        return 0
    return {Kind.PICTURE: 1, Kind.UNIT: 2}.get(case.sample.kind, 4) if case.sample else 3
