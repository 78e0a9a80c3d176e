"""The one comparison of an artifact's outputs with what is expected of them. `limits` says how wide its bounds are."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import Error

SMALLEST_SCALE = 1e-2  # below it, an output such as a saturated sigmoid is all rounding noise


@dataclass(frozen=True)
class Bound:
    """Some numbers of an output, flat, and how far from each an artifact may be."""

    values: np.ndarray
    limits: np.ndarray | float
    tolerance: float | None = None  # that the limits came from; None if they came from the reference's noise
    spare_share: float = 0  # of the numbers, which may be beyond their limits
    averaged: tuple[int, ...] = ()  # the axes that the numbers are means over
    stride: int = 1  # only every so many of them are kept

    def taken_from(self, output: np.ndarray) -> np.ndarray:
        return means(output, self.averaged).reshape(-1)[:: self.stride]


Expected = Mapping[str, Sequence[Bound]]  # an output's first bound is on its elements


@dataclass(frozen=True)
class Finding:
    error: float  # a share of the output's largest value or, for integers, of its elements
    share_of_limit: float


def means(output: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return output.mean(axes, np.float64, keepdims=True) if axes else output


def scale_of(values: np.ndarray) -> float:
    return max(float(np.abs(values, dtype=np.float64).max(initial=0, where=np.isfinite(values))), SMALLEST_SCALE)


def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Zero between two NaNs or like infinities, and infinite between one of those and anything else."""
    if first.dtype.kind in "iu" and second.dtype == first.dtype:
        # A float cannot tell large neighbours apart.
        return np.maximum(np.abs(first.astype(np.float64) - second), first != second)
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(np.subtract(first, second, dtype=np.result_type(first, second, np.float32)))
    if not np.isnan(apart).any():
        return apart
    same = (first == second) | ((first != first) & (second != second))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def shares_of_limits(apart: np.ndarray, limits: np.ndarray | float) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(apart / limits, nan=0, posinf=np.inf)


def check(actual: Mapping[str, np.ndarray], expected: Expected, slices: Mapping[str, slice]) -> dict[str, Finding]:
    """Slices describe a model's first output."""
    first = next(iter(actual))
    return {
        name: check_output(name, actual[name], bounds, slices if name == first else {})
        for name, bounds in expected.items()
    }


def fits(actual: np.ndarray, bounds: Sequence[Bound]) -> bool:
    return all(bound.taken_from(actual).size == bound.values.size for bound in bounds)


def check_output(name: str, actual: np.ndarray, bounds: Sequence[Bound], slices: Mapping[str, slice]) -> Finding:
    if not fits(actual, bounds):
        size = bounds[0].values.size
        raise Error(f"output {name!r} has shape {actual.shape}, and the reference's has {size} elements")
    findings = []
    for bound in bounds:
        findings.append(_finding(actual, bound))
        if findings[-1].share_of_limit > 1:
            raise Error(f"output {name!r}{_difference(actual, bound, slices)}")
    return _joined(findings)


def measured(actual: np.ndarray, bounds: Sequence[Bound]) -> Finding:
    return _joined([_finding(actual, bound) for bound in bounds])


def complaint(actual: np.ndarray, bounds: Sequence[Bound]) -> str:
    """For a tensor that is beyond one of its bounds. The words follow its name."""
    return _difference(actual, max(bounds, key=lambda bound: _finding(actual, bound).share_of_limit), {}).lstrip()


def _joined(findings: Sequence[Finding]) -> Finding:
    return Finding(findings[0].error, max(finding.share_of_limit for finding in findings))


def _finding(actual: np.ndarray, bound: Bound) -> Finding:
    apart = distance(bound.taken_from(actual), bound.values)
    shares = shares_of_limits(apart, bound.limits)
    beyond = np.mean(shares > 1)
    error = apart.max() / scale_of(bound.values) if actual.dtype.kind == "f" else np.mean(apart > 0)
    return Finding(float(error), float(beyond / bound.spare_share if beyond and bound.spare_share else shares.max()))


def _difference(actual: np.ndarray, bound: Bound, slices: Mapping[str, slice]) -> str:
    """The words that follow the tensor's name."""
    got, wanted = bound.taken_from(actual), bound.values
    apart = distance(got, wanted)
    shares = shares_of_limits(apart, bound.limits)
    wrong = shares > 1
    worst = int(np.argmax(np.where(shares == shares.max(), apart, -1)))
    shape = means(actual, bound.averaged).shape
    index = [int(position) for position in np.unravel_index(worst * bound.stride, shape)]
    place = ", ".join(":" if axis in bound.averaged else str(position) for axis, position in enumerate(index))
    within = None if len(shape) - 1 in bound.averaged or not index else _slice_at(index[-1], shape[-1], slices)
    limit = np.broadcast_to(bound.limits, wanted.shape)[worst]
    basis = f"rounding explains {limit:.2g}" if bound.tolerance is None else f"tolerance {bound.tolerance:g}"
    return (
        f"{f', slice {within!r},' if within else ''} differs in {int(wrong.sum())} of {wrong.size} "
        f"{'means' if bound.averaged else 'elements'}; the worst is [{place}]: {got[worst]:.7g}, "
        f"not {wanted[worst]:.7g} ({basis})"
    )


def _slice_at(position: int, length: int, slices: Mapping[str, slice]) -> str | None:
    """Slices overlap, so this is the narrowest."""
    spans = {name: range(length)[part] for name, part in slices.items()}
    return min((name for name in spans if position in spans[name]), key=lambda name: len(spans[name]), default=None)
