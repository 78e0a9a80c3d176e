"""What a manifest says of its verification."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from ..errors import Error
from ..formats.precision import Precision
from ..formats.verification import Verification
from . import cases, compare, limits
from .cases import Case, Origin
from .compare import Bound, Finding
from .plan import Plan


def of(
    plan: Plan,
    known_good: Sequence[Case],
    findings: Sequence[Mapping[str, Finding]],
    given: Mapping[str, float],
    *,
    on_target: bool,
) -> Verification:
    """`findings` are those of the plan's cases, then of the known-good ones."""
    checked = list(zip([*plan.cases, *known_good], findings))
    ordinary = [(case, found) for case, found in checked if case.is_ordinary] or checked
    errors = cases.worst([found for _, found in ordinary], lambda finding: finding.error)
    planned = checked[: len(plan.cases)]
    typical = [found for case, found in planned if case.origin is Origin.USER] or [
        found for case, found in planned if case.is_ordinary
    ]
    costs = cases.worst(typical, lambda finding: finding.error)
    widest = max((_width(bounds[0]) for case, _ in ordinary for bounds in case.expected.values()), default=0)
    rule = "pixels" if plan.reference == "numpy" else "given" if given else "noise"
    return {
        "reference": plan.reference or ("known-good outputs" if known_good else None),
        "unchecked": None if checked else plan.why_no_reference,
        "rule": rule,
        "tolerance": limits.WARP_TOLERANCE if rule == "pixels" else _tolerance(given, errors, widest),
        "given": dict(given),
        "errors": errors,
        "share_of_limit": cases.worst([found for _, found in checked], lambda finding: finding.share_of_limit),
        "precision": {name: precision.value for name, precision in plan.precisions.items()},
        "fp16_cost": {
            name: cost for name, cost in costs.items() if plan.precisions.get(name, Precision.FP32).has_16_bits
        },
        "samples": len(checked),
        "left_out": plan.left_out,
        "unseen": [name for name in errors if all(_passes_halved(case.expected.get(name, ())) for case, _ in checked)],
        "known_good": bool(known_good),
        "checked_on_host": bool(checked) and not on_target,
        "checked_on_target": bool(checked) and on_target,
    }


def _tolerance(given: Mapping[str, float], errors: Mapping[str, float], widest: float) -> float:
    return max(given.values()) if given and given.keys() >= errors.keys() else float(f"{widest:.2g}")


def _width(bound: Bound) -> float:
    """In the terms of `errors`."""
    if bound.values.dtype.kind == "f":
        return float(np.max(bound.limits)) / compare.scale_of(bound.values)
    return float(np.mean(np.greater_equal(bound.limits, 1))) + bound.spare_share


def _passes_halved(bounds: Sequence[Bound]) -> bool:
    with contextlib.suppress(Error):
        for bound in bounds:
            halved = (
                bound.values / 2 if bound.values.dtype.kind == "f" else (bound.values // 2).astype(bound.values.dtype)
            )
            compare.check_output("", halved, [replace(bound, averaged=())], {})
        return True
    return False
