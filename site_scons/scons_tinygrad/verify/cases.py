"""Inputs with what is expected of them, and putting an artifact through a list of those."""

import enum
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from ..errors import Error
from ..formats.manifest import CHECKS, Check, Interface, Trouble
from . import compare
from .compare import Expected, Finding
from .samples import Arrays, Kind, Sample, zero_state


class Runnable(Protocol):
    """A loaded artifact, whose outputs are padded."""

    slices: dict[str, slice]

    def __call__(self, inputs: Arrays, /) -> Arrays: ...

    def reset(self) -> None: ...


class Origin(enum.Enum):
    SEEDED = enum.auto()
    USER = enum.auto()
    KNOWN_GOOD = enum.auto()


@dataclass(frozen=True)
class Case:
    title: str  # follows "on"
    inputs: Arrays  # without the state in a step of a sequence, where the artifact carries its own
    expected: Expected
    sample: Sample | None = None  # that makes the inputs again
    origin: Origin = Origin.SEEDED
    shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # of the outputs whose shapes vary

    @property
    def is_ordinary(self) -> bool:
        """Else its inputs are far from any that the model was made for."""
        return self.sample is None or self.sample.kind in (Kind.UNIT, Kind.PICTURE)


@dataclass(frozen=True)
class Inside:
    """What an artifact stored during one call."""

    tensors: Arrays  # by their names in the ONNX model
    unnamed: Sequence[np.ndarray] = ()  # the bytes that each of tinygrad's kernels wrote


class Mismatch(Error):
    def __init__(self, case: Case, cause: str, output: str | None = None) -> None:
        """`output` is the one whose numbers are wrong, if that is the fault."""
        super().__init__(f"{cause}, on {case.title}")
        self.case, self.output = case, output


class Judge:
    """Holds an artifact's outputs to the limits of their cases. It raises a Mismatch if they are wrong."""

    def __init__(self, slices: Mapping[str, slice]) -> None:
        self._slices = slices

    def findings(self, case: Case, actual: Arrays) -> dict[str, Finding]:
        findings: dict[str, Finding] = {}
        for name, bounds in case.expected.items():
            try:
                findings |= compare.check(actual, {name: bounds}, self._slices)
            except Error as error:
                raise Mismatch(case, str(error), name) from None
        return findings

    def examine(self, passed: Sequence[tuple[Case, Arrays]]) -> None:
        """Any further check, when the outputs of all the cases have passed."""


def run(
    model: Runnable,
    cases: Sequence[Case],
    first_call: Callable[[Arrays], Arrays] | None = None,
    checks: Sequence[Check] = (),
    judge: Judge | None = None,
    announce: Callable[[str], None] = lambda _: None,
) -> list[dict[str, Finding]]:
    """Runs them in order, from a reset, and then the first again. The steps of a sequence come before any other."""
    judge = judge or Judge(model.slices)
    model.reset()
    calls: list[tuple[Case, Arrays]] = []
    for case in cases:  # before the judge, who may run the model too
        announce(f"sample {len(calls) + 1} of {len(cases)}")
        calls.append((case, _called(model, case)))
    announce("comparisons")
    findings = [{} if _is_refused(actual, case, checks) else judge.findings(case, actual) for case, actual in calls]
    first, passed = calls[0][1], list(itertools.compress(calls, findings))
    if checks and not passed:
        refusal = next(check for check, fails in zip(checks, first[CHECKS]) if fails)
        raise Error(f"node {refusal.name!r} takes none of the seeded inputs. Give real ones with inputs='FILE.npz'.")
    _refuse_stray_indices(calls, checks)
    whole = next((case for case, _ in passed if case.sample), None)
    if first_call and whole:
        announce("a call without the loader")
        judge.findings(whole, _called(first_call, whole))
    announce("sample 1 again")
    model.reset()
    for name, again in _called(model, cases[0]).items():
        if changed := np.count_nonzero(compare.distance(again, first[name])):
            raise Mismatch(cases[0], f"output {name!r} keeps earlier calls: {changed} elements differ the second time")
    announce("last checks")
    judge.examine(passed)
    model.reset()
    return findings


def _refuse_stray_indices(calls: Sequence[tuple[Case, Arrays]], checks: Sequence[Check]) -> None:
    """The reference took these inputs. A tie or a NaN may yet put an index out of range on a few, but not on most."""
    for place, check in enumerate(checks):
        failed = [case for case, actual in calls if check.trouble == Trouble.INDEX and actual[CHECKS][place]]
        if 2 * len(failed) > len(calls):
            raise Mismatch(failed[0], f"node {check.name!r} gets an index beyond its tensor, unlike the reference's")


def _is_refused(actual: Arrays, case: Case, checks: Sequence[Check]) -> bool:
    """A seeded sample may give a size that the loader refuses. Past a capacity, the reference cuts its rows off too."""
    failed = [check for check, fails in zip(checks, actual.get(CHECKS, ())) if fails]
    if failed and case.origin is not Origin.SEEDED:
        raise Error(f"on {case.title}, {failed[0].complaint}")
    return any(check.trouble != Trouble.CAPACITY for check in failed)


def _called(call: Callable[[Arrays], Arrays], case: Case) -> Arrays:
    given = {name: array.copy() for name, array in case.inputs.items()}
    outputs = call(given)
    for name, array in case.inputs.items():
        if not np.array_equal(given[name].reshape(-1).view(np.uint8), np.ravel(array).view(np.uint8)):
            raise Mismatch(case, f"it writes to the caller's input {name!r}")
    return outputs


def whole_inputs(model: Runnable, cases: Sequence[Case], wanted: Case, interface: Interface) -> Arrays:
    """With the state that the artifact has come to by then."""
    model.reset()
    state = zero_state(interface)
    for case in itertools.takewhile(lambda case: case is not wanted, cases if state.keys() - wanted.inputs else ()):
        outputs = model(case.inputs)
        state = {name: outputs[output] for name, output in interface.state.items() if name in state}
    return state | wanted.inputs


def worst(findings: Sequence[Mapping[str, Finding]], measure: Callable[[Finding], float]) -> dict[str, float]:
    """Each output's, to two digits."""
    names = dict.fromkeys(name for found in findings for name in found)
    return {name: float(f"{max(measure(found[name]) for found in findings if name in found):.2g}") for name in names}
