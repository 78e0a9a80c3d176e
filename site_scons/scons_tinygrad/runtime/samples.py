"""Seeded inputs that come out the same on any machine and numpy, so that a manifest need store only the seed."""

import hashlib
from collections.abc import Iterable

import numpy as np

from ..artifact.manifest import Manifest, TensorSpec

_SMALL_INTEGERS = 2  # valid as a mask, a flag or an index


def _words(label: str, count: int, dtype: str) -> np.ndarray:
    return np.frombuffer(hashlib.shake_128(label.encode()).digest(count * np.dtype(dtype).itemsize), dtype)


def tensor(spec: TensorSpec, seed: int) -> np.ndarray:
    """Floats lie in (-1, 1) for odd seeds, and in (0, 1) for even ones, which suits Log and Sqrt too."""
    label, count = f"{seed}:{spec.name}", int(np.prod(spec.shape))
    if spec.dtype in ("uint8", "int8") and spec.index_limit is None:
        values = _words(label, count, spec.dtype)
    elif np.dtype(spec.dtype).kind == "f":
        # Ten bits, which half precision holds exactly.
        values = (_words(label, count, "<u2") % 512 * 2 + 1) / 1024
        values = values * 2 - 1 if seed % 2 else values
    elif spec.index_limit is not None:
        values = _words(label, count, "<u4") % spec.index_limit
    else:
        values = _words(label, count, "u1") % _SMALL_INTEGERS if seed % 2 else np.ones(count)
    return values.astype(spec.dtype).reshape(spec.shape)


def tensors(specs: Iterable[TensorSpec], seed: int) -> dict[str, np.ndarray]:
    return {spec.name: tensor(spec, seed) for spec in specs}


def for_artifact(manifest: Manifest, seed: int) -> dict[str, np.ndarray]:
    inputs = tensors(manifest.inputs, seed)
    if warp := manifest.warp:
        # A tilted view that reaches past the frame's edges, so that the border is checked too.
        across, down = warp["frame"]["width"] / warp["width"], warp["frame"]["height"] / warp["height"]
        view = np.array(
            [
                [1.1 * across, 0, -0.05 * warp["frame"]["width"]],
                [0, 1.1 * down, -0.05 * warp["frame"]["height"]],
                [0, 0, 1],
            ]
        )
        tilt = np.array(
            [
                [0.05 * across, 0.05 * across, 4],
                [0.05 * down, 0.05 * down, 4],
                [0.1 / warp["width"], 0.1 / warp["height"], 0.01],
            ]
        )
        for name in inputs.keys() & {"M", "big_M"}:
            inputs[name] = (view + tilt * inputs[name]).astype(np.float32)
    return inputs
