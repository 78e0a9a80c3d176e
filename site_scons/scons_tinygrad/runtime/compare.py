"""The one rule for whether outputs match a reference."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..errors import Error

FP32_TOLERANCE, FP16_TOLERANCE = 1e-4, 1e-2
SMALLEST_SCALE = 1e-2  # below it, an output such as a saturated sigmoid is all rounding noise
WARP_TOLERANCE = 1e-3  # the share of pixels that may land on the other side of a rounding tie


@dataclass(frozen=True)
class Rule:
    """`scale`: a share of the output's largest value. `element`: absolute and relative. `pixels`: a share of them.

    `given` is `scale` with a user's own tolerance, which then also lets that share of an integer output differ.
    `thneed` is the reference runner's, whose absolute limit is ten times its relative one.
    """

    kind: str
    tolerance: float


def scale_of(expected: np.ndarray) -> float:
    values = np.abs(expected.astype(np.float64))
    return max(float(values[np.isfinite(values)].max(initial=0)), SMALLEST_SCALE)


def check_output(
    name: str,
    actual: np.ndarray,
    expected: np.ndarray,
    rule: Rule,
    slices: Mapping[str, slice],
    scale: float | None = None,
    stride: int = 1,
) -> float:
    """Returns the error in the rule's terms. With a `stride`, `expected` holds every so many elements."""
    shape = actual.shape
    if stride == 1 and expected.size != actual.size:
        raise Error(f"output {name!r} has shape {shape}, and the reference has {expected.shape}")
    got, wanted = actual.reshape(-1)[::stride], expected.reshape(-1)
    same = (got == wanted) | ((got != got) & (wanted != wanted))
    if same.all():
        return 0.0
    with np.errstate(invalid="ignore", over="ignore"):
        distance = np.where(same, 0, np.nan_to_num(np.abs(got.astype(np.float64) - wanted), nan=np.inf, posinf=np.inf))
    magnitude = np.nan_to_num(np.abs(wanted.astype(np.float64)), posinf=0)
    if rule.kind == "pixels" or actual.dtype.kind != "f":
        wrong, error = ~same, float(np.mean(~same))
        if rule.kind in ("pixels", "given") and error <= rule.tolerance:
            return error
    else:
        limits = {"element": 1 + magnitude, "thneed": np.maximum(magnitude, 10)}
        relative = distance / limits.get(rule.kind, scale or scale_of(wanted))
        wrong, error = relative > rule.tolerance, float(relative.max())
    if not wrong.any():
        return error
    worst = int(np.argmax(np.where(wrong, distance, -1)))
    index = tuple(int(position) for position in np.unravel_index(worst * stride, shape))
    inside = [key for key, part in slices.items() if index and index[-1] in range(shape[-1])[part]]
    narrowest = min(inside, key=lambda key: len(range(shape[-1])[slices[key]]), default=None)
    where = f", slice {narrowest!r}," if narrowest else ""
    raise Error(
        f"output {name!r}{where} differs in {int(wrong.sum())} of {wrong.size} elements; the worst is "
        f"{list(index)}: {got[worst]:.7g}, not {wanted[worst]:.7g} (tolerance {rule.tolerance:g})"
    )


def check(
    actual: Mapping[str, np.ndarray], expected: Mapping[str, np.ndarray], rule: Rule, slices: Mapping[str, slice]
) -> dict[str, float]:
    """Slices describe a model's first output."""
    first = next(iter(actual))
    return {
        name: check_output(name, actual[name], expected[name], rule, slices if name == first else {}) for name in actual
    }
