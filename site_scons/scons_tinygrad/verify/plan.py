"""Which cases a model or a warp is checked on."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING

import numpy as np

from ..errors import Error
from ..formats import sizes as sizing
from ..formats.manifest import Interface
from ..formats.precision import Precision
from ..formats.verification import TRIALS
from ..formats.warp import Warp
from . import limits, samples, warp_reference
from .cases import Case, Origin
from .compare import Bound, Expected
from .samples import Arrays, Kind, Sample

if TYPE_CHECKING:
    from .reference.model import Reference

STEPS = 3  # of a sequence, for what has state
_SHARES_OF_STEPS = (0.1, 0, 0.05)  # of the way up each range
_SEED_ACROSS_ENTRIES = 602
_SEEDS_OF_ENDS = 40
_STEP_THROUGH_RANGES = 0.618  # from one further sample's share to the next, which spreads them evenly
_MOST_ROUNDS, _CHEAP_ELEMENTS = 12, 4_000_000


def _next_state(interface: Interface, outputs: Arrays) -> Arrays:
    return samples.zero_state(interface) | {
        name: outputs[output] for name, output in interface.state.items() if output in outputs
    }


def _step(
    interface: Interface, seed: int, step: int, state: Arrays, warp: Warp | None = None
) -> tuple[str, Arrays] | None:
    """Returns the title and the inputs of a step of a sequence, or None if there is no state, or it is full."""
    of_state = sizing.of_shapes(interface, {name: array.shape for name, array in state.items()})
    if not interface.state or (sizes := sizing.chosen(interface, _SHARES_OF_STEPS[step], of_state)) is None:
        return None
    sample = Sample(seed + 100 * (step + 1), sizes=tuple(sizes.items()))
    inputs = sample.for_call(interface, asdict(warp) if warp else None, has_state=False)
    return f"step {step + 1} of a sequence{samples.title_of(sizes)}", inputs


@dataclass
class Plan:
    reference: str | None  # None if nothing can run the model
    cases: list[Case] = field(default_factory=list)
    precisions: dict[str, Precision] = field(default_factory=dict)
    after_steps: frozenset[str] = frozenset()  # the outputs that follow a decision or a quantiser
    left_out: dict[str, str] = field(default_factory=dict)  # the first sample's title, for each cause
    why_no_reference: str | None = None
    half_blank: list[Case] = field(default_factory=list)  # only to decide whether Winograd's rounding does harm
    unreached: list[str] = field(default_factory=list)  # the sizes at ends of ranges that no seeded sample could check

    @property
    def why_empty(self) -> str:
        return next(iter(self.left_out.values()), "every output is empty")

    def leave_out(self, title: str, cause: str) -> None:
        if cause not in self.left_out.values():
            self.left_out[title] = cause


def of_warp(warp: Warp, interface: Interface) -> Plan:
    def case(title: str, given: Arrays, outputs: Arrays, sample: Sample | None = None) -> Case:
        expected = {name: [limits.by_tolerance(array, limits.WARP_TOLERANCE)] for name, array in outputs.items()}
        return Case(title, given, expected, sample)

    plan, state = Plan("numpy"), samples.zero_state(interface)
    for title, given in filter(None, (_step(interface, 1, step, {}, warp) for step in range(STEPS))):
        outputs = warp_reference.run(warp, given | state)
        plan.cases.append(case(title, given, outputs))
        state = _next_state(interface, outputs)
    for sample in (Sample(1), Sample(2)):
        given = sample.inputs(interface.inputs, asdict(warp))
        plan.cases.append(case(sample.title, given, warp_reference.run(warp, given), sample))
    return plan


class _Chaotic(Exception):
    """Right engines may differ by any amount on these inputs."""


class ModelPlanner:
    def __init__(
        self,
        reference: Reference,
        interface: Interface,
        tolerances: Mapping[str, float],
        announce: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`announce` is given each case's title as work on it starts."""
        self._announce = announce
        self._reference, self._interface, self._tolerances = reference, interface, tolerances
        reference.pad_to(interface.outputs)
        reference.images = interface.images
        precisions = {name: lineage.precision for name, lineage in reference.outputs.items()}
        self._trials = max(lineage.trials for lineage in reference.outputs.values())
        after_steps = frozenset(name for name, lineage in reference.outputs.items() if lineage.has_steps)
        self._plan = Plan(reference.engine, precisions=precisions, after_steps=after_steps)
        self._refusal: Error | None = None
        self._specs = [spec for spec in interface.inputs if not samples.is_cache(spec, interface)]

    def plan(self, real: Sequence[Arrays] = (), first_seed: int = 1) -> Plan:
        """`first_seed` is odd. Raises what the engine does if it takes no input at all, or refuses a real one."""
        signed, positive, has_pictures = first_seed, first_seed + 1, any(map(samples.is_picture, self._specs))
        for needs_trials, seed in itertools.product((True, False), (signed, positive)):
            if self._add_sequence(seed, needs_trials=needs_trials):
                break
        has_signed = self._add_sample(Sample(signed), is_basic=True)
        if not (has_pictures and self._add_sample(Sample(positive, Kind.PICTURE)) and has_signed):
            self._add_sample(Sample(positive), is_basic=True)
        self._add_ends_of_ranges(signed if has_signed else positive)
        self._add_further_samples(signed if has_signed else positive)
        for number, inputs in enumerate(real):
            self._announce(f"real input {number} of {len(real)}")
            outputs = self._reference.exact(inputs).outputs
            self._plan.cases.append(
                Case(f"real input {number}", inputs, self._expected(inputs, outputs), origin=Origin.USER)
            )
        if self._refusal and not self._plan.cases:
            raise self._refusal
        return self._plan

    def follow_other_entries(self, state: Arrays) -> None:
        """Adds a case on the state that earlier entries have left, which no seeded one resembles, and carries it on."""
        interface, title = self._interface, "the state that the entries before it leave"
        left = {name: state[name] for name in interface.state_inputs if name in state}
        if not (interface.variant.entry and (left or interface.feeds)):
            return
        given = samples.zero_state(interface) | left
        of_state = sizing.of_shapes(interface, {name: array.shape for name, array in given.items()})
        if (sizes := sizing.chosen(interface, _SHARES_OF_STEPS[0], of_state)) is None:
            return
        inputs = Sample(_SEED_ACROSS_ENTRIES, sizes=tuple(sizes.items())).for_call(interface, has_state=False) | given
        if left and (case := self._case(title, inputs, is_basic=False)):
            self._plan.cases.append(case)
        if interface.feeds and (outputs := self._exact(title, inputs, must_fit=False)):
            state |= {name: outputs[output] for name, output in interface.feeds.items() if output in outputs}

    def half_blank(self) -> list[Case]:
        """Follows `plan`. It looks for rounding that the model magnifies, and lets faint results have some noise."""
        ordinary = [case for case in self._plan.cases if case.sample and case.is_ordinary]
        if not ordinary:
            return []
        case = self._case("a half-blank sample", samples.half_blank(ordinary[0].inputs), is_basic=False)
        if not case:
            return []
        expected = {name: [*map(limits.at_least_plain, bounds)] for name, bounds in case.expected.items()}
        return [replace(case, expected=expected)]

    def _add_ends_of_ranges(self, seed: int) -> None:
        """A range is not verified if the reference takes neither sample at one of its ends."""
        for share in (1, 0) if any(spec.varying for spec in self._interface.inputs) else ():
            tried = (Sample(seed + _SEEDS_OF_ENDS + 2 * share + other) for other in (0, 1))
            if not any(self._add_sample(sample, is_basic=True, share=share) for sample in tried):
                sizes = dict(samples.at_share(Sample(seed), self._interface, share).sizes)
                self._plan.unreached.append(samples.title_of(sizes).strip())

    def _add_further_samples(self, first_seed: int) -> None:
        """A small model has few results, and a sample wakes few of its units. It can afford many samples."""
        has_floats = any(np.dtype(spec.dtype).kind == "f" for spec in self._specs)
        rounds = min(_CHEAP_ELEMENTS // (self._reference.work + 1), _MOST_ROUNDS)
        for number in range(max(rounds, 1)):
            seed, share = first_seed + 2 * (number + 1), (samples.USUAL_SHARE + number * _STEP_THROUGH_RANGES) % 1
            if has_floats and not self._add_sample(Sample(seed, Kind.WIDE), share=share):
                self._add_sample(Sample(seed, Kind.MEDIUM), share=share)
            if number:
                self._add_sample(Sample(seed), share=share)

    def _add_sample(self, sample: Sample, *, is_basic: bool = False, share: float = samples.USUAL_SHARE) -> bool:
        sample = samples.at_share(sample, self._interface, share)
        if case := self._case(sample.title, sample.for_call(self._interface), is_basic=is_basic):
            self._plan.cases.append(replace(case, sample=sample))
        return case is not None

    def _case(self, title: str, inputs: Arrays, *, is_basic: bool) -> Case | None:
        outputs = self._exact(title, inputs, must_fit=not is_basic)
        if not outputs:
            return None
        try:
            shapes = {
                own.name: outputs[own.name].shape
                for own in self._interface.outputs
                if own.varying and own.name in outputs
            }
            return Case(title, inputs, self._expected(inputs, outputs, tolerance_alone=is_basic), shapes=shapes)
        except _Chaotic:
            self._plan.leave_out(title, "noise moves what it samples by whole pixels")
            return None

    def _add_sequence(self, seed: int, *, needs_trials: bool) -> bool:
        """Each trial carries a state of its own, so that the limits grow as rounding errors do."""
        interface, steps = self._interface, []
        state = samples.zero_state(interface)
        states = [state] * self._trials
        for step in range(STEPS):
            if (found := _step(interface, seed, step, state)) is None:
                break
            title, given = found
            outputs = self._exact(title, given | state, must_fit=True)
            if not outputs:
                return False
            try:
                trials = self._reference.trials([given | own for own in states], step)
            except Error as cause:
                if needs_trials:
                    return False
                trials, expected = [outputs] * self._trials, self._without_noise(outputs, cause)
            else:
                expected = self._bounds(outputs, trials, self._reference.stepped(given | state), tolerance_alone=False)
            steps.append(Case(title, given, expected))
            state, states = _next_state(interface, outputs), [_next_state(interface, trial) for trial in trials]
        self._plan.cases += steps
        return True

    def _exact(self, title: str, inputs: Arrays, *, must_fit: bool) -> Arrays | None:
        """Seeded inputs can lie outside a model's domain, where engines differ and none is wrong."""
        self._announce(title)
        try:
            exact = self._reference.exact(inputs)
        except Error as refusal:
            self._refusal = refusal
            self._plan.leave_out(title, f"{self._reference.engine} refuses it")
            return None
        # Infinities are left to the comparison: a mask may hold them on purpose.
        has_nan = any(array.dtype.kind == "f" and np.isnan(array).any() for array in exact.outputs.values())
        if trouble := "the reference gives NaN" if has_nan else exact.trouble if must_fit else None:
            self._plan.leave_out(title, trouble)
            return None
        return exact.outputs

    def _expected(self, inputs: Arrays, outputs: Arrays, *, tolerance_alone: bool = True) -> Expected:
        if tolerance_alone and self._tolerances.keys() >= outputs.keys():
            return self._bounds(outputs, [], [], tolerance_alone=True)
        try:
            trials = self._reference.trials([inputs] * self._trials)
        except Error as cause:
            return self._without_noise(outputs, cause)
        for name, values in () if tolerance_alone else outputs.items():
            if limits.is_chaotic(values, [trial[name] for trial in trials], self._reference.outputs[name]):
                raise _Chaotic
        return self._bounds(outputs, trials, self._reference.stepped(inputs), tolerance_alone=tolerance_alone)

    def _without_noise(self, outputs: Arrays, cause: Error) -> Expected:
        """Noise can break a model that works, such as by changing a size that it computes from data."""
        self._plan.leave_out(TRIALS, str(cause))
        plain = {name: limits.PLAIN_TOLERANCES[precision] for name, precision in self._plan.precisions.items()}
        return {
            name: [limits.by_tolerance(values, self._tolerances.get(name, plain[name] * (values.dtype.kind == "f")))]
            for name, values in outputs.items()
        }

    def _bounds(
        self, outputs: Arrays, trials: Sequence[Arrays], stepped: Sequence[Arrays], *, tolerance_alone: bool
    ) -> Expected:
        """A tolerance was chosen for the basic samples and the real inputs.

        On others it never allows less than the noise does, and a share of integers, which depends on their size, is
        not applied at all.
        """

        def bounds(name: str, values: np.ndarray) -> list[Bound]:
            given = limits.by_tolerance(values, self._tolerances[name]) if name in self._tolerances else None
            if given and tolerance_alone:
                return [given]
            # The shapes differ only where the exact run itself overflows a capacity, which the comparison then reports.
            noisy, off = (
                [run[name] if run[name].shape == values.shape else values for run in runs] for runs in (trials, stepped)
            )
            noise = limits.by_noise(values, noisy, off, self._reference.outputs[name])
            return [replace(given, limits=np.maximum(noise[0].limits, given.limits))] if given else noise

        return {
            name: bounds(name, values)
            for name, values in outputs.items()
            if tolerance_alone or values.dtype.kind == "f" or not self._tolerances.get(name)
        }


def known_good_cases(pairs: Sequence[tuple[Arrays, Arrays]], tolerance: float) -> list[Case]:
    return [
        Case(
            f"known-good sample {number}",
            inputs,
            {name: [limits.by_element(array, tolerance, plus=1)] for name, array in outputs.items() if array.size},
            origin=Origin.KNOWN_GOOD,
        )
        for number, (inputs, outputs) in enumerate(pairs)
    ]


def own_cases(model: Callable[[Arrays], Arrays], interface: Interface, tolerances: Mapping[str, float]) -> list[Case]:
    """With no reference, what an artifact gives here can still show that it gives the same elsewhere."""
    found = []
    for sample in (samples.at_share(Sample(seed), interface) for seed in (1, 2)):
        inputs = sample.for_call(interface)
        outputs = {name: array for name, array in model(inputs).items() if array.size}
        expected = {name: [limits.by_tolerance(array, tolerances[name])] for name, array in outputs.items()}
        found.append(
            Case(sample.title, inputs, expected, sample, shapes={name: own.shape for name, own in outputs.items()})
        )
    return found
