"""Test vectors: a seed and a sample of the reference's outputs, small enough for a manifest."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..artifact.manifest import Manifest
from ..errors import Error
from . import compare, samples
from .model import Model

MAX_ELEMENTS = 4096


def record(seed: int, expected: Mapping[str, np.ndarray], rule: compare.Rule) -> dict[str, Any]:
    outputs = {}
    for name, array in expected.items():
        stride = -(-array.size // MAX_ELEMENTS) | 1  # odd, or it would see only some columns of an even row
        kept = array.reshape(-1)[::stride]
        data = base64.b64encode(kept.tobytes()).decode()
        outputs[name] = {"stride": stride, "scale": compare.scale_of(array), "dtype": kept.dtype.str, "data": data}
    return {"seed": seed, "rule": rule.kind, "tolerance": rule.tolerance, "outputs": outputs}


def check(model: Model, manifest: Manifest) -> None:
    if not manifest.vectors:
        raise Error("it has no test vectors, because its reference gave no finite output on seeded inputs")
    for vector in manifest.vectors:
        actual = model(samples.for_artifact(manifest, vector["seed"]))
        rule = compare.Rule(vector["rule"], vector["tolerance"])
        for name, stored in vector["outputs"].items():
            expected = np.frombuffer(base64.b64decode(stored["data"]), stored["dtype"])
            slices = model.slices if name == manifest.outputs[0].name else {}
            compare.check_output(name, actual[name], expected, rule, slices, stored["scale"], stored["stride"])
    model.reset()
