"""Test vectors: a sample's seed, and so much of what is expected of it as fits a manifest."""

import base64
import math
from dataclasses import replace

import numpy as np

from ..errors import Error
from ..formats.manifest import Manifest
from ..formats.verification import ScaledValues, StoredBound, Vector
from . import cases, limits
from .cases import Case, Runnable
from .compare import Bound
from .samples import Kind, Sample

MAX_VECTORS, MAX_ELEMENTS = 4, 2048


def record(checked: list[Case]) -> tuple[Vector, ...]:
    return tuple(
        Vector(
            seed=case.sample.seed,
            kind=case.sample.kind.value,
            sizes=dict(case.sample.sizes),
            bounds={name: [_stored(bound) for bound in bounds] for name, bounds in case.expected.items()},
        )
        for case in checked
        if case.sample
    )[:MAX_VECTORS]


def check(model: Runnable, manifest: Manifest) -> None:
    if not manifest.vectors:
        raise Error("it has no test vectors, because its reference gave no finite output on seeded inputs")
    cases.run(model, read(manifest), checks=manifest.checks)


def read(manifest: Manifest) -> list[Case]:
    found = []
    for vector in manifest.vectors:
        sample = Sample(vector["seed"], Kind(vector.get("kind", Kind.UNIT)), tuple(vector.get("sizes", {}).items()))
        if "bounds" in vector:
            expected = {name: [_restored(item) for item in items] for name, items in vector["bounds"].items()}
        else:
            expected = {name: [_without_limits(vector, item)] for name, item in vector["outputs"].items()}
        found.append(Case(sample.title, sample.for_call(manifest.interface, manifest.warp), expected, sample))
    return found


def _text(array: np.ndarray) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(text), dtype)


def thinned(bound: Bound, most: int) -> Bound:
    stride = -(-bound.values.size // most)
    while math.gcd(stride, bound.values.size) > 1:
        stride += 1  # or it would see only some of the channels
    kept, spare_share = bound.values[::stride], bound.spare_share
    if stride > 1 and spare_share:
        # A few elements can hold more than their part of those that may differ.
        spare_share += 3 * math.sqrt(spare_share / kept.size)
    widths = bound.limits[::stride] if isinstance(bound.limits, np.ndarray) else bound.limits
    return replace(bound, values=kept, limits=widths, spare_share=spare_share, stride=stride)


def _stored(whole: Bound) -> StoredBound:
    bound = thinned(whole, MAX_ELEMENTS)
    return {
        "data": _text(bound.values),
        "dtype": bound.values.dtype.str,
        "limits": _text(_upper_halves(bound.limits)) if isinstance(bound.limits, np.ndarray) else bound.limits,
        "tolerance": bound.tolerance,
        "spare_share": bound.spare_share,
        "averaged": list(bound.averaged),
        "stride": bound.stride,
    }


def _upper_halves(widths: np.ndarray) -> np.ndarray:
    """Of each float32, rounded up. A limit needs its range, and few digits."""
    with np.errstate(over="ignore"):
        return (widths.astype("<f4").view("<u4") + 0xFFFF >> 16).astype("<u2")


def _restored(item: StoredBound) -> Bound:
    stored = item["limits"]
    widths = (_array(stored, "<u2").astype("<u4") << 16).view("<f4") if isinstance(stored, str) else stored
    values, averaged = _array(item["data"], item["dtype"]), tuple(item["averaged"])
    return Bound(values, widths, item["tolerance"], item["spare_share"], averaged, item["stride"])


def _without_limits(vector: Vector, item: ScaledValues) -> Bound:
    """Version 0.1.0 stored one tolerance, and each output's largest value."""
    values, tolerance = _array(item["data"], item["dtype"]), vector["tolerance"]
    if values.dtype.kind == "f":
        return Bound(values, tolerance * item["scale"], tolerance, stride=item["stride"])
    return replace(limits.by_tolerance(values, 0 if vector["rule"] == "scale" else tolerance), stride=item["stride"])
